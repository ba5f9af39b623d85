//! A server's open connections: counting them, timing them out, shedding them and seeing the last one close.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::deadlines::{Deadlines, Kind, Place, Signs, Wait};
use super::limits::Limits;
use crate::error::Notice;
use crate::net::Link;
use crate::reactor::{Loop, Stored, TimerId};

/// When descriptors have run out: enough that the newcomers also get some for their files.
const SHED_AT_ONCE: usize = 16;

/// A connection of any protocol.
pub(super) trait Member {
    /// What the connection, or the stream of it at `place`, was waiting for has not come.
    fn time_out(self: Rc<Self>, lp: &mut Loop, place: Place, wait: Wait);

    /// Looks at the transport, without changing anything before the loop's next callback.
    fn inspect(&self, lp: &mut Loop, wait: Wait) -> Signs;

    /// The server is closing, which the protocol may want to announce.
    fn retire(self: Rc<Self>, _: &mut Loop) {}

    fn abort(self: Rc<Self>, lp: &mut Loop);
}

/// [`Member::inspect`] for a connection on a socket.
pub(super) fn inspect_link(link: &Rc<Link>, lp: &mut Loop, wait: Wait) -> Signs {
    link.check_peer(lp);
    let is_draining = wait != Wait::Body && link.is_draining();
    Signs { is_draining, has_made_a_stride: link.has_made_a_stride() }
}

/// A connection's or a stream's hold on its entry in the table, which it writes only when something changes.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    place: Place,
    /// `None` makes the next wait begin anew.
    wait: Option<Wait>,
    is_deaf: bool,
}

impl Deadline {
    pub fn place(&self) -> Place {
        self.place
    }

    pub fn wait(&self) -> Option<Wait> {
        self.wait
    }

    /// Notes progress, which puts off the deadline if it is one of `waits`.
    #[inline]
    pub fn extend(&mut self, waits: &[Wait]) {
        self.wait.take_if(|wait| waits.contains(wait));
    }

    /// Has the next wait begin anew, whatever it is for.
    #[inline]
    pub fn reset(&mut self) {
        self.wait = None;
    }
}

pub(super) struct Connections {
    table: RefCell<Deadlines<Weak<dyn Member>>>,
    limit: Cell<usize>,
    sweeper: Cell<Option<TimerId>>,
    /// Listeners from which a connection can still come.
    entrances: Cell<usize>,
    on_closed: RefCell<Vec<Stored<()>>>,
    on_quiet: RefCell<Option<QuietListener>>,
}

struct QuietListener {
    delay: Duration,
    callback: Rc<dyn Fn(&mut Loop)>,
    timer: Option<TimerId>,
}

impl Connections {
    pub fn new(limits: Limits) -> Rc<Self> {
        Rc::new(Self {
            table: RefCell::new(Deadlines::new(Instant::now(), limits)),
            limit: Cell::new(limits.connections),
            sweeper: Cell::new(None),
            entrances: Cell::new(0),
            on_closed: RefCell::default(),
            on_quiet: RefCell::new(None),
        })
    }

    pub fn set_limits(&self, limits: Limits) {
        self.limit.set(limits.connections);
        self.table.borrow_mut().set_limits(limits);
    }

    pub fn count(&self) -> usize {
        self.table.borrow().connections()
    }

    pub fn join(self: &Rc<Self>, lp: &mut Loop, member: Weak<dyn Member>) -> Deadline {
        let deadline = self.add(lp, member, Kind::Connection, Wait::Greeting);
        self.keep_sweeping(lp);
        deadline
    }

    pub fn add_stream(&self, lp: &Loop, connection: Weak<dyn Member>, wait: Wait) -> Deadline {
        self.add(lp, connection, Kind::Stream, wait)
    }

    fn add(&self, lp: &Loop, member: Weak<dyn Member>, kind: Kind, wait: Wait) -> Deadline {
        let place = self.table.borrow_mut().add(lp.now(), member, kind, wait);
        Deadline { place, wait: Some(wait), is_deaf: false }
    }

    /// Passes a new connection on to its protocol. The wait for the first head goes on.
    pub fn hand_over(&self, deadline: Deadline, member: Weak<dyn Member>) -> Deadline {
        self.table.borrow_mut().hand_over(deadline.place, member, Wait::Head);
        Deadline { wait: Some(Wait::Head), ..deadline }
    }

    /// Says what is awaited. The time runs on if that is as before.
    #[inline]
    pub fn set_wait(&self, lp: &Loop, deadline: &mut Deadline, wait: Wait) {
        if deadline.wait.replace(wait) != Some(wait) {
            self.table.borrow_mut().begin_wait(lp.now(), deadline.place, wait);
        }
    }

    /// Says whether a connection has stopped receiving, so that the sweep has to look for its client's leaving.
    #[inline]
    pub fn set_deaf(&self, deadline: &mut Deadline, is_deaf: bool) {
        if std::mem::replace(&mut deadline.is_deaf, is_deaf) != is_deaf {
            self.table.borrow_mut().set_deaf(deadline.place, is_deaf);
        }
    }

