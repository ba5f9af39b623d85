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

mod feed;
mod reader;
mod writer;

pub use feed::channel;
pub(crate) use feed::{Feed, feed};
pub use reader::{Flowing, Reader, Trailers};
pub(crate) use reader::{Pulled, Source};
pub(crate) use writer::Sink;
pub use writer::Writer;
