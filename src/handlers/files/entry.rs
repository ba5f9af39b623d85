//! What a look-up found, in the form in which it is cached and answered from.

use std::path::PathBuf;
use std::time::SystemTime;

use super::coding::{Accepted, Coding};
use super::disk::Stamp;
use crate::http::{Headers, StatusCode};

/// All that a look-up depends on, besides the path and the disk.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub root: u64,
    pub role: Role,
    pub accepted: Accepted,
}

/// Why a file is wanted, which decides its headers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Asked,
    /// The page of a single-page app, in place of a path that does not exist.
    Shell,
    ErrorPage(StatusCode),
    Listing,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub hash: u64,
    pub variant: Variant,
    pub path: Box<[u8]>,
}

#[expect(clippy::large_enum_variant, reason = "a box would be one more cache miss on every hit")]
pub(super) enum Found {
    File(Form),
    /// The path lacks its final slash.
    Directory,
    /// A directory without an index, where those are listed.
    Unindexed,
    /// One page of it.
    Listing(bytes::Bytes),
    Missing,
    Forbidden,
}

/// One representation of a file.
#[derive(Clone)]
pub(super) struct Form {
    pub headers: Headers,
    /// Those of the headers that a 304 repeats.
    pub validators: Headers,
    pub tag: Box<str>,
    pub modified: Option<SystemTime>,
    pub length: u64,
    pub coding: Option<Coding>,
    pub origin: Origin,
    /// It stands in for a compressed form that is still to be made.
    pub provisional: bool,
}

/// The file that a form was read from.
#[derive(Clone)]
pub(super) struct Origin {
    pub path: PathBuf,
    pub stamp: Stamp,
    /// Of a sibling, the stamp of the plain file.
    pub plain: Option<Stamp>,
    /// `None` if the file is too large to be cached.
    pub digest: Option<Digest>,
    /// What was done to the file's bytes here, so that the form exists only in memory.
    pub compressed: Option<Coding>,
    /// A write just after the file was read would have changed the stamp.
    pub settled: bool,
}

/// Bytes in the cache are shared by their digest, so it has to be one that nobody can forge.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Digest([u8; 20]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::new(blake3::hash(bytes))
    }

    pub fn new(hash: blake3::Hash) -> Self {
        Self(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }

    pub fn tag(&self) -> Box<str> {
        use base64::Engine;
        format!("\"{}\"", base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(&self.0[..15])).into()
    }
}

impl Found {
    pub fn form(&self) -> Option<&Form> {
        if let Self::File(form) = self { Some(form) } else { None }
    }

    pub fn listing(&self) -> Option<&bytes::Bytes> {
        if let Self::Listing(page) = self { Some(page) } else { None }
    }
}

/// Where the bytes of one answer come from.
#[derive(Clone)]
pub(super) enum Source {
    Memory(bytes::Bytes),
    Disk(crate::fs::Version),
}
