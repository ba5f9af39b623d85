//! A store's directory. Whatever takes the lock here blocks, and runs in a job.
//!
//! One lock is held from the check of a request's conditions to the change that it makes, so of two
//! racing requests only one sees the old file.

#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, UnlinkatFlags, eaccess, unlinkat};

use super::census::Census;
use super::found::{Found, modified};
use super::ledger::{Ledger, Size, Uses, max_names};
use super::name::{DRAFTS, Name, is_action_result};
use super::options::Options;
use super::refusal::{Refusal, is_full};
use crate::error_context;
use crate::handlers::files::{self, Directory};
use crate::http::{CleanPath, Headers, StatusCode};

/// A store of up to so many names is counted on the spot, in milliseconds, and a larger one in the background.
const COUNTED_AT_ONCE: u64 = 5000;

/// An upload evicts more files than this only to make room for itself, since other changes wait meanwhile.
const EVICTED_AT_ONCE: usize = 256;

/// The directory of a [`Store`](super::Store). Make one for each directory, and clone it for each loop.
#[derive(Clone)]
pub struct Volume(Arc<Shared>);

struct Shared {
    path: PathBuf,
    ledger: Mutex<Ledger>,
    uses: OnceLock<Uses>,
    /// Locked, to tell another process that the drafts are in use.
    claim: OnceLock<crate::fs::File>,
    /// How it is served, by `Cache-Control`. Stores that share one share what is cached of it.
    directories: Mutex<HashMap<String, Directory>>,
}

pub(super) struct Description {
    /// `None` for a directory.
    pub length: Option<u64>,
    pub modified: SystemTime,
}

impl Volume {
    /// Checks that `path` is a directory that can be written to, and changes nothing. This blocks.
    pub fn new(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        eaccess(&path.join("."), AccessFlags::R_OK | AccessFlags::W_OK | AccessFlags::X_OK).map_err(
            |errno| error_context(errno.into(), format_args!("cannot store in {}", path.display())),
        )?;
        Ok(Self(Arc::new(Shared {
            path,
            ledger: Mutex::default(),
            uses: OnceLock::new(),
            claim: OnceLock::new(),
            directories: Mutex::default(),
        })))
    }

    pub(super) fn directory(&self, cache_control: &str) -> io::Result<Directory> {
        let mut directories = self.0.directories.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(directory) = directories.get(cache_control) {
            return Ok(directory.clone());
        }
        // Without compression a file has one tag, and no upload can stand in for another as its sibling.
        let serving = files::Options {
            compress: false,
            dot_names: true,
            code_as_text: true,
            cache_control: cache_control.into(),
            ..Default::default()
        };
        let directory = Directory::of_store(self.path().into(), serving)?;
        directories.insert(cache_control.into(), directory.clone());
        Ok(directory)
    }

    pub(super) fn prepare(&self, options: &Options) -> io::Result<()> {
        let prepare = || {
            if self.0.claim.get().is_none() {
                let claim = self.claim_drafts()?;
                self.0.claim.get_or_init(|| claim);
            }
            self.count_if_needed(&mut self.ledger(), options)
        };
        prepare()
            .map_err(|error| error_context(error, format_args!("cannot store in {}", self.path().display())))
    }

    fn claim_drafts(&self) -> io::Result<crate::fs::File> {
        self.make_drafts()?;
        let drafts = File::open(self.drafts())?;
        // Otherwise they belong to a server that is still finishing its uploads.
        if !matches!(drafts.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            std::fs::read_dir(self.drafts())?.try_for_each(|draft| std::fs::remove_file(draft?.path()))?;
        }
        let _unsupported = drafts.lock_shared();
        Ok(crate::fs::File::adopt(drafts, self.drafts()))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0.path
    }

    pub(super) fn drafts(&self) -> PathBuf {
        self.path().join(DRAFTS)
    }

    pub(super) fn make_drafts(&self) -> io::Result<()> {
        match nix::unistd::mkdir(&self.drafts(), Mode::S_IRWXU) {
            Err(Errno::EEXIST) if std::fs::symlink_metadata(self.drafts())?.is_dir() => Ok(()),
            made => Ok(made?),
        }
    }

