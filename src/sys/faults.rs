//! Hard conditions, for testing ringloop and programs on it. Only with the feature `faults`.
//!
//! [`inject`] makes a thread's loops unlucky. The real kernel still does the work, and no result of its is
//! edited: an operation is shortened or refused before it is submitted, or its completion is held back.
//!
//! The environment variable `RINGLOOP_TRIAL` changes every loop of a process: `tiny` gives it a ring of two
//! entries and two receive buffers, and `old` hides what is newer than Linux 6.1.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::Ticket;
use super::backend::{Backend, Describe, Reaped, Shape};
use super::call::{Call, Span};
use super::kernel;

/// How often each fault strikes, from 0 for never to 1 for always.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The same seed draws the same numbers, though the kernel's timing decides what they fall on.
    pub seed: u64,
    /// A send, receive, read or write moves fewer bytes than it could; or a repeating receive ends.
    pub short: f64,
    /// An operation fails, with an error that its kind can have.
    pub error: f64,
    /// A completion comes some turns late, after those of other operations.
    pub late: f64,
    /// A cancel reaches the kernel some turns late, and so may lose its race.
    pub slow_cancel: f64,
    /// A turn's submission fails, and what was queued stays queued.
    pub failed_submit: f64,
    /// As `RINGLOOP_TRIAL=tiny`.
    pub tiny: bool,
}

thread_local! {
    static FAULTS: Cell<Faults> = Cell::default();
}

/// Applies to the loops that this thread starts from now on.
pub fn inject(faults: Faults) {
    FAULTS.set(faults);
}

/// Stands in for the kernel, and hands on what it does not disturb.
pub(super) struct Kernel {
    real: kernel::Kernel,
    faults: Faults,
    dice: fastrand::Rng,
    held: VecDeque<Reaped>,
    cancels: Vec<Ticket>,
}

impl Deref for Kernel {
    type Target = kernel::Kernel;

    fn deref(&self) -> &kernel::Kernel {
        &self.real
    }
}

impl DerefMut for Kernel {
    fn deref_mut(&mut self) -> &mut kernel::Kernel {
        &mut self.real
    }
}

impl Kernel {
    /// # Safety
    /// As for the real one.
    pub unsafe fn new(backend: Backend, mut shape: Shape) -> io::Result<Self> {
        let (faults, trial) = (FAULTS.get(), std::env::var("RINGLOOP_TRIAL").unwrap_or_default());
        if faults.tiny || trial == "tiny" {
            (shape.submission_entries, shape.completions_per_entry, shape.receive_buffers) = (2, 2, 2);
        }
        shape.is_modern &= trial != "old";
        // SAFETY: passed on to the caller.
        let real = unsafe { kernel::Kernel::new(backend, shape) }?;
        Ok(Self {
            real,
            faults,
            dice: fastrand::Rng::with_seed(faults.seed),
            held: VecDeque::new(),
            cancels: Vec::new(),
        })
    }

    /// # Safety
    /// As for the real one.
    pub unsafe fn start(&mut self, ticket: Ticket, mut call: Call) {
        if self.dice.f64() < self.faults.error {
            let errno = self.dice.choice(errors(call)).expect("each kind has some");
            return self.held.push_back(Reaped::last(ticket, -errno));
        } else if self.dice.f64() < self.faults.short {
            if let Call::SendPieces { fd, message, flags } = call {
                // SAFETY: a message describes at least one piece, which the caller keeps.
                let piece = unsafe { *(*message).msg_iov };
                call = Call::Send {
                    fd,
                    from: Span { start: piece.iov_base.cast(), length: piece.iov_len.min(1 << 30) as u32 },
                    flags,
                };
            }
            match &mut call {
                Call::Receive { repeat, .. } | Call::Poll { repeat, .. } => *repeat = false,
                Call::ReceiveInto { into: span, .. }
                | Call::Read { into: span, .. }
                | Call::Send { from: span, .. }
                | Call::Write { from: span, .. } => {
                    span.length = span.length.min((span.length >> self.dice.u8(..12)).max(1))
                }
                _ => {}
            }
        }
        // SAFETY: the call covers no more than it did.
        unsafe { self.real.start(ticket, call) }
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        if self.dice.f64() < self.faults.slow_cancel {
            self.cancels.push(ticket)
        } else {
            self.real.cancel(ticket)
        }
    }

    /// # Safety
    /// As for the real one.
    pub unsafe fn turn(
        &mut self,
        mut timeout: Option<Duration>,
        into: &mut VecDeque<Reaped>,
        describe: impl Describe,
    ) -> io::Result<()> {
        if self.dice.f64() < self.faults.failed_submit {
            return Ok(());
        } else if !(self.held.is_empty() && self.cancels.is_empty()) {
            timeout = Some(Duration::ZERO);
        }
        self.cancels.extract_if(.., |_| self.dice.u8(..4) == 0).for_each(|ticket| self.real.cancel(ticket));
        // SAFETY: passed on to the caller.
        unsafe { self.real.turn(timeout, &mut self.held, describe) }?;
        // The completions of one operation keep their order.
        let mut late = Vec::new();
        for _ in 0..self.held.len() {
            let reaped = self.held.pop_front().expect("it was counted");
            if late.contains(&reaped.ticket) || self.dice.f64() < self.faults.late {
                late.push(reaped.ticket);
                self.held.push_back(reaped);
            } else {
                into.push_back(reaped);
            }
        }
        Ok(())
    }
}

fn errors(call: Call) -> [i32; 2] {
    match call {
        Call::Accept { .. } => [libc::EMFILE, libc::ECONNABORTED],
        Call::Connect { .. } => [libc::ECONNREFUSED, libc::EADDRNOTAVAIL],
        Call::Receive { .. } => [libc::ENOBUFS, libc::ECONNRESET],
        Call::ReceiveInto { .. } => [libc::ETIMEDOUT, libc::ECONNRESET],
        Call::Send { .. } | Call::SendPieces { .. } => [libc::EAGAIN, libc::EPIPE],
        Call::Poll { .. } => [libc::ENOMEM; 2],
        Call::Open { .. } => [libc::EMFILE, libc::EIO],
        Call::Read { .. } => [libc::EAGAIN, libc::EIO],
        Call::Write { .. } | Call::Sync { .. } => [libc::ENOSPC, libc::EIO],
    }
}
