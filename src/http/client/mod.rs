//! The HTTP client.
//!
//! A [`ClientRequest`] becomes a `Call`, which makes attempts until one has an answer that is no redirect.
//! For each attempt it picks an upstream, if it has an [`UpstreamGroup`], and gets a `Transport` from the
//! `Pool`. A transport makes one attempt on one connection, and knows nothing of retries.

mod call;
mod group;
mod h1;
mod health;
#[cfg(feature = "serde")]
mod json;
mod pool;
mod redirect;
mod request;
mod response;
mod transport;
mod url;

pub use group::UpstreamGroup;
pub use health::Health;
pub use request::{Client, ClientRequest};
pub use response::ClientResponse;
pub use url::Origin;
