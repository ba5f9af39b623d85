//! A slab whose keys are never valid twice.

use std::cell::Cell;
use std::num::NonZeroU32;

use slab::Slab;

thread_local! {
    /// One counter for all of a thread's tables, so that a ticket from another table, or from an
    /// earlier loop, finds nothing.
    static NEXT_SERIAL: Cell<NonZeroU32> = const { Cell::new(NonZeroU32::MIN) };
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
        let serial = NEXT_SERIAL.get();
        NEXT_SERIAL.set(serial.checked_add(1).unwrap_or(NonZeroU32::MIN));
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
}
