//! Callbacks, as users write them and as the loop keeps them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::Location;

use super::Loop;
use crate::sys::Thunk;

/// A function that is called once, with the loop and a result.
///
/// This is only a name for that kind of closure, which lets the compiler infer its argument types.
pub trait Callback<T>: FnOnce(&mut Loop, T) + 'static {}

impl<T, F: FnOnce(&mut Loop, T) + 'static> Callback<T> for F {}

/// A [`Callback`] with a type that can be named.
pub type Done<T> = Box<dyn FnOnce(&mut Loop, T)>;

/// The source line that registered a callback.
pub(crate) type Site = &'static Location<'static>;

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
