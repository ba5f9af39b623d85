//! The HTTP client.
//!
//! A [`ClientRequest`] becomes a `Call`, which lasts through its retries and redirects. For each of
//! those it borrows a `Connection` from the `Pool`.

mod call;
mod connection;
mod exchange;
#[allow(dead_code)]
mod health;
mod pool;
mod url;

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use call::Call;
pub use health::Health;
use pool::Pool;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use url::Origin;
use url::Url;

use super::{Body, Headers, Method, StatusCode, decode};
use crate::error::context;
use crate::proto::{h1, is_field_text};
use crate::reactor::{Callback, Loop, OpId, Stored};
use crate::stream::{Reader, Writer};

/// What the `fetch` methods read at most, unless [`ClientRequest::max_body`] says otherwise.
const DEFAULT_MAX_BODY_BYTES: usize = 64 << 20;

/// Makes HTTP/1.1 requests, and keeps their connections for the next. Clones share those.
///
/// An idle connection is closed after 4 s, and does not keep the loop alive. One to a host name takes
/// new requests for 10 s, so that a change of the name's address is followed.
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
    pub fn with_tls(connector: crate::net::tls::Connector) -> Self {
        Self { pool: Rc::new(Pool::new(connector)) }
    }

    /// Begins a request to an `http://` or `https://` URL. A mistake in it is reported when it is sent.
    pub fn request(&self, method: Method, url: impl AsRef<str>) -> ClientRequest {
        self.begin(method, Url::parse(url.as_ref()), 10)
    }

    /// Begins a request whose `target`, a path and a query, is sent exactly as it is given. It follows no
    /// redirects.
    pub fn request_to(&self, origin: &Origin, method: Method, target: &str) -> ClientRequest {
        let checked = match h1::checked_target(target.as_bytes()) {
            Ok(target) if target.starts_with('/') => Ok(origin.with_target(target)),
            _ => Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("{target:?} is not a path and a query"),
            )),
        };
        self.begin(method, checked, 0)
    }

    fn begin(&self, method: Method, url: io::Result<Url>, redirects: u32) -> ClientRequest {
        let message = url.map(|url| Message {
            method,
            url,
            headers: Headers::new(),
            body: Body::Empty,
            upgrades: false,
        });
        let settings = Settings {
            timeout: None,
            connect_timeout: None,
            idle_timeout: Duration::from_secs(60),
            streams_may_pause: false,
            redirects,
            failover: None,
        };
        ClientRequest { pool: Rc::clone(&self.pool), message, settings, max_body: DEFAULT_MAX_BODY_BYTES }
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

struct Message {
    method: Method,
    url: Url,
    headers: Headers,
    body: Body,
    upgrades: bool,
}

struct Settings {
    timeout: Option<Duration>,
    connect_timeout: Option<Duration>,
    idle_timeout: Duration,
    streams_may_pause: bool,
    redirects: u32,
    failover: Option<Rc<dyn Failover>>,
}

/// Knows other servers that could take a request.
pub(crate) trait Failover {
    /// The request has failed with `error`, and can be sent again without harm.
    fn next(&self, lp: &Loop, error: &io::Error) -> Option<&Origin>;
}

/// A request that is being put together.
#[must_use = "a request does nothing until it is sent"]
pub struct ClientRequest {
    pool: Rc<Pool>,
    message: io::Result<Message>,
    settings: Settings,
    max_body: usize,
}

impl ClientRequest {
    fn change(mut self, change: impl FnOnce(&mut Message) -> io::Result<()>) -> Self {
        self.message = self.message.and_then(|mut message| change(&mut message).map(|()| message));
        self
    }

    /// Adds a header, if [`Headers::append`] takes it.
    pub fn header(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.change(|message| {
            message
                .headers
                .append(name, value)
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
        })
    }

    /// Takes `headers` in place of those that were added.
    #[cfg(feature = "handlers")]
    pub(crate) fn with_headers(mut self, headers: Headers) -> Self {
        if let Ok(message) = &mut self.message {
            message.headers = headers;
        }
        self
    }

    #[cfg(feature = "handlers")]
    pub(crate) fn failover(mut self, failover: Rc<dyn Failover>) -> Self {
        self.settings.failover = Some(failover);
        self
    }

    /// Offers to switch to another protocol, such as `websocket`. If the server agrees, the response has a
    /// [`tunnel`](ClientResponse::tunnel).
    pub fn upgrade(self, protocols: &str) -> Self {
        self.change(|message| {
            if !protocols.bytes().all(is_field_text) {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidInput,
                    "a protocol's name has a control character",
                ));
            }
            message.headers.push("Connection", "Upgrade");
            message.headers.push("Upgrade", protocols);
            message.upgrades = true;
            Ok(())
        })
    }

    /// Sets the body. With the header `Expect: 100-continue`, a stream is not read until the server has
    /// asked for it or a second has passed. One that is a stream cannot be sent twice, so it is not retried or redirected.
    pub fn body(mut self, body: impl Into<Body>) -> Self {
        if let Ok(message) = &mut self.message {
            message.body = body.into();
        }
        self
    }

    /// Sets the body to `value` as JSON.
    pub fn json(self, value: &impl Serialize) -> Self {
        let encode = |message: &mut Message| {
            serde_json::to_vec(value).map(|json| message.body = json.into()).map_err(Into::into)
        };
        self.change(encode).header("Content-Type", "application/json")
    }

    /// Limits the whole exchange, the response's body included. There is no such limit by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// Limits how long the server may keep us waiting without any progress: 60 s by default.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.settings.idle_timeout = timeout;
        self
    }

    /// Limits the making of a connection, and then its TLS handshake. Each is otherwise held to the [`idle_timeout`](Self::idle_timeout).
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = Some(timeout);
        self
    }

    /// Lets a response's body of no announced length, such as a stream of events, be quiet for any time.
    pub fn streams_may_pause(mut self) -> Self {
        self.settings.streams_may_pause = true;
        self
    }

    /// How many redirects to follow before that is an error: 10 by default. With 0, a redirect is the
    /// response. Credentials and cookies are not passed on to another origin, and a redirect from `https://`
    /// to `http://` is an error.
    pub fn redirects(mut self, limit: u32) -> Self {
        self.settings.redirects = limit;
        self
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
        match self.message {
            Ok(message) => Call::start(lp, self.pool, message, self.settings, Stored::new(done)),
            Err(error) => lp.fail(error, done),
        }
    }

    /// Sends the request and reads the whole body. A status other than 2xx is an error.
    #[track_caller]
    pub fn fetch(self, lp: &mut Loop, done: impl Callback<io::Result<Bytes>>) -> OpId {
        let (limit, done) = (self.max_body, Stored::new(done));
        self.fetch_with(lp, done, move |lp, body, done| _ = body.collect(lp, limit, done))
    }

    /// As [`fetch`](Self::fetch), for a body that is UTF-8.
    #[track_caller]
    pub fn fetch_text(self, lp: &mut Loop, done: impl Callback<io::Result<String>>) -> OpId {
        let (limit, done) = (self.max_body, Stored::new(done));
        self.fetch_with(lp, done, move |lp, body, done| decode::read(lp, body, limit, decode::text, done))
    }

    /// As [`fetch`](Self::fetch), for a body that is JSON.
    #[track_caller]
    pub fn fetch_json<T: DeserializeOwned + Send + 'static>(
        self,
        lp: &mut Loop,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        let (limit, done) = (self.max_body, Stored::new(done));
        self.fetch_with(lp, done, move |lp, body, done| decode::read(lp, body, limit, decode::json, done))
    }

    fn fetch_with<T>(
        self,
        lp: &mut Loop,
        done: Stored<io::Result<T>>,
        read: impl FnOnce(&mut Loop, Reader, crate::Done<io::Result<T>>) + 'static,
    ) -> OpId {
        self.send(lp, |lp, response| match response {
            Ok(ClientResponse { status, body, url, .. }) if status.is_success() => {
                read(
                    lp,
                    body,
                    Box::new(move |lp, value| {
                        done.call(
                            lp,
                            value.map_err(|error| context(error, format_args!("cannot read {url}"))),
                        )
                    }),
                );
            }
            Ok(ClientResponse { status, url, .. }) => {
                done.call(lp, Err(io::Error::other(format!("{url} answered {status}"))))
            }
            Err(error) => done.call(lp, Err(error)),
        })
    }
}

/// A response whose head has come.
#[non_exhaustive]
pub struct ClientResponse {
    /// The status.
    pub status: StatusCode,
    /// The header fields, as they came.
    pub headers: Headers,
    /// The body. One that is cut short ends in an error.
    pub body: Reader,
    /// After a 101, the way to the server. What it sends is the `body`.
    pub tunnel: Option<Writer>,
    /// Where the response came from, after any redirects.
    pub url: Rc<str>,
}
