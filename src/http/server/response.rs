//! The answer to a request.

use std::fmt::Display;
use std::io;
use std::rc::{Rc, Weak};

use http::StatusCode;

use crate::http::{Body, Headers};
use crate::reactor::{Loop, OpId, later};
use crate::stream::{self, Reader, Writer};

/// A connection, as far as a response needs it.
pub(super) trait Exchange {
    #[cfg(feature = "handlers")]
    fn server(&self) -> &Rc<super::Shared>;

    /// Whether request `id` is still to be answered.
    fn awaits(&self, id: u32) -> bool;

    /// Cancels `work` if the client of request `id` leaves, or is given up.
    fn bind(self: Rc<Self>, lp: &mut Loop, id: u32, work: OpId);

    /// Has the connection end after the requests that it has.
    fn make_last(&self);

    /// Takes all further input for the client's half of a tunnel. `None` if that cannot be.
    fn open_tunnel(&self, _id: u32) -> Option<Reader> {
        None
    }

    /// Does nothing if request `id` has been answered or given up. Never calls the handler.
    fn respond(self: Rc<Self>, lp: &mut Loop, id: u32, head: &Head<'_>, body: Body);
}

pub(super) struct Head<'a> {
    pub status: StatusCode,
    pub headers: [&'a Headers; 3],
    /// Of the body, or of the one that a HEAD request is not sent.
    pub length: Option<u64>,
}

static NO_HEADERS: Headers = Headers::new();

/// The answer to one request. Sending uses it up, so a request cannot be answered twice:
///
/// ```compile_fail,E0382
/// ringloop::http::create_server(|lp, _, response| {
///     response.send(lp, "one");
///     response.send(lp, "two");
/// });
/// ```
///
/// If it is dropped unsent, the client gets a 500.
#[must_use = "a response that is dropped is a 500"]
pub struct Response {
    /// `None` once it is sent.
    exchange: Option<Weak<dyn Exchange>>,
    id: u32,
    status: StatusCode,
    /// A header or the status was refused.
    spoiled: bool,
    /// Boxed, since a response is moved often and a cached file adds none.
    headers: Option<Box<Headers>>,
    common: Option<Rc<Headers>>,
}

impl Response {
    #[inline]
    pub(super) fn new(exchange: Weak<dyn Exchange>, id: u32) -> Self {
        Self {
            exchange: Some(exchange),
            id,
            status: StatusCode::OK,
            spoiled: false,
            headers: None,
            common: None,
        }
    }

    /// Sets the status, a [`StatusCode`] or a number; it is 200 otherwise. One that cannot end an
    /// exchange is logged and makes the response a 500.
    pub fn status(mut self, status: impl TryInto<StatusCode>) -> Self {
        match status.try_into() {
            Ok(status) if !status.is_informational() => self.status = status,
            _ => self.spoil("its status is not between 200 and 999"),
        }
        self
    }

