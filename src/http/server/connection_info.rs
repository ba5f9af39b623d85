//! All that a request knows of the connection and the listener that it came by.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use super::forwarded::Trusted;
use crate::net::link::peer::Announced;
use crate::net::{Address, Link};

type PeerBorrower<'a> = dyn FnMut(&Address, &mut Option<Box<dyn Any>>) + 'a;

/// A connection of any transport.
pub(super) trait ConnectionInfo: Any {
    fn peer_address(&self) -> io::Result<Address>;

    /// Whether the client speaks TLS, to us or to a balancer whose PROXY header says so.
    fn is_secure(&self) -> bool;

    /// Whether a balancer has passed on a client's bytes without saying whose, so that no field is its word.
    fn is_anonymous(&self) -> bool;

    /// Lends the peer's address, and a place for a value that is to last as long as the connection. It
    /// does nothing while the peer is unknown.
    fn with_peer(&self, borrower: &mut PeerBorrower<'_>);
}

impl ConnectionInfo for Link {
    fn peer_address(&self) -> io::Result<Address> {
        Link::peer_address(self)
    }

    fn is_secure(&self) -> bool {
        Link::is_secure(self) || self.announced() == Announced::SecureClient
    }

    fn is_anonymous(&self) -> bool {
        self.announced() == Announced::Nobody
    }

    fn with_peer(&self, borrower: &mut PeerBorrower<'_>) {
        Link::with_peer(self, borrower);
    }
}

/// A listener, which outlasts the connections of saved requests.
pub(super) struct ListenerInfo {
    pub address: Address,
    pub trusted: Rc<RefCell<Trusted>>,
}
