//! One look-up, from a key to an entry and its bytes.
//!
//! It is one job, so a cold file costs one hand-off however many operations it takes. It begins on the
//! mount's ring and sets no watches. Only for what is worth keeping does it start again on a thread.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::cache::{Load, Shared, recheck};
use super::directory::{Root, relative};
use super::disk::{Scope, Stop, Storage, Walk};
use super::disks::Job;
use super::entry::{Entry, Found, Key, Origin, Source};
use super::locate::{Located, Locator, Target, joined};
use super::media::{self, MediaType};
use super::represent::{Maker, Outcome};
use super::representation::Subject;
use super::siblings;
use crate::fs::Io;

/// How often a file that keeps changing under the read is tried.
const ATTEMPTS: usize = 8;

/// Scanners ask for endless names once each, so word that there is no file is kept only after so many requests.
const ABSENCE_REQUESTS: u32 = 3;

/// For how long work on one version is not ordered again: once it is under way, and once it has found no room.
const ORDERED_TIME: Duration = Duration::from_secs(5);
const REFUSED_TIME: Duration = Duration::from_secs(60);

pub(super) struct Lookup {
    pub cache: Arc<Shared>,
    pub root: Arc<Root>,
    pub key: Key,
    /// The loop had taken in all events, so an entry that shows no change can be believed.
    pub caught_up: bool,
    /// Recent requests for the key, roughly.
    pub requests: u32,
    /// The request came by plain HTTP/1, which sends a file from the disk without a copy.
    pub is_zero_copy: bool,
    /// No request waits for it, so it may take its time.
    pub is_background: bool,
    /// It sets watches, so that the cache can keep what it finds.
    pub may_keep: bool,
}

pub(super) struct Loaded {
    pub entry: Arc<Entry>,
    /// For a file whose bytes the entry does not have.
    pub source: Option<Source>,
    /// A look-up in the background would leave something better in the cache.
    pub wants_background: bool,
}

impl From<Arc<Entry>> for Loaded {
    fn from(entry: Arc<Entry>) -> Self {
        Self { entry, source: None, wants_background: false }
    }
}

enum Attempt {
    Done(Loaded),
    WorthWatching,
    Changed,
}

impl Job for Lookup {
    type Output = Loaded;

    async fn run(&mut self, io: &Io, scope: Scope<'_>) -> Result<Loaded, Stop> {
        let cache = Arc::clone(&self.cache);
        let previous = cache.store.get(&self.key);
        if let Some(previous) = &previous {
            let is_current = self.caught_up && previous.is_current(&cache.watcher);
            if is_current && previous.origin.as_ref().is_none_or(|origin| origin.is_trusted()) {
                return Ok(Arc::clone(previous).into());
            } else if io.shares_thread() {
                return Err(Stop::NeedsThread);
            } else if is_current && Box::pin(recheck(io, &cache, previous)).await {
                return Ok(Arc::clone(previous).into());
            }
            self.requests = self.requests.max(previous.uses.load(Relaxed));
            self.may_keep = true;
        }
        for _ in 0..ATTEMPTS {
            if self.may_keep && io.shares_thread() {
                return Err(Stop::NeedsThread);
            }
            let loaded = match self.attempt(io, scope, previous.as_ref()).await {
                Ok(Attempt::Done(loaded)) => loaded,
                Ok(Attempt::WorthWatching) => {
                    self.may_keep = true;
                    continue;
                }
                Ok(Attempt::Changed) => continue,
                Err(Stop::Failed(error)) => self.passing(self.explain(error)?, None),
                Err(stop) => return Err(stop),
            };
            if let Some(outdated) = previous.filter(|previous| !Arc::ptr_eq(previous, &loaded.entry)) {
                cache.store.remove(&outdated);
            }
            return Ok(loaded);
        }
        Err(io::Error::new(io::ErrorKind::ResourceBusy, "the file keeps changing while it is read").into())
    }
}

impl Lookup {
    pub fn name(&self) -> PathBuf {
        joined(&self.root.path, relative(&self.key.path))
    }

    async fn attempt(
        &self,
        io: &Io,
        scope: Scope<'_>,
        previous: Option<&Arc<Entry>>,
    ) -> Result<Attempt, Stop> {
        let walk = if self.may_keep { Walk::watched(scope, usize::MAX) } else { Walk::unwatched(scope) };
        let mut locator = Locator::new(io, &self.cache, &self.root, walk, self.caught_up)?;
        let found = match locator.locate(&self.key.path).await? {
            Located::File(target) => return self.with_file(io, locator, target, previous).await,
            Located::Directory => Found::Directory,
            Located::Unindexed => Found::Unindexed,
            Located::Missing => {
                tracing::debug!("{:?} does not exist, or has no index.html", self.name());
                Found::Missing
            }
        };
        let is_worth_watching = self.requests >= ABSENCE_REQUESTS
            && scope.passage.lane().is_local()
            && !scope.watcher.is_over_budget()
            && self.cache.store.would_admit(Load::Nothing, self.requests);
        Ok(if locator.walk.is_watching() && (is_worth_watching || previous.is_some()) {
            Attempt::Done(self.keep(Entry::new(self.key.clone(), found), locator).into())
        } else if is_worth_watching && !self.may_keep {
            Attempt::WorthWatching
        } else {
            Attempt::Done(self.passing(found, None))
        })
    }

