//! One HTTP/2 connection.
//!
//! As for HTTP/1.1, every event changes the state and ends in [`Connection::settle`]. `input` turns
//! frames into handler calls and request bodies. `output` gives the streams that have something to send
//! one frame each in turn, and keeps the backlog short, so that a small file passes a large one.

mod input;
mod output;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};
use std::time::Instant;

use bytes::Bytes;
use http::StatusCode;
use input::Incoming;
use output::Answer;

use super::limits::Wait;
use super::roster::{Member, Place};
use super::{Endpoint, Response, Trace};
use crate::buf::Input;
use crate::net::{Link, Protocol};
use crate::proto::h2::{Code, Fatal, Framer, Session, StreamId};
use crate::reactor::{Loop, OpId, TimerId};

/// What the kernel may hold unsent. More would be ahead of every later response.
const UNSENT_BYTES: u32 = 256 << 10;

pub(super) struct Connection {
    endpoint: Rc<Endpoint>,
    link: Rc<Link>,
    place: Place,
    /// Never borrowed while the handler runs.
    state: RefCell<State>,
    /// Somebody is about to settle: the reader of input, or a deferred callback.
    will_settle: Cell<bool>,
}

struct State {
    framer: Framer,
    session: Session<Stream>,
    /// Input that waits for the backlog to shrink.
    pending: Bytes,
    /// Streams that may be able to send.
    ready: VecDeque<StreamId>,
    life: Life,
    wait: Option<Wait>,
    peer_ended: bool,
    credited_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Open,
    /// The last GOAWAY is queued, and input is discarded.
    Ending,
    Lingering,
}

#[derive(Default)]
struct Stream {
    answer: Answer,
    head_only: bool,
    incoming: Option<Box<Incoming>>,
    /// Only a stream that outlasts its handler's call gets a timer. With when it last got further.
    watch: Option<(TimerId, Instant)>,
    trace: Option<Box<Trace>>,
    /// To cancel if the stream ends before its answer.
    work: Option<OpId>,
}

impl Stream {
    fn waits_for_peer(&self) -> bool {
        self.answer.waits_for_peer() || self.incoming.as_ref().is_some_and(|body| body.waits_for_client())
    }

    fn note_progress(&mut self, lp: &Loop) {
        if let Some((_, at)) = &mut self.watch {
            *at = lp.now();
        }
    }
}

impl Connection {
    /// Takes over `link`, whose input so far is `input`.
    pub fn open(lp: &mut Loop, endpoint: Rc<Endpoint>, link: Rc<Link>, input: Input<'_>) {
        link.limit_unsent(UNSENT_BYTES);
        let session = Session::new(link.output().tail(), endpoint.server.limits.get().head());
        let (framer, pending, ready, wait, peer_ended) = Default::default();
        let state = State {
            framer,
            session,
            pending,
            ready,
            life: Life::Open,
            wait,
            peer_ended,
            credited_at: lp.now(),
        };
        let connection = Rc::new_cyclic(|this: &Weak<Self>| {
            let place = endpoint.server.roster.borrow_mut().add(this.clone());
            Self { endpoint, link, place, state: RefCell::new(state), will_settle: Cell::new(false) }
        });
        connection.link.attach(lp, &connection);
        connection.read(lp, input);
    }

    /// For what happens outside the reading of input: all that a turn brings leaves in one send.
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
        if self.endpoint.retired.get() && state.life == Life::Open {
            state.session.announce_farewell(self.link.output().tail());
        }
        self.send_ready(lp, &mut state);
        // Only streams that are bound to work take the end of the input for the client's leaving.
        let deserted = state.peer_ended
            && state.pending.is_empty()
            && state.session.all_streams(|stream| stream.work.is_some());
        if state.life == Life::Open && (deserted || state.session.is_over()) {
            state.life = Life::Ending;
        }
        if state.life == Life::Ending {
            self.link.end_output();
        }
        self.link.flush(lp);
        if state.life != Life::Open && self.link.is_drained() {
            if state.peer_ended {
                drop(state);
                return self.close(lp);
            } else if std::mem::replace(&mut state.life, Life::Lingering) == Life::Ending {
                self.link.shut_down();
            }
        }
        if state.pending.is_empty() {
            self.link.resume(lp)
        } else {
            self.link.pause(lp)
        }

