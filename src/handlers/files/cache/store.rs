//! What the cache holds, within its size.
//!
//! An entry is worth its recent uses, times what a miss would cost, for each byte. A newcomer gets in only
//! by displacing entries of less than half its worth, and its first uses do not count, so a pass over a
//! large tree flushes nothing. Equal bytes are held once, whatever their names.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use crossbeam_queue::SegQueue;
use foldhash::HashMap;

use super::sketch::HALF_LIFE_SECONDS;
use crate::handlers::files::disk::{Basis, Watcher, Watches};
use crate::handlers::files::entry::{Blob, BlobId, Entry, Found, Key};

/// An entry's cost beyond its path and its bytes: once, in the index of each loop, and for each watch.
const ENTRY_BYTES: usize = 1200;
const INDEX_BYTES: usize = 160;
const WATCH_BYTES: usize = 8;

/// So many uses can be chance, or the noise of the count.
const IGNORED_USES: u32 = 2;

const SAMPLES_PER_CLASS: usize = 3;
const LOOK_EVERY: u8 = 64;

/// Is told the hashes of entries that have gone, and says whether it wants to hear of more.
pub(super) type Subscriber = Box<dyn Fn(&Arc<[u64]>) -> bool + Send>;

/// What an entry holds, by what it takes to get it again.
#[derive(Clone, Copy)]
pub enum Load {
    /// Word that there is no file.
    Nothing,
    /// So many bytes that were read.
    Read(usize),
    /// So many bytes that were compressed or listed.
    Computed(usize),
}

impl Load {
    fn of(entry: &Entry) -> Self {
        match &entry.blob {
            None => Self::Nothing,
            Some(blob) if blob.id.compressed.is_some() || matches!(entry.found, Found::Listing) => {
                Self::Computed(blob.bytes.len())
            }
            Some(blob) => Self::Read(blob.bytes.len()),
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Read(bytes) | Self::Computed(bytes) => bytes,
        }
    }

    /// Returns the memory that it takes for each plain look-up's worth of work that a hit saves.
    fn weight(self) -> usize {
        let bytes_per_look_up = match self {
            // A scan for names is not to displace files.
            Self::Nothing => return 1 << 20,
            Self::Read(_) => 64 << 10,
            Self::Computed(_) => 1 << 10,
        };
        ((ENTRY_BYTES + self.bytes()) as f32 / (1.0 + self.bytes() as f32 / bytes_per_look_up as f32))
            as usize
    }

    /// Returns the worth below which entries make way for this one.
    fn rivalry(self, uses: u32) -> f32 {
        worth(uses.saturating_sub(IGNORED_USES), self.weight()) / 2.0
    }
}

pub struct Store {
    inner: Mutex<Inner>,
    capacity: usize,
    used: AtomicUsize,
    /// Blobs that slow clients still hold count here, though they have been evicted.
    alive_bytes: Arc<AtomicUsize>,
    newcomers: SegQueue<Subscriber>,
    /// The bits of an `f32`.
    bar: AtomicU32,
}

#[derive(Default)]
struct Inner {
    records: HashMap<u64, Record>,
    /// Hashes by the logarithm of their weight. A plain sample would miss the few heavy entries.
    classes: [Vec<u64>; 32],
    /// Each with the number of entries that have it.
    blobs: HashMap<BlobId, (Arc<Blob>, usize)>,
    subscribers: Vec<Subscriber>,
}

struct Record {
    entry: Arc<Entry>,
    _watches: Option<Watches>,
    overhead: usize,
    weight: usize,
    position: usize,
    aged: Instant,
}

fn class(weight: usize) -> usize {
    weight.ilog2() as usize
}

fn worth(uses: u32, weight: usize) -> f32 {
    uses as f32 / weight as f32
}

/// The store, locked. Removing a watch can block, so what is removed is dropped after the lock.
struct Locked<'a> {
    inner: MutexGuard<'a, Inner>,
    removed: Vec<Record>,
    store: &'a Store,
}

impl Store {
    pub fn new(capacity: usize) -> Self {
        Self {
            inner: Mutex::default(),
            capacity,
            used: AtomicUsize::new(0),
            alive_bytes: Arc::default(),
            newcomers: SegQueue::new(),
            bar: AtomicU32::new(0),
        }
    }

