//! From the path of a URL to one spelling of it, on which routing and file look-up agree.

use std::error::Error;
use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

/// A decoded path with no `.`, `..` or empty segment and no NUL, so it cannot lead out of a directory.
///
/// It starts with a slash, unless [`strip_prefix`](Self::strip_prefix) has left it empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanPath<'a>(&'a [u8]);

/// Why the path of a URL names nothing. The answer to it is a 400.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidPath(&'static str);

impl fmt::Display for InvalidPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the path {}", self.0)
    }
}

impl Error for InvalidPath {}

impl InvalidPath {
    /// Whether the path has a `%2F`, which can be a part of an application's URL but never of a file's name.
    pub fn is_escaped_slash(self) -> bool {
        self == ESCAPED_SLASH
    }
}

const RELATIVE: InvalidPath = InvalidPath("does not start with a slash");
const CLIMBS: InvalidPath = InvalidPath("climbs above the top");
const ESCAPED_SLASH: InvalidPath = InvalidPath("has an escaped slash");
const BROKEN_ESCAPE: InvalidPath = InvalidPath("has a % without two hex digits");
const NUL: InvalidPath = InvalidPath("has a NUL");

impl<'a> CleanPath<'a> {
    /// Decodes `raw` once and resolves its segments. `scratch` holds the result if it differs from `raw`.
    ///
    /// # Errors
    /// For a broken escape, an escaped slash or NUL, or a `..` that climbs above the top.
    #[inline]
    pub fn new(raw: &'a str, scratch: &'a mut Vec<u8>) -> Result<Self, InvalidPath> {
        let bytes = raw.as_bytes();
        if bytes.starts_with(b"/") && !has_pair(bytes, |before, byte| is_coded(byte) | is_odd(before, byte)) {
            return Ok(Self(bytes));
        }
        match Self::with_escaped_slashes(raw, scratch)? {
            (_, true) => Err(ESCAPED_SLASH),
            (path, false) => Ok(path),
        }
    }

    /// As [`new`](Self::new), but an escaped slash stays in its segment as `%2F`. Also returns whether there is one.
    pub(crate) fn with_escaped_slashes(
        raw: &str,
        scratch: &'a mut Vec<u8>,
    ) -> Result<(Self, bool), InvalidPath> {
        let escaped = decode(raw, b"%2F", scratch)?;
        if has_pair(scratch, is_odd) {
            resolve(scratch)?;
        }
        Ok((Self(scratch), escaped.slash))
    }

    /// Every way in which servers are known to read `raw`, decoded; none if they all agree. A request that is
    /// passed on as it came is routed safely only if all of them take the same route.
    ///
    /// Servers differ in whether they resolve `.` and `..`, merge doubled slashes, drop what follows a `;` in
    /// a segment, and take a backslash or an escaped slash for a slash.
    ///
    /// # Errors
    /// For a broken escape, a NUL, or a `..` that climbs above the top or stands with an escaped separator.
    pub fn readings(raw: &str) -> Result<Vec<Vec<u8>>, InvalidPath> {
        Self::starts_of_readings(raw, usize::MAX)
    }

    /// As [`readings`](Self::readings), but each may end anywhere after its first `wanted_bytes`.
    pub(crate) fn starts_of_readings(raw: &str, wanted_bytes: usize) -> Result<Vec<Vec<u8>>, InvalidPath> {
        let is_unclear =
            |before, byte| is_coded(byte) | is_odd(before, byte) | (byte == b'\\') | (byte == b';');
        if raw.starts_with('/') && !has_pair(raw.as_bytes(), is_unclear) {
            return Ok(Vec::new());
        }
        let mut text = Vec::new();
        let escaped = decode(raw, b"%2F", &mut text)?;
        let mut texts = vec![text];
        if escaped.slash {
            decode(raw, b"/", texts.push_mut(Vec::new()))?;
        }
        // A URL parser takes what follows two slashes for a host.
        let with_host = texts.iter().filter(|text| matches!(text.get(1), Some(b'/' | b'\\')));
        texts.extend(Vec::from_iter(with_host.map(|text| after_host(text))));
        let climbs = texts.iter().any(|text| has_parent_segment(text));
        // A server may tell these from their plain forms, and each way to do so moves where a `..` lands.
        if climbs && escaped.separator {
            return Err(InvalidPath("has both a `..` and an escaped separator"));
        }
        // Only a `..` lets the end of a path change its start.
        let wanted_bytes = if climbs { usize::MAX } else { wanted_bytes };
        let mut readings = Vec::new();
        for text in &texts {
            for habits in Habits::that_matter(text) {
                let reading = habits.read(text, wanted_bytes)?;
                if !readings.contains(&reading) {
                    readings.push(reading);
                }
            }
        }
        readings.sort_unstable();
        Ok(readings)
    }

    pub(crate) fn to_owned(self) -> OwnedPath {
        OwnedPath(self.0.into())
    }

