//! The head of a response, which is mended where it is untidy.
//!
//! Lines may end in LF alone, be folded, or have blanks before their colon, and one that is no field is left
//! out. That is safe because nobody else parses these bytes: a proxy writes the head anew.

use std::borrow::Cow;
use std::time::Duration;

use http::{StatusCode, Version};
use httparse::Header;

use super::body::Framing;
use super::error::Error;
use super::fields::{self, Transport};
use super::scan::HeadLimits;
use crate::proto::headers::Headers;
use crate::proto::text::{TOKEN, decimal, is_field_text, is_field_value, list};

#[derive(Debug, PartialEq, Eq)]
pub struct ResponseHead {
    pub status: StatusCode,
    /// The reason phrase, unless it is the usual one.
    pub reason: Option<Box<[u8]>>,
    pub headers: Headers,
    /// What the fields announce, whether or not a body follows.
    pub framing: Framing,
    pub persists: bool,
}

/// Gathers one head after another, looking at each byte once however slowly they come.
#[derive(Default)]
pub struct ResponseReader {
    /// The part of the head that came with earlier input.
    earlier: Vec<u8>,
    /// The length of the empty lines before it.
    skipped_bytes: usize,
    line_has_text: bool,
}

impl ResponseReader {
    /// Consumes from the front of `input` up to the end of a head, and returns that once it is whole.
    pub fn read(&mut self, input: &mut &[u8], limits: &HeadLimits) -> Result<Option<ResponseHead>, Error> {
        while self.earlier.is_empty()
            && self.skipped_bytes < limits.head_bytes
            && let [b'\r' | b'\n', rest @ ..] = *input
        {
            self.skipped_bytes += 1;
            *input = rest;
        }
        let room = limits.head_bytes - self.skipped_bytes - self.earlier.len();
        let allowed = &input[..input.len().min(room)];
        if self.earlier.iter().chain(allowed).zip(b"HTTP/").any(|(byte, wanted)| byte != wanted) {
            return Err(Error::Malformed("this is not HTTP"));
        }
        let Some(length) = self.find_end(allowed) else {
            (allowed.len() == input.len()).ok_or(Error::HeadTooLarge)?;
            self.earlier.extend_from_slice(std::mem::take(input));
            return Ok(None);
        };
        let last_part;
        (last_part, *input) = input.split_at(length);
        let mut earlier = std::mem::take(self).earlier;
        if earlier.is_empty() {
            return ResponseHead::parse(last_part, limits).map(Some);
        }
        earlier.extend_from_slice(last_part);
        ResponseHead::parse(&earlier, limits).map(Some)
    }

    fn find_end(&mut self, input: &[u8]) -> Option<usize> {
        let has_text = |part: &[u8]| part.iter().any(|&byte| byte != b'\r');
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', input) {
            if !std::mem::take(&mut self.line_has_text) && !has_text(&input[start..end]) {
                return Some(end + 1);
            }
            start = end + 1;
        }
        self.line_has_text |= has_text(&input[start..]);
        None
    }
}

impl ResponseHead {
    fn parse(head: &[u8], limits: &HeadLimits) -> Result<Self, Error> {
        let mut lines = lines(head).peekable();
        let first = lines.next().filter(|line| line.len() <= limits.line_bytes).ok_or(Error::LineTooLong)?;
        let (version, status, reason) = status_line(first)?;
        let mut headers = Headers::with_capacity(head.len());
        let mut transport = Transport::default();
        let mut count = 0;
        while let Some(line) = lines.next().filter(|line| !line.is_empty()) {
            count += 1;
            (count <= limits.fields).ok_or(Error::TooManyFields)?;
            let mut line = Cow::Borrowed(line);
            while let Some(folded) = lines.next_if(|next| matches!(next, [b' ' | b'\t', ..])) {
                line.to_mut().push(b' ');
                line.to_mut().extend_from_slice(folded.trim_ascii());
            }
            if !is_field_value(&line) {
                blank_out_controls(line.to_mut())?;
            }
            if let Some(field) = field(&line)? {
                transport.note(&field)?;
                headers.push(field.name, field.value);
            }
        }
        let framing = transport.framing(version)?.unwrap_or(Framing::UntilClose);
        Ok(Self { status, reason, headers, framing, persists: transport.persists(version) })
    }

    /// Returns how long the server keeps an idle connection, if `Keep-Alive` says.
    pub fn keep_alive(&self) -> Option<Duration> {
        let hint = |parameter: &[u8]| {
            let (name, value) = parameter.split_at(memchr::memchr(b'=', parameter)?);
            let number = decimal(value[1..].trim_ascii().trim_prefix(b"\"").trim_suffix(b"\""))?;
            let is = |known: &[u8]| name.trim_ascii().eq_ignore_ascii_case(known);
            (is(b"timeout") || (is(b"max") && number == 0)).then(|| Duration::from_secs(number))
        };
        self.headers.values("Keep-Alive").flat_map(list).filter_map(hint).min()
    }
}

/// Returns the lines of a head, without their ends.
fn lines(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', head).map(move |end| {
        let mut line = &head[std::mem::replace(&mut start, end + 1)..end];
        while let [rest @ .., b'\r'] = line {
            line = rest;
        }
        line
    })
}

type StatusLine = (Version, StatusCode, Option<Box<[u8]>>);

fn status_line(line: &[u8]) -> Result<StatusLine, Error> {
    const MALFORMED: Error = Error::Malformed("the status line is not a version and a status");
    let (version, rest) = line.split_at(line.iter().position(|&byte| byte == b' ').ok_or(MALFORMED)?);
    let (code, reason) = rest.trim_ascii().split_at_checked(3).ok_or(MALFORMED)?;
    let status = StatusCode::from_bytes(code).map_err(|_| MALFORMED)?;
    // IIS adds a part, as in 403.1.
    if !matches!(reason, [] | [b' ' | b'\t' | b'.', ..]) || reason.contains(&b'\r') {
        return Err(MALFORMED);
    }
    let reason =
        reason[reason.iter().position(u8::is_ascii_whitespace).unwrap_or(reason.len())..].trim_ascii();
    let is_usual = reason.is_empty() || status.canonical_reason().map(str::as_bytes) == Some(reason);
    Ok((fields::version(version)?, status, (!is_usual && is_field_value(reason)).then(|| reason.into())))
}

fn blank_out_controls(line: &mut [u8]) -> Result<(), Error> {
    for byte in line.iter_mut().filter(|byte| !is_field_text(**byte)) {
        // Either could be meant as the end of the line.
        if matches!(byte, b'\r' | 0) {
            return Err(Error::Malformed("a header field has a CR or a NUL in it"));
        }
        *byte = b' ';
    }
    Ok(())
}

/// Returns the field in `line`, or `None` if that is something else, which can be left out.
fn field(line: &[u8]) -> Result<Option<Header<'_>>, Error> {
    let (name, rest) =
        line.split_at(line.iter().position(|&byte| !TOKEN.contains(byte)).unwrap_or(line.len()));
    if let (Ok(name), [b':', value @ ..]) = (str::from_utf8(name), rest.trim_ascii())
        && !name.is_empty()
    {
        return Ok(Some(Header { name, value: value.trim_ascii() }));
    }
    let line = line.trim_ascii().to_ascii_lowercase();
    if line.starts_with(b"content-length") || line.starts_with(b"transfer-encoding") {
        return Err(Error::Malformed("a field about the framing is malformed"));
    }
    Ok(None)
}

/// Whether a response with this status can have a body.
pub fn allows_body(status: StatusCode) -> bool {
    !status.is_informational() && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
}
