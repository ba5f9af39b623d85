//! A header list as a request (RFC 9113, 8.2 and 8.3).

use std::borrow::Cow;

use http::Method;
use httparse::Header;

use super::hpack::Fields;
use crate::proto::decimal;
use crate::proto::h1::{self, Error};

#[inline]
fn pseudo_index(name: &[u8]) -> Option<usize> {
    match name {
        b":method" => Some(0),
        b":scheme" => Some(1),
        b":path" => Some(2),
        b":authority" => Some(3),
        _ => None,
    }
}

#[inline]
fn is_field((name, value): (&[u8], &[u8])) -> bool {
    let hop_by_hop = matches!(
        name,
        b"connection" | b"keep-alive" | b"proxy-connection" | b"transfer-encoding" | b"upgrade"
    );
    !name.starts_with(b":") && !hop_by_hop && (name != b"te" || value.eq_ignore_ascii_case(b"trailers"))
}

pub(super) fn are_trailers(fields: &Fields) -> bool {
    !fields.has_bad_text && fields.iter().all(is_field)
}

/// The request's `content-length`, if it has one. `None` if it is malformed.
#[inline]
pub(super) fn check(fields: &Fields) -> Option<Option<u64>> {
    (!fields.has_bad_text).then_some(())?;
    let (mut pseudo, mut length, mut in_fields) = ([None; 4], None, false);
    for (name, value) in fields.iter() {
        if let Some(index) = pseudo_index(name) {
            (!in_fields && !value.is_empty() && pseudo[index].replace(value).is_none()).then_some(())?;
            continue;
        }
        in_fields = is_field((name, value)).then_some(true)?;
        let consistent = match name {
            b"content-length" => {
                length.replace(decimal(value)?).is_none_or(|earlier| Some(earlier) == length)
            }
            b"host" => pseudo[3].is_none_or(|authority| value.eq_ignore_ascii_case(authority)),
            _ => true,
        };
        consistent.then_some(())?;
    }
    match pseudo {
        [Some(b"CONNECT"), scheme, path, authority] => scheme.or(path).is_none() && authority.is_some(),
        [Some(method), Some(_), Some(path), _] => {
            path.starts_with(b"/") || (path == b"*" && method == b"OPTIONS")
        }
        _ => false,
    }
    .then_some(length)
}

pub struct RequestHead<'a> {
    pub method: Method,
    pub target: Cow<'a, str>,
    pub authority: &'a str,
    pub fields: &'a [Header<'a>],
    pub expects_continue: bool,
}

impl<'a> RequestHead<'a> {
    /// Reads a list that the session has taken, by the rules and with the errors of HTTP/1.1.
    #[inline]
    pub fn parse<'b: 'a>(
        list: &'b Fields,
        room: &'a mut [Header<'b>],
        max_target_bytes: usize,
    ) -> Result<Self, Error> {
        const MALFORMED: Error = Error::Malformed("the method or a name is not a token");
        if list.overflowed {
            return Err(Error::HeadTooLarge);
        }
        let (mut method, mut target, mut authority, mut expects_continue, mut count) =
            (Method::GET, None, "", false, 0);
        for (name, value) in list.iter() {
            match name {
                b":method" => method = Method::from_bytes(value).map_err(|_| MALFORMED)?,
                b":path" if value.len() > max_target_bytes => return Err(Error::LineTooLong),
                b":path" => target = Some(h1::received_target(value)?),
                b":authority" | b"host" => authority = h1::checked_authority(value)?,
                b"expect" if !value.eq_ignore_ascii_case(b"100-continue") => {
                    return Err(Error::UnknownExpectation);
                }
                b"expect" => expects_continue = true,
                _ => {}
            }
            if !name.starts_with(b":") {
                room[count] = Header { name: str::from_utf8(name).map_err(|_| MALFORMED)?, value };
                count += 1;
            }
        }
        let target = target.ok_or(Error::Malformed("this server does not tunnel"))?;
        Ok(Self { method, target, authority, fields: &room[..count], expects_continue })
    }
}
