//! The event loop: one thread, one ring, and callbacks that run to completion.
//!
//! [`Loop::turn`] is the whole of it. The other files here each add one source of events.

mod attempt;
mod builder;
mod callback;
mod guard;
mod offload;
mod ops;
mod remote;
mod signal;
mod store;
mod timers;

use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

pub(crate) use attempt::Attempt;
pub use builder::{Builder, per_core, run};
pub use callback::{Callback, Done, Stored};
pub(crate) use callback::{Site, later};
pub use guard::Stall;
pub use offload::Lane;
pub use ops::OpId;
pub(crate) use ops::{Steps, Subscriber};
pub use remote::Remote;
pub use signal::Signal;
pub use store::Key;
pub use timers::TimerId;

use crate::sys::{Backend, Driver, Outgoing, Slots};

/// How many deferred callbacks may follow on from each other before I/O gets its turn.
const DEFERRED_CHAIN: usize = 1024;

/// The event loop of this thread. Every callback is lent it.
pub struct Loop {
    // Fields drop in this order. The driver comes late, to close what the others held.
    dropped: callback::DropQueue,
    deferred: VecDeque<Stored<()>>,
    /// Receives that found no buffer.
    starved: VecDeque<Stored<()>>,
    timers: timers::Timers,
    store: store::Store,
    jobs: offload::Jobs,
    cancel_hooks: Slots<Stored<()>>,
    inbox: remote::Inbox,
    driver: Driver<ops::Waiter>,
    guard: guard::Guard,
    now: Instant,
    lag: Duration,
    turns: u64,
    stopping: bool,
    survives_panics: bool,
}

/// What a loop holds at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Operations that the kernel has, the loop's own wake-up among them.
    pub operations: usize,
    /// Timers that are set.
    pub timers: usize,
    /// Offloaded jobs that wait or run.
    pub jobs: usize,
    /// Values behind a [`Key`], and open connections.
    pub stored: usize,
    /// Callbacks that have run past the stall threshold.
    pub stalls: u64,
}

impl Loop {
    /// Runs `callback` after the current one, before the loop next waits.
    #[track_caller]
    pub fn defer(&mut self, callback: impl FnOnce(&mut Loop) + 'static) {
        self.deferred.push_back(Stored::new(|lp, ()| callback(lp)));
    }

    /// Ends the loop after this turn. What is pending is cancelled, and its callbacks are dropped uncalled.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// When this turn began.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// How long the last turn's callbacks ran, which is the longest that an event had to wait for them.
    pub fn lag(&self) -> Duration {
        self.lag
    }

    /// What the loop runs on: never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.driver.backend().0
    }

    /// Why io_uring was refused and how to allow it, if the loop has fallen back to epoll.
    pub fn refusal(&self) -> Option<&io::Error> {
        self.driver.backend().1
    }

    /// Calls `retry` in a later turn, when it is its turn for a receive buffer.
    pub(crate) fn await_buffers(&mut self, retry: impl FnOnce(&mut Loop) + 'static) {
        self.starved.push_back(Stored::new(|lp, ()| retry(lp)));
    }

    /// Frees the send buffers that it keeps for reuse, which are 16 MiB at most.
    pub fn free_spare_buffers(&mut self) {
        Outgoing::free_spares();
    }

    /// Counts what the loop holds.
    pub fn stats(&self) -> Stats {
        Stats {
            operations: self.driver.in_flight(),
            timers: self.timers.len(),
            jobs: self.jobs.len(),
            stored: self.store.len(),
            stalls: self.guard.stalls(),
        }
    }

    /// The number of this turn. All that a turn's callbacks are given had arrived when the turn began,
    /// so a check for changes that is made once in a turn holds for all of its requests.
    pub fn turn_number(&self) -> u64 {
        self.turns
    }

    fn run(&mut self) -> io::Result<()> {
        loop {
            self.run_deferred();
            if self.stopping || !self.is_alive() {
                return Ok(());
            }
            self.turn()?;
        }
    }

    fn is_alive(&self) -> bool {
        self.driver.is_awaiting()
            || self.timers.is_awaiting()
            || self.jobs.is_awaiting()
            || self.inbox.is_awaiting()
            || self.has_deferred()
    }

    fn has_deferred(&self) -> bool {
        !(self.deferred.is_empty() && self.dropped.is_empty() && self.starved.is_empty())
    }

    fn turn(&mut self) -> io::Result<()> {
        self.wait()?;
        // Before the completions, so that a timer which one of them sets waits for the next turn.
        let due = self.timers.take_due(self.now);
        while let Some((waiter, completion)) = self.driver.next() {
            let waiter = ops::Waiter::claim(waiter);
            self.dispatch(|lp| waiter.complete(lp, completion));
        }
        if !self.starved.is_empty() {
            // Fewer than there are buffers, or most of a crowd would fail again in every turn.
            let count = self.starved.len().min(self.driver.receive_buffers() / 2);
            self.deferred.extend(self.starved.drain(..count));
        }
        self.read_inbox();
        self.run_timers(due);
        Ok(())
    }

    /// The one system call of a turn: submits all that was started, and sleeps until there is work.
    fn wait(&mut self) -> io::Result<()> {
        self.jobs.hand_over();
        let now = Instant::now();
        self.lag = now - self.now;
        let busy = self.has_deferred() || !self.inbox.fall_asleep();
        let timeout = if busy { Some(Duration::ZERO) } else { self.timers.until_next(now) };
        self.guard.rest();
        let waited = self.driver.wait(timeout);
        self.inbox.wake_up();
        self.guard.resume();
        self.now = Instant::now();
        self.turns += 1;
        waited
    }

    fn run_deferred(&mut self) {
        for _ in 0..self.deferred.len() + DEFERRED_CHAIN {
            if self.deferred.is_empty() {
                self.dropped.move_to(&mut self.deferred);
            }
            let Some(callback) = self.deferred.pop_front() else { return };
            self.dispatch(|lp| callback.call(lp, ()));
        }
        self.dropped.move_to(&mut self.deferred);
    }

    /// Runs one callback from the top of the loop.
    #[inline]
    fn dispatch(&mut self, callback: impl FnOnce(&mut Loop)) {
        self.shield(callback);
        self.guard.callback_ended();
    }

    /// Stops a panic here, if the loop was built to survive them. The panic hook has reported it.
    #[inline]
    pub(crate) fn shield(&mut self, callback: impl FnOnce(&mut Loop)) {
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| callback(self)))
            && !self.survives_panics
        {
            panic::resume_unwind(panic);
        }
    }

    /// Names the code that is about to run, for a stall report.
    #[inline]
    pub(crate) fn blame(&self, site: Site) {
        self.guard.blame(site);
    }
}
