//! From the path of a URL to one spelling of it, on which routing and file look-up agree.

use std::error::Error;
use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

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

const RELATIVE: InvalidPath = InvalidPath("does not start with a slash");
const CLIMBS: InvalidPath = InvalidPath("climbs above the top");

impl<'a> CleanPath<'a> {
    /// Decodes `raw` once and resolves its segments. `scratch` holds the result if it differs from `raw`.
    ///
    /// # Errors
    /// For a broken escape, an escaped slash or NUL, or a `..` that climbs above the top.
    pub fn new(raw: &'a str, scratch: &'a mut Vec<u8>) -> Result<Self, InvalidPath> {
        let raw = raw.as_bytes();
        let segments = raw.strip_prefix(b"/").ok_or(RELATIVE)?;
        let needs_work = |(before, byte): (&u8, &u8)| {
            matches!(byte, b'%' | 0) | ((*before == b'/') & matches!(byte, b'/' | b'.'))
        };
        if !raw.iter().zip(segments).fold(false, |any, pair| any | needs_work(pair)) {
            return Ok(Self(raw));
        }
        scratch.clear();
        for segment in segments.split(|&byte| byte == b'/') {
            if scratch.last() != Some(&b'/') {
                scratch.push(b'/');
            }
            let start = scratch.len();
            decode(segment, scratch)?;
            if scratch[start..].contains(&b'/') {
                return Err(InvalidPath("has an escaped slash"));
            }
            match &scratch[start..] {
                b"." => scratch.truncate(start),
                b".." => {
                    let parent = scratch[..start - 1].iter().rposition(|&byte| byte == b'/');
                    scratch.truncate(parent.ok_or(CLIMBS)? + 1);
                }
                _ => {}
            }
        }
        Ok(Self(scratch))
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
        let segments = raw.as_bytes().strip_prefix(b"/").ok_or(RELATIVE)?;
        let has = |bytes: &[u8]| segments.iter().any(|byte| bytes.contains(byte));
        let (has_escapes, has_doubles) = (has(b"%\0"), raw.contains("//"));
        if !(has(b"%\0\\;") || has_doubles || raw.contains("/.")) {
            return Ok(Vec::new());
        }
        let decoded = |segment| {
            let mut bytes = Vec::new();
            decode(segment, &mut bytes).map(|()| bytes)
        };
        let mut texts = vec![Vec::new(); 1 + usize::from(has_escapes)];
        for segment in segments.split(|&byte| byte == b'/').map(decoded) {
            for byte in [None].into_iter().chain(segment?.into_iter().map(Some)) {
                match byte {
                    Some(b'/') => {
                        texts.iter_mut().zip([&b"%2F"[..], b"/"]).for_each(|(text, slash)| text.extend(slash))
                    }
                    byte => texts.iter_mut().for_each(|text| text.push(byte.unwrap_or(b'/'))),
                }
            }
        }
        // A URL parser takes what follows two slashes for a host.
        let is_slash = |byte: &u8| b"/\\".contains(byte);
        if segments.first().is_some_and(is_slash) {
            let after_host = texts[0].iter().copied().skip_while(is_slash).skip_while(|byte| !is_slash(byte));
            texts.push(std::iter::once(b'/').chain(after_host.skip(1)).collect());
        }
        // A server may tell these from their plain forms, and each way to do so moves where a `..` lands.
        let is_separator =
            |escape: &[u8]| [b"%2f", b"%3b", b"%5c"].iter().any(|known| escape.eq_ignore_ascii_case(*known));
        let mut names = texts.iter().flat_map(|text| text.split(|byte| is_slash(byte) || *byte == b';'));
        if segments.windows(3).any(is_separator) && names.any(|name| name == b"..") {
            return Err(InvalidPath("has both a `..` and an escaped separator"));
        }
        let habits = (0..16).map(|bits: u8| [1, 2, 4, 8].map(|bit| bits & bit != 0));
        let each = texts.iter().flat_map(|text| habits.clone().map(|habits| read_as(text, habits)));
        let mut readings = each.collect::<Result<Vec<_>, _>>()?;
        readings.sort_unstable();
        readings.dedup();
        Ok(readings)
    }

    #[cfg(feature = "handlers")]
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

#[cfg(feature = "handlers")]
pub(crate) struct OwnedPath(Box<[u8]>);

#[cfg(feature = "handlers")]
impl OwnedPath {
    pub fn as_path(&self) -> CleanPath<'_> {
        CleanPath(&self.0)
    }
}

fn read_as(
    text: &[u8],
    [backslashes, parameters, merges, resolves]: [bool; 4],
) -> Result<Vec<u8>, InvalidPath> {
    let mut path = Vec::with_capacity(text.len());
    for segment in text[1..].split(|&byte| byte == b'/' || (backslashes && byte == b'\\')) {
        match segment.split(|&byte| parameters && byte == b';').next().unwrap_or_default() {
            b"" if merges => {}
            b"." if resolves => {}
            b".." if resolves => path.truncate(memchr::memrchr(b'/', &path).ok_or(CLIMBS)?),
            name => path.extend(b"/".iter().chain(name)),
        }
    }
    Ok(path)
}

fn decode(segment: &[u8], out: &mut Vec<u8>) -> Result<(), InvalidPath> {
    let is_escape =
        |at: usize| segment.get(at + 1..at + 3).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit));
    if !memchr::memchr_iter(b'%', segment).all(is_escape) {
        return Err(InvalidPath("has a % without two hex digits"));
    }
    let start = out.len();
    out.extend(percent_decode(segment));
    match memchr::memchr(0, &out[start..]) {
        Some(_) => Err(InvalidPath("has a NUL")),
        None => Ok(()),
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
