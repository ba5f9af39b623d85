//! What a config can ask for. Each file has a feature's keys, their checks, and what a worker builds of them.

pub mod access_log;
pub mod auth;
pub mod dir;
pub mod headers;
pub mod limits;
pub mod local;
pub mod memory;
pub mod private;
pub mod proxy;
pub mod redirect;
pub mod store;
pub mod tls;
