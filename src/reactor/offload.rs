//! Work that blocks or computes, done on the pool and reported on the loop.
#![expect(
    clippy::disallowed_methods,
    reason = "a job's lock is taken by one side at a time, never contended"
)]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::remote::{Mailbox, Message};
use super::{Callback, Loop, OpId, Stored};
use crate::error::cancelled;
use crate::sys::{Job, Pool, Slots, Ticket};

/// Jobs that may be pending on one loop.
const MAX_JOBS: usize = 1 << 20;
/// For jobs that have no lane, and for all jobs. What lies between lets dozens of lanes hang.
const COMMON_THREADS: usize = 256;
const MAX_THREADS: usize = 2048;

pub(super) struct Jobs {
    pool: Pool,
    pending: Slots<Pending>,
    awaited: usize,
    pushed: bool,
    common: Lane,
    computing: Lane,
    resolving: Lane,
}

struct Pending {
    job: Arc<dyn Withdraw>,
    /// Gone once the job is cancelled.
    done: Option<Stored<()>>,
    lane: Lane,
}

trait Withdraw: Job {
    /// `true` if the job had not begun, and now never will.
    fn withdraw(&self) -> bool;
}

/// A share of the pool. Jobs in one lane take only so many threads, and none of those for other jobs.
#[derive(Clone)]
pub struct Lane(Rc<LaneState>);

struct LaneState {
    free_threads: Cell<usize>,
    waiting: RefCell<VecDeque<Ticket>>,
    max_waiting: usize,
}

impl Lane {
    /// A lane that runs `threads` jobs at once, queues `max_waiting` more, and refuses the next.
    pub fn new(threads: usize, max_waiting: usize) -> Self {
        Self(Rc::new(LaneState {
            free_threads: Cell::new(threads.max(1)),
            waiting: RefCell::default(),
            max_waiting,
        }))
    }

    /// How many jobs wait for one of its threads.
    pub fn waiting(&self) -> usize {
        self.0.waiting.borrow().len()
    }

    fn is_full(&self) -> bool {
        self.0.free_threads.get() == 0 && self.waiting() >= self.0.max_waiting
    }

    /// Whether the job can start now. If not, it is queued.
    fn enter(&self, ticket: Ticket) -> bool {
        match self.0.free_threads.get().checked_sub(1) {
            Some(free) => self.0.free_threads.set(free),
            None => {
                self.0.waiting.borrow_mut().push_back(ticket);
                return false;
            }
        }
        true
    }

    /// The job that takes over the thread.
    fn leave(&self) -> Option<Ticket> {
        let next = self.0.waiting.borrow_mut().pop_front();
        self.0.free_threads.update(|free| free + usize::from(next.is_none()));
        next
    }
}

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

impl Jobs {
    pub fn new(results: Arc<Mailbox>) -> io::Result<Self> {
        Ok(Self {
            pool: Pool::new(MAX_THREADS, move |ticket| _ = results.send(Message::JobEnded(ticket)))?,
            pending: Slots::default(),
            awaited: 0,
            pushed: false,
            common: Lane::new(COMMON_THREADS, MAX_JOBS),
            computing: Lane::new(2, 65_536),
            resolving: Lane::new(32, 16_384),
        })
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn is_awaiting(&self) -> bool {
        self.awaited > 0
    }

    /// Wakes the pool once for all the jobs of a turn.
    pub fn hand_over(&mut self) {
        if std::mem::take(&mut self.pushed) {
            self.pool.ring();
        }
    }

    fn push(&mut self, ticket: Ticket) {
        let pending = self.pending.get_mut(ticket).expect("a job is pending until it has run");
        self.pool.push(ticket, pending.job.clone());
        self.pushed = true;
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
        let lane = lane.unwrap_or(&self.jobs.common).clone();
        if self.jobs.len() >= MAX_JOBS || lane.is_full() {
            return self
                .fail(io::Error::new(io::ErrorKind::ResourceBusy, "too many jobs wait for a thread"), done);
        }
        let task =
            Arc::new(Task { claimed: false.into(), work: Mutex::new(Some(work)), result: Mutex::new(None) });
        let job = Arc::clone(&task);
        let done =
            Stored::new(move |lp, ()| done(lp, take(&task.result).unwrap_or_else(|| Err(cancelled()))));
        let ticket = self.jobs.pending.insert(Pending { job, done: Some(done), lane: lane.clone() });
        self.jobs.awaited += 1;
        if lane.enter(ticket) {
            self.jobs.push(ticket);
        }
        OpId(ticket)
    }

    /// For the library's own computations, which more threads would only make compete with the loop.
    pub(crate) fn computing_lane(&self) -> Lane {
        self.jobs.computing.clone()
    }

    /// For name look-ups, which a dead name server holds for many seconds.
    pub(crate) fn resolving_lane(&self) -> Lane {
        self.jobs.resolving.clone()
    }

    pub(super) fn cancel_job(&mut self, ticket: Ticket) -> bool {
        let Some(pending) = self.jobs.pending.get_mut(ticket) else { return false };
        let was_pending = pending.done.is_some();
        if pending.job.withdraw() {
            self.deferred.extend(pending.done.take());
            self.jobs.awaited -= 1;
        }
        was_pending
    }

    pub(super) fn finish_job(&mut self, ticket: Ticket) {
        let Some(Pending { done, lane, .. }) = self.jobs.pending.remove(ticket) else { return };
        if let Some(next) = lane.leave() {
            self.jobs.push(next);
        }
        if let Some(done) = done {
            self.jobs.awaited -= 1;
            done.call(self, ());
        }
    }
}
