//! TCP, Unix and UDP sockets.
//!
//! An echo server, and a client for it:
//!
//! ```
//! use std::time::Duration;
//!
//! use ringloop::net::{self, Listener};
//! use ringloop::stream::Reader;
//!
//! let listener = Listener::bind("127.0.0.1:0".parse().unwrap())?;
//! ringloop::run(|lp| {
//!     let echo = |lp: &mut _, stream: net::Stream| {
//!         let (reader, writer) = stream.split();
//!         reader.pipe(lp, writer, |_, _| ());
//!     };
//!     let accepting = listener.accept(lp, echo).unwrap();
//!     net::connect(lp, &listener.address().to_string(), Duration::from_secs(5), move |lp, stream| {
//!         let (reader, writer) = stream.unwrap().split();
//!         Reader::from("hello").pipe(lp, writer, |_, _| ());
//!         reader.collect(lp, 100, move |lp, echoed| {
//!             assert_eq!(echoed.unwrap(), "hello");
//!             lp.cancel(accepting);
//!         });
//!     });
//! })?;
//! # std::io::Result::Ok(())
//! ```

mod address;
mod connect;
mod keepalive;
pub(crate) mod link;
mod listener;
#[cfg(not(feature = "tls"))]
pub(crate) mod no_tls;
mod proxy_header;
mod spread;
mod stream;
#[cfg(feature = "tls")]
pub mod tls;
mod udp;

pub use address::Address;
pub use connect::{connect, resolve};
pub(crate) use link::{Link, Protocol};
pub use listener::Listener;
#[cfg(not(feature = "tls"))]
pub(crate) use no_tls as tls;
pub use stream::Stream;
pub use udp::UdpSocket;
