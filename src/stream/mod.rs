//! Byte streams whose back-pressure is in their types.
//!
//! Each call uses up the [`Reader`] or [`Writer`], and its callback hands it back. So a program cannot
//! read faster than it handles, or write faster than the other side takes:
//!
//! ```compile_fail,E0382
//! # fn misuse(lp: &mut ringloop::Loop, writer: ringloop::stream::Writer) {
//! writer.write(lp, "one", |_, _| ());
//! writer.write(lp, "two", |_, _| ()); // The first write has the writer.
//! # }
//! ```

pub(crate) mod budget;
mod feed;
mod pipe;
mod reader;
mod source;
mod transform;
mod writer;

pub use budget::{Reservation, buffered_bytes, set_budget};
pub(crate) use feed::Gauge;
pub use feed::{Feed, channel, feed};
pub use reader::{Flowing, Reader, Trailers};
pub use source::{Pulled, Source};
pub use transform::Transform;
pub use writer::{Sink, Writer};
