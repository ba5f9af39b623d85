//! A send queue with the kernel's description of it, at an address that does not move.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use crate::buf::SendQueue;

/// What a thread keeps for reuse: enough for a busy turn, and at most 16 MiB.
const SPARE_COUNT: usize = 512;
const SPARE_BYTES: usize = 16 << 20;

thread_local! {
    static SPARE: RefCell<Spare> = const { RefCell::new(Spare { queues: Vec::new(), bytes: 0 }) };
}

struct Spare {
    queues: Vec<Outgoing>,
    bytes: usize,
}

pub(crate) struct Outgoing(Box<Described>);

struct Described {
    queue: SendQueue,
    /// The kernel reads these two while a send is in flight; at other times they dangle, unread.
    pieces: Vec<libc::iovec>,
    header: libc::msghdr,
}

impl Outgoing {
    /// An empty queue; a recycled one if there is any.
    pub fn take() -> Self {
        let spare =
            SPARE.with_borrow_mut(|spare| spare.queues.pop().inspect(|it| spare.bytes -= it.capacity()));
        spare.unwrap_or_else(|| {
            // SAFETY: `msghdr` is integers and pointers, for which zero is valid.
            let header = unsafe { std::mem::zeroed() };
            Self(Box::new(Described { queue: SendQueue::default(), pieces: Vec::new(), header }))
        })
    }

    pub fn recycle(mut self) {
        self.clear();
        SPARE.with_borrow_mut(|spare| {
            if spare.queues.len() < SPARE_COUNT && spare.bytes + self.capacity() <= SPARE_BYTES {
                spare.bytes += self.capacity();
                spare.queues.push(self);
            }
        });
    }

    pub fn free_spares() {
        SPARE.set(Spare { queues: Vec::new(), bytes: 0 });
    }

    /// Valid until the queue is next changed or dropped.
    pub(super) fn message(&mut self) -> *const libc::msghdr {
        let Described { queue, pieces, header } = &mut *self.0;
        let describe =
            |piece: &[u8]| libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() };
        pieces.clear();
        pieces.extend(queue.pieces().take(libc::UIO_MAXIOV as usize).map(describe));
        (header.msg_iov, header.msg_iovlen) = (pieces.as_mut_ptr(), pieces.len() as _);
        header
    }
}

impl Deref for Outgoing {
    type Target = SendQueue;

    fn deref(&self) -> &SendQueue {
        &self.0.queue
    }
}

impl DerefMut for Outgoing {
    fn deref_mut(&mut self) -> &mut SendQueue {
        &mut self.0.queue
    }
}
