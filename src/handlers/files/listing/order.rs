//! Makes a listing, and keeps it if that is likely to pay. It blocks.
//!
//! Keeping one takes a watch for each entry, which costs more than listing it. So that is done only for a
//! directory of one page that has come out the same twice.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use askama::Template;
use bytes::Bytes;

use super::page::{self, View};
use crate::handlers::files::cache::{Entry, RECHECK_PERIOD, Shared};
use crate::handlers::files::directory::Root;
use crate::handlers::files::disk::{Basis, Mounts, Passage, Stop, Walk};
use crate::handlers::files::entry::{Found, Key};
use crate::handlers::files::locate::Locator;

pub(super) struct Order {
    pub cache: Arc<Shared>,
    pub root: Arc<Root>,
    pub key: Key,
    pub name: PathBuf,
    pub title: String,
    pub view: View,
}

impl Order {
    /// With `caught_up`, the loop had taken in all events, so an entry that shows no change can be believed.
    pub fn load(&self, mounts: &Mounts, passage: &Passage, caught_up: bool) -> Result<Arc<Entry>, Stop> {
        let (cache, previous) = (&self.cache, self.cache.store.get(&self.key));
        if let Some(entry) = previous.as_ref().filter(|entry| caught_up && cache.is_current(entry)) {
            return Ok(Arc::clone(entry));
        }
        cache.loads.fetch_add(1, Relaxed);
        let walk = || Walk::new(&cache.watcher, mounts, passage);
        let (page, size, _) = self.write(walk(), mounts, 0)?;
        let uses = previous.as_ref().map_or(0, |entry| entry.uses.load(Relaxed)).saturating_add(2);
        let Some(allowance) = size.and_then(|size| self.watches_for(&page, size, uses, previous.as_deref()))
        else {
            previous.filter(|entry| entry.basis.is_some()).inspect(|outdated| cache.store.remove(outdated));
            return Ok(self.entry(page).into());
        };
        let (page, _, walk) = self.write(walk(), mounts, allowance)?;
        let expires = Some(Instant::now() + RECHECK_PERIOD);
        let keep = |page, basis, watches| {
            cache.store.insert(
                Entry { basis, expires, uses: uses.into(), ..self.entry(page) },
                &mut None,
                watches,
            )
        };
        let kept = walk.finish().map(|(basis, watches)| keep(page.clone(), Some(basis), Some(watches)));
        Ok(kept.filter(|entry| !entry.retired.load(Relaxed)).unwrap_or_else(|| {
            // An entry without a basis answers nobody. Until it expires, it says that trying is no use.
            keep(Bytes::new(), None, None);
            self.entry(page).into()
        }))
    }

    fn entry(&self, page: Bytes) -> Entry {
        Entry::unheld(self.key.clone(), Found::Listing(page))
    }

    /// How many watches it may take to keep a page of `size` entries. `None` if it is not to be kept.
    fn watches_for(&self, page: &[u8], size: usize, uses: u32, previous: Option<&Entry>) -> Option<usize> {
        let cache = &self.cache;
        if previous.is_some_and(|entry| entry.basis.is_none() && entry.expires > Some(Instant::now()))
            || cache.is_first_sighting(self.key.hash ^ cache.hash(self.key.variant, page), || true)
            || !cache.store.would_admit(page.len(), uses)
        {
            return None;
        }
        let held = previous.and_then(|entry| entry.basis.as_ref()).map_or(0, Basis::size);
        let allowance = || Some(cache.watcher.spare_watches() + held).filter(|&allowance| allowance > size);
        allowance().or_else(|| {
            cache.store.free_watches(1, |entry| cache.is_current(entry));
            allowance()
        })
    }

    /// The page, its number of entries unless there are other pages, and the walk with at most `watches`.
    fn write<'a>(
        &'a self,
        mut walk: Walk<'a>,
        mounts: &Mounts,
        watches: usize,
    ) -> Result<(Bytes, Option<usize>, Walk<'a>), Stop> {
        walk.limit_watches(watches);
        let mut locator = Locator { root: &self.root, walk };
        let page = page::read(&mut locator, mounts, &self.name, &self.view, &self.title)?;
        let text = if self.view.json {
            serde_json::to_string(&page)?
        } else {
            page.render().map_err(io::Error::other)?
        };
        Ok((text.into_boxed_str().into_boxed_bytes().into(), page.size_if_alone(), locator.walk))
    }
}
