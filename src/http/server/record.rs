//! What is known of an exchange when it has ended, for logs and metrics.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::Version;

use super::connection_info::ConnectionInfo;
use super::request::Request;
use crate::reactor::Loop;

/// How many finished traces are kept for their memory: a busy turn's worth.
const MAX_SPARE_TRACES: usize = 256;

/// A trace that has held more text than this is not kept.
const MAX_SPARE_BYTES: usize = 2 << 10;

/// One request and its answer, from [`Server::on_exchange`](super::Server::on_exchange).
///
/// The texts are as the client sent them, so escape them. All are empty for a request that was too
/// malformed to read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Record<'a> {
    /// As [`Request::client_ip`].
    pub client: Option<IpAddr>,
    /// The method.
    pub method: &'a [u8],
    /// The host and the port that were asked for.
    pub authority: &'a [u8],
    /// The path and the query.
    pub target: &'a [u8],
    /// The `Referer` field.
    pub referer: &'a [u8],
    /// The `User-Agent` field.
    pub user_agent: &'a [u8],
    /// The version of HTTP.
    pub version: Version,
    /// The status; 499 if the client left before there was one.
    pub status: u16,
    /// How much of the response's body was sent.
    pub body_bytes: u64,
    /// From the arrival of the request's head until the last of the response was queued.
    pub duration: Duration,
}

/// A record in the making. The head that it is copied from does not last.
pub(super) struct Trace {
    texts: Vec<u8>,
    ends: [usize; 5],
    client: Option<IpAddr>,
    version: Version,
    began: Instant,
    pub status: u16,
    pub body_bytes: u64,
}

impl Trace {
    /// Reuses the memory of `spare`.
    fn begin(
        spare: Option<Box<Self>>,
        lp: &Loop,
        client: Option<IpAddr>,
        request: Option<&Request<'_>>,
    ) -> Box<Self> {
        let (version, began) = (request.map_or(Version::HTTP_11, Request::version), lp.now());
        let blank = |texts| Self { texts, ends: [0; 5], client, version, began, status: 499, body_bytes: 0 };
        let mut trace = spare.unwrap_or_else(|| Box::new(blank(Vec::new())));
        trace.texts.clear();
        *trace = blank(std::mem::take(&mut trace.texts));
        if let Some(request) = request {
            let field = |wanted| {
                request
                    .headers()
                    .find(|field| field.0.eq_ignore_ascii_case(wanted))
                    .map_or(&[][..], |field| field.1)
            };
            let texts = [request.method().as_str(), request.authority(), request.target()].map(str::as_bytes);
            for (index, text) in texts.into_iter().chain([field("referer"), field("user-agent")]).enumerate()
            {
                trace.texts.extend_from_slice(text);
                trace.ends[index] = trace.texts.len();
            }
        }
        trace
    }

    fn record(&self, now: Instant) -> Record<'_> {
        let mut start = 0;
        let [method, authority, target, referer, user_agent] =
            self.ends.map(|end| &self.texts[std::mem::replace(&mut start, end)..end]);
        let Self { client, version, status, body_bytes, began, .. } = *self;
        Record {
            client,
            method,
            authority,
            target,
            referer,
            user_agent,
            version,
            status,
            body_bytes,
            duration: now.saturating_duration_since(began),
        }
    }
}

type Observer = Box<dyn FnMut(&mut Loop, &Record<'_>)>;

/// Brings a server's records to its observer, in a callback of their own and a batch at a time.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "an exchange holds its trace in a box, which is reused")]
pub(super) struct Reporter {
    is_observed: Cell<bool>,
    /// `None` also while it is being called.
    observer: Cell<Option<Observer>>,
    finished: RefCell<Vec<Box<Trace>>>,
    spare: RefCell<Vec<Box<Trace>>>,
}

impl Reporter {
    pub fn set_observer(&self, observer: Observer) {
        self.is_observed.set(true);
        self.observer.set(Some(observer));
    }

    /// Begins a trace, if somebody observes. `request` is `None` if it could not be read.
    #[inline]
    pub fn trace(
        &self,
        lp: &Loop,
        connection: &dyn ConnectionInfo,
        request: Option<&Request<'_>>,
    ) -> Option<Box<Trace>> {
        self.is_observed.get().then(|| {
            let client = request.map_or_else(|| connection.peer_address().ok()?.ip(), Request::client_ip);
            Trace::begin(self.spare.borrow_mut().pop(), lp, client, request)
        })
    }

    pub fn report(self: &Rc<Self>, lp: &mut Loop, trace: Box<Trace>) {
        let mut finished = self.finished.borrow_mut();
        finished.push(trace);
        if finished.len() == 1 {
            let this = Rc::clone(self);
            lp.defer(move |lp| this.flush(lp));
        }
    }

    fn flush(&self, lp: &mut Loop) {
        let mut batch = self.finished.take();
        let Some(mut observer) = self.observer.take() else { return };
        let now = Instant::now();
        for trace in &batch {
            lp.shield(|lp| observer(lp, &trace.record(now)));
        }
        // The observer may have named its successor.
        self.observer.set(self.observer.take().or(Some(observer)));
        let mut spare = self.spare.borrow_mut();
        let room = MAX_SPARE_TRACES - spare.len();
        spare.extend(batch.drain(..).filter(|trace| trace.texts.capacity() <= MAX_SPARE_BYTES).take(room));
        if self.finished.borrow().is_empty() {
            self.finished.replace(batch);
        }
    }
}
