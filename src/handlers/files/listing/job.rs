//! Makes a listing, and keeps what is likely to pay. It blocks.
//!
//! Keeping a page takes a watch for each entry, which costs more than listing it. So that is done only for a
//! directory of one page that has come out the same twice. Of a larger directory the sorted names are kept,
//! for as long as its own stamp stands.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::names::OpenDirectory;
use super::page;
use super::view::{Column, View};
use crate::fs::Io;
use crate::handlers::files::cache::{Load, Shared};
use crate::handlers::files::directory::Root;
use crate::handlers::files::disk::{Basis, Scope, Stop, Walk};
use crate::handlers::files::disks::Job;
use crate::handlers::files::entry::{Blob, BlobId, Entry, Found, Key};
use crate::handlers::files::locate::Locator;

/// For how long something is kept of which not every change is heard of.
const KEPT_TIME: Duration = Duration::from_secs(8);

/// The sorted names of a large directory count as so many uses, since they stand for all of its pages.
const USES_OF_NAMES: u32 = 16;

pub(super) struct Listing {
    pub cache: Arc<Shared>,
    pub root: Arc<Root>,
    pub key: Key,
    pub name: PathBuf,
    pub title: String,
    pub view: View,
    /// The loop had taken in all events, so an entry that shows no change can be believed.
    pub caught_up: bool,
    /// It has been moved to where large directories wait.
    pub is_large: bool,
}

pub(super) struct Listed {
    pub page: Bytes,
    pub entry: Option<Arc<Entry>>,
}

impl From<Arc<Entry>> for Listed {
    fn from(entry: Arc<Entry>) -> Self {
        Self { page: entry.blob.as_ref().map(Blob::share).unwrap_or_default(), entry: Some(entry) }
    }
}

/// A page, and its number of entries unless there are other pages.
struct Written {
    page: Vec<u8>,
    size_if_alone: Option<usize>,
}

impl Job for Listing {
    type Output = Listed;

    async fn run(&mut self, io: &Io, scope: Scope<'_>) -> Result<Listed, Stop> {
        let listed = self.list(io, scope);
        self.is_large |= matches!(listed, Err(Stop::TakesLong));
        listed
    }
}

impl Listing {
    fn list(&self, io: &Io, scope: Scope<'_>) -> Result<Listed, Stop> {
        let Shared { store, memory, watcher, .. } = &*self.cache;
        let previous = store.get(&self.key);
        if let Some(entry) = previous.as_ref().filter(|entry| self.caught_up && entry.is_current(watcher)) {
            return Ok(Arc::clone(entry).into());
        }
        self.cache.loads.fetch_add(1, Relaxed);
        let locator = |walk| Locator::new(io, &self.cache, &self.root, walk, self.caught_up);
        let Written { mut page, size_if_alone } = self.write(&mut locator(Walk::unwatched(scope))?)?;
        let uses = previous.as_ref().map_or(0, |entry| entry.uses.load(Relaxed)).saturating_add(2);
        if let Some(allowance) =
            size_if_alone.and_then(|size| self.watches_for(&page, size, uses, previous.as_deref()))
        {
            let mut locator = locator(Walk::watched(scope, allowance))?;
            let written = self.write(&mut locator)?;
            page = written.page;
            let anchors = locator.anchors();
            if let Some((basis, watches)) = locator.walk.finish().filter(|_| written.size_if_alone.is_some())
            {
                let entry = Entry {
                    blob: Some(store.new_blob(BlobId::of(&page), page.clone())),
                    basis: Some(basis),
                    anchors,
                    expires: Some(Instant::now() + KEPT_TIME),
                    uses: uses.into(),
                    ..Entry::new(self.key.clone(), Found::Listing)
                };
                let entry = store.insert(entry, Some(watches));
                if !entry.retired.load(Relaxed) {
                    return Ok(entry.into());
                }
            }
            memory.postpone(self.key.hash, KEPT_TIME);
        }
        if let Some(outdated) = previous {
            store.remove(&outdated);
        }
        let busy = || io::Error::new(io::ErrorKind::ResourceBusy, "slow clients hold too many listings");
        Ok(Listed { page: memory.share_page(page, &self.cache.budget).ok_or_else(busy)?, entry: None })
    }

    /// Returns how many watches it may take to keep a page of `size` entries, or `None` if it is not to be kept.
    fn watches_for(&self, page: &[u8], size: usize, uses: u32, previous: Option<&Entry>) -> Option<usize> {
        let Shared { store, memory, watcher, .. } = &*self.cache;
        if memory.is_postponed(self.key.hash)
            || !memory.has_seen((self.key.hash, page))
            || !store.would_admit(Load::Computed(page.len()), uses)
        {
            return None;
        }
        let held = previous.and_then(|entry| entry.basis.as_ref()).map_or(0, Basis::size);
        let allowance = || Some(watcher.spare_watches() + held).filter(|&allowance| allowance > size);
        allowance().or_else(|| {
            store.free_watches(1, watcher);
            allowance()
        })
    }

    fn write(&self, locator: &mut Locator<'_>) -> Result<Written, Stop> {
        let store = &self.cache.store;
        let directory = OpenDirectory::new(locator, &self.name)?;
        let write = |names: &[u8]| {
            page::write(&directory, names, self.view, &self.title, !self.name.as_os_str().is_empty())
        };
        let key = self.key_of_names(&directory, locator);
        let turns = self.is_large.then(|| self.cache.large_listings(locator.walk.scope.passage.lane().id));
        let _turn = turns.as_ref().map(|turns| turns.take(true));
        if let Some(kept) = store.get(&key).filter(|kept| !kept.has_lapsed(Instant::now()))
            && let Some(names) = &kept.blob
        {
            kept.uses.fetch_add(1, Relaxed);
            return Ok(Written { page: write(&names.bytes)?, size_if_alone: None });
        }

        let is_settled = directory.stamp.is_settled();
        let sorted = directory.sort(locator, &self.name, self.view.column, self.is_large)?;
        let page = write(&sorted.block)?;
        if self.is_large && is_settled {
            let can_change_unseen = sorted.has_links || self.view.column != Column::Name;
            let entry = Entry {
                blob: Some(store.new_blob(BlobId::of(&sorted.block), sorted.block)),
                expires: can_change_unseen.then(|| Instant::now() + KEPT_TIME),
                uses: USES_OF_NAMES.into(),
                ..Entry::new(key, Found::Listing)
            };
            store.insert(entry, None);
        }
        Ok(Written { page, size_if_alone: (!self.is_large && self.view.page == 1).then_some(sorted.count) })
    }

    /// Returns the key of the sorted names. Its hash is the same for each state of the directory, so that a new
    /// one replaces the old, and its path stands for the state.
    fn key_of_names(&self, directory: &OpenDirectory<'_>, locator: &Locator<'_>) -> Key {
        let memory = &self.cache.memory;
        let variant = self.key.variant;
        let state =
            memory.hash((directory.stamp, locator.private.as_ref().map(|private| private.fingerprint)));
        Key {
            hash: memory.hash((variant, &self.name, self.view.column as u8)),
            variant,
            path: state.to_le_bytes().into(),
        }
    }
}
