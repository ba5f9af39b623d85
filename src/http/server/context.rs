//! What the connections of one server share.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use super::clients::ClientLimits;
use super::connection_info::ListenerInfo;
use super::connections::Connections;
use super::forwarded::Trusted;
use super::limits::Limits;
use super::policy::HeaderPolicy;
use super::record::Reporter;
use super::request::Request;
use super::response::Response;
use super::service::Handler;
use crate::net::Address;
use crate::net::tls::Acceptor;
use crate::proto::h2::hpack::Fields;
use crate::reactor::{Lane, Loop, Site};

/// Lines that may wait for standard error.
const MAX_WAITING_COMPLAINTS: usize = 1024;

pub(super) type PolicyChooser = Box<dyn Fn(&Address, Option<&Request<'_>>) -> Option<Rc<HeaderPolicy>>>;

pub(super) struct Context {
    handler: RefCell<Box<dyn Handler>>,
    /// Where the handler was given.
    site: Site,
    pub limits: Cell<Limits>,
    pub connections: Rc<Connections>,
    pub reporter: Rc<Reporter>,
    pub trusted: Rc<RefCell<Trusted>>,
    pub client_limits: RefCell<Option<ClientLimits>>,
    pub refusal_policy: RefCell<Option<PolicyChooser>>,
    pub requests: Cell<u64>,
    /// Memory for decoding header blocks, which one connection uses at a time.
    pub spare_fields: Cell<Fields>,
    /// The `Date` field's value, and until when it holds.
    date: Cell<Option<([u8; 29], Instant)>>,
    stderr: Lane,
}

/// One listener of a server.
pub(super) struct Endpoint {
    pub server: Rc<Context>,
    pub listener: Rc<ListenerInfo>,
    pub expects_proxy_header: Cell<bool>,
    pub tls: RefCell<Option<Acceptor>>,
    /// It no longer accepts, so each response is its connection's last.
    pub is_retired: Cell<bool>,
}

impl Context {
    pub fn new(handler: Box<dyn Handler>, site: Site) -> Rc<Self> {
        let limits = Limits::default();
        Rc::new(Self {
            handler: RefCell::new(handler),
            site,
            limits: Cell::new(limits),
            connections: Connections::new(limits),
            reporter: Rc::default(),
            trusted: Rc::default(),
            client_limits: RefCell::new(None),
            refusal_policy: RefCell::new(None),
            requests: Cell::new(0),
            spare_fields: Cell::default(),
            date: Cell::new(None),
            stderr: Lane::new(1, MAX_WAITING_COMPLAINTS),
        })
    }

    #[inline]
    pub fn call_handler(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        lp.blame(self.site);
        lp.shield(|lp| self.handler.borrow_mut()(lp, request, response));
    }

    /// Reports a fault of the program, also where it has set up no logging.
    pub fn complain(&self, lp: &mut Loop, cause: fmt::Arguments<'_>) {
        if tracing::dispatcher::has_been_set() {
            return tracing::error!("{cause}");
        }
        let line = format!("ringloop: {cause} (in the server made at {})", self.site);
        lp.offload_in(&self.stderr, move || eprintln!("{line}"), |_, _| ());
    }

    #[inline]
    pub fn date(&self, lp: &Loop) -> [u8; 29] {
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

impl Endpoint {
    pub fn new(server: &Rc<Context>, address: Address) -> Rc<Self> {
        Rc::new(Self {
            server: Rc::clone(server),
            listener: Rc::new(ListenerInfo { address, trusted: Rc::clone(&server.trusted) }),
            expects_proxy_header: Cell::new(false),
            tls: RefCell::new(None),
            is_retired: Cell::new(false),
        })
    }
}
