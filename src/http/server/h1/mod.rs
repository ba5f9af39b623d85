//! One HTTP/1.1 connection.
//!
//! Requests are taken one at a time: the next is read when the last has been answered and its body
//! has passed. Answers that are ready at once pile up in the link's queue and leave in one send.
//!
//! Every event changes the state and then calls [`Connection::settle`], which alone decides what the
//! connection does and waits for next. `input` reads requests, and `output` writes responses.

mod input;
mod output;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use http::StatusCode;
use input::{Incoming, Pending};
use output::Answer;

use super::limits::Wait;
use super::roster::{Member, Place};
use super::{Endpoint, Trace};
use crate::buf::Input;
use crate::http::outflow::MAX_BACKLOG_BYTES;
use crate::net::{Link, Protocol};
use crate::proto::h1::Scanner;
use crate::reactor::{Loop, OpId};

/// With this much input that has to wait, no more is received.
const MAX_PENDING_BYTES: usize = 16 << 10;

pub(super) struct Connection {
    endpoint: Rc<Endpoint>,
    link: Rc<Link>,
    place: Place,
    /// Never borrowed while the handler runs.
    state: RefCell<State>,
    trace: Cell<Option<Box<Trace>>>,
}

#[derive(Default)]
struct State {
    /// Input that was not used when it came: part of a head, or what follows a request in progress.
    pending: Pending,
    scanner: Scanner,
    /// Counts requests, so that a late answer cannot be taken for the next one's.
    request: u32,
    incoming: Option<Box<Incoming>>,
    answer: Answer,
    /// To cancel if the client leaves before the end of the answer.
    work: Option<OpId>,
    persistence: Persistence,
    /// `None` makes the next wait begin anew.
    wait: Option<Wait>,
    /// Input is being read, and whoever reads it will settle.
    reading: bool,
    /// The pending input is only part of a head.
    starved: bool,
    peer_ended: bool,
    /// The link began with TLS, and drops it for a client that sends plain text.
    needs_tls: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Persistence {
    #[default]
    KeepAlive,
    /// The client has said that this request is its last.
    ClientCloses,
    /// This request is the last, and the client may not know it yet.
    WeClose,
    /// All is sent. A close with input unread would be a reset, which can erase the response.
    Lingering,
}

impl State {
    fn is_between_requests(&self) -> bool {
        matches!(self.answer, Answer::Complete) && self.incoming.is_none()
    }

    fn is_tunnel(&self) -> bool {
        self.incoming.as_ref().is_some_and(|body| body.is_tunnel())
    }

    /// After the end of the input. A client with further requests in the pipeline is still there.
    fn has_lost_its_client(&self) -> bool {
        self.work.is_some()
            && self.pending.trim_ascii().is_empty()
            && !matches!(self.answer, Answer::Complete)
    }

    fn restart(&mut self, wait: Wait) {
        self.wait.take_if(|current| *current == wait);
    }
}

impl Connection {
    pub fn open(lp: &mut Loop, endpoint: Rc<Endpoint>, link: Rc<Link>) {
        let connection = Rc::new_cyclic(|this: &std::rc::Weak<Self>| {
            let place = endpoint.server.roster.borrow_mut().add(this.clone());
            let state = State { wait: Some(Wait::Head), needs_tls: link.is_secure(), ..State::default() };
            Self { endpoint, link, place, trace: Cell::new(None), state: RefCell::new(state) }
        });
        connection.link.attach(lp, &connection);
        connection.link.resume(lp);
    }

    /// Goes on with pending input, which may call the handler. So it is called only by the loop.
    fn proceed(self: &Rc<Self>, lp: &mut Loop) {
        self.read(lp, Input::borrowed(&[]));
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        if self.link.is_closed() {
            return;
        }
        self.report_if_sent(lp);
        let mut state = self.state.borrow_mut();
        if state.peer_ended && state.has_lost_its_client() {
            drop(state);
            return Rc::clone(self).abort(lp);
        }
        self.tend_body(&mut state);
        self.continue_answer(lp, &mut state);
        let (idle, unread) = (state.is_between_requests(), !state.pending.is_empty());
        let keep_alive = state.persistence == Persistence::KeepAlive;
        let no_next_request = (state.peer_ended && (!unread || state.starved))
            || (!unread && self.endpoint.server.closing.get());
        let finished = idle && (!keep_alive || no_next_request);
        let quiet = state.peer_ended || (state.persistence == Persistence::ClientCloses && !unread);

        // One half of a tunnel can end before the other.
        let half_done = matches!(state.answer, Answer::Complete) && state.is_tunnel();
        if finished || half_done {
            self.link.end_output();
        }
        self.link.cork(finished || state.answer.is_file());
        self.link.flush(lp);
        if finished && self.link.is_drained() {
            if quiet {
                drop(state);
                return self.close(lp);
            } else if state.persistence != Persistence::Lingering {
                (state.persistence, state.pending) = (Persistence::Lingering, Pending::default());
                self.link.shut_down();
            }
        } else if half_done && self.link.is_drained() {
            self.link.shut_down();
        }
        let congested = state.pending.len() >= MAX_PENDING_BYTES && !state.starved;
        if (finished && quiet) || congested || state.incoming.as_ref().is_some_and(|body| body.is_full()) {
            self.link.pause(lp);
        } else {
            self.link.resume(lp);
        }

        let wait = self.next_wait(&state);
        if state.wait.replace(wait) != Some(wait) {
            self.endpoint.server.roster.borrow_mut().begin_wait(self.place, wait);
        }
    }

