//! A request, as a handler sees it.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use http::{Extensions, Method, Version};
use httparse::Header;

use super::connection_info::{ConnectionInfo, ListenerInfo};
use crate::error::RequestError;
use crate::net::Address;
use crate::proto::headers::Headers;
use crate::proto::path::{CleanPath, OwnedPath};
use crate::proto::{h1, list};
use crate::stream::Reader;

/// What a [`Request`] refers to. It stays with whoever calls the handler.
pub(super) struct RequestParts<'a> {
    pub method: &'a Method,
    pub target: &'a str,
    pub authority: &'a str,
    pub version: Version,
    pub fields: &'a [Header<'a>],
    pub body: Cell<Option<Reader>>,
    pub extensions: Option<&'a Extensions>,
    pub listener: &'a Rc<ListenerInfo>,
    /// `None` if the connection closed while the request was saved.
    pub connection: Option<&'a Rc<dyn ConnectionInfo>>,
}

impl RequestParts<'_> {
    #[inline]
    pub fn request(&self) -> Request<'_> {
        Request { parts: self, rest: None }
    }
}

/// A request. Its head borrows the bytes that were received, so it lasts for the handler's call:
///
/// ```compile_fail,E0521
/// ringloop::http::create_server(|lp, request, response| {
///     lp.defer(move |lp| response.send(lp, request.path().to_owned())); // Copy it first.
/// });
/// ```
///
/// To keep it for longer, or to change it, [`save`](Self::save) it.
pub struct Request<'a> {
    pub(super) parts: &'a RequestParts<'a>,
    rest: Option<CleanPath<'a>>,
}

impl<'a> Request<'a> {
    /// The method.
    #[inline]
    pub fn method(&self) -> &Method {
        self.parts.method
    }

    /// The path and the query, as they were sent. Bytes that are not UTF-8 have been percent-encoded.
    #[inline]
    pub fn target(&self) -> &'a str {
        self.parts.target
    }

    /// The path, as it was sent. [`CleanPath`] decodes it safely.
    #[inline]
    pub fn path(&self) -> &'a str {
        let target = self.target();
        memchr::memchr(b'?', target.as_bytes()).map_or(target, |mark| &target[..mark])
    }

    /// What follows the `?`, as it was sent.
    pub fn query_string(&self) -> Option<&'a str> {
        self.target().split_once('?').map(|(_, query)| query)
    }

    /// Returns the clean path below the prefix of the route, if a router has chosen one.
    #[inline]
    pub fn rest(&self) -> Option<CleanPath<'a>> {
        self.rest
    }

    /// Returns the request with `rest` as its [path below the route](Self::rest).
    #[inline]
    pub fn below(self, rest: CleanPath<'a>) -> Self {
        Self { rest: Some(rest), ..self }
    }

    /// The host and the port that the client asked for. An HTTP/1.0 client may leave it empty.
    #[inline]
    pub fn authority(&self) -> &'a str {
        self.parts.authority
    }

    /// The [`authority`](Self::authority) without the port.
    pub fn host(&self) -> &'a str {
        let authority = self.authority();
        authority
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
            .map_or(authority, |(host, _)| host)
    }

    /// The version of HTTP.
    pub fn version(&self) -> Version {
        self.parts.version
    }

    /// The first header field of that name, in any case, if it is UTF-8.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        str::from_utf8(self.values(name).next()?).ok()
    }

    /// Every header field, in order.
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        self.parts.fields.iter().map(|field| (field.name, field.value))
    }

    /// Returns the value of each field of that name, in any case.
    #[inline]
    pub fn values<'n>(&self, name: &'n str) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a, 'n> {
        let fields = self.parts.fields.iter();
        fields.filter(move |field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value)
    }

    /// Returns the value of that type which a layer has [attached](SavedRequest::extensions_mut).
    pub fn extension<T: Send + Sync + 'static>(&self) -> Option<&'a T> {
        self.parts.extensions?.get()
    }

    /// Takes the body; after the first call it is empty. A client that expects `100 Continue` gets it
    /// when the body is first read. A body that nobody reads is skipped, or ends the connection.
    pub fn body(&self) -> Reader {
        self.take_body().unwrap_or_else(|| Bytes::new().into())
    }

    /// As [`body`](Self::body), but `None` where the head has said that no bytes follow.
    #[inline]
    pub fn take_body(&self) -> Option<Reader> {
        self.parts.body.take()
    }

    /// The protocols that the client would switch to, such as `websocket`, if it has asked in due form.
    pub fn upgrade(&self) -> Option<&'a str> {
        let offer = self.header("Upgrade").filter(|_| self.version() == Version::HTTP_11)?;
        let mut options = self.values("Connection").flat_map(list);
        options.any(|option| option.eq_ignore_ascii_case(b"upgrade")).then_some(offer)
    }

    /// Whether the client used TLS: to this server, or to a balancer whose PROXY header says so.
    pub fn is_secure(&self) -> bool {
        self.parts.connection.is_some_and(|connection| connection.is_secure())
    }

    /// The address of the listener that the connection came to.
    #[inline]
    pub fn listener_address(&self) -> &'a Address {
        &self.parts.listener.address
    }

    /// The address of the other end of the connection.
    pub fn peer_address(&self) -> io::Result<Address> {
        self.parts.connection.ok_or(io::ErrorKind::NotConnected)?.peer_address()
    }

    /// Returns a token for the connection. Those of its requests are equal by [`Weak::ptr_eq`], and cannot
    /// be upgraded once it has closed.
    pub fn connection(&self) -> Weak<dyn Any> {
        self.weak_connection()
    }

    fn weak_connection(&self) -> Weak<dyn ConnectionInfo> {
        self.parts.connection.map_or(Weak::<crate::net::Link>::new(), Rc::downgrade)
    }

    /// The client's address: the peer's, or what a [trusted proxy](super::Server::set_trusted_proxies)
    /// says in `X-Forwarded-For`.
    pub fn client_ip(&self) -> Option<IpAddr> {
        let peer = self.peer_address().ok()?.ip();
        let hops = self.values("X-Forwarded-For").filter(|_| !self.is_anonymous());
        self.parts.listener.trusted.borrow().client(peer, hops)
    }

    /// Whether the peer is a [trusted proxy](super::Server::set_trusted_proxies).
    pub fn is_from_trusted_proxy(&self) -> bool {
        self.peer_address().is_ok_and(|peer| self.parts.listener.trusted.borrow().includes(peer.ip()))
            && !self.is_anonymous()
    }

    fn is_anonymous(&self) -> bool {
        self.parts.connection.is_some_and(|connection| connection.is_anonymous())
    }

    /// Copies the request, to change it or to go on with it in a later callback.
    pub fn save(self) -> SavedRequest {
        SavedRequest {
            method: self.parts.method.clone(),
            target: self.parts.target.into(),
            authority: self.parts.authority.into(),
            version: self.parts.version,
            fields: Headers::from_parsed(self.parts.fields),
            rest: self.rest.map(CleanPath::to_owned),
            body: self.take_body(),
            extensions: self.parts.extensions.cloned().unwrap_or_default(),
            listener: Rc::clone(self.parts.listener),
            connection: self.weak_connection(),
        }
    }
}

