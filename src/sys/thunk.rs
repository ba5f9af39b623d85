//! A stored `FnOnce` that needs no allocation when it is small.

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};

type Storage = MaybeUninit<[usize; 5]>;

/// A type-erased `FnOnce(&mut C, A)`. A closure larger than five words is boxed.
///
/// Invariant: `storage` holds one live value of the type that `actions` was made for.
pub(crate) struct Thunk<C: 'static, A: 'static> {
    storage: Storage,
    actions: &'static Actions<C, A>,
    /// The closure need not be `Send`, `Sync` or unwind-safe.
    closure: PhantomData<Box<dyn FnOnce()>>,
}

struct Actions<C, A> {
    call: unsafe fn(*mut Storage, &mut C, A),
    drop: unsafe fn(*mut Storage),
}

const fn fits<F>() -> bool {
    size_of::<F>() <= size_of::<Storage>() && align_of::<F>() <= align_of::<Storage>()
}

impl<C, A> Thunk<C, A> {
    #[inline]
    pub fn new<F: FnOnce(&mut C, A) + 'static>(closure: F) -> Self {
        if fits::<F>() { Self::inline(closure) } else { Self::inline(Box::new(closure)) }
    }

    #[inline]
    fn inline<F: FnOnce(&mut C, A) + 'static>(closure: F) -> Self {
        assert!(fits::<F>());
        let mut storage = Storage::uninit();
        // SAFETY: the storage is large and aligned enough for an `F`, as just asserted.
        unsafe { storage.as_mut_ptr().cast::<F>().write(closure) };
        let actions = const {
            &Actions {
                // SAFETY: the caller passes the storage that holds this `F`, and never uses it again.
                call: |storage, context, argument| unsafe { storage.cast::<F>().read()(context, argument) },
                // SAFETY: as for `call`.
                drop: |storage| unsafe { storage.cast::<F>().drop_in_place() },
            }
        };
        Self { storage, actions, closure: PhantomData }
    }

    #[inline]
    pub fn call(self, context: &mut C, argument: A) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: the closure is live by the invariant, and `ManuallyDrop` keeps `drop` from seeing it again.
        unsafe { (this.actions.call)(&raw mut this.storage, context, argument) }
    }
}

impl<C, A> Drop for Thunk<C, A> {
    fn drop(&mut self) {
        // SAFETY: the closure is live by the invariant, since `call` does not let this run.
        unsafe { (self.actions.drop)(&raw mut self.storage) }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    fn holding<P: 'static>(witness: &Rc<()>, padding: P) -> Thunk<usize, usize> {
        let held = (Rc::clone(witness), padding);
        Thunk::new(move |total, add| {
            let held = held;
            *total += add + size_of_val(&held.1);
        })
    }

    #[test]
    fn captures_are_released_once_whether_called_or_dropped() {
        let witness = Rc::new(());
        let all = || [holding(&witness, 0u8), holding(&witness, [0u8; 200]), holding(&witness, 0u128)];
        let mut total = 0;
        all().into_iter().for_each(|thunk| thunk.call(&mut total, 1000));
        drop(all());
        assert_eq!((total, Rc::strong_count(&witness)), (3217, 1));
    }
}
