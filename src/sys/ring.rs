//! The io_uring instance: its set-up, and operations spelled as submission entries.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{self, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};

use super::lent::BufferRing;
use super::{Fd, Lent, Op, Readiness, Ticket};

const SUBMISSION_ENTRIES: u32 = 512;
const RECEIVE_BUFFERS: u16 = 512;

/// Kernel threads for file operations. The default, four a core, lets one slow disk take them all.
const KERNEL_WORKERS: u32 = 256;

/// Marks an entry whose completion is of no interest. No ticket has these bits.
const UNTRACKED: u64 = 0;

/// A completion, copied out of the ring.
pub(super) struct Reaped {
    pub ticket: Ticket,
    pub result: i32,
    pub lent: Option<Lent>,
    pub last: bool,
    pub more_waiting: bool,
}

pub(super) struct Ring {
    ring: IoUring,
    buffers: Rc<BufferRing>,
    /// Entries that found the submission queue full, in order.
    backlog: VecDeque<Entry>,
}

impl Ring {
    /// # Safety
    /// The ring must not be dropped while an operation is in flight: closing it does not wait for them.
    pub unsafe fn new() -> io::Result<Self> {
        // Some kernels charge rings to RLIMIT_MEMLOCK, and a smaller one still works.
        let mut entries = SUBMISSION_ENTRIES;
        let ring = loop {
            match Self::build(entries) {
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) && entries > 8 => entries /= 4,
                built => break built?,
            }
        };
        ring.submitter().register_iowq_max_workers(&mut [KERNEL_WORKERS; 2])?;
        // SAFETY: the buffers live as long as `self`, which outlives every operation.
        let buffers = unsafe { BufferRing::register(&ring.submitter(), RECEIVE_BUFFERS)? };
        Ok(Self { ring, buffers, backlog: VecDeque::new() })
    }

    fn build(entries: u32) -> io::Result<IoUring> {
        IoUring::builder()
            .setup_cqsize(entries * 8)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(entries)
    }

    /// # Safety
    /// `op` must be kept, unchanged, until a completion for `ticket` is reaped that is the last.
    #[inline]
    pub unsafe fn start(&mut self, ticket: Ticket, op: &mut Op) {
        // SAFETY: the entry points only into boxes that `op` owns.
        unsafe { self.push(entry_for(op).user_data(ticket.to_bits())) }
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        let entry = opcode::AsyncCancel::new(ticket.to_bits()).build();
        // SAFETY: the entry points at nothing.
        unsafe { self.push(entry.flags(Flags::SKIP_SUCCESS).user_data(UNTRACKED)) }
    }

    /// With a ticket, a kernel thread closes `fd` and then completes. Without, it closes on submission.
    pub fn close(&mut self, fd: OwnedFd, ticket: Option<Ticket>) {
        let entry = opcode::Close::new(types::Fd(fd.into_raw_fd())).build();
        let entry = match ticket {
            Some(ticket) => entry.flags(Flags::ASYNC).user_data(ticket.to_bits()),
            None => entry.flags(Flags::SKIP_SUCCESS).user_data(UNTRACKED),
        };
        // SAFETY: the entry points at nothing, and the descriptor was ours to give up.
        unsafe { self.push(entry) }
    }

    /// # Safety
    /// What `entry` points at must stay valid until its last completion.
    #[inline]
    unsafe fn push(&mut self, entry: Entry) {
        // SAFETY: passed on to the caller.
        if !self.backlog.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.backlog.push_back(entry);
        }
    }

    pub fn has_unsubmitted(&mut self) -> bool {
        !self.backlog.is_empty() || !self.ring.submission().is_empty()
    }

    /// Submits all that is queued, and waits up to `timeout` for a completion.
    pub fn enter(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        while !self.backlog.is_empty() {
            if !forgive(self.ring.submit())? {
                timeout = Some(Duration::ZERO);
                break;
            }
            let mut queue = self.ring.submission();
            // SAFETY: the backlog holds only entries that `push` was given.
            while self.backlog.pop_front_if(|entry| unsafe { queue.push(entry) }.is_ok()).is_some() {}
        }
        let wanted = usize::from(timeout != Some(Duration::ZERO));
        let timespec = timeout.map(Timespec::from);
        let arguments = timespec.as_ref().map_or(SubmitArgs::new(), |time| SubmitArgs::new().timespec(time));
        // Otherwise an idle loop is accounted as waiting for a disk.
        let idle = self.ring.params().is_feature_no_iowait();
        let flags = if idle { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        forgive(self.ring.submitter().submit_with_args_and_flags(wanted, &arguments, flags)).map(drop)
    }

    pub fn reap(&mut self, into: &mut VecDeque<Reaped>) {
        for entry in self.ring.completion() {
            let Some(ticket) = Ticket::from_bits(entry.user_data()) else { continue };
            let (result, flags) = (entry.result(), entry.flags());
            // SAFETY: this completion names the buffer, and its result is what was received.
            let lent = cqueue::buffer_select(flags)
                .map(|id| unsafe { self.buffers.lend(id, result.max(0) as usize) });
            let (last, more_waiting) = (!cqueue::more(flags), cqueue::sock_nonempty(flags));
            into.push_back(Reaped { ticket, result, lent, last, more_waiting });
        }
    }

    /// Gives up the receive buffers for good, because the kernel may still write to them.
    pub fn leak_buffers(&self) {
        std::mem::forget(Rc::clone(&self.buffers));
    }
}

