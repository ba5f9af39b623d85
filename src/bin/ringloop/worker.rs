//! One event loop that serves requests, and the supervisor's way to reach it.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringloop::handlers::files::{Cache, Files};
use ringloop::http::{self, Record, Server};
use ringloop::net::{Address, Listener};
use ringloop::{Callback, Done, Key, Loop, Remote};

use crate::config::Peer;
use crate::dispatch::Dispatcher;
use crate::log::{AccessLog, Outlet};
use crate::metrics::{Sample, Traffic};
use crate::plan::Plan;
use crate::route::Handlers;

const QUIET_TIME: Duration = Duration::from_secs(5);

/// An address that is no longer listened on keeps its dispatcher, for the connections that are open.
#[derive(Default)]
struct Dispatchers(Vec<(Address, Dispatcher)>);

impl Dispatchers {
    #[inline]
    fn at(&self, address: &Address) -> &Dispatcher {
        if let [(_, only)] = &self.0[..] {
            return only;
        }
        &self.0.iter().find(|(known, _)| known == address).expect("planned before it is served").1
    }
}

pub struct Worker {
    server: Server,
    handlers: Handlers,
    dispatchers: Rc<RefCell<Dispatchers>>,
    serving: Vec<Address>,
    traffic: Rc<RefCell<Traffic>>,
    log: AccessLog,
}

impl Worker {
    pub fn start(lp: &mut Loop, cache: &Cache, log: Outlet) -> Handle {
        static REPORTED: AtomicBool = AtomicBool::new(false);
        if let Some(refusal) = lp.refusal().filter(|_| !REPORTED.swap(true, Relaxed)) {
            tracing::warn!("running on epoll, which costs more CPU: {refusal}");
        }
        let dispatchers = Rc::<RefCell<Dispatchers>>::default();
        let table = Rc::clone(&dispatchers);
        let server = http::create_server(move |lp, request, response| {
            table.borrow().at(request.listener_address()).call(lp, request, response)
        });
        let table = Rc::clone(&dispatchers);
        server.set_refusal_policy(move |address, request| {
            table.borrow().at(address).header_policy_for(request)
        });
        let worker = Self {
            server,
            handlers: Handlers::new(Files::new(lp, cache)),
            dispatchers,
            serving: Vec::new(),
            traffic: Rc::default(),
            log: AccessLog::new(log),
        };
        Handle { remote: lp.remote(), key: lp.insert(worker) }
    }

    /// `listeners` has an entry for each of the plan's ports: `None` for an address that this machine lacks.
    pub fn apply(&mut self, lp: &mut Loop, plan: &Plan, listeners: &[Option<Listener>]) -> io::Result<()> {
        for (listener, dispatcher) in listeners.iter().zip(Dispatcher::for_ports(plan, &self.handlers)) {
            if let Some(listener) = listener {
                let table = &mut self.dispatchers.borrow_mut().0;
                table.retain(|(address, _)| address != listener.address());
                table.insert(0, (listener.address().clone(), dispatcher));
            }
        }

        let mut limits = plan.http_limits;
        limits.connections =
            limits.connections.min(crate::process::connection_room()).div_ceil(plan.workers.get());
        self.server.set_limits(limits);
        self.server.set_client_limits(plan.client_limits.clone());
        self.server.set_trusted_proxies(plan.trusted_proxies.iter().filter_map(|peer| match peer {
            Peer::Network(network) => Some(*network),
            Peer::Unix => None,
        }));
        self.server.trust_unix_peers(plan.trusted_proxies.contains(&Peer::Unix));
        self.log.set_format(plan.access_log.as_ref().map(|(_, format)| *format));
        if plan.access_log.is_some() || plan.metrics.is_some() {
            let (traffic, log) = (Rc::clone(&self.traffic), self.log.clone());
            self.server.on_exchange(move |lp: &mut Loop, record: &Record<'_>| {
                traffic.borrow_mut().count(record);
                log.write(lp, record);
            });
        }

        let addresses = listeners.iter().flatten().map(|listener| listener.address().clone()).collect();
        let before = std::mem::replace(&mut self.serving, addresses);
        before
            .iter()
            .filter(|address| !self.serving.contains(address))
            .for_each(|address| self.server.stop_serving(lp, address));
        for (listener, port) in listeners.iter().zip(&plan.ports) {
            let Some(listener) = listener else { continue };
            if !before.contains(listener.address()) {
                self.server.serve(lp, listener)?;
            }
            self.server.expect_proxy_header(listener.address(), port.proxy_protocol);
            self.server.set_tls(listener.address(), port.tls.clone());
        }
        Ok(())
    }

    pub fn sample(&self, lp: &Loop) -> Sample {
        let (requests, connections) = (self.server.requests(), self.server.connections());
        Sample {
            requests,
            connections,
            traffic: self.traffic.borrow().clone(),
            stats: lp.stats(),
            lag: lp.lag(),
            backend: lp.backend(),
            refusal: lp.refusal().map(ToString::to_string),
        }
    }

    /// Lets go of spare memory whenever it has had no connection for a while, and then calls `report`.
    pub fn shrink_when_quiet(&self, report: impl Fn() + 'static) {
        self.server.on_quiet(QUIET_TIME, move |lp| {
            lp.free_spare_buffers();
            report();
        });
    }

    pub fn flush_log(&self) {
        self.log.flush();
    }

    pub fn drain(&self, lp: &mut Loop, deadline: Duration, done: Done<()>) {
        let log = self.log.clone();
        self.server.close(lp, deadline, move |lp| {
            log.flush();
            done(lp, ());
        });
    }
}

/// Runs on a worker's loop, and calls back with its answer.
pub trait Question<T>: Fn(&mut Loop, &mut Worker, Done<T>) + Send + Sync + 'static {}

impl<T, F: Fn(&mut Loop, &mut Worker, Done<T>) + Send + Sync + 'static> Question<T> for F {}

/// Keeps the worker's loop alive.
#[derive(Clone)]
pub struct Handle {
    remote: Remote,
    key: Key<Worker>,
}

impl Handle {
    /// Runs `question` on the worker's loop, and `done` on this one with what it answers. A worker that
    /// has not answered within `patience` gives an error.
    pub fn ask<T: Send + 'static>(
        &self,
        lp: &mut Loop,
        patience: Duration,
        question: Arc<impl Question<T>>,
        done: impl Callback<io::Result<T>>,
    ) {
        let (waiting, asker, key) =
            (lp.insert::<Done<io::Result<T>>>(Box::new(done)), lp.remote().background(), self.key);
        let settle = move |lp: &mut Loop, answer| _ = lp.remove(waiting).map(|done| done(lp, answer));
        let timer =
            lp.set_timeout(patience, move |lp| settle(lp, Err(io::Error::other("a worker does not answer"))));
        let reply = move |_: &mut Loop, answer: T| {
            let _ = asker.post(move |lp| {
                lp.clear_timer(timer);
                settle(lp, Ok(answer));
            });
        };
        let _ =
            self.remote.post(move |lp| _ = lp.with(key, |lp, worker| question(lp, worker, Box::new(reply))));
    }
}
