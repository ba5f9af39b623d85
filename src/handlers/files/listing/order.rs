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

use super::page::{self, PAGE_ENTRIES, View};
use crate::handlers::files::cache::{Entry, RECHECK_PERIOD, Shared};
use crate::handlers::files::directory::Root;
use crate::handlers::files::disk::{Mounts, Passage, Stop, Walk};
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
        let new_locator = || Locator { root: &self.root, walk: Walk::new(&cache.watcher, mounts, passage) };
        let mut locator = new_locator();
        locator.walk.stop_watching();
        let (page, total) = self.write(&mut locator, mounts)?;

        let (now, uses) =
            (Instant::now(), previous.as_ref().map_or(0, |entry| entry.uses.load(Relaxed)).saturating_add(2));
        let cannot_be_watched =
            previous.as_ref().is_some_and(|entry| entry.basis.is_none() && entry.expires > Some(now));
        let has_watches = previous.is_some_and(|entry| entry.basis.is_some());
        if total > PAGE_ENTRIES
            || cannot_be_watched
            || cache.is_first_sighting(self.key.hash ^ cache.hash(self.key.variant, &page), || true)
            || !(has_watches || cache.watcher.can_spare(total))
            || !cache.store.would_admit(page.len(), uses)
        {
            return Ok(Entry::unheld(self.key.clone(), Found::Listing(page)).into());
        }
        let mut locator = new_locator();
        let (page, _) = self.write(&mut locator, mounts)?;
        let ((basis, watches), expires) = (locator.walk.finish().unzip(), Some(now + RECHECK_PERIOD));
        let entry = Entry {
            basis,
            expires,
            uses: uses.into(),
            ..Entry::unheld(self.key.clone(), Found::Listing(page))
        };
        Ok(cache.store.insert(entry, &mut None, watches))
    }

    /// The page, and how many entries the directory has.
    fn write(&self, locator: &mut Locator<'_>, mounts: &Mounts) -> Result<(Bytes, usize), Stop> {
        let page = page::read(locator, mounts, &self.name, &self.view, &self.title)?;
        let text = if self.view.json {
            serde_json::to_string(&page)?
        } else {
            page.render().map_err(io::Error::other)?
        };
        Ok((text.into_boxed_str().into_boxed_bytes().into(), page.total))
    }
}
