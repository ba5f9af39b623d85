//! What joins a connection's exchanges to the handler, written once for every protocol.
//!
//! No state of a connection is borrowed while a handler, a filter or a source runs, since any of them may
//! answer another request of that connection.

use std::cell::RefMut;
use std::fmt;
use std::io;
use std::rc::{Rc, Weak};

use http::StatusCode;

use super::clients::Refusal;
use super::connections::Member;
use super::context::Endpoint;
use super::deadlines::Wait;
use super::exchange::{Content, Exchange};
use super::policy::HeaderPolicy;
use super::request::{Request, RequestParts};
use super::response::{ExchangeId, Responder, Response, Standing};
use super::response_head::ResponseHead;
use crate::error::RequestError;
use crate::http::body::Body;
use crate::proto::h1;
use crate::proto::headers::Headers;
use crate::reactor::{Loop, OpId, Stored, later};
use crate::stream::{Pulled, Reader};

/// A connection that carries exchanges. No method calls the handler.
pub(super) trait Carrier: Member {
    fn endpoint(&self) -> &Endpoint;

    /// Whether the connection is at work, as when it drops a body, and cannot be looked into.
    fn is_busy(&self) -> bool;

    /// `None` once the exchange has ended, and while the connection is busy.
    fn exchange(&self, id: ExchangeId) -> Option<RefMut<'_, Exchange>>;

    /// Whether the client has closed its sending half, and has asked for nothing further.
    fn is_deserted(&self) -> bool;

    /// Goes on with an exchange that an event from outside the connection has changed.
    fn advance(self: Rc<Self>, lp: &mut Loop, id: ExchangeId);

    /// Returns whether it was sent.
    fn send_interim(
        self: Rc<Self>,
        lp: &mut Loop,
        id: ExchangeId,
        status: StatusCode,
        fields: &Headers,
    ) -> bool;

    fn send_response(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, head: &ResponseHead<'_>, body: Body);

    /// `None` where the protocol cannot switch.
    fn open_tunnel(&self, _id: ExchangeId) -> Option<Reader> {
        None
    }

    /// Ends an exchange that will not be answered.
    fn drop_exchange(self: Rc<Self>, lp: &mut Loop, id: ExchangeId);

    /// Has the connection end after the requests that it has.
    fn make_last(&self);
}

/// Gives a request whose exchange has begun to the handler, unless a limit refuses it.
#[inline]
pub(super) fn dispatch<C: Carrier + 'static>(
    carrier: &Rc<C>,
    lp: &mut Loop,
    id: ExchangeId,
    parts: &RequestParts<'_>,
    content: Option<Content>,
) {
    let server = &carrier.endpoint().server;
    if content.is_some_and(|content| content.length > Some(server.limits.get().body_bytes)) {
        return refuse(carrier, lp, id, Some(&parts.request()), h1::Error::BodyTooLarge.into());
    }
    server.requests.update(|count| count + 1);
    let refusal =
        server.client_limits.borrow().as_ref().and_then(|limits| limits.judge(lp, &parts.request()));
    match refusal {
        None => server.call_handler(lp, parts.request(), Response::new(Rc::<C>::downgrade(carrier), id)),
        Some(refusal) => refuse_client(carrier, lp, id, &parts.request(), refusal),
    }
}

#[cold]
fn refuse_client<C: Carrier + 'static>(
    carrier: &Rc<C>,
    lp: &mut Loop,
    id: ExchangeId,
    request: &Request<'_>,
    refusal: Refusal,
) {
    let (seconds, cause) = match refusal {
        Refusal::Connections => {
            carrier.make_last();
            (1, "this client has too many connections")
        }
        Refusal::Rate(wait) => (wait.as_secs() + 1, "this client sends requests too fast"),
    };
    let response = refusal_response(carrier, id, Some(request)).header("Retry-After", seconds.to_string());
    response.send_error(lp, StatusCode::TOO_MANY_REQUESTS, cause);
}

/// Refuses a request that the handler has not seen. `request` is `None` if it could not be read.
#[cold]
pub(super) fn refuse<C: Carrier + 'static>(
    carrier: &Rc<C>,
    lp: &mut Loop,
    id: ExchangeId,
    request: Option<&Request<'_>>,
    cause: RequestError,
) {
    let response = refusal_response(carrier, id, request);
    answer_with(carrier, lp, id, response, cause);
}

fn refusal_response<C: Carrier + 'static>(
    carrier: &Rc<C>,
    id: ExchangeId,
    request: Option<&Request<'_>>,
) -> Response {
    let endpoint = carrier.endpoint();
    let response = Response::new(Rc::<C>::downgrade(carrier), id);
    let chooser = endpoint.server.refusal_policy.borrow();
    match chooser.as_ref().and_then(|choose| choose(&endpoint.listener.address, request)) {
        Some(policy) => response.header_policy(policy),
        None => response,
    }
}

/// Gives up on a request that the handler has, and tells the client why unless an answer has begun.
/// Returns whether it could.
#[cold]
pub(super) fn give_up<C: Carrier + 'static>(
    carrier: &Rc<C>,
    lp: &mut Loop,
    id: ExchangeId,
    cause: RequestError,
) -> bool {
    let was_awaited = carrier.exchange(id).is_some_and(|exchange| exchange.is_awaited());
    answer_with(carrier, lp, id, Response::new(Rc::<C>::downgrade(carrier), id), cause);
    was_awaited
}

