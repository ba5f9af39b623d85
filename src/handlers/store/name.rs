//! The names that clients may use in a store.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::refusal::Refusal;
use crate::http::{CleanPath, StatusCode};

/// The one name at the top that is not the clients'.
pub(super) const DRAFTS: &str = ".ringloop-drafts";
const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 64;

pub(super) fn is_reserved(path: CleanPath<'_>) -> bool {
    path.as_bytes()
        .split(|&byte| byte == b'/')
        .nth(1)
        .is_some_and(|top| top.eq_ignore_ascii_case(DRAFTS.as_bytes()))
}

/// A place in a volume.
pub(super) struct Name {
    /// Relative, and empty for the top.
    pub path: PathBuf,
    pub is_directory: bool,
}

impl Name {
    pub fn new(path: CleanPath<'_>) -> Result<Self, Refusal> {
        let bytes = path.as_bytes().strip_prefix(b"/").unwrap_or_default();
        let names = || bytes.split(|&byte| byte == b'/');
        if is_reserved(path) {
            return Err(Refusal::Client(StatusCode::FORBIDDEN, "that name is reserved"));
        } else if bytes.len() > MAX_PATH_BYTES
            || names().count() > MAX_DEPTH
            || names().any(|name| name.len() > MAX_NAME_BYTES)
        {
            return Err(Refusal::Client(
                StatusCode::URI_TOO_LONG,
                "a path has up to 1024 bytes and 64 names, each of up to 255",
            ));
        }
        let trimmed = bytes.trim_suffix(b"/");
        Ok(Self {
            path: OsStr::from_bytes(trimmed).into(),
            is_directory: bytes.is_empty() || trimmed != bytes,
        })
    }
}

/// Whether `name` is where Bazel keeps the result of an action, which names blobs and is no use without them.
pub(super) fn is_action_result(name: &Path) -> bool {
    name.parent().and_then(Path::file_name).is_some_and(|directory| directory == "ac")
}
