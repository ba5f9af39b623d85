//! A ring for files alone, on a thread that may block.
//!
//! The kernel tries each open and read on the submitting thread. What is cached is then done at once, and a
//! read that needs the device takes no thread while it waits. That attempt can also sleep, which is why a
//! loop's own ring never makes it.
//!
//! The ring shares each [`Operation`] until its completion, so a future may be dropped at any point.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;
use std::{future, io, mem};

use io_uring::squeue::Entry;
use io_uring::types::{self, OpenHow, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode};
use slab::Slab;

use super::fd::Fd;

const SUBMISSION_ENTRIES: u32 = 256;

/// Kernel threads for names that are not cached, each of which waits for the device.
const KERNEL_WORKERS: u32 = 32;

/// Names the task that an operation belongs to.
pub(super) type TaskId = usize;

pub(super) struct FileRing {
    ring: RefCell<IoUring>,
    operations: RefCell<Slab<Rc<Operation>>>,
    /// Set whenever a task is left waiting for an operation.
    awaited: Cell<bool>,
}

/// All that the kernel may touch for one submission.
struct Operation {
    task: TaskId,
    kind: Kind,
    outcome: Cell<Option<io::Result<Option<OwnedFd>>>>,
}

enum Kind {
    Open { path: CString, how: OpenHow },
    Read { file: Fd, offset: u64, length: u32, buffer: RefCell<Vec<u8>> },
    Poll { fd: Fd },
}

impl FileRing {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(4 * SUBMISSION_ENTRIES)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(SUBMISSION_ENTRIES)?;
        ring.submitter().register_iowq_max_workers(&mut [KERNEL_WORKERS; 2])?;
        Ok(Self { ring: ring.into(), operations: RefCell::default(), awaited: Cell::new(false) })
    }

    /// Opens `path` with `openat2`'s flags for the file and for the resolution.
    pub async fn open(&self, task: TaskId, path: CString, flags: i32, resolve: u64) -> io::Result<OwnedFd> {
        let how = OpenHow::new().flags(flags as u64).resolve(resolve);
        let operation = self.start(task, Kind::Open { path, how });
        Ok(self.outcome(&operation).await?.expect("an open brings a descriptor"))
    }

    /// Appends up to `length` bytes from `offset` to `buffer`.
    pub async fn read(
        &self,
        task: TaskId,
        file: &Fd,
        offset: u64,
        length: usize,
        mut buffer: Vec<u8>,
    ) -> io::Result<Vec<u8>> {
        let length = length.min(i32::MAX as usize);
        buffer.reserve_exact(length);
        let kind = Kind::Read { file: file.clone(), offset, length: length as u32, buffer: buffer.into() };
        let operation = self.start(task, kind);
        let outcome = self.outcome(&operation).await;
        let Kind::Read { buffer, .. } = &operation.kind else { unreachable!("it was started as a read") };
        match outcome {
            // Older kernels say so for a file with `O_NONBLOCK` whose filesystem can only block.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                read_blocking(file, offset, length, buffer.take())
            }
            outcome => outcome.map(|_| buffer.take()),
        }
    }

    /// Waits until `fd` can be read.
    pub async fn readable(&self, task: TaskId, fd: &Fd) -> io::Result<()> {
        let operation = self.start(task, Kind::Poll { fd: fd.clone() });
        self.outcome(&operation).await.map(drop)
    }

    fn start(&self, task: TaskId, kind: Kind) -> Rc<Operation> {
        let operation = Rc::new(Operation { task, kind, outcome: Cell::new(None) });
        if let Err(error) = self.push(&operation) {
            operation.outcome.set(Some(Err(error)));
        }
        operation
    }

    fn push(&self, operation: &Rc<Operation>) -> io::Result<()> {
        let mut ring = self.ring.borrow_mut();
        if ring.submission().is_full() {
            ring.submit()?;
        }
        let mut operations = self.operations.borrow_mut();
        let slot = operations.vacant_entry();
        let entry = operation.entry().user_data(slot.key() as u64);
        // SAFETY: the entry points only into the operation, which `operations` keeps until its completion.
        // Nothing touches a read's buffer before then.
        unsafe { ring.submission().push(&entry) }.map_err(|_| io::ErrorKind::ResourceBusy)?;
        slot.insert(Rc::clone(operation));
        Ok(())
    }

    async fn outcome(&self, operation: &Operation) -> io::Result<Option<OwnedFd>> {
        future::poll_fn(|_| match operation.outcome.take() {
            Some(outcome) => Poll::Ready(outcome),
            None => {
                self.awaited.set(true);
                Poll::Pending
            }
        })
        .await
    }

    /// Whether a task has been left waiting for an operation since this was last asked.
    pub fn take_awaited(&self) -> bool {
        self.awaited.take()
    }

    /// Submits what was started, waits up to `timeout` for a completion, and lists the tasks that have one.
    pub fn turn(&self, timeout: Duration, ready: &mut Vec<TaskId>) {
        let mut ring = self.ring.borrow_mut();
        let timespec = Timespec::from(timeout);
        let arguments = SubmitArgs::new().timespec(&timespec);
        let flags =
            if ring.params().is_feature_no_iowait() { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        // After a failure, as for a signal or the timeout, the entries are still queued for the next turn.
        let _ =
            ring.submitter().submit_with_args_and_flags(usize::from(!timeout.is_zero()), &arguments, flags);
        let mut operations = self.operations.borrow_mut();
        for entry in ring.completion() {
            let operation = operations.remove(entry.user_data() as usize);
            // SAFETY: this is the operation's one completion.
            operation.outcome.set(Some(unsafe { operation.complete(entry.result()) }));
            ready.push(operation.task);
        }
    }
}

