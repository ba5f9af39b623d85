//! Timeouts and intervals.

use std::panic::Location;
use std::time::Duration;

use super::schedule::{Tick, TimerId};
use super::{Loop, Site, Stored};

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
        self.timers.remove(timer)
    }

    /// Lets the loop end although this timer is set. It still fires while the loop runs for other reasons.
    pub fn unref_timer(&mut self, timer: TimerId) {
        self.timers.unref(timer);
    }

    pub(super) fn run_timers(&mut self, due: Vec<TimerId>) {
        for id in due {
            if let Some(callback) = self.timers.take_callback(id) {
                self.dispatch(|lp| callback.call(lp, id));
                self.timers.remove_if_spent(id);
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
        timers.repeat(id, self.deadline, self.into_callback());
    }
}
