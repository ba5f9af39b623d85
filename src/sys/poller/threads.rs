//! The poller's stand-in for the kernel's workers.
//!
//! A read of a terminal or an open of a FIFO can wait for ever, so a cancel interrupts the thread, as the
//! kernel does. The signal is `SIGURG`, which is otherwise ignored.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use foldhash::HashMap;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::attempt;
use crate::sys::Ticket;
use crate::sys::backend::Reaped;
use crate::sys::call::Call;
use crate::sys::pool::{Job, Pool};

const MAX_THREADS: usize = 256;
/// A signal can come just before the call that it is meant for, so it is repeated, at doubling intervals.
const FIRST_REPEAT: Duration = Duration::from_millis(2);

pub(super) struct Threads {
    pool: Pool,
    ended: Arc<(SegQueue<Ticket>, EventFd)>,
    tasks: HashMap<Ticket, Arc<Task>>,
    /// Cancelled tasks that still run, with when to signal each again and the interval after that.
    stubborn: Vec<(Ticket, Instant, Duration)>,
    pushed: bool,
}

struct Task {
    work: Work,
    /// Set by whichever comes first, a thread or a cancel.
    claimed: AtomicBool,
    cancelled: AtomicBool,
    /// The thread that runs it; zero before and after.
    thread: AtomicI32,
    result: AtomicI32,
}

enum Work {
    Call(Call),
    Close(i32),
}

// SAFETY: the pointers in a call lead to memory that its operation owns, and that nobody touches until the
// loop has heard of the task's end.
unsafe impl Send for Work {}
// SAFETY: only the one thread that runs a task looks at its work.
unsafe impl Sync for Work {}

impl Job for Task {
    fn run(&self) {
        if self.claimed.swap(true, SeqCst) {
            return;
        }
        self.thread.store(nix::unistd::gettid().as_raw(), SeqCst);
        let result = loop {
            // SAFETY: by the terms of `start` the call's memory is there; and the descriptor was given up to us.
            let result = unsafe {
                match self.work {
                    Work::Close(fd) => break libc::close(fd),
                    Work::Call(_) if self.cancelled.load(SeqCst) => break -libc::ECANCELED,
                    Work::Call(call) => attempt::system_call(call),
                }
            };
            if result != -libc::EINTR {
                break result;
            }
        };
        self.thread.store(0, SeqCst);
        self.result.store(result, SeqCst);
    }
}

impl Task {
    fn interrupt(&self) {
        extern "C" fn nothing(_: i32) {}
        static HANDLER: Once = Once::new();
        // SAFETY: zero is a valid `sigaction`, the handler does nothing, and a program's own is left in place.
        HANDLER.call_once(|| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGURG, std::ptr::null(), &raw mut action);
            if matches!(action.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
                (action.sa_sigaction, action.sa_flags) = (nothing as *const () as usize, 0);
                libc::sigaction(libc::SIGURG, &raw const action, std::ptr::null_mut());
            }
        });
        if let thread @ 1.. = self.thread.load(SeqCst) {
            // SAFETY: it takes only numbers. If the thread has moved on, its next call is merely repeated.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGURG) };
        }
    }
}

impl Threads {
    pub fn new() -> io::Result<Self> {
        let ended =
            Arc::new((SegQueue::new(), EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?));
        let shared = Arc::clone(&ended);
        let pool = Pool::new(MAX_THREADS, move |tickets| {
            for ticket in tickets {
                shared.0.push(ticket);
            }
            let _ = shared.1.write(1);
        })?;
        Ok(Self { pool, ended, tasks: HashMap::default(), stubborn: Vec::new(), pushed: false })
    }

    /// Each write to it is an edge, so it need never be read.
    pub fn bell(&self) -> &EventFd {
        &self.ended.1
    }

    /// # Safety
    /// What `call` points at must be kept until its completion is reaped.
    pub unsafe fn start(&mut self, ticket: Ticket, call: Call) {
        self.push(ticket, Work::Call(call));
    }

    pub fn close(&mut self, ticket: Ticket, fd: OwnedFd) {
        self.push(ticket, Work::Close(fd.into_raw_fd()));
    }

    fn push(&mut self, ticket: Ticket, work: Work) {
        let task = Arc::new(Task {
            work,
            claimed: false.into(),
            cancelled: false.into(),
            thread: 0.into(),
            result: (-libc::ECANCELED).into(),
        });
        self.pool.push(ticket, task.clone());
        self.tasks.insert(ticket, task);
        self.pushed = true;
    }

    /// Whether the operation is one of ours.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        let Some(task) = self.tasks.get(&ticket) else { return false };
        if !task.claimed.swap(true, SeqCst) {
            // Every thread may be stuck, so it does not wait for one.
            self.ended.0.push(ticket);
            let _ = self.ended.1.write(1);
        } else if !task.cancelled.swap(true, SeqCst) && task.thread.load(SeqCst) != 0 {
            self.stubborn.push((ticket, Instant::now(), FIRST_REPEAT));
        }
        true
    }

    /// Wakes the threads that have work or are to give it up, and says when to be called again.
    pub fn tend(&mut self) -> Option<Duration> {
        if std::mem::take(&mut self.pushed) {
            self.pool.ring();
        }
        self.stubborn.retain(|(ticket, ..)| self.tasks.contains_key(ticket));
        let until_next = |(ticket, due, interval): &mut (Ticket, Instant, Duration)| {
            let now = Instant::now();
            if *due <= now {
                self.tasks[ticket].interrupt();
                (*due, *interval) = (now + *interval, *interval * 2);
            }
            *due - now
        };
        self.stubborn.iter_mut().map(until_next).min()
    }

    pub fn reap(&mut self, into: &mut VecDeque<Reaped>) {
        while let Some(ticket) = self.ended.0.pop() {
            into.extend(
                self.tasks.remove(&ticket).map(|task| Reaped::last(ticket, task.result.load(SeqCst))),
            );
        }
    }
}
