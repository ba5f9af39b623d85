//! One loop's view of the cache.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;

use super::recheck::recheck;
use super::shared::Shared;
use crate::fs::Disk;
use crate::handlers::files::disk::{Doorbell, Epoch};
use crate::handlers::files::entry::{Entry, TRUST_TIME, Variant};
use crate::{Lane, Loop};

/// Entries in use are checked in the background this often, so that no request has to wait for that.
const RECHECK_PERIOD: Duration = Duration::from_secs(8);
const RECHECK_TICK: Duration = Duration::from_millis(250);
/// After so many periods without a request, an entry is left until its next one.
const IDLE_PERIODS: u8 = 8;
/// What another loop has just checked is not checked again.
const JUST_CHECKED: Duration = Duration::from_secs(4);

pub struct Index {
    pub cache: Arc<Shared>,
    doorbell: Doorbell,
    entries: RefCell<HashMap<u64, Rc<Local>>>,
    /// The turn in which events were last taken in, and what came of that.
    caught_up: Cell<Option<(u64, Option<Epoch>)>>,
    /// The entries in use, each with the time of its next check.
    in_use: RefCell<VecDeque<(Instant, Weak<Local>)>>,
    rechecks: Disk,
}

pub struct Local {
    pub entry: Arc<Entry>,
    pub bytes: Option<Bytes>,
    current_in: Cell<Option<Epoch>>,
    /// In this period.
    hits: Cell<u32>,
    /// Until then a hit need not look at the entry's origin.
    trusted_until: Cell<Instant>,
    /// How many more periods it stays among those in use; zero if it is not there.
    periods_left: Cell<u8>,
}

impl Local {
    fn report_hits(&self, hits: u32) {
        let _ = self.entry.uses.try_update(Relaxed, Relaxed, |uses| uses.checked_add(hits));
    }
}

impl Index {
    pub fn new(lp: &mut Loop, cache: &Arc<Shared>) -> Rc<Self> {
        let index = Rc::new(Self {
            cache: Arc::clone(cache),
            doorbell: cache.watcher.doorbell(),
            entries: RefCell::default(),
            caught_up: Cell::new(None),
            in_use: RefCell::default(),
            rechecks: Lane::new(2, 64).into(),
        });
        let remote = lp.remote().background();
        let key = lp.insert(Rc::downgrade(&index));
        cache.store.subscribe(Box::new(move |gone| {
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

    /// Returns the entry for a request, if there is one and nothing that it relies on has changed.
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
        if entry.key.variant != variant || *entry.key.path != *path || entry.has_lapsed(lp.now()) {
            return None;
        }
        if local.current_in.get() != Some(epoch) {
            entry.is_current(&self.cache.watcher).then_some(())?;
            local.current_in.set(Some(epoch));
        }
        if lp.now() >= local.trusted_until.get() {
            self.renew_trust(lp, &local).then_some(())?;
        }
        // The shared count is written at each doubling, so a few times a period however hot the file.
        let hits = local.hits.get().wrapping_add(1);
        local.hits.set(hits);
        if hits.is_power_of_two() {
            local.report_hits(hits.div_ceil(2));
        }
        Some(local)
    }

    /// Takes in what a look-up has found, if the store holds it.
    pub fn add(self: &Rc<Self>, lp: &mut Loop, entry: &Arc<Entry>) {
        // The store announces a retirement after it sets the flag, so one or the other is seen.
        if entry.retired.load(SeqCst) || entry.basis.is_none() {
            return;
        }
        let known = self.entries.borrow().get(&entry.key.hash).cloned();
        let local = known.filter(|local| Arc::ptr_eq(&local.entry, entry)).unwrap_or_else(|| {
            Rc::new(Local {
                entry: Arc::clone(entry),
                bytes: entry.blob.as_ref().map(|blob| blob.share()),
                current_in: Cell::new(None),
                hits: Cell::new(0),
                trusted_until: Cell::new(lp.now()),
                periods_left: Cell::new(0),
            })
        });
        self.renew_trust(lp, &local);
        self.entries.borrow_mut().insert(entry.key.hash, local);
    }

    /// Whether the entry's files were looked at lately. If so, it is among those in use from now on.
    #[cold]
    fn renew_trust(self: &Rc<Self>, lp: &mut Loop, local: &Rc<Local>) -> bool {
        let verified_at = local.entry.origin.as_ref().map_or(lp.now(), |origin| origin.verified_at());
        local.trusted_until.set(verified_at + TRUST_TIME);
        let is_trusted = lp.now() < local.trusted_until.get();
        if is_trusted && local.periods_left.replace(IDLE_PERIODS) == 0 {
            let mut in_use = self.in_use.borrow_mut();
            in_use.push_back((lp.now() + RECHECK_PERIOD, Rc::downgrade(local)));
            if in_use.len() == 1 {
                self.schedule_rechecks(lp, RECHECK_PERIOD);
            }
        }
        is_trusted
    }

    fn schedule_rechecks(self: &Rc<Self>, lp: &mut Loop, delay: Duration) {
        let this = Rc::downgrade(self);
        let timer = lp.set_timeout(delay, move |lp| {
            if let Some(this) = this.upgrade() {
                this.order_rechecks(lp);
            }
        });
        lp.unref_timer(timer);
    }

    fn order_rechecks(self: &Rc<Self>, lp: &mut Loop) {
        let now = lp.now();
        let mut in_use = self.in_use.borrow_mut();
        let mut batch = Vec::new();
        while let Some((_, weak)) = in_use.pop_front_if(|(due, _)| *due <= now) {
            let Some(local) = weak.upgrade() else { continue };
            let hits = local.hits.take();
            if hits > 0 {
                local.report_hits(hits - (1 << hits.ilog2()));
            }
            local.periods_left.update(|left| if hits > 0 { IDLE_PERIODS } else { left - 1 });
            if local.periods_left.get() > 0 {
                batch.push(Arc::clone(&local.entry));
                in_use.push_back((now + RECHECK_PERIOD, weak));
            }
        }
        if let Some((due, _)) = in_use.front() {
            self.schedule_rechecks(lp, (*due - now).max(RECHECK_TICK));
        }
        let cache = Arc::clone(&self.cache);
        let check_all = async move |io| {
            for entry in batch {
                let is_due =
                    entry.origin.as_ref().is_some_and(|origin| origin.verified_at() + JUST_CHECKED < now);
                if is_due && entry.is_current(&cache.watcher) {
                    recheck(&io, &cache, &entry).await;
                }
            }
        };
        self.rechecks.run(lp, check_all, |_, _| ());
    }
}