    /// The decoded bytes, which need not be UTF-8.
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// What follows `prefix`, if the path starts with those whole segments. `prefix` has no final slash.
    pub fn strip_prefix(self, prefix: &[u8]) -> Option<Self> {
        // An empty slice points nowhere, and a vectorised comparison with it takes a slow path in the CPU.
        if prefix.is_empty() {
            return Some(self);
        }
        self.0.strip_prefix(prefix).filter(|rest| matches!(rest.first(), None | Some(b'/'))).map(Self)
    }
}

pub(crate) struct OwnedPath(Box<[u8]>);

impl OwnedPath {
    pub fn as_path(&self) -> CleanPath<'_> {
        CleanPath(&self.0)
    }
}

/// Whether `holds` for any two neighbours. It has no early exit, so that it compiles to vector instructions.
#[inline(always)]
fn has_pair(text: &[u8], holds: impl Fn(u8, u8) -> bool) -> bool {
    let later = text.get(1..).unwrap_or_default();
    text.iter().zip(later).fold(false, |any, (&before, &byte)| any | holds(before, byte))
}

/// Whether decoding would change or refuse the byte.
#[inline(always)]
fn is_coded(byte: u8) -> bool {
    (byte == b'%') | (byte == 0)
}

/// Whether two bytes start a segment that may be empty, `.` or `..`.
#[inline(always)]
fn is_odd(before: u8, byte: u8) -> bool {
    (before == b'/') & ((byte == b'/') | (byte == b'.'))
}

#[inline(always)]
fn is_separator(byte: u8) -> bool {
    (byte == b'/') | (byte == b'\\') | (byte == b';')
}

fn has_parent_segment(text: &[u8]) -> bool {
    has_pair(text, |before, byte| (before == b'.') & (byte == b'.'))
        && text.split(|&byte| is_separator(byte)).any(|name| name == b"..")
}

/// The path that is left of `text` if its first name is a host.
fn after_host(text: &[u8]) -> Vec<u8> {
    let slashes = text.iter().take_while(|byte| b"/\\".contains(byte)).count();
    let host = &text[slashes..];
    let rest = memchr::memchr2(b'/', b'\\', host).map_or(&[][..], |end| &host[end + 1..]);
    [b"/", rest].concat()
}

/// What a path had in escaped form.
#[derive(Default)]
struct Escaped {
    slash: bool,
    /// A slash, a backslash or a semicolon.
    separator: bool,
}

/// Replaces `out` with the decoded `raw`, in which each escaped slash becomes `slash`.
fn decode(raw: &str, slash: &[u8], out: &mut Vec<u8>) -> Result<Escaped, InvalidPath> {
    let mut rest = raw.as_bytes();
    let mut escaped = Escaped::default();
    rest.starts_with(b"/").ok_or(RELATIVE)?;
    out.clear();
    out.reserve(rest.len());
    let digit = |byte: u8| char::from(byte).to_digit(16).ok_or(BROKEN_ESCAPE);
    loop {
        match *rest {
            [] => return Ok(escaped),
            [0, ..] | [b'%', b'0', b'0', ..] => return Err(NUL),
            [b'%', high, low, ref after @ ..] => {
                let byte = (digit(high)? << 4 | digit(low)?) as u8;
                escaped.separator |= is_separator(byte);
                if byte == b'/' {
                    escaped.slash = true;
                    out.extend_from_slice(slash);
                } else {
                    out.push(byte);
                }
                rest = after;
            }
            [b'%', ..] => return Err(BROKEN_ESCAPE),
            _ => {
                let (plain, after) = rest.split_at(memchr::memchr2(b'%', 0, rest).unwrap_or(rest.len()));
                out.extend_from_slice(plain);
                rest = after;
            }
        }
    }
}

/// Takes the empty, `.` and `..` segments out of a decoded path. If the last is one, a final slash remains.
fn resolve(path: &mut Vec<u8>) -> Result<(), InvalidPath> {
    let mut kept = 0;
    let mut start = 0;
    let mut is_directory = false;
    while start < path.len() {
        let end = start + 1 + path[start + 1..].iter().take_while(|&&byte| byte != b'/').count();
        is_directory = true;
        match &path[start + 1..end] {
            b"" | b"." => {}
            b".." => kept = memchr::memrchr(b'/', &path[..kept]).ok_or(CLIMBS)?,
            _ => {
                if kept != start {
                    path.copy_within(start..end, kept);
                }
                kept += end - start;
                is_directory = false;
            }
        }
        start = end;
    }
    path.truncate(kept);
    if is_directory {
        path.push(b'/');
    }
    Ok(())
}

/// One server's way of reading a decoded path, as a set of bits.
#[derive(Clone, Copy)]
struct Habits(u8);

impl Habits {
    const SPLITS_AT_BACKSLASHES: u8 = 1;
    const DROPS_PARAMETERS: u8 = 2;
    const MERGES_SLASHES: u8 = 4;
    const RESOLVES_DOTS: u8 = 8;

