//! Knows whether anything that a look-up saw has changed since, without asking the disk.
//!
//! inotify queues an event before the writer's call returns. So a loop that catches up on events after
//! it has received a request, and before it answers from memory, is never stale.
//!
//! Any loop may read the one queue, and none takes a lock for it. An event only writes the time, by a
//! counter, into a slot chosen by its watch and name. A look-up notes the time before it begins and the
//! slots that it relies on, and it stands until one of them shows a later time. Two things that share a
//! slot cost a needless look-up and no more.

use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs::File;
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};

use super::mounts::MOUNTINFO;

/// For inodes, and as many again for names in directories.
const SLOTS: usize = 1 << 16;

/// Each read brings about a hundred events.
const READS_PER_TURN: usize = 8;

/// Stands for what no watch covers: lost events, and mounts.
const EVERYTHING: Slot = Slot(2 * SLOTS as u32);

/// `IN_MASK_ADD`: keep the events that the inode is watched for already.
const ADD: Flags = Flags::from_bits_retain(libc::IN_MASK_ADD);
const IDENTITY: Flags = Flags::IN_ATTRIB.union(Flags::IN_MOVE_SELF).union(Flags::IN_DELETE_SELF);
const CONTENT: Flags = Flags::IN_MODIFY.union(Flags::IN_CLOSE_WRITE);
const NAMES: Flags = Flags::IN_CREATE.union(Flags::IN_MOVED_TO).union(Flags::IN_DELETE);

const COMINGS_AND_GOINGS: Flags = NAMES.union(Flags::IN_MOVED_FROM);

/// Each of those also counts for this name, which no file can have.
const ANY_NAME: &str = "/";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot(u32);

impl Slot {
    fn of(watch: WatchDescriptor, name: Option<&OsStr>) -> Self {
        // In lower case, for directories that ignore case.
        let named = |name: &OsStr| {
            foldhash::quality::FixedState::default().hash_one((watch.as_raw(), name.to_ascii_lowercase()))
        };
        Self(name.map_or(watch.as_raw() as usize % SLOTS, |name| SLOTS + named(name) as usize % SLOTS) as u32)
    }
}

/// Changes whenever events have been taken in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Epoch(u64);

/// One loop's way to ask whether events are queued. Polling the queue itself would write to its lock, and so
/// to a cache line that all the loops share; an epoll instance is told as an event is queued, and reads its own.
/// It also hears of mounts, through a mount table of its own, since each open one tells of a change only once.
pub struct Doorbell(Option<(Epoll, File)>);

/// What a doorbell's events carry.
const FILE_EVENTS: u64 = 0;
const MOUNT_EVENT: u64 = 1;

pub struct Watcher {
    /// Without one, nothing is ever known to be unchanged.
    inotify: Option<Inotify>,
    clock: AtomicU64,
    slots: Box<[AtomicU64]>,
    /// Loops that have read events and not yet written them to the slots.
    readers: AtomicUsize,
    epoch: AtomicU64,
    mount_generation: AtomicU64,
    /// How many look-ups rely on each watch; zero while it is being removed. Loops never lock it.
    users: Mutex<HashMap<WatchDescriptor, u32>>,
    /// Half of what the user may have, since other programs need theirs.
    budget: usize,
    over_budget: AtomicBool,
    warned: AtomicBool,
}