    pub fn remove_stream(&self, deadline: Deadline) {
        self.table.borrow_mut().remove(deadline.place);
    }

    pub fn leave(self: &Rc<Self>, lp: &mut Loop, deadline: Deadline) {
        self.table.borrow_mut().remove(deadline.place);
        if self.count() == 0 {
            self.check_closed(lp);
            self.await_quiet(lp);
        }
    }

    fn keep_sweeping(self: &Rc<Self>, lp: &mut Loop) {
        if self.sweeper.get().is_none() && self.count() > 0 {
            let this = Rc::clone(self);
            let period = self.table.borrow().period();
            self.sweeper.set(Some(lp.set_timeout(period, move |lp| this.sweep(lp))));
        }
    }

    fn sweep(self: Rc<Self>, lp: &mut Loop) {
        self.sweeper.set(None);
        self.keep_sweeping(lp);
        let late = self.table.borrow_mut().sweep(lp.now(), |member, wait| {
            member.upgrade().map_or_default(|member| member.inspect(lp, wait))
        });
        for (member, place, wait) in late {
            // The end of one stream can have changed what its connection waits for.
            let is_still_late = self.table.borrow().is_waiting(place, wait);
            if let Some(member) = member.upgrade().filter(|_| is_still_late) {
                member.time_out(lp, place, wait);
            }
        }
    }

    /// Returns whether there is room for a new connection, for which another may have had to go.
    pub fn make_room(&self, lp: &mut Loop) -> bool {
        static CROWDED: Notice = Notice::new();
        let limit = self.limit.get();
        if self.count() < limit {
            return true;
        } else if CROWDED.is_due() {
            tracing::warn!(
                "a loop is at its limit of {limit} connections; the quietest make room for new ones"
            );
        }
        self.shed(lp, false)
    }

    /// Files and upstreams take descriptors too, so they can run out below the limit on connections.
    pub fn free_descriptors(&self, lp: &mut Loop) {
        for _ in 0..SHED_AT_ONCE {
            self.shed(lp, true);
        }
    }

    /// Returns whether there was a connection to spare.
    fn shed(&self, lp: &mut Loop, spares_newcomers: bool) -> bool {
        let victim = self.table.borrow_mut().least_useful(lp.now(), spares_newcomers);
        let Some(victim) = victim.and_then(|victim| victim.upgrade()) else { return false };
        victim.abort(lp);
        true
    }

    fn members(&self) -> impl Iterator<Item = Rc<dyn Member>> + use<> {
        self.table.borrow().all_connections().into_iter().filter_map(|member| member.upgrade())
    }

    pub fn open_entrance(&self) {
        self.entrances.update(|count| count + 1);
    }

    pub fn close_entrance(&self, lp: &mut Loop) {
        self.entrances.update(|count| count - 1);
        self.check_closed(lp);
    }

    /// Ends the connections as their requests finish, cuts them after `deadline`, and then calls `done`.
    pub fn close(self: &Rc<Self>, lp: &mut Loop, deadline: Duration, done: Stored<()>) {
        self.table.borrow_mut().begin_closing(lp.now());
        self.stop_sweeping(lp);
        self.keep_sweeping(lp);
        self.members().for_each(|member| member.retire(lp));
        let this = Rc::clone(self);
        let cut = lp.set_timeout(deadline, move |lp| this.members().for_each(|member| member.abort(lp)));
        lp.unref_timer(cut);
        self.on_closed.borrow_mut().push(done);
        self.check_closed(lp);
    }

    fn stop_sweeping(&self, lp: &mut Loop) {
        if let Some(sweeper) = self.sweeper.take() {
            lp.clear_timer(sweeper);
        }
    }

    fn check_closed(&self, lp: &mut Loop) {
        if self.entrances.get() == 0 && self.count() == 0 {
            self.stop_sweeping(lp);
            // A socket takes one turn to cancel and one to close. The program may exit in `done`, and a
            // thread that is stuck on a hung mount would then keep the process's descriptors open.
            for done in self.on_closed.take() {
                let after_next = |lp: &mut Loop| _ = lp.set_timeout(Duration::ZERO, |lp| done.call(lp, ()));
                lp.set_timeout(Duration::ZERO, after_next);
            }
        }
    }

    pub fn on_quiet(&self, delay: Duration, callback: Rc<dyn Fn(&mut Loop)>) {
        self.on_quiet.replace(Some(QuietListener { delay, callback, timer: None }));
    }

    fn await_quiet(self: &Rc<Self>, lp: &mut Loop) {
        let Some(listener) = &mut *self.on_quiet.borrow_mut() else { return };
        let this = Rc::clone(self);
        let callback = Rc::downgrade(&listener.callback);
        let timer = lp.set_timeout(listener.delay, move |lp| {
            if let Some(callback) = callback.upgrade().filter(|_| this.count() == 0) {
                callback(lp);
            }
        });
        lp.unref_timer(timer);
        if let Some(earlier) = listener.timer.replace(timer) {
            lp.clear_timer(earlier);
        }
    }
}