    /// Adds a header. One that [`Headers::append`] refuses is logged and makes the response a 500.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        if let Err(error) = self.headers.get_or_insert_default().append(name, value) {
            self.spoil(error);
        }
        self
    }

    /// Sets headers that many responses have in common, without copying them. It replaces any earlier ones.
    pub fn common_headers(mut self, headers: impl Into<Option<Rc<Headers>>>) -> Self {
        self.common = headers.into();
        self
    }

    /// Whether the client has gone, cancelled or timed out, so that nobody waits for this response any more.
    pub fn is_abandoned(&self) -> bool {
        self.exchange().is_none_or(|exchange| !exchange.awaits(self.id))
    }

    /// Cancels `work` if the client leaves before all of the response has been sent.
    ///
    /// A client that only shuts down its sending half cannot be told from one that has left. It is
    /// otherwise still answered, but not after this call.
    pub fn cancel_if_abandoned(&self, lp: &mut Loop, work: OpId) {
        match self.exchange() {
            Some(exchange) => exchange.bind(lp, self.id, work),
            None => _ = lp.cancel(work),
        }
    }

    fn exchange(&self) -> Option<Rc<dyn Exchange>> {
        self.exchange.as_ref()?.upgrade()
    }

    pub(super) fn last(self) -> Self {
        self.exchange().inspect(|exchange| exchange.make_last());
        self
    }

    /// Has the server close connections that it can spare, since descriptors have run out.
    #[cfg(feature = "handlers")]
    pub(crate) fn report_shortage(&self, lp: &mut Loop) {
        if let Some(server) = self.exchange().map(|exchange| Rc::clone(exchange.server())) {
            lp.defer(move |lp| server.free_descriptors(lp));
        }
    }

    /// Takes `headers` in place of those that were added.
    #[cfg(feature = "handlers")]
    pub(crate) fn with_headers(mut self, headers: Headers) -> Self {
        self.headers = Some(headers.into());
        self
    }

    #[cfg(feature = "handlers")]
    pub(crate) fn common(&self) -> Option<&Headers> {
        self.common.as_deref()
    }

    /// Agrees to a request's [`upgrade`](super::Request::upgrade) with a 101. From then on the client gets
    /// `output`, and what it sends comes from the reader that is returned. The tunnel may be quiet for any time.
    ///
    /// `None` if the client has gone, or the connection cannot switch; the latter is a 500.
    pub fn switch_protocols(mut self, lp: &mut Loop, protocol: &str, output: Reader) -> Option<Reader> {
        if !protocol.bytes().all(crate::proto::is_field_text) {
            self.spoil("the name of its protocol has a control character");
        }
        let input = self.exchange().filter(|_| !self.spoiled)?.open_tunnel(self.id)?;
        self.headers.get_or_insert_default().push("Upgrade", protocol);
        self.status = StatusCode::SWITCHING_PROTOCOLS;
        self.send_prepared(lp, &NO_HEADERS, None, output.into());
        Some(input)
    }

    fn spoil(&mut self, cause: impl Display) {
        tracing::error!("a response became a 500: {cause}");
        self.spoiled = true;
    }

    /// Sends the response. The body is left out where HTTP has none: for HEAD, 204 and 304.
    ///
    /// If the client has gone, the body is dropped, which a stream's writer learns of.
    #[inline]
    pub fn send(self, lp: &mut Loop, body: impl Into<Body>) {
        let body = body.into();
        self.send_sized(lp, body.length(), body);
    }

    /// `length` may be that of a body which a HEAD request is not sent.
    #[inline]
    pub(crate) fn send_sized(self, lp: &mut Loop, length: Option<u64>, body: Body) {
        self.send_prepared(lp, &NO_HEADERS, length, body);
    }

    /// Sends `status` with a line of plain text that names it, marked as not to be cached.
    pub fn send_status(self, lp: &mut Loop, status: StatusCode) {
        let reason = status.canonical_reason().unwrap_or_default();
        self.send_text(lp, status, [status.as_str(), " ", reason, "\n"].concat());
    }

    /// As [`send_status`](Self::send_status), and says why.
    pub fn send_error(self, lp: &mut Loop, status: StatusCode, cause: impl Display) {
        self.send_text(lp, status, format!("{status}: {cause}\n"));
    }

    /// Answers for a failure to read the request: 400, 408, 413 or 415 with the error's text. Any other
    /// error is logged, and the client gets a bare 500.
    pub fn send_failure(self, lp: &mut Loop, error: &io::Error) {
        let status = match error.kind() {
            _ if self.is_abandoned() => StatusCode::BAD_REQUEST,
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => StatusCode::BAD_REQUEST,
            io::ErrorKind::TimedOut => StatusCode::REQUEST_TIMEOUT,
            io::ErrorKind::FileTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            io::ErrorKind::Unsupported => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            _ => {
                tracing::error!("a request failed: {error}");
                return self.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR);
            }
        };
        self.send_error(lp, status, error);
    }

    /// Sends `value` as JSON.
    pub fn send_json(mut self, lp: &mut Loop, value: &impl serde::Serialize) {
        match serde_json::to_vec(value) {
            Ok(json) => self.header("Content-Type", "application/json").send(lp, json),
            Err(error) => self.spoil(error),
        }
    }

    /// Sends the head now, and returns a writer for the body.
    pub fn stream(self, lp: &mut Loop) -> Writer {
        let (writer, reader) = stream::channel();
        self.send(lp, reader);
        writer
    }

    fn send_text(self, lp: &mut Loop, status: StatusCode, text: String) {
        thread_local! {
            static PLAIN_TEXT: Headers = {
                let mut headers = Headers::new();
                headers.push("Content-Type", "text/plain; charset=utf-8");
                headers.push("Cache-Control", "no-store");
                headers.push("X-Content-Type-Options", "nosniff");
                headers
            };
        }
        PLAIN_TEXT.with(|headers| {
            self.status(status).send_prepared(lp, headers, Some(text.len() as u64), text.into())
        });
    }

    /// Sends with further headers that were encoded beforehand.
    #[inline]
    pub(crate) fn send_prepared(
        mut self,
        lp: &mut Loop,
        prepared: &Headers,
        length: Option<u64>,
        body: Body,
    ) {
        if !self.spoiled
            && let Some(exchange) = self.exchange.take().and_then(|exchange| exchange.upgrade())
        {
            let headers = [Some(prepared), self.headers.as_deref(), self.common.as_deref()]
                .map(|list| list.unwrap_or(&NO_HEADERS));
            exchange.respond(lp, self.id, &Head { status: self.status, headers, length }, body);
        }
    }
}

impl Drop for Response {
    #[inline]
    fn drop(&mut self) {
        if let Some(exchange) = self.exchange.take() {
            let id = self.id;
            // Made anew only on the loop: a response dropped with the loop would otherwise drop another.
            later(move |lp| Self::new(exchange, id).send_status(lp, StatusCode::INTERNAL_SERVER_ERROR));
        }
    }
}
