//! The jobs that a loop has given to its pool, and the lanes that they queue in.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::sys::{Job, Pool, RingJob, RingThread, Slots, Ticket};

/// Jobs that may be pending on one loop.
const MAX_JOBS: usize = 1 << 20;
/// For jobs that have no lane, and for all jobs. What lies between lets dozens of lanes hang.
const COMMON_THREADS: usize = 256;
const MAX_THREADS: usize = 2048;

/// The pending jobs of a loop, each with its callback `C`.
pub(super) struct Jobs<C> {
    pool: Pool,
    pending: Slots<Pending<C>>,
    awaited: usize,
    pushed: bool,
    /// The lanes whose ring threads were given jobs in this turn.
    pushed_rings: Vec<Lane>,
    pub common: Lane,
    pub computing: Lane,
    pub resolving: Lane,
}

struct Pending<C> {
    job: Arc<dyn Withdraw>,
    /// The same job, if it is to run on its lane's ring.
    on_ring: Option<Arc<dyn RingJob>>,
    /// Gone once the job is cancelled.
    done: Option<C>,
    lane: Lane,
}

pub(super) trait Withdraw: Job {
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
    ring_thread: OnceCell<RingThread>,
}

impl Lane {
    /// A lane that runs `threads` jobs at once, queues `max_waiting` more, and refuses the next.
    pub fn new(threads: usize, max_waiting: usize) -> Self {
        Self(Rc::new(LaneState {
            free_threads: Cell::new(threads.max(1)),
            waiting: RefCell::default(),
            max_waiting,
            ring_thread: OnceCell::new(),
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

impl<C> Jobs<C> {
    /// A pool thread calls `ended` after each job, or after a batch of those on a ring.
    pub fn new(ended: impl Fn(Vec<Ticket>) + Send + Sync + 'static) -> io::Result<Self> {
        Ok(Self {
            pool: Pool::new(MAX_THREADS, ended)?,
            pending: Slots::default(),
            awaited: 0,
            pushed: false,
            pushed_rings: Vec::new(),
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
        for lane in self.pushed_rings.drain(..) {
            lane.0.ring_thread.get().expect("it was given a job").ring();
        }
    }

    /// Whether `lane`, or the common one, can take another job.
    pub fn has_room(&self, lane: Option<&Lane>) -> bool {
        self.len() < MAX_JOBS && !lane.unwrap_or(&self.common).is_full()
    }

    pub fn add(
        &mut self,
        lane: Option<&Lane>,
        job: Arc<dyn Withdraw>,
        on_ring: Option<Arc<dyn RingJob>>,
        done: C,
    ) -> Ticket {
        let lane = lane.unwrap_or(&self.common).clone();
        let ticket = self.pending.insert(Pending { job, on_ring, done: Some(done), lane: lane.clone() });
        self.awaited += 1;
        if lane.enter(ticket) {
            self.push(ticket);
        }
        ticket
    }

    /// Says whether the job was pending. If it had not begun, its callback goes to `deferred`.
    pub fn cancel(&mut self, ticket: Ticket, deferred: &mut VecDeque<C>) -> bool {
        let Some(pending) = self.pending.get_mut(ticket) else { return false };
        let was_pending = pending.done.is_some();
        if pending.job.withdraw() {
            deferred.extend(pending.done.take());
            self.awaited -= 1;
        }
        was_pending
    }

    /// Hands the thread of a job that has ended to the next, and returns the job's callback.
    pub fn finish(&mut self, ticket: Ticket) -> Option<C> {
        let Pending { done, lane, .. } = self.pending.remove(ticket)?;
        if let Some(next) = lane.leave() {
            self.push(next);
        }
        self.awaited -= usize::from(done.is_some());
        done
    }

    fn push(&mut self, ticket: Ticket) {
        let pending = self.pending.get_mut(ticket).expect("a job is pending until it has run");
        let Some(job) = pending.on_ring.take() else {
            self.pool.push(ticket, pending.job.clone());
            self.pushed = true;
            return;
        };
        let lane = &pending.lane;
        lane.0.ring_thread.get_or_init(|| RingThread::new(&self.pool)).push(ticket, job);
        if !self.pushed_rings.iter().any(|pushed| Rc::ptr_eq(&pushed.0, &lane.0)) {
            self.pushed_rings.push(lane.clone());
        }
    }
}
