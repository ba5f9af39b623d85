//! Serves directories.
//!
//! ```no_run
//! use ringloop::handlers::files::{Cache, Directory, Files, Options};
//!
//! let cache = Cache::new(64 << 20)?;
//! let site = Directory::new("public", Options::default())?;
//! ringloop::run(|lp| {
//!     let handler = Files::new(lp, &cache).into_handler(site);
//!     ringloop::http::create_server(handler).listen(lp, "127.0.0.1:8080").expect("a free port");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! A request is answered at once if the loop's index has a current entry for it. Otherwise it waits for
//! one look-up off the loop, which it shares with other requests for the same file.

mod cache;
mod coding;
pub(super) mod condition;
mod directory;
mod disk;
mod disks;
mod entry;
mod handler;
mod listing;
mod locate;
mod lookup;
mod media;
mod range;
mod reply;
mod represent;
mod representation;
mod siblings;
mod spa;
mod tag;

pub use cache::Cache;
pub use directory::{Directory, Options};
pub use handler::Files;
#[cfg(feature = "store")]
pub(super) use tag::{MAX_HASHED_BYTES, Tagger};
