//! Work that blocks or computes, done on the pool and reported on the loop.

use std::io;
use std::sync::Arc;

use super::jobs::{Lane, Withdraw};
use super::task::{FileWork, Task};
use super::{Callback, Loop, OpId, Stored};
use crate::sys::{Backend, FileCalls, RingJob, Ticket};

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
        self.add_task(lane, Task::new(work), None, done)
    }

    /// Runs a job that opens and reads files. With `ring_lane`, it shares one thread and its ring with that
    /// lane's other jobs. Without, or on epoll, it takes a thread of `lane`.
    #[track_caller]
    pub(crate) fn add_file_job<T: Send + 'static>(
        &mut self,
        ring_lane: Option<&Lane>,
        lane: &Lane,
        work: impl AsyncFnOnce(FileCalls) -> T + Send + 'static,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        let task = Task::new(FileWork(work));
        let ring_lane = ring_lane.filter(|_| self.backend() == Backend::IoUring);
        let on_ring = ring_lane.map(|_| task.clone() as Arc<dyn RingJob>);
        self.add_task(ring_lane.or(Some(lane)), task, on_ring, done)
    }

    #[track_caller]
    fn add_task<W: 'static, T: 'static>(
        &mut self,
        lane: Option<&Lane>,
        task: Arc<Task<W, T>>,
        on_ring: Option<Arc<dyn RingJob>>,
        done: impl Callback<io::Result<T>>,
    ) -> OpId
    where
        Task<W, T>: Withdraw,
    {
        if !self.jobs.has_room(lane) {
            return self
                .fail(io::Error::new(io::ErrorKind::ResourceBusy, "too many jobs wait for a thread"), done);
        }
        let job = Arc::clone(&task);
        let done = Stored::new(move |lp, ()| done(lp, task.take_result()));
        OpId(self.jobs.add(lane, job, on_ring, done))
    }

    /// For jobs that are given no lane.
    pub(crate) fn common_lane(&self) -> Lane {
        self.jobs.common.clone()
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
