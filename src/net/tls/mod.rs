//! TLS 1.2 and 1.3 for streams, on rustls.
//!
//! An [`Acceptor`] or a [`Connector`] turns a [`Stream`](super::Stream) into one that is encrypted, and is
//! otherwise the same. Handshakes are computed off the loop, and one that fails is the stream's first error.

mod acceptor;
mod certificate;
mod connector;
mod engine;
mod identity;
mod provider;
pub(super) mod session;
mod trust;

pub use acceptor::Acceptor;
pub use certificate::Certificate;
pub use connector::Connector;
pub use identity::Identity;
pub(super) use session::{Opened, Session};
