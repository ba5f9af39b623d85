//! The HTTP server: listeners in, handler calls out.
//!
//! To follow a request, read downward: `server`, `accept`, then `h1` or `h2` with `mux`, which only frame.
//! Both keep each request's life in an `exchange`, which `carrier` joins to the handler's `request` and
//! `response`. Handlers never see a protocol.

mod accept;
mod carrier;
mod clients;
mod connection_info;
mod connections;
mod context;
mod deadlines;
mod exchange;
mod forwarded;
mod h1;
mod h2;
mod limits;
mod mux;
mod policy;
mod record;
mod request;
#[cfg(any(feature = "serde", feature = "multipart"))]
mod request_values;
mod response;
mod response_head;
#[expect(clippy::module_inception, reason = "this file is only the list of parts")]
mod server;
mod service;

pub use clients::{ClientLimits, Rate};
pub use limits::Limits;
pub use policy::HeaderPolicy;
pub use record::Record;
pub use request::{Request, SavedRequest};
pub use response::{Reply, Response};
pub use server::{Server, create_server};
pub use service::{Handler, Next, Service};
