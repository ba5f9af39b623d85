//! Whose turn it is among upstreams, as one loop sees them.
//!
//! One that has failed rests, for longer each time. After its rest it gets one request as a trial.

use std::cell::Cell;
use std::time::{Duration, Instant};

const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(8);

pub(super) struct Upstreams {
    rests: Box<[Cell<Option<Rest>>]>,
    turn: Cell<usize>,
}

#[derive(Clone, Copy)]
struct Rest {
    failed_at: Instant,
    until: Instant,
    length: Duration,
}

impl Upstreams {
    pub fn new(count: usize) -> Self {
        Self { rests: (0..count).map(|_| Cell::new(None)).collect(), turn: Cell::new(0) }
    }

    /// The next that is not resting. If all are, the one whose failure is oldest, since that is better
    /// than a certain error.
    pub fn choose(&self, now: Instant, except: &[usize]) -> usize {
        let (count, turn) = (self.rests.len(), self.turn.get());
        let others = (turn..turn + count).map(|index| index % count).filter(|index| !except.contains(index));
        let awake =
            others.clone().find(|&index| self.rests[index].get().is_none_or(|rest| rest.until <= now));
        let chosen =
            awake.or_else(|| others.min_by_key(|&index| self.rests[index].get().map(|rest| rest.failed_at)));
        let chosen = chosen.unwrap_or(0);
        self.turn.set((chosen + 1) % count);
        if awake.is_some() {
            // So that there is one trial at a time.
            self.rests[chosen].update(|rest| {
                rest.map(|rest| (rest, LONGEST_REST.min(rest.length * 2))).map(|(rest, length)| Rest {
                    until: now + length,
                    length,
                    ..rest
                })
            });
        }
        chosen
    }

    pub fn note_failure(&self, index: usize, now: Instant) {
        let length = self.rests[index].get().map_or(FIRST_REST, |rest| rest.length);
        self.rests[index].set(Some(Rest { failed_at: now, until: now + length, length }));
    }

    /// Whether it had failed before.
    pub fn note_success(&self, index: usize) -> bool {
        self.rests[index].take().is_some()
    }
}
