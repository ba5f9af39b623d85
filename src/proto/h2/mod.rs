//! The server's side of HTTP/2 (RFC 9113), without push or priorities.
//!
//! [`Framer`] cuts the input into frames. [`Session`] judges each, answers those that concern only the
//! connection, and reports the rest as [`Event`]s. It also keeps the windows for what is sent.

mod code;
mod frame;
pub mod hpack;
mod receive;
mod request;
mod session;
#[cfg(test)]
mod tests;

pub use code::{Code, Fatal, StreamId};
pub use frame::{Framer, PREFACE};
pub use receive::Event;
pub use request::RequestHead;
pub use session::Session;
