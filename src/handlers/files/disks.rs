//! Runs jobs on the disk of the mount that they touch, so that a slow mount holds up only the requests that
//! need it.

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::cache::Shared;
use super::disk::{Mount, MountId, Mounts, Passage, Scope, Stop, Storage};
use crate::fs::{Disk, Io};
use crate::{Callback, Lane, Loop, OpId};

/// With so many jobs waiting for a mount, further look-ups are refused. Downloads that have begun go on.
const MAX_WAITING: usize = 16_384;

/// Work that can start again elsewhere.
pub(super) trait Job: Send + 'static {
    type Output: Send + 'static;

    async fn run(&mut self, io: &Io, scope: Scope<'_>) -> Result<Self::Output, Stop>;
}

/// The queues of a mount.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Queue {
    /// The ring, where the mount has one.
    Files,
    /// The threads that downloads share.
    Threads,
    Listings,
    LargeListings,
    /// No request waits for it, and what finds it full is dropped.
    Background,
}

struct MountDisks {
    files: Disk,
    listings: Disk,
    large_listings: Disk,
    background: Disk,
}

pub(super) struct Disks {
    cache: Arc<Shared>,
    /// As the latest job saw them.
    mounts: RefCell<Arc<Mounts>>,
    disks: RefCell<HashMap<MountId, MountDisks>>,
}

/// How a job ended.
pub(super) struct Ended<J: Job> {
    pub job: J,
    pub output: J::Output,
    pub mount: Mount,
}

/// Whoever waits for a job.
pub(super) trait Waiter<J: Job>: 'static {
    /// Returns what is told of the job if that has to wait for its turn, so that it can be cancelled.
    fn watch_queue(&self) -> impl FnOnce(&mut Loop, OpId) + use<Self, J> {
        |_, _| ()
    }

    fn ended(self, lp: &mut Loop, ended: io::Result<Ended<J>>);
}

impl<J: Job, F: Callback<io::Result<Ended<J>>>> Waiter<J> for F {
    fn ended(self, lp: &mut Loop, ended: io::Result<Ended<J>>) {
        self(lp, ended);
    }
}

impl Disks {
    pub fn new(cache: &Arc<Shared>) -> Rc<Self> {
        Rc::new(Self {
            cache: Arc::clone(cache),
            mounts: Arc::clone(&cache.first_mounts).into(),
            disks: RefCell::default(),
        })
    }

    pub fn disk(&self, mount: Mount, queue: Queue) -> Disk {
        let mut disks = self.disks.borrow_mut();
        let disks = disks.entry(mount.id).or_insert_with(|| {
            let files = if mount.storage == Storage::Device { Disk::local() } else { Disk::threaded() };
            MountDisks {
                files: files.with_budget(self.cache.budget.clone()),
                listings: Lane::new(2, 1024).into(),
                large_listings: Lane::new(1, 1024).into(),
                background: Lane::new(1, 4096).into(),
            }
        });
        match queue {
            Queue::Files => disks.files.clone(),
            Queue::Threads => disks.files.without_ring(),
            Queue::Listings => disks.listings.clone(),
            Queue::LargeListings => disks.large_listings.clone(),
            Queue::Background => disks.background.clone(),
        }
    }

    /// Runs `job` where `path` seems to lead, and again elsewhere if a link or a new mount proves otherwise.
    pub fn run<J: Job>(
        self: &Rc<Self>,
        lp: &mut Loop,
        queue: Queue,
        path: &Path,
        job: J,
        waiter: impl Waiter<J>,
    ) {
        let passage = self.mounts.borrow().passage(path);
        Rc::clone(self).attempt(lp, queue, passage, job, waiter);
    }

    fn attempt<J: Job>(
        self: Rc<Self>,
        lp: &mut Loop,
        queue: Queue,
        passage: Passage,
        mut job: J,
        waiter: impl Waiter<J>,
    ) {
        let disk = self.disk(passage.lane(), queue);
        let waiting = disk.waiting();
        if waiting >= MAX_WAITING {
            let busy = io::Error::new(io::ErrorKind::ResourceBusy, "too many requests wait for the disk");
            return lp.defer(|lp| waiter.ended(lp, Err(busy)));
        }
        let cache = Arc::clone(&self.cache);
        let mounts = Arc::clone(&self.mounts.borrow());
        let work = async move |io: Io| {
            let mounts = cache.current_mounts(mounts);
            let result =
                job.run(&io, Scope { watcher: &cache.watcher, mounts: &mounts, passage: &passage }).await;
            (result, job, mounts, passage)
        };
        let watch = waiter.watch_queue();
        let id = disk.run(lp, work, move |lp, ended| {
            let (result, job, mounts, mut passage) = match ended {
                Ok(ended) => ended,
                Err(error) => return waiter.ended(lp, Err(error)),
            };
            self.mounts.replace(mounts);
            match result {
                Ok(output) => waiter.ended(lp, Ok(Ended { job, output, mount: passage.lane() })),
                Err(Stop::Failed(error)) => waiter.ended(lp, Err(error)),
                Err(Stop::NeedsThread) => self.attempt(lp, Queue::Threads, passage, job, waiter),
                Err(Stop::TakesLong) => self.attempt(lp, Queue::LargeListings, passage, job, waiter),
                Err(Stop::Enter(mount)) => {
                    passage.extend_to(mount);
                    self.attempt(lp, queue, passage, job, waiter);
                }
            }
        });
        if disk.waiting() > waiting {
            watch(lp, id);
        }
    }
}
