//! The one table of a server's deadlines: those of its connections, and of their multiplexed streams.
//!
//! A deadline moves twice for every request and is almost never reached. So an entry only says what is
//! awaited and since when, and one timer sweeps the table. The table has no clock: it is told the time.

use std::time::{Duration, Instant};

use slab::Slab;

use super::limits::Limits;

/// The unit of the table's times, which wrap after 497 days.
const TICK: Duration = Duration::from_millis(10);

/// How many connections are compared to find one to give up.
const SHED_SAMPLE: usize = 64;

/// How long a closing server waits for what may never come, such as a request that is on its way.
const LAST_CALL: Duration = Duration::from_millis(500);

/// Some clients take a stream's reset for a failure, unless they have had time to read the answer.
const TIME_TO_STOP: Duration = Duration::from_millis(250);

/// What a connection or a stream waits for.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Wait {
    /// The first bytes of a connection.
    Greeting,
    /// The rest of a request's head.
    Head,
    /// More of a request's body.
    Body,
    /// The handler's answer.
    Response,
    /// The next piece of a file.
    Disk,
    /// The client, to take more output.
    Send,
    /// The client, to open the window that its streams share.
    Window,
    /// The client, for every one of its streams. Those have deadlines of their own.
    Peer,
    /// The next piece of a streamed response, which may take any time.
    Stream,
    /// The next event in answer to a POST. A stop takes silence for the end of it.
    Events,
    /// The next piece of a tunnel or a subscription, which a stop cannot wait out.
    Endless,
    /// The client, to end a stream's upload that is no longer wanted.
    Stop,
    /// The next request.
    Idle,
    /// The client's close.
    Linger,
}

impl Wait {
    fn timeout(self, limits: &Limits, is_closing: bool) -> Duration {
        let usual = match self {
            Self::Greeting | Self::Head => limits.head_timeout,
            Self::Body => limits.body_timeout,
            Self::Response | Self::Disk => limits.response_timeout,
            Self::Send | Self::Window => limits.send_timeout,
            Self::Peer | Self::Stream | Self::Events | Self::Endless => Duration::MAX,
            Self::Stop => TIME_TO_STOP,
            Self::Idle => limits.idle_timeout,
            Self::Linger => limits.linger_timeout,
        };
        match self {
            Self::Greeting | Self::Idle | Self::Linger | Self::Endless if is_closing => usual.min(LAST_CALL),
            Self::Events if is_closing => 2 * LAST_CALL,
            _ => usual,
        }
    }

    /// Whether a transfer is under way whose pace is the client's.
    fn is_transfer(self) -> bool {
        matches!(self, Self::Body | Self::Send | Self::Window | Self::Peer)
    }
}

/// What a look at a connection's transport has shown.
#[derive(Clone, Copy, Default)]
pub(super) struct Signs {
    /// The client is still working through output that the kernel holds.
    pub is_draining: bool,
    /// It has moved more than a trickle since this was last said.
    pub has_made_a_stride: bool,
}

/// Names an entry of the table.
#[derive(Clone, Copy, PartialEq, Debug)]
pub(super) struct Place(u32);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Connection,
    /// A connection that is not receiving, and so would not notice its client's leaving.
    Deaf,
    Stream,
}

struct Entry<T> {
    member: T,
    since: u32,
    /// For how long a transfer has only trickled. A byte now and then puts off a timeout, but not this.
    trickling: u16,
    wait: Wait,
    kind: Kind,
}

pub(super) struct Deadlines<T> {
    entries: Slab<Entry<T>>,
    connections: usize,
    limits: Limits,
    origin: Instant,
    swept_at: u32,
    closing_since: Option<u32>,
    shed_cursor: usize,
}

fn ticks(time: Duration) -> u32 {
    time.as_nanos().div_ceil(TICK.as_nanos()).try_into().unwrap_or(u32::MAX)
}

impl<T: Clone> Deadlines<T> {
    pub fn new(now: Instant, limits: Limits) -> Self {
        let entries = Slab::new();
        Self {
            entries,
            connections: 0,
            limits,
            origin: now,
            swept_at: 0,
            closing_since: None,
            shed_cursor: 0,
        }
    }

    #[inline]
    fn tick(&self, now: Instant) -> u32 {
        let age = now.saturating_duration_since(self.origin);
        (age.as_secs() as u32).wrapping_mul(100).wrapping_add(age.subsec_millis() / 10)
    }

    /// Replaces the timeouts. What has been waited so far still counts, as time.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    /// Shortens the waits that a stop cannot sit out.
    pub fn begin_closing(&mut self, now: Instant) {
        let now = self.tick(now);
        self.closing_since.get_or_insert(now);
        for (_, entry) in
            self.entries.iter_mut().filter(|(_, entry)| matches!(entry.wait, Wait::Greeting | Wait::Idle))
        {
            entry.since = now;
        }
    }

    /// Returns how often the table is to be swept.
    pub fn period(&self) -> Duration {
        let waits = [Wait::Head, Wait::Body, Wait::Response, Wait::Send, Wait::Idle, Wait::Linger];
        let shortest =
            waits.map(|wait| wait.timeout(&self.limits, self.closing_since.is_some())).into_iter().min();
        (shortest.unwrap_or_default() / 8).clamp(TICK, Duration::from_secs(1))
    }

    pub fn connections(&self) -> usize {
        self.connections
    }

