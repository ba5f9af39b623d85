//! Starting: the workers, the signals, the first plan and the watchdog.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ringloop::handlers::files::Cache;
use ringloop::net::{Address, Listener};
use ringloop::{Builder, Loop, Signal};

use super::reload::Setup;
use super::sockets::Sockets;
use super::state::{Phase, Reloads, Supervisor};
use super::systemd::{News, Systemd};
use crate::log::{self, Outlet, Sink};
use crate::plan::Plan;
use crate::worker::{Handle, Worker};
use crate::{control, process};

/// Serves until told to stop.
pub fn run(make_plan: impl FnOnce() -> io::Result<Plan>) -> io::Result<()> {
    ringloop::tune_allocator();
    process::survive_file_size_limit()?;
    let plan = make_plan()?;
    let inherited = Sockets::inherit()?;
    process::reserve_descriptors(plan.http_limits.connections);
    log::start(plan.log_level)?;
    let cache = Cache::new(plan.memory.cache_bytes)?;
    let setup = Setup::new(plan, &inherited)?;
    let control = setup.plan.path.as_deref().map(control::listen).and_then(|bound| {
        bound
            .inspect_err(|error| {
                tracing::warn!("no control socket, so no `ringloop reload` or `status`: {error}")
            })
            .ok()
    });
    let socket_file = control.as_ref().map(|listener| listener.address().clone());
    let (outcome, ended) = mpsc::channel();
    Builder::new().backend(setup.plan.backend).survive_panics().stall_threshold(None).run(|lp| {
        if let Err(error) = Supervisor::start(lp, setup, cache, control, outcome.clone()) {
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
            cache,
            access_log,
            outcome,
        });
        this.on_signal(lp, Signal::Terminate, Self::stop)?;
        this.on_signal(lp, Signal::Interrupt, Self::stop)?;
        if setup.plan.path.is_some() {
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

    fn announce(self: Rc<Self>, lp: &mut Loop) {
        let urls = self.urls().join(", ");
        if self.plan().path.is_some() {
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
}
