//! A request, as a handler sees it.

use std::cell::Cell;
use std::io;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use http::{Method, Version};
use httparse::Header;
use serde::de::DeserializeOwned;

use super::Endpoint;
use crate::http::{Headers, Part, decode};
use crate::net::{Address, Link};
use crate::proto::list;
use crate::reactor::{Callback, Loop};
use crate::stream::Reader;

/// A request. Its head borrows the bytes that were received, so it lasts for the handler's call:
///
/// ```compile_fail,E0521
/// ringloop::http::create_server(|lp, request, response| {
///     lp.defer(move |lp| response.send(lp, request.path().to_owned())); // Copy it first.
/// });
/// ```
pub struct Request<'a> {
    pub(super) method: Method,
    pub(super) target: &'a str,
    pub(super) authority: &'a str,
    pub(super) version: Version,
    pub(super) fields: &'a [Header<'a>],
    pub(super) body: Cell<Option<Reader>>,
    pub(super) endpoint: &'a Rc<Endpoint>,
    /// `None` if the connection closed while the request was saved.
    pub(super) link: Option<&'a Rc<Link>>,
}

impl<'a> Request<'a> {
    /// The method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// The path and the query, as they were sent.
    pub fn target(&self) -> &'a str {
        self.target
    }

    /// The path, as it was sent. [`CleanPath`](crate::http::CleanPath) decodes it safely.
    #[inline]
    pub fn path(&self) -> &'a str {
        memchr::memchr(b'?', self.target.as_bytes()).map_or(self.target, |mark| &self.target[..mark])
    }

    /// What follows the `?`, as it was sent.
    pub fn query_string(&self) -> Option<&'a str> {
        self.target.split_once('?').map(|(_, query)| query)
    }

    /// The host and the port that the client asked for. An HTTP/1.0 client may leave it empty.
    pub fn authority(&self) -> &'a str {
        self.authority
    }

    /// The [`authority`](Self::authority) without the port.
    pub fn host(&self) -> &'a str {
        self.authority
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
            .map_or(self.authority, |(host, _)| host)
    }

    /// The version of HTTP.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The first header field of that name, in any case, if it is UTF-8.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.headers().find(|field| field.0.eq_ignore_ascii_case(name))?.1).ok()
    }

    /// Every header field, in order.
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        self.fields.iter().map(|field| (field.name, field.value))
    }

    /// Takes the body; after the first call it is empty. A client that expects `100 Continue` gets it
    /// when the body is first read. A body that nobody reads is skipped, or ends the connection.
    pub fn body(&self) -> Reader {
        self.body.take().unwrap_or_else(|| Bytes::new().into())
    }

    #[cfg(feature = "handlers")]
    pub(crate) fn take_body(&self) -> Option<Reader> {
        self.body.take()
    }

    /// The protocols that the client would switch to, such as `websocket`, if it has asked in due form.
    pub fn upgrade(&self) -> Option<&'a str> {
        let offer = self.header("Upgrade").filter(|_| self.version == Version::HTTP_11)?;
        self.values("Connection")
            .flat_map(list)
            .any(|option| option.eq_ignore_ascii_case(b"upgrade"))
            .then_some(offer)
    }

    /// The value of each field of that name.
    #[inline]
    pub(crate) fn values(&self, name: &'a str) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a> {
        self.fields.iter().filter(move |field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value)
    }

    /// The query as a value: a struct, a map, or a `Vec` of pairs.
    pub fn query<T: DeserializeOwned>(&self) -> io::Result<T> {
        decode::pairs("query", self.query_string().unwrap_or_default().as_bytes())
    }

    /// Reads an `application/json` body of up to `limit` bytes. A large one is parsed off the loop.
    ///
    /// [`Response::send_failure`](super::Response::send_failure) has the right answer to each error.
    #[track_caller]
    pub fn json<T: DeserializeOwned + Send + 'static>(
        &self,
        lp: &mut Loop,
        limit: usize,
        done: impl Callback<io::Result<T>>,
    ) {
        self.decode(lp, "application/json", limit, |_, bytes| decode::json(bytes), done);
    }

    /// As [`json`](Self::json), for an `application/x-www-form-urlencoded` body.
    #[track_caller]
    pub fn form<T: DeserializeOwned + Send + 'static>(
        &self,
        lp: &mut Loop,
        limit: usize,
        done: impl Callback<io::Result<T>>,
    ) {
        self.decode(
            lp,
            "application/x-www-form-urlencoded",
            limit,
            |_, bytes| decode::pairs("form", &bytes),
            done,
        );
    }

    /// As [`json`](Self::json), for a `multipart/form-data` body of up to 1,000 parts.
    #[track_caller]
    pub fn multipart(&self, lp: &mut Loop, limit: usize, done: impl Callback<io::Result<Vec<Part>>>) {
        self.decode(lp, "multipart/form-data", limit, decode::multipart, done);
    }

    /// The type is insisted on, because a page of another site can post JSON as plain text.
    #[track_caller]
    fn decode<T: Send + 'static>(
        &self,
        lp: &mut Loop,
        wanted: &str,
        limit: usize,
        parse: fn(&str, Bytes) -> io::Result<T>,
        done: impl Callback<io::Result<T>>,
    ) {
        let declared = self.header("Content-Type").unwrap_or_default().to_owned();
        let essence = declared.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        if essence == wanted || (essence.ends_with("+json") && wanted.ends_with("/json")) {
            decode::read(lp, self.body(), limit, move |bytes| parse(&declared, bytes), done);
        } else {
            lp.fail(
                io::Error::new(io::ErrorKind::Unsupported, format!("the Content-Type must be {wanted}")),
                done,
            );
        }
    }

    /// Whether the request came over TLS.
    pub fn is_secure(&self) -> bool {
        self.link.is_some_and(|link| link.is_secure())
    }

    /// The address of the listener that the connection came to.
    pub fn listener_address(&self) -> &'a Address {
        &self.endpoint.address
    }

    /// The address of the other end of the connection.
    pub fn peer_address(&self) -> io::Result<Address> {
        self.link.ok_or(io::ErrorKind::NotConnected)?.peer_address()
    }

    /// The client's address: the peer's, or what a [trusted proxy](super::Server::set_trusted_proxies)
    /// says in `X-Forwarded-For`.
    pub fn client_ip(&self) -> Option<std::net::IpAddr> {
        self.endpoint
            .server
            .trusted
            .borrow()
            .client(self.peer_address().ok()?.ip(), self.values("X-Forwarded-For"))
    }

    /// Whether the peer is a [trusted proxy](super::Server::set_trusted_proxies).
    pub fn is_from_trusted_proxy(&self) -> bool {
        self.peer_address().is_ok_and(|peer| self.endpoint.server.trusted.borrow().includes(peer.ip()))
    }

    /// Copies the request, to go on with it in a later callback.
    pub fn save(self) -> SavedRequest {
        SavedRequest {
            method: self.method,
            target: self.target.into(),
            authority: self.authority.into(),
            version: self.version,
            fields: Headers::from_parsed(self.fields),
            body: self.body,
            endpoint: Rc::clone(self.endpoint),
            link: self.link.map(Rc::downgrade).unwrap_or_default(),
        }
    }
}

/// A request that outlives its handler's call, from [`Request::save`].
pub struct SavedRequest {
    method: Method,
    target: Box<str>,
    authority: Box<str>,
    version: Version,
    fields: Headers,
    body: Cell<Option<Reader>>,
    endpoint: Rc<Endpoint>,
    /// Weak, so that a request that waits cannot keep a closed connection's descriptor.
    link: Weak<Link>,
}

impl SavedRequest {
    /// Gives the request to `handle`, as if it had just come.
    pub fn resume<R>(self, handle: impl FnOnce(Request<'_>) -> R) -> R {
        let Self { method, target, authority, version, fields, body, endpoint, link } = self;
        let fields = &Vec::from_iter(fields.iter().map(|(name, value)| Header { name, value }));
        let (target, authority, endpoint, link) = (&*target, &*authority, &endpoint, link.upgrade());
        handle(Request { method, target, authority, version, fields, body, endpoint, link: link.as_ref() })
    }
}