        // Answering a ping is no reason to wait anew, so an unsent backlog counts only beside streams.
        let wait = match (state.session.has_streams(), self.link.is_drained()) {
            (true, false) => Wait::Send,
            (true, true) if state.session.all_streams(Stream::waits_for_peer) => Wait::Peer,
            (true, true) => Wait::Stream,
            (false, false) if state.wait.is_none_or(|wait| wait == Wait::Send) => Wait::Send,
            _ if state.life != Life::Open || state.session.is_leaving() => Wait::Linger,
            _ if state.framer.is_in_mid_frame() || state.session.is_in_mid_request() => Wait::Head,
            _ => Wait::Idle,
        };
        if state.wait.replace(wait) != Some(wait) {
            self.endpoint.server.roster.borrow_mut().begin_wait(self.place, wait);
        }
    }

    /// Lets go of a stream that the session has forgotten.
    #[inline]
    fn retire_stream(self: &Rc<Self>, lp: &mut Loop, state: &mut State, id: StreamId, stream: Stream) {
        if let Some(body) = &stream.incoming {
            state.session.release(self.link.output().tail(), id, body.unreleased, false);
        }
        if matches!(stream.answer, Answer::Awaited) {
            state.session.add_orphan(id);
        }
        self.forget(lp, stream);
    }

    #[inline]
    fn forget(&self, lp: &mut Loop, Stream { answer, incoming, watch, trace, work, .. }: Stream) {
        work.filter(|_| !matches!(answer, Answer::Complete)).map(|work| lp.cancel(work));
        if let Some(body) = incoming {
            body.feed
                .end(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the request's body is incomplete")));
        }
        watch.map(|(timer, _)| lp.clear_timer(timer));
        // Deferred, since the observer may answer another request, and the state is borrowed.
        if let Some(trace) = trace {
            let server = Rc::clone(&self.endpoint.server);
            lp.defer(move |lp| server.report(lp, trace));
        }
    }

    fn reset(self: &Rc<Self>, lp: &mut Loop, state: &mut State, id: StreamId, code: Code) {
        let stream = state.session.reset(self.link.output().tail(), id, code);
        stream.into_iter().for_each(|stream| self.retire_stream(lp, state, id, stream));
    }

    fn response(self: &Rc<Self>, id: StreamId) -> Response {
        Response::new(Rc::<Self>::downgrade(self), id)
    }

    /// Times out a stream that has not got further for as long as its phase allows.
    fn watch(self: &Rc<Self>, lp: &mut Loop, id: StreamId) {
        let (mut state, limits) = (self.state.borrow_mut(), self.endpoint.server.limits.get());
        let Some(stream) = state.session.stream(id) else { return };
        let (since, awaited) =
            (stream.watch.map_or(lp.now(), |(_, since)| since), matches!(stream.answer, Answer::Awaited));
        let (patience, status) = match &stream.incoming {
            Some(body) if body.waits_for_client() => (Some(limits.body_timeout), StatusCode::REQUEST_TIMEOUT),
            _ if awaited => (Some(limits.response_timeout), StatusCode::GATEWAY_TIMEOUT),
            _ => (stream.answer.waits_for_peer().then_some(limits.send_timeout), StatusCode::OK),
        };
        if patience.is_none_or(|patience| lp.now() - since < patience) {
            let (this, period) = (
                Rc::downgrade(self),
                limits.body_timeout.min(limits.response_timeout).min(limits.send_timeout) / 4,
            );
            let timer = lp.set_timeout(period, move |lp| _ = this.upgrade().map(|this| this.watch(lp, id)));
            stream.watch = Some((timer, since));
        } else if awaited {
            stream.watch = None;
            drop(state);
            self.refuse(lp, id, status, io::Error::new(io::ErrorKind::TimedOut, "the request took too long"));
            self.watch(lp, id);
        } else {
            let code = if matches!(stream.answer, Answer::Complete) { Code::NoError } else { Code::Cancel };
            self.reset(lp, &mut state, id, code);
            Rc::clone(self).settle_soon(lp);
        }
    }

    fn fail(&self, lp: &mut Loop, fatal: Fatal) {
        tracing::debug!("ended an HTTP/2 connection: {}", fatal.1);
        let mut state = self.state.borrow_mut();
        state.session.go_away(self.link.output().tail(), fatal);
        (state.life, state.pending) = (Life::Ending, Bytes::new());
        state.session.take_all().into_iter().for_each(|stream| self.forget(lp, stream));
    }

    fn close(&self, lp: &mut Loop) {
        if !self.link.is_closed() {
            self.link.close(lp);
            self.release(lp);
        }
    }

    fn release(&self, lp: &mut Loop) {
        let streams = self.state.borrow_mut().session.take_all();
        streams.into_iter().for_each(|stream| self.forget(lp, stream));
        self.endpoint.server.leave(lp, self.place);
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        self.read(lp, input);
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().peer_ended = true;
        self.read(lp, Input::borrowed(&[]));
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().wait.take_if(|wait| *wait == Wait::Send);
        self.read(lp, Input::borrowed(&[]));
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, _: io::Error) {
        self.release(lp);
    }
}

impl Member for Connection {
    fn link(&self) -> &Link {
        &self.link
    }

    fn time_out(self: Rc<Self>, lp: &mut Loop) {
        let state = self.state.borrow();
        let (wait, life) = (state.wait, state.life);
        drop(state);
        match wait {
            _ if self.link.is_closed() => {}
            Some(Wait::Send) => self.abort(lp),
            _ if life != Life::Open => self.close(lp),
            _ => {
                self.fail(lp, Fatal(Code::NoError, "the connection was idle"));
                self.settle(lp);
            }
        }
    }

    fn retire(self: Rc<Self>, lp: &mut Loop) {
        self.settle_soon(lp);
    }

    fn abort(self: Rc<Self>, lp: &mut Loop) {
        self.link.reset_on_close();
        self.close(lp);
    }
}
