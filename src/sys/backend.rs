//! The two backends by name, and what they have in common.

use super::call::Call;
use super::{Lent, Ticket};

/// How a loop talks to the kernel. Programs behave the same on each, and neither lets the loop block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// io_uring if it can be had, and otherwise epoll.
    #[default]
    Auto,
    /// io_uring, or an error.
    IoUring,
    /// epoll, with threads for files. It costs more CPU.
    Epoll,
}

/// The sizes of a ring.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub submission_entries: u32,
    pub completions_per_entry: u32,
    pub receive_buffers: u16,
    /// Use what is newer than Linux 6.1, where the kernel has it.
    pub is_modern: bool,
}

impl Shape {
    pub const USUAL: Self =
        Self { submission_entries: 512, completions_per_entry: 8, receive_buffers: 512, is_modern: true };
}

/// A completion, copied out of the kernel.
pub(super) struct Reaped {
    pub ticket: Ticket,
    pub result: i32,
    pub lent: Option<Lent>,
    pub last: bool,
    pub more_waiting: bool,
}

impl Reaped {
    pub fn last(ticket: Ticket, result: i32) -> Self {
        Self { ticket, result, lent: None, last: true, more_waiting: false }
    }
}

/// Describes an operation that is in flight anew. `None` for the closing of a file.
pub(super) trait Describe: FnMut(Ticket) -> Option<Call> {}
impl<F: FnMut(Ticket) -> Option<Call>> Describe for F {}