    async fn with_file(
        &self,
        io: &Io,
        mut locator: Locator<'_>,
        target: Target,
        previous: Option<&Arc<Entry>>,
    ) -> Result<Attempt, Stop> {
        let Self { cache, root, key, .. } = self;
        let stamp = target.file.stamp();
        let media = MediaType::of(&target.name, &root.options.types);
        let media = if root.options.code_as_text { media.inert() } else { media };
        let subject = Subject {
            root,
            role: key.variant.role,
            name: &target.name,
            media,
            varies: root.options.compress && media.may_have_siblings() && !media::is_svgz(&target.name),
            modified: stamp.modified,
        };
        let accepted = key.variant.accepted;
        let siblings = match subject.varies && !accepted.is_plain() {
            true => Box::pin(siblings::open(&mut locator, cache, &target, accepted)).await?,
            false => Vec::new(),
        };
        let mount = locator.walk.scope.mounts.along(target.file.path()).last();
        let maker = Maker {
            io,
            cache,
            subject: &subject,
            plain: &target.file,
            accepted,
            previous,
            requests: self.requests,
            is_zero_copy: self.is_zero_copy,
            work: cache.memory.hash((key.hash, stamp)),
            may_keep: self.may_keep,
            is_background: self.is_background,
            is_in_memory: mount.is_some_and(|mount| mount.storage == Storage::Memory),
        };
        tracing::debug!("the file is {:?}", target.file.path());
        // Before the description, so that an entry which gets no date is sure to expire.
        let dated_at = subject.time_until_dated().and_then(|time| Instant::now().checked_add(time));
        let describe = |facts| Found::File(subject.describe(facts, cache.memory.is_false_stamp(stamp)));
        let (origin, blob) = match maker.make(&siblings).await? {
            Outcome::WorthWatching => return Ok(Attempt::WorthWatching),
            Outcome::Changed => return Ok(Attempt::Changed),
            Outcome::Passing { facts, source, wants_background } => {
                let mut loaded = self.passing(describe(facts), Some(source));
                if wants_background && !cache.memory.is_postponed(maker.work) {
                    cache.memory.postpone(maker.work, ORDERED_TIME);
                    loaded.wants_background = true;
                }
                return Ok(Attempt::Done(loaded));
            }
            Outcome::Kept { origin, blob } => (origin, Some(blob)),
            Outcome::Unchanged => {
                let previous = previous.expect("it is what is unchanged");
                let is_as_good = previous.basis.is_none()
                    && !locator.walk.is_watching()
                    && !previous.has_lapsed(Instant::now())
                    && previous.expires == target.release.as_ref().map(|(_, until)| *until);
                if is_as_good {
                    previous.uses.store(self.requests.saturating_add(1), Relaxed);
                    return Ok(Attempt::Done(Arc::clone(previous).into()));
                }
                (Box::new(copy(previous.origin.as_ref().expect("it has bytes"))), previous.blob.clone())
            }
        };
        let entry = Entry {
            blob,
            expires: dated_at.into_iter().chain(target.release.as_ref().map(|(_, until)| *until)).min(),
            ..Entry::new(key.clone(), describe(origin.facts))
        };
        let entry = self.keep(Entry { origin: Some(origin), ..entry }, locator);
        if entry.retired.load(Relaxed) && (self.is_background || !accepted.is_plain()) {
            cache.memory.postpone(maker.work, REFUSED_TIME);
        } else if self.is_background {
            cache.memory.postpone(maker.work, Duration::ZERO);
        }
        Ok(Attempt::Done(entry.into()))
    }

    fn passing(&self, found: Found, source: Option<Source>) -> Loaded {
        Loaded { entry: Arc::new(Entry::new(self.key.clone(), found)), source, wants_background: false }
    }

    fn keep(&self, entry: Entry, locator: Locator<'_>) -> Arc<Entry> {
        let Shared { store, watcher, .. } = &*self.cache;
        let anchors = locator.anchors();
        let (basis, watches) = locator.walk.finish().unzip();
        if watcher.is_over_budget() {
            store.free_watches(self.requests, watcher);
        }
        store.insert(Entry { basis, anchors, uses: self.requests.into(), ..entry }, watches)
    }

    /// Returns what a failure means to the client, unless it is the server's own.
    fn explain(&self, error: io::Error) -> io::Result<Found> {
        use io::ErrorKind::*;
        let found = match error.kind() {
            PermissionDenied => Found::Forbidden,
            NotFound | NotADirectory | IsADirectory | InvalidFilename => Found::Missing,
            _ if error.raw_os_error() == Some(libc::ELOOP) => Found::Missing,
            _ => return Err(error),
        };
        // An error that is only a kind has been logged already.
        if error.get_ref().is_some() || error.raw_os_error().is_some() {
            self.cache.memory.warn_once(format_args!("not serving {:?}: {error}", self.name()));
        }
        Ok(found)
    }
}

/// Returns the origin of files whose stamps have just been found unchanged.
fn copy(origin: &Origin) -> Origin {
    let may_be_mapped = origin.may_be_mapped.load(Relaxed);
    Origin {
        inputs: origin.inputs.clone(),
        may_be_mapped: AtomicBool::new(may_be_mapped),
        read_at: if may_be_mapped { origin.verified_at() } else { Instant::now() },
        verified_after: AtomicU64::new(0),
        ..*origin
    }
}
