//! HTTP servers and clients.
//!
//! ```
//! use ringloop::http::{self, Client};
//!
//! ringloop::run(|lp| {
//!     let server = http::create_server(|lp, request, response| response.send_json(lp, &[request.path()]));
//!     let address = server.listen(lp, "127.0.0.1:0").unwrap();
//!     Client::new().get(format!("http://{address}/hello")).fetch_json(lp, |lp, paths: std::io::Result<Vec<String>>| {
//!         assert_eq!(paths.unwrap(), ["/hello"]);
//!         lp.stop();
//!     });
//! })?;
//! # std::io::Result::Ok(())
//! ```

mod body;
mod client;
mod decode;
#[cfg(feature = "multipart")]
mod multipart;
mod router;
mod server;

pub use ::http::{Extensions, Method, StatusCode, Version};
pub use body::Body;
pub use client::*;
pub use ipnet::IpNet;
#[cfg(feature = "multipart")]
pub use multipart::Part;
pub use router::{Route, Router};
pub use server::{
    ClientLimits, Handler, HeaderPolicy, Limits, Next, Rate, Record, Reply, Request, Response, SavedRequest,
    Server, Service, create_server,
};

pub use crate::error::RequestError;
pub use crate::proto::headers::{Headers, InvalidHeader, is_forwarding, is_transports as is_hop_by_hop};
pub use crate::proto::path::{CleanPath, InvalidPath};
pub use crate::proto::{decimal, list as members};
