//! The main thread's loop. It starts, reloads and stops the workers, writes the access log, and answers
//! the operator, so that none of this takes a worker's time.

mod admin;
mod memory;
mod reload;
mod sockets;
mod stop;
mod systemd;

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use reload::{Reloads, Setup};
use ringloop::handlers::files::Cache;
use ringloop::http::Server;
use ringloop::net::{Address, Listener};
use ringloop::{Builder, Callback, Loop, Signal, flow};
use sockets::Sockets;
use systemd::{News, Systemd};

use crate::config::Source;
use crate::log::{self, Outlet, Sink};
use crate::plan::Plan;
use crate::worker::{Handle, Question, Worker};
use crate::{control, process};

/// For a worker to answer, which takes it microseconds unless it is stuck.
const PATIENCE: Duration = Duration::from_secs(10);

struct Supervisor {
    /// `None` under `serve`.
    config: Option<PathBuf>,
    workers: Vec<Handle>,
    plan: RefCell<Arc<Plan>>,
    sockets: RefCell<Sockets>,
    cache: Cache,
    access_log: Outlet,
    systemd: Systemd,
    started: Instant,
    phase: Cell<Phase>,
    reloads: Reloads,
    /// Serves `/metrics` and `/healthz`, and where.
    metrics: RefCell<Option<(Server, Address)>>,
    health_checked_at: Cell<Option<Instant>>,
    outcome: mpsc::Sender<io::Result<()>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    /// Still serving, while balancers see `/healthz` fail.
    GivingNotice,
    Draining,
}

/// Serves until told to stop.
pub fn run(source: Source) -> io::Result<()> {
    ringloop::tune_allocator();
    let (plan, inherited) = (Plan::new(&source, None)?, Sockets::inherit()?);
    process::reserve_descriptors(plan.http_limits.connections);
    log::start(plan.log_level)?;
    let (cache, setup) = (Cache::new(plan.cache_bytes)?, Setup::new(plan, &inherited)?);
    let control = source.path.as_deref().map(control::listen).and_then(|bound| {
        bound
            .inspect_err(|error| {
                tracing::warn!("no control socket, so no `ringloop reload` or `status`: {error}")
            })
            .ok()
    });
    let socket_file = control.as_ref().map(|listener| listener.address().clone());
    let (outcome, ended) = mpsc::channel();
    Builder::new().backend(setup.plan.backend).survive_panics().stall_threshold(None).run(|lp| {
        if let Err(error) = Supervisor::start(lp, source.path, setup, cache, control, outcome.clone()) {
            let _ = outcome.send(Err(error));
            lp.stop();
        }
    })?;
    if let Some(Address::Unix(path)) = socket_file {
        #[expect(clippy::disallowed_methods, reason = "the loop has ended")]
        let _ = std::fs::remove_file(path);
    }
    ended.try_recv().unwrap_or_else(|_| Err(io::Error::other("the supervisor ended by itself")))
}

/// Waits until every worker's loop runs. Their threads are never joined, since one can hang with a mount.
fn start_workers(plan: &Plan, cache: &Cache, log: &Outlet) -> io::Result<Vec<Handle>> {
    let (count, cache, log, (started, handles)) = (plan.workers, cache.clone(), log.clone(), mpsc::channel());
    let builder = Builder::new().backend(plan.backend).survive_panics();
    thread::Builder::new().name("workers".into()).spawn(move || {
        let start = |lp: &mut Loop, _| _ = started.send(Ok(Worker::start(lp, &cache, log.clone())));
        // Once start-up is over, nobody listens, and the server cannot go on without its workers.
        if let Err(error) = builder.per_core(count, start)
            && let Err(mpsc::SendError(Err(error))) = started.send(Err(error))
        {
            tracing::error!("a worker has failed: {error}");
            log::flush();
            std::process::exit(1);
        }
    })?;
    handles.iter().take(count.get()).collect()
}

