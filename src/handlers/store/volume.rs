//! A store's directory. Whatever takes the lock here blocks, and runs in a job.
//!
//! One lock is held from the check of a request's conditions to the change that it makes, so of two
//! racing requests only one sees the old file.

#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, UnlinkatFlags, eaccess, unlinkat};

use super::found::{Found, modified};
use super::ledger::{Ledger, Uses, max_names};
use super::{Options, Refusal};
use crate::error::context;
use crate::http::{CleanPath, Headers, StatusCode};
use crate::sys::Fd;

/// The one name at the top that is not the clients'.
const DRAFTS: &str = ".ringloop-drafts";
const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;
const MAX_DEPTH: usize = 64;

/// The directory of a [`Store`](super::Store). Make one for each directory, and clone it for each loop.
#[derive(Clone)]
pub struct Volume(Arc<Shared>);

struct Shared {
    path: PathBuf,
    ledger: Mutex<Ledger>,
    uses: OnceLock<Uses>,
    /// Locked, to tell another process that the drafts are in use.
    claim: OnceLock<Fd>,
}

pub(super) fn is_reserved(path: CleanPath<'_>) -> bool {
    path.as_bytes()
        .split(|&byte| byte == b'/')
        .nth(1)
        .is_some_and(|top| top.eq_ignore_ascii_case(DRAFTS.as_bytes()))
}

/// A place in a volume.
pub(super) struct Name {
    /// Relative, and empty for the top.
    pub path: PathBuf,
    pub is_directory: bool,
}

