//! A request's query and body as values: JSON, forms and multipart forms.

use std::io;

use bytes::Bytes;
use http::StatusCode;
#[cfg(feature = "serde")]
use serde::de::DeserializeOwned;

use super::request::Request;
use crate::error::RequestError;
use crate::http::decode;
#[cfg(feature = "multipart")]
use crate::http::multipart::{self, Part};
use crate::reactor::{Callback, Loop};

#[cfg(feature = "serde")]
impl Request<'_> {
    /// The query as a value: a struct, a map, or a `Vec` of pairs.
    pub fn query<T: DeserializeOwned>(&self) -> io::Result<T> {
        decode::pairs("query", self.query_string().unwrap_or_default().as_bytes()).map_err(blame_request)
    }

    /// Reads an `application/json` body of up to `limit` bytes. A large one is parsed off the loop.
    ///
    /// [`Response::send_failure`](super::Response::send_failure) has the right answer to each error.
    #[track_caller]
    pub fn json<T: DeserializeOwned + Send + 'static>(
        &self,
        lp: &mut Loop,
        limit: usize,
        done: impl Callback<io::Result<T>>,
    ) {
        self.decode(lp, "application/json", limit, |_, bytes| decode::json(bytes), done);
    }

    /// As [`json`](Self::json), for an `application/x-www-form-urlencoded` body.
    #[track_caller]
    pub fn form<T: DeserializeOwned + Send + 'static>(
        &self,
        lp: &mut Loop,
        limit: usize,
        done: impl Callback<io::Result<T>>,
    ) {
        let parse = |_: &str, bytes: Bytes| decode::pairs("form", &bytes);
        self.decode(lp, "application/x-www-form-urlencoded", limit, parse, done);
    }
}

impl Request<'_> {
    /// Reads a `multipart/form-data` body of up to `limit` bytes and 1,000 parts. A large one is parsed
    /// off the loop.
    #[cfg(feature = "multipart")]
    #[track_caller]
    pub fn multipart(&self, lp: &mut Loop, limit: usize, done: impl Callback<io::Result<Vec<Part>>>) {
        self.decode(lp, "multipart/form-data", limit, multipart::parse, done);
    }

    /// The type is insisted on, because a page of another site can post JSON as plain text.
    #[track_caller]
    fn decode<T: Send + 'static>(
        &self,
        lp: &mut Loop,
        wanted: &str,
        limit: usize,
        parse: fn(&str, Bytes) -> io::Result<T>,
        done: impl Callback<io::Result<T>>,
    ) {
        let declared = self.header("Content-Type").unwrap_or_default().to_owned();
        let essence = declared.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        if essence == wanted || (essence.ends_with("+json") && wanted.ends_with("/json")) {
            let parse = move |bytes| parse(&declared, bytes).map_err(blame_request);
            decode::read(lp, self.body(), limit, parse, done);
        } else {
            let problem = format!("the Content-Type must be {wanted}");
            lp.fail(RequestError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem).into(), done);
        }
    }
}

/// Marks a parser's error as one that the client may be shown.
fn blame_request(error: io::Error) -> io::Error {
    let status = match error.kind() {
        io::ErrorKind::FileTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        _ => StatusCode::BAD_REQUEST,
    };
    RequestError::new(status, error.to_string()).into()
}
