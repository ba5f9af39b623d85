//! What the cache remembers of files whose bytes it may not hold. All of it is bounded, and blocks.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::sketch::Sketch;
use crate::fs::{Budget, Stamp};
use crate::handlers::files::entry::BlobId;
use crate::handlers::files::tag::Fingerprint;

/// A table with so many items starts again.
const MAX_ITEMS: usize = 16_384;
const MAX_WARNINGS: usize = 100_000;

/// What came of decoding a sibling.
#[derive(Clone, Copy)]
pub struct SiblingVerdict {
    /// That of the plain file, if the sibling decodes to it.
    pub plain: Option<Fingerprint>,
    /// For files that could be written to without a new stamp.
    pub expires: Option<Instant>,
}

pub struct Memory {
    hasher: foldhash::quality::RandomState,
    /// Counts requests by stamp, and versions by inode.
    versions: Sketch,
    /// Of files that are too large to read again just for their tags, by a hash of the stamp.
    fingerprints: Mutex<HashMap<u64, Fingerprint>>,
    /// By a hash of both stamps.
    siblings: Mutex<HashMap<u64, SiblingVerdict>>,
    /// Until when background work on a version is not ordered.
    postponed: Mutex<HashMap<u64, Instant>>,
    false_stamps: Mutex<HashSet<Stamp>>,
    has_false_stamps: AtomicBool,
    pages: Mutex<HashMap<BlobId, Weak<Bytes>>>,
    warned: Mutex<HashSet<u64>>,
}

fn lock<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().expect("nothing panics under it")
}

fn insert<V>(table: &mut HashMap<u64, V>, key: u64, value: V) {
    if table.len() >= MAX_ITEMS {
        table.clear();
    }
    table.insert(key, value);
}

impl Memory {
    pub fn new() -> Self {
        Self {
            hasher: Default::default(),
            versions: Sketch::new(128 << 10),
            fingerprints: Mutex::default(),
            siblings: Mutex::default(),
            postponed: Mutex::default(),
            false_stamps: Mutex::default(),
            has_false_stamps: AtomicBool::new(false),
            pages: Mutex::default(),
            warned: Mutex::default(),
        }
    }

    #[inline]
    pub fn hash(&self, value: impl Hash) -> u64 {
        self.hasher.hash_one(value)
    }

    /// Notes that `value` has come up, and says whether it has lately before.
    pub fn has_seen(&self, value: impl Hash) -> bool {
        self.versions.add(self.hash(value), Instant::now()) > 1
    }

    /// Notes a version of a file. Returns whether it is new, and how many the file has had lately.
    pub fn note_version(&self, stamp: &Stamp) -> (bool, u32) {
        let file = self.hash((stamp.device, stamp.inode));
        match self.has_seen(stamp) {
            true => (false, self.versions.count(file, Instant::now())),
            false => (true, self.versions.add(file, Instant::now())),
        }
    }

    pub fn fingerprint(&self, stamp: &Stamp) -> Option<Fingerprint> {
        lock(&self.fingerprints).get(&self.hash(stamp)).copied()
    }

    pub fn note_fingerprint(&self, stamp: &Stamp, fingerprint: Fingerprint) {
        insert(&mut lock(&self.fingerprints), self.hash(stamp), fingerprint);
    }

    pub fn sibling(&self, stamps: [&Stamp; 2]) -> Option<SiblingVerdict> {
        let verdict = *lock(&self.siblings).get(&self.hash(stamps))?;
        verdict.expires.is_none_or(|expires| Instant::now() < expires).then_some(verdict)
    }

    pub fn note_sibling(&self, stamps: [&Stamp; 2], verdict: SiblingVerdict) {
        insert(&mut lock(&self.siblings), self.hash(stamps), verdict);
    }

    pub fn is_postponed(&self, work: u64) -> bool {
        lock(&self.postponed).get(&work).is_some_and(|until| Instant::now() < *until)
    }

    pub fn postpone(&self, work: u64, time: Duration) {
        insert(&mut lock(&self.postponed), work, Instant::now() + time);
    }

    /// Notes that a file's bytes have changed under `stamp`.
    pub fn note_false_stamp(&self, stamp: Stamp) {
        let mut stamps = lock(&self.false_stamps);
        if stamps.len() >= MAX_ITEMS {
            stamps.clear();
        }
        stamps.insert(stamp);
        self.has_false_stamps.store(true, Relaxed);
    }

    pub fn is_false_stamp(&self, stamp: &Stamp) -> bool {
        self.has_false_stamps.load(Relaxed) && lock(&self.false_stamps).contains(stamp)
    }

    /// Returns `page` out of `budget`, or the same bytes if other responses hold them already.
    pub fn share_page(&self, page: Vec<u8>, budget: &Budget) -> Option<Bytes> {
        struct Owner(Arc<Bytes>);

        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        let id = BlobId::of(&page);
        let mut pages = lock(&self.pages);
        if let Some(shared) = pages.get(&id).and_then(Weak::upgrade) {
            return Some(Bytes::from_owner(Owner(shared)));
        }
        if pages.len() == pages.capacity() {
            pages.retain(|_, page| page.strong_count() > 0);
        }
        let shared = Arc::new(budget.lease(page.capacity())?.hold(page));
        pages.insert(id, Arc::downgrade(&shared));
        Some(Bytes::from_owner(Owner(shared)))
    }

    pub fn warn_once(&self, message: fmt::Arguments<'_>) {
        let message = message.to_string();
        let mut warned = lock(&self.warned);
        if warned.len() < MAX_WARNINGS && warned.insert(self.hash(&message)) {
            tracing::warn!("{message}");
        }
    }
}
