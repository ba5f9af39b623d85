//! A reverse proxy to HTTP/1.1 servers.
//!
//! ```no_run
//! use ringloop::handlers::proxy::{Options, Proxy};
//!
//! let options = Options::new(vec!["http://127.0.0.1:3000".parse()?]);
//! ringloop::run(|lp| {
//!     let proxy = Proxy::new(options);
//!     let server = ringloop::http::create_server(move |lp, request, response| proxy.forward(lp, request, response));
//!     server.listen(lp, "127.0.0.1:8080").expect("a free port");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! Each side's body is handed to the other as it is, so back-pressure, trailers and failures pass through by
//! themselves. The exception is a request's body of unknown length, which is gathered first. The choice of an
//! upstream and any retry are the [client's](crate::http::UpstreamGroup).

mod fields;
mod forward;
mod forwarding;
mod gather;
mod location;
mod logins;
mod options;
mod relay;
mod spool;

pub use forward::Proxy;
pub use options::Options;
pub use spool::Spool;

pub use crate::http::Health;
