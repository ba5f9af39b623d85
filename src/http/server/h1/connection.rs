//! One HTTP/1.1 connection.
//!
//! Requests are taken one at a time: the next is read when the last has been answered and its body
//! has passed. Answers that are ready at once pile up in the link's queue and leave in one send.
//!
//! Every event changes the state and then calls [`Connection::settle`], which alone decides what the
//! connection does and waits for next.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::rc::{Rc, Weak};

use http::{StatusCode, Version};

use super::reading::{Backlog, Framer};
use super::writing::{self, Envelope};
use crate::buf::Input;
use crate::error::RequestError;
use crate::fs::{Contents, Progress};
use crate::http::body::Body;
use crate::http::server::carrier::{self, Carrier};
use crate::http::server::connection_info::ConnectionInfo;
use crate::http::server::connections::{Deadline, Member, inspect_link};
use crate::http::server::context::Endpoint;
use crate::http::server::deadlines::{Place, Signs, Wait};
use crate::http::server::exchange::{Abilities, Content, Exchange, Opening, Payload, Room, Step};
use crate::http::server::request::RequestParts;
use crate::http::server::response::ExchangeId;
use crate::http::server::response_head::ResponseHead;
use crate::net::{Link, Protocol};
use crate::proto::h1::write::{self, Encoder};
use crate::proto::h1::{self, Framing, RequestHead};
use crate::proto::headers::Headers;
use crate::reactor::Loop;
use crate::stream::{Reader, budget};

/// With this much output unsent, no more is made.
const MAX_UNSENT_BYTES: usize = 128 << 10;

/// A larger body is received a buffer at a time, so that it cannot run far ahead of its reader.
const MAX_SMALL_BODY_BYTES: u64 = 64 << 10;

pub(in crate::http::server) struct Connection {
    endpoint: Rc<Endpoint>,
    link: Rc<Link>,
    state: RefCell<State>,
}

struct State {
    backlog: Backlog,
    framer: Framer,
    exchange: Exchange,
    deadline: Deadline,
    persistence: Persistence,
    input: InputEnd,
    /// The request is HTTP/1.0.
    is_old: bool,
    is_chunking: bool,
    /// Input is being read, and whoever reads it will settle.
    is_reading: bool,
    /// The backlog is only part of a head.
    is_starved: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Persistence {
    KeepAlive,
    /// The client has said that this request is its last.
    ClientCloses,
    /// This request is the last, and the client may not know it yet.
    WeClose,
    /// All is sent. A close with input unread would be a reset, which can erase the response.
    Lingering,
}

/// What is known of the end of the client's input.
#[derive(Clone, Copy, PartialEq)]
enum InputEnd {
    Unseen,
    /// It waits behind bytes that have not been received.
    Queued,
    Reached,
}

impl State {
    fn id(&self) -> ExchangeId {
        self.framer.serial.into()
    }

    /// A client with further requests in the pipeline is still there.
    fn is_deserted(&self) -> bool {
        self.input != InputEnd::Unseen && (self.exchange.is_uploading() || self.backlog.is_blank())
    }

    fn framing(&self) -> Encoder {
        Encoder(if self.is_chunking { Framing::Chunked } else { Framing::UntilClose })
    }
}

impl Connection {
    pub fn open(lp: &mut Loop, endpoint: Rc<Endpoint>, link: Rc<Link>, deadline: Deadline) -> Rc<Self> {
        let connection = Rc::new_cyclic(|this: &Weak<Self>| {
            let state = State {
                backlog: Backlog::default(),
                framer: Framer::default(),
                exchange: Exchange::default(),
                deadline: endpoint.server.connections.hand_over(deadline, this.clone()),
                persistence: Persistence::KeepAlive,
                input: InputEnd::Unseen,
                is_old: false,
                is_chunking: false,
                is_reading: false,
                is_starved: false,
            };
            Self { endpoint, link, state: RefCell::new(state) }
        });
        connection.link.attach(lp, &connection);
        connection
    }

