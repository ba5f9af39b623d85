//! The kernel boundary, and the only module with `unsafe`.
//!
//! Everything it exports is safe to use in any order. The rule that makes this so: an [`Op`] owns
//! every byte and descriptor that the kernel may touch, and the [`Driver`] keeps the `Op` until the
//! kernel's last word on it.
#![allow(unsafe_code)]

mod driver;
mod fd;
mod lent;
mod location;
mod op;
mod outgoing;
mod refusal;
mod ring;
mod slots;
mod thread;
mod thunk;

pub(crate) use driver::{Driver, Event};
pub(crate) use fd::Fd;
pub(crate) use lent::Lent;
pub(crate) use location::AtomicLocation;
pub(crate) use op::{Completion, Op, Payload, Readiness};
pub(crate) use outgoing::Outgoing;
pub(crate) use slots::{Slots, Ticket};
pub(crate) use thread::become_background_thread;
pub(crate) use thunk::Thunk;
