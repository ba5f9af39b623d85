//! One request, from its start to the end of its response.
//!
//! [`Call::attempt`] sends it once. A failure leads back there if [`Call::prepare_retry`] allows, and so does
//! an answer that is a redirect. Any other outcome is the result.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::StatusCode;

use super::group::{Choice, UpstreamGroup};
use super::pool::Pool;
use super::redirect::Redirects;
use super::response::ClientResponse;
use super::transport::{Failed, Observer, Outbound, Reached, Transport};
use crate::error::{cancelled, context, duplicate, is_shortage, timed_out};
use crate::http::body::Body;
use crate::proto::headers::Headers;
use crate::reactor::{Loop, OpId, Stored, TimerId};

pub(super) type OnInterim = Box<dyn Fn(&mut Loop, StatusCode, Headers)>;

/// All that a request was told before it is sent.
pub(super) struct Plan {
    pub request: Outbound,
    pub body: Body,
    pub group: Option<UpstreamGroup>,
    pub redirects: u32,
    pub timeout: Option<Duration>,
    pub on_interim: Option<OnInterim>,
}

pub(super) struct Call {
    pool: Rc<Pool>,
    on_interim: Option<OnInterim>,
    state: RefCell<State>,
    /// Taken when a response or an error is handed over.
    done: RefCell<Option<Stored<io::Result<ClientResponse>>>>,
}

struct State {
    request: Outbound,
    /// `None` if it is a stream that an attempt has taken.
    body: Option<Body>,
    /// Gone once an upstream has answered.
    choice: Option<Choice>,
    redirects: Redirects,
    /// The request has been sent again after a server may have seen it.
    was_repeated: bool,
    attempt_began: Instant,
    /// The connecting or the exchange that is under way.
    step: Option<OpId>,
    /// The answers whose bodies have not ended, which includes those of redirects.
    open_answers: u32,
    /// Why it was given up.
    stopped: Option<io::Error>,
    id: Option<OpId>,
    deadline: Option<TimerId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Connection {
    Any,
    New,
}

impl Call {
    pub fn start(
        lp: &mut Loop,
        pool: Rc<Pool>,
        plan: Plan,
        done: Stored<io::Result<ClientResponse>>,
    ) -> OpId {
        let mut state = State {
            request: plan.request,
            body: Some(plan.body),
            choice: plan.group.map(|group| Choice::new(group, lp.now())),
            redirects: Redirects::up_to(plan.redirects),
            was_repeated: false,
            attempt_began: lp.now(),
            step: None,
            open_answers: 0,
            stopped: None,
            id: None,
            deadline: None,
        };
        state.aim();
        let call =
            Rc::new(Self { pool, on_interim: plan.on_interim, state: state.into(), done: Some(done).into() });
        let on_cancel = Rc::clone(&call);
        let id = lp.cancellable(move |lp| on_cancel.give_up(lp, cancelled()));
        call.state.borrow_mut().id = Some(id);
        if let Some(limit) = plan.timeout {
            let on_timeout = Rc::clone(&call);
            let deadline = lp.set_timeout(limit, move |lp| on_timeout.give_up(lp, timed_out(limit)));
            call.state.borrow_mut().deadline = Some(deadline);
        }
        call.attempt(lp, Connection::Any);
        id
    }

    fn attempt(self: &Rc<Self>, lp: &mut Loop, connection: Connection) {
        let state = &mut *self.state.borrow_mut();
        state.attempt_began = lp.now();
        let Outbound { url, patience, .. } = &state.request;
        if connection == Connection::Any
            && let Some(transport) = self.pool.take(lp, url.origin())
        {
            return state.send(lp, transport, self.clone());
        }
        let this = Rc::clone(self);
        let timeout = patience.connect.unwrap_or(patience.silence);
        state.step = Some(self.pool.connect(lp, url, timeout, |lp, transport| this.connected(lp, transport)));
    }

    fn connected(self: Rc<Self>, lp: &mut Loop, transport: io::Result<Rc<dyn Transport>>) {
        let mut state = self.state.borrow_mut();
        match transport {
            Ok(transport) if state.stopped.is_some() => transport.retire(lp),
            Ok(transport) => state.send(lp, transport, self.clone()),
            Err(error) => {
                let waited = lp.now() - state.attempt_began;
                drop(state);
                self.failed(lp, Failed { error, reached: Reached::Nothing, waited, unread: None });
            }
        }
    }

