//! One HTTP/2 connection.
//!
//! As for HTTP/1.1, every event changes the state and ends in [`Connection::settle`].

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{StatusCode, Version};

use super::wire::{MAX_UNSENT_BYTES, Wire};
use crate::buf::Input;
use crate::error::RequestError;
use crate::http::body::Body;
use crate::http::server::carrier::{self, Carrier};
use crate::http::server::connection_info::ConnectionInfo;
use crate::http::server::connections::{Deadline, Member, inspect_link};
use crate::http::server::context::Endpoint;
use crate::http::server::deadlines::{Place, Signs, Wait};
use crate::http::server::exchange::{Content, Exchange};
use crate::http::server::mux::{Mux, Reset};
use crate::http::server::request::RequestParts;
use crate::http::server::response::ExchangeId;
use crate::http::server::response_head::ResponseHead;
use crate::net::{Link, Protocol};
use crate::proto::h1;
use crate::proto::h2::hpack::Fields;
use crate::proto::h2::{Code, Event, Fatal, Framer, RequestHead, Session};
use crate::proto::headers::Headers;
use crate::reactor::Loop;
use crate::stream::Reservation;

/// What the kernel may hold unsent. More would be ahead of every later response.
const KERNEL_UNSENT_BYTES: u32 = 256 << 10;

/// Bodies stop well short of this, so only a peer that asks and does not read comes to it.
const MAX_OWED_BYTES: usize = 4 * MAX_UNSENT_BYTES;

pub(in crate::http::server) struct Connection {
    endpoint: Rc<Endpoint>,
    link: Rc<Link>,
    state: RefCell<State>,
    /// Somebody is about to settle: the reader of input, or a deferred callback.
    will_settle: Cell<bool>,
    /// The peer will send no more, or is no longer listened to.
    has_input_ended: Cell<bool>,
    /// When the peer was last seen to take output that the kernel held.
    drained_at: Cell<Option<Instant>>,
}

struct State {
    framer: Framer,
    mux: Mux<Wire>,
    /// Input that waits for the output to shrink.
    backlog: Bytes,
    unsent: Reservation,
    life: Life,
    deadline: Deadline,
    /// Up to when the passing of time has refilled the peer's allowance.
    credited_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Open,
    /// The last GOAWAY is queued, and input is discarded.
    Ending,
    Lingering,
}

impl Connection {
    pub fn open(lp: &mut Loop, endpoint: Rc<Endpoint>, link: Rc<Link>, deadline: Deadline) -> Rc<Self> {
        link.limit_unsent(KERNEL_UNSENT_BYTES);
        let server = Rc::clone(&endpoint.server);
        let session = Session::new(link.output().tail(), server.limits.get().head());
        let connection = Rc::new_cyclic(|this: &Weak<Self>| {
            let state = State {
                framer: Framer::default(),
                deadline: server.connections.hand_over(deadline, this.clone()),
                mux: Mux::new(Wire { session, link: Rc::clone(&link) }, server, this.clone()),
                backlog: Bytes::new(),
                unsent: Reservation::default(),
                life: Life::Open,
                credited_at: lp.now(),
            };
            let state = RefCell::new(state);
            Self {
                endpoint,
                link,
                state,
                will_settle: Cell::new(false),
                has_input_ended: Cell::new(false),
                drained_at: Cell::new(None),
            }
        });
        connection.link.attach(lp, &connection);
        connection
    }

