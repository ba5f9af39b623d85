//! Ready-made handlers. The daemon's routes are these, and any program can mount them too.
//!
//! `auth`, `files`, `proxy` and `store` each need the Cargo feature of that name.

#[cfg(feature = "auth")]
pub mod auth;
mod clean_path;
#[cfg(any(feature = "auth", feature = "files", feature = "proxy"))]
mod failure;
#[cfg(feature = "files")]
pub mod files;
#[cfg(any(feature = "auth", feature = "files"))]
mod latecomers;
#[cfg(feature = "proxy")]
pub mod proxy;
pub mod redirect;
#[cfg(feature = "store")]
pub mod store;

pub use clean_path::with_clean_path;
#[cfg(feature = "proxy")]
use failure::fail;