    pub fn size(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Does not block.
    pub(super) fn subscribe(&self, subscriber: Subscriber) {
        self.newcomers.push(subscriber);
    }

    fn lock(&self) -> Locked<'_> {
        let mut inner = self.inner.lock().expect("nothing panics under it");
        inner.subscribers.extend(std::iter::from_fn(|| self.newcomers.pop()));
        Locked { inner, removed: Vec::new(), store: self }
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Entry>> {
        let inner = self.inner.lock().expect("nothing panics under it");
        inner
            .records
            .get(&key.hash)
            .filter(|record| record.entry.key == *key)
            .map(|record| Arc::clone(&record.entry))
    }

    pub fn blob(&self, id: BlobId) -> Option<Arc<Blob>> {
        Some(Arc::clone(&self.lock().inner.blobs.get(&id)?.0))
    }

    pub fn new_blob(&self, id: BlobId, bytes: Vec<u8>) -> Arc<Blob> {
        Blob::new(id, bytes, &self.alive_bytes)
    }

    /// Whether `load` fits without displacing anything.
    pub fn has_room(&self, load: Load) -> bool {
        self.can_hold(load) && self.size() + load.bytes() + 2 * ENTRY_BYTES <= self.capacity
    }

    /// Whether `load`, so often used, is likely to be taken in.
    pub fn would_admit(&self, load: Load, uses: u32) -> bool {
        self.has_room(load) || (uses > IGNORED_USES && self.can_hold(load) && load.rivalry(uses) > self.bar())
    }

    /// Returns the worth of what would have to go. Looking costs many cache misses, so one look serves for a while.
    fn bar(&self) -> f32 {
        if fastrand::u8(..LOOK_EVERY) == 0 || self.bar.load(Relaxed) == 0 {
            let lowest = self.lock().lowest(f32::INFINITY, |record, uses| worth(uses, record.weight));
            self.bar.store(lowest.map_or(f32::INFINITY, |(_, worth)| worth).to_bits(), Relaxed);
        }
        f32::from_bits(self.bar.load(Relaxed))
    }

    fn can_hold(&self, load: Load) -> bool {
        load.bytes() <= self.capacity / 8
            && self.alive_bytes.load(Relaxed) + load.bytes() <= self.capacity + self.capacity / 4
    }

    /// Stores `entry` in place of any with its key. If there is no room, it comes back retired.
    pub fn insert(&self, mut entry: Entry, watches: Option<Watches>) -> Arc<Entry> {
        let mut locked = self.lock();
        let load = Load::of(&entry);
        let overhead = ENTRY_BYTES
            + 2 * entry.key.path.len()
            + WATCH_BYTES * entry.basis.as_ref().map_or(0, Basis::size)
            + INDEX_BYTES * locked.inner.subscribers.len();
        // A blob that is there is claimed first, so that it survives the entries that go.
        let held = entry.blob.as_ref().and_then(|blob| locked.claim(blob.id));
        let new_bytes = if held.is_some() { 0 } else { load.bytes() };
        locked.remove(entry.key.hash);
        // The names of a large directory spare far more work than a file of their size.
        let largest = self.capacity / if matches!(entry.found, Found::Listing) { 2 } else { 8 };
        let is_admitted = new_bytes <= largest
            && locked.make_room(overhead + new_bytes, load.rivalry(entry.uses.load(Relaxed)));
        match (held, &entry.blob) {
            (Some(held), _) if is_admitted => entry.blob = Some(held),
            (Some(held), _) => locked.release(held.id),
            (None, Some(blob)) if is_admitted => locked.add_blob(blob),
            (None, _) => {}
        }
        *entry.retired.get_mut() = !is_admitted;
        let entry = Arc::new(entry);
        if is_admitted {
            locked.add(Arc::clone(&entry), watches, overhead, load.weight());
        }
        entry
    }

    /// Removes a few watched entries that are out of date, or have under half of `uses`.
    pub fn free_watches(&self, uses: u32, watcher: &Watcher) {
        let rate = |record: &Record, uses| match &record.entry.basis {
            None => f32::INFINITY,
            Some(_) if record.entry.is_current(watcher) => uses as f32,
            Some(_) => 0.0,
        };
        let mut locked = self.lock();
        for _ in 0..4 {
            if let Some((idle, _)) = locked.lowest(uses as f32 / 2.0, rate) {
                locked.remove(idle);
            }
        }
    }

    pub fn remove(&self, entry: &Arc<Entry>) {
        let mut locked = self.lock();
        if locked.inner.records.get(&entry.key.hash).is_some_and(|record| Arc::ptr_eq(&record.entry, entry)) {
            locked.remove(entry.key.hash);
        }
    }
}

impl Locked<'_> {
    fn claim(&mut self, id: BlobId) -> Option<Arc<Blob>> {
        let (blob, entries) = self.inner.blobs.get_mut(&id)?;
        *entries += 1;
        Some(Arc::clone(blob))
    }

