//! The io_uring instance: its set-up, and operations spelled as submission entries.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};

use super::Ticket;
use super::backend::{Reaped, Shape};
use super::call::Call;
use super::lent::BufferRing;

/// Kernel threads for file operations. The default, four a core, lets one slow disk take them all.
const KERNEL_WORKERS: u32 = 256;

/// Marks an entry whose completion is of no interest. No ticket has these bits.
const UNTRACKED: u64 = 0;

pub(super) struct Ring {
    ring: IoUring,
    /// Without `NO_IOWAIT`, an idle loop is accounted as waiting for a disk.
    flags: EnterFlags,
    /// Entries that found the submission queue full, in order.
    backlog: VecDeque<Entry>,
}

impl Ring {
    /// # Safety
    /// The ring and `buffers` must be kept while an operation is in flight: closing it does not wait for them.
    pub unsafe fn new(shape: Shape, buffers: &BufferRing) -> io::Result<Self> {
        // Some kernels charge rings to RLIMIT_MEMLOCK, and a smaller one still works.
        let mut entries = shape.submission_entries;
        let ring = loop {
            match Self::build(entries, entries * shape.completions_per_entry) {
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) && entries > 8 => entries /= 4,
                built => break built?,
            }
        };
        ring.submitter().register_iowq_max_workers(&mut [KERNEL_WORKERS; 2])?;
        // SAFETY: passed on to the caller.
        unsafe { buffers.register(&ring.submitter())? };
        let idles = shape.is_modern && ring.params().is_feature_no_iowait();
        Ok(Self {
            ring,
            flags: if idles { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() },
            backlog: VecDeque::new(),
        })
    }

    fn build(entries: u32, completions: u32) -> io::Result<IoUring> {
        IoUring::builder()
            .setup_cqsize(completions)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(entries)
    }

    /// # Safety
    /// What `call` points at must be kept until its last completion.
    #[inline]
    pub unsafe fn start(&mut self, ticket: Ticket, call: Call) {
        // The ring tries a file operation on the submitting thread first, and filesystems do sleep there.
        let flags = if call.may_block() { Flags::ASYNC } else { Flags::empty() };
        // SAFETY: the entry points only at what `call` does.
        unsafe { self.push(entry_for(call).flags(flags).user_data(ticket.to_bits())) }
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        let entry = opcode::AsyncCancel::new(ticket.to_bits()).build();
        // SAFETY: the entry points at nothing.
        unsafe { self.push(entry.flags(Flags::SKIP_SUCCESS).user_data(UNTRACKED)) }
    }

    /// With a ticket, a kernel thread closes `fd` and then completes. Without, it closes on submission.
    pub fn close(&mut self, fd: OwnedFd, ticket: Option<Ticket>) {
        let entry = opcode::Close::new(Fd(fd.into_raw_fd())).build();
        let entry = match ticket {
            Some(ticket) => entry.flags(Flags::ASYNC).user_data(ticket.to_bits()),
            None => entry.flags(Flags::SKIP_SUCCESS).user_data(UNTRACKED),
        };
        // SAFETY: the entry points at nothing, and the descriptor was ours to give up.
        unsafe { self.push(entry) }
    }

    /// # Safety
    /// What `entry` points at must stay valid until its last completion.
    #[inline]
    unsafe fn push(&mut self, entry: Entry) {
        // SAFETY: passed on to the caller.
        if !self.backlog.is_empty() || unsafe { self.ring.submission().push(&entry) }.is_err() {
            self.backlog.push_back(entry);
        }
    }

    pub fn has_unsubmitted(&mut self) -> bool {
        !self.backlog.is_empty() || !self.ring.submission().is_empty()
    }

    /// Submits all that is queued, and waits up to `timeout` for a completion.
    pub fn enter(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        while !self.backlog.is_empty() {
            if !forgive(self.ring.submit())? {
                timeout = Some(Duration::ZERO);
                break;
            }
            let mut queue = self.ring.submission();
            // SAFETY: the backlog holds only entries that `push` was given.
            while self.backlog.pop_front_if(|entry| unsafe { queue.push(entry) }.is_ok()).is_some() {}
        }
        let wanted = usize::from(timeout != Some(Duration::ZERO));
        let timespec = timeout.map(Timespec::from);
        let arguments = timespec.as_ref().map_or(SubmitArgs::new(), |time| SubmitArgs::new().timespec(time));
        forgive(self.ring.submitter().submit_with_args_and_flags(wanted, &arguments, self.flags)).map(drop)
    }

    pub fn reap(&mut self, buffers: &Rc<BufferRing>, into: &mut VecDeque<Reaped>) {
        for entry in self.ring.completion() {
            let Some(ticket) = Ticket::from_bits(entry.user_data()) else { continue };
            let (result, flags) = (entry.result(), entry.flags());
            // SAFETY: this completion names the buffer, and its result is what was received.
            let lent =
                cqueue::buffer_select(flags).map(|id| unsafe { buffers.lend(id, result.max(0) as usize) });
            let (last, more_waiting) = (!cqueue::more(flags), cqueue::sock_nonempty(flags));
            into.push_back(Reaped { ticket, result, lent, last, more_waiting });
        }
    }
}

/// Whether the call went through. After a passing failure the entries are still queued for the next.
fn forgive(result: io::Result<usize>) -> io::Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(error) => match error.raw_os_error() {
            Some(libc::ETIME | libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::EBADR) => Ok(false),
            _ => Err(error),
        },
    }
}

#[inline]
fn entry_for(call: Call) -> Entry {
    match call {
        Call::Accept { fd } => {
            opcode::AcceptMulti::new(Fd(fd)).flags(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).build()
        }
        Call::Connect { fd, address, length, .. } => opcode::Connect::new(Fd(fd), address, length).build(),
        Call::Receive { fd, repeat: true } => opcode::RecvMulti::new(Fd(fd), BufferRing::GROUP).build(),
        Call::Receive { fd, repeat: false } => opcode::Recv::new(Fd(fd), std::ptr::null_mut(), 0)
            .buf_group(BufferRing::GROUP)
            .build()
            .flags(Flags::BUFFER_SELECT),
        Call::ReceiveInto { fd, into } => opcode::Recv::new(Fd(fd), into.start, into.length).build(),
        Call::Send { fd, from, flags } => {
            opcode::Send::new(Fd(fd), from.start, from.length).flags(flags).build()
        }
        Call::SendPieces { fd, message, flags } => {
            opcode::SendMsg::new(Fd(fd), message).flags(flags as u32).build()
        }
        Call::Poll { fd, events, repeat } => {
            opcode::PollAdd::new(Fd(fd), events as u32).multi(repeat).build()
        }
        Call::Open { path, flags, mode } => {
            opcode::OpenAt::new(Fd(libc::AT_FDCWD), path).flags(flags).mode(mode).build()
        }
        Call::Read { fd, into, offset } => {
            opcode::Read::new(Fd(fd), into.start, into.length).offset(offset).build()
        }
        Call::Write { fd, from, offset } => {
            opcode::Write::new(Fd(fd), from.start, from.length).offset(offset).build()
        }
        Call::Sync { fd } => opcode::Fsync::new(Fd(fd)).build(),
    }
}
