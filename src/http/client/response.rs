//! The answer that a client gets.

use std::rc::Rc;

use http::StatusCode;

use crate::proto::headers::Headers;
use crate::stream::{Reader, Writer};

/// A response whose head has come.
#[non_exhaustive]
pub struct ClientResponse {
    /// The status.
    pub status: StatusCode,
    /// The reason phrase, unless it is the usual one for the status.
    pub reason: Option<Box<[u8]>>,
    /// The header fields, as they came.
    pub headers: Headers,
    /// The body. One that is cut short ends in an error.
    pub body: Reader,
    /// After a 101, the way to the server. What it sends is the `body`.
    pub tunnel: Option<Writer>,
    /// Where the response came from, after any redirects.
    pub url: Rc<str>,
}
