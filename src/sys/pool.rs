//! The threads that run one loop's blocking work.
//!
//! One thread is woken for a batch of jobs. Before it runs a job, it wakes the next if more are queued,
//! so a job that blocks holds up no other, while quick jobs are mostly done by the first thread.
//! The threads also start each other, and the loop takes no lock: it pushes, and rings a bell.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use crossbeam_queue::SegQueue;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::Ticket;

const IDLE_MILLISECONDS: u16 = 10_000;

pub(crate) trait Job: Send + Sync {
    fn run(&self);
}

pub(crate) struct Pool(Arc<Shared>);

/// A way to add jobs to a [`Pool`] that does not keep it open.
pub(super) struct PoolHandle(Arc<Shared>);

struct Shared {
    queue: SegQueue<(Option<Ticket>, Arc<dyn Job>)>,
    on_end: Box<dyn Fn(Vec<Ticket>) + Send + Sync>,
    max_threads: usize,
    bell: EventFd,
    /// Idle threads wait here for the bell. Epoll wakes one, the last to have come: its cache is warm.
    waiting_room: Epoll,
    /// The bell has rung, and no thread has yet come to look at the queue.
    rung: AtomicBool,
    idle: AtomicUsize,
    threads: AtomicUsize,
    closed: AtomicBool,
}

impl Pool {
    /// `on_end` is called on a job's thread, once that has let go of the job.
    pub fn new(max_threads: usize, on_end: impl Fn(Vec<Ticket>) + Send + Sync + 'static) -> io::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let waiting_room = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        waiting_room.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        let (queue, rung, idle, threads, closed) = Default::default();
        let shared = Arc::new(Shared {
            queue,
            on_end: Box::new(on_end),
            max_threads,
            bell,
            waiting_room,
            rung,
            idle,
            threads,
            closed,
        });
        shared.add_thread()?;
        Ok(Self(shared))
    }

    pub fn push(&self, ticket: Ticket, job: Arc<dyn Job>) {
        self.0.queue.push((Some(ticket), job));
    }

    pub fn ring(&self) {
        self.0.ring();
    }

    pub(super) fn handle(&self) -> PoolHandle {
        PoolHandle(Arc::clone(&self.0))
    }
}

impl PoolHandle {
    /// Starts a job at once. Nobody hears of the end of one without a ticket.
    pub fn start(&self, ticket: Option<Ticket>, job: Arc<dyn Job>) {
        if !self.0.closed.load(SeqCst) {
            self.0.queue.push((ticket, job));
            self.0.ring();
        }
    }

    /// Reports jobs that were run elsewhere, as the pool reports its own.
    pub fn report(&self, ended: Vec<Ticket>) {
        (self.0.on_end)(ended);
    }
}

impl Drop for Pool {
    /// Does not join the threads: one may be stuck on a hung mount.
    fn drop(&mut self) {
        self.0.closed.store(true, SeqCst);
        while self.0.queue.pop().is_some() {}
        let _ = self.0.bell.write(1);
    }
}

impl Shared {
    fn ring(&self) {
        if !self.rung.swap(true, SeqCst) {
            let _ = self.bell.write(1);
        }
    }

    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        if self
            .threads
            .try_update(SeqCst, SeqCst, |count| (count < self.max_threads).then_some(count + 1))
            .is_err()
        {
            return Ok(());
        }
        self.idle.fetch_add(1, SeqCst);
        let shared = Arc::clone(self);
        thread::Builder::new().name("offload".into()).spawn(move || shared.work()).map(drop).inspect_err(
            |_| {
                self.idle.fetch_sub(1, SeqCst);
                self.threads.fetch_sub(1, SeqCst);
            },
        )
    }

    fn work(self: &Arc<Self>) {
        super::thread::become_background_thread();
        while self.wait_for_work() {
            self.idle.fetch_sub(1, SeqCst);
            self.rung.store(false, SeqCst);
            while let Some((ticket, job)) = self.queue.pop() {
                if self.idle.load(SeqCst) == 0 {
                    // Without a spare thread, the queue only moves more slowly.
                    let _ = self.add_thread();
                }
                if !self.queue.is_empty() {
                    self.ring();
                }
                job.run();
                drop(job);
                if let Some(ticket) = ticket {
                    (self.on_end)(vec![ticket]);
                }
            }
            self.idle.fetch_add(1, SeqCst);
        }
        self.threads.fetch_sub(1, SeqCst);
    }

    /// `false` when the thread should end. The last idle one stays, so that the loop never starts any.
    fn wait_for_work(&self) -> bool {
        let mut timeout = PollTimeout::from(IDLE_MILLISECONDS);
        while !self.closed.load(SeqCst) {
            match self.waiting_room.wait(&mut [EpollEvent::empty()], timeout) {
                Ok(0)
                    if self.idle.try_update(SeqCst, SeqCst, |idle| (idle > 1).then(|| idle - 1)).is_ok() =>
                {
                    return false;
                }
                Ok(0) => timeout = PollTimeout::NONE,
                _ if self.closed.load(SeqCst) => break,
                _ => return true,
            }
        }
        let _ = self.bell.write(1);
        false
    }
}