impl Supervisor {
    fn start(
        lp: &mut Loop,
        config: Option<PathBuf>,
        setup: Setup,
        cache: Cache,
        control: Option<Listener>,
        outcome: mpsc::Sender<io::Result<()>>,
    ) -> io::Result<()> {
        let access_log = Sink::start(lp);
        let this = Rc::new(Self {
            workers: start_workers(&setup.plan, &cache, &access_log)?,
            plan: RefCell::new(Arc::clone(&setup.plan)),
            sockets: RefCell::default(),
            systemd: Systemd::new(),
            started: Instant::now(),
            phase: Cell::new(Phase::Serving),
            reloads: Reloads::default(),
            metrics: RefCell::new(None),
            health_checked_at: Cell::new(None),
            config,
            cache,
            access_log,
            outcome,
        });
        this.on_signal(lp, Signal::Terminate, Self::stop)?;
        this.on_signal(lp, Signal::Interrupt, Self::stop)?;
        if this.config.is_some() {
            this.on_signal(lp, Signal::Hangup, |this, lp| this.reload(lp, Box::new(|_, _| ())))?;
            this.on_signal(lp, Signal::User1, Self::reopen_access_log)?;
        }
        control.map(|listener| this.serve_control(lp, &listener)).transpose()?;
        // Nothing else need be pending: the workers do the serving.
        let alive = lp.remote();
        lp.insert(alive);
        this.trim_when_quiet(lp);
        this.clone().apply(lp, setup, move |lp, applied| match applied {
            Ok(()) => this.announce(lp),
            Err(error) => this.exit(lp, Err(error)),
        });
        Ok(())
    }

    fn on_signal(
        self: &Rc<Self>,
        lp: &mut Loop,
        signal: Signal,
        act: fn(&Rc<Self>, &mut Loop),
    ) -> io::Result<()> {
        let this = Rc::clone(self);
        lp.on_signal(signal, move |lp| act(&this, lp)).map(drop)
    }

    fn plan(&self) -> Arc<Plan> {
        Arc::clone(&self.plan.borrow())
    }

    fn urls(&self) -> Vec<String> {
        let (plan, sockets) = (self.plan(), self.sockets.borrow());
        sockets
            .sites(&plan)
            .iter()
            .zip(&plan.ports)
            .map(|(listener, port)| url(listener.address(), port.tls.is_some()))
            .collect()
    }

    fn announce(self: Rc<Self>, lp: &mut Loop) {
        let urls = self.urls().join(", ");
        if self.config.is_some() {
            tracing::info!("listening on {urls}");
        } else {
            lp.offload(move || writeln!(io::stdout(), "Serving on {urls}"), |_, _| ());
        }
        self.systemd.tell(lp, News::Ready(format!("Serving {}", self.plan().summary())));
        if let Some(limit) = sd_notify::watchdog_enabled() {
            lp.set_interval(limit / 3, move |lp, _| self.feed_watchdog(lp, limit / 3));
        }
    }

    /// Only if every loop answers, so that systemd restarts a server with one that is stuck.
    fn feed_watchdog(&self, lp: &mut Loop, patience: Duration) {
        let systemd = self.systemd.clone();
        self.ask_all(
            lp,
            patience,
            |lp, _, answer| answer(lp, ()),
            move |lp, answers| match answers {
                Ok(_) => systemd.tell(lp, News::Alive),
                Err(error) => tracing::error!("not feeding the watchdog: {error}"),
            },
        );
    }

    fn ask_all<T: Send + 'static>(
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

    fn exit(&self, lp: &mut Loop, outcome: io::Result<()>) {
        let _ = self.outcome.send(outcome);
        lp.stop();
    }
}

fn url(address: &Address, secure: bool) -> String {
    let scheme = if secure { "https" } else { "http" };
    address.tcp().map_or_else(|| address.to_string(), |tcp| format!("{scheme}://{tcp}/"))
}
