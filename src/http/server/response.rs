//! The answer to a request.

use std::fmt::{self, Display};
use std::io;
use std::rc::{Rc, Weak};

use http::StatusCode;

use super::policy::HeaderPolicy;
use super::response_head::ResponseHead;
use crate::error::RequestError;
use crate::http::body::Body;
use crate::proto::headers::Headers;
use crate::proto::is_field_value;
use crate::reactor::{Loop, OpId, later};
use crate::stream::{self, Reader, Writer};

/// Names a request among those of its connection.
pub(super) type ExchangeId = u64;

/// Whether a request is still to be answered.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Awaited,
    /// The client has closed its sending half, and has most likely gone.
    Deserted,
    Closed,
}

/// A connection, as far as a response needs it. No method calls the handler.
pub(super) trait Responder {
    fn standing(&self, id: ExchangeId) -> Standing;

    /// Cancels `work` if the client leaves, or is given up.
    fn bind(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, work: OpId);

    fn set_policy(&self, id: ExchangeId, policy: Rc<HeaderPolicy>);

    /// Whether it was sent.
    fn interim(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, status: StatusCode, headers: &Headers) -> bool;

    /// Takes all further input for the client's half of a tunnel. `None` if that cannot be.
    fn tunnel(&self, id: ExchangeId) -> Option<Reader>;

