//! One request, from its start to the end of its response, through retries and redirects.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::connection::{Connection, Reached};
use super::{ClientResponse, Message, Pool, Settings};
use crate::error::{cancelled, context, timed_out};
use crate::http::{Body, Headers, Method, StatusCode};
use crate::net::{self, Protocol};
use crate::reactor::{Loop, OpId, Stored, TimerId};
use crate::stream::{Reader, Writer};

pub(super) struct Call {
    pool: Rc<Pool>,
    message: RefCell<Message>,
    settings: Settings,
    /// `None` if there is no limit on the whole call.
    started: Option<Instant>,
    /// Taken when a response or an error is handed over.
    done: Cell<Option<Stored<io::Result<ClientResponse>>>>,
    redirects: Cell<u32>,
    /// The body was a stream, and has been given to a connection.
    spent: Cell<bool>,
    stage: RefCell<Stage>,
    id: Cell<Option<OpId>>,
    timer: Cell<Option<TimerId>>,
}

enum Stage {
    Connecting(OpId),
    Exchanging(Weak<Connection>),
    Over,
}

impl Call {
    pub fn start(
        lp: &mut Loop,
        pool: Rc<Pool>,
        message: Message,
        settings: Settings,
        done: Stored<io::Result<ClientResponse>>,
    ) -> OpId {
        let (redirects, spent, id, timer) = Default::default();
        let (message, done, stage) =
            (RefCell::new(message), Cell::new(Some(done)), RefCell::new(Stage::Over));
        let call = Rc::new(Self {
            pool,
            message,
            started: settings.timeout.map(|_| Instant::now()),
            settings,
            done,
            redirects,
            spent,
            stage,
            id,
            timer,
        });
        let on_cancel = Rc::clone(&call);
        let id = lp.cancellable(move |lp| on_cancel.give_up(lp, cancelled()));
        call.id.set(Some(id));
        call.check_time_in(lp, call.settings.idle_timeout);
        call.attempt(lp, true);
        id
    }

    fn attempt(self: &Rc<Self>, lp: &mut Loop, may_reuse: bool) {
        let message = self.message.borrow();
        if let Some(connection) = may_reuse.then(|| self.pool.take(message.url.origin())).flatten() {
            drop(message);
            return self.exchange(lp, &connection);
        }
        let (this, secure) = (Rc::clone(self), message.url.is_secure());
        let connected = move |lp: &mut Loop, stream| this.connected(lp, stream, secure);
        self.stage.replace(Stage::Connecting(net::connect(
            lp,
            &message.url.endpoint(),
            self.settings.connect_timeout.unwrap_or(self.settings.idle_timeout),
            connected,
        )));
    }

    fn connected(self: Rc<Self>, lp: &mut Loop, stream: io::Result<net::Stream>, needs_tls: bool) {
        match stream {
            _ if self.id.get().is_none() => {}
            Ok(stream) if needs_tls => {
                let this = Rc::clone(&self);
                let secured = move |lp: &mut Loop, stream| this.connected(lp, stream, false);
                self.stage.replace(Stage::Connecting(self.pool.tls.connect(
                    lp,
                    stream,
                    self.message.borrow().url.host(),
                    secured,
                )));
            }
            Ok(stream) => {
                let connection = Connection::open(lp, stream, self.message.borrow().url.is_named());
                self.exchange(lp, &connection);
            }
            Err(error) => self.fail_over(lp, error),
        }
    }

    fn exchange(self: &Rc<Self>, lp: &mut Loop, connection: &Rc<Connection>) {
        self.stage.replace(Stage::Exchanging(Rc::downgrade(connection)));
        let mut message = self.message.borrow_mut();
        let body = match &message.body {
            Body::Empty => Body::Empty,
            Body::Bytes(bytes) => bytes.clone().into(),
            Body::File(contents) => contents.clone().into(),
            Body::Stream(_) => {
                self.spent.set(true);
                std::mem::take(&mut message.body)
            }
        };
        connection.begin(lp, Rc::clone(self), &message, body);
    }

    /// One timer serves both limits, and is moved only when it fires.
    fn check_time_in(self: &Rc<Self>, lp: &mut Loop, idle: Duration) {
        let Settings { connect_timeout, .. } = self.settings;
        let may_shake_hands =
            self.message.borrow().url.is_secure() && self.connection().is_none_or(|it| it.is_handshaking());
        let next = [self.time_left(), connect_timeout.filter(|_| may_shake_hands).map(|limit| limit / 8)];
        let this = Rc::clone(self);
        self.timer.set(Some(
            lp.set_timeout(next.into_iter().flatten().fold(idle, Duration::min), |lp| this.check_time(lp)),
        ));
    }

    fn check_time(self: Rc<Self>, lp: &mut Loop) {
        let Settings { timeout, connect_timeout, idle_timeout, streams_may_pause, .. } = self.settings;
        let connection = self.connection();
        let quiet = connection
            .as_ref()
            .map_or(Duration::ZERO, |connection| connection.silence(lp, streams_may_pause));
        let stalled =
            connection.filter(|it| it.is_handshaking()).zip(connect_timeout.filter(|&limit| quiet >= limit));
        match (timeout.filter(|_| self.time_left() == Some(Duration::ZERO)), stalled) {
            (Some(limit), _) => self.give_up(lp, timed_out(limit)),
            (None, Some((connection, limit))) => {
                self.stage.replace(Stage::Over);
                self.check_time_in(lp, idle_timeout);
                connection.failed(lp, timed_out(limit));
            }
            _ if quiet >= idle_timeout => self.give_up(lp, timed_out(idle_timeout)),
            _ => self.check_time_in(lp, idle_timeout - quiet),
        }
    }

