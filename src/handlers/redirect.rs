//! Sends clients to another URL, with the rest of their path and their query.
//!
//! ```
//! use ringloop::handlers::redirect::Redirect;
//!
//! let mut moved = Redirect::new("https://example.com/new")?;
//! moved.strip_segments = 1;
//! assert_eq!(moved.location("/old/C%2B%2B?page=2"), "https://example.com/new/C%2B%2B?page=2");
//! let router = ringloop::http::Router::new().mount("/old", moved.into_route());
//! # std::io::Result::Ok(())
//! ```

use std::io;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::Loop;
use crate::http::{Method, Next, Request, Response, Route, StatusCode};

/// What a browser would not read as a part of a name. It takes a backslash for a slash.
const MISREAD_IN_PATH: &AsciiSet = &MISREAD_IN_QUERY.add(b'\\');
const MISREAD_IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'#');

/// A redirect. No request can make it name another host than its target does.
#[derive(Clone, Debug)]
pub struct Redirect {
    /// The target, up to its query.
    base: String,
    query: Option<String>,
    /// With its `#`, or empty.
    fragment: String,
    /// So many segments are taken off the start of a request's path.
    pub strip_segments: usize,
    /// Answer 302 or 307, instead of 301 or 308.
    pub temporary: bool,
    /// The `Cache-Control`: `no-cache` by default, so that a redirect can be taken back. Empty for none.
    pub cache_control: String,
}

impl Redirect {
    /// A permanent redirect to a URL, or to a path on the same host.
    ///
    /// # Errors
    /// If `target` is neither, or has no host where it needs one.
    pub fn new(target: &str) -> io::Result<Self> {
        let invalid = |problem| Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        let (url, fragment) = target.split_at(target.find('#').unwrap_or(target.len()));
        let (base, query) = url.split_once('?').map_or((url, None), |(base, query)| (base, Some(query)));
        let after_scheme =
            ["https://", "http://", "//", "/\\"].iter().find_map(|start| base.strip_prefix(start));
        if (after_scheme.is_none() && !base.starts_with('/'))
            || target.contains(|c: char| c.is_control() || c == ' ')
        {
            return invalid("a redirect starts with `https://`, `http://` or `/`, and has no blanks");
        }
        if after_scheme
            .is_some_and(|host| host.is_empty() || host.starts_with(['/', '\\', ':']) || host.ends_with('@'))
        {
            return invalid("a redirect to a URL must name its host, as in \"https://example.com\"");
        }
        Ok(Self {
            base: base.into(),
            query: query.map(Into::into),
            fragment: fragment.into(),
            strip_segments: 0,
            temporary: false,
            cache_control: "no-cache".into(),
        })
    }

    /// Returns where a request for `target`, a path and a query, is sent. Both keep their escapes, and the
    /// path its doubled slashes.
    pub fn location(&self, target: &str) -> String {
        let (path, query) =
            target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
        let rest = rest_of(path, self.strip_segments);
        let mut location =
            String::from(if rest.is_empty() { &self.base } else { self.base.trim_end_matches('/') });
        // At the very start, two slashes would begin a host.
        let doubled = rest.iter().rev().skip(1).rev().take_while(|name| name.is_empty()).count();
        for name in &rest[if location.is_empty() { doubled } else { 0 }..] {
            location.push('/');
            location.extend(utf8_percent_encode(name, MISREAD_IN_PATH));
        }
        let query = query.map(|query| utf8_percent_encode(query, MISREAD_IN_QUERY).to_string());
        let queries = [self.query.as_deref(), query.as_deref()].into_iter().flatten();
        for (query, mark) in queries.filter(|query| !query.is_empty()).zip(["?", "&"]) {
            location.extend([mark, query]);
        }
        location + &self.fragment
    }

    /// Answers a request.
    pub fn send(&self, lp: &mut Loop, request: &Request<'_>, mut response: Response) {
        // Clients repeat a POST as a GET after 301 and 302.
        let status = match (matches!(*request.method(), Method::GET | Method::HEAD), self.temporary) {
            (true, false) => StatusCode::MOVED_PERMANENTLY,
            (true, true) => StatusCode::FOUND,
            (false, false) => StatusCode::PERMANENT_REDIRECT,
            (false, true) => StatusCode::TEMPORARY_REDIRECT,
        };
        if !self.cache_control.is_empty() {
            response = response.header("Cache-Control", &self.cache_control);
        }
        response.status(status).header("Location", self.location(request.target())).send(lp, ());
    }

    /// Makes a route that answers every request with this redirect.
    pub fn into_route(self) -> Route {
        Route::new(Next::new(move |lp, request, response| self.send(lp, &request, response)))
            .with_escaped_slashes()
    }
}

/// The segments of `path` after the first `skipped` that have a name. Dots are resolved as the router
/// resolves them, so that the rest cannot climb out of the target.
fn rest_of(path: &str, skipped: usize) -> Vec<&str> {
    let is = |segment: &str, dots: &str| percent_decode_str(segment).eq(dots.bytes());
    let mut names = Vec::new();
    let mut ends_in_dots = false;
    for segment in path.split('/').skip(1) {
        let climbs = is(segment, "..");
        ends_in_dots = climbs || is(segment, ".");
        if climbs {
            while names.pop() == Some("") {}
        } else if !ends_in_dots {
            names.push(segment);
        }
    }
    if ends_in_dots {
        names.push("");
    }
    let mut ends = (1..=names.len()).filter(|&end| !names[end - 1].is_empty());
    let start = skipped.checked_sub(1).map_or(0, |last| ends.nth(last).unwrap_or(names.len()));
    names.split_off(start)
}
