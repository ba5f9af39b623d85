//! Header fields to send, checked as they are added and kept as HTTP/1.1 writes them.

use std::error::Error;
use std::fmt;
use std::sync::OnceLock;

use super::text::{TOKEN, is_field_value};

/// A list of header fields. No name or value in it can break out of its line.
#[derive(Clone, Default)]
pub struct Headers {
    lines: Vec<u8>,
    names: NameSet,
    /// Fields that were received may be about the framing or the connection.
    may_have_transports: bool,
    /// The same for HTTP/2, once that has been asked for.
    block: OnceLock<Box<[u8]>>,
}

/// A set of field names that may claim to have one which it has not, but never the reverse.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct NameSet(u64);

impl NameSet {
    #[inline]
    pub const fn of(name: &str) -> Self {
        let [first, .., last] = *name.as_bytes() else { return Self(1) };
        let hash = name.len() * 11 + (first | 0x20) as usize * 5 + (last | 0x20) as usize;
        Self(1 << (hash % 64))
    }

    #[inline]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub const fn may_overlap(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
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

/// Whether a field describes the connection or the framing, or is `Date`. [`Headers::append`] refuses those.
#[inline]
pub fn is_transports(name: &str) -> bool {
    FRAMING.iter().any(|framing| name.eq_ignore_ascii_case(framing))
}

/// Whether a field is a proxy's word on its client. CGI and its heirs read `_` in a name as `-`.
#[inline]
pub fn is_forwarding(name: &str) -> bool {
    let folded = || name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() });
    folded().take(12).eq(*b"x-forwarded-") || folded().eq(*b"x-real-ip") || folded().eq(*b"forwarded")
}

impl Headers {
    /// An empty list.
    pub const fn new() -> Self {
        Self { lines: Vec::new(), names: NameSet(0), may_have_transports: false, block: OnceLock::new() }
    }

    /// Adds a field after any others of that name.
    ///
    /// # Errors
    /// If the name is not a token, the value has a control character, or the field is one that ringloop
    /// writes itself: `Date`, `Content-Length`, and those about the connection, such as `Transfer-Encoding`.
    pub fn append(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        let value = value.as_ref();
        let blanks = value.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
        self.append_parts(name, [&value[blanks..]])
    }

    /// As [`append`](Self::append), for a value that is the concatenation of `parts`.
    // Inlined, so that the checks of a constant name cost nothing.
    #[inline(always)]
    pub fn append_parts<'a>(
        &mut self,
        name: &str,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<(), InvalidHeader> {
        let refuse = |problem| Err(InvalidHeader { name: name.into(), problem });
        if name.is_empty() || !TOKEN.contains_all(name.as_bytes()) {
            return refuse("has a name that is not letters, digits and dashes");
        } else if is_transports(name) {
            return refuse("is one that ringloop writes itself");
        }
        let line_start = self.lines.len();
        self.lines.extend_from_slice(name.as_bytes());
        self.lines.extend_from_slice(b": ");
        let value_start = self.lines.len();
        parts.into_iter().for_each(|part| self.lines.extend_from_slice(part));
        let value = &self.lines[value_start..];
        if !is_field_value(value) {
            self.lines.truncate(line_start);
            return refuse("has a line break or another control character in its value");
        }
        self.lines.truncate(value_start + value.trim_ascii_end().len());
        self.lines.extend_from_slice(b"\r\n");
        self.note(name);
        Ok(())
    }

    /// As [`append`](Self::append), in place of any fields of that name.
    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        let mut field = Self::new();
        field.append(name, value)?;
        self.remove(name);
        self.extend(&field);
        Ok(())
    }

    /// Adds all the fields of `other`.
    pub fn extend(&mut self, other: &Self) {
        self.block.take();
        self.names = self.names.union(other.names);
        self.may_have_transports |= other.may_have_transports;
        self.lines.extend_from_slice(&other.lines);
    }

    #[inline]
    fn note(&mut self, name: &str) {
        self.block.take();
        self.names = self.names.union(NameSet::of(name));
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

    /// Makes an empty list with room for so many [bytes](Self::byte_len).
    pub fn with_capacity(bytes: usize) -> Self {
        Self { lines: Vec::with_capacity(bytes), ..Self::new() }
    }

    /// Adds a field that is known to be well formed.
    pub(crate) fn push(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.note(name);
        self.may_have_transports |= is_transports(name);
        write_field(&mut self.lines, name, value.as_ref());
    }

    /// Removes every field of that name.
    pub fn remove(&mut self, name: &str) {
        if self.get(name).is_some() {
            self.retain(|own, _| !own.eq_ignore_ascii_case(name));
        }
    }

    /// Removes the fields for which `keep` is false, in place.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &[u8]) -> bool) {
        self.block.take();
        let mut kept_bytes = 0;
        let mut start = 0;
        let mut keeps_transports = false;
        while let Some((name, value, length)) = first_field(&self.lines[start..]) {
            if keep(name, value) {
                keeps_transports |= self.may_have_transports && is_transports(name);
                self.lines.copy_within(start..start + length, kept_bytes);
                kept_bytes += length;
            }
            start += length;
        }
        self.lines.truncate(kept_bytes);
        self.may_have_transports = keeps_transports;
    }

    #[inline]
    pub(crate) fn may_have_transports(&self) -> bool {
        self.may_have_transports
    }

    /// Makes received fields fit to be sent on.
    pub(crate) fn remove_transports(&mut self) {
        if self.may_have_transports {
            self.retain(|name, _| !is_transports(name));
        }
    }

    /// The first value of that name, in any case.
    #[inline]
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.values(name).next()
    }

    /// Returns each value of that name, in any case.
    #[inline]
    pub fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let mut rest = if self.names.may_overlap(NameSet::of(name)) { &self.lines[..] } else { &[] };
        std::iter::from_fn(move || {
            while !rest.is_empty() {
                let line;
                (line, rest) = rest.split_at(memchr::memchr(b'\n', rest)? + 1);
                if line.get(name.len()) == Some(&b':')
                    && line[..name.len()].eq_ignore_ascii_case(name.as_bytes())
                {
                    return line.get(name.len() + 2..line.len() - 2);
                }
            }
            None
        })
    }

    /// Whether there are no fields.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Returns the size of the fields as HTTP/1.1 writes them.
    pub fn byte_len(&self) -> usize {
        self.lines.len()
    }

    #[inline]
    pub(crate) fn names(&self) -> NameSet {
        self.names
    }

    /// The names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        fields(&self.lines)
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

/// Returns the name and the value in the first of `lines`, and that line's length.
#[inline]
fn first_field(lines: &[u8]) -> Option<(&str, &[u8], usize)> {
    let line = &lines[..=memchr::memchr(b'\n', lines)?];
    let colon = line.iter().position(|&byte| byte == b':')?;
    Some((str::from_utf8(&line[..colon]).ok()?, &line[colon + 2..line.len() - 2], line.len()))
}

fn fields(mut lines: &[u8]) -> impl Iterator<Item = (&str, &[u8])> {
    std::iter::from_fn(move || {
        let (name, value, length) = first_field(lines)?;
        lines = &lines[length..];
        Some((name, value))
    })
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
