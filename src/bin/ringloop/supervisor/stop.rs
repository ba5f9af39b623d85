//! Stopping: give notice, drain, write the last lines, and exit.

use std::rc::Rc;
use std::time::Duration;

use ringloop::Loop;

use super::sockets::Sockets;
use super::state::{Phase, Supervisor};
use super::systemd::News;

/// Something that has asked for `/healthz` within this time is taken to be a balancer.
const POLLED_WITHIN: Duration = Duration::from_secs(30);

/// For a worker to report after its deadline, and for the access log to take the last lines.
const GRACE: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Each further signal cuts the current step short.
    pub(super) fn stop(self: &Rc<Self>, lp: &mut Loop) {
        match self.phase.get() {
            Phase::Serving => {
                self.phase.set(Phase::GivingNotice);
                self.systemd.tell(lp, News::Stopping);
                let polled = self.health_checked_at.get().is_some_and(|at| at.elapsed() < POLLED_WITHIN);
                let notice = if polled { self.plan().limits.stop_notice.0 } else { Duration::ZERO };
                if !notice.is_zero() {
                    tracing::info!("stopping in {notice:?}; /healthz fails from now on");
                }
                let this = Rc::clone(self);
                lp.set_timeout(notice, move |lp| this.drain(lp));
            }
            Phase::GivingNotice => Rc::clone(self).drain(lp),
            Phase::Draining => self.close_workers(lp, Duration::ZERO),
        }
    }

    fn drain(self: Rc<Self>, lp: &mut Loop) {
        if self.phase.replace(Phase::Draining) != Phase::Draining {
            if self.plan().path.is_some() {
                tracing::info!("stopping");
            }
            self.sockets.replace(Sockets::default());
            self.close_workers(lp, self.plan().limits.stop_timeout.0);
        }
    }

    fn close_workers(self: &Rc<Self>, lp: &mut Loop, deadline: Duration) {
        let this = Rc::clone(self);
        self.ask_all(
            lp,
            deadline + GRACE,
            move |lp, worker, done| worker.drain(lp, deadline, done),
            move |lp, _| {
                let (written, late) = (Rc::clone(&this), Rc::clone(&this));
                this.access_log.when_written(lp, Box::new(move |lp, ()| written.exit(lp, Ok(()))));
                lp.set_timeout(GRACE, move |lp| {
                    tracing::warn!("the access log is stalled; its last lines are lost");
                    late.exit(lp, Ok(()));
                });
            },
        );
    }
}
