//! The HTTP server: listeners in, handler calls out.
//!
//! Handlers never see a protocol. They get a [`Request`] and answer through a [`Response`], behind
//! which stands the connection as an [`Exchange`](response::Exchange).

mod clients;
mod endpoint;
mod forwarded;
mod h1;
mod h2;
mod limits;
mod record;
mod request;
mod response;
mod roster;

use std::cell::{Cell, RefCell};
use std::io;
use std::panic::Location;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant, SystemTime};

pub use clients::{ClientLimits, Rate};
use endpoint::{Endpoint, Entrance};
use forwarded::Trusted;
pub use limits::Limits;
pub use record::Record;
use record::Trace;
pub use request::{Request, SavedRequest};
pub use response::Response;
use roster::{Place, Roster};

use crate::error::Notice;
use crate::net::tls::Acceptor;
use crate::net::{Address, Link, Listener};
use crate::proto::h2::hpack::Fields;
use crate::reactor::{Loop, OpId, Site, Stored, TimerId};

/// How long a closing server still takes requests on open connections: one may be on its way.
const LAST_CALL: Duration = Duration::from_millis(500);
/// When descriptors have run out: enough that the newcomers also get some for their files.
const SHED_AT_ONCE: usize = 16;

/// A function that answers requests.
///
/// This is only a name for that kind of closure, which lets the compiler infer its argument types.
pub trait Handler: FnMut(&mut Loop, Request<'_>, Response) + 'static {}

impl<F: FnMut(&mut Loop, Request<'_>, Response) + 'static> Handler for F {}

/// Makes a server that calls `handler` for each request.
///
/// ```no_run
/// use ringloop::http;
///
/// ringloop::run(|lp| {
///     let server = http::create_server(|lp, _request, response| response.send(lp, "Hello\n"));
///     server.listen(lp, "127.0.0.1:8080").expect("a free port");
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[track_caller]
pub fn create_server(handler: impl Handler) -> Server {
    let limits = Limits::default();
    Server(Rc::new(Shared {
        handler: RefCell::new(Box::new(handler)),
        site: Location::caller(),
        roster: RefCell::new(Roster::new(&limits)),
        limits: Cell::new(limits),
        date: Cell::new(None),
        accepts: RefCell::default(),
        entrances: Cell::new(0),
        sweeper: Cell::new(None),
        closing: Cell::new(false),
        on_closed: RefCell::default(),
        on_quiet: RefCell::new(None),
        trusted: RefCell::default(),
        client_limits: RefCell::new(None),
        observer: RefCell::new(None),
        spare_trace: Cell::new(None),
        spare_fields: Cell::default(),
        requests: Cell::new(0),
    }))
}

/// An HTTP server on one loop. Clones are the same server, and it goes on serving when they are dropped.
///
/// For more cores, make a server on each loop and have them all [`serve`](Self::serve) one [`Listener`].
#[derive(Clone)]
pub struct Server(Rc<Shared>);

struct Shared {
    handler: RefCell<Box<dyn Handler>>,
    site: Site,
    limits: Cell<Limits>,
    roster: RefCell<Roster>,
    /// The `Date` field's value, and until when it holds.
    date: Cell<Option<([u8; 29], Instant)>>,
    accepts: RefCell<Vec<(Weak<Endpoint>, OpId)>>,
    entrances: Cell<usize>,
    sweeper: Cell<Option<TimerId>>,
    /// A connection without a request ends.
    closing: Cell<bool>,
    on_closed: RefCell<Vec<Stored<()>>>,
    on_quiet: RefCell<Option<Lull>>,
    trusted: RefCell<Trusted>,
    client_limits: RefCell<Option<ClientLimits>>,
    observer: RefCell<Option<Observer>>,
    spare_trace: Cell<Option<Box<Trace>>>,
    spare_fields: Cell<Fields>,
    requests: Cell<u64>,
}

type Observer = Box<dyn FnMut(&mut Loop, &Record<'_>)>;

struct Lull {
    length: Duration,
    listener: Rc<dyn Fn(&mut Loop)>,
    timer: Option<TimerId>,
}

impl Server {
    /// Listens on `address`, an IP address and a port, and returns it with the port that 0 became.
    pub fn listen(&self, lp: &mut Loop, address: &str) -> io::Result<Address> {
        let invalid = |_| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is not an IP address and port"))
        };
        let listener = Listener::bind(address.parse().map_err(invalid)?)?;
        self.serve(lp, &listener)?;
        Ok(listener.address().clone())
    }

    /// Serves this loop's share of the connections of `listener`.
    pub fn serve(&self, lp: &mut Loop, listener: &Listener) -> io::Result<()> {
        let (server, address, (expects_proxy_header, tls, retired)) =
            (Rc::clone(&self.0), listener.address().clone(), Default::default());
        let endpoint = Rc::new(Endpoint { server, address, expects_proxy_header, tls, retired });
        let (listed, entrance) = (Rc::downgrade(&endpoint), Entrance::new(endpoint));
        let server = Rc::clone(&self.0);
        let make_room = move |lp: &mut Loop| server.free_descriptors(lp);
        let accept = listener.accept_or(lp, move |lp, stream| entrance.admit(lp, stream), make_room)?;
        self.0.accepts.borrow_mut().push((listed, accept));
        Ok(())
    }

    /// Stops accepting at `address`. Its open connections end after their next response.
    pub fn stop_serving(&self, lp: &mut Loop, address: &Address) {
        self.0.stop_accepting(lp, |endpoint| endpoint.address == *address);
    }

    /// Says whether connections to `address` start with a PROXY header, of version 1 or 2. If they do,
    /// only [trusted proxies](Self::set_trusted_proxies) may connect there.
    pub fn expect_proxy_header(&self, address: &Address, expected: bool) {
        self.0.endpoint(address).inspect(|endpoint| endpoint.expects_proxy_header.set(expected));
    }

    /// Has new connections to `address`, which is being served, speak TLS or not. HTTP/2 is offered by
    /// ALPN; without TLS it is there for clients that know beforehand.
    pub fn set_tls(&self, address: &Address, acceptor: Option<Acceptor>) {
        let acceptor = acceptor.map(|acceptor| acceptor.with_protocols(&["h2", "http/1.1", "http/1.0"]));
        self.0.endpoint(address).map(|endpoint| endpoint.tls.replace(acceptor));
    }

    /// Names the proxies that may say who their client is. There are none by default.
    pub fn set_trusted_proxies(&self, networks: impl IntoIterator<Item = ipnet::IpNet>) {
        self.0.trusted.replace(Trusted(networks.into_iter().collect()));
    }

    /// Limits what each client may do, which nothing does by default.
    pub fn set_client_limits(&self, limits: Option<ClientLimits>) {
        self.0.client_limits.replace(limits);
    }

    /// Calls `observer` at the end of each exchange, also one that was refused or cut short. It may be
    /// called inside [`Response::send`]. It replaces any earlier one.
    pub fn on_exchange(&self, observer: impl FnMut(&mut Loop, &Record<'_>) + 'static) {
        self.0.observer.replace(Some(Box::new(observer)));
    }

    /// Calls `listener` whenever the last connection has been closed for `length`. It replaces any earlier one.
    pub fn on_quiet(&self, length: Duration, listener: impl Fn(&mut Loop) + 'static) {
        self.0.on_quiet.replace(Some(Lull { length, listener: Rc::new(listener), timer: None }));
    }

    /// How many requests the handler has been called with.
    pub fn requests(&self) -> u64 {
        self.0.requests.get()
    }

    /// Replaces the limits, for open connections too.
    pub fn set_limits(&self, limits: Limits) {
        self.0.limits.set(limits);
        self.0.roster.borrow_mut().set_limits(&limits);
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.0.roster.borrow().len()
    }

    /// Stops accepting, finishes the requests in flight, and calls `done` when the last connection has
    /// closed. Those still open after `deadline` are cut.
    #[track_caller]
    pub fn close(&self, lp: &mut Loop, deadline: Duration, done: impl FnOnce(&mut Loop) + 'static) {
        self.0.stop_accepting(lp, |_| true);
        let (server, same) = (Rc::clone(&self.0), Rc::clone(&self.0));
        let last_call = lp.set_timeout(LAST_CALL, move |lp| {
            server.closing.set(true);
            server.members().for_each(|member| member.retire(lp));
        });
        let cut = lp.set_timeout(deadline, move |lp| same.members().for_each(|member| member.abort(lp)));
        lp.unref_timer(last_call);
        lp.unref_timer(cut);
        self.0.on_closed.borrow_mut().push(Stored::new(|lp, ()| done(lp)));
        self.0.check_empty(lp);
    }
}

impl Shared {
    fn members(&self) -> impl Iterator<Item = Rc<dyn roster::Member>> + use<> {
        self.roster.borrow().all().into_iter()
    }

    fn endpoint(&self, address: &Address) -> Option<Rc<Endpoint>> {
        self.accepts
            .borrow()
            .iter()
            .filter_map(|(endpoint, _)| endpoint.upgrade())
            .find(|endpoint| endpoint.address == *address)
    }

    fn stop_accepting(&self, lp: &mut Loop, chosen: impl Fn(&Endpoint) -> bool) {
        self.accepts.borrow_mut().retain(|(endpoint, accept)| {
            let Some(endpoint) = endpoint.upgrade().filter(|endpoint| chosen(endpoint)) else { return true };
            endpoint.retired.set(true);
            lp.cancel(*accept);
            false
        });
    }

    /// `None` unless somebody observes.
    #[inline]
    fn trace(&self, lp: &Loop, link: &Link, request: Option<&Request<'_>>) -> Option<Box<Trace>> {
        self.observer.borrow().as_ref()?;
        let client = request.map_or_else(|| link.peer_address().ok()?.ip(), Request::client_ip);
        Some(Trace::begin(self.spare_trace.take(), lp, client, request))
    }

    fn report(self: &Rc<Self>, lp: &mut Loop, trace: Box<Trace>) {
        match self.observer.try_borrow_mut().as_deref_mut() {
            Ok(Some(observer)) => lp.shield(|lp| observer(lp, &trace.record())),
            Ok(None) => {}
            // The observer has sent a response itself.
            Err(_) => {
                let this = Rc::clone(self);
                return lp.defer(move |lp| this.report(lp, trace));
            }
        }
        self.spare_trace.set(Some(trace));
    }

    fn make_room(&self, lp: &mut Loop) -> bool {
        static CROWDED: Notice = Notice::new();
        let limit = self.limits.get().connections;
        if self.roster.borrow().len() < limit {
            return true;
        } else if CROWDED.is_due() {
            tracing::warn!(
                "a loop is at its limit of {limit} connections; the quietest make room for new ones"
            );
        }
        self.shed(lp, false)
    }

    /// Files and upstreams take descriptors too, so they can run out below the limit on connections.
    fn free_descriptors(&self, lp: &mut Loop) {
        (0..SHED_AT_ONCE).for_each(|_| _ = self.shed(lp, true));
    }

    /// Whether there was a connection to spare.
    fn shed(&self, lp: &mut Loop, spares_newcomers: bool) -> bool {
        let victim = self.roster.borrow_mut().least_useful(spares_newcomers);
        victim.map(|victim| victim.abort(lp)).is_some()
    }

    fn keep_sweeping(self: &Rc<Self>, lp: &mut Loop) {
        if self.sweeper.get().is_none() && !self.roster.borrow().is_empty() {
            let server = Rc::clone(self);
            self.sweeper.set(Some(lp.set_timeout(self.roster.borrow().period(), move |lp| {
                server.sweeper.set(None);
                server.keep_sweeping(lp);
                let late = server.roster.borrow_mut().sweep();
                late.into_iter().for_each(|member| member.time_out(lp));
            })));
        }
    }

    fn leave(self: &Rc<Self>, lp: &mut Loop, place: Place) {
        self.roster.borrow_mut().remove(place);
        self.check_empty(lp);
        if self.roster.borrow().is_empty()
            && let Some(lull) = &mut *self.on_quiet.borrow_mut()
        {
            let (this, listener) = (Rc::clone(self), Rc::downgrade(&lull.listener));
            let timer = lp.set_timeout(lull.length, move |lp| {
                if let Some(listener) = listener.upgrade().filter(|_| this.roster.borrow().is_empty()) {
                    listener(lp);
                }
            });
            lp.unref_timer(timer);
            lull.timer.replace(timer).map(|earlier| lp.clear_timer(earlier));
        }
    }

    fn check_empty(&self, lp: &mut Loop) {
        if self.entrances.get() == 0 && self.roster.borrow().is_empty() {
            self.sweeper.take().map(|sweeper| lp.clear_timer(sweeper));
            // A socket takes one turn to cancel and one to close. The program may exit in `done`, and a
            // thread that is stuck on a hung mount would then keep the process's descriptors open.
            for done in self.on_closed.take() {
                let after_next = |lp: &mut Loop| _ = lp.set_timeout(Duration::ZERO, |lp| done.call(lp, ()));
                lp.set_timeout(Duration::ZERO, after_next);
            }
        }
    }

    #[inline]
    fn handle(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        self.requests.update(|count| count + 1);
        let refusal = self.client_limits.borrow().as_ref().and_then(|limits| limits.judge(lp, &request));
        if let Some(refusal) = refusal {
            drop(request);
            return refusal.send(lp, response);
        }
        lp.blame(self.site);
        lp.shield(|lp| self.handler.borrow_mut()(lp, request, response));
    }

    #[inline]
    fn date(&self, lp: &Loop) -> [u8; 29] {
        match self.date.get() {
            Some((text, until)) if lp.now() < until => text,
            _ => self.renew_date(lp),
        }
    }

    #[cold]
    fn renew_date(&self, lp: &Loop) -> [u8; 29] {
        let now = SystemTime::now();
        let text =
            httpdate::fmt_http_date(now).into_bytes().try_into().expect("an HTTP date has a fixed length");
        let into_second = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().subsec_nanos();
        self.date.set(Some((text, lp.now() + Duration::from_nanos((1_000_000_000 - into_second).into()))));
        text
    }
}