/// A request that outlives its handler's call and can be changed, from [`Request::save`].
pub struct SavedRequest {
    method: Method,
    target: Box<str>,
    authority: Box<str>,
    version: Version,
    fields: Headers,
    rest: Option<OwnedPath>,
    body: Option<Reader>,
    extensions: Extensions,
    listener: Rc<ListenerInfo>,
    /// Weak, so that a request that waits cannot keep a closed connection's descriptor.
    connection: Weak<dyn ConnectionInfo>,
}

impl SavedRequest {
    /// The method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// Replaces the method. Whether the response has a body still depends on the one that was sent.
    pub fn set_method(&mut self, method: Method) {
        self.method = method;
    }

    /// The path and the query.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// Replaces the path and the query, and forgets the [path below the route](Request::rest).
    ///
    /// # Errors
    /// If `target` does not start with a slash, or has a space, a `#` or a control character.
    pub fn set_target(&mut self, target: &str) -> Result<(), RequestError> {
        if !target.starts_with('/') {
            return Err(h1::Error::Malformed("the target does not start with a slash").into());
        }
        self.target = h1::checked_target(target.as_bytes())?.into();
        self.rest = None;
        Ok(())
    }

    /// The header fields.
    pub fn headers(&self) -> &Headers {
        &self.fields
    }

    /// The header fields, to change.
    pub fn headers_mut(&mut self) -> &mut Headers {
        &mut self.fields
    }

    /// Takes the body, if there is one.
    pub fn take_body(&mut self) -> Option<Reader> {
        self.body.take()
    }

    /// Replaces the body, and the fields that said how long the old one was.
    pub fn set_body(&mut self, body: Reader) {
        self.fields.remove("Content-Length");
        self.fields.remove("Transfer-Encoding");
        if let Some(length) = body.length() {
            self.fields.push("Content-Length", length.to_string());
        }
        self.body = Some(body);
    }

    /// The values that travel with the request, one of each type, for [`Request::extension`].
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        &mut self.extensions
    }

    /// Gives the request to `handle`, as if it had just come.
    pub fn resume<R>(self, handle: impl FnOnce(Request<'_>) -> R) -> R {
        let fields = Vec::from_iter(self.fields.iter().map(|(name, value)| Header { name, value }));
        let connection = self.connection.upgrade();
        let parts = RequestParts {
            method: &self.method,
            target: &self.target,
            authority: &self.authority,
            version: self.version,
            fields: &fields,
            body: Cell::new(self.body),
            extensions: Some(&self.extensions),
            listener: &self.listener,
            connection: connection.as_ref(),
        };
        handle(Request { parts: &parts, rest: self.rest.as_ref().map(OwnedPath::as_path) })
    }
}
