//! The head of a response.

use http::StatusCode;
use httparse::Header;

use super::fields::{self, Transport};
use super::{Error, Framing};

#[derive(Debug, PartialEq, Eq)]
pub struct ResponseHead<'a> {
    pub status: StatusCode,
    pub fields: &'a [Header<'a>],
    /// What the fields announce, whether or not a body follows.
    pub framing: Framing,
    pub persists: bool,
}

impl<'a> ResponseHead<'a> {
    /// Reads what a [`Scanner`](super::Scanner) has found to be a head.
    pub fn parse<'b: 'a>(
        head: &'b [u8],
        first_line: usize,
        room: &'a mut [Header<'b>],
    ) -> Result<Self, Error> {
        const MALFORMED: Error = Error::Malformed("the status line is not a version and a status");
        let mut words = head[..first_line - 2].splitn(3, |&byte| byte == b' ');
        let version = fields::version(words.next().ok_or(MALFORMED)?)?;
        let status = words.next().and_then(|code| StatusCode::from_bytes(code).ok()).ok_or(MALFORMED)?;
        let (fields, mut transport) = (fields::parse(&head[first_line..], room)?, Transport::default());
        fields.iter().try_for_each(|field| transport.note(field))?;
        let framing = transport.framing(version)?.unwrap_or(Framing::UntilClose);
        Ok(Self { status, fields, framing, persists: transport.persists(version) })
    }
}

/// Whether a response with this status can have a body.
pub fn allows_body(status: StatusCode) -> bool {
    !status.is_informational() && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
}
