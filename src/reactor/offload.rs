//! Work that blocks or computes, done on the pool and reported on the loop.
#![expect(
    clippy::disallowed_methods,
    reason = "a job's lock is taken by one side at a time, never contended"
)]

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::jobs::{Lane, Withdraw};
use super::{Callback, Loop, OpId, Stored};
use crate::error::cancelled;
use crate::sys::{Job, Ticket};

struct Task<W, T> {
    /// Set by whichever comes first, the pool or a cancel.
    claimed: AtomicBool,
    work: Mutex<Option<W>>,
    result: Mutex<Option<io::Result<T>>>,
}

fn take<T>(cell: &Mutex<Option<T>>) -> Option<T> {
    cell.lock().ok()?.take()
}

impl<W: FnOnce() -> T + Send, T: Send> Job for Task<W, T> {
    fn run(&self) {
        if !self.claimed.swap(true, Ordering::Relaxed)
            && let Some(work) = take(&self.work)
        {
            let result = panic::catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
                let text =
                    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                io::Error::other(format!("the offloaded job panicked: {}", text.unwrap_or("no message")))
            });
            *self.result.lock().expect("nothing panics under it") = Some(result);
        }
    }
}

impl<W: FnOnce() -> T + Send, T: Send> Withdraw for Task<W, T> {
    /// What the work holds is let go now, since its turn on a stalled lane may never come.
    fn withdraw(&self) -> bool {
        !self.claimed.swap(true, Ordering::Relaxed) && take(&self.work).is_some()
    }
}

impl Loop {
    /// Runs `work` on another thread, then `done` on this one. This is the place for anything that would
    /// clog the loop: long computations, and libraries that block.
    ///
    /// The result is an error if `work` panics, if the job is cancelled before it begins, or if 2^20 jobs
    /// are pending already. Up to 256 such jobs run at once on a loop, on threads that are started as needed.
    #[track_caller]
    pub fn offload<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        self.add_job(None, work, done)
    }

    /// As [`offload`](Self::offload), within the limits of `lane`. A full lane gives
    /// [`ResourceBusy`](io::ErrorKind::ResourceBusy).
    #[track_caller]
    pub fn offload_in<T: Send + 'static>(
        &mut self,
        lane: &Lane,
        work: impl FnOnce() -> T + Send + 'static,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        self.add_job(Some(lane), work, done)
    }

    #[track_caller]
    pub(crate) fn add_job<T: Send + 'static>(
        &mut self,
        lane: Option<&Lane>,
        work: impl FnOnce() -> T + Send + 'static,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        if !self.jobs.has_room(lane) {
            return self
                .fail(io::Error::new(io::ErrorKind::ResourceBusy, "too many jobs wait for a thread"), done);
        }
        let task =
            Arc::new(Task { claimed: false.into(), work: Mutex::new(Some(work)), result: Mutex::new(None) });
        let job = Arc::clone(&task);
        let done =
            Stored::new(move |lp, ()| done(lp, take(&task.result).unwrap_or_else(|| Err(cancelled()))));
        OpId(self.jobs.add(lane, job, done))
    }

    /// For the library's own computations, which more threads would only make compete with the loop.
    pub(crate) fn computing_lane(&self) -> Lane {
        self.jobs.computing.clone()
    }

    /// For name look-ups, which a dead name server holds for many seconds.
    pub(crate) fn resolving_lane(&self) -> Lane {
        self.jobs.resolving.clone()
    }

    pub(super) fn finish_job(&mut self, ticket: Ticket) {
        if let Some(done) = self.jobs.finish(ticket) {
            done.call(self, ());
        }
    }
}
