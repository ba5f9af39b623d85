//! What the supervisor knows, and how it reaches the workers.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ringloop::handlers::files::Cache;
use ringloop::http::Server;
use ringloop::net::Address;
use ringloop::{Callback, Done, Loop, flow};

use super::sockets::Sockets;
use super::systemd::Systemd;
use crate::log::Outlet;
use crate::plan::Plan;
use crate::worker::{Handle, Question};

/// For a worker to answer, which takes it microseconds unless it is stuck.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Supervisor {
    pub workers: Vec<Handle>,
    pub plan: RefCell<Arc<Plan>>,
    pub sockets: RefCell<Sockets>,
    pub cache: Cache,
    pub access_log: Outlet,
    pub systemd: Systemd,
    pub started: Instant,
    pub phase: Cell<Phase>,
    pub reloads: Reloads,
    /// Serves `/metrics` and `/healthz`, and where.
    pub metrics: RefCell<Option<(Server, Address)>>,
    pub health_checked_at: Cell<Option<Instant>>,
    pub outcome: mpsc::Sender<io::Result<()>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Serving,
    /// Still serving, while balancers see `/healthz` fail.
    GivingNotice,
    Draining,
}

/// What is serving now, or why nothing has changed.
pub type Outcome = Result<String, String>;

#[derive(Default)]
pub struct Reloads {
    pub running: Cell<bool>,
    /// Those who asked after the running one had read the file. One more reload serves them all.
    pub next: RefCell<Vec<Done<Outcome>>>,
    pub applied: Cell<u64>,
    pub failed: Cell<u64>,
    pub last_error: RefCell<Option<String>>,
}

impl Supervisor {
    pub fn plan(&self) -> Arc<Plan> {
        Arc::clone(&self.plan.borrow())
    }

    pub fn urls(&self) -> Vec<String> {
        let plan = self.plan();
        let listeners = self.sockets.borrow().sites(&plan);
        let urls = listeners
            .iter()
            .zip(&plan.ports)
            .map(|(listener, port)| Some(url(listener.as_ref()?.address(), port.tls.is_some())));
        urls.flatten().collect()
    }

    pub fn ask_all<T: Send + 'static>(
        &self,
        lp: &mut Loop,
        patience: Duration,
        question: impl Question<T>,
        done: impl Callback<io::Result<Vec<T>>>,
    ) {
        let question = Arc::new(question);
        let ask = move |lp: &mut Loop, worker: Handle, done| worker.ask(lp, patience, question.clone(), done);
        flow::parallel(lp, self.workers.clone(), usize::MAX, ask, done);
    }

    pub fn exit(&self, lp: &mut Loop, outcome: io::Result<()>) {
        let _ = self.outcome.send(outcome);
        lp.stop();
    }
}

pub fn url(address: &Address, secure: bool) -> String {
    let scheme = if secure { "https" } else { "http" };
    address.tcp().map_or_else(|| address.to_string(), |tcp| format!("{scheme}://{tcp}/"))
}
