//! One loop's view of the cache.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;

use super::{Cache, Entry, Shared};
use crate::handlers::files::disk::{Doorbell, Epoch, Opened, Stamp};
use crate::handlers::files::entry::{Digest, Variant};
use crate::reactor::{Lane, Loop};

/// Writes through `mmap` and new mounts raise no event, so entries in use are also checked this often.
pub const RECHECK_PERIOD: Duration = Duration::from_secs(8);
const RECHECK_GATHERING: Duration = Duration::from_millis(20);

pub struct Index {
    pub cache: Arc<Shared>,
    doorbell: Doorbell,
    entries: RefCell<HashMap<u64, Rc<Local>>>,
    /// The turn in which events were last taken in, and what came of that.
    caught_up: Cell<Option<(u64, Option<Epoch>)>>,
    to_recheck: RefCell<Vec<Arc<Entry>>>,
    recheck_lane: Lane,
}

pub struct Local {
    pub entry: Arc<Entry>,
    pub bytes: Option<Bytes>,
    /// A compressed form has been ordered.
    pub ordered: Cell<bool>,
    current_in: Cell<Option<Epoch>>,
    hits: Cell<u32>,
    recheck_at: Cell<Instant>,
}

impl Index {
    pub fn new(lp: &mut Loop, cache: &Cache) -> Rc<Self> {
        let (entries, caught_up, to_recheck) = Default::default();
        let index = Rc::new(Self {
            cache: Arc::clone(&cache.0),
            doorbell: cache.0.watcher.doorbell(),
            entries,
            caught_up,
            to_recheck,
            recheck_lane: Lane::new(2, 256),
        });
        let (remote, key) = (lp.remote().background(), lp.insert(Rc::downgrade(&index)));
        cache.0.store.subscribe(Box::new(move |gone| {
            let gone = Arc::clone(gone);
            let forget =
                move |_: &mut Loop, index: &mut Weak<Self>| index.upgrade().map(|index| index.forget(&gone));
            remote.post(move |lp| _ = lp.with(key, forget)).is_ok()
        }));
        index
    }

    fn forget(&self, gone: &[u64]) {
        let mut entries = self.entries.borrow_mut();
        for hash in gone {
            if entries.get(hash).is_some_and(|local| local.entry.retired.load(SeqCst)) {
                entries.remove(hash);
            }
        }
    }

    /// Takes in the changes that came before this turn's requests. `None` if that could not be done.
    #[inline]
    pub fn catch_up(&self, lp: &Loop) -> Option<Epoch> {
        match self.caught_up.get() {
            Some((turn, epoch)) if turn == lp.turn_number() => epoch,
            _ => {
                let epoch = self.cache.watcher.catch_up(&self.doorbell);
                self.caught_up.set(Some((lp.turn_number(), epoch)));
                epoch
            }
        }
    }

    /// The entry for a request, if there is one and nothing that it relies on has changed.
    #[inline]
    pub fn hit(
        self: &Rc<Self>,
        lp: &mut Loop,
        hash: u64,
        variant: Variant,
        path: &[u8],
    ) -> Option<Rc<Local>> {
        let epoch = self.catch_up(lp)?;
        let local = Rc::clone(self.entries.borrow().get(&hash)?);
        let entry = &local.entry;
        if entry.key.variant != variant || *entry.key.path != *path || entry.has_lapsed(|| lp.now()) {
            return None;
        }
        if local.current_in.get() != Some(epoch) {
            self.cache.is_current(entry).then_some(())?;
            local.current_in.set(Some(epoch));
        }
        // The shared count is written at each doubling, so a few times a period however hot the file.
        let hits = local.hits.get().wrapping_add(1);
        local.hits.set(hits);
        if hits.is_power_of_two() {
            let _ = entry.uses.try_update(Relaxed, Relaxed, |uses| uses.checked_add(hits.div_ceil(2)));
        }
        if lp.now() >= local.recheck_at.get() {
            self.order_recheck(lp, &local);
        }
        Some(local)
    }

    pub fn add(&self, lp: &Loop, entry: Arc<Entry>) -> Rc<Local> {
        let mut entries = self.entries.borrow_mut();
        if let Some(local) = entries.get(&entry.key.hash).filter(|local| Arc::ptr_eq(&local.entry, &entry)) {
            return Rc::clone(local);
        }
        let (ordered, (current_in, hits)) = (Cell::new(entry.shelved), Default::default());
        let (bytes, recheck_at) =
            (entry.blob.as_ref().map(|blob| blob.share()), Cell::new(lp.now() + RECHECK_PERIOD));
        let local = Rc::new(Local { entry, bytes, ordered, current_in, hits, recheck_at });
        // The store announces a retirement after it sets the flag, so one or the other is seen.
        if !local.entry.retired.load(SeqCst) {
            entries.insert(local.entry.key.hash, Rc::clone(&local));
        }
        local
    }

    #[cold]
    fn order_recheck(self: &Rc<Self>, lp: &mut Loop, local: &Local) {
        local.recheck_at.set(lp.now() + RECHECK_PERIOD);
        local.hits.set(0);
        local.ordered.set(false);
        let mut batch = self.to_recheck.borrow_mut();
        batch.push(Arc::clone(&local.entry));
        if batch.len() == 1 {
            let this = Rc::clone(self);
            lp.set_timeout(RECHECK_GATHERING, move |lp| {
                let (cache, batch) = (Arc::clone(&this.cache), this.to_recheck.take());
                lp.offload_in(&this.recheck_lane, move || recheck(&cache, &batch), |_, _| ());
            });
        }
    }
}

/// Blocks.
fn recheck(cache: &Shared, batch: &[Arc<Entry>]) {
    cache.mounts();
    for entry in batch {
        let Some(origin) = entry.found.form().map(|form| &form.origin) else { continue };
        let same_stamp = Stamp::of(&origin.path).is_ok_and(|stamp| stamp == origin.stamp);
        let same_bytes = |digest| {
            Opened::new(&origin.path)
                .and_then(|file| file.read())
                .is_ok_and(|bytes| bytes.is_some_and(|bytes| Digest::of(&bytes) == digest))
        };
        let quiet_seconds = entry.quiet_seconds.load(Relaxed);
        if !same_stamp || (quiet_seconds < Entry::DIRTY_PAGE_SECONDS && !origin.digest.is_none_or(same_bytes))
        {
            cache.store.remove(entry);
        }
        entry.quiet_seconds.store(origin.stamp.quiet_time().as_secs(), Relaxed);
    }
}