impl Drop for FileRing {
    /// Closing a ring does not wait for its operations, so their memory is leaked. A poll has none.
    fn drop(&mut self) {
        let operations = self.operations.get_mut().drain();
        operations.filter(|operation| !matches!(operation.kind, Kind::Poll { .. })).for_each(mem::forget);
    }
}

impl Operation {
    fn entry(&self) -> Entry {
        match &self.kind {
            Kind::Open { path, how } => {
                opcode::OpenAt2::new(types::Fd(libc::AT_FDCWD), path.as_ptr(), how).build()
            }
            Kind::Read { file, offset, length, buffer } => {
                let start = buffer.borrow_mut().spare_capacity_mut().as_mut_ptr().cast();
                opcode::Read::new(types::Fd(file.as_raw_fd()), start, *length).offset(*offset).build()
            }
            Kind::Poll { fd } => opcode::PollAdd::new(types::Fd(fd.as_raw_fd()), libc::POLLIN as u32).build(),
        }
    }

    /// # Safety
    /// `result` must be the kernel's for this operation, and be given once.
    unsafe fn complete(&self, result: i32) -> io::Result<Option<OwnedFd>> {
        let count = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        match &self.kind {
            // SAFETY: the result of an open is a new descriptor that nobody else owns.
            Kind::Open { .. } => return Ok(Some(unsafe { OwnedFd::from_raw_fd(result) })),
            // SAFETY: the kernel wrote `count` bytes at the start of the spare capacity.
            Kind::Read { buffer, .. } => unsafe { extend(&mut buffer.borrow_mut(), count) },
            Kind::Poll { .. } => {}
        }
        Ok(None)
    }
}

/// # Safety
/// The first `count` bytes of the spare capacity must have been written.
unsafe fn extend(buffer: &mut Vec<u8>, count: usize) {
    assert!(count <= buffer.capacity() - buffer.len());
    // SAFETY: passed on to the caller.
    unsafe { buffer.set_len(buffer.len() + count) };
}

/// As [`FileRing::read`], by a call that blocks.
pub(super) fn read_blocking(
    file: &Fd,
    offset: u64,
    length: usize,
    mut buffer: Vec<u8>,
) -> io::Result<Vec<u8>> {
    buffer.reserve_exact(length);
    let start = buffer.spare_capacity_mut().as_mut_ptr().cast();
    // SAFETY: the spare capacity has room for `length` bytes.
    let result = unsafe { libc::pread64(file.as_raw_fd(), start, length, offset as i64) };
    let count = usize::try_from(result).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: the kernel has just written them.
    unsafe { extend(&mut buffer, count) };
    Ok(buffer)
}
