//! Shared descriptors that a loop thread can drop without waiting.
//!
//! The kernel resolves a descriptor's number when an operation is submitted, not when it is queued,
//! so every operation holds a clone and the number cannot be reused under it.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout};

thread_local! {
    /// Descriptors that wait for this thread's driver to close them; `None` where no loop runs.
    static ORPHANS: RefCell<Option<Vec<Orphan>>> = const { RefCell::new(None) };
}

pub(super) struct Orphan {
    pub fd: OwnedFd,
    /// Closing a file can wait for its filesystem; closing a socket cannot.
    pub may_block: bool,
}

/// What a poll waits for.
#[derive(Clone, Copy)]
#[repr(i16)]
pub(crate) enum Readiness {
    Readable = libc::POLLIN,
    Writable = libc::POLLOUT,
}

#[derive(Clone)]
pub(crate) struct Fd(Arc<Shared>);

struct Shared(Option<Orphan>);

impl Fd {
    /// A socket, or anything else that closes at once.
    pub fn socket(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(Shared(Some(Orphan { fd: fd.into(), may_block: false }))))
    }

    pub fn file(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(Shared(Some(Orphan { fd: fd.into(), may_block: true }))))
    }

    /// For a socket. A failure counts as ready, so that the operation meets it.
    pub fn is_ready(&self, until: Readiness) -> bool {
        let events = PollFlags::from_bits_retain(until as i16);
        nix::poll::poll(&mut [PollFd::new(self.as_fd(), events)], PollTimeout::ZERO) != Ok(0)
    }

    /// How many bytes a socket has taken from us that its peer has not acknowledged. It never waits.
    pub fn unsent_bytes(&self) -> io::Result<usize> {
        let mut count: libc::c_int = 0;
        // SAFETY: this request, which sockets know as `SIOCOUTQ`, writes one `int`, and `count` is one.
        Errno::result(unsafe { libc::ioctl(self.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) })?;
        Ok(count as usize)
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_ref().expect("open until dropped").fd.as_fd()
    }
}

impl AsRawFd for Fd {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Where nobody adopts it, the descriptor stays in `self` and closes here.
        let _ = ORPHANS.try_with(|orphans| {
            if let Some(orphans) = &mut *orphans.borrow_mut() {
                orphans.extend(self.0.take());
            }
        });
    }
}

/// While this lives, the descriptors that its thread drops are collected instead of closed.
pub(super) struct Orphanage(());

impl Orphanage {
    /// `None` if the thread has one already.
    pub fn open() -> Option<Self> {
        ORPHANS.with_borrow_mut(|orphans| {
            orphans.is_none().then(|| {
                *orphans = Some(Vec::new());
                Self(())
            })
        })
    }

    pub fn next(&self) -> Option<Orphan> {
        ORPHANS.with_borrow_mut(|orphans| orphans.as_mut()?.pop())
    }
}

impl Drop for Orphanage {
    fn drop(&mut self) {
        ORPHANS.take();
    }
}
