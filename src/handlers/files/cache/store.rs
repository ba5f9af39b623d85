//! What the cache holds, within its budget.
//!
//! A miss costs about the same whatever the file's size, so an entry is worth its recent uses per byte.
//! A newcomer gets in only by displacing entries of less than half its worth; one pass over a large tree
//! therefore flushes nothing that is in use. Equal bytes are held once, whatever their names.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use crossbeam_queue::SegQueue;
use foldhash::HashMap;

use super::Entry;
use crate::handlers::files::coding::Coding;
use crate::handlers::files::disk::{Basis, Watches};
use crate::handlers::files::entry::{Digest, Key, Origin};

/// An entry's cost beyond its path and its bytes: once, in the index of each loop, and for each watch.
const ENTRY_BYTES: usize = 1200;
const INDEX_BYTES: usize = 160;
const WATCH_BYTES: usize = 8;

/// What an entry without a file is taken to weigh, so that a scan for names cannot displace files.
const MISS_WEIGHT: usize = 1 << 20;

const HALF_LIFE_SECONDS: u64 = 60;
const SAMPLES_PER_CLASS: usize = 3;
const LOOK_EVERY: u8 = 16;

/// Is told the hashes of entries that have gone, and says whether it wants to hear of more.
pub(super) type Subscriber = Box<dyn Fn(&Arc<[u64]>) -> bool + Send>;

/// A file's digest, and what was done to it.
type BlobId = (Digest, Option<Coding>);

fn blob_id(origin: &Origin) -> Option<BlobId> {
    Some((origin.digest?, origin.compressed))
}

pub struct Blob {
    bytes: Box<[u8]>,
    alive_bytes: Arc<AtomicUsize>,
}

impl Blob {
    /// With a reference count of its own, so that a loop's clones of it touch no shared cache line.
    pub fn share(self: &Arc<Self>) -> bytes::Bytes {
        struct Owner(Arc<Blob>);

        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0.bytes
            }
        }

        bytes::Bytes::from_owner(Owner(Arc::clone(self)))
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.alive_bytes.fetch_sub(self.bytes.len(), Relaxed);
    }
}

pub struct Store {
    inner: Mutex<Inner>,
    budget: usize,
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
    /// Hashes by the logarithm of their weight. A plain sample would miss the few large entries.
    classes: [Vec<u64>; 32],
    blobs: HashMap<BlobId, (Arc<Blob>, usize)>,
    subscribers: Vec<Subscriber>,
}

struct Record {
    entry: Arc<Entry>,
    watches: Option<Watches>,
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
    pub fn new(budget: usize) -> Self {
        let (inner, used, alive_bytes, newcomers, bar) = Default::default();
        Self { inner, budget, used, alive_bytes, newcomers, bar }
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
        self.lock()
            .inner
            .records
            .get(&key.hash)
            .map(|record| Arc::clone(&record.entry))
            .filter(|entry| entry.key == *key)
    }

    pub fn compressed(&self, digest: Digest, coding: Coding) -> Option<Vec<u8>> {
        let blob = Arc::clone(&self.lock().inner.blobs.get(&(digest, Some(coding)))?.0);
        Some(blob.bytes.to_vec())
    }

    /// Whether so many bytes, so often used, are likely to be taken in.
    pub fn would_admit(&self, bytes: usize, uses: u32) -> bool {
        self.can_hold(bytes)
            && (self.size() + bytes + 2 * ENTRY_BYTES <= self.budget || worth(uses, bytes) / 2.0 > self.bar())
    }

    /// The worth of what would have to go. Looking costs many cache misses, so one look serves for a while.
    fn bar(&self) -> f32 {
        if fastrand::u8(..LOOK_EVERY) == 0 || self.bar.load(Relaxed) == 0 {
            let lowest = self.lock().lowest(f32::INFINITY, |record, uses| worth(uses, record.weight));
            self.bar.store(lowest.map_or(f32::INFINITY, |(_, worth)| worth).to_bits(), Relaxed);
        }
        f32::from_bits(self.bar.load(Relaxed))
    }

    fn can_hold(&self, bytes: usize) -> bool {
        bytes <= self.budget / 8 && self.alive_bytes.load(Relaxed) + bytes <= self.budget + self.budget / 4
    }

