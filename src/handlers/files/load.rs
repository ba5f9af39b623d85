//! One look-up, from a key to an entry and its bytes. It blocks, and is one offloaded job, so that a
//! cold file costs one hand-off however many system calls it takes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::cache::{Entry, Shared};
use super::directory::Root;
use super::disk::{self, Mounts, Opened, Passage, Stop, Walk};
use super::entry::{Found, Key, Source};
use super::form::{Made, Maker};
use super::locate::{Located, Locator, relative};

/// Up to here, reading a file in the same job is cheaper than a second job to send it without a copy.
const READ_UP_TO_BYTES: u64 = 64 << 10;

/// How often a file that keeps changing under the read is tried.
const ATTEMPTS: usize = 8;

#[derive(Clone)]
pub(super) struct Order {
    pub cache: Arc<Shared>,
    pub root: Arc<Root>,
    pub key: Key,
    /// The loop had taken in all events, so an entry that shows no change can be believed.
    pub caught_up: bool,
    pub effort: Effort,
}

/// How far a look-up goes to compress.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    /// Only if that takes a moment, since a request waits.
    Quick,
    /// It may queue for its turn.
    Patient,
    /// Not at all: the compressed form has just found no room.
    None,
}

pub(super) struct Loaded {
    pub entry: Arc<Entry>,
    /// For a file whose bytes the cache does not hold.
    pub source: Option<Source>,
}

impl Order {
    pub fn load(&self, mounts: &Mounts, passage: &Passage) -> Result<Loaded, Stop> {
        self.cache.loads.fetch_add(1, Relaxed);
        let previous = self.cache.store.get(&self.key);
        if let Some(loaded) = previous.as_ref().and_then(|entry| self.reuse(entry, mounts, passage)) {
            return Ok(loaded);
        } else if previous.is_none() && self.is_a_new_miss(mounts, passage) {
            self.report_missing();
            return Ok(Loaded {
                entry: Entry::unheld(self.key.clone(), Found::Missing).into(),
                source: None,
            });
        }
        for _ in 0..ATTEMPTS {
            let mut locator =
                Locator { root: &self.root, walk: Walk::new(&self.cache.watcher, mounts, passage) };
            match self.look(&mut locator, previous.as_deref()) {
                Ok(None) => {}
                Ok(Some(seen)) => {
                    let compressed = seen.found.form().is_some_and(|form| form.origin.compressed.is_some());
                    let loaded = self.keep(seen, locator.walk, previous.as_deref())?;
                    let refused = compressed && loaded.entry.blob.is_none();
                    return if refused {
                        Self { effort: Effort::None, ..self.clone() }.load(mounts, passage)
                    } else {
                        Ok(loaded)
                    };
                }
                Err(Stop::Failed(error)) => {
                    let found = self.explain(error)?;
                    if matches!(found, Found::Forbidden) {
                        locator.walk.stop_watching();
                    }
                    return Ok(self.keep(Seen::without_file(found), locator.walk, previous.as_deref())?);
                }
                Err(enter) => return Err(enter),
            }
        }
        Err(io::Error::new(io::ErrorKind::ResourceBusy, "the file keeps changing while it is read").into())
    }

    /// Scanners ask for endless names once each. Such a name is worth one system call, and no watches or memory
    /// until it is asked for again.
    fn is_a_new_miss(&self, mounts: &Mounts, passage: &Passage) -> bool {
        let options = &self.root.options;
        let has_other_places =
            options.extensionless || !options.keep_previous.is_zero() || self.key.path.ends_with(b"/");
        let probe = |root: &Path| {
            let name = root.join(relative(&self.key.path));
            // Only then does the text of a path tell its mounts.
            let is_plain = !["/..", "//"].iter().any(|detour| root.to_string_lossy().contains(detour));
            (is_plain && mounts.passage(&name).lane() == passage.lane()).then(|| disk::is_missing(&name))?
        };
        let behind_links = || {
            let mut locator =
                Locator { root: &self.root, walk: Walk::new(&self.cache.watcher, mounts, passage) };
            locator.walk.stop_watching();
            probe(&locator.base().ok()?.path)
        };
        let is_missing = || probe(&self.root.path).or_else(behind_links) == Some(true);
        !has_other_places && self.cache.is_first_sighting(self.key.hash, is_missing)
    }

    fn report_missing(&self) {
        tracing::debug!("{:?} does not exist, or has no index.html", self.name());
    }

