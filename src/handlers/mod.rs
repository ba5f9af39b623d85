//! Ready-made handlers. The daemon's routes are these, and any program can mount them too.

pub mod auth;
pub mod files;
