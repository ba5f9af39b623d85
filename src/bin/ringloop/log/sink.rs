//! The supervisor's end of the access log: the one writer, through the ring.
//!
//! One write is in flight at a time, so lines stay whole even on a pipe. While the disk or the pipe is
//! stalled, batches queue up to a bound, and then whole batches are dropped and counted.

use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use ringloop::fs::{self, File};
use ringloop::{Bytes, Done, Key, Loop, Remote};

use crate::config::LogTarget;

const MAX_QUEUED_BYTES: usize = 16 << 20;
const REPORT_PERIOD: Duration = Duration::from_secs(10);

pub struct Destination {
    file: File,
    target: LogTarget,
}

/// Blocks.
#[expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]
pub fn open(target: &LogTarget) -> io::Result<Destination> {
    let LogTarget::File(path) = target else {
        return Ok(Destination { file: fs::stdout()?, target: target.clone() });
    };
    let file = std::fs::File::options().append(true).create(true).mode(0o640).open(path);
    file.map(|file| Destination { file: File::adopt(file, path), target: target.clone() })
        .map_err(|error| io::Error::other(format!("cannot open {}: {error}", path.display())))
}

#[derive(Default)]
struct Tally {
    queued_bytes: AtomicUsize,
    dropped_lines: AtomicU64,
}

impl Tally {
    fn drop_lines(&self, lines: &[u8]) {
        self.dropped_lines.fetch_add(memchr::memchr_iter(b'\n', lines).count() as u64, Relaxed);
    }
}

/// The way to the sink from any loop.
#[derive(Clone)]
pub struct Outlet {
    remote: Remote,
    sink: Key<Sink>,
    tally: Arc<Tally>,
}

impl Outlet {
    pub fn send(&self, lines: Vec<u8>) {
        let within = |queued: usize| Some(queued + lines.len()).filter(|&total| total <= MAX_QUEUED_BYTES);
        let (key, accepted) =
            (self.sink, self.tally.queued_bytes.try_update(Relaxed, Relaxed, within).is_ok());
        if !accepted {
            self.tally.drop_lines(&lines);
        }
        let lines = accepted.then(|| Bytes::from(lines));
        let _ = self.remote.post(move |lp| {
            lp.with(key, |lp, sink| {
                sink.queue.extend(lines);
                sink.go_on(lp, key);
            });
        });
    }

    pub fn dropped_lines(&self) -> u64 {
        self.tally.dropped_lines.load(Relaxed)
    }

    /// What is queued goes to the new file. Call it on the sink's loop.
    pub fn switch_to(&self, lp: &mut Loop, destination: Option<Destination>) {
        lp.with(self.sink, |lp, sink| {
            sink.destination = destination;
            sink.go_on(lp, self.sink);
        });
    }

    /// Calls `done` when all that is queued has been written. Call it on the sink's loop.
    pub fn when_written(&self, lp: &mut Loop, done: Done<()>) {
        lp.with(self.sink, |lp, sink| {
            (sink.when_written, sink.reported_at) = (Some(done), None);
            sink.go_on(lp, self.sink);
        });
    }
}

#[derive(Default)]
pub struct Sink {
    destination: Option<Destination>,
    queue: VecDeque<Bytes>,
    /// Where a write is in flight. One that hangs on an earlier target does not hold up the current one.
    busy: Vec<LogTarget>,
    /// Why the last write failed. It may have left half a line.
    failure: Option<io::Error>,
    tally: Arc<Tally>,
    reported_lines: u64,
    reported_at: Option<Instant>,
    when_written: Option<Done<()>>,
}

impl Sink {
    pub fn start(lp: &mut Loop) -> Outlet {
        let sink = Self::default();
        Outlet { remote: lp.remote().background(), tally: Arc::clone(&sink.tally), sink: lp.insert(sink) }
    }

    fn go_on(&mut self, lp: &mut Loop, key: Key<Self>) {
        self.report(lp);
        while !self.destination.as_ref().is_some_and(|destination| self.busy.contains(&destination.target))
            && let Some(lines) = self.queue.pop_front()
        {
            self.tally.queued_bytes.fetch_sub(lines.len(), Relaxed);
            let Some(Destination { file, target }) = &self.destination else { continue };
            let bytes =
                if self.failure.is_some() { [b"\n", &lines[..]].concat().into() } else { lines.clone() };
            self.busy.push(target.clone());
            let target = target.clone();
            file.write(lp, bytes, move |lp, written| {
                lp.with(key, |lp, sink| {
                    sink.failure = written.inspect_err(|_| sink.tally.drop_lines(&lines)).err();
                    sink.busy.retain(|busy| *busy != target);
                    sink.go_on(lp, key);
                });
            });
        }
        if let Some(done) = self.when_written.take_if(|_| self.busy.is_empty()) {
            lp.defer(|lp| done(lp, ()));
        }
    }

    fn report(&mut self, lp: &Loop) {
        let total = self.tally.dropped_lines.load(Relaxed);
        if total > self.reported_lines && self.reported_at.is_none_or(|at| lp.now() - at >= REPORT_PERIOD) {
            let cause = self
                .failure
                .as_ref()
                .map_or("it is not being written fast enough".into(), ToString::to_string);
            tracing::warn!(dropped = total - self.reported_lines, "the access log is losing lines: {cause}");
            (self.reported_lines, self.reported_at) = (total, Some(lp.now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_wait_up_to_the_limit() {
        let main = |lp: &mut Loop| {
            let outlet = Sink::start(lp);
            let dropped_after = |bytes| {
                outlet.send(vec![b'\n'; bytes]);
                outlet.dropped_lines()
            };
            assert_eq!([16 << 20, 1].map(dropped_after), [0, 1]);
        };
        ringloop::run(main).unwrap();
    }
}
