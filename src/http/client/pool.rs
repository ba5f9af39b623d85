//! Connections by the origin that they lead to: the making of new ones, and the keeping of idle ones.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::h1;
use super::transport::{OnVacancy, Transport};
use super::url::Url;
use crate::net::tls::Connector;
use crate::net::{self, Stream};
use crate::reactor::{Callback, Loop, OpId, Steps};

/// Less than the 5 s after which Node and Apache close theirs, so that we seldom meet one closing.
const IDLE_TIME: Duration = Duration::from_secs(4);
/// How much sooner than a server's announced limit we stop using its connection.
const HINT_MARGIN: Duration = Duration::from_secs(1);
/// For how long a connection to a host name takes requests, before the name is looked up again.
const NAME_LIFETIME: Duration = Duration::from_secs(10);
const SWEEP_PERIOD: Duration = Duration::from_millis(500);
const MAX_IDLE_PER_ORIGIN: usize = 1024;

#[derive(Default)]
pub(super) struct Pool {
    /// The most recently used of each origin is last.
    vacant: RefCell<HashMap<Box<str>, Vec<Vacant>>>,
    is_sweeping: Cell<bool>,
    tls: Connector,
}

/// A transport that can take a request.
struct Vacant {
    transport: Weak<dyn Transport>,
    until: Instant,
}

impl Vacant {
    /// Returns the transport if it is still of use, and retires it if its time is up.
    fn check(&self, lp: &mut Loop) -> Option<Rc<dyn Transport>> {
        let transport = self.transport.upgrade().filter(|transport| transport.capacity() > 0)?;
        if lp.now() < self.until {
            return Some(transport);
        }
        transport.retire(lp);
        None
    }
}

impl Pool {
    #[cfg(feature = "tls")]
    pub fn with_tls(tls: Connector) -> Self {
        Self { tls, ..Self::default() }
    }

    /// Returns a transport to `origin` that is open already, for one request.
    pub fn take(&self, lp: &mut Loop, origin: &str) -> Option<Rc<dyn Transport>> {
        let mut all = self.vacant.borrow_mut();
        let vacant = all.get_mut(origin)?;
        loop {
            let transport = vacant.last()?.check(lp);
            if transport.as_ref().is_none_or(|transport| transport.capacity() == 1) {
                vacant.pop();
            }
            if transport.is_some() {
                return transport;
            }
        }
    }

    /// Opens a transport to the origin of `url`. It joins the pool when it has carried a request.
    pub fn connect(
        self: &Rc<Self>,
        lp: &mut Loop,
        url: &Url,
        timeout: Duration,
        done: impl Callback<io::Result<Rc<dyn Transport>>>,
    ) -> OpId {
        let steps = Steps::new(lp);
        let id = steps.id;
        let on_vacancy = self.on_vacancy(lp, url);
        let open = move |lp: &mut Loop, stream: io::Result<Stream>| {
            lp.settle(id);
            let transport = stream.map(|stream| h1::Connection::open(lp, stream, on_vacancy) as _);
            done(lp, transport);
        };
        let tls = url.is_secure().then(|| (self.tls.clone(), url.clone()));
        let later_steps = steps.clone();
        steps.await_step(net::connect(lp, &url.endpoint(), timeout, move |lp, stream| match (stream, tls) {
            (Ok(stream), Some((tls, url))) => {
                later_steps.await_step(tls.connect(lp, stream, url.host(), open))
            }
            (stream, _) => open(lp, stream),
        }));
        id
    }

    fn on_vacancy(self: &Rc<Self>, lp: &Loop, url: &Url) -> OnVacancy {
        let this = Rc::clone(self);
        let origin = Box::<str>::from(url.origin());
        let expires = url.is_named().then(|| lp.now() + NAME_LIFETIME);
        Box::new(move |lp, transport, hint| {
            let hinted = hint.map(|hint| hint.saturating_sub(HINT_MARGIN).max(hint / 2));
            let idle_time = hinted.unwrap_or(IDLE_TIME).min(IDLE_TIME);
            let is_spent = idle_time.is_zero() || expires.is_some_and(|expires| expires <= lp.now());
            let entry = Vacant { transport: Rc::downgrade(&transport), until: lp.now() + idle_time };
            if is_spent || !this.put(&origin, entry) {
                return transport.retire(lp);
            }
            this.keep_sweeping(lp);
        })
    }

    /// Keeps `entry`, and returns whether there was room for it.
    fn put(&self, origin: &str, entry: Vacant) -> bool {
        let mut all = self.vacant.borrow_mut();
        match all.get_mut(origin) {
            Some(others) if others.len() >= MAX_IDLE_PER_ORIGIN => return false,
            Some(others) => others.push(entry),
            None => _ = all.insert(origin.into(), vec![entry]),
        }
        true
    }

    fn keep_sweeping(self: &Rc<Self>, lp: &mut Loop) {
        if self.is_sweeping.replace(true) {
            return;
        }
        let this = Rc::clone(self);
        let timer = lp.set_interval(SWEEP_PERIOD, move |lp, timer| {
            let mut all = this.vacant.borrow_mut();
            all.retain(|_, vacant| {
                vacant.retain(|entry| entry.check(lp).is_some());
                !vacant.is_empty()
            });
            if all.is_empty() {
                this.is_sweeping.set(false);
                lp.clear_timer(timer);
            }
        });
        lp.unref_timer(timer);
    }
}
