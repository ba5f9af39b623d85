//! Runs many jobs at once on one pool thread, which has a [`FileRing`] for them.
//!
//! The loop hands over a turn's jobs together, and gets back together those that one turn of the ring has
//! ended. The thread is taken when there is work, and given back once it has been idle for a while.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use crossbeam_queue::{ArrayQueue, SegQueue};
use nix::sys::eventfd::{EfdFlags, EventFd};
use slab::Slab;

use super::fd::Fd;
use super::file_calls::FileCalls;
use super::file_ring::{FileRing, TaskId};
use super::pool::{Job, Pool, PoolHandle};
use super::slots::Ticket;

const IDLE_TIME: Duration = Duration::from_secs(5);

/// So many jobs are begun in one turn. The bytes of more would leave the CPU's cache before they are sent.
const BATCH_JOBS: usize = 32;

/// Stands for the wait for the bell, which is no task in the table.
const BELL: TaskId = TaskId::MAX;

pub(crate) type Running = Pin<Box<dyn Future<Output = ()>>>;

/// A job that can also run on a ring.
pub(crate) trait RingJob: Job {
    /// Begins the job. If the future is dropped before its end, the job has failed.
    fn start(self: Arc<Self>, calls: FileCalls) -> Running;
}

/// The loop's end. Dropping it ends the thread's service once the running jobs are done.
pub(crate) struct RingThread(Arc<Shared>);

struct Shared {
    queue: SegQueue<(Ticket, Arc<dyn RingJob>)>,
    /// It gives the thread, and takes the jobs if no ring can be had.
    pool: PoolHandle,
    /// The thread's bell, while it is asleep and nobody has rung.
    bell: ArrayQueue<Fd>,
    has_thread: AtomicBool,
    closed: AtomicBool,
}

impl RingThread {
    /// Its jobs are reported as the pool's own are.
    pub fn new(pool: &Pool) -> Self {
        Self(Arc::new(Shared {
            queue: SegQueue::new(),
            pool: pool.handle(),
            bell: ArrayQueue::new(1),
            has_thread: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        }))
    }

    pub fn push(&self, ticket: Ticket, job: Arc<dyn RingJob>) {
        self.0.queue.push((ticket, job));
    }

    /// Has the thread look at what was pushed.
    pub fn ring(&self) {
        fence(SeqCst);
        if self.0.has_thread.swap(true, SeqCst) {
            self.0.wake();
        } else {
            self.0.pool.start(None, self.0.clone());
        }
    }
}

impl Drop for RingThread {
    fn drop(&mut self) {
        self.0.closed.store(true, SeqCst);
        while self.0.queue.pop().is_some() {}
        fence(SeqCst);
        self.0.wake();
    }
}

impl Job for Shared {
    fn run(&self) {
        loop {
            if self.serve().is_err() {
                while let Some((ticket, job)) = self.queue.pop() {
                    self.pool.start(Some(ticket), job);
                }
            }
            self.has_thread.store(false, SeqCst);
            fence(SeqCst);
            if self.queue.is_empty() || self.has_thread.swap(true, SeqCst) {
                return;
            }
        }
    }
}

impl Shared {
    fn wake(&self) {
        if let Some(bell) = self.bell.pop() {
            let _ = nix::unistd::write(&bell, &1u64.to_ne_bytes());
        }
    }

    /// Runs jobs until there have been none for a while. It fails only before it has begun any.
    fn serve(&self) -> io::Result<()> {
        let bell = Fd::socket(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let ring = Rc::new(FileRing::new()?);
        let mut listener = std::pin::pin!(async {
            loop {
                let _ = ring.readable(BELL, &bell).await;
                let _ = nix::unistd::read(&bell, &mut [0; 8]);
            }
        });
        let mut context = Context::from_waker(Waker::noop());
        let mut tasks = Slab::<(Ticket, Running)>::new();
        let mut ready = vec![BELL];
        let mut busy_at = Instant::now();
        loop {
            for (ticket, job) in std::iter::from_fn(|| self.queue.pop()).take(BATCH_JOBS) {
                let running = job.start(FileCalls::on_ring(&ring, tasks.vacant_key()));
                ready.push(tasks.insert((ticket, running)));
            }
            let mut ended = Vec::new();
            for id in ready.drain(..) {
                if id == BELL {
                    let _ = listener.as_mut().poll(&mut context);
                } else if let Some((_, running)) = tasks.get_mut(id) {
                    ring.take_awaited();
                    // A task that waits for anything but the ring would never be polled again.
                    if running.as_mut().poll(&mut context).is_ready() || !ring.take_awaited() {
                        ended.push(tasks.remove(id).0);
                    }
                }
            }
            if !ended.is_empty() {
                self.pool.report(ended);
                busy_at = Instant::now();
            }
            self.bell.force_push(bell.clone());
            fence(SeqCst);
            if tasks.is_empty() && (self.closed.load(SeqCst) || busy_at.elapsed() >= IDLE_TIME) {
                self.bell.pop();
                return Ok(());
            }
            ring.turn(if self.queue.is_empty() { IDLE_TIME } else { Duration::ZERO }, &mut ready);
            self.bell.pop();
        }
    }
}
