//! A source location that one thread sets and another reads.

use std::panic::Location;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct AtomicLocation(AtomicPtr<Location<'static>>);

impl AtomicLocation {
    #[inline]
    pub fn set(&self, location: Option<&'static Location<'static>>) {
        self.0.store(location.map_or(ptr::null(), ptr::from_ref).cast_mut(), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> Option<&'static Location<'static>> {
        // SAFETY: the pointer is null or came from a `&'static Location`, and locations are
        // constants of the program, so reading one needs no ordering.
        unsafe { self.0.load(Relaxed).as_ref() }
    }
}
