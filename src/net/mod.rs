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
mod link;
mod listener;
mod proxy_header;
mod spread;
mod stream;
pub mod tls;
mod udp;

use std::time::Duration;

pub use address::Address;
pub use connect::{connect, resolve};
pub(crate) use link::{Link, Protocol};
pub use listener::Listener;
use socket2::TcpKeepalive;
pub use stream::Stream;
pub use udp::UdpSocket;

/// A tunnel or a stream may be quiet for any time, so the kernel finds out, in about 2.5 min, if its peer has vanished.
const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