    /// Accounts for a failure, and returns what the next attempt needs, if there is to be one.
    ///
    /// A request that no server has seen can try every upstream. One that was sent is repeated once, if it is
    /// idempotent and its connection closed before any byte of an answer.
    fn prepare_retry(&self, lp: &Loop, error: &io::Error, reached: Reached) -> Option<Connection> {
        if is_shortage(error) {
            return None;
        }
        let state = &mut *self.state.borrow_mut();
        let is_slow = error.kind() == io::ErrorKind::TimedOut;
        let may_retry = state.body.is_some()
            && match reached {
                Reached::Nothing => true,
                Reached::KeptConnection | Reached::NewConnection => {
                    !is_slow && state.request.method.is_idempotent() && !state.was_repeated
                }
                Reached::Answer | Reached::BrokenBody => false,
            };
        let was_sent = reached != Reached::Nothing;
        state.was_repeated |= was_sent;
        let may_have_idled_out = reached == Reached::KeptConnection && !is_slow;
        if may_retry && may_have_idled_out {
            return Some(Connection::New);
        }
        let choice = state.choice.as_mut().filter(|_| reached != Reached::BrokenBody)?;
        tracing::error!("the upstream {} failed: {}: {error}", choice.origin(), state.request.name());
        if !may_have_idled_out {
            choice.note_failure(lp.now(), state.attempt_began);
        }
        if !may_retry || !choice.move_on(lp.now(), was_sent) {
            return None;
        }
        state.aim();
        Some(Connection::Any)
    }

    fn give_up(&self, lp: &mut Loop, reason: io::Error) {
        let mut state = self.state.borrow_mut();
        if let Some(step) = state.step.take() {
            lp.cancel(step);
        }
        let reason = duplicate(state.stopped.get_or_insert(reason));
        drop(state);
        self.fail(lp, reason);
    }

    fn fail(&self, lp: &mut Loop, error: io::Error) {
        self.state.borrow_mut().close(lp);
        if let Some(done) = self.done.take() {
            done.call(lp, Err(self.explain(error)));
        }
    }
}

impl Observer for Call {
    fn interim(&self, lp: &mut Loop, status: StatusCode, headers: Headers) {
        if let Some(on_interim) = &self.on_interim
            && self.state.borrow().stopped.is_none()
        {
            on_interim(lp, status, headers);
        }
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, failed: Failed) {
        let mut state = self.state.borrow_mut();
        if state.stopped.is_some() {
            if let Some(choice) = &state.choice {
                choice.note_given_up(lp.now(), state.attempt_began, failed.waited);
            }
            return;
        }
        if failed.unread.is_some() {
            state.body = failed.unread;
        }
        drop(state);
        match self.prepare_retry(lp, &failed.error, failed.reached) {
            Some(connection) => self.attempt(lp, connection),
            None => self.fail(lp, failed.error),
        }
    }

    fn answered(self: Rc<Self>, lp: &mut Loop, response: ClientResponse) {
        let mut state = self.state.borrow_mut();
        state.open_answers += 1;
        if let Some(choice) = state.choice.take() {
            choice.note_answer(lp.now());
        }
        let State { redirects, request, body, stopped: None, .. } = &mut *state else { return };
        let is_redirected = redirects.follow(&response, request, body);
        state.was_repeated = false;
        drop(state);
        match is_redirected {
            Ok(true) => self.attempt(lp, Connection::Any),
            Ok(false) => {
                // A copy that was kept for a retry would last as long as the answer.
                self.state.borrow_mut().body = None;
                if let Some(done) = self.done.take() {
                    done.call(lp, Ok(response));
                }
            }
            Err(error) => self.fail(lp, error),
        }
    }

    fn explain(&self, error: io::Error) -> io::Error {
        let state = self.state.borrow();
        context(state.stopped.as_ref().map_or(error, duplicate), state.request.name())
    }

    fn ended(&self, lp: &mut Loop) {
        let mut state = self.state.borrow_mut();
        state.open_answers -= 1;
        if state.open_answers == 0 && self.done.borrow().is_none() {
            state.close(lp);
        }
    }
}

impl State {
    /// Points the request at the upstream that was chosen.
    fn aim(&mut self) {
        let url = &mut self.request.url;
        if let Some(origin) =
            self.choice.as_ref().map(Choice::origin).filter(|origin| !origin.is_that_of(url))
        {
            *url = origin.with_target(url.target());
        }
    }

    fn send(&mut self, lp: &mut Loop, transport: Rc<dyn Transport>, observer: Rc<dyn Observer>) {
        let body = match &self.body {
            Some(Body::Bytes(bytes)) => Body::Bytes(bytes.clone()),
            Some(Body::File(contents)) => Body::File(contents.clone()),
            Some(Body::Empty) => Body::Empty,
            _ => self.body.take().expect("no attempt is made with a spent body"),
        };
        self.step = Some(transport.send(lp, &self.request, body, observer));
    }

    /// Lets go of what the loop holds for the call.
    fn close(&mut self, lp: &mut Loop) {
        if let Some(id) = self.id.take() {
            lp.settle(id);
        }
        if let Some(deadline) = self.deadline.take() {
            lp.clear_timer(deadline);
        }
    }
}