    pub fn add(&mut self, now: Instant, member: T, kind: Kind, wait: Wait) -> Place {
        self.connections += usize::from(kind != Kind::Stream);
        Place(self.entries.insert(Entry { member, since: self.tick(now), trickling: 0, wait, kind }) as u32)
    }

    /// Gives a connection's entry to the protocol that takes it over, with the time that it has waited.
    pub fn hand_over(&mut self, place: Place, member: T, wait: Wait) {
        let entry = &mut self.entries[place.0 as usize];
        entry.member = member;
        entry.wait = wait;
    }

    pub fn remove(&mut self, place: Place) {
        self.connections -= usize::from(self.entries.remove(place.0 as usize).kind != Kind::Stream);
    }

    #[inline]
    pub fn begin_wait(&mut self, now: Instant, place: Place, wait: Wait) {
        let since = self.tick(now);
        let entry = &mut self.entries[place.0 as usize];
        entry.since = since;
        entry.wait = wait;
    }

    pub fn set_deaf(&mut self, place: Place, is_deaf: bool) {
        self.entries[place.0 as usize].kind = if is_deaf { Kind::Deaf } else { Kind::Connection };
    }

    /// Returns the entries that have waited too long. `inspect` looks at a connection for progress that
    /// no event has told of.
    pub fn sweep(
        &mut self,
        now: Instant,
        mut inspect: impl FnMut(&T, Wait) -> Signs,
    ) -> Vec<(T, Place, Wait)> {
        let now = self.tick(now);
        let elapsed =
            now.wrapping_sub(std::mem::replace(&mut self.swept_at, now)).min(ticks(self.period())) as u16;
        let mut patience = [None; Wait::Linger as usize + 1];
        let mut late = Vec::new();
        for (index, entry) in &mut self.entries {
            let wait = entry.wait;
            let since = self.closing_since.filter(|_| wait == Wait::Endless).unwrap_or(entry.since);
            let allowed = patience[wait as usize]
                .get_or_insert_with(|| ticks(wait.timeout(&self.limits, self.closing_since.is_some())));
            let is_late = now.wrapping_sub(since) > *allowed;
            // A connection may look idle while the kernel still delivers its last response.
            let is_about_output = matches!(wait, Wait::Send | Wait::Window | Wait::Disk)
                || (is_late && matches!(wait, Wait::Idle | Wait::Linger));
            let signs = match entry.kind {
                Kind::Stream => Signs::default(),
                Kind::Connection if !is_about_output && !wait.is_transfer() => Signs::default(),
                Kind::Connection | Kind::Deaf => inspect(&entry.member, wait),
            };
            let trickles = wait.is_transfer() && !signs.has_made_a_stride;
            entry.trickling = if trickles { entry.trickling.saturating_add(elapsed) } else { 0 };
            if is_about_output && signs.is_draining {
                entry.since = now;
            } else if is_late {
                late.push((entry.member.clone(), Place(index as u32), wait));
            }
        }
        late
    }

    /// Whether the entry still has the wait for which a sweep found it late.
    pub fn is_waiting(&self, place: Place, wait: Wait) -> bool {
        self.entries.get(place.0 as usize).is_some_and(|entry| entry.wait == wait)
    }

    pub fn all_connections(&self) -> Vec<T> {
        let connections = self.entries.iter().filter(|(_, entry)| entry.kind != Kind::Stream);
        connections.map(|(_, entry)| entry.member.clone()).collect()
    }

    /// Returns a connection to give up for a new one: of a sample, the one whose client has been quiet longest.
    pub fn least_useful(&mut self, now: Instant, spares_newcomers: bool) -> Option<T> {
        let now = self.tick(now);
        let size = self.entries.capacity().max(1);
        let mut last = self.shed_cursor;
        let sample = (self.shed_cursor..self.shed_cursor + size)
            .map(|index| index % size)
            .inspect(|&index| last = index)
            .filter_map(|index| self.entries.get(index).filter(|entry| entry.kind != Kind::Stream))
            .take(SHED_SAMPLE);
        let ranked =
            sample.filter_map(|entry| Some((self.uselessness(entry, now, spares_newcomers)?, entry)));
        let member = ranked.max_by_key(|(ticks, _)| *ticks).map(|(_, entry)| entry.member.clone());
        self.shed_cursor = last + 1;
        member
    }

    /// `None` for a connection that is of use. One with a request under way is, unless that has been stuck
    /// or trickling for an eighth of its timeout.
    fn uselessness(&self, entry: &Entry<T>, now: u32, spares_newcomers: bool) -> Option<u32> {
        let waited = now.wrapping_sub(entry.since);
        let stuck_for_a_part_of = |timeout: Duration| {
            let trickling = u32::from(entry.trickling);
            (trickling > ticks(timeout / 8).min(u32::from(u16::MAX) - 1)).then_some(trickling)
        };
        match entry.wait {
            Wait::Greeting | Wait::Head if spares_newcomers && waited <= ticks(self.period()) => None,
            Wait::Greeting | Wait::Head | Wait::Idle | Wait::Linger => Some(waited),
            Wait::Body => stuck_for_a_part_of(self.limits.body_timeout),
            Wait::Send | Wait::Window | Wait::Peer => stuck_for_a_part_of(self.limits.send_timeout),
            Wait::Response | Wait::Disk | Wait::Stream | Wait::Events | Wait::Endless | Wait::Stop => None,
        }
    }
}

#[cfg(test)]
#[path = "deadlines_tests.rs"]
mod tests;
