//! One form of a file, plain or coded, with the header fields that describe it.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::coding::Coding;
use super::directory::Root;
use super::media::MediaType;
use super::tag::Fingerprint;
use crate::http::{Headers, StatusCode};

/// Reproducible builds give every version one early date: 1970, 1980 for zip's sake, or npm's 1985.
const YEAR_2000: Duration = Duration::from_secs(946_684_800);

/// Filesystems take their time from a clock that is behind by up to a tick.
const CLOCK_LAG: Duration = Duration::from_millis(20);

/// Why a file is wanted, which decides its header fields.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Asked,
    /// The page of a single-page app, in place of a path that does not exist.
    Shell,
    ErrorPage(StatusCode),
    Listing,
}

pub(super) struct Representation {
    pub headers: Headers,
    /// Those of the headers that a 304 repeats.
    pub validators: Headers,
    pub tag: Box<str>,
    /// In whole seconds.
    pub modified: SystemTime,
    /// Whether `modified` is sent, and so stands for this version alone.
    pub is_dated: bool,
    pub length: u64,
    pub coding: Option<Coding>,
}

/// What is known of a form's bytes.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub fingerprint: Fingerprint,
    pub length: u64,
    pub coding: Option<Coding>,
    /// The plain file's first bytes are UTF-8.
    pub is_utf8: bool,
}

/// What is known of a file before it is read.
pub(super) struct Subject<'a> {
    pub root: &'a Root,
    pub role: Role,
    /// The name that was looked for below the root.
    pub name: &'a Path,
    pub media: MediaType<'a>,
    /// It has, or could have, a coded form.
    pub varies: bool,
    pub modified: SystemTime,
}

impl Subject<'_> {
    /// Returns how long it is until no further write can have the same date, if that is still to come.
    pub fn time_until_dated(&self) -> Option<Duration> {
        let second_ends = self.whole_seconds() + Duration::from_secs(1) + CLOCK_LAG;
        second_ends.duration_since(SystemTime::now()).ok()
    }

    fn whole_seconds(&self) -> SystemTime {
        let since_1970 = self.modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        SystemTime::UNIX_EPOCH + Duration::from_secs(since_1970.as_secs())
    }

    /// With `has_false_date`, the file is known to have been written to without a new date.
    pub fn describe(
        &self,
        Facts { fingerprint, length, coding, is_utf8 }: Facts,
        has_false_date: bool,
    ) -> Representation {
        let tag = fingerprint.tag();
        let modified = self.whole_seconds();
        let is_error_page = matches!(self.role, Role::ErrorPage(_));
        let is_dated = modified >= SystemTime::UNIX_EPOCH + YEAR_2000
            && self.time_until_dated().is_none()
            && !has_false_date;

        let validators = self.validators(&tag);
        let mut headers = Headers::with_capacity(validators.byte_len() + 160);
        headers.extend(&validators);
        let charset: &[u8] = if is_utf8 && self.media.takes_charset() { b"; charset=utf-8" } else { b"" };
        headers.append_parts("Content-Type", [self.media.as_str().as_bytes(), charset]).expect(CHECKED);
        add(&mut headers, "X-Content-Type-Options", "nosniff");
        if is_dated && !is_error_page {
            let mut date = [0; 29];
            write!(&mut date[..], "{}", httpdate::HttpDate::from(modified)).expect("a date has 29 bytes");
            add(&mut headers, "Last-Modified", date);
        }
        // A range is always of the plain file, so a client must not take one for a part of a coded form.
        match coding {
            Some(coding) => add(&mut headers, "Content-Encoding", coding.name()),
            None if is_error_page => {}
            None => add(&mut headers, "Accept-Ranges", "bytes"),
        }
        Representation { headers, validators, tag, modified, is_dated, length, coding }
    }

    fn validators(&self, tag: &str) -> Headers {
        let cache_control = match self.role {
            Role::Asked if self.root.is_immutable(self.name) => "max-age=31536000, immutable",
            Role::Asked | Role::Listing => &self.root.options.cache_control,
            Role::Shell => "no-cache",
            Role::ErrorPage(_) => "no-store",
        };
        let mut headers = Headers::with_capacity(96);
        if !matches!(self.role, Role::ErrorPage(_)) {
            add(&mut headers, "ETag", tag);
        }
        if !cache_control.is_empty() {
            add(&mut headers, "Cache-Control", cache_control);
        }
        if self.varies {
            add(&mut headers, "Vary", "Accept-Encoding");
        }
        if self.role == Role::Shell {
            add(&mut headers, "Vary", "Accept, Sec-Fetch-Dest");
        }
        headers
    }
}

const CHECKED: &str = "the value is ours, or was checked with the directory's options";

fn add(headers: &mut Headers, name: &str, value: impl AsRef<[u8]>) {
    headers.append(name, value).expect(CHECKED);
}