    /// Notes a read, without blocking. Bazel reads an action's result far more often than its blobs, so
    /// that is left to age with them.
    pub(super) fn note_use(&self, path: CleanPath<'_>) {
        if let Some(uses) = self.0.uses.get()
            && let Some(name) = path.as_bytes().get(1..)
            && !is_action_result(OsStr::from_bytes(name).as_ref())
        {
            uses.note(name);
        }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn count_if_needed(&self, ledger: &mut Ledger, options: &Options) -> io::Result<()> {
        if options.evict {
            self.0.uses.get_or_init(Uses::new);
        }
        let is_needed = options.max_size.is_some() || options.evict;
        if is_needed && ledger.needs_count(options.evict) { self.count(ledger, options) } else { Ok(()) }
    }

    /// Counts the files. While a large store is counted, changes go on by what was known before.
    fn count(&self, ledger: &mut Ledger, options: &Options) -> io::Result<()> {
        let mut census = Census::new(self.path(), options.evict || ledger.has_order());
        if ledger.names() < COUNTED_AT_ONCE && census.advance(COUNTED_AT_ONCE)? {
            ledger.end_count(Some(census.finish()));
            return Ok(());
        }
        let volume = Arc::downgrade(&self.0);
        let count_rest = move || {
            let counted = loop {
                match census.advance(COUNTED_AT_ONCE) {
                    Ok(false) if volume.strong_count() > 0 => {}
                    outcome => break outcome.map(|_| census.finish()),
                }
            };
            let Some(volume) = volume.upgrade().map(Self) else { return };
            let counted =
                counted.inspect_err(|error| tracing::warn!("cannot count {:?}: {error}", volume.path()));
            // Freeing the old tally takes a while, so it comes after the lock.
            let outdated = volume.ledger().end_count(counted.ok());
            drop(outdated);
        };
        std::thread::Builder::new().name("census".into()).spawn(count_rest)?;
        ledger.begin_count();
        Ok(())
    }

    /// Whether `fits` holds, if need be after a new count.
    fn has_room(
        &self,
        ledger: &mut Ledger,
        options: &Options,
        fits: impl Fn(&Ledger) -> bool,
    ) -> io::Result<bool> {
        self.count_if_needed(ledger, options)?;
        if !fits(ledger) && ledger.is_stale() {
            self.count(ledger, options)?;
        }
        Ok(fits(ledger))
    }

    /// Whether a file could be put there now. Gives the size of the one that it would replace.
    pub(super) fn check(&self, name: &Name, conditions: &Headers) -> Result<u64, Refusal> {
        let found = Found::new(self.path(), &name.path)?;
        found.takes_file(conditions)?;
        Ok(found.size().map_or(0, |size| size.bytes))
    }

    /// Nothing is evicted for an upload until it is whole, so with eviction only the drafts must fit.
    pub(super) fn reserve(&self, bytes: u64, replaces: u64, options: &Options) -> Result<(), Refusal> {
        let mut ledger = self.ledger();
        let limit = options.max_size.unwrap_or(u64::MAX);
        let staying =
            |ledger: &Ledger| if options.evict { 0 } else { ledger.used(false).saturating_sub(replaces) };
        if !self
            .has_room(&mut ledger, options, |ledger| staying(ledger) + ledger.reserved + bytes <= limit)?
        {
            return Err(Refusal::FULL);
        }
        ledger.reserved += bytes;
        Ok(())
    }

    pub(super) fn unreserve(&self, bytes: u64) {
        if bytes > 0 {
            self.ledger().reserved -= bytes;
        }
    }

    /// Has `rename` put a file of `size` in place, and says whether the name is new.
    pub(super) fn replace(
        &self,
        name: &Name,
        conditions: &Headers,
        options: &Options,
        (size, reserved): (Size, &mut u64),
        rename: impl Fn(&OwnedFd, &OsStr) -> nix::Result<()>,
    ) -> Result<bool, Refusal> {
        let found = self.retry_when_full(options, 0, || {
            let mut ledger = self.ledger();
            ledger.reserved -= std::mem::take(reserved);
            let mut found = Found::new(self.path(), &name.path)?;
            found.takes_file(conditions)?;
            let old = found.size();
            self.make_way(&mut ledger, options, &mut found, old, size)?;
            rename(found.parent(), found.leaf)?;
            ledger.note_file(&name.path, old, Some(size));
            self.evict_to_limit(&mut ledger, options, &name.path, size);
            Ok(found)
        })?;
        found.sync_if(options.sync).map(|()| found.entry.is_none())
    }

    /// Makes the missing directories, if there is room for them and for `size` in place of `old`.
    fn make_way(
        &self,
        ledger: &mut Ledger,
        options: &Options,
        found: &mut Found<'_>,
        old: Option<Size>,
        size: Size,
    ) -> Result<(), Refusal> {
        let limit = options.max_size.unwrap_or(u64::MAX);
        let directories = found.missing.len() as u64;
        let charge = |size: Size| size.charge(options.evict);
        let fits = |ledger: &Ledger| {
            ledger.used(options.evict).saturating_sub(old.map_or(0, charge)) + charge(size) <= limit
                && ledger.names() + directories + u64::from(old.is_none()) <= max_names(limit)
        };
        if !self.has_room(ledger, options, fits)? && !options.evict {
            return Err(Refusal::FULL);
        }
        found.make_parents()?;
        ledger.note_directories(directories as i64);
        Ok(())
    }

    /// Repeats `change` while it finds the disk full and eviction can help. `bytes` are yet to be written.
    pub(super) fn retry_when_full<T>(
        &self,
        options: &Options,
        bytes: u64,
        mut change: impl FnMut() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            match change() {
                Err(Refusal::Disk(error))
                    if is_full(&error) && options.evict && self.evict_for_disk(&error, bytes) => {}
                outcome => return outcome,
            }
        }
    }

