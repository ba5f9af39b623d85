//! The client, and the putting together of its requests.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};

use super::call::{Call, Plan};
use super::group::UpstreamGroup;
use super::pool::Pool;
use super::response::ClientResponse;
use super::transport::{Outbound, Patience};
use super::url::{Origin, Url};
use crate::error::context;
use crate::http::body::Body;
use crate::http::decode;
use crate::proto::h1;
use crate::proto::headers::{Headers, is_transports};
use crate::proto::is_field_value;
use crate::reactor::{Callback, Done, Loop, OpId, Stored};
use crate::stream::Reader;

/// What the `fetch` methods read at most, unless [`ClientRequest::max_body`] says otherwise.
const DEFAULT_MAX_BODY_BYTES: usize = 64 << 20;
const DEFAULT_REDIRECTS: u32 = 10;
const DEFAULT_PATIENCE: Patience =
    Patience { connect: None, silence: Duration::from_secs(60), streams_may_pause: false };

/// Makes HTTP/1.1 requests, and keeps their connections for the next. Clones share those.
///
/// An idle connection is closed after 4 s, or sooner if the server's `Keep-Alive` asks, and does not keep the
/// loop alive. One to a host name takes new requests for 10 s, so that a change of its address is followed.
#[derive(Clone, Default)]
pub struct Client {
    pool: Rc<Pool>,
}

impl Client {
    /// A client with no connections yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A client that trusts what `connector` does, in place of the system's roots.
    #[cfg(feature = "tls")]
    pub fn with_tls(connector: crate::net::tls::Connector) -> Self {
        Self { pool: Rc::new(Pool::with_tls(connector)) }
    }

    /// Begins a request to an `http://` or `https://` URL. A mistake in it is reported when it is sent.
    pub fn request(&self, method: Method, url: impl AsRef<str>) -> ClientRequest {
        self.begin(method, Url::parse(url.as_ref()), DEFAULT_REDIRECTS)
    }

    /// Begins a request whose `target`, a path and a query, is sent exactly as it is given. It follows no
    /// redirects.
    pub fn request_to(&self, origin: &Origin, method: Method, target: &str) -> ClientRequest {
        let checked = match h1::checked_target(target.as_bytes()) {
            Ok(_) if target.starts_with('/') => Ok(origin.with_target(target)),
            _ => Err(invalid(format!("{target:?} is not a path and a query"))),
        };
        self.begin(method, checked, 0)
    }

    /// As [`request_to`](Self::request_to), to the server of `group` whose turn it is when the request is sent.
    ///
    /// If no connection can be made, it goes to the next. Once sent, it is repeated at most once, and only if
    /// it is idempotent, its body can be sent again, and no byte of an answer has come.
    pub fn request_to_group(&self, group: &UpstreamGroup, method: Method, target: &str) -> ClientRequest {
        self.request_to(group.first(), method, target).set(|plan| plan.group = Some(group.clone()))
    }

    fn begin(&self, method: Method, url: io::Result<Url>, redirects: u32) -> ClientRequest {
        let plan = url.map(|url| Plan {
            request: Outbound {
                method,
                url,
                headers: Headers::new(),
                upgrade: None,
                accepts_trailers: false,
                patience: DEFAULT_PATIENCE,
            },
            body: Body::Empty,
            group: None,
            redirects,
            timeout: None,
            on_interim: None,
        });
        ClientRequest { pool: Rc::clone(&self.pool), plan, max_body: DEFAULT_MAX_BODY_BYTES }
    }

    /// Begins a GET request.
    pub fn get(&self, url: impl AsRef<str>) -> ClientRequest {
        self.request(Method::GET, url)
    }

    /// Begins a POST request.
    pub fn post(&self, url: impl AsRef<str>) -> ClientRequest {
        self.request(Method::POST, url)
    }

    /// Begins a PUT request.
    pub fn put(&self, url: impl AsRef<str>) -> ClientRequest {
        self.request(Method::PUT, url)
    }
}

fn invalid(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem.to_string())
}

fn is_date(name: &str) -> bool {
    name.eq_ignore_ascii_case("date")
}

/// A request that is being put together.
#[must_use = "a request does nothing until it is sent"]
pub struct ClientRequest {
    pool: Rc<Pool>,
    plan: io::Result<Plan>,
    max_body: usize,
}

impl ClientRequest {
    pub(super) fn try_set(mut self, change: impl FnOnce(&mut Plan) -> io::Result<()>) -> Self {
        if let Ok(plan) = &mut self.plan
            && let Err(error) = change(plan)
        {
            self.plan = Err(error);
        }
        self
    }

    fn set(mut self, change: impl FnOnce(&mut Plan)) -> Self {
        if let Ok(plan) = &mut self.plan {
            change(plan);
        }
        self
    }

    /// Adds a header, if [`Headers::append`] takes it or it is a `Date`.
    pub fn header(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.try_set(|plan| {
            if is_date(name) && is_field_value(value.as_ref()) {
                plan.request.headers.push(name, value);
                return Ok(());
            }
            plan.request.headers.append(name, value).map_err(invalid)
        })
    }

