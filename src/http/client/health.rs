//! What is known of each upstream's health, shared by all loops.
//!
//! An upstream that fails rests. After its rest it gets one request as a trial, and each trial doubles the
//! next rest. Any answer ends all of that.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::url::Origin;

const FIRST_REST_MS: u64 = 1000;
const MAX_DOUBLINGS: u32 = 3;
/// An upstream has hung if the requests that were given up since its last answer waited this long in sum.
const HUNG_AFTER_MS: u64 = 1000;

/// The health of upstreams, by their origin. Clones are the same, and can go to other loops.
///
/// Groups that share one learn from each other's failures, and a group that replaces another knows what
/// that one knew.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<HashMap<Origin, Arc<Condition>>>>);

impl Health {
    #[expect(
        clippy::disallowed_methods,
        reason = "held for a look-up when a group is made, not for requests"
    )]
    pub(super) fn of(&self, origin: &Origin) -> Arc<Condition> {
        let mut conditions = self.0.lock().expect("nothing panics under it");
        if conditions.len() == conditions.capacity() {
            conditions.retain(|_, condition| Arc::strong_count(condition) > 1 || !condition.is_well());
        }
        Arc::clone(conditions.entry(origin.clone()).or_insert_with(|| Arc::new(Condition::new())))
    }
}

/// The health of one upstream. A race between loops costs at most one request that goes elsewhere.
pub(super) struct Condition {
    epoch: Instant,
    /// Zero while it is well.
    rests_until_ms: AtomicU64,
    /// How many trials it has had since it was well.
    trials: AtomicU32,
    answered_at_ms: AtomicU64,
    waited_in_vain_ms: AtomicU64,
}

impl Condition {
    fn new() -> Self {
        Self {
            epoch: Instant::now(),
            rests_until_ms: AtomicU64::new(0),
            trials: AtomicU32::new(0),
            answered_at_ms: AtomicU64::new(0),
            waited_in_vain_ms: AtomicU64::new(0),
        }
    }

    fn millis(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.epoch).as_millis() as u64
    }

    fn is_well(&self) -> bool {
        self.rests_until_ms.load(Relaxed) == 0
    }

    /// Returns whether it takes a request now. At the end of a rest, only the first to ask is admitted.
    pub fn admit(&self, now: Instant) -> bool {
        let until = self.rests_until_ms.load(Relaxed);
        if until == 0 {
            return true;
        }
        let now = self.millis(now);
        let trials = MAX_DOUBLINGS.min(self.trials.load(Relaxed) + 1);
        let next = now + (FIRST_REST_MS << trials);
        let is_trial =
            until <= now && self.rests_until_ms.compare_exchange(until, next, Relaxed, Relaxed).is_ok();
        if is_trial {
            self.trials.store(trials, Relaxed);
        }
        is_trial
    }

    /// Orders resting upstreams: the least has failed the fewest trials, and has answered most recently.
    pub fn doubt(&self, now: Instant) -> (u32, u64) {
        let silent_ms = match self.answered_at_ms.load(Relaxed) {
            0 => u64::MAX,
            answered_at => self.millis(now).saturating_sub(answered_at),
        };
        (self.trials.load(Relaxed), silent_ms)
    }

    pub fn has_answered_since(&self, time: Instant) -> bool {
        self.answered_at_ms.load(Relaxed) > self.millis(time).max(1)
    }

    /// Notes an answer, and returns whether that ended a rest.
    pub fn note_answer(&self, now: Instant) -> bool {
        // Written at most once a millisecond, so that busy loops can share the cache line.
        let now = self.millis(now).max(1);
        if self.answered_at_ms.load(Relaxed) < now {
            self.answered_at_ms.store(now, Relaxed);
            self.waited_in_vain_ms.store(0, Relaxed);
        }
        if self.is_well() {
            return false;
        }
        self.trials.store(0, Relaxed);
        self.rests_until_ms.swap(0, Relaxed) != 0
    }

    /// Notes a failure, and returns whether it was well before.
    pub fn note_failure(&self, now: Instant) -> bool {
        let until = self.millis(now) + (FIRST_REST_MS << self.trials.load(Relaxed));
        self.rests_until_ms.swap(until, Relaxed) == 0
    }

    /// Notes a wait that was given up, and returns whether the upstream now counts as hung.
    pub fn note_wait_in_vain(&self, waited: Duration) -> bool {
        let waited = waited.as_millis() as u64;
        self.waited_in_vain_ms.fetch_add(waited, Relaxed) + waited >= HUNG_AFTER_MS
    }
}
