//! The loop itself: wait once, then run what is due.

use std::io;
use std::time::{Duration, Instant};

use super::event_loop::{Loop, Waiter};

/// How many deferred callbacks may follow on from each other before I/O gets its turn.
const DEFERRED_CHAIN: usize = 1024;

impl Loop {
    pub(super) fn run(&mut self) -> io::Result<()> {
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
            let waiter = Waiter::claim(waiter);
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
}
