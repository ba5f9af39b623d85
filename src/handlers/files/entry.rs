//! What a look-up found, in the form in which it is cached and answered from.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::coding::{Accepted, Coding};
use super::disk::{Anchor, Basis, Watcher};
use super::representation::{Facts, Representation, Role};
use super::tag::Fingerprint;
use crate::fs::{Stamp, Version};

/// A write through `mmap` raises no event, so nothing is answered from a file that was last looked at
/// longer ago than this.
pub(super) const TRUST_TIME: Duration = Duration::from_millis(9500);

/// All that a look-up depends on, besides the path and the disk.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub root: u64,
    pub role: Role,
    pub accepted: Accepted,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Key {
    pub hash: u64,
    pub variant: Variant,
    pub path: Arc<[u8]>,
}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}

pub(super) enum Found {
    File(Representation),
    /// The path lacks its final slash.
    Directory,
    /// A directory without an index, where those are listed.
    Unindexed,
    /// A page of a listing, or the sorted names of a large directory.
    Listing,
    Missing,
    Forbidden,
}

/// A look-up's result.
pub(super) struct Entry {
    pub key: Key,
    pub found: Found,
    pub blob: Option<Arc<Blob>>,
    /// `None` if a change might raise no event. Each request then looks again.
    pub basis: Option<Basis>,
    pub anchors: Vec<Arc<Anchor>>,
    pub expires: Option<Instant>,
    /// For a file whose bytes are held.
    pub origin: Option<Box<Origin>>,
    /// Recent requests, roughly.
    pub uses: AtomicU32,
    /// The store does not hold it, or its watches.
    pub retired: AtomicBool,
}

/// What the bytes of an entry were made from.
pub(super) struct Origin {
    /// The plain file, and then any sibling.
    pub inputs: Vec<Input>,
    pub facts: Facts,
    /// A write just after the files were read would have changed their stamps.
    pub is_settled: bool,
    /// When they were last compared, one of them could have been written to without a new stamp.
    pub may_be_mapped: AtomicBool,
    /// The files are in memory, where a write through `mmap` need never set a time.
    pub is_in_memory: bool,
    pub read_at: Instant,
    /// When the files were last found unchanged, in milliseconds after `read_at`.
    pub verified_after: AtomicU64,
}

#[derive(Clone)]
pub(super) struct Input {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub fingerprint: Fingerprint,
}

impl Origin {
    pub fn verified_at(&self) -> Instant {
        self.read_at + Duration::from_millis(self.verified_after.load(Relaxed))
    }

    pub fn is_trusted(&self) -> bool {
        self.verified_at().elapsed() < TRUST_TIME
    }
}

/// Whether a write through `mmap` could leave `stamp` as it is. On a disk, a page is written to without a
/// new time until the kernel has cleaned it, in about 35 s.
pub(super) fn may_be_mapped(stamp: &Stamp, is_in_memory: bool) -> bool {
    is_in_memory || stamp.quiet_time() < Duration::from_secs(60)
}

impl Entry {
    /// Makes an entry as it is until the store takes it: good only for the requests that wait.
    pub fn new(key: Key, found: Found) -> Self {
        Self {
            key,
            found,
            blob: None,
            basis: None,
            anchors: Vec::new(),
            expires: None,
            origin: None,
            uses: AtomicU32::new(0),
            retired: AtomicBool::new(true),
        }
    }

    #[inline]
    pub fn has_lapsed(&self, now: Instant) -> bool {
        self.retired.load(SeqCst) || self.expires.is_some_and(|expires| now >= expires)
    }

    /// Whether a new look-up would find the same, as far as events have been taken in.
    pub fn is_current(&self, watcher: &Watcher) -> bool {
        self.basis.as_ref().is_some_and(|basis| watcher.still_holds(basis))
            && self.anchors.iter().all(|anchor| anchor.holds(watcher))
            && !self.has_lapsed(Instant::now())
    }
}

/// Names bytes in the cache by what they were made from, and how. Files of all sites share bytes by it, so
/// the hash is one that nobody can forge.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct BlobId {
    digest: [u8; 20],
    pub compressed: Option<Coding>,
}

impl BlobId {
    pub fn of(bytes: &[u8]) -> Self {
        Self {
            digest: *blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes"),
            compressed: None,
        }
    }

    pub fn compressed_with(self, coding: Coding) -> Self {
        Self { compressed: Some(coding), ..self }
    }
}

/// Bytes that the cache holds, or that slow clients hold after it.
pub(super) struct Blob {
    pub id: BlobId,
    pub bytes: Box<[u8]>,
    alive_bytes: Arc<AtomicUsize>,
}

impl Blob {
    /// Its size counts in `alive_bytes` until it is dropped.
    pub fn new(id: BlobId, bytes: Vec<u8>, alive_bytes: &Arc<AtomicUsize>) -> Arc<Self> {
        alive_bytes.fetch_add(bytes.len(), Relaxed);
        Arc::new(Self { id, bytes: bytes.into(), alive_bytes: Arc::clone(alive_bytes) })
    }

    /// Returns the bytes with a reference count of their own, so that a loop's clones touch no shared cache line.
    pub fn share(self: &Arc<Self>) -> Bytes {
        struct Owner(Arc<Blob>);

        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0.bytes
            }
        }

        Bytes::from_owner(Owner(Arc::clone(self)))
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.alive_bytes.fetch_sub(self.bytes.len(), Relaxed);
    }
}

/// Where the bytes of a file that the cache does not hold come from.
#[derive(Clone)]
pub(super) enum Source {
    Memory(Bytes),
    Disk(Version),
}
