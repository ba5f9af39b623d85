//! The HTTP/1.1 transport.

mod connection;
mod download;
mod upload;

pub(super) use connection::Connection;
