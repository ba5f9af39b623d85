//! The process's one budget for bytes that wait in memory between a sender and a slower receiver.
//!
//! Past half of it nothing is read ahead any more, which leaves the other half for what peers have
//! been allowed to send already. Each thread reports in batches, so that loops seldom share a write.

use std::cell::Cell;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

/// How far a thread's own count may be from what it has reported.
const BATCH_BYTES: isize = 512 << 10;

static LIMIT_BYTES: AtomicIsize = AtomicIsize::new(256 << 20);
static REPORTED_BYTES: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static UNREPORTED: Unreported = const { Unreported(Cell::new(0)) };
}

struct Unreported(Cell<isize>);

impl Unreported {
    fn add(&self, change: isize) {
        self.0.update(|bytes| bytes + change);
        if self.0.get().abs() >= BATCH_BYTES {
            REPORTED_BYTES.fetch_add(self.0.take(), Relaxed);
        }
    }
}

impl Drop for Unreported {
    fn drop(&mut self) {
        REPORTED_BYTES.fetch_add(self.0.get(), Relaxed);
    }
}

/// Sets the budget for the bytes that all streams of the process hold. It is 256 MiB at first.
pub fn set_budget(bytes: usize) {
    LIMIT_BYTES.store(bytes.try_into().unwrap_or(isize::MAX), Relaxed);
}

/// Returns the bytes that count against the budget, to within half a MiB for each thread.
pub fn buffered_bytes() -> usize {
    REPORTED_BYTES.load(Relaxed).max(0) as usize
}

fn spare_bytes() -> usize {
    (LIMIT_BYTES.load(Relaxed) as usize / 2).saturating_sub(buffered_bytes())
}

/// Whether streams are to hold as little as they can.
pub(crate) fn is_tight() -> bool {
    spare_bytes() == 0
}

/// Whether senders that cannot be slowed down are to be refused.
pub(crate) fn is_spent() -> bool {
    REPORTED_BYTES.load(Relaxed) >= LIMIT_BYTES.load(Relaxed)
}

/// A number of bytes that count against the [budget](set_budget) until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

impl Reservation {
    /// Counts `bytes` more, unless the budget is too tight for holding them by choice.
    #[must_use]
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let fits = bytes <= spare_bytes();
        if fits {
            self.resize(self.0 + bytes);
        }
        fits
    }

    /// Counts `bytes` in place of the earlier number, whatever is left of the budget.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        let change = bytes as isize - std::mem::replace(&mut self.0, bytes) as isize;
        if change != 0 && UNREPORTED.try_with(|unreported| unreported.add(change)).is_err() {
            REPORTED_BYTES.fetch_add(change, Relaxed);
        }
    }

    /// Returns the bytes that it counts.
    pub fn bytes(&self) -> usize {
        self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
