//! One HTTP/1.1 connection to a server, which carries one exchange at a time.
//!
//! Every event changes the exchange and then calls [`Connection::settle`], which does what has become due.
//! An observer is called only while nothing is borrowed.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::download::{Download, News, Stage};
use super::upload::{self, Upload};
use crate::buf::Input;
use crate::error::{cancelled, context, timed_out};
use crate::http::body::Body;
use crate::http::client::transport::{Failed, Observer, OnVacancy, Outbound, Patience, Reached, Transport};
use crate::net::{Link, Protocol, Stream};
use crate::proto::h1::Framing;
use crate::reactor::{Loop, OpId, TimerId};
use crate::stream::{Pulled, budget};

/// The wait for a `100 Continue`, which not every server sends.
const INVITATION_TIME: Duration = Duration::from_secs(1);
/// A body up to this size may be read ahead of its consumer.
const SMALL_BODY_BYTES: u64 = 16 << 10;

pub(in crate::http::client) struct Connection {
    link: Rc<Link>,
    exchange: RefCell<Option<Exchange>>,
    /// How many exchanges it has begun.
    count: Cell<u64>,
    last_progress: Cell<Instant>,
    /// The timer that looks for silence, and when it fires. It outlasts exchanges, which so need none.
    alarm: Cell<Option<(TimerId, Instant)>>,
    on_vacancy: OnVacancy,
}

struct Exchange {
    id: OpId,
    observer: Rc<dyn Observer>,
    patience: Patience,
    upload: Option<Box<Upload>>,
    download: Download,
}

impl Exchange {
    /// Ends the body's wait for an invitation, and returns whether there was one.
    fn stop_waiting(&mut self, lp: &mut Loop) -> bool {
        self.upload.as_mut().is_some_and(|upload| upload.stop_waiting(lp))
    }

    /// Whether it has no more to do. `is_flushed` says that the socket has taken all output so far.
    fn is_over(&self, is_flushed: bool) -> bool {
        match &self.download.stage {
            Stage::Head(_) => false,
            Stage::Switched(..) => self.upload.is_none(),
            // A server that has answered early, but with success, still expects the rest.
            Stage::Body { decoder, is_success, .. } if decoder.is_done() => {
                (self.upload.is_none() && is_flushed) || !(self.download.persists && *is_success)
            }
            Stage::Body { feed, .. } => feed.is_abandoned(),
        }
    }
}

impl Transport for Connection {
    fn capacity(&self) -> usize {
        usize::from(!self.link.is_closed() && self.exchange.borrow().is_none())
    }

    fn send(
        self: Rc<Self>,
        lp: &mut Loop,
        request: &Outbound,
        body: Body,
        observer: Rc<dyn Observer>,
    ) -> OpId {
        self.count.update(|count| count + 1);
        let mut upload = upload::begin(&mut self.link.output(), request, body);
        if let Some(upload) = upload.as_mut().filter(|_| request.headers.get("Expect").is_some()) {
            let go_ahead = self.for_this_exchange(|this, lp, ()| this.send_uninvited(lp));
            upload.invitation = Some(lp.set_timeout(INVITATION_TIME, |lp| go_ahead(lp, ())));
        }
        let cancel = self.for_this_exchange(|this, lp, ()| this.failed(lp, cancelled()));
        let id = lp.cancellable(|lp| cancel(lp, ()));
        let patience = request.patience;
        self.exchange.replace(Some(Exchange {
            id,
            observer,
            patience,
            upload,
            download: Download::new(request),
        }));
        self.link.set_in_background(lp, false);
        // A large body may otherwise come right behind its head, before anyone can ask for less.
        if budget::is_tight() {
            self.link.stop_repeating(lp);
        } else {
            self.link.expect_as_before(lp);
        }
        self.set_alarm(lp, self.silence_limit(patience));
        self.settle(lp);
        id
    }

    fn retire(&self, lp: &mut Loop) {
        self.clear_alarm(lp);
        self.link.close(lp);
    }
}

impl Connection {
    pub fn open(lp: &mut Loop, stream: Stream, on_vacancy: OnVacancy) -> Rc<Self> {
        let this = Rc::new(Self {
            link: stream.into_link(),
            exchange: RefCell::new(None),
            count: Cell::new(0),
            last_progress: Cell::new(lp.now()),
            alarm: Cell::new(None),
            on_vacancy,
        });
        this.link.attach(lp, &this);
        this.link.read_on_when_refused(true);
        this
    }

