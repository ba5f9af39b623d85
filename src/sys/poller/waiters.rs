//! Which operations wait for which descriptor. Nearly always it is one, so they are chained, not listed.

use std::os::fd::RawFd;

use super::attempt::Direction;
use crate::sys::Ticket;

#[derive(Default)]
pub(super) struct Waiters {
    /// By descriptor, for each direction: the latest to come.
    first: [Vec<Option<Ticket>>; 2],
    /// The one that came before.
    next: foldhash::HashMap<Ticket, Ticket>,
}

impl Waiters {
    pub fn push(&mut self, fd: RawFd, direction: Direction, ticket: Ticket) {
        let first = &mut self.first[direction as usize];
        first.resize(first.len().max(fd as usize + 1), None);
        if let Some(earlier) = first[fd as usize].replace(ticket) {
            self.next.insert(ticket, earlier);
        }
    }

    pub fn pop(&mut self, fd: RawFd, direction: Direction) -> Option<Ticket> {
        let first = self.first[direction as usize].get_mut(fd as usize)?;
        let ticket = (*first)?;
        *first = if self.next.is_empty() { None } else { self.next.remove(&ticket) };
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