    /// Uses what it can of the backlog and then of `input`, and settles. It may call the handler, so only
    /// the loop calls it.
    fn read(self: &Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let mut state = self.state.borrow_mut();
        if state.backlog.is_empty() && input.bytes.is_empty() {
            drop(state);
            return self.settle(lp);
        }
        let mut backlog = std::mem::take(&mut state.backlog);
        state.is_reading = true;
        state.is_starved = false;
        drop(state);
        let outcome = backlog.drain(input, |input, rest| self.consume(lp, input, rest));
        let mut state = self.state.borrow_mut();
        state.is_reading = false;
        state.backlog = backlog;
        drop(state);
        match outcome {
            Ok(()) => self.settle(lp),
            Err(cause) => self.refuse(lp, cause),
        }
    }

    fn proceed(self: &Rc<Self>, lp: &mut Loop) {
        self.read(lp, Input::borrowed(&[]));
    }

    #[inline]
    fn consume(
        self: &Rc<Self>,
        lp: &mut Loop,
        input: &Input<'_>,
        rest: &mut &[u8],
    ) -> Result<(), RequestError> {
        let limits = self.endpoint.server.limits.get().head();
        let connection: Rc<dyn ConnectionInfo> = self.link.clone();
        while !rest.is_empty() && !self.link.is_closed() {
            let mut guard = self.state.borrow_mut();
            let state = &mut *guard;
            if state.exchange.is_uploading() {
                if state.exchange.is_upload_full() {
                    break;
                } else if state.exchange.wants_data() {
                    // A body that is only skipped has one timeout for all of it.
                    state.deadline.extend(&[Wait::Body]);
                }
                state.framer.pass_on(&mut state.exchange, input, rest)?;
            } else if !state.exchange.is_answered()
                || state.persistence != Persistence::KeepAlive
                || self.link.backlog() >= MAX_UNSENT_BYTES
            {
                break;
            } else if let Some(raw) = state.framer.next_head(rest, &limits)? {
                drop(guard);
                h1::with_room(raw.fields, |room| {
                    RequestHead::parse(raw.bytes, raw.first_line, room)
                        .map(|head| self.begin(lp, &connection, &head))
                })?;
            } else {
                state.is_starved = true;
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn begin(self: &Rc<Self>, lp: &mut Loop, connection: &Rc<dyn ConnectionInfo>, head: &RequestHead<'_>) {
        let server = &self.endpoint.server;
        let parts = RequestParts {
            method: &head.method,
            target: &head.target,
            authority: head.authority,
            version: head.version,
            fields: head.fields,
            body: Cell::new(None),
            extensions: None,
            listener: &self.endpoint.listener,
            connection: Some(connection),
        };
        let content = (head.framing != Framing::Length(0))
            .then_some(Content { length: head.framing.length(), expects_continue: head.expects_continue });
        let mut state = self.state.borrow_mut();
        state.framer.serial = state.framer.serial.checked_add(1).unwrap_or(1);
        state.is_old = head.version == Version::HTTP_10;
        state.deadline.reset();
        if !head.persists {
            state.persistence = Persistence::ClientCloses;
        }
        if let Some(content) = content {
            if content.length.is_none_or(|length| length > MAX_SMALL_BODY_BYTES) {
                self.link.stop_repeating(lp);
            }
            state.framer.expect_body(head.framing, server.limits.get().body_bytes);
        }
        state.exchange.begin(lp, server, &*self.link, Some(&parts), content);
        let id = state.id();
        drop(state);
        carrier::dispatch(self, lp, id, &parts, content);
    }

    /// Gives up on the input. Says why, unless an answer has begun; then the connection ends after it.
    pub fn refuse(self: &Rc<Self>, lp: &mut Loop, cause: RequestError) {
        if self.link.is_closed() {
            return;
        }
        let mut state = self.state.borrow_mut();
        let is_unread = state.exchange.is_over();
        if is_unread {
            state.framer.serial = state.framer.serial.wrapping_add(1);
            state.is_old = false;
            state.exchange.begin(lp, &self.endpoint.server, &*self.link, None, None);
        }
        state.persistence = Persistence::WeClose;
        state.exchange.reject(lp, &cause);
        state.exchange.on_end(None);
        let id = state.id();
        drop(state);
        if is_unread {
            carrier::refuse(self, lp, id, None, cause);
        } else {
            carrier::give_up(self, lp, id, cause);
        }
        self.settle(lp);
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        if self.link.is_closed() {
            return;
        }
        let mut state = self.state.borrow_mut();
        if !state.exchange.is_over() && self.drive(lp, &mut state).is_err() {
            drop(state);
            return Rc::clone(self).abort(lp);
        }
        // A large answer counts as sent only when most of it has left, since the client may yet go.
        if state.exchange.is_answered() && self.link.backlog() < MAX_UNSENT_BYTES {
            state.exchange.report(lp, &self.endpoint.server, 0);
        }
        let has_ended = state.input == InputEnd::Reached;
        let no_next_request = has_ended && (state.backlog.is_empty() || state.is_starved);
        let is_finished =
            state.exchange.is_over() && (state.persistence != Persistence::KeepAlive || no_next_request);
        let is_quiet =
            has_ended || (state.persistence == Persistence::ClientCloses && state.backlog.is_empty());
        // One half of a tunnel can end before the other.
        let is_half_done = state.exchange.is_answered() && state.exchange.is_tunnel();
        if is_finished || is_half_done {
            self.link.end_output();
        }
        self.link.cork(is_finished || state.exchange.is_sending_file());
        self.link.flush(lp);
        if is_finished && self.link.is_drained() {
            if is_quiet {
                drop(state);
                return self.close(lp);
            } else if state.persistence != Persistence::Lingering {
                state.persistence = Persistence::Lingering;
                state.backlog = Backlog::default();
                self.link.shut_down();
            }
        } else if is_half_done && self.link.is_drained() {
            self.link.shut_down();
        }
        self.await_next(lp, &mut state, is_finished && is_quiet);
    }

    /// Says whether to receive, and sets the deadline.
    #[inline]
    fn await_next(self: &Rc<Self>, lp: &mut Loop, state: &mut State, needs_no_input: bool) {
        let is_congested = state.exchange.is_upload_full() || (state.backlog.is_full() && !state.is_starved);
        if !state.exchange.is_uploading() || state.exchange.is_tunnel() {
            self.link.expect_little(lp);
        }
        if needs_no_input || is_congested {
            self.link.pause(lp);
        } else {
            self.link.resume(lp);
        }
        let wait = match state.exchange.waits_for(true) {
            _ if state.persistence == Persistence::Lingering => Wait::Linger,
            _ if !self.link.is_drained() => Wait::Send,
            // Its client may have gone, which only a further send would show.
            Wait::Stream | Wait::Events | Wait::Endless if state.input != InputEnd::Unseen => Wait::Send,
            Wait::Idle if state.framer.serial == 0 || !state.backlog.is_empty() => Wait::Head,
            wait => wait,
        };
        let connections = &self.endpoint.server.connections;
        connections.set_wait(lp, &mut state.deadline, wait);
        connections.set_deaf(&mut state.deadline, is_congested);
    }

    /// Carries out the steps of an exchange that is under way. An error means that it must be cut off.
    fn drive(self: &Rc<Self>, lp: &mut Loop, state: &mut State) -> Result<(), ()> {
        if state.is_deserted() && state.exchange.is_bound_to_client() {
            return Err(());
        }
        // A long answer gives the client time to send more, so its end must not be an abrupt close.
        if state.exchange.is_downloading() && state.persistence == Persistence::ClientCloses {
            state.persistence = Persistence::WeClose;
        }
        while let Some(step) = state.exchange.poll(self.room(state)) {
            self.take_step(lp, state, step).map_err(|error| {
                if !state.exchange.is_tunnel() {
                    carrier::log_cut(&error);
                }
            })?;
        }
        if state.exchange.is_uploading() {
            self.tend_upload(state);
        } else if state.exchange.is_over() && !state.backlog.is_empty() {
            let this = Rc::clone(self);
            lp.defer(move |lp| this.proceed(lp));
        }
        Ok(())
    }

    fn room(&self, state: &State) -> Room {
        let unsent = self.link.backlog();
        let limit = if budget::is_tight() { MAX_UNSENT_BYTES / 16 } else { MAX_UNSENT_BYTES };
        let has_room = if state.exchange.is_sending_file() { self.link.is_drained() } else { unsent < limit };
        Room { send: usize::MAX, fetch: has_room.then_some(limit), unsent }
    }

    fn take_step(self: &Rc<Self>, lp: &mut Loop, state: &mut State, step: Step) -> io::Result<()> {
        match step {
            Step::Continue => self.link.output().tail().extend_from_slice(write::CONTINUE),
            Step::Data { chunk, .. } => state.framing().data(&mut self.link.output(), &chunk)?,
            Step::Pull => carrier::pull(Rc::<Self>::downgrade(self), lp, state.id()),
            Step::File(contents) => self.send_file(lp, state, contents),
            Step::End(trailers) if state.is_chunking => {
                state.framing().end(&mut self.link.output(), trailers.as_ref())?;
            }
            Step::End(_) => {}
            Step::Abort(error) => return Err(error),
        }
        Ok(())
    }

    /// Acts on the end of the input, and on what the body's reader has failed to do.
    fn tend_upload(self: &Rc<Self>, state: &mut State) {
        let is_cut_short = state.input == InputEnd::Reached && state.backlog.is_empty();
        if is_cut_short && state.exchange.is_tunnel() {
            match self.link.confirm_end() {
                Ok(()) => state.exchange.on_end(None),
                Err(error) => state.exchange.on_input_failed(&error),
            }
        } else if is_cut_short || state.exchange.is_upload_futile() {
            state.exchange.on_input_failed(&io::ErrorKind::UnexpectedEof.into());
            state.persistence = Persistence::WeClose;
        } else {
            carrier::watch_upload(Rc::<Self>::downgrade(self), state.id(), &state.exchange);
        }
    }

    fn send_file(self: &Rc<Self>, lp: &mut Loop, state: &mut State, contents: Contents) {
        let this = Rc::downgrade(self);
        let job = contents.send(lp, self.link.socket().clone(), move |lp, progress| {
            if let Some(this) = this.upgrade().filter(|this| !this.link.is_closed()) {
                this.file_sent(lp, progress);
            }
        });
        state.exchange.set_file_job(job);
    }

    fn file_sent(self: Rc<Self>, lp: &mut Loop, progress: io::Result<Progress>) {
        let mut state = self.state.borrow_mut();
        state.deadline.reset();
        match progress {
            Ok(Progress { sent, rest, socket_full }) => {
                self.link.note_moved(sent as usize);
                state.exchange.on_file_sent(sent, Ok(rest));
                if socket_full {
                    self.link.await_room(lp);
                }
            }
            Err(error) => state.exchange.on_file_sent(0, Err(error)),
        }
        drop(state);
        self.proceed(lp);
    }

    fn close(&self, lp: &mut Loop) {
        if !self.link.is_closed() {
            self.link.close(lp);
            self.release(lp, io::ErrorKind::ConnectionAborted);
        }
    }

    fn release(&self, lp: &mut Loop, cause: io::ErrorKind) {
        let server = &self.endpoint.server;
        let exchange = std::mem::take(&mut self.state.borrow_mut().exchange);
        // A job that is stuck on its disk keeps the socket open, so the client is told here.
        if exchange.finish(lp, server, cause, self.link.backlog()) {
            self.link.shut_down();
        }
        server.connections.leave(lp, self.state.borrow().deadline);
    }

    /// Settles after a handler's call, which may have come from anywhere.
    #[inline]
    fn settle_after(self: Rc<Self>, lp: &mut Loop, state: RefMut<'_, State>) {
        let is_reading = state.is_reading;
        let has_backlog = !state.backlog.is_empty();
        drop(state);
        match (is_reading, has_backlog) {
            (true, _) => {}
            (false, true) => lp.defer(move |lp| self.proceed(lp)),
            (false, false) => self.settle(lp),
        }
    }
}

impl Carrier for Connection {
    #[inline]
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn is_busy(&self) -> bool {
        self.state.try_borrow_mut().is_err()
    }

    fn exchange(&self, id: ExchangeId) -> Option<RefMut<'_, Exchange>> {
        let state = self.state.try_borrow_mut().ok().filter(|state| state.id() == id)?;
        Some(RefMut::map(state, |state| &mut state.exchange))
    }

    fn is_deserted(&self) -> bool {
        self.state.try_borrow().is_ok_and(|state| !state.is_reading && state.is_deserted())
    }

    fn advance(self: Rc<Self>, lp: &mut Loop, _: ExchangeId) {
        self.proceed(lp);
    }

    fn send_interim(
        self: Rc<Self>,
        lp: &mut Loop,
        _: ExchangeId,
        status: StatusCode,
        fields: &Headers,
    ) -> bool {
        let mut state = self.state.borrow_mut();
        if state.is_old || self.link.backlog() >= MAX_UNSENT_BYTES {
            return false;
        }
        writing::interim(self.link.output().tail(), status, fields);
        state.deadline.extend(&[Wait::Response]);
        Rc::clone(&self).settle_after(lp, state);
        true
    }

    #[inline]
    fn send_response(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, head: &ResponseHead<'_>, body: Body) {
        let mut state = self.state.borrow_mut();
        if state.id() != id {
            return;
        }
        let sends_files = matches!(body, Body::File(_)) && !self.link.is_secure();
        let abilities = Abilities { inline_bytes: usize::MAX, sends_files };
        let Some(Opening { invites, length, payload }) = state.exchange.on_response(head, body, abilities)
        else {
            return;
        };
        let is_switch = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let framing = match length {
            Some(length) => Some(Framing::Length(length)),
            None if !is_switch && !h1::allows_body(head.status) => None,
            None if is_switch || state.is_old => Some(Framing::UntilClose),
            None => Some(Framing::Chunked),
        };
        state.is_chunking = framing == Some(Framing::Chunked);
        if framing == Some(Framing::UntilClose)
            || !state.exchange.can_keep_in_step()
            || self.endpoint.is_retired.get()
        {
            state.persistence = Persistence::WeClose;
        }
        let connection: Option<&[u8]> = match state.persistence {
            _ if is_switch => Some(b"Upgrade"),
            Persistence::KeepAlive => state.is_old.then_some(b"keep-alive"),
            _ => Some(b"close"),
        };
        let envelope = Envelope { date: &self.endpoint.server.date(lp), framing, connection };
        let mut output = self.link.output();
        if invites {
            output.tail().extend_from_slice(write::CONTINUE);
        }
        writing::head(output.tail(), &state.exchange, head, envelope);
        if let Payload::Whole(bytes) = &payload {
            output.push(bytes);
        }
        drop(output);
        if !state.is_reading {
            Rc::clone(&self).settle_after(lp, state);
        }
    }

    fn open_tunnel(&self, id: ExchangeId) -> Option<Reader> {
        let reader = self.exchange(id)?.open_tunnel()?;
        self.state.borrow_mut().framer.expect_body(Framing::UntilClose, u64::MAX);
        Some(reader)
    }

    fn drop_exchange(self: Rc<Self>, lp: &mut Loop, _: ExchangeId) {
        self.abort(lp);
    }

    fn make_last(&self) {
        self.state.borrow_mut().persistence = Persistence::WeClose;
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        if self.state.borrow().persistence != Persistence::Lingering {
            self.read(lp, input);
        }
    }

    fn ending(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().input = InputEnd::Queued;
        self.proceed(lp);
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().input = InputEnd::Reached;
        self.proceed(lp);
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().deadline.extend(&[Wait::Send]);
        self.proceed(lp);
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error) {
        self.release(lp, error.kind());
    }
}

impl Member for Connection {
    fn time_out(self: Rc<Self>, lp: &mut Loop, _: Place, wait: Wait) {
        let has_begun = wait != Wait::Head || !self.state.borrow().backlog.is_empty();
        match carrier::lateness(wait).filter(|_| has_begun) {
            Some(cause) => self.refuse(lp, cause),
            None => self.abort(lp),
        }
    }

    fn inspect(&self, lp: &mut Loop, wait: Wait) -> Signs {
        inspect_link(&self.link, lp, wait)
    }

    /// A response that is not complete ends in a reset, never in what looks like its end.
    fn abort(self: Rc<Self>, lp: &mut Loop) {
        if !self.link.is_drained() || !self.state.borrow().exchange.is_over() {
            self.link.reset_on_close();
        }
        self.close(lp);
    }
}

impl Drop for Connection {
    /// For a loop that ends in the middle of an answer, whose end may be only the close.
    fn drop(&mut self) {
        if self.state.get_mut().exchange.is_downloading() {
            self.link.reset_on_close();
        }
    }
}
