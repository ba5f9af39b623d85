//! Conditional requests (RFC 9110, 13).

use std::time::SystemTime;

use crate::http::members;

/// What identifies the current representation.
pub struct Validators<'a> {
    /// A strong tag, with its quotes.
    pub tag: &'a str,
    /// In whole seconds.
    pub modified: SystemTime,
    /// Whether that date stands for this version alone, so that a client which has it has these bytes.
    pub is_dated: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict<'a> {
    /// With the `Range` header, if there is one and it still applies.
    Proceed(Option<&'a [u8]>),
    NotModified,
    Failed,
}

/// Judges a GET or HEAD by its header fields, in the order of section 13.2.2.
///
/// A file that is rolled back gets an earlier date, so only an equal one gives a 304 or keeps a range.
pub fn evaluate<'a>(
    fields: impl Iterator<Item = (&'a str, &'a [u8])>,
    current: &Validators<'_>,
) -> Verdict<'a> {
    let (mut matched, mut none_matched) = (None, None);
    let (mut modified_since, mut unmodified_since, mut if_range, mut range) = (None, None, None, None);
    for (name, value) in fields {
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        if is("if-none-match") {
            *none_matched.get_or_insert(true) &= !lists(value, current.tag, true);
        } else if is("if-match") {
            *matched.get_or_insert(false) |= lists(value, current.tag, false);
        } else if is("if-modified-since") {
            modified_since = Some(value);
        } else if is("if-unmodified-since") {
            unmodified_since = Some(value);
        } else if is("if-range") {
            if_range = Some(value);
        } else if is("range") {
            range = Some(value);
        }
    }
    let unmodified_since = unmodified_since.filter(|_| matched.is_none()).and_then(date);
    let is_its_date = |date: Option<SystemTime>| current.is_dated && date == Some(current.modified);
    if matched == Some(false) || unmodified_since.is_some_and(|date| current.modified > date) {
        Verdict::Failed
    } else if !none_matched.unwrap_or_else(|| !is_its_date(modified_since.and_then(date))) {
        Verdict::NotModified
    } else {
        let applies = match if_range {
            Some(value) => value == current.tag.as_bytes() || is_its_date(date(value)),
            None => unmodified_since.is_none() || is_its_date(unmodified_since),
        };
        Verdict::Proceed(range.filter(|_| applies))
    }
}

/// Judges a request that would change or make a resource. `current` is `None` if there is none yet.
#[cfg(feature = "store")]
pub fn allows_change<'a>(
    mut fields: impl Iterator<Item = (&'a str, &'a [u8])>,
    current: Option<&Validators<'_>>,
) -> bool {
    match current {
        Some(current) => {
            let fields = fields.filter(|(name, _)| !name.eq_ignore_ascii_case("if-modified-since"));
            matches!(evaluate(fields, current), Verdict::Proceed(_))
        }
        None => !fields.any(|(name, _)| name.eq_ignore_ascii_case("if-match")),
    }
}

fn date(value: &[u8]) -> Option<SystemTime> {
    httpdate::parse_http_date(str::from_utf8(value).ok()?).ok()
}

/// Our tags have no commas or blanks, so a tag that is split at its own comma cannot match by accident.
fn lists(value: &[u8], tag: &str, weakly: bool) -> bool {
    let strong = |member| <[u8]>::strip_prefix(member, b"W/").filter(|_| weakly).unwrap_or(member);
    value == b"*" || members(value).any(|member| strong(member) == tag.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Verdict::*;
    use super::*;

    #[test]
    fn tags_come_before_dates_and_failures_before_both() {
        let current = Validators {
            tag: "\"t\"",
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(60),
            is_dated: true,
        };
        let later = "Thu, 01 Jan 1970 00:01:01 GMT";
        let (before, exact) = ("Thu, 01 Jan 1970 00:00:59 GMT", "Thu, 01 Jan 1970 00:01:00 GMT");
        let cases: [(&[(&str, &str)], _); 14] = [
            (&[("If-Modified-Since", later)], Proceed(None)),
            (&[("Range", "r"), ("If-Unmodified-Since", later)], Proceed(None)),
            (&[("Range", "r"), ("If-Unmodified-Since", exact)], Proceed(Some(b"r"))),
            (&[("If-None-Match", "\"a\", W/\"t\"")], NotModified),
            (&[("if-none-match", "\"t\""), ("If-None-Match", "\"a\"")], NotModified),
            (&[("If-None-Match", "\"a\""), ("If-Modified-Since", exact)], Proceed(None)),
            (&[("If-Modified-Since", exact)], NotModified),
            (&[("If-Modified-Since", "soon")], Proceed(None)),
            (&[("If-Match", "W/\"t\"")], Failed),
            (&[("If-Match", "*"), ("If-Unmodified-Since", before)], Proceed(None)),
            (&[("If-None-Match", "*"), ("If-Unmodified-Since", before)], Failed),
            (&[("Range", "r"), ("If-Range", "\"t\"")], Proceed(Some(b"r"))),
            (&[("Range", "r"), ("If-Range", exact)], Proceed(Some(b"r"))),
            (&[("Range", "r"), ("If-Range", "W/\"t\"")], Proceed(None)),
        ];
        for (fields, expected) in cases {
            let verdict = evaluate(fields.iter().map(|(name, value)| (*name, value.as_bytes())), &current);
            assert_eq!(verdict, expected, "{fields:?}");
        }
    }
}
