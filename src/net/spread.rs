//! Spreads the connections of one listener over the loops that accept from it.
//!
//! The kernel does not: it wakes the same ring for nearly all of them, and `SO_REUSEPORT` hashes without
//! regard to load and resets what is queued when a socket closes. So the loop that is woken keeps a
//! connection only if no peer has fewer, and otherwise posts it to that peer.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crate::reactor::{Key, Loop, Remote};
use crate::sys::Fd;

const MAX_LOOPS: usize = 1024;

/// How many peers are compared for each connection. They take turns.
const CANDIDATES: usize = 4;

/// Added to the load of a loop that has left, so that it is never the least loaded.
const LEFT: usize = usize::MAX / 2;

pub(super) trait Admit {
    fn admit(&self, lp: &mut Loop, socket: Fd, seat: Seat);
}

pub(super) struct Group {
    members: Box<[OnceLock<Arc<Member>>]>,
    count: AtomicUsize,
}

/// On a cache line of its own, since its loop writes it for every connection.
#[repr(align(128))]
struct Member {
    load: AtomicUsize,
    remote: Remote,
    /// Outlives the membership, for connections that were on their way.
    door: Key<Rc<dyn Admit>>,
}

/// Counts one connection against its loop.
pub(crate) struct Seat(Arc<Member>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}

impl Default for Group {
    fn default() -> Self {
        Self { members: (0..MAX_LOOPS).map(|_| OnceLock::new()).collect(), count: AtomicUsize::new(0) }
    }
}

pub(super) struct Membership {
    group: Arc<Group>,
    me: Arc<Member>,
    door: Rc<dyn Admit>,
    next_candidate: Cell<usize>,
}

impl Membership {
    pub fn join(lp: &mut Loop, group: &Arc<Group>, door: Rc<dyn Admit>) -> io::Result<Self> {
        let place = group.members.get(group.count.fetch_add(1, Relaxed));
        let place =
            place.ok_or_else(|| io::Error::other(format!("a listener takes at most {MAX_LOOPS} accepts")))?;
        let me =
            Member { load: 0.into(), remote: lp.remote().background(), door: lp.insert(Rc::clone(&door)) };
        let me = Arc::clone(place.get_or_init(|| Arc::new(me)));
        Ok(Self { group: Arc::clone(group), me, door, next_candidate: Cell::new(0) })
    }

    pub fn place(&self, lp: &mut Loop, socket: Fd) {
        let count = self.group.count.load(Relaxed).min(MAX_LOOPS);
        let first = self.next_candidate.replace((self.next_candidate.get() + CANDIDATES) % count);
        let peers = (first..first + CANDIDATES.min(count))
            .filter_map(|index| self.group.members[index % count].get());
        let chosen = [&self.me].into_iter().chain(peers).min_by_key(|member| member.load.load(Relaxed));
        let chosen = chosen.unwrap_or(&self.me);
        chosen.load.fetch_add(1, Relaxed);
        let (seat, door) = (Seat(Arc::clone(chosen)), chosen.door);
        if Arc::ptr_eq(chosen, &self.me) {
            self.door.admit(lp, socket, seat);
        } else {
            let _ = chosen.remote.post(move |lp| _ = lp.with(door, |lp, door| door.admit(lp, socket, seat)));
        }
    }

    /// Takes no more from the others. Those already on their way are still admitted.
    pub fn leave(&self, lp: &mut Loop) {
        self.me.load.fetch_add(LEFT, Relaxed);
        let door = self.me.door;
        lp.set_timeout(super::Listener::HANDOVER_TIME, move |lp| drop(lp.remove(door)));
    }
}
