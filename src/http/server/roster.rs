//! A server's open connections and their deadlines.
//!
//! A deadline moves twice for every request and is almost never reached. So it is a number in a dense
//! table, set by a store, and one timer sweeps the table while it has entries.

use std::rc::{Rc, Weak};
use std::time::Duration;

use slab::Slab;

use super::limits::{Limits, Wait};
use crate::net::Link;
use crate::reactor::Loop;

/// How many connections are compared to find one to give up.
const SHED_SAMPLE: usize = 64;

pub(super) trait Member {
    /// What the connection was waiting for has not come.
    fn time_out(self: Rc<Self>, lp: &mut Loop);
    /// The server is closing: end now if there is no request in flight, or else after it.
    fn retire(self: Rc<Self>, lp: &mut Loop);
    fn abort(self: Rc<Self>, lp: &mut Loop);
    fn link(&self) -> &Link;
}

#[derive(Clone, Copy)]
pub(super) struct Place(u32);

struct Entry {
    member: Weak<dyn Member>,
    since: u32,
    wait: Wait,
    /// For how many ticks a transfer has only trickled. A byte now and then puts off a timeout, but not this.
    trickling: u16,
}

pub(super) struct Roster {
    entries: Slab<Entry>,
    tick: u32,
    period: Duration,
    /// Ticks allowed for each kind of wait.
    patience: [u32; 8],
    shed_cursor: usize,
}

impl Roster {
    pub fn new(limits: &Limits) -> Self {
        let mut roster =
            Self { entries: Slab::new(), tick: 0, period: Duration::ZERO, patience: [0; 8], shed_cursor: 0 };
        roster.set_limits(limits);
        roster
    }

    pub fn set_limits(&mut self, limits: &Limits) {
        let shortest = limits.timeouts().into_iter().min().unwrap_or_default();
        self.period = (shortest / 8).clamp(Duration::from_millis(5), Duration::from_secs(1));
        let ticks =
            |time: Duration| time.as_nanos().div_ceil(self.period.as_nanos()).try_into().unwrap_or(u32::MAX);
        self.patience = limits.timeouts().map(ticks);
    }

    pub fn period(&self) -> Duration {
        self.period
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn add(&mut self, member: Weak<dyn Member>) -> Place {
        Place(self.entries.insert(Entry { member, since: self.tick, wait: Wait::Head, trickling: 0 }) as u32)
    }

    pub fn remove(&mut self, place: Place) {
        self.entries.remove(place.0 as usize);
    }

    #[inline]
    pub fn begin_wait(&mut self, place: Place, wait: Wait) {
        let entry = &mut self.entries[place.0 as usize];
        (entry.since, entry.wait) = (self.tick, wait);
    }

    /// Moves on by one period, and returns the connections that have waited too long.
    pub fn sweep(&mut self) -> Vec<Rc<dyn Member>> {
        self.tick = self.tick.wrapping_add(1);
        for (_, entry) in &mut self.entries {
            let trickles = matches!(entry.wait, Wait::Body | Wait::Send | Wait::Peer)
                && entry.member.upgrade().is_some_and(|member| !member.link().has_made_a_stride());
            entry.trickling = if trickles { entry.trickling.saturating_add(1) } else { 0 };
        }
        self.select(|entry| self.waited(entry) > self.patience[entry.wait as usize])
    }

    pub fn all(&self) -> Vec<Rc<dyn Member>> {
        self.select(|_| true)
    }

    fn select(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Rc<dyn Member>> {
        self.entries
            .iter()
            .filter(|(_, entry)| wanted(entry))
            .filter_map(|(_, entry)| entry.member.upgrade())
            .collect()
    }

    fn waited(&self, entry: &Entry) -> u32 {
        self.tick.wrapping_sub(entry.since)
    }

    /// A connection to give up for a new one: of a sample, the one whose client has been quiet longest.
    /// One with a request under way is taken only if that has been stuck, or trickling, for a while.
    pub fn least_useful(&mut self, spares_newcomers: bool) -> Option<Rc<dyn Member>> {
        let size = self.entries.capacity().max(1);
        let indexes = (self.shed_cursor..self.shed_cursor + size).map(|index| index % size);
        let mut last = self.shed_cursor;
        let sample = indexes
            .inspect(|&index| last = index)
            .filter_map(|index| self.entries.get(index))
            .take(SHED_SAMPLE);
        let uselessness =
            |entry: &Entry| match entry.wait {
                Wait::Head if spares_newcomers && self.waited(entry) <= 1 => None,
                Wait::Head | Wait::Idle | Wait::Linger => Some(self.waited(entry)),
                Wait::Body => Some(entry.trickling.into())
                    .filter(|&ticks| ticks > self.patience[Wait::Body as usize] / 8),
                Wait::Send | Wait::Peer => Some(entry.trickling.into())
                    .filter(|&ticks| ticks > self.patience[Wait::Send as usize] / 8),
                Wait::Response | Wait::Stream => None,
            };
        let worst =
            sample.filter_map(|entry| Some((uselessness(entry)?, entry))).max_by_key(|(ticks, _)| *ticks);
        let member = worst.and_then(|(_, entry)| entry.member.upgrade());
        self.shed_cursor = last + 1;
        member
    }
}
