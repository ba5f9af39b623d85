//! What a link knows of its other end.

use std::any::Any;

use crate::net::Address;

pub(super) enum Peer {
    /// A PROXY header is to say, and this much of it has come.
    Announcing(Vec<u8>),
    Known {
        address: Address,
        announced: Announced,
        /// What counts the connection against its client.
        held: Option<Box<dyn Any>>,
    },
}

/// What a PROXY header has said.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Announced {
    /// There was no header.
    Nothing,
    /// It named no client, so the address is the balancer's, though the bytes may be anybody's.
    Nobody,
    PlainClient,
    /// The client speaks TLS to the balancer.
    SecureClient,
}

impl Peer {
    pub fn known(address: Address, announced: Announced) -> Box<Self> {
        Box::new(Self::Known { address, announced, held: None })
    }
}
