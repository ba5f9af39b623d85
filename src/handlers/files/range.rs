//! The `Range` header (RFC 9110, 14).

use std::ops::Range;

use crate::http::{decimal, members};

/// A request for more ranges gets the whole.
const MAX_RANGES: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub enum Selection {
    Whole,
    Unsatisfiable,
    One(Range<u64>),
    Several(Vec<Range<u64>>),
}

/// What `header` selects of `length` bytes. A header that is invalid is ignored, and so is one that
/// asks for more bytes than there are by repeating itself.
pub fn select(header: &[u8], length: u64) -> Selection {
    let specs = header.split_at_checked(6).filter(|(unit, _)| unit.eq_ignore_ascii_case(b"bytes="));
    let Some((_, specs)) =
        specs.filter(|(_, specs)| length > 0 && (1..=MAX_RANGES).contains(&members(specs).count()))
    else {
        return Selection::Whole;
    };
    let (mut selection, mut total) = (Selection::Unsatisfiable, 0u128);
    for spec in members(specs) {
        let Some(range) = resolve(spec, length) else { return Selection::Whole };
        if !range.is_empty() {
            total += u128::from(range.end - range.start);
            selection = match selection {
                Selection::One(first) => Selection::Several(vec![first, range]),
                Selection::Several(mut ranges) => {
                    ranges.push(range);
                    Selection::Several(ranges)
                }
                _ => Selection::One(range),
            };
        }
    }
    if total > length.into() { Selection::Whole } else { selection }
}

/// Empty if it lies beyond the end, and `None` if it is no range.
fn resolve(spec: &[u8], length: u64) -> Option<Range<u64>> {
    let dash = memchr::memchr(b'-', spec)?;
    match (&spec[..dash], &spec[dash + 1..]) {
        (b"", suffix) => Some(length.saturating_sub(decimal(suffix)?)..length),
        (first, b"") => Some(decimal(first)?..length),
        (first, last) => {
            let (first, last) = (decimal(first)?, decimal(last)?);
            (first <= last).then(|| first..last.saturating_add(1).min(length))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Selection::*;
    use super::*;

    #[test]
    fn ranges_are_clamped_ignored_or_refused() {
        let cases = [
            ("bytes=0-0", One(0..1)),
            ("Bytes=90-", One(90..100)),
            ("bytes=-500", One(0..100)),
            ("bytes=5-99999999999999999999999", One(5..100)),
            ("bytes=200-300, ,10-19", One(10..20)),
            ("bytes=50-59,0-9,-1", Several(vec![50..60, 0..10, 99..100])),
            ("bytes=100-", Unsatisfiable),
            ("bytes=-0", Unsatisfiable),
            ("bytes=0-,0-", Whole),
            ("bytes=9-0", Whole),
            ("bytes=+1-2", Whole),
            ("bytes=", Whole),
            ("pages=1-2", Whole),
        ];
        for (header, expected) in cases {
            assert_eq!(select(header.as_bytes(), 100), expected, "{header}");
        }
        assert_eq!([select(b"bytes=0-", 0), select(b"bytes=0-1,1-", u64::MAX)], [Whole, Whole]);
        assert_eq!(select(format!("bytes={}", "0-0,".repeat(MAX_RANGES + 1)).as_bytes(), 100), Whole);
    }
}
