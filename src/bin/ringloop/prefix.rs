//! The key of a route: a prefix of the path.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ringloop::http::CleanPath;

use crate::config::{At, Review};

/// A decoded path without a final slash. A prefix sorts before those that it encloses.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix(Box<[u8]>);

impl Borrow<[u8]> for Prefix {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl Prefix {
    pub fn plan(review: &mut Review<'_>, key: &At<String>) -> io::Result<Self> {
        const PLAIN: &str = "a route is a plain prefix, and takes all that is below it";
        if key.contains(['*', '?']) {
            return Err(review.error(key, format!("{PLAIN}; leave out `*` and `?`")));
        } else if key.starts_with(['~', '=', '^', '@']) {
            return Err(review.error(key, format!("{PLAIN}; it must start with a slash")));
        } else if key.ends_with('$') || key.contains(['|', '{', '\\']) || key.contains("/:") {
            review.object(key, format!("{PLAIN}, so {} is no pattern; write only its fixed start", **key))?;
        }
        Self::of(key).map_err(|error| review.error(key, error))
    }

    /// The whole of a path that is written as in a URL.
    pub fn of(path: &str) -> Result<Self, ringloop::http::InvalidPath> {
        Ok(Self(CleanPath::new(path, &mut Vec::new())?.as_bytes().trim_suffix(b"/").into()))
    }

    /// The number of its segments.
    pub fn depth(&self) -> usize {
        memchr::memchr_iter(b'/', &self.0).count()
    }

    /// The entries of `table` for this prefix and for those that enclose it, the nearest first.
    pub fn and_enclosing<'a, T>(
        &self,
        table: &'a BTreeMap<Self, T>,
    ) -> impl Iterator<Item = (&'a Self, &'a T)> {
        let ends = [self.0.len()].into_iter().chain(memchr::memrchr_iter(b'/', &self.0));
        ends.filter_map(|end| table.get_key_value(&self.0[..end]))
    }

    /// What this prefix adds to one that encloses it, as a relative path.
    pub fn below(&self, enclosing: &Self) -> &Path {
        Path::new(OsStr::from_bytes(self.0[enclosing.0.len()..].trim_prefix(b"/")))
    }
}
