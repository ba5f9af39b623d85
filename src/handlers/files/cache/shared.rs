//! What all the loops of a process share.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};

use foldhash::HashMap;

use super::memory::Memory;
use super::sketch::Sketch;
use super::store::Store;
use crate::fs::Budget;
use crate::handlers::files::disk::{Anchors, MountId, MountTable, Mounts, Watcher};

/// The memory that all the loops of a process serve hot files from. Clones are the same cache.
#[derive(Clone)]
pub struct Cache(pub(in crate::handlers::files) Arc<Shared>);

pub struct Shared {
    pub store: Store,
    pub watcher: Arc<Watcher>,
    pub anchors: Anchors,
    /// Recent requests that missed, by key.
    pub demand: Sketch,
    pub memory: Memory,
    /// For bytes that are being read, hashed, compressed or listed, and are not the store's.
    pub budget: Budget,
    pub budget_bytes: usize,
    /// For compressing a small file while its request waits.
    pub quick_work: Permits,
    pub background_work: Permits,
    pub loads: AtomicU64,
    pub first_mounts: Arc<Mounts>,
    mount_table: MountTable,
    large_listings: Mutex<HashMap<MountId, Arc<Permits>>>,
}

impl Cache {
    /// Makes a cache of `bytes` (at least 1 MiB), bookkeeping included. Files that are being read may take
    /// half as much again, or 8 MiB if that is more. It blocks, so call it before the loops.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let bytes = bytes.max(1 << 20);
        let budget_bytes = (bytes / 2).max(8 << 20);
        let mount_table = MountTable::new()?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self(Arc::new(Shared {
            store: Store::new(bytes),
            watcher: Arc::new(Watcher::new()),
            anchors: Anchors::default(),
            demand: Sketch::new((bytes / 256).clamp(64 << 10, 16 << 20)),
            memory: Memory::new(),
            budget: Budget::new(budget_bytes),
            budget_bytes,
            quick_work: Permits::new(cores / 4),
            background_work: Permits::new(cores / 4),
            loads: AtomicU64::new(0),
            first_mounts: mount_table.at_least(0),
            mount_table,
            large_listings: Mutex::default(),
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
    /// Returns `known`, or newer mounts if a loop has heard of a change since. It blocks.
    pub fn current_mounts(&self, known: Arc<Mounts>) -> Arc<Mounts> {
        let generation = self.watcher.mount_generation();
        if known.generation >= generation { known } else { self.mount_table.at_least(generation) }
    }

    /// Returns the one permit for holding all the names of a large directory on `mount`. It blocks.
    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    pub fn large_listings(&self, mount: MountId) -> Arc<Permits> {
        let mut all = self.large_listings.lock().expect("nothing panics under it");
        Arc::clone(all.entry(mount).or_insert_with(|| Arc::new(Permits::new(1))))
    }
}

/// Bounds how many threads of the process do one kind of work at once.
pub struct Permits {
    free: Mutex<usize>,
    freed: Condvar,
}

pub struct Permit<'a>(&'a Permits);

#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
impl Permits {
    fn new(count: usize) -> Self {
        Self { free: Mutex::new(count.max(1)), freed: Condvar::new() }
    }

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
