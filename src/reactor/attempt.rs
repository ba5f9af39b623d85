//! Work of several steps that ends once: by its result, by a cancel or by its deadline.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::{Loop, OpId, Stored, TimerId};
use crate::error::cancelled;

pub(crate) struct Attempt<T: 'static> {
    done: Cell<Option<Stored<io::Result<T>>>>,
    step: Cell<Option<OpId>>,
    ends: Cell<Option<(OpId, TimerId)>>,
}

impl<T> Attempt<T> {
    pub fn begin(lp: &mut Loop, timeout: Duration, done: Stored<io::Result<T>>) -> (Rc<Self>, OpId) {
        let attempt =
            Rc::new(Self { done: Cell::new(Some(done)), step: Cell::new(None), ends: Cell::new(None) });
        let (on_cancel, on_timeout) = (Rc::clone(&attempt), Rc::clone(&attempt));
        let id = lp.cancellable(move |lp| on_cancel.end(lp, Err(cancelled())));
        let timer =
            lp.set_timeout(timeout, move |lp| on_timeout.end(lp, Err(crate::error::timed_out(timeout))));
        attempt.ends.set(Some((id, timer)));
        (attempt, id)
    }

    /// Notes the operation to cancel if the attempt ends first.
    pub fn await_step(&self, step: OpId) {
        self.step.set(Some(step));
    }

    pub fn has_ended(&self) -> bool {
        self.ends.get().is_none()
    }

    /// Calls the callback, the first time.
    pub fn end(&self, lp: &mut Loop, result: io::Result<T>) {
        if let Some(((id, timer), done)) = self.ends.take().zip(self.done.take()) {
            lp.settle(id);
            lp.clear_timer(timer);
            self.step.take().map(|step| lp.cancel(step));
            done.call(lp, result);
        }
    }
}
