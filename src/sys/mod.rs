//! The kernel boundary, and the only module with `unsafe`.
//!
//! Everything it exports is safe to use in any order. The rule that makes this so: an [`Op`] owns
//! every byte and descriptor that the kernel may touch, and the [`Driver`] keeps the `Op` until the
//! kernel's last word on it.
#![allow(unsafe_code)]

mod allocator;
mod backend;
mod call;
mod driver;
#[cfg(feature = "faults")]
pub mod faults;
mod fd;
mod file_calls;
mod file_ring;
mod kernel;
mod lent;
mod location;
mod op;
mod outgoing;
mod poller;
mod pool;
mod refusal;
mod ring;
mod ring_thread;
mod slots;
mod thread;
mod thunk;

pub use allocator::{trim_allocator, tune_allocator};
pub use backend::Backend;
pub(crate) use call::AT_POSITION;
pub(crate) use driver::{Driver, Event};
pub(crate) use fd::{Fd, Readiness};
pub(crate) use file_calls::FileCalls;
pub(crate) use lent::Lent;
pub(crate) use location::AtomicLocation;
pub(crate) use op::{Completion, Op, Payload};
pub(crate) use outgoing::Outgoing;
pub(crate) use pool::{Job, Pool};
pub(crate) use ring_thread::{RingJob, RingThread, Running};
pub(crate) use slots::{Slots, Ticket};
pub(crate) use thunk::Thunk;
