//! Gives the memory of a busy time back once it is over.

use std::rc::Rc;

use ringloop::{Done, Loop};

use super::state::{PATIENCE, Supervisor};
use crate::worker::Worker;

impl Supervisor {
    pub(super) fn trim_when_quiet(self: &Rc<Self>, lp: &mut Loop) {
        let (remote, key) = (lp.remote().background(), lp.insert(Rc::clone(self)));
        let enlist = move |lp: &mut Loop, worker: &mut Worker, answer: Done<()>| {
            let remote = remote.clone();
            worker.shrink_when_quiet(move || {
                _ = remote.post(move |lp| _ = lp.with(key, |lp, this| this.trim(lp)))
            });
            answer(lp, ());
        };
        self.ask_all(lp, PATIENCE, enlist, |_, _| ());
    }

    /// Only while no worker has a client, since it takes the allocator's locks.
    fn trim(&self, lp: &mut Loop) {
        let count = |lp: &mut Loop, worker: &mut Worker, answer: Done<_>| {
            let connections = worker.sample(lp).connections;
            answer(lp, connections);
        };
        self.ask_all(lp, PATIENCE, count, |lp, counts| {
            if counts.is_ok_and(|counts| counts.iter().all(|&count| count == 0)) {
                lp.offload(ringloop::trim_allocator, |_, _| ());
            }
        });
    }
}
