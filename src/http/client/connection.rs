//! One HTTP/1.1 connection to a server, which carries one call at a time.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::exchange::{Exchange, Reading};
use super::{Call, Message};
use crate::buf::Input;
use crate::error::duplicate;
use crate::http::outflow::Outflow;
use crate::http::{Body, Method, StatusCode};
use crate::net::{Link, Protocol, Stream};
use crate::proto::h1::{Framing, write};
use crate::proto::headers::write_field;
use crate::reactor::Loop;
use crate::stream::Pulled;

/// For how long a connection to a host name takes requests, before the name is looked up again.
const NAME_LIFETIME: Duration = Duration::from_secs(10);
/// For a `100 Continue`, which not every server sends.
const INVITATION_TIME: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    link: Rc<Link>,
    exchange: RefCell<Option<Exchange>>,
    reused: Cell<bool>,
    expires: Option<Instant>,
    last_progress: Cell<Instant>,
}

/// How far a request that failed had come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reached {
    Handshake,
    NewConnection,
    KeptConnection,
    Answer,
}

impl Connection {
    pub fn open(lp: &mut Loop, stream: Stream, is_named: bool) -> Rc<Self> {
        let (link, last_progress, (exchange, reused)) =
            (stream.into_link(), lp.now().into(), Default::default());
        let expires = is_named.then(|| lp.now() + NAME_LIFETIME);
        let this = Rc::new(Self { link, exchange, reused, expires, last_progress });
        this.link.attach(lp, &this);
        // The call's timer keeps the loop alive, so that an idle connection does not.
        this.link.set_in_background(lp, true);
        this.link.read_on_when_refused(true);
        this
    }

    pub fn is_open(&self) -> bool {
        !self.link.is_closed()
    }

    pub fn is_handshaking(&self) -> bool {
        self.link.is_handshaking()
    }

    pub fn close(&self, lp: &mut Loop) {
        self.link.close(lp);
    }

    pub fn begin(self: &Rc<Self>, lp: &mut Loop, call: Rc<Call>, message: &Message, body: Body) {
        let framing = body.length().map_or(Framing::Chunked, Framing::Length);
        let mut output = self.link.output();
        let out = output.tail();
        for part in [message.method.as_str(), " ", message.url.target(), " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        if message.headers.get("Host").is_none() {
            write_field(out, "Host", message.url.authority().as_bytes());
        }
        out.extend_from_slice(message.headers.as_lines());
        if framing != Framing::Length(0)
            || matches!(message.method, Method::POST | Method::PUT | Method::PATCH)
        {
            write::framing_field(out, framing);
        }
        out.extend_from_slice(b"\r\n");
        let outflow = match body {
            Body::Empty => None,
            Body::Bytes(bytes) => {
                output.push(&bytes);
                None
            }
            body => Some(Outflow::new(body.into_reader(), framing)),
        };
        drop(output);
        let mut exchange = Exchange::new(call, message, outflow);
        if exchange.outflow.is_some() && message.headers.get("Expect").is_some() {
            let this = Rc::downgrade(self);
            let go_ahead = move |lp: &mut Loop| _ = this.upgrade().map(|this| this.send_uninvited(lp));
            exchange.invitation = Some(lp.set_timeout(INVITATION_TIME, go_ahead));
        }
        self.exchange.replace(Some(exchange));
        self.settle(lp);
    }

    fn send_uninvited(self: Rc<Self>, lp: &mut Loop) {
        self.exchange.borrow_mut().as_mut().map(|exchange| exchange.stop_waiting(lp));
        self.settle(lp);
    }

