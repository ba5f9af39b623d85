//! HTTP/1.1 around one exchange: framing, keep-alive, lingering and `sendfile`.

mod connection;
mod reading;
mod writing;

pub(super) use connection::Connection;