    /// Stores `entry` in place of any with its key: with `bytes` if there is room, which are then taken.
    /// If there is no room even without, the entry comes back retired.
    pub fn insert(
        &self,
        mut entry: Entry,
        bytes: &mut Option<Vec<u8>>,
        watches: Option<Watches>,
    ) -> Arc<Entry> {
        let mut locked = self.lock();
        let (page_bytes, watched) =
            (entry.found.listing().map(|page| page.len()), entry.basis.as_ref().map_or(0, Basis::size));
        let overhead = ENTRY_BYTES
            + 2 * entry.key.path.len()
            + page_bytes.unwrap_or(0)
            + WATCH_BYTES * watched
            + INDEX_BYTES * locked.inner.subscribers.len();
        let (uses, origin) = (entry.uses.load(Relaxed), entry.found.form().map(|form| &form.origin));
        // The blob is claimed first, so that it survives the entry that this one replaces.
        let id = origin.and_then(blob_id);
        let mut blob = id.and_then(|id| locked.claim(id));
        locked.remove(entry.key.hash);
        if let (None, Some(id), Some(size)) = (&blob, id, bytes.as_ref().map(Vec::len))
            && self.can_hold(size)
            && locked.make_room(overhead + size, worth(uses, overhead + size))
        {
            blob = bytes.take().map(|bytes| locked.add_blob(id, bytes));
        }
        let weight = if origin.is_some() || page_bytes.is_some() {
            overhead + blob.as_ref().map_or(0, |blob| blob.bytes.len())
        } else {
            MISS_WEIGHT
        };
        let usable = blob.is_some() || origin.is_none_or(|origin| origin.compressed.is_none());
        let admitted = usable && locked.make_room(overhead, worth(uses, weight));
        (entry.blob, entry.retired) = (blob, (!admitted).into());
        let entry = Arc::new(entry);
        if admitted {
            locked.add(Arc::clone(&entry), watches, overhead, weight);
        } else {
            locked.release_blob(&entry);
        }
        entry
    }

    /// Removes a few watched entries that are out of date, or have under half of `uses`.
    pub fn free_watches(&self, uses: u32, is_current: impl Fn(&Entry) -> bool) {
        let rate = |record: &Record, uses| match &record.entry.basis {
            None => f32::INFINITY,
            Some(_) if is_current(&record.entry) => uses as f32,
            Some(_) => 0.0,
        };
        let mut locked = self.lock();
        for _ in 0..4 {
            locked.lowest(uses as f32 / 2.0, rate).into_iter().for_each(|(idle, _)| locked.remove(idle));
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

    fn add_blob(&mut self, id: BlobId, bytes: Vec<u8>) -> Arc<Blob> {
        self.store.used.fetch_add(bytes.len(), Relaxed);
        self.store.alive_bytes.fetch_add(bytes.len(), Relaxed);
        let blob = Arc::new(Blob { bytes: bytes.into(), alive_bytes: Arc::clone(&self.store.alive_bytes) });
        self.inner.blobs.insert(id, (Arc::clone(&blob), 1));
        blob
    }

    fn release_blob(&mut self, entry: &Entry) {
        let Some(id) = entry.blob.as_ref().and_then(|_| blob_id(&entry.found.form()?.origin)) else { return };
        let (blob, entries) = self.inner.blobs.get_mut(&id).expect("an entry's blob is listed");
        *entries -= 1;
        if *entries == 0 {
            self.store.used.fetch_sub(blob.bytes.len(), Relaxed);
            self.inner.blobs.remove(&id);
        }
    }

    fn make_room(&mut self, bytes: usize, worth: f32) -> bool {
        while self.store.size() + bytes > self.store.budget {
            let Some(victim) = self.victim(worth) else { return false };
            self.evict(victim);
        }
        true
    }

    /// A large file gives up only its bytes, so that it need not be found, watched and hashed again.
    fn evict(&mut self, hash: u64) {
        self.remove(hash);
        let Some(Record { entry, watches, overhead, weight, .. }) = self.removed.last_mut() else { return };
        if let Some(lean) = entry.without_bytes().filter(|_| *weight > 4 * *overhead) {
            let (watches, overhead) = (watches.take(), *overhead);
            self.add(Arc::new(lean), watches, overhead, overhead);
        }
    }

    fn add(&mut self, entry: Arc<Entry>, watches: Option<Watches>, overhead: usize, weight: usize) {
        let (hash, members) = (entry.key.hash, &mut self.inner.classes[class(weight)]);
        let record =
            Record { entry, watches, overhead, weight, position: members.len(), aged: Instant::now() };
        members.push(hash);
        self.inner.records.insert(hash, record);
        self.store.used.fetch_add(overhead, Relaxed);
    }

    /// Rates a few records of each class, with its uses aged, and returns the lowest if that is below `limit`.
    fn lowest(&mut self, limit: f32, rate: impl Fn(&Record, u32) -> f32) -> Option<(u64, f32)> {
        let (Inner { records, classes, .. }, now) = (&mut *self.inner, Instant::now());
        let sample = classes
            .iter()
            .flat_map(|members| [members; SAMPLES_PER_CLASS])
            .filter_map(fastrand::choice)
            .filter_map(|hash| {
                let record = records.get_mut(hash)?;
                let halvings = (now - record.aged).as_secs() / HALF_LIFE_SECONDS;
                let mut uses = record.entry.uses.load(Relaxed);
                if halvings > 0 {
                    (uses, record.aged) = (uses >> halvings.min(31), now);
                    record.entry.uses.store(uses, Relaxed);
                }
                Some((*hash, rate(record, uses)))
            });
        sample.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, lowest)| *lowest < limit)
    }

    /// An entry of less than half the worth of `rival`.
    fn victim(&mut self, rival: f32) -> Option<u64> {
        self.lowest(rival / 2.0, |record, uses| worth(uses, record.weight)).map(|(hash, _)| hash)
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
        self.release_blob(&record.entry);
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
