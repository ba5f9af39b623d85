//! HTTP/2 around a multiplexer: frames, windows and GOAWAY.

mod connection;
mod wire;

pub(super) use connection::Connection;
