//! Which operations wait for which descriptor. Nearly always it is one, so they are chained, not listed.

use std::os::fd::RawFd;

use foldhash::HashMap;

use super::attempt::Direction;
use crate::sys::Ticket;

#[derive(Default)]
pub(super) struct Waiters {
    /// For each direction, the latest to come. A table by number would grow with the other loops' descriptors.
    first: [HashMap<RawFd, Ticket>; 2],
    /// The one that came before.
    next: HashMap<Ticket, Ticket>,
}

impl Waiters {
    pub fn push(&mut self, fd: RawFd, direction: Direction, ticket: Ticket) {
        if let Some(earlier) = self.first[direction as usize].insert(fd, ticket) {
            self.next.insert(ticket, earlier);
        }
    }

    pub fn pop(&mut self, fd: RawFd, direction: Direction) -> Option<Ticket> {
        let first = &mut self.first[direction as usize];
        let ticket = first.remove(&fd)?;
        self.next.remove(&ticket).map(|earlier| first.insert(fd, earlier));
        Some(ticket)
    }

    /// Whether it was waiting.
    pub fn remove(&mut self, fd: RawFd, direction: Direction, ticket: Ticket) -> bool {
        let mut later = Vec::new();
        let found = std::iter::from_fn(|| self.pop(fd, direction)).any(|other| {
            later.extend((other != ticket).then_some(other));
            other == ticket
        });
        later.into_iter().rev().for_each(|other| self.push(fd, direction, other));
        found
    }
}
