//! The server's side of HTTP/2 (RFC 9113), without push or priorities.
//!
//! [`Framer`] cuts the input into frames. [`Session`] judges each, answers those that concern only the
//! connection, and reports the rest as [`Event`]s. It also keeps the windows for what is sent.

mod frame;
pub mod hpack;
mod receive;
mod request;
mod session;
#[cfg(test)]
mod tests;

pub use frame::{Framer, MAX_PAYLOAD_BYTES, PREFACE};
pub use receive::Event;
pub use request::RequestHead;
pub use session::{MAX_STREAMS, Session};

pub type StreamId = u32;

/// Why a stream or a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    NoError = 0,
    Protocol = 1,
    Internal = 2,
    FlowControl = 3,
    StreamClosed = 5,
    FrameSize = 6,
    RefusedStream = 7,
    Cancel = 8,
    Compression = 9,
    EnhanceYourCalm = 11,
}

/// A fault that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fatal(pub Code, pub &'static str);