    /// Every combination of the habits that could change `text`.
    fn that_matter(text: &[u8]) -> impl Iterator<Item = Self> + use<> {
        let has_empty_segment = text.last().is_some_and(|&last| is_separator(last))
            || has_pair(text, |before, byte| is_separator(before) & is_separator(byte));
        let has_dot_name = has_pair(text, |before, byte| is_separator(before) & (byte == b'.'));
        let matter = [
            (Self::SPLITS_AT_BACKSLASHES, memchr::memchr(b'\\', text).is_some()),
            (Self::DROPS_PARAMETERS, memchr::memchr(b';', text).is_some()),
            (Self::MERGES_SLASHES, has_empty_segment),
            (Self::RESOLVES_DOTS, has_dot_name),
        ];
        let mask: u8 = matter.iter().filter(|(_, matters)| *matters).map(|(habit, _)| habit).sum();
        (0..=mask).filter(move |bits| bits & !mask == 0).map(Self)
    }

    fn has(self, habit: u8) -> bool {
        self.0 & habit != 0
    }

    /// Reads `text`, until more than `wanted_bytes` are known.
    fn read(self, text: &[u8], wanted_bytes: usize) -> Result<Vec<u8>, InvalidPath> {
        let other_slash = if self.has(Self::SPLITS_AT_BACKSLASHES) { b'\\' } else { b'/' };
        let ends = memchr::memchr2_iter(b'/', other_slash, text).skip(1).chain([text.len()]);
        let mut path = Vec::new();
        let mut start = 1;
        for end in ends {
            let mut name = &text[start..end];
            start = end + 1;
            if self.has(Self::DROPS_PARAMETERS) {
                name = &name[..memchr::memchr(b';', name).unwrap_or(name.len())];
            }
            match name {
                b"" if self.has(Self::MERGES_SLASHES) => {}
                b"." if self.has(Self::RESOLVES_DOTS) => {}
                b".." if self.has(Self::RESOLVES_DOTS) => {
                    path.truncate(memchr::memrchr(b'/', &path).ok_or(CLIMBS)?)
                }
                _ => {
                    path.push(b'/');
                    path.extend_from_slice(&name[..name.len().min(wanted_bytes)]);
                }
            }
            if path.len() > wanted_bytes {
                break;
            }
        }
        Ok(path)
    }
}

/// Writes the path as it stands in a URL.
impl fmt::Display for CleanPath<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ESCAPED: &AsciiSet = &PLAIN
            .remove(b':')
            .remove(b'@')
            .remove(b',')
            .remove(b'+')
            .remove(b'=')
            .remove(b';')
            .remove(b'!')
            .remove(b'$')
            .remove(b'&')
            .remove(b'\'')
            .remove(b'(')
            .remove(b')')
            .remove(b'*');
        percent_encode(self.0, ESCAPED).fmt(formatter)
    }
}

/// Escapes all but slashes and the characters that mean nothing in a URL, a header or a page.
pub const PLAIN: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn clean(raw: &str) -> Option<Vec<u8>> {
        CleanPath::new(raw, &mut Vec::new()).ok().map(|path| path.0.to_vec())
    }

    #[test]
    fn segments_resolve_as_in_rfc_3986() {
        let cases =
            [("/a//b", "/a/b"), ("/a/./b/../c", "/a/c"), ("/a/%2e%2E", "/"), ("/a/.", "/a/"), ("//", "/")];
        for (raw, expected) in
            cases.into_iter().chain([("/%2541+", "/%41+"), ("/a/...", "/a/..."), ("/.a/", "/.a/")])
        {
            assert_eq!(clean(raw).as_deref(), Some(expected.as_bytes()), "{raw}");
        }
        for raw in ["", "a", "/..", "/a/../..", "/a%2fb", "/a%00", "/a\0", "/%", "/%4", "/%zz"] {
            assert_eq!(clean(raw), None, "{raw}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(4000))]

        #[test]
        fn the_readings_are_those_of_every_habit(raw in r"/(/|\.|\.\.|a|bc|%2e|%2f|%3b|%20|;|\\){0,12}", wanted in 0..9usize) {
            let Ok(readings) = CleanPath::readings(&raw) else { return Ok(()) };
            let mut text = Vec::new();
            decode(&raw, b"%2F", &mut text).unwrap();
            for habits in (0..16).map(Habits).filter(|_| !readings.is_empty()) {
                prop_assert!(readings.contains(&habits.read(&text, usize::MAX).unwrap()));
            }
            let starts = |readings: Vec<Vec<u8>>| {
                BTreeSet::from_iter(readings.iter().map(|reading| reading[..reading.len().min(wanted + 1)].to_vec()))
            };
            prop_assert_eq!(starts(CleanPath::starts_of_readings(&raw, wanted).unwrap()), starts(readings));
        }

        #[test]
        fn a_clean_path_has_only_plain_segments(raw in r"/(/|\.|\.\.|a|%2e|%2E|%2f|%25|%00|%ff|%|\\){0,12}") {
            if let Some(path) = clean(&raw) {
                let segments: Vec<_> = path.trim_suffix(b"/").split(|&byte| byte == b'/').collect();
                prop_assert!(segments[0].is_empty() && !path.contains(&0));
                prop_assert!(segments[1..].iter().all(|segment| !matches!(*segment, b"" | b"." | b"..")));
                prop_assert_eq!(clean(&CleanPath(&path).to_string()), Some(path));
            }
        }
    }
}