/// Whether the call went through. After a passing failure the entries are still queued for the next.
fn forgive(result: io::Result<usize>) -> io::Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(error) => match error.raw_os_error() {
            Some(libc::ETIME | libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::EBADR) => Ok(false),
            _ => Err(error),
        },
    }
}

#[inline]
fn entry_for(op: &mut Op) -> Entry {
    let raw = |fd: &Fd| types::Fd(fd.as_raw_fd());
    let clamp = |length: usize| length.min(i32::MAX as usize) as u32;
    let spare = |buffer: &mut Vec<u8>| {
        let spare = buffer.spare_capacity_mut();
        (spare.as_mut_ptr().cast(), clamp(spare.len()))
    };
    // The ring tries a file operation on the submitting thread first, and filesystems do sleep there.
    let off_the_loop = |entry: Entry| entry.flags(Flags::ASYNC);
    match op {
        Op::Accept { listener } => {
            opcode::AcceptMulti::new(raw(listener)).flags(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).build()
        }
        Op::Connect { socket, address } => {
            let connect = opcode::Connect::new(raw(socket), address.as_ptr().cast(), address.len()).build();
            if address.is_unix() { off_the_loop(connect) } else { connect }
        }
        Op::Receive { socket, repeat: true } => {
            opcode::RecvMulti::new(raw(socket), BufferRing::GROUP).build()
        }
        Op::Receive { socket, repeat: false } => opcode::Recv::new(raw(socket), std::ptr::null_mut(), 0)
            .buf_group(BufferRing::GROUP)
            .build()
            .flags(Flags::BUFFER_SELECT),
        Op::ReceiveInto { socket, buffer } => {
            let (start, length) = spare(buffer);
            opcode::Recv::new(raw(socket), start, length).build()
        }
        Op::Send { socket, output, more } => {
            let flags = libc::MSG_NOSIGNAL | if *more { libc::MSG_MORE } else { 0 };
            match output.contiguous() {
                Some(bytes) => {
                    opcode::Send::new(raw(socket), bytes.as_ptr(), clamp(bytes.len())).flags(flags).build()
                }
                None => opcode::SendMsg::new(raw(socket), output.message()).flags(flags as u32).build(),
            }
        }
        Op::Poll { fd, until, repeat } => {
            let events = match until {
                Readiness::Readable => libc::POLLIN,
                Readiness::Writable => libc::POLLOUT,
            };
            opcode::PollAdd::new(raw(fd), events as u32).multi(*repeat).build()
        }
        Op::Open { path, flags, mode } => {
            let open = opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), path.as_ptr());
            off_the_loop(open.flags(*flags | libc::O_CLOEXEC).mode(*mode).build())
        }
        Op::Read { file, offset, buffer } => {
            let (start, length) = spare(buffer);
            off_the_loop(
                opcode::Read::new(raw(file), start, length).offset(offset.unwrap_or(u64::MAX)).build(),
            )
        }
        Op::Write { file, offset, bytes } => {
            let write = opcode::Write::new(raw(file), bytes.as_ptr(), clamp(bytes.len()));
            off_the_loop(write.offset(offset.unwrap_or(u64::MAX)).build())
        }
        Op::Sync { file } => off_the_loop(opcode::Fsync::new(raw(file)).build()),
    }
}
