//! Multipart forms.

use std::io;

use bytes::Bytes;
use futures_util::FutureExt;

use super::decode::invalid;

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

pub(super) fn parse(content_type: &str, bytes: Bytes) -> io::Result<Vec<Part>> {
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
