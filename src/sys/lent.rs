//! Receive buffers that the kernel picks from, so that an idle socket holds none.
//!
//! A buffer belongs to the kernel from the moment it is in the ring until a completion names it.
//! Then it belongs to one [`Lent`], whose drop puts it back.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;
use std::rc::Rc;
use std::slice;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::Submitter;
use io_uring::types::BufRingEntry;

/// A page on every supported architecture.
const PAGE_BYTES: usize = 64 << 10;

pub(super) struct BufferRing {
    /// The ring's entries, then the buffers. Untouched pages cost nothing.
    memory: NonNull<u8>,
    count: u16,
    /// Used only without a ring, which keeps its own.
    head: Cell<u16>,
    tail: Cell<u16>,
}

impl BufferRing {
    pub const GROUP: u16 = 0;

    /// `count` is a power of two.
    pub fn new(count: u16) -> io::Result<Rc<Self>> {
        assert!(count.is_power_of_two());
        // SAFETY: the layout's size is not zero.
        let memory = NonNull::new(unsafe { alloc::alloc(Self::layout(count)) });
        let memory = memory.ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the entries are the start of the allocation.
        unsafe { memory.cast::<BufRingEntry>().write_bytes(0, count.into()) };
        let buffers = Rc::new(Self { memory, count, head: Cell::new(0), tail: Cell::new(0) });
        (0..count).for_each(|id| buffers.give_back(id));
        Ok(buffers)
    }

    /// # Safety
    /// `self` must be kept until no receive is in flight on `ring`.
    pub unsafe fn register(&self, ring: &Submitter<'_>) -> io::Result<()> {
        // SAFETY: the entries are page-aligned, and the caller keeps them for as long as they are used.
        unsafe { ring.register_buf_ring_with_flags(self.memory.as_ptr() as u64, self.count, Self::GROUP, 0) }
    }

    /// Does the kernel's part: gives the next buffer to `receive`, and lends it if that returns a count.
    ///
    /// # Safety
    /// `receive` must write as many bytes as it returns, and the buffers must not be registered.
    pub unsafe fn fill(self: &Rc<Self>, receive: impl FnOnce(*mut u8, u32) -> i32) -> (i32, Option<Lent>) {
        let head = self.head.get();
        if head == self.tail.get() {
            return (-libc::ENOBUFS, None);
        }
        // SAFETY: the index is within the ring, and `give_back` has written that entry.
        let id =
            unsafe { self.memory.cast::<BufRingEntry>().add(usize::from(head & (self.count - 1))).as_ref() }
                .bid();
        let result = receive(self.buffer(id), Lent::CAPACITY as u32);
        self.head.set(head.wrapping_add((result > 0).into()));
        // SAFETY: the buffer has just left the ring, with that many bytes.
        (result, (result > 0).then(|| unsafe { self.lend(id, result as usize) }))
    }

    pub fn count(&self) -> usize {
        self.count.into()
    }

    fn entry_bytes(count: u16) -> usize {
        (usize::from(count) * size_of::<BufRingEntry>()).next_multiple_of(PAGE_BYTES)
    }

    fn layout(count: u16) -> Layout {
        let bytes = Self::entry_bytes(count) + usize::from(count) * Lent::CAPACITY;
        Layout::from_size_align(bytes, PAGE_BYTES).expect("a small size")
    }

    fn buffer(&self, id: u16) -> *mut u8 {
        assert!(id < self.count);
        self.memory.as_ptr().wrapping_add(Self::entry_bytes(self.count) + usize::from(id) * Lent::CAPACITY)
    }

    fn give_back(&self, id: u16) {
        let (entries, tail) = (self.memory.cast::<BufRingEntry>().as_ptr(), self.tail.get());
        // SAFETY: the index is within the ring, and the kernel does not read an entry at or past the tail.
        let entry = unsafe { &mut *entries.add(usize::from(tail & (self.count - 1))) };
        entry.set_addr(self.buffer(id) as u64);
        entry.set_len(Lent::CAPACITY as u32);
        entry.set_bid(id);
        self.tail.set(tail.wrapping_add(1));
        // SAFETY: the tail is an aligned `u16` inside the first entry, and only this thread writes it.
        let shared_tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) };
        shared_tail.store(self.tail.get(), Ordering::Release);
    }

    /// # Safety
    /// A completion must have just named buffer `id`, with `length` bytes written to it.
    pub unsafe fn lend(self: &Rc<Self>, id: u16, length: usize) -> Lent {
        assert!(length <= Lent::CAPACITY);
        Lent { ring: Rc::clone(self), id, length: length as u32 }
    }
}

impl Drop for BufferRing {
    fn drop(&mut self) {
        // SAFETY: this is the allocation from `new`, and by the terms of `register` the kernel is done with it.
        unsafe { alloc::dealloc(self.memory.as_ptr(), Self::layout(self.count)) }
    }
}

/// Received bytes, on loan. Every socket of the loop draws on the same few buffers: drop it soon.
pub(crate) struct Lent {
    ring: Rc<BufferRing>,
    id: u16,
    length: u32,
}

impl Lent {
    pub const CAPACITY: usize = 4 << 10;
}

impl Deref for Lent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the kernel wrote these bytes, and will not touch the buffer until `drop` returns it.
        unsafe { slice::from_raw_parts(self.ring.buffer(self.id), self.length as usize) }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.ring.give_back(self.id);
    }
}
