//! A connection, as programs see it.

use std::io;
use std::rc::Rc;

use super::{Address, Link};

/// A TCP or Unix connection. Dropping it closes it.
pub struct Stream {
    link: Rc<Link>,
}

impl Stream {
    pub(super) fn new(link: Rc<Link>) -> Self {
        Self { link }
    }

    pub(crate) fn into_link(self) -> Rc<Link> {
        self.link
    }

    /// The address of the other end.
    pub fn peer_address(&self) -> io::Result<Address> {
        self.link.peer_address()
    }
}
