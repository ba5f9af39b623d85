//! An operation in the kernel's terms: numbers and pointers, valid for as long as its [`Op`] is kept.

use std::os::fd::{AsRawFd, RawFd};

use super::Op;

/// Memory that an operation owns.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: *mut u8,
    pub length: u32,
}

impl Span {
    fn of(bytes: &[u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), length: bytes.len().min(i32::MAX as usize) as u32 }
    }

    fn spare(buffer: &mut Vec<u8>) -> Self {
        let spare = buffer.spare_capacity_mut();
        Self { start: spare.as_mut_ptr().cast(), length: spare.len().min(i32::MAX as usize) as u32 }
    }
}

/// The offset that stands for a file's own position.
pub(crate) const AT_POSITION: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub(super) enum Call {
    Accept {
        fd: RawFd,
    },
    Connect {
        fd: RawFd,
        address: *const libc::sockaddr,
        length: libc::socklen_t,
        is_unix: bool,
    },
    /// Into one of the loop's shared buffers.
    Receive {
        fd: RawFd,
        repeat: bool,
    },
    ReceiveInto {
        fd: RawFd,
        into: Span,
    },
    Send {
        fd: RawFd,
        from: Span,
        flags: i32,
    },
    SendPieces {
        fd: RawFd,
        message: *const libc::msghdr,
        flags: i32,
    },
    Poll {
        fd: RawFd,
        events: i16,
        repeat: bool,
    },
    Open {
        path: *const libc::c_char,
        flags: i32,
        mode: u32,
    },
    Read {
        fd: RawFd,
        into: Span,
        offset: u64,
    },
    Write {
        fd: RawFd,
        from: Span,
        offset: u64,
    },
    Sync {
        fd: RawFd,
    },
}

impl Op {
    /// Not while the kernel is working on an earlier description, since this may rewrite what that points at.
    #[inline]
    pub(super) fn describe(&mut self) -> Call {
        match self {
            Self::Accept { listener } => Call::Accept { fd: listener.as_raw_fd() },
            Self::Connect { socket, address } => Call::Connect {
                fd: socket.as_raw_fd(),
                address: address.as_ptr().cast(),
                length: address.len(),
                is_unix: address.is_unix(),
            },
            Self::Receive { socket, repeat } => Call::Receive { fd: socket.as_raw_fd(), repeat: *repeat },
            Self::ReceiveInto { socket, buffer } => {
                Call::ReceiveInto { fd: socket.as_raw_fd(), into: Span::spare(buffer) }
            }
            Self::Send { socket, output, more } => {
                let (fd, flags) =
                    (socket.as_raw_fd(), libc::MSG_NOSIGNAL | if *more { libc::MSG_MORE } else { 0 });
                match output.contiguous() {
                    Some(bytes) => Call::Send { fd, from: Span::of(bytes), flags },
                    None => Call::SendPieces { fd, message: output.message(), flags },
                }
            }
            Self::Poll { fd, until, repeat } => {
                Call::Poll { fd: fd.as_raw_fd(), events: *until as i16, repeat: *repeat }
            }
            Self::Open { path, flags, mode } => {
                Call::Open { path: path.as_ptr(), flags: *flags | libc::O_CLOEXEC, mode: *mode }
            }
            Self::Read { file, offset, buffer } => {
                Call::Read { fd: file.as_raw_fd(), into: Span::spare(buffer), offset: *offset }
            }
            Self::Write { file, offset, bytes } => {
                Call::Write { fd: file.as_raw_fd(), from: Span::of(bytes), offset: *offset }
            }
            Self::Sync { file } => Call::Sync { fd: file.as_raw_fd() },
        }
    }
}

impl Call {
    /// Whether it touches a filesystem, and so must not be tried on the loop's thread.
    #[inline]
    pub fn may_block(&self) -> bool {
        matches!(
            self,
            Self::Open { .. }
                | Self::Read { .. }
                | Self::Write { .. }
                | Self::Sync { .. }
                | Self::Connect { is_unix: true, .. }
        )
    }
}
