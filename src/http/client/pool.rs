//! Idle connections, by the origin that they lead to.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::connection::Connection;
use crate::net::tls::Connector;
use crate::reactor::Loop;

/// Less than the 5 s after which Node and Apache close theirs, so that we seldom meet one closing.
const IDLE_TIME: Duration = Duration::from_secs(4);
const SWEEP_PERIOD: Duration = Duration::from_millis(500);

const MAX_IDLE_PER_HOST: usize = 1024;

/// The most recently used is last.
type Idle = Vec<(Weak<Connection>, Instant)>;

#[derive(Default)]
pub(super) struct Pool {
    idle: RefCell<HashMap<Box<str>, Idle>>,
    sweeping: Cell<bool>,
    pub tls: Connector,
}

impl Pool {
    pub fn new(tls: Connector) -> Self {
        Self { tls, ..Self::default() }
    }

    pub fn take(&self, origin: &str) -> Option<Rc<Connection>> {
        let mut idle = self.idle.borrow_mut();
        let idle = idle.get_mut(origin)?;
        std::iter::from_fn(|| idle.pop())
            .find_map(|(connection, _)| connection.upgrade().filter(|it| it.is_open()))
    }

    pub fn put(self: &Rc<Self>, lp: &mut Loop, origin: &str, connection: &Rc<Connection>) {
        let (mut idle, entry) = (self.idle.borrow_mut(), (Rc::downgrade(connection), lp.now()));
        match idle.get_mut(origin) {
            Some(others) if others.len() >= MAX_IDLE_PER_HOST => connection.close(lp),
            Some(others) => others.push(entry),
            None => _ = idle.insert(origin.into(), vec![entry]),
        }
        if !self.sweeping.replace(true) {
            let this = Rc::clone(self);
            let timer = lp.set_interval(SWEEP_PERIOD, move |lp, timer| {
                if !this.sweep(lp) {
                    this.sweeping.set(false);
                    lp.clear_timer(timer);
                }
            });
            lp.unref_timer(timer);
        }
    }

    /// Whether any are left.
    fn sweep(&self, lp: &mut Loop) -> bool {
        let mut idle = self.idle.borrow_mut();
        idle.retain(|_, connections| {
            let expired = connections.partition_point(|(_, since)| lp.now() - *since >= IDLE_TIME);
            connections.drain(..expired).filter_map(|(old, _)| old.upgrade()).for_each(|old| old.close(lp));
            !connections.is_empty()
        });
        !idle.is_empty()
    }
}
