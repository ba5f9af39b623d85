//! The head of a request.

use std::borrow::Cow;

use http::{Method, Version};
use httparse::Header;
use percent_encoding::percent_encode_byte;

use super::fields::{self, Transport};
use super::{Error, Framing};
use crate::error::RequestError;
use crate::proto::ByteSet;

static HOST: ByteSet = ByteSet::alphanumeric_and(b"-._~");

#[derive(Debug, PartialEq, Eq)]
pub struct RequestHead<'a> {
    pub method: Method,
    /// The path and the query, or `*`.
    pub target: Cow<'a, str>,
    /// The host and the port; empty if none was named.
    pub authority: &'a str,
    pub version: Version,
    pub fields: &'a [Header<'a>],
    pub framing: Framing,
    pub persists: bool,
    pub expects_continue: bool,
}

impl<'a> RequestHead<'a> {
    /// Reads what a [`Scanner`](super::Scanner) has found to be a head.
    #[inline]
    pub fn parse<'b: 'a>(
        head: &'b [u8],
        first_line: usize,
        room: &'a mut [Header<'b>],
    ) -> Result<Self, Error> {
        let (method, target, version) = request_line(&head[..first_line - 2])?;
        let (authority, target) = split_target(target, &method)?;
        let target = received_target(target)?;
        let fields = fields::parse(&head[first_line..], room)?;
        let (mut transport, mut host, mut expects_continue) = (Transport::default(), None, false);
        for field in fields {
            if field.name.eq_ignore_ascii_case("host") {
                if host.replace(checked_authority(field.value)?).is_some() {
                    return Err(Error::Malformed("there are two Host fields"));
                }
            } else if field.name.eq_ignore_ascii_case("expect") && version == Version::HTTP_11 {
                expects_continue = field.value.eq_ignore_ascii_case(b"100-continue");
                if !expects_continue {
                    return Err(Error::UnknownExpectation);
                }
            } else {
                transport.note(field)?;
            }
        }
        if host.is_none() && version == Version::HTTP_11 {
            return Err(Error::Malformed("there is no Host field"));
        }
        let framing = transport.framing(version)?.unwrap_or(Framing::Length(0));
        let (authority, persists) = (authority.or(host).unwrap_or_default(), transport.persists(version));
        Ok(Self { method, target, authority, version, fields, framing, persists, expects_continue })
    }
}

#[inline]
fn request_line(line: &[u8]) -> Result<(Method, &[u8], Version), Error> {
    const MALFORMED: Error = Error::Malformed("the request line is not a method, a target and a version");
    let (method, rest) = match line.strip_prefix(b"GET ") {
        Some(rest) => (Method::GET, rest),
        None => {
            let space = memchr::memchr(b' ', line).ok_or(MALFORMED)?;
            (Method::from_bytes(&line[..space]).map_err(|_| MALFORMED)?, &line[space + 1..])
        }
    };
    let Some((target, [b' ', version @ ..])) = rest.split_last_chunk::<9>() else { return Err(MALFORMED) };
    Ok((method, target, fields::version(version)?))
}

/// Checks a target that we are to send.
pub fn checked_target(target: &[u8]) -> Result<&str, Error> {
    match received_target(target)? {
        Cow::Borrowed(target) => Ok(target),
        Cow::Owned(_) => Err(Error::Malformed("the target is not UTF-8")),
    }
}

/// Checks a client's target. Old ones send bytes of any encoding as they are, which are escaped here.
#[inline]
pub fn received_target(target: &[u8]) -> Result<Cow<'_, str>, Error> {
    // Without an early exit, so that it is vectorised.
    if target.iter().fold(false, |bad, &byte| bad | (byte <= b' ') | (byte == 0x7f) | (byte == b'#')) {
        return Err(Error::Malformed("the target has a space, a # or a control character"));
    }
    Ok(str::from_utf8(target).map_or_else(|_| escaped(target).into(), Cow::Borrowed))
}

#[cold]
fn escaped(target: &[u8]) -> String {
    let mut text = String::with_capacity(3 * target.len());
    for chunk in target.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
    text
}

/// Takes the scheme and the authority off a target that has them.
#[inline]
fn split_target<'a>(target: &'a [u8], method: &Method) -> Result<(Option<&'a str>, &'a [u8]), Error> {
    if target.starts_with(b"/") || (target == b"*" && method == Method::OPTIONS) {
        return Ok((None, target));
    }
    let after = |scheme: &str| {
        let (start, rest) = target.split_at_checked(scheme.len())?;
        start.eq_ignore_ascii_case(scheme.as_bytes()).then_some(rest)
    };
    let rest = after("http://").or_else(|| after("https://"));
    let rest = rest.ok_or(Error::Malformed("the target is neither a path nor an http URL"))?;
    let (authority, path) =
        memchr::memchr(b'/', rest).map_or((rest, &b"/"[..]), |slash| rest.split_at(slash));
    Ok((Some(checked_authority(authority)?), path))
}

#[inline]
pub fn checked_authority(authority: &[u8]) -> Result<&str, Error> {
    const INVALID: Error = Error::Malformed("the host is not a name or an address, with an optional port");
    let host_length = match authority {
        [b'[', rest @ ..] => {
            let inside =
                rest.iter().take_while(|byte| byte.is_ascii_hexdigit() || b":.".contains(byte)).count();
            if rest.get(inside) == Some(&b']') { inside + 2 } else { return Err(INVALID) }
        }
        _ => authority.iter().take_while(|&&byte| HOST.contains(byte)).count(),
    };
    match &authority[host_length..] {
        [] => {}
        [b':', port @ ..] if port.iter().all(u8::is_ascii_digit) => {}
        _ => return Err(INVALID),
    }
    str::from_utf8(authority).map_err(|_| INVALID)
}

/// For an error in a request, and not in an upstream's response.
impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self::new(error.status(), error.to_string())
    }
}
