//! Bodies as values: text, JSON and forms.

use std::io;

use bytes::Bytes;
#[cfg(feature = "serde")]
use serde::de::DeserializeOwned;

use crate::reactor::{Callback, Loop, Stored};
use crate::stream::Reader;

/// Decoding more than this would be felt on the loop.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// Reads up to `limit` bytes, and has `parse` make a value of them.
#[track_caller]
pub(super) fn read<T: Send + 'static>(
    lp: &mut Loop,
    body: Reader,
    limit: usize,
    parse: impl FnOnce(Bytes) -> io::Result<T> + Send + 'static,
    done: impl Callback<io::Result<T>>,
) {
    let done = Stored::new(done);
    body.collect(lp, limit, |lp, bytes| match bytes {
        Ok(bytes) if bytes.len() > MAX_INLINE_BYTES => {
            _ = lp.offload(|| parse(bytes), |lp, value| done.call(lp, value.flatten()))
        }
        bytes => done.call(lp, bytes.and_then(parse)),
    });
}

pub(super) fn invalid(what: &str, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("invalid {what}: {cause}"))
}

#[cfg(feature = "serde")]
pub(super) fn json<T: DeserializeOwned>(bytes: Bytes) -> io::Result<T> {
    serde_json::from_slice(bytes.trim_prefix("\u{feff}".as_bytes())).map_err(|error| invalid("JSON", error))
}

pub(super) fn text(bytes: Bytes) -> io::Result<String> {
    String::from_utf8(bytes.into()).map_err(|error| invalid("text", error))
}

#[cfg(feature = "serde")]
pub(super) fn pairs<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    serde_urlencoded::from_bytes(bytes).map_err(|error| invalid(what, error))
}