    /// For a stream of which nothing has been read.
    pub fn take_back(&self, body: Reader) {
        self.message.borrow_mut().body = body.into();
        self.spent.set(false);
    }

    fn time_left(&self) -> Option<Duration> {
        Some(self.settings.timeout?.saturating_sub(self.started?.elapsed()))
    }

    fn connection(&self) -> Option<Rc<Connection>> {
        if let Stage::Exchanging(connection) = &*self.stage.borrow() { connection.upgrade() } else { None }
    }

    fn give_up(&self, lp: &mut Loop, error: io::Error) {
        match self.stage.replace(Stage::Over) {
            Stage::Connecting(connecting) => _ = lp.cancel(connecting),
            Stage::Exchanging(connection) => _ = connection.upgrade().map(|it| it.interrupt(lp, &error)),
            Stage::Over => {}
        }
        self.fail(lp, error);
    }

    fn fail(&self, lp: &mut Loop, error: io::Error) {
        self.end(lp);
        if let Some(done) = self.done.take() {
            done.call_soon(lp, Err(self.explain(error)));
        }
    }

    /// For a request that can be sent again without harm.
    fn fail_over(self: &Rc<Self>, lp: &mut Loop, error: io::Error) {
        let Some(origin) = self.settings.failover.as_ref().and_then(|failover| failover.next(lp, &error))
        else {
            return self.fail(lp, error);
        };
        let url = origin.with_target(self.message.borrow().url.target());
        self.message.borrow_mut().url = url;
        self.attempt(lp, true);
    }

    /// Names the request, less its query, which may be a secret.
    pub fn explain(&self, error: io::Error) -> io::Error {
        let Message { method, url, .. } = &*self.message.borrow();
        context(error, format_args!("{method} {}", url.text.split('?').next().unwrap_or_default()))
    }

    pub fn end(&self, lp: &mut Loop) {
        self.stage.replace(Stage::Over);
        self.id.take().inspect(|&id| lp.settle(id));
        self.timer.take().map(|timer| lp.clear_timer(timer));
    }

    /// The response is complete, and its connection can take another request.
    pub fn release(&self, lp: &mut Loop, connection: &Rc<Connection>) {
        self.pool.put(lp, self.message.borrow().url.origin(), connection);
    }

    /// The connection failed. A request is sent again only if no byte of an answer came, and the server
    /// either cannot have seen it or may see it twice.
    pub fn broke(self: &Rc<Self>, lp: &mut Loop, error: io::Error, reached: Reached) {
        let harmless = reached == Reached::Handshake || self.message.borrow().method.is_idempotent();
        match reached {
            _ if !harmless || self.spent.get() => self.fail(lp, error),
            Reached::Answer => self.fail(lp, error),
            // The server may just have closed it for being idle.
            Reached::KeptConnection => self.attempt(lp, false),
            Reached::Handshake | Reached::NewConnection => self.fail_over(lp, error),
        }
    }

    /// Where a response sends us, if it is a redirect that is to be followed.
    pub fn location<'a>(&self, status: StatusCode, headers: &'a Headers) -> Option<&'a [u8]> {
        let follows = matches!(status.as_u16(), 301 | 302 | 303 | 307 | 308) && self.settings.redirects > 0;
        follows
            .then(|| headers.get("Location"))
            .flatten()
            .filter(|_| !self.spent.get() || self.becomes_get(status))
    }

    /// As browsers do.
    fn becomes_get(&self, status: StatusCode) -> bool {
        let method = &self.message.borrow().method;
        matches!((status.as_u16(), method), (301 | 302, &Method::POST))
            || (status == StatusCode::SEE_OTHER && method != Method::HEAD)
    }

    pub fn redirect(self: &Rc<Self>, lp: &mut Loop, status: StatusCode, location: &[u8]) {
        let next = self.message.borrow().url.join(location);
        let url = match next {
            _ if self.redirects.get() == self.settings.redirects => {
                return self
                    .fail(lp, io::Error::other(format!("more than {} redirects", self.settings.redirects)));
            }
            Ok(url) if !url.is_secure() && self.message.borrow().url.is_secure() => {
                return self.fail(
                    lp,
                    io::Error::other(format!("refused a redirect to {}, which has no TLS", url.text)),
                );
            }
            Ok(url) => url,
            Err(error) => return self.fail(lp, error),
        };
        self.redirects.update(|count| count + 1);
        let becomes_get = self.becomes_get(status);
        let mut message = self.message.borrow_mut();
        if becomes_get {
            (message.method, message.body) = (Method::GET, Body::Empty);
            ["Content-Type", "Content-Encoding"].into_iter().for_each(|name| message.headers.remove(name));
            self.spent.set(false);
        }
        if url.origin() != message.url.origin() {
            ["Authorization", "Proxy-Authorization", "Cookie", "Host"]
                .into_iter()
                .for_each(|name| message.headers.remove(name));
        }
        message.url = url;
        drop(message);
        self.attempt(lp, true);
    }

    pub fn deliver(
        &self,
        lp: &mut Loop,
        status: StatusCode,
        headers: Headers,
        body: Reader,
        tunnel: Option<Writer>,
    ) {
        let url = Rc::clone(&self.message.borrow().url.text);
        if let Some(done) = self.done.take() {
            done.call_soon(lp, Ok(ClientResponse { status, headers, body, tunnel, url }));
        }
    }
}
