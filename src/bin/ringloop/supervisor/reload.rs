//! Putting a plan into effect, at the start and on a reload.
//!
//! All that can fail is done first, off the loop, into a [`Setup`]. Only then does anything change.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use ringloop::{Callback, Done, Loop};

use super::sockets::Sockets;
use super::state::{Outcome, PATIENCE, Phase, Reloads, Supervisor};
use super::systemd::News;
use crate::log;
use crate::plan::Plan;

/// A plan with its sockets and its log open.
pub struct Setup {
    pub plan: Arc<Plan>,
    sockets: Sockets,
    access_log: Option<log::Destination>,
}

impl Setup {
    /// Blocks.
    pub fn new(plan: Plan, sockets: &Sockets) -> io::Result<Self> {
        let sockets = sockets.for_plan(&plan)?;
        let access_log = plan.access_log.as_ref().map(|(target, _)| log::open(target)).transpose()?;
        plan.prepare_stores()?;
        Ok(Self { plan: Arc::new(plan), sockets, access_log })
    }
}

impl Supervisor {
    pub(super) fn apply(self: Rc<Self>, lp: &mut Loop, setup: Setup, done: impl Callback<io::Result<()>>) {
        let Setup { plan, sockets, access_log } = setup;
        let listeners = sockets.sites(&plan);
        if let Err(error) = self.serve_metrics(lp, sockets.metrics(&plan)) {
            return done(lp, Err(error));
        }
        log::set_level(plan.log_level);
        for warning in &plan.warnings {
            tracing::warn!("{warning}");
        }
        ringloop::stream::set_budget(plan.memory.buffer_bytes);
        self.plan.replace(Arc::clone(&plan));
        self.sockets.replace(sockets);
        // A log that is turned off stays open until the workers have sent their last lines.
        let turned_off = access_log.is_none();
        if !turned_off {
            self.access_log.switch_to(lp, access_log);
        }
        let outlet = self.access_log.clone();
        let apply = move |lp: &mut Loop, worker: &mut crate::worker::Worker, answer: Done<_>| {
            worker.flush_log();
            let applied = worker.apply(lp, &plan, &listeners);
            answer(lp, applied);
        };
        self.ask_all(lp, PATIENCE, apply, move |lp, answers| {
            if turned_off {
                outlet.switch_to(lp, None);
            }
            done(lp, answers.and_then(|answers| answers.into_iter().collect()));
        });
    }

    pub(super) fn reload(self: &Rc<Self>, lp: &mut Loop, done: Done<Outcome>) {
        self.reloads.next.borrow_mut().push(done);
        if !self.reloads.running.replace(true) {
            Rc::clone(self).reload_now(lp);
        }
    }

    fn reload_now(self: Rc<Self>, lp: &mut Loop) {
        let askers = self.reloads.next.take();
        let running = self.plan();
        let sockets = self.sockets.borrow().clone();
        self.tell_unless_stopping(lp, News::Reloading);
        lp.offload(
            move || Setup::new(running.reread()?, &sockets),
            move |lp, setup| match setup.flatten() {
                _ if self.phase.get() != Phase::Serving => {
                    self.reloaded(lp, askers, Err("the server is stopping".into()))
                }
                Err(error) => self.reloaded(
                    lp,
                    askers,
                    Err(format!("{error}\nNothing was applied; the old config goes on serving.")),
                ),
                Ok(setup) => Rc::clone(&self).apply(lp, setup, |lp, applied| {
                    let outcome = applied.map(|()| {
                        let plan = self.plan();
                        plan.warnings
                            .iter()
                            .fold(plan.summary(), |text, warning| format!("{text}\nwarning: {warning}"))
                    });
                    self.reloaded(
                        lp,
                        askers,
                        outcome.map_err(|error| format!("not every worker has the new config: {error}")),
                    );
                }),
            },
        );
    }

    fn reloaded(self: Rc<Self>, lp: &mut Loop, askers: Vec<Done<Outcome>>, outcome: Outcome) {
        let Reloads { running, next, applied, failed, last_error } = &self.reloads;
        match &outcome {
            Ok(_) => tracing::info!("reloaded; listening on {}", self.urls().join(", ")),
            Err(error) => tracing::error!("the reload failed: {}", error.trim_start_matches("error: ")),
        }
        (if outcome.is_ok() { applied } else { failed }).update(|count| count + 1);
        last_error.replace(outcome.clone().err());
        let remark = if outcome.is_ok() { "" } else { "; the last reload failed" };
        self.tell_unless_stopping(lp, News::Ready(format!("Serving {}{remark}", self.plan().summary())));
        askers.into_iter().for_each(|done| done(lp, outcome.clone()));
        running.set(!next.borrow().is_empty());
        if running.get() {
            self.reload_now(lp);
        }
    }

    fn tell_unless_stopping(&self, lp: &mut Loop, news: News) {
        if self.phase.get() == Phase::Serving {
            self.systemd.tell(lp, news);
        }
    }

    pub(super) fn reopen_access_log(self: &Rc<Self>, lp: &mut Loop) {
        let (this, plan) = (Rc::clone(self), self.plan());
        let Some((target, _)) = plan.access_log.clone() else { return };
        lp.offload(
            move || log::open(&target),
            move |lp, file| match file.flatten() {
                // A reload meanwhile has opened its own.
                _ if !Arc::ptr_eq(&plan, &this.plan()) => {}
                Ok(file) => this.access_log.switch_to(lp, Some(file)),
                Err(error) => tracing::error!("{error}; the old access log stays open"),
            },
        );
    }
}
