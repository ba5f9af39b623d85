//! A reverse proxy to HTTP/1.1 servers.
//!
//! ```no_run
//! use ringloop::handlers::proxy::{Options, Proxy};
//!
//! let options = Options::new(vec!["http://127.0.0.1:3000".parse()?]);
//! ringloop::run(|lp| {
//!     let proxy = Proxy::new(options);
//!     let server = ringloop::http::create_server(move |lp, request, response| proxy.forward(lp, request, response));
//!     server.listen(lp, "127.0.0.1:8080").expect("a free port");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! Each side's body is handed to the other as it is, so back-pressure, trailers and failures pass through
//! by themselves. What is left to do here is the head, and the choice of an upstream.

mod fields;
mod spool;
mod upstreams;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

pub use spool::Spool;
use upstreams::Upstreams;

use crate::error::{Notice, is_shortage};
pub use crate::http::Health;
use crate::http::{
    Body, CleanPath, Client, ClientRequest, ClientResponse, Failover, Method, Origin, Request, Response,
    StatusCode,
};
use crate::net::tls::Connector;
use crate::proto::decimal;
use crate::reactor::Loop;
use crate::stream::Reader;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A request that has passed through ringloop this often is going round in circles.
const MAX_PASSES: usize = 8;

/// Where a [`Proxy`] sends requests, and how.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// They take turns.
    pub upstreams: Vec<Origin>,
    /// Send the `Host` that the client asked for, and not the upstream's own. On, unless one speaks TLS.
    pub pass_host: bool,
    /// For how long an upstream may be silent, other than in a tunnel or a body of unknown length: 60 s.
    pub timeout: Duration,
    /// Whose certificates are trusted.
    pub tls: Connector,
    /// So many segments are taken off the start of the path.
    pub strip_segments: usize,
    /// For a response that is no error and has no `Cache-Control` of its own.
    pub cache_control: Option<String>,
    /// Gather a request's body of unknown length, so that the upstream gets it with a length. On.
    pub buffer: bool,
    /// Where a gathered body goes once it outgrows memory.
    pub spool: Spool,
    /// Which upstreams are resting. Give all proxies the same, and they learn from each other.
    pub health: Health,
}

impl Options {
    /// The defaults for these upstreams.
    pub fn new(upstreams: Vec<Origin>) -> Self {
        Self {
            pass_host: !upstreams.iter().any(Origin::is_secure),
            upstreams,
            timeout: Duration::from_secs(60),
            tls: Connector::new(),
            strip_segments: 0,
            cache_control: None,
            buffer: true,
            spool: Spool::default(),
            health: Health::default(),
        }
    }
}

/// One loop's proxy to one set of upstreams. Clones share its connections.
#[derive(Clone)]
pub struct Proxy(Rc<Inner>);

struct Inner {
    options: Options,
    client: Client,
    upstreams: Upstreams,
}

/// One request, while it waits for the head of an answer.
struct Relay {
    proxy: Rc<Inner>,
    response: Cell<Option<Response>>,
    head_only: bool,
    upstream: Cell<usize>,
    /// The upstreams that have failed it.
    failed: RefCell<Vec<usize>>,
}

impl Proxy {
    /// A proxy with no connections yet.
    ///
    /// # Panics
    /// If there are no upstreams.
    pub fn new(options: Options) -> Self {
        assert!(!options.upstreams.is_empty(), "a proxy needs an upstream");
        let (client, upstreams) =
            (Client::with_tls(options.tls.clone()), Upstreams::new(options.upstreams.len()));
        Self(Rc::new(Inner { options, client, upstreams }))
    }

    /// Passes a request on, with its path as it came, and passes the answer back.
    ///
    /// A program that routes by the path should first see that all its
    /// [`readings`](CleanPath::readings) lead here.
    pub fn forward(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        let Inner { options, client, upstreams } = &*self.0;
        if fields::passes(&request) >= MAX_PASSES {
            static CIRCLE: Notice = Notice::new();
            if CIRCLE.is_due() {
                tracing::error!("the upstream {} seems to lead back to this proxy", options.upstreams[0]);
            }
            return response.send_status(lp, StatusCode::LOOP_DETECTED);
        } else if fields::forwards_left(&request) == Some(0) {
            let status = if request.method() == Method::TRACE {
                StatusCode::NOT_IMPLEMENTED
            } else {
                StatusCode::NO_CONTENT
            };
            return response.status(status).send(lp, ());
        }
        let (prefix, target) = split_target(request.target(), options.strip_segments);
        if !prefix.is_empty() && !stands_alone(&target) {
            return response.send_error(
                lp,
                StatusCode::BAD_REQUEST,
                "without its prefix, the path leads elsewhere",
            );
        }
        let (upstream, body) = (upstreams.choose(lp.now(), &[]), request.take_body());
        tracing::debug!("it goes to {} as {target}", options.upstreams[upstream]);
        let mut onward = client
            .request_to(&options.upstreams[upstream], request.method().clone(), &target)
            .with_headers(fields::onward(&request, prefix, options.pass_host))
            .connect_timeout(CONNECT_TIMEOUT.min(options.timeout))
            .idle_timeout(options.timeout)
            .streams_may_pause();
        if let Some(protocols) =
            request.upgrade().filter(|offer| body.is_none() && !fields::offers_h2c(offer))
        {
            onward = onward.upgrade(protocols);
        }
        let relay = Rc::new(Relay {
            proxy: Rc::clone(&self.0),
            response: Cell::new(Some(response)),
            head_only: request.method() == Method::HEAD,
            upstream: upstream.into(),
            failed: RefCell::default(),
        });
        match body {
            // By then a small body has come too. It can leave with the head, and be sent again.
            Some(body) => lp.defer(move |lp| relay.send(lp, onward.body(gathered(body)))),
            None => relay.send(lp, onward),
        }
    }
}