    /// Returns a callback for `step`, which does nothing if the current exchange has ended by then.
    fn for_this_exchange<T, F: FnOnce(Rc<Self>, &mut Loop, T)>(
        self: &Rc<Self>,
        step: F,
    ) -> impl FnOnce(&mut Loop, T) + use<T, F> {
        let this = Rc::downgrade(self);
        let count = self.count.get();
        move |lp, value| {
            if let Some(this) = this.upgrade()
                && this.count.get() == count
                && this.exchange.borrow().is_some()
            {
                step(this, lp, value);
            }
        }
    }

    fn send_uninvited(self: Rc<Self>, lp: &mut Loop) {
        if let Some(exchange) = &mut *self.exchange.borrow_mut() {
            exchange.stop_waiting(lp);
        }
        self.settle(lp);
    }

    fn pulled(self: Rc<Self>, lp: &mut Loop, pulled: Pulled) {
        let mut slot = self.exchange.borrow_mut();
        let Some(exchange) = &mut *slot else { return };
        let Some(upload) = &mut exchange.upload else { return };
        let written = upload.write(&mut self.link.output(), pulled);
        if let Ok(true) = written {
            exchange.upload = None;
        }
        drop(slot);
        match written {
            Ok(_) => self.settle(lp),
            Err(error) => self.abort(lp, error, Some(Reached::BrokenBody)),
        }
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        if let Some(observer) = self.advance(lp) {
            observer.ended(lp);
        }
    }

    /// Sends and receives what is due. Returns the observer if the exchange has ended, for it to be told.
    fn advance(self: &Rc<Self>, lp: &mut Loop) -> Option<Rc<dyn Observer>> {
        self.last_progress.set(lp.now());
        let mut slot = self.exchange.borrow_mut();
        let exchange = slot.as_mut()?;
        if let Some(upload) = exchange.upload.as_mut().filter(|_| !self.link.is_handshaking()) {
            upload.pull(lp, self.link.backlog(), self.for_this_exchange(Self::pulled));
        }
        self.link.flush(lp);
        if exchange.is_over(self.link.backlog() == 0) {
            let exchange = slot.take()?;
            drop(slot);
            return Some(self.finish(lp, exchange));
        }
        match &exchange.download.stage {
            Stage::Head(_) => self.link.resume(lp),
            Stage::Switched(..) => self.link.pause(lp),
            Stage::Body { feed, decoder, .. } => {
                if decoder.framing().length().is_none_or(|length| length > SMALL_BODY_BYTES) {
                    self.link.stop_repeating(lp);
                }
                let wake = self.for_this_exchange(|this, lp, ()| this.settle(lp));
                self.link.fill(lp, feed, |lp| wake(lp, ()));
            }
        }
        None
    }

    /// Makes the connection a tunnel, offers it for another request, or closes it.
    fn finish(self: &Rc<Self>, lp: &mut Loop, exchange: Exchange) -> Rc<dyn Observer> {
        let Exchange { id, observer, upload, download, .. } = exchange;
        lp.settle(id);
        let is_read = matches!(&download.stage, Stage::Body { decoder, .. } if decoder.is_done());
        if is_read && download.persists && upload.is_none() && self.link.backlog() == 0 {
            self.link.set_in_background(lp, true);
            self.link.expect_little(lp);
            self.link.resume(lp);
            (self.on_vacancy)(lp, self.clone(), download.keep_alive);
        } else if let Some(response) = download.into_tunnel(|early| {
            self.clear_alarm(lp);
            self.link.read_on_when_refused(false);
            Stream::take_over(lp, Rc::clone(&self.link), early.into())
        }) {
            Rc::clone(&observer).answered(lp, response);
        } else {
            self.retire(lp);
        }
        observer
    }

    /// Closes the connection, and tells the observer or the reader of the body why.
    fn abort(&self, lp: &mut Loop, error: io::Error, reached: Option<Reached>) {
        let waited = self.silence(lp);
        let is_handshaking = self.link.is_handshaking();
        self.retire(lp);
        let Some(mut exchange) = self.exchange.take() else { return };
        exchange.stop_waiting(lp);
        let Exchange { id, observer, upload, download, .. } = exchange;
        lp.settle(id);
        if let Stage::Body { feed, .. } = download.stage {
            feed.end(Err(observer.explain(error)));
            return observer.ended(lp);
        }
        let reached = match reached {
            Some(reached) => reached,
            None if download.has_begun => Reached::Answer,
            None if self.count.get() > 1 => Reached::KeptConnection,
            None if is_handshaking => Reached::Nothing,
            None => Reached::NewConnection,
        };
        let unread = upload.and_then(|upload| upload.into_unread());
        observer.failed(lp, Failed { error, reached, waited, unread });
    }

