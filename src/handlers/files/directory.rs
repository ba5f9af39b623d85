//! A directory to serve, and how.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use globset::{GlobBuilder, GlobSet};

use super::disk::Releases;
use crate::http::{CleanPath, Headers, StatusCode};

/// How a [`Directory`] is served. Paths and patterns are relative to it, and start with a slash.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Directories outside the root in which symbolic links may end.
    pub allow_links_to: Vec<PathBuf>,
    /// Files and directories that are never served or listed, by any link or spelling. One that is the root
    /// itself, or that holds the root, is left out: to name it as the root is deliberate.
    pub private: Vec<PathBuf>,
    /// Show a directory that has no `index.html` as a listing.
    pub list: bool,
    /// Answer a page request for a path that does not exist with `/index.html`.
    pub spa: bool,
    /// Patterns, such as `/assets/**`, for files that browsers may keep for a year without asking.
    pub immutable: Vec<String>,
    /// When the root is a link and is repointed, still find assets in the old target for this long.
    pub keep_previous: Duration,
    /// Answer `/about` with `/about.html`.
    pub extensionless: bool,
    /// Use precompressed siblings, and compress what gains by it. On by default.
    pub compress: bool,
    /// Media types by extension, in lower case and without the dot, before the built-in ones.
    pub types: HashMap<String, String>,
    /// Files to send as the body of a 403 or 404.
    pub error_pages: HashMap<StatusCode, String>,
    /// The `Cache-Control` of files that are not `immutable`: `no-cache` by default. If it is empty
    /// there is none, which leaves the field to a header policy.
    pub cache_control: String,
    /// Serve names that start with a dot. A listing still leaves them out.
    pub dot_names: bool,
    /// Serve pages and scripts as plain text, so that no page can load them and no visitor be misled.
    pub code_as_text: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            allow_links_to: Vec::new(),
            private: Vec::new(),
            list: false,
            spa: false,
            immutable: Vec::new(),
            keep_previous: Duration::ZERO,
            extensionless: false,
            compress: true,
            types: HashMap::new(),
            error_pages: HashMap::new(),
            cache_control: "no-cache".into(),
            dot_names: false,
            code_as_text: false,
        }
    }
}

/// A directory with its [`Options`]. Make it once and clone it for each loop, so that they share what
/// is cached of it.
#[derive(Clone)]
pub struct Directory(pub(super) Arc<Root>);

pub(super) struct Root {
    pub id: u64,
    /// Absolute. It is resolved for each look-up, so it can be a link that is repointed.
    pub path: PathBuf,
    pub options: Options,
    pub releases: Releases,
    /// Hashes of the path and of the private places, by which directories share what those lead to.
    pub path_hash: u64,
    pub private_hash: u64,
    /// Its files are only ever replaced whole, so their stamps can always be believed.
    pub is_store: bool,
    immutable: GlobSet,
}

impl Root {
    pub fn is_immutable(&self, name: &Path) -> bool {
        !self.immutable.is_empty() && self.immutable.is_match(name)
    }
}

impl Directory {
    /// Checks the options. The directory itself is not looked at, and need not exist yet.
    pub fn new(path: impl Into<PathBuf>, options: Options) -> io::Result<Self> {
        Self::with_kind(path.into(), options, false)
    }

    /// As [`new`](Self::new), for a directory whose files are only ever replaced whole.
    #[cfg(feature = "store")]
    pub(in crate::handlers) fn of_store(path: PathBuf, options: Options) -> io::Result<Self> {
        Self::with_kind(path, options, true)
    }

    fn with_kind(path: PathBuf, mut options: Options, is_store: bool) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let invalid = |problem: String| io::Error::new(io::ErrorKind::InvalidInput, problem);
        let mut immutable = GlobSet::builder();
        for pattern in &options.immutable {
            let glob = GlobBuilder::new(pattern.trim_start_matches('/')).literal_separator(true).build();
            immutable.add(glob.map_err(|error| invalid(error.to_string()))?);
        }
        let immutable = immutable.build().map_err(|error| invalid(error.to_string()))?;
        let values = options.types.values().map(|value| ("Content-Type", value));
        for (name, value) in values.chain([("Cache-Control", &options.cache_control)]) {
            Headers::new().append(name, value).map_err(|error| invalid(error.to_string()))?;
        }
        for (status, page) in &options.error_pages {
            if !matches!(*status, StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) {
                return Err(invalid(format!(
                    "a directory has error pages for 403 and 404, not {}",
                    status.as_u16()
                )));
            }
            CleanPath::new(page, &mut Vec::new())
                .map_err(|error| invalid(format!("the error page {page:?}: {error}")))?;
        }
        for place in options.allow_links_to.iter_mut().chain(&mut options.private) {
            *place = std::path::absolute(&place)?;
        }
        let path = std::path::absolute(path)?;
        let hasher = foldhash::quality::FixedState::default();
        Ok(Self(Arc::new(Root {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            path_hash: hasher.hash_one(&path),
            private_hash: hasher.hash_one(&options.private),
            path,
            options,
            releases: Releases::default(),
            is_store,
            immutable,
        })))
    }
}

/// Returns a clean path, which starts with a slash, as a name below the root.
pub(super) fn relative(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(&path[1..]))
}

/// Whether a name below the root is one that is never served or listed.
pub(super) fn is_hidden(name: &[u8]) -> bool {
    name.starts_with(b".") && name != b".well-known"
}

#[inline]
pub(super) fn has_hidden_name(path: &[u8]) -> bool {
    let name_at = |dot: usize| path[dot..].split(|&byte| byte == b'/').next().unwrap_or_default();
    memchr::memchr_iter(b'.', path).any(|dot| path[..dot].ends_with(b"/") && is_hidden(name_at(dot)))
}
