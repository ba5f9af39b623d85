//! A slab whose keys are never valid twice.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

use slab::Slab;

/// How many serials a thread takes at a time, so that threads seldom touch the same memory.
const SERIALS_PER_BATCH: u32 = 1 << 12;

/// The start of the next batch. All tables of all threads draw on it, so a ticket from another table or
/// another loop finds nothing. A serial comes round again only after 2^32 others.
static NEXT_BATCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// A multiple of the batch size when this thread needs a new batch.
    static NEXT_SERIAL: Cell<u32> = const { Cell::new(0) };
}

#[inline]
fn next_serial() -> NonZeroU32 {
    let mut serial = NEXT_SERIAL.get();
    if serial.is_multiple_of(SERIALS_PER_BATCH) {
        std::hint::cold_path();
        // A batch's first number is skipped, since it may be zero.
        serial = NEXT_BATCH.fetch_add(SERIALS_PER_BATCH, Ordering::Relaxed) + 1;
    }
    NEXT_SERIAL.set(serial.wrapping_add(1));
    NonZeroU32::new(serial).expect("zero starts a batch")
}

/// Names one value in a [`Slots`]. `Slab` reuses an index at once; the serial tells its tenants apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    index: u32,
    serial: NonZeroU32,
}

impl Ticket {
    /// The form that travels through the kernel. Its upper half is never zero.
    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.serial.get()) << 32 | u64::from(self.index)
    }

    pub(super) fn from_bits(bits: u64) -> Option<Self> {
        Some(Self { index: bits as u32, serial: NonZeroU32::new((bits >> 32) as u32)? })
    }
}

pub(crate) struct Slots<T>(Slab<(NonZeroU32, T)>);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Slots<T> {
    pub fn with_capacity(count: usize) -> Self {
        Self(Slab::with_capacity(count))
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> Ticket {
        let serial = next_serial();
        let index = u32::try_from(self.0.insert((serial, value))).expect("fewer than 2^32 slots");
        Ticket { index, serial }
    }

    #[inline]
    pub fn get_mut(&mut self, ticket: Ticket) -> Option<&mut T> {
        let (serial, value) = self.0.get_mut(ticket.index as usize)?;
        (*serial == ticket.serial).then_some(value)
    }

    #[inline]
    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        self.get_mut(ticket)?;
        Some(self.0.remove(ticket.index as usize).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Ticket, &T)> {
        self.0.iter().map(|(index, (serial, value))| (Ticket { index: index as u32, serial: *serial }, value))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_ticket_does_not_reach_the_next_tenant() {
        let mut slots = Slots::default();
        let old = slots.insert("old");
        slots.remove(old);
        let new = slots.insert("new");
        assert_eq!(old.index, new.index);
        assert_eq!(slots.remove(old), None);
        assert_eq!(slots.remove(Ticket::from_bits(new.to_bits()).unwrap()), Some("new"));
    }

    #[test]
    fn threads_never_draw_the_same_serial() {
        let count = 3 * SERIALS_PER_BATCH as usize;
        let draw = move || Vec::from_iter(std::iter::repeat_with(next_serial).take(count));
        let threads = [(); 4].map(|()| std::thread::spawn(draw));
        let serials = threads.into_iter().flat_map(|thread| thread.join().unwrap());
        assert_eq!(std::collections::HashSet::<_>::from_iter(serials).len(), 4 * count);
    }
}