    /// Answers from an entry that another loop has made, or that has no bytes and is to get none.
    fn reuse(&self, entry: &Arc<Entry>, mounts: &Mounts, passage: &Passage) -> Option<Loaded> {
        (self.caught_up && self.effort == Effort::Quick && self.cache.is_current(entry)).then_some(())?;
        let source = match entry.found.form().filter(|_| entry.blob.is_none()) {
            None => None,
            Some(form) if form.origin.digest.is_some() && self.has_earned_room(entry, form.length) => {
                return None;
            }
            Some(form) => {
                passage.includes(mounts.passage(&form.origin.path).lane()).then_some(())?;
                let file =
                    Opened::new(&form.origin.path).ok().filter(|file| file.stamp == form.origin.stamp)?;
                Some(source_of(file, None).ok()?)
            }
        };
        Some(Loaded { entry: Arc::clone(entry), source })
    }

    /// Only half of its uses count, so that files at the margin do not keep changing places by chance.
    fn has_earned_room(&self, entry: &Entry, length: u64) -> bool {
        self.cache.store.would_admit(length as usize, entry.uses.load(Relaxed) / 2)
    }

    /// `None` if the file changed under it.
    fn look(&self, locator: &mut Locator<'_>, previous: Option<&Entry>) -> Result<Option<Seen>, Stop> {
        Ok(Some(Seen::without_file(match locator.locate(&self.key.path)? {
            Located::File(target) => {
                let made = Maker { order: self, locator, previous }.make(&target)?;
                return Ok(made.map(|Made { form, file, bytes }| Seen {
                    found: Found::File(form),
                    file: Some(file),
                    bytes,
                    expires: target.expires,
                }));
            }
            Located::Directory => Found::Directory,
            Located::Unindexed => Found::Unindexed,
            Located::Missing => {
                self.report_missing();
                Found::Missing
            }
        })))
    }

    fn name(&self) -> PathBuf {
        self.root.path.join(relative(&self.key.path))
    }

    /// What a failure means to the client, unless it is the server's own.
    fn explain(&self, error: io::Error) -> io::Result<Found> {
        let found = match error.kind() {
            io::ErrorKind::PermissionDenied => Found::Forbidden,
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidFilename => {
                Found::Missing
            }
            _ if error.raw_os_error() == Some(libc::ELOOP) => Found::Missing,
            _ => return Err(error),
        };
        tracing::warn!("not serving {:?}: {error}", self.name());
        Ok(found)
    }

    fn keep(&self, seen: Seen, walk: Walk<'_>, previous: Option<&Entry>) -> io::Result<Loaded> {
        let Seen { found, file, mut bytes, expires } = seen;
        let (basis, watches) = walk.finish().unzip();
        let uses = previous.map_or(0, |previous| previous.uses.load(Relaxed)).saturating_add(1).into();
        let digest = |found: &Found| found.form()?.origin.digest;
        let shelved = self.effort != Effort::Quick
            || previous.is_some_and(|old| old.shelved && digest(&old.found) == digest(&found));
        let quiet_seconds = found.form().map_or(0, |form| form.origin.stamp.quiet_time().as_secs()).into();
        let entry =
            Entry { basis, expires, quiet_seconds, uses, shelved, ..Entry::unheld(self.key.clone(), found) };
        if self.cache.watcher.is_over_budget() {
            self.cache.store.free_watches(entry.uses.load(Relaxed), |entry| self.cache.is_current(entry));
        }
        let entry = self.cache.store.insert(entry, &mut bytes, watches);
        let unheld =
            entry.found.form().is_some_and(|form| entry.blob.is_none() && form.origin.compressed.is_none());
        let source = file.filter(|_| unheld).map(|file| source_of(file, bytes)).transpose()?;
        Ok(Loaded { entry, source })
    }
}

struct Seen {
    found: Found,
    file: Option<Opened>,
    bytes: Option<Vec<u8>>,
    expires: Option<Instant>,
}

impl Seen {
    fn without_file(found: Found) -> Self {
        Self { found, file: None, bytes: None, expires: None }
    }
}

fn source_of(file: Opened, bytes: Option<Vec<u8>>) -> io::Result<Source> {
    if file.stamp.size <= READ_UP_TO_BYTES
        && let Some(bytes) = bytes.map_or_else(|| file.read(), |bytes| Ok(Some(bytes)))?
    {
        return Ok(Source::Memory(bytes.into()));
    }
    file.into_version().map(Source::Disk)
}
