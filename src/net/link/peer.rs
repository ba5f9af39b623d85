//! What a link knows of its other end.

use std::any::Any;

use crate::net::Address;

pub(super) enum Peer {
    /// A PROXY header is to say, and this much of it has come.
    Announcing(Vec<u8>),
    Known {
        address: Address,
        /// The PROXY header has said that the client speaks TLS to the balancer.
        is_secure: bool,
        /// What counts the connection against its client.
        held: Option<Box<dyn Any>>,
    },
}

impl Peer {
    pub fn known(address: Address, is_secure: bool) -> Box<Self> {
        Box::new(Self::Known { address, is_secure, held: None })
    }
}
