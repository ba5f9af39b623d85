//! Reads requests from a connection, and calls the handler.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use http::{Method, StatusCode};

use super::output::{Answer, Asked};
use super::{Connection, Persistence, State, Wait};
use crate::buf::Input;
use crate::http::outflow::MAX_BACKLOG_BYTES;
use crate::http::server::h2;
use crate::http::{Request, Response};
use crate::proto::h1::{self, Decoder, Framing, RequestHead, Scan, write};
use crate::proto::h2::PREFACE;
use crate::reactor::Loop;
use crate::stream::{self, Feed, Reader};

/// A body that nobody reads is skipped if it is no larger. Otherwise the connection ends.
const MAX_SKIPPED_BYTES: u64 = 256 << 10;

/// Input that waits. It is boxed, since an idle connection has none.
#[derive(Default)]
pub(super) struct Pending(Option<Box<BytesMut>>);

impl std::ops::Deref for Pending {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_deref().map_or(&[], |bytes| bytes)
    }
}

/// The body of the current request.
pub(super) struct Incoming {
    decoder: Decoder,
    feed: Feed,
    /// The client waits for `100 Continue`.
    owes_continue: bool,
    skipped_bytes: u64,
}

impl Incoming {
    /// `None` for a body of no bytes.
    fn new(
        framing: Framing,
        max_bytes: u64,
        owes_continue: bool,
    ) -> Result<Option<(Box<Self>, Reader)>, h1::Error> {
        let decoder = Decoder::new(framing, max_bytes)?;
        Ok((!decoder.is_done()).then(|| {
            let (feed, reader) = stream::feed(framing.length());
            (Box::new(Self { decoder, feed, owes_continue, skipped_bytes: 0 }), reader)
        }))
    }

    pub fn tunnel() -> Option<(Box<Self>, Reader)> {
        Self::new(Framing::UntilClose, u64::MAX, false).ok()?
    }

    pub fn is_tunnel(&self) -> bool {
        self.decoder.framing() == Framing::UntilClose
    }

    pub fn is_abandoned(&self) -> bool {
        self.feed.is_abandoned()
    }

    pub fn is_full(&self) -> bool {
        self.feed.is_full()
    }

    pub fn waits_for_client(&self) -> bool {
        !self.owes_continue && !self.is_full()
    }

    /// Whether the next request can be reached if nobody reads this body.
    pub fn can_be_skipped(&self) -> bool {
        !self.owes_continue
            && self.skipped_bytes.saturating_add(self.decoder.remaining()) <= MAX_SKIPPED_BYTES
    }

    pub fn is_being_read(&self) -> bool {
        self.feed.was_asked() && !self.feed.is_abandoned()
    }

    pub fn take_owed_continue(&mut self) -> bool {
        std::mem::take(&mut self.owes_continue)
    }

    pub fn fail(&self, cause: io::Error) {
        self.feed.end(Err(crate::error::context(cause, "the request's body is incomplete")));
    }
}

impl Connection {
    /// Every connection begins as HTTP/1.1. Its first bytes, or ALPN, may say that it is HTTP/2.
    pub(super) fn read_first(self: &Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        const FIRST_LINE: &[u8] = PREFACE.split_at(16).0;
        let state = self.state.borrow();
        let start = state.pending.iter().chain(input.bytes).take(FIRST_LINE.len());
        let is_h2 = if state.needs_tls {
            self.link.tls_protocol().as_deref() == Some(b"h2")
        } else {
            start.eq(FIRST_LINE)
        };
        let (lacks_tls, whole) = (
            state.needs_tls && !self.link.is_secure(),
            is_h2.then(|| [&state.pending, input.bytes].concat()),
        );
        drop(state);
        if let Some(whole) = whole {
            h2::Connection::open(
                lp,
                Rc::clone(&self.endpoint),
                Rc::clone(&self.link),
                Input::borrowed(&whole),
            );
            self.endpoint.server.leave(lp, self.place);
        } else if lacks_tls {
            self.refuse(
                lp,
                StatusCode::BAD_REQUEST,
                io::Error::other("this port speaks HTTPS, and the request was plain HTTP"),
            );
        } else {
            self.read(lp, input);
        }
    }

    /// Uses what it can of the pending input and then of `input`, keeps the rest, and settles.
    pub(super) fn read(self: &Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let mut state = self.state.borrow_mut();
        if state.pending.is_empty() && input.bytes.is_empty() {
            drop(state);
            return self.settle(lp);
        }
        let mut pending = std::mem::take(&mut state.pending);
        (state.reading, state.starved) = (true, false);
        drop(state);
        pending.0.iter_mut().for_each(|earlier| earlier.extend_from_slice(input.bytes));
        let input = if pending.0.is_some() { Input::borrowed(&pending) } else { input };
        let mut rest = input.bytes;
        let outcome = self.consume(lp, &input, &mut rest);
        match (rest.len(), pending.0.is_some()) {
            (0, _) => pending.0 = None,
            (_, false) => pending.0 = Some(Box::new(rest.into())),
            (left, true) => pending.0.iter_mut().for_each(|all| all.advance(all.len() - left)),
        }
        let mut state = self.state.borrow_mut();
        (state.reading, state.pending) = (false, pending);
        drop(state);
        match outcome {
            Ok(()) => self.settle(lp),
            Err(error) => self.refuse(lp, error.status(), error.into()),
        }
    }