impl Watcher {
    pub fn new() -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).inspect_err(|error| {
            tracing::warn!("cannot use inotify: {error}; files are checked for each request. See fs.inotify.max_user_instances");
        });
        let allowed = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok();
        let budget = allowed.and_then(|text| text.trim().parse().ok()).unwrap_or(8192) / 2;
        let slots = (0..=EVERYTHING.0).map(|_| AtomicU64::new(0)).collect();
        Self {
            inotify: inotify.ok(),
            clock: AtomicU64::new(0),
            slots,
            readers: AtomicUsize::new(0),
            epoch: AtomicU64::new(0),
            mount_generation: AtomicU64::new(0),
            users: Mutex::default(),
            budget,
            over_budget: AtomicBool::new(false),
            warned: AtomicBool::new(false),
        }
    }

    /// Opening the mount table reads nothing, and so cannot wait.
    pub fn doorbell(&self) -> Doorbell {
        let listen = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok()?;
            let mounts = File::open(MOUNTINFO).ok()?;
            epoll.add(&mounts, EpollEvent::new(EpollFlags::EPOLLPRI, MOUNT_EVENT)).ok()?;
            if let Some(inotify) = &self.inotify {
                epoll.add(inotify, EpollEvent::new(EpollFlags::EPOLLIN, FILE_EVENTS)).ok()?;
            }
            Some((epoll, mounts))
        };
        let doorbell = Doorbell(listen());
        // Nobody may have listened until now.
        self.note_mounts_changed();
        doorbell
    }

    /// Takes in the events that are queued. `None` if some are still on their way to the slots, because
    /// there are too many for one turn or another loop has them in hand. Never blocks.
    pub fn catch_up(&self, doorbell: &Doorbell) -> Option<Epoch> {
        let mut events = [EpollEvent::empty(); 2];
        let count =
            doorbell.0.as_ref().and_then(|(epoll, _)| epoll.wait(&mut events, PollTimeout::ZERO).ok());
        let has_rung =
            |data| count.is_none_or(|count| events[..count].iter().any(|event| event.data() == data));
        if has_rung(MOUNT_EVENT) {
            self.note_mounts_changed();
        }
        let inotify = self.inotify.as_ref()?;
        let emptied = !has_rung(FILE_EVENTS) || (0..READS_PER_TURN).any(|_| !self.read_events(inotify));
        (emptied && self.readers.load(SeqCst) == 0).then(|| Epoch(self.epoch.load(SeqCst)))
    }

    fn note_mounts_changed(&self) {
        self.mount_generation.fetch_add(1, SeqCst);
        self.forget_everything();
    }

    /// Returns how many changes to the mounts have been heard of.
    pub fn mount_generation(&self) -> u64 {
        self.mount_generation.load(SeqCst)
    }

    /// Returns a number that changes whenever events have been taken in.
    pub fn epoch_number(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// `false` if there were none.
    fn read_events(&self, inotify: &Inotify) -> bool {
        self.readers.fetch_add(1, SeqCst);
        let events = inotify.read_events();
        if let Ok(events) = &events {
            let own = events.iter().map(|event| match event.mask.contains(Flags::IN_Q_OVERFLOW) {
                true => EVERYTHING,
                false => Slot::of(event.wd, event.name.as_deref()),
            });
            let of_names = events.iter().filter(|event| event.mask.intersects(COMINGS_AND_GOINGS));
            self.mark(own.chain(of_names.map(|event| Slot::of(event.wd, Some(ANY_NAME.as_ref())))));
        }
        self.readers.fetch_sub(1, SeqCst);
        !matches!(events, Err(Errno::EAGAIN))
    }

    /// The time is taken after the events were read, so it is later than that of any look-up before them.
    fn mark(&self, slots: impl IntoIterator<Item = Slot>) {
        let now = self.clock.fetch_add(1, SeqCst) + 1;
        for slot in slots {
            self.slots[slot.0 as usize].fetch_max(now, SeqCst);
        }
        self.epoch.fetch_add(1, SeqCst);
    }

    pub fn is_over_budget(&self) -> bool {
        self.over_budget.load(Relaxed)
    }

    /// How many more watches would still leave half of the budget. It blocks.
    pub fn spare_watches(&self) -> usize {
        (self.budget / 2).saturating_sub(self.users.lock().expect("nothing panics under it").len())
    }

    pub fn forget_everything(&self) {
        self.mark([EVERYTHING]);
    }

    /// Whether nothing that `basis` relies on has changed, as far as events have been taken in.
    pub fn still_holds(&self, basis: &Basis) -> bool {
        basis.slots.iter().all(|slot| self.slots[slot.0 as usize].load(SeqCst) <= basis.since)
    }

    /// Returns the basis of what has looked at nothing yet.
    pub(super) fn empty_basis(&self) -> Basis {
        Basis { since: self.clock.load(SeqCst), slots: vec![EVERYTHING] }
    }

    pub(super) fn begin(self: &Arc<Self>) -> Trail {
        Trail {
            watcher: Arc::clone(self),
            basis: self.empty_basis(),
            added: Vec::new(),
            allowance: usize::MAX,
            hears_writes: true,
            complete: self.inotify.is_some(),
        }
    }

    fn warn_of_shortage(&self) {
        if !self.warned.swap(true, Relaxed) {
            tracing::warn!(
                "out of inotify watches; further files are checked for each request. Raise fs.inotify.max_user_watches"
            );
        }
    }
}

/// What a finished look-up relies on.
#[derive(Clone)]
pub struct Basis {
    since: u64,
    slots: Vec<Slot>,
}

