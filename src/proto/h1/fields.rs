//! The header fields, and what they say about framing and the connection.

use http::Version;
use httparse::{EMPTY_HEADER, Header, Status};

use super::body::Framing;
use super::error::Error;
use crate::proto::text::{decimal, list};

/// Lends room for `count` fields: on the stack, unless there are unusually many.
#[inline]
pub fn with_room<'a, R>(count: usize, borrower: impl FnOnce(&mut [Header<'a>]) -> R) -> R {
    let (mut few, mut usual, mut many);
    borrower(if count <= 4 {
        few = [EMPTY_HEADER; 4];
        &mut few
    } else if count <= 32 {
        usual = [EMPTY_HEADER; 32];
        &mut usual
    } else {
        many = vec![EMPTY_HEADER; count];
        &mut many
    })
}

#[inline]
pub fn parse<'a, 'b>(lines: &'b [u8], room: &'a mut [Header<'b>]) -> Result<&'a [Header<'b>], Error> {
    match httparse::parse_headers(lines, room) {
        Ok(Status::Complete((_, fields))) => Ok(fields),
        _ => Err(Error::Malformed("a header field is malformed")),
    }
}

pub fn version(text: &[u8]) -> Result<Version, Error> {
    match text {
        b"HTTP/1.0" => Ok(Version::HTTP_10),
        [b'H', b'T', b'T', b'P', b'/', major @ b'0'..=b'9', b'.', b'0'..=b'9'] => {
            if *major == b'1' {
                Ok(Version::HTTP_11)
            } else {
                Err(Error::UnknownVersion)
            }
        }
        _ => Err(Error::Malformed("the version is malformed")),
    }
}

/// What the fields of one message have said so far.
#[derive(Default)]
pub struct Transport {
    length: Option<u64>,
    coded: bool,
    ends_chunked: bool,
    codings: u32,
    close: bool,
    keep_alive: bool,
}

impl Transport {
    #[inline]
    pub fn note(&mut self, field: &Header<'_>) -> Result<(), Error> {
        if field.name.eq_ignore_ascii_case("connection") {
            for option in list(field.value) {
                self.close |= option.eq_ignore_ascii_case(b"close");
                self.keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
            }
        } else if field.name.eq_ignore_ascii_case("content-length") {
            let length = decimal(field.value).filter(|&length| length < u64::MAX);
            let length = length.ok_or(Error::Malformed("Content-Length is not a number"))?;
            if self.length.replace(length).is_some_and(|earlier| earlier != length) {
                return Err(Error::Malformed("there are two different Content-Lengths"));
            }
        } else if field.name.eq_ignore_ascii_case("transfer-encoding") {
            self.coded = true;
            for coding in list(field.value) {
                self.codings += 1;
                self.ends_chunked = coding.eq_ignore_ascii_case(b"chunked");
            }
        }
        Ok(())
    }

    /// `None` if the fields do not say.
    #[inline]
    pub fn framing(&self, version: Version) -> Result<Option<Framing>, Error> {
        if !self.coded {
            Ok(self.length.map(Framing::Length))
        } else if self.length.is_some() {
            Err(Error::Malformed("there is both a Content-Length and a Transfer-Encoding"))
        } else if version == Version::HTTP_10 {
            Err(Error::Malformed("HTTP/1.0 has no Transfer-Encoding"))
        } else if !self.ends_chunked {
            Err(Error::Malformed("Transfer-Encoding does not end in chunked"))
        } else if self.codings > 1 {
            Err(Error::UnknownCoding)
        } else {
            Ok(Some(Framing::Chunked))
        }
    }

    pub fn persists(&self, version: Version) -> bool {
        !self.close && (version == Version::HTTP_11 || self.keep_alive)
    }
}