    #[inline]
    fn update_trace(&self, update: impl FnOnce(&mut Trace)) {
        if let Some(mut trace) = self.trace.take() {
            update(&mut trace);
            self.trace.set(Some(trace));
        }
    }

    /// A large answer counts as sent only when most of it has left, since the client may yet go.
    #[inline]
    fn report_if_sent(&self, lp: &mut Loop) {
        let Some(trace) = self.trace.take() else { return };
        if matches!(self.state.borrow().answer, Answer::Complete) && self.link.backlog() < MAX_BACKLOG_BYTES {
            self.endpoint.server.report(lp, trace);
        } else {
            self.trace.set(Some(trace));
        }
    }

    fn next_wait(&self, state: &State) -> Wait {
        match (&state.answer, &state.incoming) {
            _ if state.persistence == Persistence::Lingering => Wait::Linger,
            _ if !self.link.is_drained() => Wait::Send,
            // Its client may have gone, which only a further send would show.
            (Answer::Stream(_), _) if state.peer_ended => Wait::Send,
            (Answer::Stream(_), Some(body)) if body.is_tunnel() => Wait::Stream,
            (_, Some(body)) if body.waits_for_client() => Wait::Body,
            (Answer::Stream(_), _) => Wait::Stream,
            (Answer::Complete, None) if state.pending.is_empty() && state.request > 0 => Wait::Idle,
            (Answer::Complete, None) => Wait::Head,
            _ => Wait::Response,
        }
    }

    fn close(&self, lp: &mut Loop) {
        if !self.link.is_closed() {
            self.link.close(lp);
            self.release(lp, io::ErrorKind::ConnectionAborted.into());
        }
    }

    fn release(&self, lp: &mut Loop, cause: io::Error) {
        if let Some(mut trace) = self.trace.take() {
            trace.body_bytes = trace.body_bytes.saturating_sub(self.link.backlog() as u64);
            self.endpoint.server.report(lp, trace);
        }
        self.endpoint.server.leave(lp, self.place);
        let State { incoming, answer, work, .. } = self.state.take();
        work.filter(|_| !matches!(answer, Answer::Complete)).map(|work| lp.cancel(work));
        if let Some(body) = incoming {
            body.fail(cause);
        }
        // A job that is stuck on its disk keeps the socket open, so the client is told here.
        if matches!(answer, Answer::FileInFlight(job) if lp.cancel(job)) {
            self.link.shut_down();
        }
    }
}

impl Drop for Connection {
    /// For a loop that ends in the middle of an answer, whose end may be only the close.
    fn drop(&mut self) {
        if matches!(self.state.get_mut().answer, Answer::Stream(_)) {
            self.link.reset_on_close();
        }
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let state = self.state.borrow();
        let (is_first, lingering) = (state.request == 0, state.persistence == Persistence::Lingering);
        drop(state);
        if is_first && !lingering {
            self.read_first(lp, input);
        } else if !lingering {
            self.read(lp, input);
        }
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().peer_ended = true;
        self.proceed(lp);
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.state.borrow_mut().restart(Wait::Send);
        self.proceed(lp);
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error) {
        self.release(lp, error);
    }
}

impl Member for Connection {
    fn link(&self) -> &Link {
        &self.link
    }

    fn time_out(self: Rc<Self>, lp: &mut Loop) {
        let state = self.state.borrow();
        let (wait, begun, sending_file) = (state.wait, !state.pending.is_empty(), state.answer.is_file());
        drop(state);
        let late = |what| io::Error::new(io::ErrorKind::TimedOut, format!("{what} took too long"));
        match wait {
            Some(Wait::Head) if begun => self.refuse(lp, StatusCode::REQUEST_TIMEOUT, late("the request")),
            Some(Wait::Body) => self.refuse(lp, StatusCode::REQUEST_TIMEOUT, late("the request's body")),
            Some(Wait::Response) if !sending_file => {
                self.refuse(lp, StatusCode::GATEWAY_TIMEOUT, late("the answer"))
            }
            Some(Wait::Response | Wait::Send) => self.abort(lp),
            _ => self.close(lp),
        }
    }

    fn retire(self: Rc<Self>, lp: &mut Loop) {
        let state = self.state.borrow();
        let unused =
            state.is_between_requests() && state.pending.is_empty() && state.wait != Some(Wait::Linger);
        drop(state);
        if unused && self.link.is_drained() {
            self.close(lp);
        }
    }

    fn abort(self: Rc<Self>, lp: &mut Loop) {
        if !self.link.is_drained() || !self.state.borrow().is_between_requests() {
            self.link.reset_on_close();
        }
        self.close(lp);
    }
}