fn answer_with(
    carrier: &Rc<impl Carrier>,
    lp: &mut Loop,
    id: ExchangeId,
    response: Response,
    cause: RequestError,
) {
    tracing::debug!("refused a request with {}: {cause}", cause.status().as_u16());
    if let Some(mut exchange) = carrier.exchange(id) {
        exchange.reject(lp, &cause);
    }
    response.send_error(lp, cause.status(), cause);
}

/// Returns what the client is told when `wait` runs out. `None` where it can only be cut off.
pub(super) fn lateness(wait: Wait) -> Option<RequestError> {
    let (status, text) = match wait {
        Wait::Head => (StatusCode::REQUEST_TIMEOUT, "the request took too long"),
        Wait::Body => (StatusCode::REQUEST_TIMEOUT, "the request's body took too long"),
        Wait::Response => (StatusCode::GATEWAY_TIMEOUT, "the answer took too long"),
        _ => return None,
    };
    Some(RequestError::new(status, text))
}

/// Logs why a response could not be completed, unless the client is the cause.
pub(super) fn log_cut(error: &io::Error) {
    let is_clients = RequestError::behind(error).is_some()
        || matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET));
    if !is_clients {
        tracing::warn!("cut a response short: {error}");
    }
}

/// Carries out a [`Step::Pull`](super::exchange::Step::Pull), after the current callback.
pub(super) fn pull(carrier: Weak<dyn Carrier>, lp: &mut Loop, id: ExchangeId) {
    lp.defer(move |lp| {
        let Some(source) = carrier.upgrade().and_then(|carrier| carrier.exchange(id)?.source()) else {
            return;
        };
        let mut pending = PendingPull(Some(carrier), id);
        source.pull(lp, Stored::new(move |lp, pulled| pending.complete(lp, pulled)));
    });
}

/// A pull that fails if its source drops it, as by a panic, so that the response cannot hang.
struct PendingPull(Option<Weak<dyn Carrier>>, ExchangeId);

impl PendingPull {
    fn complete(&mut self, lp: &mut Loop, pulled: Pulled) {
        if let Some(carrier) = self.0.take() {
            deliver(&carrier, lp, self.1, pulled);
        }
    }
}

impl Drop for PendingPull {
    fn drop(&mut self) {
        if let Some(carrier) = self.0.take() {
            let id = self.1;
            later(move |lp| deliver(&carrier, lp, id, Err(io::Error::other("its source gave no answer"))));
        }
    }
}

fn deliver(carrier: &Weak<dyn Carrier>, lp: &mut Loop, id: ExchangeId, pulled: Pulled) {
    let Some(carrier) = carrier.upgrade() else { return };
    let Some(mut exchange) = carrier.exchange(id) else { return };
    exchange.on_pulled(pulled);
    drop(exchange);
    carrier.advance(lp, id);
}

/// Has the exchange advanced when the reader of its request's body does something.
pub(super) fn watch_upload(carrier: Weak<dyn Carrier>, id: ExchangeId, exchange: &Exchange) {
    exchange.watch_upload(move |lp| {
        if let Some(carrier) = carrier.upgrade() {
            carrier.advance(lp, id);
        }
    });
}

impl<C: Carrier + 'static> Responder for C {
    fn standing(&self, id: ExchangeId) -> Standing {
        let is_awaited = self.is_busy() || self.exchange(id).is_some_and(|exchange| exchange.is_awaited());
        match is_awaited {
            true if self.is_deserted() => Standing::Deserted,
            true => Standing::Awaited,
            false => Standing::Closed,
        }
    }

    fn bind(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, work: OpId) {
        match self.exchange(id).filter(|exchange| exchange.is_awaited()) {
            Some(mut exchange) => exchange.bind(work),
            None => _ = lp.cancel(work),
        }
        if self.is_deserted() {
            lp.defer(move |lp| self.advance(lp, id));
        }
    }

    fn set_policy(&self, id: ExchangeId, policy: Rc<HeaderPolicy>) {
        if let Some(mut exchange) = self.exchange(id) {
            exchange.set_policy(policy);
        }
    }

    fn interim(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, status: StatusCode, headers: &Headers) -> bool {
        self.standing(id) != Standing::Closed && self.send_interim(lp, id, status, headers)
    }

    fn tunnel(&self, id: ExchangeId) -> Option<Reader> {
        self.open_tunnel(id)
    }

    fn respond(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, head: &ResponseHead<'_>, body: Body) {
        self.send_response(lp, id, head, body);
    }

    fn cut_off(self: Rc<Self>, lp: &mut Loop, id: ExchangeId) {
        self.drop_exchange(lp, id);
    }

    fn free_descriptors(&self, lp: &mut Loop) {
        let connections = Rc::clone(&self.endpoint().server.connections);
        lp.defer(move |lp| connections.free_descriptors(lp));
    }

    fn complain(&self, lp: &mut Loop, cause: fmt::Arguments<'_>) {
        self.endpoint().server.complain(lp, cause);
    }
}
