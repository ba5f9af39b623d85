//! Reads frames from a connection, and calls the handler.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use http::{Method, StatusCode, Version};

use super::{Answer, Connection, Life, State};
use crate::buf::Input;
use crate::http::outflow::MAX_BACKLOG_BYTES;
use crate::http::{Headers, Request};
use crate::proto::h1;
use crate::proto::h2::hpack::{self, Fields};
use crate::proto::h2::{Code, Event, Fatal, Framer, RequestHead, StreamId};
use crate::reactor::{Loop, TimerId};
use crate::stream::{self, Feed};

/// Bodies stop well short of this, so only a peer that asks and does not read comes to it.
const MAX_OWED_BYTES: usize = 4 * MAX_BACKLOG_BYTES;

/// A smaller piece costs more to hold than the window counts for it.
const SMALL_PIECE_BYTES: usize = 256;

const TIME_TO_STOP: Duration = Duration::from_millis(250);

/// A request's body.
pub(super) struct Incoming {
    pub feed: Feed,
    /// Received, and not given back to the windows because the reader is behind.
    pub unreleased: u32,
    allowance: u64,
    owes_continue: bool,
    /// Set once the rest of it is not wanted.
    stop_timer: Option<TimerId>,
}

impl Incoming {
    pub fn waits_for_client(&self) -> bool {
        !self.owes_continue && !self.feed.is_full()
    }
}

impl Connection {
    /// Uses the pending input and then `input`, keeps what has to wait, and settles.
    pub(super) fn read(self: &Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let mut state = self.state.borrow_mut();
        if state.life == Life::Open
            && !(input.bytes.is_empty() && state.pending.is_empty())
            && !self.link.is_closed()
        {
            let (mut framer, mut pending) =
                (std::mem::take(&mut state.framer), std::mem::take(&mut state.pending));
            let seconds = (lp.now() - state.credited_at).as_secs();
            state.credited_at += Duration::from_secs(seconds);
            state.session.seconds_passed(seconds as u32);
            drop(state);
            if !pending.is_empty() && !input.bytes.is_empty() {
                pending = [&pending, input.bytes].concat().into();
            }
            let input = if pending.is_empty() { input } else { Input::shared(&pending) };
            let (mut rest, mut fields) = (input.bytes, self.endpoint.server.spare_fields.take());
            self.will_settle.set(true);
            let outcome = self.consume(lp, &mut framer, &mut rest, &mut fields);
            self.endpoint.server.spare_fields.set(fields);
            state = self.state.borrow_mut();
            state.framer = framer;
            if !rest.is_empty() {
                state.pending = input.keep(rest);
            }
            drop(state);
            outcome.unwrap_or_else(|fatal| self.fail(lp, fatal));
        } else {
            drop(state);
        }
        self.will_settle.set(false);
        self.settle(lp);
    }

    #[inline]
    fn consume(
        self: &Rc<Self>,
        lp: &mut Loop,
        framer: &mut Framer,
        rest: &mut &[u8],
        fields: &mut Fields,
    ) -> Result<(), Fatal> {
        while self.link.backlog() < MAX_OWED_BYTES
            && let Some(frame) = framer.next(rest)?
        {
            let mut state = self.state.borrow_mut();
            let event = state.session.receive(frame, fields, self.link.output().tail())?;
            match event {
                Event::None => {}
                Event::Request { id, ends, length } => {
                    state.wait = None;
                    drop(state);
                    let limit = self.endpoint.server.limits.get().request_line_bytes;
                    h1::with_room(fields.len(), |room| {
                        self.begin(lp, id, RequestHead::parse(fields, room, limit), ends, length)
                    });
                    self.watch(lp, id);
                }
                Event::Data { id, data, ends } => {
                    if !self.pass_on(lp, &mut state, id, data, ends.then_some(None))? {
                        drop(state);
                        self.refuse(lp, id, StatusCode::PAYLOAD_TOO_LARGE, h1::Error::BodyTooLarge.into());
                    }
                }
                Event::Trailers(id) => {
                    self.pass_on(lp, &mut state, id, &[], Some(Headers::from_trailers(fields.iter())))?;
                }
                Event::Reset(stream) => self.retire_stream(lp, &mut state, frame.stream, stream),
                Event::Settings => state.session.stream_ids().into_iter().for_each(|id| state.make_ready(id)),
                Event::Window(id) => state.make_ready(id),
            }
        }
        Ok(())
    }

    #[inline]
    fn begin(
        self: &Rc<Self>,
        lp: &mut Loop,
        id: StreamId,
        head: Result<RequestHead<'_>, h1::Error>,
        ends: bool,
        length: Option<u64>,
    ) {
        let (endpoint, link, allowance) =
            (&self.endpoint, &self.link, self.endpoint.server.limits.get().body_bytes);
        let (feed, body) = (!ends).then(|| stream::feed(length)).unzip();
        let owes_continue = head.as_ref().is_ok_and(|head| head.expects_continue);
        let request = head.map(|RequestHead { method, target, authority, fields, .. }| Request {
            method,
            target,
            authority,
            version: Version::HTTP_2,
            fields,
            body: Cell::new(body),
            endpoint,
            link: Some(link),
        });
        let mut state = self.state.borrow_mut();
        let Some(stream) = state.session.stream(id) else { return };
        stream.head_only = request.as_ref().is_ok_and(|request| request.method == Method::HEAD);
        stream.trace = endpoint.server.trace(lp, link, request.as_ref().ok());
        stream.incoming = feed.map(|feed| {
            Box::new(Incoming { feed, unreleased: 0, allowance, owes_continue, stop_timer: None })
        });
        drop(state);
        match request.and_then(|request| {
            if length > Some(allowance) { Err(h1::Error::BodyTooLarge) } else { Ok(request) }
        }) {
            Ok(request) => endpoint.server.handle(lp, request, self.response(id)),
            Err(error) => self.refuse(lp, id, error.status(), error.into()),
        }
        if !ends {
            self.tend_body(lp, &mut self.state.borrow_mut(), id);
        }
    }