impl Name {
    pub fn new(path: CleanPath<'_>) -> Result<Self, Refusal> {
        let bytes = path.as_bytes().strip_prefix(b"/").unwrap_or_default();
        let names = || bytes.split(|&byte| byte == b'/');
        if is_reserved(path) {
            return Err(Refusal::Client(StatusCode::FORBIDDEN, "that name is reserved"));
        } else if bytes.len() > MAX_PATH_BYTES
            || names().count() > MAX_DEPTH
            || names().any(|name| name.len() > MAX_NAME_BYTES)
        {
            return Err(Refusal::Client(
                StatusCode::URI_TOO_LONG,
                "a path has up to 1024 bytes and 64 names, each of up to 255",
            ));
        }
        let trimmed = bytes.trim_suffix(b"/");
        Ok(Self {
            path: OsStr::from_bytes(trimmed).into(),
            is_directory: bytes.is_empty() || trimmed != bytes,
        })
    }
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
        eaccess(&path.join("."), AccessFlags::R_OK | AccessFlags::W_OK | AccessFlags::X_OK)
            .map_err(|errno| context(errno.into(), format_args!("cannot store in {}", path.display())))?;
        let (ledger, uses, claim) = Default::default();
        Ok(Self(Arc::new(Shared { path, ledger, uses, claim })))
    }

    pub(super) fn prepare(&self, options: &Options) -> io::Result<()> {
        let prepare = || {
            if self.0.claim.get().is_none() {
                let claim = self.claim_drafts()?;
                self.0.claim.get_or_init(|| claim);
            }
            self.count_if_needed(&mut self.ledger(), options)
        };
        prepare().map_err(|error| context(error, format_args!("cannot store in {}", self.path().display())))
    }

    fn claim_drafts(&self) -> io::Result<Fd> {
        self.make_drafts()?;
        let drafts = File::open(self.drafts())?;
        // Otherwise they belong to a server that is still finishing its uploads.
        if !matches!(drafts.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            std::fs::read_dir(self.drafts())?.try_for_each(|draft| std::fs::remove_file(draft?.path()))?;
        }
        let _unsupported = drafts.lock_shared();
        Ok(Fd::file(drafts))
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

    /// Does not block.
    pub(super) fn note_use(&self, path: CleanPath<'_>) {
        self.0.uses.get().zip(path.as_bytes().get(1..)).inspect(|(uses, name)| uses.note(name));
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.ledger.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn count_if_needed(&self, ledger: &mut Ledger, options: &Options) -> io::Result<()> {
        if options.max_size.is_none() || ledger.is_ready(options.evict) {
            return Ok(());
        } else if options.evict {
            self.0.uses.get_or_init(Uses::new);
        }
        ledger.count(self.path(), DRAFTS.as_ref(), options.evict)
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
            ledger.count(self.path(), DRAFTS.as_ref(), options.evict)?;
        }
        Ok(fits(ledger))
    }

    /// Whether a file could be put there now. Gives the size of the one that it would replace.
    pub(super) fn check(&self, name: &Name, conditions: &Headers) -> Result<u64, Refusal> {
        let found = Found::new(self.path(), &name.path)?;
        found.takes_file(conditions).map(|()| found.size())
    }

    /// Nothing is evicted for an upload until it is whole, so with eviction only the drafts must fit.
    pub(super) fn reserve(&self, bytes: u64, replaces: u64, options: &Options) -> Result<(), Refusal> {
        let (mut ledger, limit) = (self.ledger(), options.max_size.unwrap_or(u64::MAX));
        let staying = |ledger: &Ledger| if options.evict { 0 } else { ledger.used.saturating_sub(replaces) };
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

    /// Has `rename` put a file of `size` bytes in place, and says whether the name is new.
    pub(super) fn replace(
        &self,
        name: &Name,
        conditions: &Headers,
        options: &Options,
        (size, reserved): (u64, &mut u64),
        rename: impl FnOnce(&OwnedFd, &OsStr) -> nix::Result<()>,
    ) -> Result<bool, Refusal> {
        let mut ledger = self.ledger();
        ledger.reserved -= std::mem::take(reserved);
        let mut found = Found::new(self.path(), &name.path)?;
        found.takes_file(conditions)?;
        let old = found.entry.as_ref().map(|_| found.size());
        self.make_way(&mut ledger, options, &mut found, old, size)?;
        rename(found.parent(), found.leaf)?;
        ledger.note(&name.path, old, Some(size));
        self.evict(&mut ledger, options, &name.path);
        drop(ledger);
        found.sync_if(options.sync).map(|()| found.entry.is_none())
    }

    /// Makes the missing directories, if there is room for them and for `size` bytes in place of `old`.
    fn make_way(
        &self,
        ledger: &mut Ledger,
        options: &Options,
        found: &mut Found<'_>,
        old: Option<u64>,
        size: u64,
    ) -> Result<(), Refusal> {
        let (limit, directories) = (options.max_size.unwrap_or(u64::MAX), found.missing.len() as u64);
        let has_names =
            |ledger: &Ledger| ledger.names + directories + u64::from(old.is_none()) <= max_names(limit);
        let fits = |ledger: &Ledger| {
            ledger.used.saturating_sub(old.unwrap_or(0)) + size <= limit && has_names(ledger)
        };
        let can_evict = |ledger: &Ledger| options.evict && ledger.has_candidates();
        if !self.has_room(ledger, options, fits)? && !can_evict(ledger) {
            return Err(Refusal::FULL);
        }
        ledger.names += directories;
        Ok(found.make_parents()?)
    }

    /// Stops at the first failure. That file goes to the back, so that the next upload does not meet it.
    fn evict(&self, ledger: &mut Ledger, options: &Options, newcomer: &Path) {
        let Some((limit, uses)) = options.max_size.zip(self.0.uses.get()).filter(|_| options.evict) else {
            return;
        };
        while (ledger.used > limit || ledger.names > max_names(limit))
            && let Some((name, size)) =
                ledger.least_recently_used(uses).filter(|(name, _)| **name != *newcomer)
        {
            match Found::new(self.path(), &name).and_then(|found| found.remove_with_parents(&name)) {
                Ok(directories) => ledger.names = ledger.names.saturating_sub(directories),
                Err(Refusal::Disk(error)) if error.kind() != io::ErrorKind::PermissionDenied => {
                    ledger.note(&name, Some(size), Some(size));
                    return tracing::warn!("cannot evict {:?}: {error}", self.path().join(name));
                }
                Err(_) => {}
            }
            ledger.note(&name, Some(size), None);
        }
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
            ledger.note(&name.path, Some(found.size()), None);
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
            self.make_way(&mut ledger, options, &mut found, Some(0), 0)?;
            self.evict(&mut ledger, options, &name.path);
            drop(ledger);
            found.sync_if(options.sync)
        };
        make().map_err(|refusal| refusal.about(&self.path().join(&name.path)))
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