impl Basis {
    /// How many things it relies on, which is no less than the watches that it takes.
    pub fn size(&self) -> usize {
        self.slots.len()
    }

    /// Makes it rely on what a later basis does too.
    pub(super) fn include(&mut self, later: &Self) {
        self.slots.extend(&later.slots);
    }

    pub(super) fn compacted(mut self) -> Self {
        self.slots.sort_unstable();
        self.slots.dedup();
        self.slots.shrink_to_fit();
        self
    }
}

/// Sets watches for a look-up as it goes. Each must be set before what it covers is looked at.
pub(super) struct Trail {
    watcher: Arc<Watcher>,
    basis: Basis,
    added: Vec<WatchDescriptor>,
    /// How many watches it may set.
    pub allowance: usize,
    /// A file's bytes matter, and not only which file it is.
    pub hears_writes: bool,
    /// Every change to what was seen will raise an event.
    pub complete: bool,
}

impl Trail {
    fn add(&mut self, path: &Path, flags: Flags, name: Option<&OsStr>) -> Result<(), Errno> {
        self.complete &= self.added.len() < self.allowance;
        let inotify = self.watcher.inotify.as_ref().filter(|_| self.complete).ok_or(Errno::ENOSYS)?;
        let watch = inotify.add_watch(path, flags | ADD | Flags::IN_DONT_FOLLOW).inspect_err(|&errno| {
            if errno == Errno::ENOSPC {
                self.watcher.warn_of_shortage();
            }
        })?;
        self.added.push(watch);
        self.basis.slots.push(Slot::of(watch, name));
        Ok(())
    }

    /// Watches `path` if it is a directory, and says whether it was.
    pub fn directory(&mut self, path: &Path) -> bool {
        self.add(path, IDENTITY | Flags::IN_ONLYDIR, None).is_ok()
    }

    /// Watches the inode itself, which also hears of writes through its other names.
    pub fn file(&mut self, path: &Path) -> bool {
        self.add(path, if self.hears_writes { IDENTITY | CONTENT } else { IDENTITY }, None).is_ok()
    }

    /// Watches for `path` to come or go.
    pub fn name(&mut self, path: &Path) {
        if let Some(parent) = path.parent() {
            self.complete &= self.add(parent, NAMES | Flags::IN_ONLYDIR, path.file_name()).is_ok();
        }
    }

    /// Watches for any name in the directory `path` to come or go.
    pub fn names_in(&mut self, path: &Path) -> bool {
        self.add(path, COMINGS_AND_GOINGS | Flags::IN_ONLYDIR, Some(ANY_NAME.as_ref())).is_ok()
    }

    /// `None` unless the trail is complete.
    pub fn finish(mut self) -> Option<(Basis, Watches)> {
        let watches = self.claim();
        self.complete.then(|| (self.basis.clone().compacted(), watches))
    }

    fn claim(&mut self) -> Watches {
        let mut held = std::mem::take(&mut self.added);
        held.sort_unstable();
        held.dedup();
        if !held.is_empty() {
            let mut users = self.watcher.users.lock().expect("nothing panics under it");
            held.retain(|&watch| {
                let leaving = users.get(&watch) == Some(&0);
                self.complete &= !leaving;
                *users.entry(watch).or_default() += u32::from(!leaving);
                !leaving
            });
            if users.len() >= self.watcher.budget {
                self.watcher.over_budget.store(true, Relaxed);
                self.watcher.warn_of_shortage();
            }
        }
        Watches { watcher: Arc::clone(&self.watcher), held: held.into() }
    }
}

impl Drop for Trail {
    fn drop(&mut self) {
        self.claim();
    }
}

/// Keeps watches set. Dropping it blocks, and the removal of a watch is itself an event.
pub struct Watches {
    watcher: Arc<Watcher>,
    held: Box<[WatchDescriptor]>,
}

impl Drop for Watches {
    fn drop(&mut self) {
        let Watcher { inotify, users, budget, over_budget, .. } = &*self.watcher;
        let users = || users.lock().expect("nothing panics under it");
        for &watch in &self.held {
            let last = matches!(users().entry(watch).and_modify(|count| *count -= 1), Entry::Occupied(count) if *count.get() == 0);
            if last && let Some(inotify) = inotify {
                let _ = inotify.rm_watch(watch);
                let mut users = users();
                users.remove(&watch);
                over_budget.store(users.len() >= *budget, Relaxed);
            }
        }
    }
}
