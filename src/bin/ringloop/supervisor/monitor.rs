//! The server for `/metrics` and `/healthz`, and the status that it gathers from the workers.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use ringloop::Loop;
use ringloop::http::{self, Request, Response, StatusCode};
use ringloop::net::Listener;

use super::state::{Phase, Supervisor, url};
use crate::features::tls::Summary;
use crate::metrics::{Sample, Status};

/// Short, since a balancer or a scraper is waiting.
const PATIENCE: Duration = Duration::from_secs(2);

const MAX_CONNECTIONS: usize = 64;

impl Supervisor {
    pub(super) fn serve_metrics(
        self: &Rc<Self>,
        lp: &mut Loop,
        listener: Option<&Listener>,
    ) -> io::Result<()> {
        let mut current = self.metrics.borrow_mut();
        if let Some((server, _)) =
            current.take_if(|(_, address)| listener.is_none_or(|new| new.address() != address))
        {
            server.close(lp, PATIENCE, |_| ());
        }
        if let Some(listener) = listener.filter(|_| current.is_none()) {
            let server = self.server(Self::monitor);
            server.serve(lp, listener)?;
            tracing::info!("metrics are at {}metrics", url(listener.address(), false));
            *current = Some((server, listener.address().clone()));
        }
        Ok(())
    }

    pub(super) fn server(
        self: &Rc<Self>,
        handle: fn(&Rc<Self>, &mut Loop, &Request<'_>, Response),
    ) -> http::Server {
        let (this, mut limits) = (Rc::clone(self), http::Limits::default());
        let server = http::create_server(move |lp, request, response| handle(&this, lp, &request, response));
        limits.connections = MAX_CONNECTIONS;
        server.set_limits(limits);
        server
    }

    fn monitor(self: &Rc<Self>, lp: &mut Loop, request: &Request<'_>, response: Response) {
        match request.path() {
            "/metrics" => {
                let response = response.header("Content-Type", "text/plain; version=0.0.4; charset=utf-8");
                self.send_status(lp, response, Vec::new(), Status::to_prometheus);
            }
            "/healthz" if self.phase.get() != Phase::Serving => {
                response.send_error(lp, StatusCode::SERVICE_UNAVAILABLE, "stopping")
            }
            "/healthz" => {
                self.health_checked_at.set(Some(lp.now()));
                self.send_status(lp, response.header("Content-Type", "text/plain"), Vec::new(), |_| {
                    "ok\n".into()
                });
            }
            _ => response.send_status(lp, StatusCode::NOT_FOUND),
        }
    }

    /// A worker that is stuck makes it a 503.
    pub(super) fn send_status(
        self: &Rc<Self>,
        lp: &mut Loop,
        response: Response,
        certificates: Vec<Summary>,
        show: fn(&Status) -> String,
    ) {
        let this = Rc::clone(self);
        let sample = |lp: &mut Loop, worker: &mut crate::worker::Worker, answer: ringloop::Done<Sample>| {
            let sample = worker.sample(lp);
            answer(lp, sample);
        };
        self.ask_all(lp, PATIENCE, sample, move |lp, samples| match samples {
            Ok(samples) => response.send(lp, show(&this.status(samples, certificates))),
            Err(error) => response.status(StatusCode::SERVICE_UNAVAILABLE).send(lp, format!("{error}\n")),
        });
    }

    fn status(&self, samples: Vec<Sample>, certificates: Vec<Summary>) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION"),
            pid: std::process::id(),
            state: if self.phase.get() == Phase::Serving { "serving" } else { "stopping" },
            config: self.plan().path.as_ref().map(|path| path.display().to_string()).unwrap_or_default(),
            uptime_seconds: self.started.elapsed().as_secs(),
            listening: self.urls(),
            certificates,
            backend: if samples.iter().all(|sample| sample.backend == ringloop::Backend::IoUring) {
                "io_uring"
            } else {
                "epoll"
            },
            backend_refusal: samples.iter().find_map(|sample| sample.refusal.clone()),
            workers: samples.len(),
            connections: samples.iter().map(|sample| sample.connections).sum(),
            requests: samples.iter().map(|sample| sample.requests).sum(),
            stalls: samples.iter().map(|sample| sample.stats.stalls).sum(),
            cache_bytes: self.cache.size(),
            cache_limit_bytes: self.plan().memory.cache_bytes,
            cache_loads: self.cache.loads(),
            access_log_dropped_lines: self.access_log.dropped_lines(),
            reloads: self.reloads.applied.get(),
            failed_reloads: self.reloads.failed.get(),
            reload_error: self.reloads.last_error.borrow().clone(),
            warnings: self.plan().warnings.iter().map(ToString::to_string).collect(),
            samples,
        }
    }
}