    /// `end` has the trailers of a body that ends here. `false` if the body has become too large.
    fn pass_on(
        self: &Rc<Self>,
        lp: &mut Loop,
        state: &mut State,
        id: StreamId,
        data: &[u8],
        end: Option<Option<Headers>>,
    ) -> Result<bool, Fatal> {
        let Some(stream) = state.session.stream(id) else { return Ok(true) };
        let Some(body) = &mut stream.incoming else { return Ok(true) };
        let (fits, wanted, is_hoarded) =
            (data.len() as u64 <= body.allowance, !body.feed.is_abandoned(), body.feed.is_full());
        (body.allowance, body.owes_continue) = (body.allowance.saturating_sub(data.len() as u64), false);
        body.unreleased += data.len() as u32;
        if fits && wanted {
            body.feed.push(bytes::Bytes::copy_from_slice(data));
        }
        if let Some((trailers, body)) = end.and_then(|trailers| Some((trailers, stream.incoming.take()?))) {
            if fits {
                body.feed.end_with(trailers)
            } else {
                body.feed.end(Err(h1::Error::BodyTooLarge.into()))
            }
            stream.note_progress(lp);
            state.session.release(self.link.output().tail(), id, body.unreleased, false);
            self.finish_if_done(lp, state, id);
        } else {
            if wanted && !data.is_empty() {
                stream.note_progress(lp);
                state.wait = None;
            }
            self.tend_body(lp, state, id);
        }
        state.session.charge((is_hoarded && data.len() < SMALL_PIECE_BYTES).into()).map(|()| fits)
    }

    /// Acts on what the body's reader has done, or failed to do.
    pub(super) fn tend_body(self: &Rc<Self>, lp: &mut Loop, state: &mut State, id: StreamId) {
        let blocked = state.session.is_peer_blocked(id);
        let Some(stream) = state.session.stream(id) else { return };
        let Some(body) = &mut stream.incoming else { return };
        let wanted = !body.feed.is_abandoned();
        // Some clients take a reset for a failure, unless they have read the answer first. So a small body is let
        // through, and for a large one the client has a moment to stop by itself.
        if matches!(stream.answer, Answer::Complete) && ((blocked && !wanted) || body.owes_continue) {
            let this = Rc::downgrade(self);
            let reset = move |lp: &mut Loop| _ = this.upgrade().map(|this| this.stop_upload(lp, id));
            let timer = *body.stop_timer.get_or_insert_with(|| lp.set_timeout(TIME_TO_STOP, reset));
            lp.unref_timer(timer);
            return;
        }
        let invites = body.feed.was_asked()
            && matches!(stream.answer, Answer::Awaited)
            && std::mem::take(&mut body.owes_continue);
        let released = if body.feed.is_full() { 0 } else { std::mem::take(&mut body.unreleased) };
        let this = Rc::downgrade(self);
        let again = move |lp: &mut Loop| {
            let Some(this) = this.upgrade() else { return };
            this.tend_body(lp, &mut this.state.borrow_mut(), id);
            this.settle_soon(lp);
        };
        if body.waits_for_client() {
            body.feed.on_abandon(again)
        } else {
            body.feed.on_demand(again)
        }
        if invites || (wanted && released > 0) {
            stream.note_progress(lp);
        }
        state.session.release(self.link.output().tail(), id, released, wanted);
        if invites {
            self.invite(state, id);
        }
    }

    fn stop_upload(self: Rc<Self>, lp: &mut Loop, id: StreamId) {
        let mut state = self.state.borrow_mut();
        if state.session.stream(id).is_some() {
            self.reset(lp, &mut state, id, Code::NoError);
            drop(state);
            self.settle_soon(lp);
        }
    }

    /// A streamed answer may well be made from the request's body.
    pub(super) fn invite_if_owed(&self, state: &mut State, id: StreamId) {
        let body = state.session.stream(id).and_then(|stream| stream.incoming.as_mut());
        if body.is_some_and(|body| !body.feed.is_abandoned() && std::mem::take(&mut body.owes_continue)) {
            self.invite(state, id);
        }
    }

    fn invite(&self, state: &mut State, id: StreamId) {
        state.session.send_headers(self.link.output().tail(), id, false, |out| {
            hpack::write_status(out, StatusCode::CONTINUE)
        });
    }

    /// Gives up on a request. Says why, unless an answer has begun; then the stream is reset.
    pub(super) fn refuse(self: &Rc<Self>, lp: &mut Loop, id: StreamId, status: StatusCode, cause: io::Error) {
        tracing::debug!("refused a request with {}: {cause}", status.as_u16());
        let mut state = self.state.borrow_mut();
        let Some(stream) = state.session.stream(id) else { return };
        stream.work.take().map(|work| lp.cancel(work));
        if !matches!(stream.answer, Answer::Awaited) {
            return self.reset(lp, &mut state, id, Code::Cancel);
        } else if let Some(body) = &mut stream.incoming {
            body.feed.end(Err(crate::error::duplicate(&cause)));
            // What still comes is thrown away.
            (body.feed, body.allowance) = (stream::feed(None).0, u64::MAX);
        }
        drop(state);
        self.response(id).send_error(lp, status, cause);
    }
}
