//! Operations as plain data, and what comes back from them.
//!
//! An `Op` may move while it is in flight, so all that the kernel points at is behind a box.

use std::ffi::CString;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use bytes::Bytes;
use socket2::SockAddr;

use super::{Fd, Lent, Outgoing, Readiness};

pub(crate) enum Op {
    /// Completes for each connection, with its [`Payload::Fd`].
    Accept {
        listener: Fd,
    },
    Connect {
        socket: Fd,
        address: Box<SockAddr>,
    },
    /// Completes with a [`Payload::Lent`], again and again if `repeat`.
    Receive {
        socket: Fd,
        repeat: bool,
    },
    /// Appends to `buffer`, within its capacity.
    ReceiveInto {
        socket: Fd,
        buffer: Vec<u8>,
    },
    /// Sends some of `output`. With `more`, a last partial packet waits for what follows.
    Send {
        socket: Fd,
        output: Outgoing,
        more: bool,
    },
    /// Completes when `fd` is ready; if `repeat`, each time it is woken.
    Poll {
        fd: Fd,
        until: Readiness,
        repeat: bool,
    },
    Open {
        path: CString,
        flags: i32,
        mode: u32,
    },
    /// Appends to `buffer`, within its capacity. The offset may be [`AT_POSITION`](super::AT_POSITION).
    Read {
        file: Fd,
        offset: u64,
        buffer: Vec<u8>,
    },
    Write {
        file: Fd,
        offset: u64,
        bytes: Box<Bytes>,
    },
    Sync {
        file: Fd,
    },
}

pub(crate) struct Completion {
    /// A count of bytes, where the operation moves any; the events, for a poll.
    pub result: io::Result<usize>,
    pub payload: Payload,
    /// The operation has ended. One that repeats can end after a success, too.
    pub last: bool,
    /// The socket has more to receive.
    pub more_waiting: bool,
}

/// What a completion hands over. All of it is owned, so a result that nobody wants is released.
pub(crate) enum Payload {
    None,
    Fd(Fd),
    Lent(Lent),
    Buffer(Vec<u8>),
    /// With what was sent taken off.
    Output(Outgoing),
    /// What was not written.
    Rest(Bytes),
}

impl Op {
    /// The descriptor that a successful completion brings, if this kind of operation makes one.
    ///
    /// # Safety
    /// `result` must be what the kernel has just returned for this operation.
    pub(super) unsafe fn created(&self, result: usize) -> Option<Fd> {
        // SAFETY: the result of an accept or an open is a new descriptor that nobody else owns.
        let fd = || unsafe { OwnedFd::from_raw_fd(result as RawFd) };
        match self {
            Self::Accept { .. } => Some(Fd::socket(fd())),
            Self::Open { .. } => Some(Fd::file(fd())),
            _ => None,
        }
    }

    /// Hands the operation's buffer back.
    ///
    /// # Safety
    /// The kernel must have ended the operation, having moved `count` bytes.
    pub(super) unsafe fn into_payload(self, count: usize) -> Payload {
        let filled = |mut buffer: Vec<u8>| {
            assert!(count <= buffer.capacity() - buffer.len());
            // SAFETY: the kernel wrote `count` bytes at the start of the spare capacity.
            unsafe { buffer.set_len(buffer.len() + count) };
            Payload::Buffer(buffer)
        };
        match self {
            Self::ReceiveInto { buffer, .. } | Self::Read { buffer, .. } => filled(buffer),
            Self::Send { mut output, .. } => {
                output.advance(count);
                Payload::Output(output)
            }
            Self::Write { bytes, .. } => Payload::Rest(bytes.slice(count..)),
            _ => Payload::None,
        }
    }
}
