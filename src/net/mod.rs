//! Sockets.

mod address;
mod link;
mod listener;
mod spread;
mod stream;

pub use address::Address;
pub(crate) use link::{Link, Protocol};
pub use listener::Listener;
pub use stream::Stream;