    fn add_blob(&mut self, blob: &Arc<Blob>) {
        self.store.used.fetch_add(blob.bytes.len(), Relaxed);
        self.inner.blobs.insert(blob.id, (Arc::clone(blob), 1));
    }

    fn release(&mut self, id: BlobId) {
        let (blob, entries) = self.inner.blobs.get_mut(&id).expect("an entry's blob is listed");
        *entries -= 1;
        if *entries == 0 {
            self.store.used.fetch_sub(blob.bytes.len(), Relaxed);
            self.inner.blobs.remove(&id);
        }
    }

    /// Evicts entries that are worth less than `rivalry`, until `bytes` fit.
    fn make_room(&mut self, bytes: usize, rivalry: f32) -> bool {
        while self.store.size() + bytes > self.store.capacity {
            let Some((victim, _)) = self.lowest(rivalry, |record, uses| worth(uses, record.weight)) else {
                // The bar was too low.
                self.store.bar.store(0, Relaxed);
                return false;
            };
            self.remove(victim);
        }
        true
    }

    fn add(&mut self, entry: Arc<Entry>, watches: Option<Watches>, overhead: usize, weight: usize) {
        let hash = entry.key.hash;
        let members = &mut self.inner.classes[class(weight)];
        let record = Record {
            entry,
            _watches: watches,
            overhead,
            weight,
            position: members.len(),
            aged: Instant::now(),
        };
        members.push(hash);
        self.inner.records.insert(hash, record);
        self.store.used.fetch_add(overhead, Relaxed);
    }

    /// Rates a few records of each class, with its uses aged, and returns the lowest if that is below `limit`.
    fn lowest(&mut self, limit: f32, rate: impl Fn(&Record, u32) -> f32) -> Option<(u64, f32)> {
        let Inner { records, classes, .. } = &mut *self.inner;
        let now = Instant::now();
        let sample = classes
            .iter()
            .flat_map(|members| [members; SAMPLES_PER_CLASS])
            .filter_map(fastrand::choice)
            .filter_map(|hash| {
                let record = records.get_mut(hash)?;
                let halvings = (now - record.aged).as_secs() / HALF_LIFE_SECONDS;
                let mut uses = record.entry.uses.load(Relaxed);
                if halvings > 0 {
                    uses >>= halvings.min(31);
                    record.aged = now;
                    record.entry.uses.store(uses, Relaxed);
                }
                Some((*hash, rate(record, uses)))
            });
        sample.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, lowest)| *lowest < limit)
    }

    fn remove(&mut self, hash: u64) {
        let Inner { records, classes, .. } = &mut *self.inner;
        let Some(record) = records.remove(&hash) else { return };
        let members = &mut classes[class(record.weight)];
        members.swap_remove(record.position);
        if let Some(moved) = members.get(record.position).and_then(|moved| records.get_mut(moved)) {
            moved.position = record.position;
        }
        record.entry.retired.store(true, SeqCst);
        self.store.used.fetch_sub(record.overhead, Relaxed);
        if let Some(blob) = &record.entry.blob {
            self.release(blob.id);
        }
        self.removed.push(record);
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if !self.removed.is_empty() {
            let hashes = self.removed.iter().map(|record| record.entry.key.hash).collect();
            self.inner.subscribers.retain(|subscriber| subscriber(&hashes));
        }
    }
}
