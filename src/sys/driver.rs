//! Operations in flight, each with the callback that waits for it.
//!
//! A slot is freed by its operation's last completion and by nothing else: not by a cancel, which can
//! lose its race, and not by a failed submit, which leaves the entry queued.

use std::collections::VecDeque;
use std::io;
use std::mem;
use std::time::{Duration, Instant};

use super::backend::{Reaped, Shape};
#[cfg(feature = "faults")]
use super::faults::Kernel;
use super::fd::Orphanage;
#[cfg(not(feature = "faults"))]
use super::kernel::Kernel;
use super::{Backend, Completion, Op, Payload, Slots, Ticket};

/// How long a drop waits for cancelled operations. A hung mount can hold one for ever.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Untouched memory costs nothing, while each step of growth would leave a used block behind.
const RESERVED_SLOTS: usize = 16 << 10;

pub(crate) struct Driver<T> {
    kernel: Kernel,
    /// An empty slot stands for the closing of a file.
    slots: Slots<Option<Slot<T>>>,
    reaped: VecDeque<Reaped>,
    /// How many slots keep the loop alive.
    awaited: usize,
    orphans: Orphanage,
}

struct Slot<T> {
    op: Op,
    callback: T,
    awaited: bool,
}

/// Whom a completion is for.
pub(crate) enum Event<'a, T> {
    More(&'a T),
    Last(T),
}

impl<T> Driver<T> {
    pub fn new(backend: Backend) -> io::Result<Self> {
        let orphans = Orphanage::open().ok_or_else(|| io::Error::other("this thread already runs a loop"))?;
        // SAFETY: `drop` waits for every operation, or else leaks what they use.
        let kernel = unsafe { Kernel::new(backend, Shape::USUAL) }?;
        Ok(Self {
            kernel,
            slots: Slots::with_capacity(RESERVED_SLOTS),
            reaped: VecDeque::new(),
            awaited: 0,
            orphans,
        })
    }

    pub fn receive_buffers(&self) -> usize {
        self.kernel.receive_buffers()
    }

    /// What it runs on, and why not on the ring, if that was refused.
    pub fn backend(&self) -> (Backend, Option<&io::Error>) {
        self.kernel.backend()
    }

    #[inline]
    pub fn start(&mut self, op: Op, callback: T) -> Ticket {
        self.awaited += 1;
        let ticket = self.slots.insert(Some(Slot { op, callback, awaited: true }));
        let Some(Some(slot)) = self.slots.get_mut(ticket) else { unreachable!("just inserted") };
        // SAFETY: the slot keeps the operation, untouched, until `next` sees its last completion.
        unsafe { self.kernel.start(ticket, slot.op.describe()) };
        ticket
    }

    /// Asks for an early end. `false` if the operation has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        let in_flight = matches!(self.slots.get_mut(ticket), Some(Some(_)));
        if in_flight {
            self.kernel.cancel(ticket);
        }
        in_flight
    }

    /// Says whether the operation counts for [`Self::is_awaiting`], as each does at first.
    pub fn set_awaited(&mut self, ticket: Ticket, awaited: bool) {
        if let Some(Some(slot)) = self.slots.get_mut(ticket) {
            self.awaited -= usize::from(mem::replace(&mut slot.awaited, awaited));
            self.awaited += usize::from(awaited);
        }
    }

    pub fn is_awaiting(&self) -> bool {
        self.awaited > 0
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len()
    }

    /// Submits what was started, waits up to `timeout`, and copies the completions out for `next`.
    pub fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        self.close_orphans();
        let describe = |ticket| Some(self.slots.get_mut(ticket)?.as_mut()?.op.describe());
        // SAFETY: as in `start`, a slot keeps what its description points at.
        unsafe { self.kernel.turn(timeout, &mut self.reaped, describe) }
    }

    fn close_orphans(&mut self) {
        while let Some(orphan) = self.orphans.next() {
            let ticket = orphan.may_block.then(|| self.slots.insert(None));
            self.kernel.close(orphan.fd, ticket);
        }
    }

    #[inline]
    pub fn next(&mut self) -> Option<(Event<'_, T>, Completion)> {
        let Reaped { ticket, result, lent, last, more_waiting } = loop {
            let reaped = self.reaped.pop_front()?;
            if self.slots.get_mut(reaped.ticket).expect("a slot outlives its operation").is_some() {
                break reaped;
            }
            self.slots.remove(reaped.ticket);
        };
        // The only signal that reaches a kernel worker is that of a cancel.
        let result = if result == -libc::EINTR { -libc::ECANCELED } else { result };
        let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        let count = result.as_ref().ok().copied();
        let handed = |op: &Op| {
            // SAFETY: `count` is the kernel's result for this operation, and is used once.
            let created = count.and_then(|count| unsafe { op.created(count) });
            created.map(Payload::Fd).or(lent.map(Payload::Lent))
        };
        let (event, payload) = if last {
            let slot = self.slots.remove(ticket).flatten()?;
            self.awaited -= usize::from(slot.awaited);
            // SAFETY: this was the last completion, and `count` is its result.
            let payload =
                handed(&slot.op).unwrap_or_else(|| unsafe { slot.op.into_payload(count.unwrap_or(0)) });
            (Event::Last(slot.callback), payload)
        } else {
            let slot = self.slots.get_mut(ticket)?.as_ref()?;
            (Event::More(&slot.callback), handed(&slot.op).unwrap_or(Payload::None))
        };
        Some((event, Completion { result, payload, last, more_waiting }))
    }

    /// Cancels everything and drops each callback, uncalled, as its operation ends.
    fn drain(&mut self) {
        for (ticket, _) in self.slots.iter().filter(|(_, slot)| slot.is_some()) {
            self.kernel.cancel(ticket);
        }
        let deadline = Instant::now() + DRAIN_TIME;
        loop {
            while self.next().is_some() {}
            self.close_orphans();
            let patience = if self.slots.is_empty() {
                self.kernel.has_unsubmitted().then_some(Duration::ZERO)
            } else {
                Some(deadline.saturating_duration_since(Instant::now()))
            };
            if patience.is_none() || Instant::now() >= deadline || self.wait(patience).is_err() {
                break;
            }
        }
    }
}

impl<T> Drop for Driver<T> {
    fn drop(&mut self) {
        // What the kernel still has is leaked, even if dropping a callback panics.
        let mut driver = mem::DropGuard::new(self, |driver| {
            if !driver.slots.is_empty() {
                mem::forget(mem::take(&mut driver.slots));
                driver.kernel.leak_buffers();
            }
        });
        driver.drain();
    }
}
