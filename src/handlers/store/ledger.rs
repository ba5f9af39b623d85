//! How full a volume is, and which of its files has been out of use for longest. It blocks.

#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

const USE_CELLS: usize = 1 << 20;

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

#[derive(Default)]
pub(super) struct Ledger {
    /// These two are right only once the files have been counted.
    pub used: u64,
    /// Files and directories.
    pub names: u64,
    /// For uploads in progress.
    pub reserved: u64,
    /// Kept only where files may be evicted.
    order: Option<Order>,
    /// When the files may be counted again; `None` if they never were.
    next_count: Option<Instant>,
}

#[derive(Default)]
struct Order {
    by_time: BTreeSet<(Time, Arc<Path>)>,
    /// With each file's size.
    by_name: HashMap<Arc<Path>, (Time, u64)>,
}

impl Order {
    fn set(&mut self, name: &Path, now: Option<(Time, u64)>) {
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

/// Empty files and directories take up the disk and our memory too.
pub(super) fn max_names(max_size: u64) -> u64 {
    (max_size / 512).max(4096)
}

impl Ledger {
    pub fn is_ready(&self, evicts: bool) -> bool {
        self.next_count.is_some() && (self.order.is_some() || !evicts)
    }

    /// People delete files by hand, so a count is repeated before it is acted on, but seldom enough to be cheap.
    pub fn is_stale(&self) -> bool {
        self.next_count.is_none_or(|next| Instant::now() >= next)
    }

    pub fn count(&mut self, root: &Path, except: &Path, evicts: bool) -> io::Result<()> {
        let (began, mut used, mut names, mut directories) = (Instant::now(), 0, 0, vec![PathBuf::new()]);
        let mut order = (evicts || self.order.is_some()).then(Order::default);
        while let Some(directory) = directories.pop() {
            let entries = match std::fs::read_dir(root.join(&directory)) {
                // Such as `lost+found`.
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                entries => entries?,
            };
            for entry in entries.filter_map(Result::ok) {
                let (name, Ok(found)) = (directory.join(entry.file_name()), entry.metadata()) else {
                    continue;
                };
                names += u64::from(name != except);
                if found.is_dir() && name != except {
                    directories.push(name);
                } else if found.is_file() {
                    used += found.len();
                    let time = micros(found.modified()?.max(found.accessed()?));
                    order.iter_mut().for_each(|order| order.set(&name, Some((time, found.len()))));
                }
            }
        }
        let rest = Duration::from_secs(1).max(began.elapsed() * 100);
        (self.used, self.names, self.order, self.next_count) =
            (used, names, order, Some(Instant::now() + rest));
        Ok(())
    }

    /// Notes that what had `old` bytes now has `new`. `None` stands for no such name.
    pub fn note(&mut self, name: &Path, old: Option<u64>, new: Option<u64>) {
        self.used = self.used.saturating_sub(old.unwrap_or(0)) + new.unwrap_or(0);
        self.names = self.names.saturating_sub(old.is_some().into()) + u64::from(new.is_some());
        self.order
            .iter_mut()
            .for_each(|order| order.set(name, new.map(|size| (micros(SystemTime::now()), size))));
    }

    pub fn has_candidates(&self) -> bool {
        self.order.as_ref().is_some_and(|order| !order.by_time.is_empty())
    }

    /// With the size that it was counted at.
    pub fn least_recently_used(&mut self, uses: &Uses) -> Option<(Arc<Path>, u64)> {
        let order = self.order.as_mut()?;
        loop {
            let (time, name) = order.by_time.first()?.clone();
            let (_, size) = order.by_name[&name];
            match uses.cell(name.as_os_str().as_bytes()).load(Relaxed) {
                read if read > time => order.set(&name, Some((read, size))),
                _ => return Some((name, size)),
            }
        }
    }
}
