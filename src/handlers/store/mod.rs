//! A directory that clients upload to: PUT, GET, HEAD and DELETE, and the WebDAV that build caches use.
//!
//! ```no_run
//! use ringloop::handlers::auth::Realm;
//! use ringloop::handlers::files::{Cache, Files};
//! use ringloop::handlers::store::{Access, Options, Store, Stores, Volume};
//!
//! let writers = Access::Only(Realm::with_tokens("Uploads", vec!["tokens".into()])?);
//! let (cache, store) = (Cache::new(64 << 20)?, Store::new(Volume::new("uploads")?, Options::new(writers))?);
//! store.prepare()?;
//! ringloop::run(|lp| {
//!     let stores = Stores::new(Files::new(lp, &cache), Default::default());
//!     let handler = stores.service(store).into_handler();
//!     ringloop::http::create_server(handler).listen(lp, "127.0.0.1:8080").expect("a free port");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! Reading is left to [`Files`](super::files::Files). Everything else is a job on the [`Volume`], which alone touches the disk.

mod census;
mod checksum;
mod draft;
mod found;
mod handler;
mod ledger;
mod name;
mod options;
mod refusal;
#[expect(clippy::module_inception, reason = "each file is named after its type")]
mod store;
mod upload;
mod volume;

pub use handler::Stores;
pub use options::{Access, Options};
pub use store::Store;
pub use volume::Volume;
