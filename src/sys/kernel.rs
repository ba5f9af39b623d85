//! What carries operations out: the ring, or where that is refused, epoll and threads.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use super::backend::{Backend, Describe, Reaped, Shape};
use super::call::Call;
use super::lent::BufferRing;
use super::poller::Poller;
use super::ring::Ring;
use super::{Ticket, refusal};

pub(super) struct Kernel {
    means: Means,
    buffers: Rc<BufferRing>,
    /// Why there is no ring, if one was wanted.
    refusal: Option<io::Error>,
}

enum Means {
    Ring(Box<Ring>),
    Poller(Box<Poller>),
}

impl Kernel {
    /// # Safety
    /// It must not be dropped while an operation is in flight, unless [`Self::leak_buffers`] was called.
    pub unsafe fn new(backend: Backend, shape: Shape) -> io::Result<Self> {
        let buffers = BufferRing::new(shape.receive_buffers)?;
        // SAFETY: `self` keeps the buffers, and the caller keeps `self`.
        let ring = (backend != Backend::Epoll)
            .then(|| unsafe { Ring::new(shape, &buffers) }.map_err(refusal::explain));
        let (means, refusal) = match ring {
            Some(Ok(ring)) => (Means::Ring(ring.into()), None),
            Some(Err(error)) if backend == Backend::IoUring => return Err(error),
            ring => (Means::Poller(Poller::new()?.into()), ring.and_then(Result::err)),
        };
        Ok(Self { means, buffers, refusal })
    }

    pub fn receive_buffers(&self) -> usize {
        self.buffers.count()
    }

    pub fn backend(&self) -> (Backend, Option<&io::Error>) {
        (
            if matches!(self.means, Means::Ring(_)) { Backend::IoUring } else { Backend::Epoll },
            self.refusal.as_ref(),
        )
    }

    /// # Safety
    /// What `call` points at must be kept, unchanged, until a completion for `ticket` is reaped that is the last.
    #[inline]
    pub unsafe fn start(&mut self, ticket: Ticket, call: Call) {
        // SAFETY: passed on to the caller.
        unsafe {
            match &mut self.means {
                Means::Ring(ring) => ring.start(ticket, call),
                Means::Poller(poller) => poller.start(ticket, call),
            }
        }
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        match &mut self.means {
            Means::Ring(ring) => ring.cancel(ticket),
            Means::Poller(poller) => poller.cancel(ticket),
        }
    }

    /// With a ticket, another thread closes `fd` and then completes. Without, it is closed by the next turn.
    pub fn close(&mut self, fd: OwnedFd, ticket: Option<Ticket>) {
        match &mut self.means {
            Means::Ring(ring) => ring.close(fd, ticket),
            Means::Poller(poller) => poller.close(fd, ticket),
        }
    }

    pub fn has_unsubmitted(&mut self) -> bool {
        if let Means::Ring(ring) = &mut self.means { ring.has_unsubmitted() } else { false }
    }

    /// Submits all that is queued, waits up to `timeout` for a completion, and takes all that there are.
    ///
    /// # Safety
    /// What `describe` gives must hold to the terms of [`Self::start`].
    pub unsafe fn turn(
        &mut self,
        timeout: Option<Duration>,
        into: &mut VecDeque<Reaped>,
        describe: impl Describe,
    ) -> io::Result<()> {
        match &mut self.means {
            Means::Ring(ring) => ring.enter(timeout).map(|()| ring.reap(&self.buffers, into)),
            // SAFETY: passed on to the caller.
            Means::Poller(poller) => unsafe { poller.turn(timeout, &self.buffers, into, describe) },
        }
    }

    /// Gives up the receive buffers for good, because the kernel may still write to them.
    pub fn leak_buffers(&self) {
        std::mem::forget(Rc::clone(&self.buffers));
    }
}