    /// Adds `headers`, less those about framing and the connection, which a list that was received may have.
    pub fn headers(self, mut headers: Headers) -> Self {
        if headers.may_have_transports() {
            headers.retain(|name, _| !is_transports(name) || is_date(name));
        }
        self.set(|plan| match &mut plan.request.headers {
            own if own.is_empty() => *own = headers,
            own => own.extend(&headers),
        })
    }

    /// Offers to switch to another protocol, such as `websocket`. If the server agrees, the response has a
    /// [`tunnel`](ClientResponse::tunnel), and comes when any body has been sent.
    pub fn upgrade(self, protocols: &str) -> Self {
        self.try_set(|plan| {
            if !is_field_value(protocols.as_bytes()) {
                return Err(invalid("a protocol's name has a control character"));
            }
            plan.request.upgrade = Some(protocols.into());
            Ok(())
        })
    }

    /// Tells the server, with `TE: trailers`, that the response's [trailers](Reader::trailers) will be read.
    pub fn accept_trailers(self) -> Self {
        self.set(|plan| plan.request.accepts_trailers = true)
    }

    /// Calls `on_interim` for each interim response, such as 103, other than 100 and 101. More than 10,000
    /// are an error.
    pub fn on_interim(self, on_interim: impl Fn(&mut Loop, StatusCode, Headers) + 'static) -> Self {
        self.set(|plan| plan.on_interim = Some(Box::new(on_interim)))
    }

    /// Sets the body. A stream cannot be read twice, so once it has been read from, the request is not
    /// retried or redirected.
    ///
    /// With the header `Expect: 100-continue`, a stream is not read until the server has asked for it or a
    /// second has passed.
    pub fn body(self, body: impl Into<Body>) -> Self {
        self.set(|plan| plan.body = body.into())
    }

    /// Limits the whole exchange, the response's body included. There is no such limit by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(|plan| plan.timeout = Some(timeout))
    }

    /// Limits how long the server may keep us waiting without any progress: 60 s by default.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        self.set(|plan| plan.request.patience.silence = timeout)
    }

    /// Limits the making of a connection, and then its TLS handshake. Each is otherwise held to the
    /// [`idle_timeout`](Self::idle_timeout).
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        self.set(|plan| plan.request.patience.connect = Some(timeout))
    }

    /// Lets a response's body of no announced length, such as a stream of events, be quiet for any time.
    pub fn streams_may_pause(self) -> Self {
        self.set(|plan| plan.request.patience.streams_may_pause = true)
    }

    /// How many redirects to follow before that is an error: 10 by default. With 0, a redirect is the
    /// response. Credentials and cookies are not passed on to another origin, and a redirect from `https://`
    /// to `http://` is an error.
    pub fn redirects(self, limit: u32) -> Self {
        self.set(|plan| plan.redirects = limit)
    }

    /// Limits the body that the `fetch` methods read: 64 MiB by default.
    pub fn max_body(mut self, bytes: usize) -> Self {
        self.max_body = bytes;
        self
    }

    /// Sends the request, and calls `done` when the response's head has come, whatever its status.
    ///
    /// Cancelling works until the end of the body, and so does dropping the body.
    #[track_caller]
    pub fn send(self, lp: &mut Loop, done: impl Callback<io::Result<ClientResponse>>) -> OpId {
        match self.plan {
            Ok(plan) => Call::start(lp, self.pool, plan, Stored::new(done)),
            Err(error) => lp.fail(error, done),
        }
    }

    /// Sends the request and reads the whole body. A status other than 2xx is an error.
    #[track_caller]
    pub fn fetch(self, lp: &mut Loop, done: impl Callback<io::Result<Bytes>>) -> OpId {
        self.fetch_with(lp, Stored::new(done), |lp, body, limit, done| _ = body.collect(lp, limit, done))
    }

    /// As [`fetch`](Self::fetch), for a body that is UTF-8.
    #[track_caller]
    pub fn fetch_text(self, lp: &mut Loop, done: impl Callback<io::Result<String>>) -> OpId {
        self.fetch_with(lp, Stored::new(done), |lp, body, limit, done| {
            decode::read(lp, body, limit, decode::text, done)
        })
    }

    /// Sends the request, and has `read` make a value of a successful response's body, within a limit.
    pub(super) fn fetch_with<T>(
        self,
        lp: &mut Loop,
        done: Stored<io::Result<T>>,
        read: impl FnOnce(&mut Loop, Reader, usize, Done<io::Result<T>>) + 'static,
    ) -> OpId {
        let limit = self.max_body;
        self.send(lp, move |lp, response| match response {
            Ok(ClientResponse { status, body, url, .. }) if status.is_success() => {
                let explain = move |error| context(error, format_args!("cannot read {url}"));
                read(lp, body, limit, Box::new(|lp, value| done.call(lp, value.map_err(explain))));
            }
            Ok(ClientResponse { status, url, .. }) => {
                done.call(lp, Err(io::Error::other(format!("{url} answered {status}"))))
            }
            Err(error) => done.call(lp, Err(error)),
        })
    }
}
