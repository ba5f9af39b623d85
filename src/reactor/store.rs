//! State that several callbacks share, kept by the loop and lent to one at a time.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use super::Loop;
use crate::sys::Ticket;

/// Names a value that a loop stores. It is `Copy`, so any number of callbacks can capture it. On any
/// other loop it names nothing.
///
/// ```
/// ringloop::run(|lp| {
///     let count = lp.insert(0);
///     lp.defer(move |lp| drop(lp.with(count, |_, count| *count += 1)));
///     lp.defer(move |lp| assert_eq!(lp.remove(count), Some(1)));
/// })?;
/// # std::io::Result::Ok(())
/// ```
pub struct Key<T>(Ticket, PhantomData<fn() -> T>);

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Key<T> {}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Key").field(&self.0).finish()
    }
}

impl Loop {
    /// Holds `value` until [`Self::release`] or the end of the loop.
    pub(crate) fn keep(&mut self, value: Rc<dyn Any>) -> Ticket {
        self.store.insert(value)
    }

    pub(crate) fn release(&mut self, kept: Ticket) {
        self.store.remove(kept);
    }

    /// Stores `value` until it is removed or the loop ends. It does not keep the loop alive.
    pub fn insert<T: 'static>(&mut self, value: T) -> Key<T> {
        Key(self.store.insert(Rc::new(RefCell::new(value))), PhantomData)
    }

    /// Lends a stored value, and the loop with it. `None` if the value was removed.
    ///
    /// # Panics
    /// If called inside a `with` for the same key.
    #[track_caller]
    pub fn with<T: 'static, R>(
        &mut self,
        key: Key<T>,
        borrower: impl FnOnce(&mut Loop, &mut T) -> R,
    ) -> Option<R> {
        let cell = Rc::clone(self.store.get_mut(key.0)?).downcast::<RefCell<T>>().ok()?;
        let mut value = cell.try_borrow_mut().expect("`with` was called inside `with` for the same key");
        Some(borrower(self, &mut value))
    }

    /// Takes a stored value out. Inside its own `with` that gives `None`, and the value is dropped after.
    pub fn remove<T: 'static>(&mut self, key: Key<T>) -> Option<T> {
        let cell = self.store.remove(key.0)?.downcast::<RefCell<T>>().ok()?;
        Rc::into_inner(cell).map(RefCell::into_inner)
    }
}
