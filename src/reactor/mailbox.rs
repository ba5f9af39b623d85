//! The way into a loop from other threads: a lock-free queue, and an eventfd that is written only
//! when the loop sleeps.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crossbeam_queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::sys::Fd;

/// The end that other threads send to.
pub(super) struct Mailbox<M> {
    messages: SegQueue<M>,
    bell: Fd,
    asleep: AtomicBool,
    closed: AtomicBool,
}

impl<M> Mailbox<M> {
    /// `false` if the loop has ended.
    pub fn send(&self, message: M) -> bool {
        let open = !self.closed.load(SeqCst);
        self.messages.push(message);
        self.wake();
        if self.closed.load(SeqCst) {
            self.discard();
        }
        open
    }

    fn wake(&self) {
        // Pairs with the fence in `fall_asleep`: either the loop sees the change, or we see it asleep.
        fence(SeqCst);
        if self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed) {
            let _ = nix::unistd::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    /// A message may hold a remote, and so the mailbox itself.
    fn discard(&self) {
        while self.messages.pop().is_some() {}
    }
}

/// The loop's end of its mailbox.
pub(super) struct Inbox<M> {
    mailbox: Arc<Mailbox<M>>,
    /// How many families of remotes keep the loop alive.
    pub holds: usize,
}

impl<M> Inbox<M> {
    pub fn new() -> io::Result<Self> {
        let bell = Fd::socket(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (asleep, closed) = Default::default();
        Ok(Self { mailbox: Arc::new(Mailbox { messages: SegQueue::new(), bell, asleep, closed }), holds: 0 })
    }

    pub fn mailbox(&self) -> Arc<Mailbox<M>> {
        Arc::clone(&self.mailbox)
    }

    /// The descriptor that becomes readable when the loop is woken.
    pub fn bell(&self) -> Fd {
        self.mailbox.bell.clone()
    }

    pub fn len(&self) -> usize {
        self.mailbox.messages.len()
    }

    pub fn pop(&self) -> Option<M> {
        self.mailbox.messages.pop()
    }

    pub fn is_awaiting(&self) -> bool {
        self.holds > 0 || !self.mailbox.messages.is_empty()
    }

    /// `false` if there is something to read instead.
    pub fn fall_asleep(&self) -> bool {
        self.mailbox.asleep.store(true, Relaxed);
        fence(SeqCst);
        self.mailbox.messages.is_empty()
    }

    pub fn wake_up(&self) {
        self.mailbox.asleep.store(false, Relaxed);
    }
}

impl<M> Drop for Inbox<M> {
    fn drop(&mut self) {
        self.mailbox.closed.store(true, SeqCst);
        fence(SeqCst);
        self.mailbox.discard();
    }
}