/// The first `segments` of the path, and a target made of the rest.
fn split_target(target: &str, segments: usize) -> (&str, std::borrow::Cow<'_, str>) {
    if segments == 0 {
        return ("", target.into());
    }
    let path = target.split('?').next().unwrap_or_default();
    let (prefix, rest) =
        target.split_at(path.match_indices('/').nth(segments).map_or(path.len(), |(at, _)| at));
    (prefix, if rest.starts_with('/') { rest.into() } else { format!("/{rest}").into() })
}

/// Whether the rest of a path neither climbs into its prefix nor starts with what looks like a host.
fn stands_alone(target: &str) -> bool {
    !target[1..].starts_with(['/', '\\'])
        && CleanPath::readings(target.split('?').next().unwrap_or_default()).is_ok()
}

fn gathered(body: Reader) -> Body {
    body.take_whole().map_or(Body::Stream(body), Body::Bytes)
}

impl Relay {
    fn send(self: Rc<Self>, lp: &mut Loop, onward: ClientRequest) {
        let Some(response) = self.response.take() else { return };
        let this = Rc::clone(&self);
        let call = onward.failover(self.clone()).send(lp, move |lp, answer| this.answered(lp, answer));
        response.cancel_if_abandoned(lp, call);
        self.response.set(Some(response));
    }

    fn answered(&self, lp: &mut Loop, answer: io::Result<ClientResponse>) {
        let Some(response) = self.response.take() else { return };
        match answer {
            Ok(answer) => {
                if self.proxy.upstreams.note_success(self.upstream.get()) {
                    tracing::info!("the upstream {} answers again", self.origin());
                }
                self.pass_back(lp, answer, response);
            }
            // The client left, or its own body was at fault.
            Err(_) if response.is_abandoned() => {}
            Err(error) if is_shortage(&error) => super::fail(lp, response, &error),
            Err(error) => {
                self.blame(lp, &error);
                let is_slow = error.kind() == io::ErrorKind::TimedOut;
                response.send_status(
                    lp,
                    if is_slow { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::BAD_GATEWAY },
                );
            }
        }
    }

    fn pass_back(&self, lp: &mut Loop, answer: ClientResponse, response: Response) {
        let ClientResponse { status, headers, body, tunnel, .. } = answer;
        let kept = fields::back(&headers, response.common());
        let mut response = response.with_headers(kept);
        if let Some(tunnel) = tunnel {
            let protocol = String::from_utf8_lossy(headers.get("Upgrade").unwrap_or_default());
            if let Some(input) = response.switch_protocols(lp, &protocol, body) {
                input.pipe(lp, tunnel, |_, _| ());
            }
            return;
        }
        if let Some(cache_control) = &self.proxy.options.cache_control
            && status.as_u16() < 400
            && headers.get("Cache-Control").is_none()
        {
            response = response.header("Cache-Control", cache_control);
        }
        let body = gathered(body);
        let length =
            if self.head_only { headers.get("Content-Length").and_then(decimal) } else { body.length() };
        response.status(status).send_sized(lp, length, body);
    }

    fn origin(&self) -> &Origin {
        &self.proxy.options.upstreams[self.upstream.get()]
    }

    fn blame(&self, lp: &Loop, error: &io::Error) {
        tracing::error!("the upstream {} failed: {error}", self.origin());
        self.proxy.upstreams.note_failure(self.upstream.get(), lp.now());
    }
}

impl Failover for Relay {
    fn next(&self, lp: &Loop, error: &io::Error) -> Option<&Origin> {
        let mut failed = self.failed.borrow_mut();
        if failed.len() + 1 == self.proxy.options.upstreams.len() || is_shortage(error) {
            return None;
        }
        self.blame(lp, error);
        failed.push(self.upstream.get());
        self.upstream.set(self.proxy.upstreams.choose(lp.now(), &failed));
        Some(self.origin())
    }
}
