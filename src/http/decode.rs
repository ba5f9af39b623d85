//! Bodies as values: JSON, forms and multipart forms.

use std::io;

use bytes::Bytes;
use futures_util::FutureExt;
use serde::de::DeserializeOwned;

use crate::reactor::{Callback, Loop, Stored};
use crate::stream::Reader;

/// Decoding more than this would be felt on the loop.
const MAX_INLINE_BYTES: usize = 64 << 10;

const MAX_PARTS: usize = 1000;

/// One field of a `multipart/form-data` body.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The name of the form's field.
    pub name: String,
    /// What the client calls the file. It may be anything, so do not use it as a path.
    pub file_name: Option<String>,
    /// The media type that the client gave.
    pub content_type: Option<String>,
    /// The value, or the file's bytes.
    pub bytes: Bytes,
}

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

fn invalid(what: &str, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("invalid {what}: {cause}"))
}

pub(super) fn json<T: DeserializeOwned>(bytes: Bytes) -> io::Result<T> {
    serde_json::from_slice(bytes.trim_prefix("\u{feff}".as_bytes())).map_err(|error| invalid("JSON", error))
}

pub(super) fn text(bytes: Bytes) -> io::Result<String> {
    String::from_utf8(bytes.into()).map_err(|error| invalid("text", error))
}

pub(super) fn pairs<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> io::Result<T> {
    serde_urlencoded::from_bytes(bytes).map_err(|error| invalid(what, error))
}

pub(super) fn multipart(content_type: &str, bytes: Bytes) -> io::Result<Vec<Part>> {
    let parse = async {
        let whole = futures_util::stream::iter([io::Result::Ok(bytes)]);
        let (mut form, mut parts) =
            (multer::Multipart::new(whole, multer::parse_boundary(content_type)?), Vec::new());
        while parts.len() <= MAX_PARTS
            && let Some(field) = form.next_field().await?
        {
            let (name, file_name) =
                (field.name().unwrap_or_default().into(), field.file_name().map(Into::into));
            let content_type = field.content_type().map(ToString::to_string);
            parts.push(Part { name, file_name, content_type, bytes: field.bytes().await? });
        }
        multer::Result::Ok(parts)
    };
    // All the input is there, so the parser never has to wait.
    match parse.now_or_never().unwrap_or(Err(multer::Error::IncompleteStream)) {
        Ok(parts) if parts.len() > MAX_PARTS => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("the form has more than {MAX_PARTS} parts"),
        )),
        parts => parts.map_err(|error| invalid("multipart form", error)),
    }
}