    /// Evicts one file, unless `bytes` would not fit even in place of them all.
    fn evict_for_disk(&self, error: &io::Error, bytes: u64) -> bool {
        // Under a quota, what the filesystem has free is not ours.
        let disk = nix::sys::statvfs::statvfs(self.path())
            .ok()
            .filter(|_| error.kind() == io::ErrorKind::StorageFull);
        let free = disk.map_or(0, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
        let mut ledger = self.ledger();
        bytes <= free.saturating_add(ledger.used(true)) && self.evict_one(&mut ledger, Path::new(""))
    }

    /// Evicts for `newcomer`. A store that is far over its limit comes down by a part with each upload.
    fn evict_to_limit(&self, ledger: &mut Ledger, options: &Options, newcomer: &Path, size: Size) {
        let Some(limit) = options.max_size.filter(|_| options.evict) else { return };
        // The count that is under way may find that there is room.
        let limit = if ledger.is_counting() { limit.saturating_add(limit / 8) } else { limit };
        let used_before = ledger.used(true).saturating_sub(size.on_disk);
        for evicted in 0.. {
            let fits = ledger.used(true) <= limit && ledger.names() <= max_names(limit);
            let has_done_its_share = evicted >= EVICTED_AT_ONCE && ledger.used(true) < used_before;
            if fits || has_done_its_share || !self.evict_one(ledger, newcomer) {
                return;
            }
        }
    }

    /// Removes the least recently used file, unless that is `newcomer`. One that cannot be removed goes to the
    /// back, so that the next upload does not meet it.
    fn evict_one(&self, ledger: &mut Ledger, newcomer: &Path) -> bool {
        let oldest = self.0.uses.get().and_then(|uses| ledger.least_recently_used(uses));
        let Some((name, size)) = oldest.filter(|(name, _)| **name != *newcomer) else { return false };
        match Found::new(self.path(), &name).and_then(|found| found.remove_with_parents(&name)) {
            Ok(directories) => ledger.note_directories(-(directories as i64)),
            Err(Refusal::Disk(error)) if error.kind() != io::ErrorKind::PermissionDenied => {
                ledger.note_file(&name, Some(size), Some(size));
                tracing::warn!("cannot evict {:?}: {error}", self.path().join(name));
                return false;
            }
            Err(_) => {}
        }
        ledger.note_file(&name, Some(size), None);
        true
    }

    /// A directory goes only if it is empty.
    pub(super) fn delete(&self, name: &Name, conditions: &Headers, sync: bool) -> Result<(), Refusal> {
        let delete = || {
            let mut ledger = self.ledger();
            let found = self.existing(name)?;
            found.meets(conditions)?;
            if name.path.as_os_str().is_empty() {
                return Err(Refusal::Client(StatusCode::FORBIDDEN, "the store itself cannot be deleted"));
            }
            let kind =
                if found.is_directory() { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
            unlinkat(found.parent(), found.leaf, kind)?;
            match found.size() {
                Some(size) => ledger.note_file(&name.path, Some(size), None),
                None => ledger.note_directories(-1),
            }
            drop(ledger);
            found.sync_if(sync)
        };
        delete().map_err(|refusal| refusal.about(&self.path().join(&name.path)))
    }

    pub(super) fn make_directory(&self, name: &Name, options: &Options) -> Result<(), Refusal> {
        let make = || {
            let mut ledger = self.ledger();
            let mut found = Found::new(self.path(), &name.path)?;
            if found.entry.is_some() {
                return Err(Refusal::Client(StatusCode::METHOD_NOT_ALLOWED, "that name exists already"));
            }
            found.missing.push(found.leaf);
            self.make_way(&mut ledger, options, &mut found, Some(Size::default()), Size::default())?;
            self.evict_to_limit(&mut ledger, options, &name.path, Size::default());
            drop(ledger);
            found.sync_if(options.sync)
        };
        self.retry_when_full(options, 0, make).map_err(|refusal| refusal.about(&self.path().join(&name.path)))
    }

    pub(super) fn describe(&self, name: &Name) -> Result<Description, Refusal> {
        let (_, entry) = self.existing(name)?.entry.ok_or(Refusal::MISSING)?;
        Ok(Description { length: entry.is_file().then_some(entry.len()), modified: modified(&entry) })
    }

    fn existing<'a>(&self, name: &'a Name) -> Result<Found<'a>, Refusal> {
        match Found::new(self.path(), &name.path) {
            Ok(found) if found.entry.is_some() && (found.is_directory() || !name.is_directory) => Ok(found),
            Err(Refusal::Disk(error)) => Err(Refusal::Disk(error)),
            _ => Err(Refusal::MISSING),
        }
    }
}
