//! A bound on the memory that reading files takes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

/// A number of bytes that any threads may lease parts of. Clones are the same budget.
#[derive(Clone)]
pub struct Budget(Arc<AtomicUsize>);

/// A part of a [`Budget`], which goes back when this is dropped.
pub struct Lease {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// Makes a budget of `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(bytes)))
    }

    /// Takes `bytes`, if so many are left.
    pub fn lease(&self, bytes: usize) -> Option<Lease> {
        self.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).ok()?;
        Some(Lease { budget: self.clone(), bytes })
    }
}

impl Lease {
    /// Ties the lease to `bytes`, so that it lasts until the last clone of them has gone.
    pub fn hold(self, bytes: Vec<u8>) -> Bytes {
        struct Leased(Vec<u8>, #[expect(dead_code, reason = "it ends with the bytes")] Lease);

        impl AsRef<[u8]> for Leased {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        Bytes::from_owner(Leased(bytes, self))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.0.fetch_add(self.bytes, Relaxed);
    }
}
