//! HTTP/1.1 messages (RFC 9112).
//!
//! [`Scanner`] finds the end of a head, [`RequestHead`] reads it, and [`Decoder`] takes the body out of
//! its framing. A request that two parsers could read differently is refused. [`ResponseReader`] mends an
//! untidy response if its framing is beyond doubt. No result depends on how the input was cut.

mod body;
mod error;
mod fields;
mod request;
mod response;
mod scan;
#[cfg(test)]
mod tests;
pub mod write;

pub use body::{Decoder, Framing};
pub use error::Error;
pub use fields::with_room;
pub use request::{RequestHead, checked_authority, checked_target, received_target};
pub use response::{ResponseHead, ResponseReader, allows_body};
pub use scan::{HeadLimits, Scan, Scanner};
