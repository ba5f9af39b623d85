//! How full a volume is, and which of its files has been out of use for longest.

use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use super::name::is_action_result;

const USE_CELLS: usize = 1 << 20;

/// What a directory is taken to fill on the disk.
const DIRECTORY_BYTES: u64 = 4096;

/// Microseconds since 1970.
type Time = u64;

fn micros(time: SystemTime) -> Time {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as Time
}

/// When names were last read, which loops note without a lock. Names that share a cell keep each other.
pub(super) struct Uses(Box<[AtomicU64]>, foldhash::quality::RandomState);

impl Uses {
    pub fn new() -> Self {
        Self((0..USE_CELLS).map(|_| AtomicU64::new(0)).collect(), Default::default())
    }

    fn cell(&self, name: &[u8]) -> &AtomicU64 {
        &self.0[self.1.hash_one(name) as usize % USE_CELLS]
    }

    pub fn note(&self, name: &[u8]) {
        self.cell(name).store(micros(SystemTime::now()), Relaxed);
    }
}

/// The size of a file, or of several.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub bytes: u64,
    /// Its blocks, or its bytes if those are more, as they are before a filesystem has allocated any.
    pub on_disk: u64,
}

impl Size {
    pub fn of(file: &Metadata) -> Self {
        Self { bytes: file.len(), on_disk: file.len().max(file.blocks() * 512) }
    }

    /// A cache is given a share of a disk, which many small files would overrun if only their bytes counted.
    pub fn charge(self, evicts: bool) -> u64 {
        if evicts { self.on_disk } else { self.bytes }
    }
}

/// When a file was last used and its size, or `None` if there is none.
pub(super) type FileState = Option<(SystemTime, Size)>;

/// Empty files and directories take up the disk and our memory too.
pub(super) fn max_names(max_size: u64) -> u64 {
    (max_size / 512).max(4096)
}

#[derive(Default)]
struct Order {
    by_time: BTreeSet<(Time, Arc<Path>)>,
    by_name: HashMap<Arc<Path>, (Time, Size)>,
}

impl Order {
    fn set(&mut self, name: &Path, now: Option<(Time, Size)>) {
        if let Some((name, (time, _))) = self.by_name.remove_entry(name) {
            self.by_time.remove(&(time, name));
        }
        if let Some((time, size)) = now {
            let name = Arc::<Path>::from(name);
            self.by_time.insert((time, Arc::clone(&name)));
            self.by_name.insert(name, (time, size));
        }
    }
}

/// The sum of a volume's files and directories.
#[derive(Default)]
pub(super) struct Tally {
    size: Size,
    files: u64,
    pub directories: u64,
    /// Kept only where files may be evicted.
    order: Option<Order>,
}

impl Tally {
    pub fn new(keeps_order: bool) -> Self {
        Self { order: keeps_order.then(Order::default), ..Self::default() }
    }

    /// Notes that what had the size `old` is now `new`, and when that was last used. `None` stands for no file.
    pub fn change(&mut self, name: &Path, old: Option<Size>, new: FileState) {
        let removed = old.unwrap_or_default();
        let added = new.map(|(_, size)| size).unwrap_or_default();
        self.size.bytes = self.size.bytes.saturating_sub(removed.bytes) + added.bytes;
        self.size.on_disk = self.size.on_disk.saturating_sub(removed.on_disk) + added.on_disk;
        self.files = self.files.saturating_sub(old.is_some().into()) + u64::from(new.is_some());
        if let Some(order) = &mut self.order {
            order.set(name, new.map(|(time, size)| (micros(time), size)));
        }
    }
}

/// What a count of the files found.
pub(super) struct Count {
    pub tally: Tally,
    /// The size at which each file was counted, by a hash of its name.
    sizes: foldhash::HashMap<u64, Size>,
    hasher: foldhash::quality::RandomState,
    began: Instant,
}

impl Count {
    pub fn new(keeps_order: bool) -> Self {
        Self {
            tally: Tally::new(keeps_order),
            sizes: Default::default(),
            hasher: Default::default(),
            began: Instant::now(),
        }
    }

    /// Notes the latest word on a file, in place of any earlier.
    pub fn set(&mut self, name: &Path, file: FileState) {
        let key = self.hasher.hash_one(name);
        let old = match file {
            Some((_, size)) => self.sizes.insert(key, size),
            None => self.sizes.remove(&key),
        };
        self.tally.change(name, old, file);
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// It is whole only once the files have been counted.
    tally: Tally,
    /// For uploads in progress.
    pub reserved: u64,
    /// While a count is under way, what has become of each file that was changed.
    changes: Option<HashMap<Box<Path>, FileState>>,
    /// When the files may be counted again; `None` if they never were.
    next_count: Option<Instant>,
}

impl Ledger {
    pub fn used(&self, evicts: bool) -> u64 {
        self.tally.size.charge(evicts) + if evicts { self.tally.directories * DIRECTORY_BYTES } else { 0 }
    }

    /// Returns the number of files and directories.
    pub fn names(&self) -> u64 {
        self.tally.files + self.tally.directories
    }

    pub fn has_order(&self) -> bool {
        self.tally.order.is_some()
    }

    pub fn needs_count(&self, evicts: bool) -> bool {
        self.changes.is_none() && (self.next_count.is_none() || (evicts && !self.has_order()))
    }

    /// People delete files by hand, so a count is repeated when it matters, but seldom enough to be cheap.
    pub fn is_stale(&self) -> bool {
        self.changes.is_none() && self.next_count.is_none_or(|next| Instant::now() >= next)
    }

    pub fn is_counting(&self) -> bool {
        self.changes.is_some()
    }

    pub fn begin_count(&mut self) {
        self.changes = Some(HashMap::new());
    }

    /// Takes over what a count found, if it succeeded, with the changes made meanwhile. Returns what is left over.
    pub fn end_count(&mut self, count: Option<Count>) -> Option<Count> {
        let changes = self.changes.take().unwrap_or_default();
        let took = count.as_ref().map_or(Duration::ZERO, |count| count.began.elapsed());
        self.next_count = Some(Instant::now() + Duration::from_secs(1).max(took * 100));
        let mut count = count?;
        for (name, file) in changes {
            count.set(&name, file);
        }
        std::mem::swap(&mut self.tally, &mut count.tally);
        Some(count)
    }

    /// Notes that what had the size `old` now has `new`. `None` stands for no file.
    pub fn note_file(&mut self, name: &Path, old: Option<Size>, new: Option<Size>) {
        let new = new.map(|size| (SystemTime::now(), size));
        self.tally.change(name, old, new);
        if let Some(changes) = &mut self.changes {
            changes.insert(name.into(), new);
        }
    }

    pub fn note_directories(&mut self, change: i64) {
        self.tally.directories = self.tally.directories.saturating_add_signed(change);
    }

    /// Returns the file with the size that it was counted at.
    pub fn least_recently_used(&mut self, uses: &Uses) -> Option<(Arc<Path>, Size)> {
        let order = self.tally.order.as_mut()?;
        loop {
            let (time, name) = order.by_time.first()?.clone();
            let (_, size) = order.by_name[&name];
            match uses.cell(name.as_os_str().as_bytes()).load(Relaxed) {
                // Its cell can be shared with a name whose reads do count.
                read if read > time && !is_action_result(&name) => order.set(&name, Some((read, size))),
                _ => return Some((name, size)),
            }
        }
    }
}
