//! One offloaded job: its work on the way out, and its result on the way back.
#![expect(
    clippy::disallowed_methods,
    reason = "a job's lock is taken by one side at a time, never contended"
)]

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::{future, io};

use super::jobs::Withdraw;
use crate::error::cancelled;
use crate::sys::{FileCalls, Job, RingJob, Running};

/// Work that awaits opens and reads.
pub(super) struct FileWork<W>(pub W);

pub(super) struct Task<W, T> {
    /// Set by whichever comes first, the pool or a cancel.
    claimed: AtomicBool,
    withdrawn: AtomicBool,
    work: Mutex<Option<W>>,
    result: Mutex<Option<io::Result<T>>>,
}

impl<W, T> Task<W, T> {
    pub fn new(work: W) -> Arc<Self> {
        Arc::new(Self {
            claimed: AtomicBool::new(false),
            withdrawn: AtomicBool::new(false),
            work: Mutex::new(Some(work)),
            result: Mutex::new(None),
        })
    }

    pub fn take_result(&self) -> io::Result<T> {
        match self.result.lock().expect("nothing panics under it").take() {
            Some(result) => result,
            None if self.withdrawn.load(Ordering::Relaxed) => Err(cancelled()),
            None => Err(io::Error::other("the offloaded job awaited something other than its files")),
        }
    }

    fn claim(&self) -> Option<W> {
        if self.claimed.swap(true, Ordering::Relaxed) { None } else { self.work.lock().ok()?.take() }
    }

    fn end(&self, outcome: Result<T, Box<dyn Any + Send>>) {
        let result = outcome.map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            io::Error::other(format!("the offloaded job panicked: {}", text.unwrap_or("no message")))
        });
        *self.result.lock().expect("nothing panics under it") = Some(result);
    }
}

impl<W: FnOnce() -> T + Send, T: Send> Job for Task<W, T> {
    fn run(&self) {
        if let Some(work) = self.claim() {
            self.end(panic::catch_unwind(AssertUnwindSafe(work)));
        }
    }
}

impl<W: AsyncFnOnce(FileCalls) -> T, T> Task<FileWork<W>, T> {
    async fn perform(&self, calls: FileCalls) {
        let Some(FileWork(work)) = self.claim() else { return };
        let mut working = pin!(work(calls));
        let shielded = future::poll_fn(|context| {
            match panic::catch_unwind(AssertUnwindSafe(|| working.as_mut().poll(context))) {
                Ok(polled) => polled.map(Ok),
                Err(panic) => Err(panic).into(),
            }
        });
        self.end(shielded.await);
    }
}

impl<W: AsyncFnOnce(FileCalls) -> T + Send, T: Send> Job for Task<FileWork<W>, T> {
    /// Calls that block are done when they return, so one poll takes the work to its end.
    fn run(&self) {
        let _ = pin!(self.perform(FileCalls::blocking())).poll(&mut Context::from_waker(Waker::noop()));
    }
}

impl<W: AsyncFnOnce(FileCalls) -> T + Send + 'static, T: Send + 'static> RingJob for Task<FileWork<W>, T> {
    fn start(self: Arc<Self>, calls: FileCalls) -> Running {
        Box::pin(async move { self.perform(calls).await })
    }
}

impl<W, T> Withdraw for Task<W, T>
where
    Self: Job,
{
    /// What the work holds is let go now, since its turn on a stalled lane may never come.
    fn withdraw(&self) -> bool {
        let had_not_begun = self.claim().is_some();
        self.withdrawn.fetch_or(had_not_begun, Ordering::Relaxed);
        had_not_begun
    }
}
