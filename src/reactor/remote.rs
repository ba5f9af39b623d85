//! Callbacks that other threads post to a loop.

use std::io;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;

use super::event_loop::{Loop, Message, Subscriber};
use super::mailbox::Mailbox;
use crate::sys::{Completion, Op, Readiness};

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
    mailbox: Arc<Mailbox<Message>>,
    _hold: Option<Arc<Hold>>,
}

struct Hold(Arc<Mailbox<Message>>);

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
        let poll = Op::Poll { fd: self.inbox.bell(), until: Readiness::Readable, repeat: true };
        let op = self.subscribe(poll, Rc::new(Bell));
        self.set_awaited(op, false);
    }

    pub(super) fn read_inbox(&mut self) {
        // No more than are there now, or a busy sender would keep the turn from ending.
        for _ in 0..self.inbox.len() {
            match self.inbox.pop() {
                Some(Message::Call(site, callback)) => {
                    self.blame(site);
                    self.dispatch(callback);
                }
                Some(Message::JobsEnded(tickets)) => {
                    for ticket in tickets {
                        self.dispatch(|lp| lp.finish_job(ticket));
                    }
                }
                None => return,
            }
        }
    }
}
