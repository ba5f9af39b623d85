//! One listener of a server, and what a connection must pass to get in.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::{ClientLimits, Shared, h1};
use crate::net::tls::Acceptor;
use crate::net::{Address, Stream};
use crate::reactor::{Loop, later};

pub(super) struct Endpoint {
    pub server: Rc<Shared>,
    pub address: Address,
    pub expects_proxy_header: Cell<bool>,
    pub tls: RefCell<Option<Acceptor>>,
    /// It no longer accepts, so each response is its connection's last.
    pub retired: Cell<bool>,
}

/// Lives for as long as an accept can still bring a connection, which is a little past its cancel.
pub(super) struct Entrance(Rc<Endpoint>);

impl Entrance {
    pub fn new(endpoint: Rc<Endpoint>) -> Self {
        endpoint.server.entrances.update(|count| count + 1);
        Self(endpoint)
    }

    pub fn admit(&self, lp: &mut Loop, stream: Stream) {
        self.0.admit(lp, stream);
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        let server = Rc::clone(&self.0.server);
        server.entrances.update(|count| count - 1);
        later(move |lp| server.check_empty(lp));
    }
}

impl Endpoint {
    fn admit(self: &Rc<Self>, lp: &mut Loop, stream: Stream) {
        let stream = match &*self.tls.borrow() {
            Some(acceptor) => acceptor.accept(stream),
            None => Ok(stream),
        };
        let Ok(link) = stream.map(Stream::into_link).inspect_err(|error| tracing::error!("{error}")) else {
            return;
        };
        link.let_plain_through();
        if self.expects_proxy_header.get() {
            if !link.peer_address().is_ok_and(|peer| self.server.trusted.borrow().includes(peer.ip())) {
                return tracing::debug!(
                    "closed a connection to {}: it is not from a trusted proxy",
                    self.address
                );
            }
            link.expect_proxy_header();
        }
        let has_place = |limits: &ClientLimits| limits.place(&link, &self.server.trusted.borrow()).is_some();
        if self.server.client_limits.borrow().as_ref().is_none_or(has_place) && self.server.make_room(lp) {
            h1::Connection::open(lp, Rc::clone(self), link);
            self.server.keep_sweeping(lp);
        }
    }
}
