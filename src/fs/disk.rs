//! The queue in which one loop's reads wait for one filesystem.

use std::io;

use super::budget::Budget;
use crate::reactor::{Callback, Lane, Loop, OpId};
use crate::sys::FileCalls;

/// How many jobs are on the ring at once.
const RING_DEPTH: usize = 256;
const THREADS: usize = 32;

/// One loop's share of a filesystem. If that is slow or hangs, only the jobs of this `Disk` wait.
///
/// ```
/// use ringloop::fs::{Disk, Version};
///
/// let path = std::fs::canonicalize("Cargo.toml")?;
/// ringloop::run(|lp| {
///     let read = async |io| Version::open(&io, path).await?.read(&io, 0..9).await;
///     Disk::local().run(lp, read, |_, start| assert_eq!(start.flatten().unwrap(), b"[package]"));
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Disk {
    ring: Option<Lane>,
    threads: Lane,
    budget: Option<Budget>,
}

/// A job's means of opening and reading files, which [`Version`](super::Version) takes.
pub struct Io(pub(super) FileCalls);

impl Io {
    /// Whether the job shares its thread with others, which would all wait for a call that blocks.
    pub fn shares_thread(&self) -> bool {
        self.0.is_on_ring()
    }
}

impl Disk {
    /// For a filesystem on a block device. One thread keeps up to 256 jobs in flight on a ring of its own.
    /// A loop on epoll uses threads instead.
    pub fn local() -> Self {
        Self { ring: Some(Lane::new(RING_DEPTH, usize::MAX)), ..Self::threaded() }
    }

    /// For a filesystem whose calls the ring could only pass on to threads, such as NFS, FUSE or tmpfs.
    /// Up to 32 jobs run at once, each on a thread.
    pub fn threaded() -> Self {
        Self { ring: None, threads: Lane::new(THREADS, usize::MAX), budget: None }
    }

    /// Has the pieces of [`Contents`](super::Contents) come out of `budget`. Past it they are of 16 KiB.
    pub fn with_budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Returns the same disk without its ring, for jobs that make other calls that block.
    pub fn without_ring(&self) -> Self {
        Self { ring: None, ..self.clone() }
    }

    /// Returns how many jobs wait for their turn. A disk refuses none, so that what has begun can end;
    /// a server looks here before it takes on more.
    pub fn waiting(&self) -> usize {
        self.threads.waiting() + self.ring.as_ref().map_or(0, Lane::waiting)
    }

    /// Runs `work` off the loop, then `done` on it. `work` may await only what it does with its [`Io`].
    ///
    /// The result is an error if `work` panics or awaits something else, or is cancelled before it begins.
    #[track_caller]
    pub fn run<T: Send + 'static>(
        &self,
        lp: &mut Loop,
        work: impl AsyncFnOnce(Io) -> T + Send + 'static,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        lp.add_file_job(self.ring.as_ref(), &self.threads, async |calls| work(Io(calls)).await, done)
    }

    /// Returns the disk of files whose filesystem is not known, which is the loop's common threads.
    pub(super) fn common(lp: &Loop) -> Self {
        Self { ring: None, threads: lp.common_lane(), budget: None }
    }

    pub(super) fn budget(&self) -> Option<&Budget> {
        self.budget.as_ref()
    }
}

impl From<Lane> for Disk {
    /// Runs jobs on the threads of `lane`, within its limits.
    fn from(lane: Lane) -> Self {
        Self { ring: None, threads: lane, budget: None }
    }
}
