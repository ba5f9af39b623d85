//! Header fields to send, checked as they are added and kept as HTTP/1.1 writes them.

use std::error::Error;
use std::fmt;
use std::sync::OnceLock;

use super::{TOKEN, is_field_text};

/// A list of header fields. No name or value in it can break out of its line.
#[derive(Clone, Default)]
pub struct Headers {
    lines: Vec<u8>,
    /// The same for HTTP/2, once that has been asked for.
    block: OnceLock<Box<[u8]>>,
}

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.lines == other.lines
    }
}

impl Eq for Headers {}

/// A header that cannot be sent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InvalidHeader {
    name: String,
    problem: &'static str,
}

impl fmt::Display for InvalidHeader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the header {:?} {}", self.name, self.problem)
    }
}

impl Error for InvalidHeader {}

/// Fields that describe the connection or the framing, which is the transport's to do.
const FRAMING: [&str; 8] = [
    "content-length",
    "transfer-encoding",
    "connection",
    "keep-alive",
    "upgrade",
    "date",
    "te",
    "proxy-connection",
];

#[inline]
pub(crate) fn is_transports(name: &str) -> bool {
    FRAMING.iter().any(|framing| name.eq_ignore_ascii_case(framing))
}

/// Whether a field is a proxy's word on its client. CGI and its heirs read `_` in a name as `-`.
#[inline]
pub(crate) fn is_forwarding(name: &str) -> bool {
    let folded = || name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() });
    folded().take(12).eq(*b"x-forwarded-") || folded().eq(*b"x-real-ip") || folded().eq(*b"forwarded")
}

impl Headers {
    /// An empty list.
    pub const fn new() -> Self {
        Self { lines: Vec::new(), block: OnceLock::new() }
    }

    /// Adds a field after any others of that name.
    ///
    /// # Errors
    /// If the name is not a token, the value has a control character, or the field is one that ringloop
    /// writes itself: `Date`, `Content-Length`, and those about the connection, such as `Transfer-Encoding`.
    pub fn append(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        let value = value.as_ref();
        let problem = if name.is_empty() || !TOKEN.contains_all(name.as_bytes()) {
            "has a name that is not letters, digits and dashes"
        } else if !value.iter().all(|&byte| is_field_text(byte)) {
            "has a line break or another control character in its value"
        } else if is_transports(name) {
            "is one that ringloop writes itself"
        } else {
            self.push(name, value.trim_ascii());
            return Ok(());
        };
        Err(InvalidHeader { name: name.into(), problem })
    }

    pub(crate) fn from_parsed(fields: &[httparse::Header<'_>]) -> Self {
        let size = fields.iter().map(|field| field.name.len() + field.value.len() + 4).sum();
        let mut headers = Self::with_capacity(size);
        fields.iter().for_each(|field| headers.push(field.name, field.value));
        headers
    }

    /// Leaves out what is malformed, and what a recipient that merges trailers into the head could take
    /// for our word or for framing. `None` if nothing is left.
    pub(crate) fn from_trailers<'a>(fields: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Option<Self> {
        let mut trailers = Self::new();
        for (name, value) in fields.filter_map(|(name, value)| Some((str::from_utf8(name).ok()?, value))) {
            if !name.eq_ignore_ascii_case("host") && !is_forwarding(name) {
                let _refused = trailers.append(name, value);
            }
        }
        Some(trailers).filter(|trailers| !trailers.lines.is_empty())
    }

    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { lines: Vec::with_capacity(bytes), block: OnceLock::new() }
    }

    /// Adds a field that is known to be well formed.
    pub(crate) fn push(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.block.take();
        write_field(&mut self.lines, name, value.as_ref());
    }

    /// As [`Self::push`], for a value in parts.
    #[cfg(feature = "handlers")]
    pub(crate) fn push_parts<'a>(&mut self, name: &str, parts: impl IntoIterator<Item = &'a [u8]>) {
        self.block.take();
        self.lines.extend_from_slice(name.as_bytes());
        self.lines.extend_from_slice(b": ");
        parts.into_iter().for_each(|part| self.lines.extend_from_slice(part));
        self.lines.extend_from_slice(b"\r\n");
    }

    /// Removes every field of that name.
    pub fn remove(&mut self, name: &str) {
        if self.get(name).is_some() {
            let all = std::mem::take(self);
            all.iter()
                .filter(|field| !field.0.eq_ignore_ascii_case(name))
                .for_each(|(name, value)| self.push(name, value));
        }
    }

    /// The first value of that name, in any case.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|field| field.0.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let mut rest = &self.lines[..];
        std::iter::from_fn(move || {
            let line;
            (line, rest) = rest.split_at(memchr::memchr(b'\n', rest)? + 1);
            let colon = line.iter().position(|&byte| byte == b':')?;
            Some((str::from_utf8(&line[..colon]).ok()?, &line[colon + 2..line.len() - 2]))
        })
    }

    #[inline]
    pub(crate) fn write_block(&self, out: &mut Vec<u8>) {
        if !self.lines.is_empty() {
            self.iter().for_each(|(name, value)| super::h2::hpack::write_field(out, name, value));
        }
    }

    #[inline]
    pub(crate) fn as_block(&self) -> &[u8] {
        self.block.get().unwrap_or_else(|| {
            // Encoded outside the cell, so that another loop never waits for it.
            let mut block = Vec::new();
            self.write_block(&mut block);
            let block = block.into();
            self.block.get_or_init(|| block)
        })
    }

    pub(crate) fn as_lines(&self) -> &[u8] {
        &self.lines
    }
}

#[inline]
pub(crate) fn write_field(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    out.reserve(name.len() + value.len() + 4);
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

impl fmt::Debug for Headers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_map()
            .entries(self.iter().map(|(name, value)| (name, String::from_utf8_lossy(value))))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_become_a_second_field() {
        let mut headers = Headers::new();
        for (name, value) in [
            ("a", "x\r\nb: y"),
            ("a", "x\ny"),
            ("a", "\0"),
            ("a: b", "c"),
            ("", "c"),
            ("Content-Length", "1"),
        ] {
            assert!(headers.append(name, value).is_err(), "{name:?}: {value:?}");
        }
        headers.append("A", " é: 1\t2 ").unwrap();
        headers.append("b", "").unwrap();
        assert_eq!(Vec::from_iter(headers.iter()), [("A", "é: 1\t2".as_bytes()), ("b", b"")]);
    }
}
