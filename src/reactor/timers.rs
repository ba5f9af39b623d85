//! Timers, grouped by the millisecond in which they are due.
//!
//! They fire by deadline and then in the order they were set. However many there are, they share few
//! groups, so setting, cancelling and firing one each take constant time in practice.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::panic::Location;
use std::time::{Duration, Instant};

use super::{Loop, Site, Stored};
use crate::sys::{Slots, Ticket};

/// Names a timer. Once the timer is spent or cleared, the id does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimerId(Ticket);

/// Milliseconds since the loop began.
type Tick = u64;

pub(super) struct Timers {
    origin: Instant,
    timers: Slots<Timer>,
    groups: BTreeMap<Tick, Group>,
    awaited: usize,
}

struct Timer {
    /// Taken while an interval's callback runs.
    callback: Option<Stored<TimerId>>,
    /// `None` once the timer has left its group to fire.
    deadline: Option<Tick>,
    awaited: bool,
}

#[derive(Default)]
struct Group {
    /// Cleared timers stay listed until they are the majority.
    tickets: Vec<Ticket>,
    cleared: usize,
}

impl Default for Timers {
    fn default() -> Self {
        Self { origin: Instant::now(), timers: Slots::default(), groups: BTreeMap::new(), awaited: 0 }
    }
}

impl Timers {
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

    pub fn take_due(&mut self, now: Instant) -> Vec<Ticket> {
        let mut due = Vec::new();
        while let Some(group) = self.groups.first_entry()
            && Duration::from_millis(*group.key()) <= now - self.origin
        {
            let tickets = group.remove().tickets;
            if due.is_empty() { due = tickets } else { due.extend(tickets) }
        }
        for &ticket in &due {
            if let Some(timer) = self.timers.get_mut(ticket) {
                timer.deadline = None;
            }
        }
        due
    }

    /// Rounds up, so that no timer is early; but a zero delay does not wait for the next millisecond.
    fn deadline(&self, delay: Duration) -> Tick {
        let rounding = if delay.is_zero() { Duration::ZERO } else { Duration::from_nanos(999_999) };
        let at = self.origin.elapsed().saturating_add(delay).saturating_add(rounding);
        at.as_secs().saturating_mul(1000).saturating_add(at.subsec_millis().into())
    }

    fn add(&mut self, deadline: Tick, callback: Stored<TimerId>) -> TimerId {
        self.awaited += 1;
        let ticket =
            self.timers.insert(Timer { callback: Some(callback), deadline: Some(deadline), awaited: true });
        self.groups.entry(deadline).or_default().tickets.push(ticket);
        TimerId(ticket)
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Timer> {
        let timer = self.timers.remove(ticket)?;
        self.awaited -= usize::from(timer.awaited);
        if let Some(Entry::Occupied(mut entry)) = timer.deadline.map(|deadline| self.groups.entry(deadline)) {
            let group = entry.get_mut();
            group.cleared += 1;
            if group.cleared == group.tickets.len() {
                entry.remove();
            } else if group.cleared > group.tickets.len() / 2 {
                group.tickets.retain(|&ticket| self.timers.get_mut(ticket).is_some());
                group.cleared = 0;
            }
        }
        Some(timer)
    }
}

impl Loop {
    /// Calls `callback` once, no sooner than `delay` from now, and never in this turn.
    #[track_caller]
    pub fn set_timeout(&mut self, delay: Duration, callback: impl FnOnce(&mut Loop) + 'static) -> TimerId {
        self.timers.add(self.timers.deadline(delay), Stored::new(|lp, _| callback(lp)))
    }

    /// Calls `callback` every `period` (at least a millisecond) with the timer's id, until that is cleared.
    ///
    /// The calls do not drift. If the loop falls behind, the missed ones are skipped.
    #[track_caller]
    pub fn set_interval(
        &mut self,
        period: Duration,
        callback: impl FnMut(&mut Loop, TimerId) + 'static,
    ) -> TimerId {
        let period = Tick::try_from(period.as_nanos().div_ceil(1_000_000)).unwrap_or(Tick::MAX).max(1);
        let deadline = self.timers.deadline(Duration::from_millis(period));
        let interval = Interval { callback, deadline, period, site: Location::caller() };
        self.timers.add(deadline, Box::new(interval).into_callback())
    }

    /// Stops a timeout or an interval, and says whether it was still set.
    pub fn clear_timer(&mut self, timer: TimerId) -> bool {
        self.timers.remove(timer.0).is_some()
    }

    /// Lets the loop end although this timer is set. It still fires while the loop runs for other reasons.
    pub fn unref_timer(&mut self, timer: TimerId) {
        if let Some(timer) = self.timers.timers.get_mut(timer.0) {
            self.timers.awaited -= usize::from(std::mem::take(&mut timer.awaited));
        }
    }

    pub(super) fn run_timers(&mut self, due: Vec<Ticket>) {
        for ticket in due {
            let Some(callback) = self.timers.timers.get_mut(ticket).and_then(|timer| timer.callback.take())
            else {
                continue;
            };
            self.dispatch(|lp| callback.call(lp, TimerId(ticket)));
            if self.timers.timers.get_mut(ticket).is_some_and(|timer| timer.callback.is_none()) {
                self.timers.remove(ticket);
            }
        }
    }
}

struct Interval<F> {
    callback: F,
    deadline: Tick,
    period: Tick,
    site: Site,
}

impl<F: FnMut(&mut Loop, TimerId) + 'static> Interval<F> {
    fn into_callback(self: Box<Self>) -> Stored<TimerId> {
        Stored::at(self.site, |lp, id| self.fire(lp, id))
    }

    fn fire(mut self: Box<Self>, lp: &mut Loop, id: TimerId) {
        lp.shield(|lp| (self.callback)(lp, id));
        let timers = &mut lp.timers;
        let periods = timers.deadline(Duration::ZERO).saturating_sub(self.deadline) / self.period + 1;
        self.deadline = self.deadline.saturating_add(periods * self.period);
        if let Some(timer) = timers.timers.get_mut(id.0) {
            timers.groups.entry(self.deadline).or_default().tickets.push(id.0);
            timer.deadline = Some(self.deadline);
            timer.callback = Some(self.into_callback());
        }
    }
}
