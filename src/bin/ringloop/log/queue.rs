//! The events that wait to be written, and the thread that writes them.

use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;

const MAX_QUEUED: usize = 1024;
const FLUSH_TIME: Duration = Duration::from_secs(1);

static QUEUE: LazyLock<ArrayQueue<Vec<u8>>> = LazyLock::new(|| ArrayQueue::new(MAX_QUEUED));
static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);
static WRITER: OnceLock<Thread> = OnceLock::new();

/// Takes one whole event in each write.
pub(super) struct Queue;

impl Write for Queue {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        UNWRITTEN.fetch_add(1, SeqCst);
        if QUEUE.push(event.into()).is_err() {
            UNWRITTEN.fetch_sub(1, SeqCst);
            DROPPED.fetch_add(1, SeqCst);
        }
        WRITER.get().map(Thread::unpark);
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the thread that gives each event to `write`.
pub(super) fn start_writer(write: impl Fn(&[u8]) -> io::Result<()> + Send + 'static) -> io::Result<()> {
    let writer = thread::Builder::new().name("log".into()).spawn(move || write_events(write))?;
    WRITER.get_or_init(|| writer.thread().clone());
    Ok(())
}

fn write_events(write: impl Fn(&[u8]) -> io::Result<()>) {
    loop {
        while let Some(event) = QUEUE.pop() {
            // There is nowhere to report that the log itself fails.
            let _ = write(&event);
            UNWRITTEN.fetch_sub(1, SeqCst);
        }
        match DROPPED.swap(0, SeqCst) {
            0 => thread::park(),
            dropped => tracing::warn!(dropped, "events came faster than they could be written"),
        }
    }
}

/// Waits for the queued events to be written, but not for a log that is stuck.
#[expect(clippy::disallowed_methods, reason = "the loops have ended")]
pub fn flush() {
    let began = Instant::now();
    while UNWRITTEN.load(SeqCst) > 0 && began.elapsed() < FLUSH_TIME {
        thread::sleep(Duration::from_millis(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_wait_up_to_the_limit() {
        let dropped_after = |count| {
            (0..count).for_each(|_| Queue.write_all(b"event").unwrap());
            DROPPED.load(SeqCst)
        };
        assert_eq!([1024, 1].map(dropped_after), [0, 1]);
    }
}
