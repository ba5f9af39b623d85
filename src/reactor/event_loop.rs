//! A loop's state, and the kinds of callback that it keeps. Each holds or is lent the other.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe, Location};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::guard::{Guard, Site};
use super::jobs::Jobs;
use super::mailbox::Inbox;
use super::schedule::{Schedule, TimerId};
use crate::sys::{Backend, Completion, Driver, Event, Outgoing, Slots, Thunk, Ticket};

/// The event loop of this thread. Every callback is lent it.
pub struct Loop {
    // Fields drop in this order. The driver comes late, to close what the others held.
    pub(super) dropped: DropQueue,
    pub(super) deferred: VecDeque<Stored<()>>,
    /// Receives that found no buffer.
    pub(super) starved: VecDeque<Stored<()>>,
    pub(super) timers: Schedule<Stored<TimerId>>,
    pub(super) store: Slots<Rc<dyn Any>>,
    pub(super) jobs: Jobs<Stored<()>>,
    pub(super) cancel_hooks: Slots<Stored<()>>,
    pub(super) inbox: Inbox<Message>,
    pub(super) driver: Driver<Waiter>,
    pub(super) guard: Guard,
    pub(super) now: Instant,
    pub(super) lag: Duration,
    pub(super) turns: u64,
    pub(super) stopping: bool,
    pub(super) survives_panics: bool,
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
    /// Values behind a [`Key`](crate::Key), and open connections.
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

    /// Runs one callback from the top of the loop.
    #[inline]
    pub(super) fn dispatch(&mut self, callback: impl FnOnce(&mut Loop)) {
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

/// A function that is called once, with the loop and a result.
///
/// This is only a name for that kind of closure, which lets the compiler infer its argument types.
pub trait Callback<T>: FnOnce(&mut Loop, T) + 'static {}

impl<T, F: FnOnce(&mut Loop, T) + 'static> Callback<T> for F {}

/// A [`Callback`] with a type that can be named.
pub type Done<T> = Box<dyn FnOnce(&mut Loop, T)>;

/// A [`Callback`] that is kept until its result is known.
///
/// Unlike a [`Done`], it holds a small closure without allocating, and a stall report names the line
/// that made it.
///
/// ```
/// use ringloop::Stored;
///
/// ringloop::run(|lp| {
///     let done = Stored::new(|_, answer| assert_eq!(answer, 42));
///     done.call_soon(lp, 42);
/// })?;
/// # std::io::Result::Ok(())
/// ```
pub struct Stored<T: 'static> {
    thunk: Thunk<Loop, T>,
    site: Site,
}

impl<T> Stored<T> {
    /// Stores `callback`.
    #[inline]
    #[track_caller]
    pub fn new(callback: impl Callback<T>) -> Self {
        Self::at(Location::caller(), callback)
    }

    #[inline]
    pub(crate) fn at(site: Site, callback: impl Callback<T>) -> Self {
        Self { thunk: Thunk::new(callback), site }
    }

    /// Runs the callback now. Inside the call that was given it, use [`call_soon`](Self::call_soon).
    #[inline]
    pub fn call(self, lp: &mut Loop, value: T) {
        lp.blame(self.site);
        self.thunk.call(lp, value);
    }

    /// Runs the callback after the current one. This is for a result that is known at once, since a
    /// callback never runs inside the call that was given it.
    pub fn call_soon(self, lp: &mut Loop, value: T) {
        lp.defer(|lp| self.call(lp, value));
    }
}

/// Takes every completion of an operation that repeats.
pub(crate) trait Subscriber {
    fn complete(self: Rc<Self>, lp: &mut Loop, completion: Completion);
}

/// What waits for an operation in the kernel.
pub(super) enum Waiter {
    Once(Stored<Completion>),
    Many(Rc<dyn Subscriber>),
}

impl Waiter {
    #[inline]
    pub fn claim(event: Event<'_, Self>) -> Self {
        match event {
            Event::Last(waiter) => waiter,
            Event::More(Self::Many(subscriber)) => Self::Many(Rc::clone(subscriber)),
            Event::More(Self::Once(_)) => unreachable!("an operation that repeats has a subscriber"),
        }
    }

    #[inline]
    pub fn complete(self, lp: &mut Loop, completion: Completion) {
        match self {
            Self::Once(callback) => callback.call(lp, completion),
            Self::Many(subscriber) => {
                lp.blame(Location::caller());
                subscriber.complete(lp, completion);
            }
        }
    }
}

/// What another thread sends to a loop.
pub(super) enum Message {
    Call(Site, Box<dyn FnOnce(&mut Loop) + Send>),
    JobsEnded(Vec<Ticket>),
}

thread_local! {
    static DROPPED: RefCell<Option<Vec<Stored<()>>>> = const { RefCell::new(None) };
}

/// [`Loop::defer`] for a `Drop`, which is not lent the loop. With no loop running, `callback` is dropped.
#[track_caller]
pub(crate) fn later(callback: impl FnOnce(&mut Loop) + 'static) {
    let mut callback = Some(Stored::new(|lp, ()| callback(lp)));
    let _ = DROPPED.try_with(|queue| queue.borrow_mut().as_mut().map(|queue| queue.extend(callback.take())));
}

/// Collects this thread's [`later`] callbacks while it lives.
pub(super) struct DropQueue(());

impl DropQueue {
    pub fn open() -> Self {
        DROPPED.set(Some(Vec::new()));
        Self(())
    }

    pub fn is_empty(&self) -> bool {
        DROPPED.with_borrow(|queue| queue.as_ref().is_none_or(Vec::is_empty))
    }

    pub fn move_to(&self, deferred: &mut VecDeque<Stored<()>>) {
        DROPPED.with_borrow_mut(|queue| queue.as_mut().map(|queue| deferred.extend(queue.drain(..))));
    }
}

impl Drop for DropQueue {
    fn drop(&mut self) {
        DROPPED.take();
    }
}