    #[inline]
    fn consume(self: &Rc<Self>, lp: &mut Loop, input: &Input<'_>, rest: &mut &[u8]) -> Result<(), h1::Error> {
        let limits = self.endpoint.server.limits.get().head();
        while !rest.is_empty() && !self.link.is_closed() {
            let mut state = self.state.borrow_mut();
            if let Some(body) = &mut state.incoming {
                if body.is_full() {
                    break;
                }
                Self::pass_on(&mut state, input, rest)?;
            } else if !matches!(state.answer, Answer::Complete)
                || state.persistence != Persistence::KeepAlive
                || self.link.backlog() >= MAX_BACKLOG_BYTES
            {
                break;
            } else {
                let scan = state.scanner.scan(rest, &limits)?;
                state.starved = scan == Scan::Partial;
                drop(state);
                match scan {
                    Scan::Partial => break,
                    Scan::EmptyLine => *rest = &rest[2..],
                    Scan::Head { length, first_line, fields } => {
                        let head;
                        (head, *rest) = rest.split_at(length);
                        h1::with_room(fields, |room| {
                            self.begin(lp, RequestHead::parse(head, first_line, room)?)
                        })?;
                    }
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn begin(self: &Rc<Self>, lp: &mut Loop, head: RequestHead<'_>) -> Result<(), h1::Error> {
        self.report_if_sent(lp);
        let RequestHead { method, target, authority, version, fields, framing, persists, expects_continue } =
            head;
        let mut state = self.state.borrow_mut();
        state.request = state.request.checked_add(1).unwrap_or(1);
        state.answer = Answer::Awaited(Asked { head_only: method == Method::HEAD, version });
        (state.wait, state.work) = (None, None);
        if !persists {
            state.persistence = Persistence::ClientCloses;
        }
        let mut body = None;
        let incoming = Incoming::new(framing, self.endpoint.server.limits.get().body_bytes, expects_continue);
        let admitted = incoming.map(|incoming| (state.incoming, body) = incoming.unzip());
        let response = Response::new(Rc::<Self>::downgrade(self), state.request);
        drop(state);
        let (body, endpoint, link) = (Cell::new(body), &self.endpoint, &self.link);
        let request =
            Request { method, target, authority, version, fields, body, endpoint, link: Some(link) };
        self.trace.set(endpoint.server.trace(lp, link, Some(&request)));
        match admitted {
            Ok(()) => endpoint.server.handle(lp, request, response),
            // The refusal comes before the answer that dropping the response would give.
            Err(_) => drop(response),
        }
        admitted
    }

    /// Moves one piece of the body from the input to its reader.
    fn pass_on(state: &mut State, input: &Input<'_>, rest: &mut &[u8]) -> Result<(), h1::Error> {
        let Some(body) = &mut state.incoming else { return Ok(()) };
        let before = rest.len();
        let data = body.decoder.decode(rest)?;
        body.owes_continue = false;
        let wanted = !body.feed.is_abandoned();
        if !wanted {
            body.skipped_bytes += (before - rest.len()) as u64;
        } else if !data.is_empty() {
            body.feed.push(input.keep(data));
        }
        if body.decoder.is_done() {
            body.feed.end_with(body.decoder.trailers());
            state.incoming = None;
        }
        // A body that is only skipped has one timeout for all of it.
        if wanted {
            state.restart(Wait::Body);
        }
        Ok(())
    }

    /// Acts on what the body's reader has done, or failed to do.
    #[inline]
    pub(super) fn tend_body(self: &Rc<Self>, state: &mut State) {
        let Some(body) = &mut state.incoming else { return };
        if body.is_being_read() && matches!(state.answer, Answer::Awaited(_)) && body.take_owed_continue() {
            self.link.output().tail().extend_from_slice(write::CONTINUE);
        }
        let cut_short = state.peer_ended && state.pending.is_empty();
        let never_invited = body.owes_continue && !matches!(state.answer, Answer::Awaited(_));
        if cut_short && body.is_tunnel() {
            body.feed.end(self.link.confirm_end());
            state.incoming = None;
        } else if cut_short || never_invited || (body.feed.is_abandoned() && !body.can_be_skipped()) {
            body.fail(io::ErrorKind::UnexpectedEof.into());
            (state.incoming, state.persistence) = (None, Persistence::WeClose);
        } else if !body.waits_for_client() {
            let this = Rc::downgrade(self);
            body.feed.on_demand(move |lp| _ = this.upgrade().map(|this| this.proceed(lp)));
        }
    }

    /// Gives up on the input. Says why, unless an answer has begun; then the connection ends after it.
    pub(super) fn refuse(self: &Rc<Self>, lp: &mut Loop, status: StatusCode, cause: io::Error) {
        if self.link.is_closed() {
            return;
        }
        tracing::debug!("refused a request with {}: {cause}", status.as_u16());
        self.report_if_sent(lp);
        let mut state = self.state.borrow_mut();
        let awaited = matches!(state.answer, Answer::Awaited(_));
        if state.is_between_requests() {
            self.trace.set(self.endpoint.server.trace(lp, &self.link, None));
            state.request = state.request.wrapping_add(1);
            state.answer = Answer::Awaited(Asked { head_only: false, version: http::Version::HTTP_11 });
        }
        state.persistence = Persistence::WeClose;
        state.work.take_if(|_| awaited).map(|work| lp.cancel(work));
        if let Some(body) = state.incoming.take() {
            body.fail(crate::error::duplicate(&cause));
        }
        let response = Response::new(Rc::<Self>::downgrade(self), state.request);
        drop(state);
        response.send_error(lp, status, cause);
        self.settle(lp);
    }
}