    fn mux(&self) -> RefMut<'_, Mux<Wire>> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.mux)
    }

    /// Uses the backlog and then `input`, keeps what has to wait, and settles. It may call the handler, so
    /// only the loop calls it.
    fn read(self: &Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let has_input = !input.bytes.is_empty() || !self.state.borrow().backlog.is_empty();
        if has_input && self.state.borrow().life == Life::Open && !self.link.is_closed() {
            self.will_settle.set(true);
            if let Err(fatal) = self.read_frames(lp, input) {
                self.go_away(lp, fatal);
            }
        }
        self.will_settle.set(false);
        self.settle(lp);
    }

    fn read_frames(self: &Rc<Self>, lp: &mut Loop, input: Input<'_>) -> Result<(), Fatal> {
        let mut state = self.state.borrow_mut();
        let seconds = (lp.now() - state.credited_at).as_secs();
        state.credited_at += Duration::from_secs(seconds);
        state.mux.wire.session.seconds_passed(seconds as u32);
        let mut framer = std::mem::take(&mut state.framer);
        let mut backlog = std::mem::take(&mut state.backlog);
        drop(state);
        if !backlog.is_empty() && !input.bytes.is_empty() {
            backlog = [&backlog, input.bytes].concat().into();
        }
        let input = if backlog.is_empty() { input } else { Input::shared(&backlog) };
        let mut rest = input.bytes;
        let mut fields = self.endpoint.server.spare_fields.take();
        let outcome = self.consume(lp, &mut framer, &mut rest, &mut fields);
        self.endpoint.server.spare_fields.set(fields);
        let mut state = self.state.borrow_mut();
        state.framer = framer;
        if !rest.is_empty() {
            state.backlog = input.keep(rest);
        }
        outcome
    }

    #[inline]
    fn consume(
        self: &Rc<Self>,
        lp: &mut Loop,
        framer: &mut Framer,
        rest: &mut &[u8],
        fields: &mut Fields,
    ) -> Result<(), Fatal> {
        let connection: Rc<dyn ConnectionInfo> = self.link.clone();
        while self.link.backlog() < MAX_OWED_BYTES
            && let Some(frame) = framer.next(rest)?
        {
            let id = frame.stream.into();
            let event = self.mux().wire.session.receive(frame, fields, self.link.output().tail())?;
            match event {
                Event::None => {}
                Event::Request { ends, length } => {
                    let limit = self.endpoint.server.limits.get().request_line_bytes;
                    h1::with_room(fields.len(), |room| match &RequestHead::parse(fields, room, limit) {
                        Ok(head) => {
                            let content = Content { length, expects_continue: head.expects_continue };
                            self.begin(lp, &connection, id, head, (!ends).then_some(content));
                        }
                        Err(error) => self.refuse_unread(lp, id, ends, (*error).into()),
                    });
                    self.mux().advance(lp, id);
                }
                Event::Data { data, ends } => self.pass_on(lp, id, data, ends.then_some(None)),
                Event::Trailers => self.pass_on(lp, id, &[], Some(Headers::from_trailers(fields.iter()))),
                Event::Reset => self.mux().on_reset(lp, id),
                Event::Window => self.mux().advance(lp, id),
                Event::Settings => self.mux().advance_all(lp),
            }
        }
        Ok(())
    }

    #[inline]
    fn begin(
        self: &Rc<Self>,
        lp: &mut Loop,
        connection: &Rc<dyn ConnectionInfo>,
        id: ExchangeId,
        head: &RequestHead<'_>,
        content: Option<Content>,
    ) {
        let parts = RequestParts {
            method: &head.method,
            target: &head.target,
            authority: head.authority,
            version: Version::HTTP_2,
            fields: head.fields,
            body: Cell::new(None),
            extensions: None,
            listener: &self.endpoint.listener,
            connection: Some(connection),
        };
        self.mux().open(id).begin(lp, &self.endpoint.server, &*self.link, Some(&parts), content);
        carrier::dispatch(self, lp, id, &parts, content);
    }

    #[cold]
    fn refuse_unread(self: &Rc<Self>, lp: &mut Loop, id: ExchangeId, ends: bool, cause: RequestError) {
        let content = (!ends).then_some(Content { length: None, expects_continue: false });
        self.mux().open(id).begin(lp, &self.endpoint.server, &*self.link, None, content);
        carrier::refuse(self, lp, id, None, cause);
    }

    /// `end` has the trailers of a body that ends here.
    fn pass_on(self: &Rc<Self>, lp: &mut Loop, id: ExchangeId, data: &[u8], end: Option<Option<Headers>>) {
        let taken = self.mux().on_data(id, data);
        if let Err(cause) = taken {
            self.give_up(lp, id, cause);
        }
        let mut mux = self.mux();
        if let (Some(trailers), Some(exchange)) = (end, mux.exchange(id)) {
            exchange.on_end(trailers);
        }
        mux.advance(lp, id);
    }

    fn give_up(self: &Rc<Self>, lp: &mut Loop, id: ExchangeId, cause: RequestError) {
        if !carrier::give_up(self, lp, id, cause) {
            self.mux().reset(lp, id, Reset::Cancelled);
        }
    }

    /// For what happens outside the reading of input: all that a turn brings leaves in one send.
    #[inline]
    fn settle_soon(self: Rc<Self>, lp: &mut Loop) {
        if !self.will_settle.replace(true) {
            lp.defer(move |lp| self.read(lp, Input::borrowed(&[])));
        }
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        if self.link.is_closed() {
            return;
        }
        let mut state = self.state.borrow_mut();
        if self.endpoint.is_retired.get() && state.life == Life::Open {
            state.mux.wire.session.announce_farewell(self.link.output().tail());
        }
        state.mux.send_ready(lp);
        let is_deserted = self.has_input_ended.get() && state.backlog.is_empty();
        if is_deserted {
            state.mux.on_input_ended(lp);
        }
        let session = &state.mux.wire.session;
        if state.life == Life::Open
            && !session.has_streams()
            && (is_deserted || session.is_closed_to_new_streams())
        {
            state.life = Life::Ending;
        }
        if state.life == Life::Ending {
            self.link.end_output();
        }
        self.link.flush(lp);
        if state.life != Life::Open && self.link.is_drained() {
            if self.has_input_ended.get() {
                drop(state);
                return self.close(lp);
            } else if std::mem::replace(&mut state.life, Life::Lingering) == Life::Ending {
                self.link.shut_down();
            }
        }
        self.await_next(lp, &mut state);
    }

    /// Says whether to receive, and sets the deadline.
    fn await_next(&self, lp: &mut Loop, state: &mut State) {
        if !state.mux.is_uploading() {
            self.link.expect_little(lp);
        }
        if state.backlog.is_empty() {
            self.link.resume(lp);
        } else {
            self.link.pause(lp);
        }
        state.unsent.resize(self.link.backlog());
        if state.mux.take_progress() {
            state.deadline.reset();
        }
        let session = &state.mux.wire.session;
        let is_drained = self.link.is_drained();
        let wait = match state.mux.waits_for(is_drained) {
            // Its client may have gone, which only a further send would show.
            Some(Wait::Stream) if self.has_input_ended.get() => Wait::Send,
            Some(wait) => wait,
            // Answering a ping is no reason to wait anew.
            None if !is_drained && state.deadline.wait().is_none_or(|wait| wait == Wait::Send) => Wait::Send,
            None if state.life != Life::Open || session.is_leaving() => Wait::Linger,
            None if state.framer.is_in_mid_frame() || session.is_in_mid_request() => Wait::Head,
            None => Wait::Idle,
        };
        if wait == Wait::Idle {
            state.mux.shrink();
        }
        self.endpoint.server.connections.set_wait(lp, &mut state.deadline, wait);
    }

    fn go_away(&self, lp: &mut Loop, fatal: Fatal) {
        tracing::debug!("ended an HTTP/2 connection: {}", fatal.1);
        let mut state = self.state.borrow_mut();
        state.mux.wire.session.go_away(self.link.output().tail(), fatal);
        state.mux.wire.session.forget_streams();
        state.mux.release_all(lp);
        state.life = Life::Ending;
        state.backlog = Bytes::new();
    }

    fn close(&self, lp: &mut Loop) {
        if !self.link.is_closed() {
            self.link.close(lp);
            self.release(lp);
        }
    }

    fn release(&self, lp: &mut Loop) {
        self.mux().release_all(lp);
        self.endpoint.server.connections.leave(lp, self.state.borrow().deadline);
    }

    fn time_out_stream(self: Rc<Self>, lp: &mut Loop, place: Place, wait: Wait) {
        let recently = self.endpoint.server.limits.get().send_timeout / 2;
        let is_delivering = wait == Wait::Send
            && (self.inspect(lp, wait).is_draining
                || self.drained_at.get().is_some_and(|at| lp.now() - at < recently));
        let late = self.mux().time_out(lp, place, wait, is_delivering);
        if let Some((id, cause)) = late {
            self.give_up(lp, id, cause);
        }
        self.settle_soon(lp);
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
        RefMut::filter_map(self.state.try_borrow_mut().ok()?, |state| state.mux.exchange(id)).ok()
    }

    fn is_deserted(&self) -> bool {
        self.has_input_ended.get()
    }

    fn advance(self: Rc<Self>, lp: &mut Loop, id: ExchangeId) {
        self.mux().advance(lp, id);
        self.settle_soon(lp);
    }

    fn send_interim(
        self: Rc<Self>,
        lp: &mut Loop,
        id: ExchangeId,
        status: StatusCode,
        fields: &Headers,
    ) -> bool {
        let is_sent = self.mux().send_interim(lp, id, status, fields);
        self.settle_soon(lp);
        is_sent
    }

    #[inline]
    fn send_response(self: Rc<Self>, lp: &mut Loop, id: ExchangeId, head: &ResponseHead<'_>, body: Body) {
        self.mux().respond(lp, id, head, body);
        self.settle_soon(lp);
    }

    fn drop_exchange(self: Rc<Self>, lp: &mut Loop, id: ExchangeId) {
        self.mux().reset(lp, id, Reset::Cancelled);
        self.settle_soon(lp);
    }

    fn make_last(&self) {
        self.mux().wire.session.go_away(self.link.output().tail(), Fatal(Code::NoError, ""));
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        self.read(lp, input);
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        self.has_input_ended.set(true);
        self.read(lp, Input::borrowed(&[]));
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().deadline.extend(&[Wait::Send]);
        self.read(lp, Input::borrowed(&[]));
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, _: io::Error) {
        self.release(lp);
    }
}

impl Member for Connection {
    fn time_out(self: Rc<Self>, lp: &mut Loop, place: Place, wait: Wait) {
        let state = self.state.borrow();
        let is_own = place == state.deadline.place();
        let life = state.life;
        drop(state);
        match wait {
            _ if self.link.is_closed() => {}
            _ if !is_own => self.time_out_stream(lp, place, wait),
            Wait::Send | Wait::Window => self.abort(lp),
            _ if life != Life::Open => self.close(lp),
            _ => {
                // A peer that has not answered the farewell's ping is not waited for a second time.
                self.has_input_ended.update(|ended| ended || wait == Wait::Linger);
                self.go_away(lp, Fatal(Code::NoError, "the connection was idle"));
                self.settle(lp);
            }
        }
    }

    fn inspect(&self, lp: &mut Loop, wait: Wait) -> Signs {
        let signs = inspect_link(&self.link, lp, wait);
        if signs.is_draining {
            self.drained_at.set(Some(lp.now()));
        }
        signs
    }

    fn retire(self: Rc<Self>, lp: &mut Loop) {
        self.settle_soon(lp);
    }

    fn abort(self: Rc<Self>, lp: &mut Loop) {
        self.link.reset_on_close();
        self.close(lp);
    }
}
