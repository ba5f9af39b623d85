//! Look-ups and bytes in memory: one store for the process, and an index of it for each loop.
//!
//! Only offloaded jobs lock the store. A hit reads the loop's own index, and takes no lock.

mod index;
mod store;

use std::hash::BuildHasher;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

pub(super) use index::{Index, Local, RECHECK_PERIOD};
pub(super) use store::{Blob, Store};

use super::disk::{Basis, MountTable, Mounts, Watcher};
use super::entry::{Found, Key, Variant};

const SIGHTING_SLOTS: usize = 1 << 16;

/// The memory that all the loops of a process serve hot files from. Clones are the same cache.
#[derive(Clone)]
pub struct Cache(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub store: Store,
    pub watcher: Arc<Watcher>,
    pub compressors: Permits,
    pub loads: AtomicU64,
    mount_table: MountTable,
    first_mounts: Arc<Mounts>,
    hasher: foldhash::quality::RandomState,
    /// Hashes of what is kept only when it comes up again: missing names, and listings.
    sightings: Box<[AtomicU32]>,
    warned: Mutex<foldhash::HashSet<u64>>,
}

/// A look-up's result.
pub(super) struct Entry {
    pub key: Key,
    pub found: Found,
    /// The form's bytes, if the cache holds them.
    pub blob: Option<Arc<Blob>>,
    /// `None` if a change might raise no event. Each request then looks again.
    pub basis: Option<Basis>,
    pub expires: Option<Instant>,
    /// For how long the file had not been changed when its bytes were last compared with it.
    pub quiet_seconds: AtomicU64,
    /// Compression was tried and found no room, so it is not ordered again at once.
    pub shelved: bool,
    /// Recent requests, roughly.
    pub uses: AtomicU32,
    /// The store does not hold it, or its watches.
    pub retired: AtomicBool,
}

impl Cache {
    /// A cache of `bytes` (at least 1 MiB), bookkeeping included. It blocks, so call it before the loops.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let mount_table = MountTable::new()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self(Arc::new(Shared {
            store: Store::new(bytes.max(1 << 20)),
            watcher: Arc::new(Watcher::new()),
            compressors: Permits { free: Mutex::new((cores / 2).max(1)), freed: Condvar::new() },
            loads: AtomicU64::new(0),
            first_mounts: mount_table.current(|| ()),
            mount_table,
            hasher: Default::default(),
            sightings: (0..SIGHTING_SLOTS).map(|_| AtomicU32::new(0)).collect(),
            warned: Mutex::default(),
        })))
    }

    /// How many look-ups could not be answered from memory.
    pub fn loads(&self) -> u64 {
        self.0.loads.load(Relaxed)
    }

    /// How many bytes it holds.
    pub fn size(&self) -> usize {
        self.0.store.size()
    }
}

impl Shared {
    #[inline]
    pub fn hash(&self, variant: Variant, path: &[u8]) -> u64 {
        self.hasher.hash_one((variant, path))
    }

    /// Blocks.
    pub fn mounts(&self) -> Arc<Mounts> {
        self.mount_table.current(|| self.watcher.forget_everything())
    }

    /// Blocks.
    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    pub fn warn_once(&self, message: std::fmt::Arguments<'_>) {
        const MAX_REMEMBERED: usize = 100_000;
        let (message, mut warned) =
            (message.to_string(), self.warned.lock().expect("nothing panics under it"));
        if warned.len() < MAX_REMEMBERED && warned.insert(self.hasher.hash_one(&message)) {
            tracing::warn!("{message}");
        }
    }

    /// Whether what `hash` stands for is so, and has not been found so lately.
    pub fn is_first_sighting(&self, hash: u64, is_so: impl FnOnce() -> bool) -> bool {
        let (slot, mark) = (&self.sightings[hash as usize % SIGHTING_SLOTS], (hash >> 32) as u32);
        let earlier = slot.load(Relaxed);
        let is_first = earlier != mark && is_so();
        // By chance, or two that share a slot could keep each other out for ever.
        if is_first && (earlier == 0 || fastrand::bool()) {
            slot.store(mark, Relaxed);
        }
        is_first
    }

    pub fn first_mounts(&self) -> Arc<Mounts> {
        Arc::clone(&self.first_mounts)
    }

    /// Whether `entry` is what a new look-up would find, as far as events have been taken in.
    pub fn is_current(&self, entry: &Entry) -> bool {
        entry.basis.as_ref().is_some_and(|basis| self.watcher.still_holds(basis))
            && !entry.has_lapsed(Instant::now)
    }
}

impl Entry {
    /// A mapped page is written to without a new timestamp until the kernel has cleaned it, in about 35 s.
    pub const DIRTY_PAGE_SECONDS: u64 = 60;

    /// As it is until the store takes it: good only for the requests that wait.
    pub fn unheld(key: Key, found: Found) -> Self {
        let (blob, basis, expires, quiet_seconds, shelved, uses) = Default::default();
        Self { key, found, blob, basis, expires, quiet_seconds, shelved, uses, retired: true.into() }
    }

    /// `None` unless it is of a file that can be sent from the disk as it is.
    fn without_bytes(&self) -> Option<Self> {
        let form = self.found.form().filter(|form| form.origin.compressed.is_none())?;
        Some(Self {
            key: self.key.clone(),
            found: Found::File(form.clone()),
            blob: None,
            basis: self.basis.clone(),
            quiet_seconds: self.quiet_seconds.load(Relaxed).into(),
            uses: self.uses.load(Relaxed).into(),
            retired: false.into(),
            ..*self
        })
    }

    #[inline]
    fn has_lapsed(&self, now: impl FnOnce() -> Instant) -> bool {
        self.retired.load(SeqCst) || self.expires.is_some_and(|expires| now() >= expires)
    }
}

/// Bounds how many threads of the process do one kind of work at once.
pub(super) struct Permits {
    free: Mutex<usize>,
    freed: Condvar,
}

pub(super) struct Permit<'a>(&'a Permits);

#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
impl Permits {
    pub fn take(&self, wait: bool) -> Option<Permit<'_>> {
        let mut free = self.freed.wait_while(self.free.lock().ok()?, |free| wait && *free == 0).ok()?;
        *free = free.checked_sub(1)?;
        Some(Permit(self))
    }

    fn give_back(&self) {
        *self.free.lock().expect("nothing panics under it") += 1;
        self.freed.notify_one();
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.give_back();
    }
}
