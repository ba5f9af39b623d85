//! The ring's contract on epoll, for where io_uring is refused.
//!
//! A socket operation is tried without blocking, and again at each edge of readiness until it goes through.
//! What touches a filesystem runs on threads. An edge that nobody waits for is lost harmlessly, since every
//! operation is tried before it waits.

mod attempt;
mod threads;
mod waiters;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use attempt::{Attempt, Direction};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use threads::Threads;
use waiters::Waiters;

use super::Ticket;
use super::backend::{Describe, Reaped};
use super::call::Call;
use super::lent::BufferRing;

const EVENTS_PER_TURN: usize = 256;
const ACCEPTS_AT_ONCE: usize = 64;
const ENDED: EpollFlags = EpollFlags::EPOLLRDHUP.union(EpollFlags::EPOLLHUP).union(EpollFlags::EPOLLERR);

pub(super) struct Poller {
    epoll: Epoll,
    events: Box<[EpollEvent]>,
    /// To be tried, in order.
    due: VecDeque<Due>,
    waiters: Waiters,
    cancelled: Vec<Ticket>,
    threads: Threads,
}

struct Due {
    ticket: Ticket,
    call: Call,
    /// What epoll has said of its descriptor, if it has waited.
    woken_by: Option<EpollFlags>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let (epoll, threads) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Threads::new()?);
        let (events, (due, waiters, cancelled)) =
            ([EpollEvent::empty(); EVENTS_PER_TURN].into(), Default::default());
        let this = Self { epoll, events, due, waiters, cancelled, threads };
        this.register(this.threads.bell().as_raw_fd())?;
        Ok(this)
    }

    /// # Safety
    /// As for [`Kernel::start`](super::kernel::Kernel::start).
    pub unsafe fn start(&mut self, ticket: Ticket, call: Call) {
        if call.may_block() {
            // SAFETY: passed on to the caller.
            unsafe { self.threads.start(ticket, call) }
        } else {
            self.due.push_back(Due { ticket, call, woken_by: None });
        }
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        if !self.threads.cancel(ticket) {
            self.cancelled.push(ticket);
        }
    }

    pub fn close(&mut self, fd: OwnedFd, ticket: Option<Ticket>) {
        if let Some(ticket) = ticket {
            self.threads.close(ticket, fd);
        }
    }

    /// # Safety
    /// As for [`Kernel::turn`](super::kernel::Kernel::turn).
    pub unsafe fn turn(
        &mut self,
        timeout: Option<Duration>,
        buffers: &Rc<BufferRing>,
        into: &mut VecDeque<Reaped>,
        mut describe: impl Describe,
    ) -> io::Result<()> {
        self.try_due(buffers, into);
        self.withdraw_cancelled(into, &mut describe);
        let timeout = match (timeout, self.threads.tend()) {
            _ if !(into.is_empty() && self.due.is_empty()) => Some(Duration::ZERO),
            (Some(ours), Some(theirs)) => Some(ours.min(theirs)),
            (ours, theirs) => ours.or(theirs),
        };
        let millis = |time: Duration| {
            PollTimeout::try_from(time.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
        };
        let count = match self.epoll.wait(&mut self.events, timeout.map_or(PollTimeout::NONE, millis)) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for event in &self.events[..count] {
            let (fd, flags) = (event.data() as RawFd, event.events());
            for (direction, flag) in
                [(Direction::In, EpollFlags::EPOLLIN), (Direction::Out, EpollFlags::EPOLLOUT)]
            {
                while flags.intersects(flag | ENDED)
                    && let Some(ticket) = self.waiters.pop(fd, direction)
                {
                    self.due.extend(describe(ticket).map(|call| Due { ticket, call, woken_by: Some(flags) }));
                }
            }
        }
        self.try_due(buffers, into);
        self.threads.reap(into);
        Ok(())
    }

    /// Each once, or an accept a few times, so that a busy socket cannot keep a turn from ending.
    fn try_due(&mut self, buffers: &Rc<BufferRing>, into: &mut VecDeque<Reaped>) {
        let (mut left, mut accepts) = (self.due.len(), 0);
        while left > 0
            && let Some(Due { ticket, call, woken_by }) = self.due.pop_front()
        {
            left -= 1;
            // SAFETY: the call is in flight, so by the terms of `start` what it points at is there.
            let Attempt { result, lent, filled } =
                unsafe { attempt::socket(call, woken_by.is_some(), buffers) };
            let repeats = match call {
                Call::Accept { .. } | Call::Poll { repeat: true, .. } => result >= 0,
                Call::Receive { repeat, .. } => repeat && result > 0,
                _ => false,
            };
            if result != -libc::EAGAIN {
                into.push_back(Reaped { ticket, result, lent, last: !repeats, more_waiting: filled });
            }
            // A short read has emptied the socket, unless the end of the input lies behind it.
            let is_drained = match call {
                Call::Receive { .. } => !filled && woken_by.is_some_and(|flags| !flags.intersects(ENDED)),
                Call::Poll { .. } => true,
                _ => false,
            };
            if repeats && matches!(call, Call::Accept { .. }) && accepts < ACCEPTS_AT_ONCE {
                (left, accepts) = (left + 1, accepts + 1);
                self.due.push_front(Due { ticket, call, woken_by });
            } else if repeats && !is_drained {
                self.due.push_back(Due { ticket, call, woken_by: None });
            } else if (repeats || result == -libc::EAGAIN)
                && let Some((fd, direction)) = attempt::interest(call)
            {
                match woken_by.map_or_else(|| self.register(fd), |_| Ok(())) {
                    Ok(()) => self.waiters.push(fd, direction, ticket),
                    Err(errno) => into.push_back(Reaped::last(ticket, -(errno as i32))),
                }
            }
        }
    }

    /// Asks the kernel each time, since a number can have been closed on any thread and given out again.
    fn register(&self, fd: RawFd) -> nix::Result<()> {
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
        // SAFETY: the descriptor is held by an operation in flight, or by `self`.
        match self.epoll.add(unsafe { BorrowedFd::borrow_raw(fd) }, EpollEvent::new(flags, fd as u64)) {
            Err(Errno::EEXIST) => Ok(()),
            added => added,
        }
    }

    /// An operation that is neither waiting nor due has ended, and its cancel has lost the race.
    fn withdraw_cancelled(&mut self, into: &mut VecDeque<Reaped>, describe: &mut impl Describe) {
        let mut end = |ticket| into.push_back(Reaped::last(ticket, -libc::ECANCELED));
        let mut others = foldhash::HashSet::default();
        for ticket in self.cancelled.drain(..) {
            match describe(ticket).and_then(attempt::interest) {
                Some((fd, direction)) if self.waiters.remove(fd, direction, ticket) => end(ticket),
                _ if self.due.is_empty() => {}
                _ => _ = others.insert(ticket),
            }
        }
        if !others.is_empty() {
            self.due.retain(|due| others.contains(&due.ticket).then(|| end(due.ticket)).is_none());
        }
    }
}
