//! Timers, grouped by the millisecond in which they are due.
//!
//! They fire by deadline and then in the order they were set. However many there are, they share few
//! groups, so setting, cancelling and firing one each take constant time in practice.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use crate::sys::{Slots, Ticket};

/// Names a timer. Once the timer is spent or cleared, and on any other loop, the id does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimerId(Ticket);

/// Milliseconds since the loop began.
pub(super) type Tick = u64;

/// The timers of a loop, each with its callback `C`.
pub(super) struct Schedule<C> {
    origin: Instant,
    timers: Slots<Timer<C>>,
    groups: BTreeMap<Tick, Group>,
    awaited: usize,
}

struct Timer<C> {
    /// Taken while an interval's callback runs.
    callback: Option<C>,
    /// `None` once the timer has left its group to fire.
    deadline: Option<Tick>,
    awaited: bool,
}

#[derive(Default)]
struct Group {
    /// Cleared timers stay listed until they are the majority.
    members: Vec<TimerId>,
    cleared: usize,
}

impl<C> Default for Schedule<C> {
    fn default() -> Self {
        Self { origin: Instant::now(), timers: Slots::default(), groups: BTreeMap::new(), awaited: 0 }
    }
}

impl<C> Schedule<C> {
    pub fn len(&self) -> usize {
        self.timers.len()
    }

    pub fn is_awaiting(&self) -> bool {
        self.awaited > 0
    }

    pub fn until_next(&self, now: Instant) -> Option<Duration> {
        let (&deadline, _) = self.groups.first_key_value()?;
        Some(Duration::from_millis(deadline).saturating_sub(now - self.origin))
    }

    pub fn take_due(&mut self, now: Instant) -> Vec<TimerId> {
        let mut due = Vec::new();
        while let Some(group) = self.groups.first_entry()
            && Duration::from_millis(*group.key()) <= now - self.origin
        {
            let members = group.remove().members;
            if due.is_empty() { due = members } else { due.extend(members) }
        }
        for id in &due {
            if let Some(timer) = self.timers.get_mut(id.0) {
                timer.deadline = None;
            }
        }
        due
    }

    /// Rounds up, so that no timer is early; but a zero delay does not wait for the next millisecond.
    pub fn deadline(&self, delay: Duration) -> Tick {
        let rounding = if delay.is_zero() { Duration::ZERO } else { Duration::from_nanos(999_999) };
        let at = self.origin.elapsed().saturating_add(delay).saturating_add(rounding);
        at.as_secs().saturating_mul(1000).saturating_add(at.subsec_millis().into())
    }

    pub fn add(&mut self, deadline: Tick, callback: C) -> TimerId {
        self.awaited += 1;
        let ticket =
            self.timers.insert(Timer { callback: Some(callback), deadline: Some(deadline), awaited: true });
        self.groups.entry(deadline).or_default().members.push(TimerId(ticket));
        TimerId(ticket)
    }

    /// Sets an interval whose callback is running for its next time, unless it was cleared.
    pub fn repeat(&mut self, id: TimerId, deadline: Tick, callback: C) {
        if let Some(timer) = self.timers.get_mut(id.0) {
            self.groups.entry(deadline).or_default().members.push(id);
            timer.deadline = Some(deadline);
            timer.callback = Some(callback);
        }
    }

    /// Takes the callback of a timer that is due, unless it was cleared.
    pub fn take_callback(&mut self, id: TimerId) -> Option<C> {
        self.timers.get_mut(id.0)?.callback.take()
    }

    /// Removes a timer whose callback has run, unless that set it again.
    pub fn remove_if_spent(&mut self, id: TimerId) {
        if self.timers.get_mut(id.0).is_some_and(|timer| timer.callback.is_none()) {
            self.remove(id);
        }
    }

    /// Lets the loop end although this timer is set.
    pub fn unref(&mut self, id: TimerId) {
        if let Some(timer) = self.timers.get_mut(id.0) {
            self.awaited -= usize::from(std::mem::take(&mut timer.awaited));
        }
    }

    /// Says whether the timer was set.
    pub fn remove(&mut self, id: TimerId) -> bool {
        let Some(timer) = self.timers.remove(id.0) else { return false };
        self.awaited -= usize::from(timer.awaited);
        if let Some(Entry::Occupied(mut entry)) = timer.deadline.map(|deadline| self.groups.entry(deadline)) {
            let group = entry.get_mut();
            group.cleared += 1;
            if group.cleared == group.members.len() {
                entry.remove();
            } else if group.cleared > group.members.len() / 2 {
                group.members.retain(|id| self.timers.get_mut(id.0).is_some());
                group.cleared = 0;
            }
        }
        true
    }
}
