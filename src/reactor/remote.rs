//! The way into a loop from other threads: a lock-free queue, and an eventfd that is written only
//! when the loop sleeps.

use std::io;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crossbeam_queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Loop, Site, Subscriber};
use crate::sys::{Completion, Fd, Op, Readiness, Ticket};

pub(super) enum Message {
    Call(Site, Box<dyn FnOnce(&mut Loop) + Send>),
    JobEnded(Ticket),
}

pub(super) struct Mailbox {
    messages: SegQueue<Message>,
    bell: Fd,
    asleep: AtomicBool,
    closed: AtomicBool,
}

impl Mailbox {
    /// `false` if the loop has ended.
    pub fn send(&self, message: Message) -> bool {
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
pub(super) struct Inbox {
    mailbox: Arc<Mailbox>,
    /// How many families of remotes keep the loop alive.
    holds: usize,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        let bell = Fd::socket(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (asleep, closed) = Default::default();
        Ok(Self { mailbox: Arc::new(Mailbox { messages: SegQueue::new(), bell, asleep, closed }), holds: 0 })
    }

    pub fn mailbox(&self) -> Arc<Mailbox> {
        Arc::clone(&self.mailbox)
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

impl Drop for Inbox {
    fn drop(&mut self) {
        self.mailbox.closed.store(true, SeqCst);
        fence(SeqCst);
        self.mailbox.discard();
    }
}

/// Ends a wait and does no more: the turn reads the inbox anyway. Each write wakes a poll, so the
/// eventfd need never be read.
struct Bell;

impl Subscriber for Bell {
    fn complete(self: Rc<Self>, lp: &mut Loop, completion: Completion) {
        if completion.last {
            lp.watch_inbox();
        }
    }
}

/// Lets any thread run code on a loop. The loop stays alive while a clone does.
///
/// ```
/// ringloop::run(|lp| {
///     let remote = lp.remote();
///     std::thread::spawn(move || remote.post(|_| println!("on the loop")));
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Remote {
    mailbox: Arc<Mailbox>,
    _hold: Option<Arc<Hold>>,
}

struct Hold(Arc<Mailbox>);

impl Drop for Hold {
    fn drop(&mut self) {
        // By message, so that it wakes the loop and comes after all that was posted.
        let release = |lp: &mut Loop| lp.inbox.holds -= 1;
        self.0.send(Message::Call(Location::caller(), Box::new(release)));
    }
}

impl Remote {
    /// Queues `callback` for the loop's next turn. Callbacks from one thread run in order.
    ///
    /// # Errors
    /// If the loop has ended. One that is stopped just after this drops the callback uncalled.
    #[track_caller]
    pub fn post(&self, callback: impl FnOnce(&mut Loop) + Send + 'static) -> io::Result<()> {
        let sent = self.mailbox.send(Message::Call(Location::caller(), Box::new(callback)));
        if sent { Ok(()) } else { Err(io::Error::new(io::ErrorKind::BrokenPipe, "the loop has ended")) }
    }

    /// A remote that does not keep the loop alive.
    pub fn background(&self) -> Self {
        Self { mailbox: Arc::clone(&self.mailbox), _hold: None }
    }
}

impl Loop {
    /// A handle for other threads to post to this loop.
    pub fn remote(&mut self) -> Remote {
        self.inbox.holds += 1;
        Remote { mailbox: self.inbox.mailbox(), _hold: Some(Arc::new(Hold(self.inbox.mailbox()))) }
    }

    pub(super) fn watch_inbox(&mut self) {
        let poll = Op::Poll { fd: self.inbox.mailbox.bell.clone(), until: Readiness::Readable, repeat: true };
        let op = self.subscribe(poll, Rc::new(Bell));
        self.set_awaited(op, false);
    }

    pub(super) fn read_inbox(&mut self) {
        // No more than are there now, or a busy sender would keep the turn from ending.
        for _ in 0..self.inbox.mailbox.messages.len() {
            match self.inbox.mailbox.messages.pop() {
                Some(Message::Call(site, callback)) => {
                    self.blame(site);
                    self.dispatch(callback);
                }
                Some(Message::JobEnded(ticket)) => self.dispatch(|lp| lp.finish_job(ticket)),
                None => return,
            }
        }
    }
}
