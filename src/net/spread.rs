//! Spreads the connections of one listener over the loops that accept from it.
//!
//! The kernel does not: it wakes the same ring for nearly all of them, and `SO_REUSEPORT` hashes without
//! regard to load and resets what is queued when a socket closes. So the loop that is woken keeps a
//! connection only if no peer has fewer, and otherwise posts it to that peer.
//!
//! A loop that leaves stays until the connections on their way to it have come, so none is lost.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use crate::reactor::{Key, Loop, Remote};
use crate::sys::Fd;

const MAX_LOOPS: usize = 1024;

/// How many peers are compared for each connection. They take turns.
const CANDIDATES: usize = 4;

const LEFT: usize = 1 << (usize::BITS - 1);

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
    /// Connections on their way here, with `LEFT` once no more may be sent.
    in_transit: AtomicUsize,
    thread: ThreadId,
    remote: Remote,
    door: Key<Option<Door>>,
}

struct Door {
    admit: Rc<dyn Admit>,
    /// Keeps a loop that has left alive for what is in transit.
    _lingering: Option<Remote>,
}

/// Counts one connection against its loop.
pub(crate) struct Seat(Arc<Member>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}

impl Member {
    fn seat(self: &Arc<Self>) -> Seat {
        self.load.fetch_add(1, Relaxed);
        Seat(Arc::clone(self))
    }

    /// `false` if it has left.
    fn expect_one(&self) -> bool {
        self.in_transit.try_update(SeqCst, SeqCst, |count| (count < LEFT).then_some(count + 1)).is_ok()
    }

    fn receive(&self, lp: &mut Loop, socket: Fd, seat: Seat) {
        let is_last = self.in_transit.fetch_sub(1, SeqCst) == LEFT + 1;
        let find = |_: &mut Loop, door: &mut Option<Door>| {
            if is_last {
                door.take().map(|door| door.admit)
            } else {
                door.as_ref().map(|door| Rc::clone(&door.admit))
            }
        };
        if let Some(admit) = lp.with(self.door, find).flatten() {
            admit.admit(lp, socket, seat);
        }
    }
}

impl Default for Group {
    fn default() -> Self {
        Self { members: (0..MAX_LOOPS).map(|_| OnceLock::new()).collect(), count: AtomicUsize::new(0) }
    }
}

impl Group {
    /// The place that this loop has left, if there is one, or else a new one.
    fn place_for(&self, lp: &mut Loop) -> Option<&Arc<Member>> {
        let thread = thread::current().id();
        let mut members = self.members.iter().take(self.count.load(Relaxed)).filter_map(OnceLock::get);
        let vacated = members.find(|member| {
            member.thread == thread && lp.with(member.door, |_, door| door.is_none()) == Some(true)
        });
        vacated.or_else(|| {
            let (remote, door) = (lp.remote().background(), lp.insert(None));
            let member = Member { load: 0.into(), in_transit: LEFT.into(), thread, remote, door };
            Some(self.members.get(self.count.fetch_add(1, Relaxed))?.get_or_init(|| Arc::new(member)))
        })
    }
}

pub(super) struct Membership {
    group: Arc<Group>,
    me: Arc<Member>,
    admit: Rc<dyn Admit>,
    next_candidate: Cell<usize>,
    left: Cell<bool>,
}

impl Membership {
    pub fn join(lp: &mut Loop, group: &Arc<Group>, admit: Rc<dyn Admit>) -> io::Result<Self> {
        let full = || io::Error::other(format!("a listener can be shared by at most {MAX_LOOPS} loops"));
        let me = Arc::clone(group.place_for(lp).ok_or_else(full)?);
        lp.with(me.door, |_, door| *door = Some(Door { admit: Rc::clone(&admit), _lingering: None }));
        me.in_transit.store(0, SeqCst);
        Ok(Self { group: Arc::clone(group), me, admit, next_candidate: Cell::new(0), left: Cell::new(false) })
    }

    pub fn place(&self, lp: &mut Loop, socket: Fd) {
        let count = self.group.count.load(Relaxed).min(MAX_LOOPS);
        let first = self.next_candidate.replace((self.next_candidate.get() + CANDIDATES) % count);
        let peers = (first..first + CANDIDATES.min(count))
            .filter_map(|index| self.group.members[index % count].get());
        let present = peers.filter(|peer| peer.in_transit.load(Relaxed) < LEFT);
        let least = [&self.me].into_iter().chain(present).min_by_key(|member| member.load.load(Relaxed));
        match least.filter(|&least| !Arc::ptr_eq(least, &self.me) && least.expect_one()) {
            Some(peer) => {
                let (seat, member) = (peer.seat(), Arc::clone(peer));
                let _ = peer.remote.post(move |lp| member.receive(lp, socket, seat));
            }
            None => self.admit.admit(lp, socket, self.me.seat()),
        }
    }

    pub fn leave(&self, lp: &mut Loop) {
        self.left.set(true);
        let expecting = self.me.in_transit.fetch_or(LEFT, SeqCst) > 0;
        let kept = expecting.then(|| Door { admit: Rc::clone(&self.admit), _lingering: Some(lp.remote()) });
        lp.with(self.me.door, |_, door| *door = kept);
    }
}

impl Drop for Membership {
    /// For a loop that ends without leaving.
    fn drop(&mut self) {
        if !self.left.get() {
            self.me.in_transit.fetch_or(LEFT, SeqCst);
        }
    }
}
