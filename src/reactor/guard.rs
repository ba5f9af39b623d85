//! Reports callbacks that clog the loop.
//!
//! The loop's part is two stores and a look at the coarse clock for each callback. A thread of the
//! guard's own notices a callback that is still stuck, and makes every report, since that can block.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use crossbeam_queue::ArrayQueue;
use nix::time::ClockId;

use crate::sys::AtomicLocation;

/// Reports that may wait for a slow reporter. More are counted but not reported.
const MAX_UNREPORTED: usize = 64;

/// Set in the pulse while the loop waits for events.
const RESTING: u64 = 1 << 63;

/// The source line that registered a callback.
pub(crate) type Site = &'static std::panic::Location<'static>;

/// A callback that has kept the loop from its other work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stall {
    /// The source line that registered the callback.
    pub site: &'static std::panic::Location<'static>,
    /// How long it ran, to within a few milliseconds.
    pub duration: Duration,
    /// It had not returned yet. Another report follows when it does.
    pub still_running: bool,
}

impl fmt::Display for Stall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blocked =
            if self.still_running { "is still blocking the loop after" } else { "blocked the loop for" };
        write!(formatter, "the callback from {} {blocked} {} ms", self.site, self.duration.as_millis())
    }
}

pub(super) type Reporter = Arc<dyn Fn(&Stall) + Send + Sync>;

pub(super) fn log(stall: &Stall) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{stall}");
    } else {
        eprintln!("ringloop: {stall}; move slow work into `offload`");
    }
}

pub(super) struct Guard {
    shared: Arc<Shared>,
    watcher: Option<JoinHandle<()>>,
    threshold_nanos: u64,
    began_nanos: u64,
    stalls: u64,
}

struct Shared {
    /// When the current callback began, or the last one ended, with `RESTING`.
    pulse: AtomicU64,
    site: AtomicLocation,
    /// The site that the watcher found stuck. One callback can lead on to others before it returns.
    stuck_at: AtomicLocation,
    ended: ArrayQueue<Stall>,
    /// The watcher sleeps until the loop wakes it, so that an idle process uses no CPU.
    dozing: AtomicBool,
    closed: AtomicBool,
}

#[inline]
fn coarse_nanos() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC_COARSE.now().expect("Linux has this clock");
    now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64
}

impl Guard {
    pub fn start(threshold: Option<Duration>, report: Reporter) -> io::Result<Self> {
        let (site, stuck_at, dozing, closed) = Default::default();
        let ended = ArrayQueue::new(MAX_UNREPORTED);
        let shared =
            Arc::new(Shared { pulse: AtomicU64::new(RESTING), site, stuck_at, ended, dozing, closed });
        let watcher = threshold.map(|threshold| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name("guard".into()).spawn(move || shared.watch(threshold, &*report))
        });
        let threshold_nanos = threshold.and_then(|time| time.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        Ok(Self { shared, watcher: watcher.transpose()?, threshold_nanos, began_nanos: 0, stalls: 0 })
    }

    pub fn stalls(&self) -> u64 {
        self.stalls
    }

    #[inline]
    pub fn blame(&self, site: Site) {
        self.shared.site.set(Some(site));
    }

    #[inline]
    pub fn callback_ended(&mut self) {
        if self.watcher.is_none() {
            return;
        }
        let now = coarse_nanos();
        let took = now - std::mem::replace(&mut self.began_nanos, now);
        self.shared.pulse.store(now, Relaxed);
        if took > self.threshold_nanos {
            self.stalled(Duration::from_nanos(took));
        }
    }

    #[cold]
    fn stalled(&mut self, duration: Duration) {
        self.stalls += 1;
        if let Some(site) = self.shared.stuck_at.get().or(self.shared.site.get()) {
            let _ = self.shared.ended.push(Stall { site, duration, still_running: false });
        }
        self.shared.stuck_at.set(None);
        self.wake_watcher();
    }

    pub fn rest(&self) {
        self.shared.pulse.store(self.began_nanos | RESTING, Relaxed);
    }

    pub fn resume(&mut self) {
        if self.watcher.is_some() {
            self.began_nanos = coarse_nanos();
            self.shared.pulse.store(self.began_nanos, SeqCst);
            if self.shared.dozing.load(SeqCst) && self.shared.dozing.swap(false, SeqCst) {
                self.wake_watcher();
            }
        }
    }

    fn wake_watcher(&self) {
        if let Some(watcher) = &self.watcher {
            watcher.thread().unpark();
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.wake_watcher();
        self.watcher.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn watch(&self, threshold: Duration, report: &dyn Fn(&Stall)) {
        let (mut previous, mut reported) = (0, 0);
        loop {
            let closed = self.closed.load(SeqCst);
            while let Some(stall) = self.ended.pop() {
                report(&stall);
            }
            if closed {
                return;
            }
            let pulse = self.pulse.load(SeqCst);
            let unchanged = std::mem::replace(&mut previous, pulse) == pulse;
            let duration = Duration::from_nanos(coarse_nanos().saturating_sub(pulse));
            if pulse & RESTING != 0 && unchanged {
                self.doze(pulse);
            } else if duration <= threshold || pulse == reported {
                let due = threshold.checked_sub(duration).unwrap_or(threshold);
                thread::park_timeout(due.max(Duration::from_millis(2)));
            } else if let Some(site) = self.site.get() {
                reported = pulse;
                self.stuck_at.set(Some(site));
                report(&Stall { site, duration, still_running: true });
            }
        }
    }

    fn doze(&self, pulse: u64) {
        self.dozing.store(true, SeqCst);
        if self.pulse.load(SeqCst) == pulse {
            thread::park();
        }
    }
}
