//! Operations spelled as system calls. Results are as the ring gives them: a count, or a negated error.

use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::rc::Rc;

use nix::errno::Errno;

use crate::sys::Lent;
use crate::sys::call::{AT_POSITION, Call, Span};
use crate::sys::lent::BufferRing;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    In,
    Out,
}

pub(super) struct Attempt {
    /// `-EAGAIN` if it has to wait.
    pub result: i32,
    pub lent: Option<Lent>,
    /// A receive had no room for more.
    pub filled: bool,
}

/// What a call waits for.
pub(super) fn interest(call: Call) -> Option<(RawFd, Direction)> {
    match call {
        Call::Accept { fd } | Call::Receive { fd, .. } | Call::ReceiveInto { fd, .. } => {
            Some((fd, Direction::In))
        }
        Call::Poll { fd, events, .. } => {
            Some((fd, if events == libc::POLLIN { Direction::In } else { Direction::Out }))
        }
        Call::Connect { fd, .. } | Call::Send { fd, .. } | Call::SendPieces { fd, .. } => {
            Some((fd, Direction::Out))
        }
        Call::Open { .. } | Call::Read { .. } | Call::Write { .. } | Call::Sync { .. } => None,
    }
}

fn outcome(returned: isize) -> i32 {
    if returned < 0 { -Errno::last_raw() } else { returned as i32 }
}

/// Tries a call that does not touch a filesystem.
///
/// # Safety
/// What `call` points at must be there.
pub(super) unsafe fn socket(call: Call, has_waited: bool, buffers: &Rc<BufferRing>) -> Attempt {
    // SAFETY: passed on to the caller.
    let make = |call| unsafe { system_call(call) };
    let plain = |result| Attempt { result, lent: None, filled: false };
    match call {
        Call::Receive { fd, .. } => {
            let receive = |start, length| make(Call::ReceiveInto { fd, into: Span { start, length } });
            // SAFETY: `recv` returns how much it wrote, and no ring shares the buffers of a poller.
            let (result, lent) = unsafe { buffers.fill(receive) };
            Attempt { result, lent, filled: result == Lent::CAPACITY as i32 }
        }
        Call::ReceiveInto { into, .. } => {
            let result = make(call);
            Attempt { filled: result == into.length as i32, ..plain(result) }
        }
        // Connecting again tells how the first call has gone.
        Call::Connect { .. } => plain(match -make(call) {
            libc::EINPROGRESS | libc::EALREADY => -libc::EAGAIN,
            libc::EISCONN if has_waited => 0,
            errno => -errno,
        }),
        _ => plain(make(call)),
    }
}

/// Blocks only if [`Call::may_block`].
///
/// # Safety
/// What `call` points at must be there.
pub(super) unsafe fn system_call(call: Call) -> i32 {
    const NOW: i32 = libc::MSG_DONTWAIT;
    // SAFETY: each pointer comes from `call`, with its length, or is to a local.
    outcome(unsafe {
        match call {
            Call::Accept { fd } => {
                libc::accept4(fd, null_mut(), null_mut(), libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) as isize
            }
            Call::Connect { fd, address, length, is_unix } => {
                // A Unix socket cannot be polled for room in its listener's backlog, so its thread waits.
                libc::fcntl(fd, libc::F_SETFL, if is_unix { 0 } else { libc::O_NONBLOCK });
                libc::connect(fd, address, length) as isize
            }
            Call::Receive { .. } => unreachable!("it is given a buffer first"),
            Call::ReceiveInto { fd, into } => libc::recv(fd, into.start.cast(), into.length as usize, NOW),
            Call::Send { fd, from, flags } => {
                libc::send(fd, from.start.cast(), from.length as usize, flags | NOW)
            }
            Call::SendPieces { fd, message, flags } => libc::sendmsg(fd, message, flags | NOW),
            Call::Poll { fd, events, .. } => {
                let mut polled = libc::pollfd { fd, events, revents: 0 };
                match libc::poll(&raw mut polled, 1, 0) {
                    0 => return -libc::EAGAIN,
                    1 => polled.revents.into(),
                    _ => -1,
                }
            }
            Call::Open { path, flags, mode } => libc::open(path, flags, mode) as isize,
            Call::Read { fd, into: Span { start, length }, offset } => match offset {
                AT_POSITION => libc::read(fd, start.cast(), length as usize),
                offset => libc::pread64(fd, start.cast(), length as usize, offset as i64),
            },
            Call::Write { fd, from: Span { start, length }, offset } => match offset {
                AT_POSITION => libc::write(fd, start.cast(), length as usize),
                offset => libc::pwrite64(fd, start.cast(), length as usize, offset as i64),
            },
            Call::Sync { fd } => libc::fsync(fd) as isize,
        }
    })
}
