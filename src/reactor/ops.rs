//! Starting and cancelling operations.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use super::event_loop::{Callback, Loop, Stored, Subscriber, Waiter};
use crate::sys::{Completion, Op, Ticket};

/// Names something that was started, for [`Loop::cancel`]. Once that has ended, and on any other loop,
/// the id does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId(pub(super) Ticket);

impl Loop {
    /// Asks for an operation to end early, and says whether it was still pending.
    ///
    /// Its callback still runs, once: with an error for which [`is_cancelled`](crate::is_cancelled)
    /// holds, or with the result, if that came first.
    pub fn cancel(&mut self, op: OpId) -> bool {
        if let Some(hook) = self.cancel_hooks.remove(op.0) {
            self.deferred.push_back(hook);
            return true;
        }
        self.driver.cancel(op.0) || self.jobs.cancel(op.0, &mut self.deferred)
    }

    #[inline]
    #[track_caller]
    pub(crate) fn start(&mut self, op: Op, done: impl Callback<Completion>) -> OpId {
        OpId(self.driver.start(op, Waiter::Once(Stored::new(done))))
    }

    #[inline]
    pub(crate) fn subscribe(&mut self, op: Op, subscriber: Rc<dyn Subscriber>) -> OpId {
        OpId(self.driver.start(op, Waiter::Many(subscriber)))
    }

    /// Says whether the loop stays alive for a ring operation, as it does at first.
    pub(crate) fn set_awaited(&mut self, op: OpId, awaited: bool) {
        self.driver.set_awaited(op.0, awaited);
    }

    /// An id for work of several steps. Cancelling it defers `hook`, unless [`Self::settle`] came first.
    #[track_caller]
    pub(crate) fn cancellable(&mut self, hook: impl FnOnce(&mut Loop) + 'static) -> OpId {
        OpId(self.cancel_hooks.insert(Stored::new(|lp, ()| hook(lp))))
    }

    /// Whether an id from [`Self::cancellable`] is neither settled nor cancelled.
    pub(crate) fn is_pending(&mut self, op: OpId) -> bool {
        self.cancel_hooks.get_mut(op.0).is_some()
    }

    pub(crate) fn settle(&mut self, op: OpId) {
        self.cancel_hooks.remove(op.0);
    }

    /// Reports a failure that is known before anything was started.
    #[track_caller]
    pub(crate) fn fail<T: 'static>(&mut self, error: io::Error, done: impl Callback<io::Result<T>>) -> OpId {
        self.conclude(Err(error), done)
    }

    /// Reports a result that is known at once, and gives an id that is spent.
    #[track_caller]
    pub(crate) fn conclude<T: 'static>(&mut self, result: T, done: impl Callback<T>) -> OpId {
        self.defer(|lp| done(lp, result));
        let spent = self.cancellable(|_| ());
        self.settle(spent);
        spent
    }
}

/// One id for a run of operations, each started when the last has ended.
#[derive(Clone)]
pub(crate) struct Steps {
    pub id: OpId,
    current: Rc<Cell<Option<OpId>>>,
}

impl Steps {
    pub fn new(lp: &mut Loop) -> Self {
        let current = Rc::new(Cell::new(None));
        let on_cancel = Rc::clone(&current);
        Self { id: lp.cancellable(move |lp| _ = on_cancel.get().map(|step| lp.cancel(step))), current }
    }

    /// Notes the operation that a cancel has to end.
    pub fn await_step(&self, step: OpId) {
        self.current.set(Some(step));
    }
}