    /// For how long the server has kept us waiting. Time spent waiting for our own side does not count.
    pub fn silence(&self, lp: &Loop, streams_may_pause: bool) -> Duration {
        let excused = self.exchange.borrow().as_ref().is_some_and(|exchange| match &exchange.reading {
            _ if exchange.outflow.is_some() && self.link.is_drained() => true,
            Reading::Body { feed, decoder, .. } => {
                feed.is_full()
                    || (streams_may_pause && decoder.framing().length().is_none() && !decoder.is_done())
            }
            _ => false,
        });
        if excused { Duration::ZERO } else { lp.now() - self.last_progress.get() }
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        self.last_progress.set(lp.now());
        let mut slot = self.exchange.borrow_mut();
        let Some(exchange) = &mut *slot else { return };
        if let Some(outflow) =
            exchange.outflow.as_mut().filter(|_| exchange.invitation.is_none() && !self.is_handshaking())
        {
            outflow.pull(lp, &self.link, Rc::downgrade(self), Self::pulled);
        }
        self.link.flush(lp);
        let is_sending = exchange.outflow.is_some() || self.link.backlog() > 0;
        let ending = match &exchange.reading {
            Reading::Head(..) => None,
            Reading::Switched(..) => Some(false),
            Reading::Redirected { reusable, .. } => Some(*reusable),
            // A server that has answered early, but with success, still expects the rest.
            Reading::Body { decoder, persists, is_success, .. } if decoder.is_done() => {
                (!(is_sending && *persists && *is_success)).then_some(*persists)
            }
            Reading::Body { feed, .. } => feed.is_abandoned().then_some(false),
        };
        if let Some((reusable, exchange)) = ending.and_then(|reusable| Some((reusable, slot.take()?))) {
            drop(slot);
            return self.finish(lp, exchange, reusable);
        }
        match slot.as_ref().map(|exchange| &exchange.reading) {
            Some(Reading::Body { feed, .. }) => {
                let this = Rc::downgrade(self);
                self.link.fill(lp, feed, move |lp| _ = this.upgrade().map(|this| this.settle(lp)));
            }
            _ => self.link.resume(lp),
        }
    }

    fn finish(self: &Rc<Self>, lp: &mut Loop, mut exchange: Exchange, reusable: bool) {
        exchange.stop_waiting(lp);
        let Exchange { call, outflow, reading, .. } = exchange;
        if let Reading::Switched(headers, early) = reading {
            self.link.set_in_background(lp, false);
            self.link.read_on_when_refused(false);
            let (body, tunnel) = Stream::take_over(lp, Rc::clone(&self.link), early.into());
            call.deliver(lp, StatusCode::SWITCHING_PROTOCOLS, headers, body, Some(tunnel));
            return call.end(lp);
        }
        let is_fresh = self.expires.is_none_or(|expires| lp.now() < expires);
        if reusable && is_fresh && outflow.is_none() && self.link.backlog() == 0 {
            self.reused.set(true);
            self.link.resume(lp);
            call.release(lp, self);
        } else {
            self.close(lp);
        }
        match reading {
            Reading::Redirected { status, location, .. } => return call.redirect(lp, status, &location),
            Reading::Body { feed, .. } => feed.end(Ok(())),
            _ => {}
        }
        call.end(lp);
    }

    fn pulled(self: Rc<Self>, lp: &mut Loop, pulled: Pulled) {
        let mut slot = self.exchange.borrow_mut();
        let Some(exchange) = &mut *slot else { return };
        let written = exchange.outflow.as_mut().map_or(Ok(None), |outflow| outflow.write(&self.link, pulled));
        if let Ok(None) = written {
            exchange.outflow = None;
        }
        drop(slot);
        match written {
            Ok(_) => self.settle(lp),
            Err(error) => self.failed(lp, error),
        }
    }

    /// Ends the connection, and tells the reader of the body why.
    pub fn interrupt(&self, lp: &mut Loop, error: &io::Error) -> Option<(Rc<Call>, Reached)> {
        self.close(lp);
        let mut exchange = self.exchange.take()?;
        exchange.stop_waiting(lp);
        if let Reading::Body { feed, .. } = exchange.reading {
            feed.end(Err(exchange.call.explain(duplicate(error))));
        }
        let reached = match (exchange.heard, self.reused.get()) {
            (true, _) => Reached::Answer,
            (false, true) => Reached::KeptConnection,
            (false, false) if self.is_handshaking() => {
                exchange
                    .outflow
                    .into_iter()
                    .for_each(|outflow| exchange.call.take_back(outflow.into_reader()));
                Reached::Handshake
            }
            (false, false) => Reached::NewConnection,
        };
        Some((exchange.call, reached))
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let read = self.exchange.borrow_mut().as_mut().map(|exchange| exchange.read(lp, input));
        match read {
            Some(Ok(())) => self.settle(lp),
            Some(Err(error)) => {
                self.failed(lp, crate::error::context(error.into(), "the response is invalid"))
            }
            None => self.close(lp),
        }
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        let complete = self.exchange.borrow_mut().take_if(|exchange| {
            matches!(&exchange.reading, Reading::Body { decoder, .. } if decoder.framing() == Framing::UntilClose)
                && self.link.confirm_end().is_ok()
        });
        match complete {
            Some(exchange) => self.finish(lp, exchange, false),
            None => self.failed(
                lp,
                io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection too soon"),
            ),
        }
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.settle(lp);
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error) {
        if let Some((call, reached)) = self.interrupt(lp, &error) {
            call.broke(lp, error, reached);
        }
    }
}