    /// Returns how long the server has kept us waiting. Time spent waiting for our own side does not count.
    fn silence(&self, lp: &Loop) -> Duration {
        let is_excused =
            self.exchange.borrow().as_ref().is_some_and(|exchange| match &exchange.download.stage {
                _ if exchange.upload.is_some() && self.link.is_drained() => true,
                Stage::Body { feed, decoder, .. } => {
                    let is_open_ended = decoder.framing().length().is_none() && !decoder.is_done();
                    feed.is_full() || (is_open_ended && exchange.patience.streams_may_pause)
                }
                _ => false,
            });
        if is_excused { Duration::ZERO } else { lp.now() - self.last_progress.get() }
    }

    fn silence_limit(&self, patience: Patience) -> Duration {
        let handshake = patience.connect.filter(|_| self.link.is_handshaking());
        handshake.map_or(patience.silence, |handshake| handshake.min(patience.silence))
    }

    /// Sees that the alarm fires within `delay`.
    fn set_alarm(self: &Rc<Self>, lp: &mut Loop, delay: Duration) {
        let Some(due) = lp.now().checked_add(delay) else { return };
        if self.alarm.get().is_some_and(|(_, fires_at)| fires_at <= due) {
            return;
        }
        self.clear_alarm(lp);
        let this = Rc::downgrade(self);
        let timer = lp.set_timeout(delay, move |lp| {
            if let Some(this) = this.upgrade() {
                this.check_silence(lp);
            }
        });
        lp.unref_timer(timer);
        self.alarm.set(Some((timer, due)));
    }

    fn clear_alarm(&self, lp: &mut Loop) {
        if let Some((timer, _)) = self.alarm.take() {
            lp.clear_timer(timer);
        }
    }

    fn check_silence(self: Rc<Self>, lp: &mut Loop) {
        self.alarm.set(None);
        let Some(patience) = self.exchange.borrow().as_ref().map(|exchange| exchange.patience) else {
            return;
        };
        let limit = self.silence_limit(patience);
        match limit.saturating_sub(self.silence(lp)) {
            Duration::ZERO => self.failed(lp, timed_out(limit)),
            left => self.set_alarm(lp, left),
        }
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let mut slot = self.exchange.borrow_mut();
        let Some(exchange) = &mut *slot else { return self.retire(lp) };
        let mut news = News::default();
        let read = exchange.download.read(input, &mut news);
        // A server that has begun a successful answer may well make it from the body.
        let is_under_way = matches!(&exchange.download.stage, Stage::Body { is_success: true, decoder, .. } if !decoder.is_done());
        if news.is_invited || is_under_way {
            exchange.stop_waiting(lp);
        } else if news.response.is_some() && exchange.stop_waiting(lp) {
            // The server has decided without the body, and cannot know that none will come.
            exchange.upload = None;
            exchange.download.persists = false;
        }
        let observer = Rc::clone(&exchange.observer);
        drop(slot);
        for (status, headers) in news.interim {
            observer.interim(lp, status, headers);
        }
        // The connection is vacant before the answer is handed over, so that the next request can have it.
        let has_ended = read.is_ok() && self.advance(lp).is_some();
        let is_answered = news.response.is_some();
        if let Some(response) = news.response {
            Rc::clone(&observer).answered(lp, response);
        }
        match read {
            Ok(()) if has_ended => observer.ended(lp),
            // The body's consumer may just have said how much room it has, which the next receive must heed.
            Ok(()) if is_answered => self.settle(lp),
            Ok(()) => {}
            Err(error) => self.failed(lp, context(error.into(), "the response is invalid")),
        }
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        // Many servers end such a body without closing their TLS, but none does so within a record.
        if let Some(Exchange { download: Download { stage: Stage::Body { decoder, feed, .. }, .. }, .. }) =
            &*self.exchange.borrow()
            && decoder.framing() == Framing::UntilClose
            && !self.link.is_cut_within_record()
        {
            feed.end(Ok(()));
        }
        // This is nothing to a body that has ended.
        self.failed(
            lp,
            io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection too soon"),
        );
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.settle(lp);
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error) {
        self.abort(lp, error, None);
    }
}
