//! Runs jobs in the lane of the mount that they touch, so that a slow mount can take only its own
//! share of the threads, and holds up only the requests that need it.

use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::cache::Shared;
use super::disk::{MountId, Mounts, Passage, Stop};
use crate::reactor::{Callback, Lane, Loop};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Work {
    Files,
    /// Each holds a whole directory's names in memory.
    Listings,
    /// No request waits for it.
    Compression,
}

pub(super) struct Lanes {
    cache: Arc<Shared>,
    /// As the latest job saw them.
    mounts: RefCell<Arc<Mounts>>,
    lanes: RefCell<HashMap<(MountId, Work), Lane>>,
}

impl Lanes {
    pub fn new(cache: &Arc<Shared>) -> Rc<Self> {
        Rc::new(Self {
            cache: Arc::clone(cache),
            mounts: cache.first_mounts().into(),
            lanes: RefCell::default(),
        })
    }

    fn lane(&self, mount: MountId, work: Work) -> Lane {
        let new = || match work {
            Work::Files => Lane::new(32, 16_384),
            Work::Listings => Lane::new(2, 1024),
            Work::Compression => Lane::new(1, 4096),
        };
        self.lanes.borrow_mut().entry((mount, work)).or_insert_with(new).clone()
    }

    /// Runs `job` where `path` seems to lead, and again elsewhere if a link or a new mount proves
    /// otherwise. `done` also gets the lane in which it ended.
    pub fn run<T, J>(
        self: &Rc<Self>,
        lp: &mut Loop,
        work: Work,
        path: &Path,
        job: J,
        done: impl Callback<io::Result<(T, Lane)>>,
    ) where
        T: Send + 'static,
        J: Fn(&Mounts, &Passage) -> Result<T, Stop> + Send + 'static,
    {
        let passage = self.mounts.borrow().passage(path);
        Rc::clone(self).attempt(lp, work, passage, job, done);
    }

    fn attempt<T, J>(
        self: Rc<Self>,
        lp: &mut Loop,
        work: Work,
        passage: Passage,
        job: J,
        done: impl Callback<io::Result<(T, Lane)>>,
    ) where
        T: Send + 'static,
        J: Fn(&Mounts, &Passage) -> Result<T, Stop> + Send + 'static,
    {
        let (cache, lane) = (Arc::clone(&self.cache), self.lane(passage.lane(), work));
        let run = move || {
            let mounts = cache.mounts();
            (job(&mounts, &passage), job, mounts, passage)
        };
        lp.offload_in(&lane.clone(), run, move |lp, ended| {
            let (result, job, mounts, mut passage) = match ended {
                Ok(ended) => ended,
                Err(error) => return done(lp, Err(error)),
            };
            self.mounts.replace(mounts);
            match result {
                Ok(value) => done(lp, Ok((value, lane))),
                Err(Stop::Failed(error)) => done(lp, Err(error)),
                Err(Stop::Enter(mount)) => {
                    passage.extend_to(mount);
                    self.attempt(lp, work, passage, job, done);
                }
            }
        });
    }
}