    /// Does nothing if the request has been answered or given up.
    fn respond(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, head: &ResponseHead<'_>, body: Body);

    /// Ends the exchange without an answer.
    fn cut_off(self: Rc<Self>, lp: &mut Loop, id: ExchangeId);

    /// Closes connections that the server can spare.
    fn free_descriptors(&self, lp: &mut Loop);

    /// Tells the programmer or the operator why a client got a 500.
    fn complain(&self, lp: &mut Loop, cause: fmt::Arguments<'_>);
}

/// A whole response as a value, which a [filter](Response::intercept) sees and [`Response::reply`] sends.
pub struct Reply {
    /// The status.
    pub status: StatusCode,
    /// The text after the status in HTTP/1.1, if it is not the usual one.
    pub reason: Option<Box<[u8]>>,
    /// The header fields. Those about the framing and the connection are left out when it is sent.
    pub headers: Headers,
    /// The length of the body, if that is known. It counts where `body` cannot tell: for a stream that has
    /// none of its own, and in the answer to HEAD.
    pub length: Option<u64>,
    /// The body.
    pub body: Body,
}

impl Reply {
    /// Makes a reply without header fields.
    pub fn new(status: StatusCode, body: impl Into<Body>) -> Self {
        let body = body.into();
        Self { status, reason: None, headers: Headers::new(), length: body.length(), body }
    }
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
/// If it is dropped unsent, the client gets a 500. The cause of each such 500 goes to `tracing`, or to
/// standard error in a program without a subscriber.
#[must_use = "a response that is dropped is a 500"]
pub struct Response {
    /// `None` once it is sent.
    responder: Option<Weak<dyn Responder>>,
    id: ExchangeId,
    status: StatusCode,
    is_personal: bool,
    /// Boxed, since a response is moved often and a cached file has none.
    extras: Option<Box<Extras>>,
}

type FilterFn = Box<dyn FnOnce(&mut Loop, Reply, Response)>;

struct Filter {
    /// The fields that were added outside the filter. They stay, whatever it makes of the reply.
    outer: Headers,
    call: FilterFn,
}

#[derive(Default)]
struct Extras {
    headers: Headers,
    common: Option<Rc<Headers>>,
    /// The one that sees the reply first is last.
    filters: Vec<Filter>,
    /// Why the response can only be a 500.
    fault: Option<String>,
}

impl Response {
    #[inline]
    pub(super) fn new(responder: Weak<dyn Responder>, id: ExchangeId) -> Self {
        Self { responder: Some(responder), id, status: StatusCode::OK, is_personal: false, extras: None }
    }

    fn responder(&self) -> Option<Rc<dyn Responder>> {
        self.responder.as_ref()?.upgrade()
    }

    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    fn spoil(&mut self, cause: impl Display) {
        self.extras().fault.get_or_insert_with(|| cause.to_string());
    }

    /// Sets the status, a [`StatusCode`] or a number; it is 200 otherwise. One that cannot end an
    /// exchange is logged and makes the response a 500.
    #[inline]
    pub fn status(mut self, status: impl TryInto<StatusCode>) -> Self {
        match status.try_into() {
            Ok(status) if !status.is_informational() => self.status = status,
            _ => self.spoil("its status is not between 200 and 999"),
        }
        self
    }

    /// Adds a header. One that [`Headers::append`] refuses is logged and makes the response a 500.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        if let Err(error) = self.extras().headers.append(name, value) {
            self.spoil(error);
        }
        self
    }

    /// Adds all of `headers`, but for those about the framing and the connection.
    pub fn headers(mut self, headers: &Headers) -> Self {
        let own = &mut self.extras().headers;
        own.extend(headers);
        own.remove_transports();
        self
    }

    /// Sets headers that many responses have in common, without copying them. It replaces any earlier ones.
    pub fn common_headers(mut self, headers: impl Into<Option<Rc<Headers>>>) -> Self {
        let mut headers = headers.into();
        if let Some(received) = headers.as_mut().filter(|headers| headers.may_have_transports()) {
            Rc::make_mut(received).remove_transports();
        }
        if headers.is_some() || self.extras.is_some() {
            self.extras().common = headers;
        }
        self
    }

    /// Has `policy` govern the header fields of whatever answers this request, also if that is the server
    /// with a 408, 413, 500 or 504. It replaces any earlier one, and comes after all filters.
    pub fn header_policy(self, policy: Rc<HeaderPolicy>) -> Self {
        if let Some(responder) = self.responder() {
            responder.set_policy(self.id, policy);
        }
        self
    }

    /// Notes that the answer may depend on who asks, so that a [policy](HeaderPolicy::cache) does not offer
    /// it to shared caches.
    pub fn personal(mut self) -> Self {
        self.is_personal = true;
        self
    }

    /// Has `filter` called with what is sent, and with a response by which to send that on, now or later.
    ///
    /// The filter that was added last sees the reply first. No filter sees an interim response, a switch of
    /// protocols, or what the server answers by itself.
    ///
    /// ```
    /// use ringloop::http::Next;
    ///
    /// fn hiding_errors(next: Next) -> Next {
    ///     Next::new(move |lp, request, response| {
    ///         let response = response.intercept(|lp, reply, response| match reply.status.is_server_error() {
    ///             true => response.send_status(lp, reply.status),
    ///             false => response.reply(lp, reply),
    ///         });
    ///         next.call(lp, request, response);
    ///     })
    /// }
    /// ```
    pub fn intercept(mut self, filter: impl FnOnce(&mut Loop, Reply, Response) + 'static) -> Self {
        let extras = self.extras();
        extras.filters.push(Filter { outer: std::mem::take(&mut extras.headers), call: Box::new(filter) });
        self
    }

    fn standing(&self) -> Standing {
        self.responder().map_or(Standing::Closed, |responder| responder.standing(self.id))
    }

    /// Whether the client has gone, cancelled or timed out, so that nobody waits for this response any more.
    ///
    /// A client that only shuts down its sending half cannot be told from one that has left, and counts as
    /// gone here. It still gets a response that is sent.
    pub fn is_abandoned(&self) -> bool {
        self.standing() != Standing::Awaited
    }

    /// Whether it is certain that this response can reach nobody.
    pub fn is_closed(&self) -> bool {
        self.standing() == Standing::Closed
    }

    /// Cancels `work` if the client leaves before all of the response has been sent.
    ///
    /// A client that only shuts down its sending half cannot be told from one that has left. It is
    /// otherwise still answered, but not after this call.
    pub fn cancel_if_abandoned(&self, lp: &mut Loop, work: OpId) {
        match self.responder() {
            Some(responder) => responder.bind(lp, self.id, work),
            None => _ = lp.cancel(work),
        }
    }

    /// Has the server close connections that it can spare, since descriptors have run out.
    pub fn report_shortage(&self, lp: &mut Loop) {
        if let Some(responder) = self.responder() {
            responder.free_descriptors(lp);
        }
    }

    /// Sends an interim response, such as 103 Early Hints, and returns whether it did.
    ///
    /// It does not for 100 and 101, which the server makes itself, or to a client that speaks HTTP/1.0 or
    /// has not read what came before.
    pub fn send_interim(&self, lp: &mut Loop, status: StatusCode, headers: &Headers) -> bool {
        let mut headers = headers.clone();
        headers.remove_transports();
        (102..200).contains(&status.as_u16())
            && self.responder().is_some_and(|responder| responder.interim(lp, self.id, status, &headers))
    }

    /// Agrees to a request's [`upgrade`](super::Request::upgrade) with a 101. From then on the client gets
    /// `output`, and what it sends comes from the reader that is returned. The tunnel may be quiet for any time.
    ///
    /// `None` if the client has gone, or the connection cannot switch, as before the request's body has been
    /// read; the latter is a 500.
    pub fn switch_protocols(mut self, lp: &mut Loop, protocol: &str, output: Reader) -> Option<Reader> {
        if !is_field_value(protocol.as_bytes()) {
            self.spoil("the name of its protocol has a control character");
        }
        let responder = self.responder().filter(|_| self.extras().fault.is_none())?;
        let Some(input) = responder.tunnel(self.id) else {
            self.spoil("its connection cannot switch protocols");
            return None;
        };
        let extras = self.extras();
        extras.filters.drain(..).for_each(|filter| extras.headers.extend(&filter.outer));
        extras.headers.push("Upgrade", protocol);
        self.status = StatusCode::SWITCHING_PROTOCOLS;
        self.send(lp, output);
        Some(input)
    }

    /// Sends the response. The body is left out where HTTP has none: for HEAD, 204 and 304.
    ///
    /// If the client has gone, the body is dropped, which a stream's writer learns of.
    #[inline]
    pub fn send(self, lp: &mut Loop, body: impl Into<Body>) {
        let body = body.into();
        self.send_prepared(lp, &NO_HEADERS, body.length(), body);
    }

    /// Sends `reply`, with any headers that were added to this response.
    pub fn reply(self, lp: &mut Loop, reply: Reply) {
        let Reply { status, reason, mut headers, length, body } = reply;
        let mut this = self.status(status);
        headers.remove_transports();
        let reason = reason.filter(|reason| is_field_value(reason));
        if let Some(extras) = &mut this.extras {
            headers.extend(&std::mem::take(&mut extras.headers));
            if extras.fault.is_some() {
                return;
            } else if let Some(filter) = extras.filters.pop() {
                extras.headers = filter.outer;
                return (filter.call)(lp, Reply { status, reason, headers, length, body }, this.status(200));
            }
        }
        this.hand_over(lp, reason.as_deref(), &NO_HEADERS, Some(&headers), length, body);
    }

    /// Sends the response with further headers that many share, which are encoded only once. `length` is as
    /// in a [`Reply`].
    #[inline]
    pub fn send_prepared(self, lp: &mut Loop, prepared: &Headers, length: Option<u64>, body: Body) {
        let needs_care = |extras: &Extras| extras.fault.is_some() || !extras.filters.is_empty();
        if prepared.may_have_transports() || self.extras.as_deref().is_some_and(needs_care) {
            return self.reply_with_copy(lp, prepared, length, body);
        }
        self.hand_over(lp, None, prepared, None, length, body);
    }

    #[cold]
    fn reply_with_copy(self, lp: &mut Loop, headers: &Headers, length: Option<u64>, body: Body) {
        let reply = Reply { status: self.status, reason: None, headers: headers.clone(), length, body };
        self.reply(lp, reply);
    }

    /// Gives the response to its connection. `own` stands for the headers that were added to it.
    #[inline]
    fn hand_over(
        mut self,
        lp: &mut Loop,
        reason: Option<&[u8]>,
        prepared: &Headers,
        own: Option<&Headers>,
        length: Option<u64>,
        body: Body,
    ) {
        let Some(responder) = self.responder.take().and_then(|responder| responder.upgrade()) else { return };
        let extras = self.extras.as_deref();
        let head = ResponseHead {
            status: self.status,
            reason,
            shared: [prepared, extras.and_then(|extras| extras.common.as_deref()).unwrap_or(&NO_HEADERS)],
            own: own.or(extras.map(|extras| &extras.headers)).unwrap_or(&NO_HEADERS),
            length,
            is_personal: self.is_personal,
        };
        responder.respond(lp, self.id, &head, body);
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

    /// Answers for a failure. One in reading the request, or any other [`RequestError`], gets its status and
    /// its text. Anything else may name files or hold secrets, so it is logged and the client gets a bare 500.
    pub fn send_failure(self, lp: &mut Loop, error: &io::Error) {
        match RequestError::behind(error) {
            Some(fault) => self.send_error(lp, fault.status(), fault),
            None => self.fail(lp, format_args!("a request failed: {error}")),
        }
    }

    fn fail(self, lp: &mut Loop, cause: fmt::Arguments<'_>) {
        if let Some(responder) = self.responder().filter(|_| !self.is_closed()) {
            responder.complain(lp, cause);
        }
        self.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR);
    }

    /// Sends `value` as JSON.
    #[cfg(feature = "serde")]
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
        let length = Some(text.len() as u64);
        PLAIN_TEXT.with(|headers| self.status(status).send_prepared(lp, headers, length, text.into()));
    }

    #[cold]
    fn fail_later(&mut self, responder: Weak<dyn Responder>) {
        let id = self.id;
        let fault = self.extras.take().and_then(|extras| extras.fault);
        // Made anew only on the loop: a response dropped with the loop would otherwise drop another.
        later(move |lp| {
            let mut this = Self::new(responder, id);
            // A handler that has seen its client leave is right to drop the response.
            if fault.is_none()
                && this.standing() == Standing::Deserted
                && let Some(responder) = this.responder.take().and_then(|responder| responder.upgrade())
            {
                return responder.cut_off(lp, id);
            }
            let cause = fault.as_deref().unwrap_or("its handler dropped it unsent");
            this.fail(lp, format_args!("a response became a 500: {cause}"));
        });
    }
}

impl Drop for Response {
    #[inline]
    fn drop(&mut self) {
        if let Some(responder) = self.responder.take() {
            self.fail_later(responder);
        }
    }
}
