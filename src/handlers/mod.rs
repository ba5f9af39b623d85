//! Ready-made handlers. The daemon's routes are these, and any program can mount them too.

pub mod auth;
mod clean_path;
mod failure;
pub mod files;
mod latecomers;
pub mod proxy;
pub mod redirect;
pub mod store;

pub use clean_path::with_clean_path;
use failure::fail;
