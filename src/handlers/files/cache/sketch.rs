//! Counts recent requests for what the cache does not hold, in fixed memory and without a lock.
//!
//! It is TinyLFU's count-min sketch. A name has four counters in one cache line, and its count is the least
//! of them. Counts halve with each period, which a line notices when it is next touched, so nobody sweeps
//! the table. Threads that race can lose a count, which does no harm.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::Instant;

const COUNTERS_PER_LINE: usize = 31;

/// A period ends with this time, or sooner once the table has taken in so many that it would grow noisy.
pub(super) const HALF_LIFE_SECONDS: u64 = 60;
const ADDITIONS_PER_LINE: u64 = 8;

#[derive(Default)]
#[repr(align(64))]
struct Line {
    period: AtomicU16,
    counters: [AtomicU16; COUNTERS_PER_LINE],
}

pub struct Sketch {
    lines: Box<[Line]>,
    additions: AtomicU64,
    began: Instant,
}

impl Sketch {
    pub fn new(bytes: usize) -> Self {
        let lines = (0..bytes.div_ceil(size_of::<Line>())).map(|_| Line::default()).collect();
        Self { lines, additions: AtomicU64::new(0), began: Instant::now() }
    }

    /// Counts one more for `hash`, and returns its count.
    pub fn add(&self, hash: u64, now: Instant) -> u32 {
        let counters = self.counters(hash, self.additions.fetch_add(1, Relaxed), now);
        let count = least(counters).saturating_add(1);
        for counter in counters {
            if counter.load(Relaxed) < count {
                counter.store(count, Relaxed);
            }
        }
        count.into()
    }

    pub fn count(&self, hash: u64, now: Instant) -> u32 {
        least(self.counters(hash, self.additions.load(Relaxed), now)).into()
    }

    fn counters(&self, hash: u64, additions: u64, now: Instant) -> [&AtomicU16; 4] {
        let line = &self.lines[(hash >> 32) as usize % self.lines.len()];
        let by_time = now.saturating_duration_since(self.began).as_secs() / HALF_LIFE_SECONDS;
        let period = (by_time + additions / (ADDITIONS_PER_LINE * self.lines.len() as u64)) as u16;
        // Another thread's clock may be one period ahead of ours.
        let halvings = period.wrapping_sub(line.period.load(Relaxed));
        if halvings != 0 && halvings != u16::MAX {
            line.period.store(period, Relaxed);
            for counter in &line.counters {
                counter.store(counter.load(Relaxed).unbounded_shr(halvings.into()), Relaxed);
            }
        }
        (hash as u32).to_le_bytes().map(|byte| &line.counters[usize::from(byte) % COUNTERS_PER_LINE])
    }
}

fn least(counters: [&AtomicU16; 4]) -> u16 {
    counters.iter().fold(u16::MAX, |least, counter| least.min(counter.load(Relaxed)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_hot_name_stands_out_of_a_scan_and_fades_with_time() {
        let sketch = Sketch::new(64 << 10);
        let now = Instant::now();
        let mut names = fastrand::Rng::with_seed(1);
        let hot = names.u64(..);
        let mut overrated = 0;
        for request in 0..200_000 {
            if request % 50 == 0 {
                sketch.add(hot, now);
            }
            overrated += usize::from(sketch.add(names.u64(..), now) > 2);
        }
        assert!(sketch.count(hot, now) > 100 && overrated < 2000, "{overrated} were overrated");
        assert_eq!(sketch.count(hot, now + Duration::from_secs(20 * HALF_LIFE_SECONDS)), 0);
    }
}
