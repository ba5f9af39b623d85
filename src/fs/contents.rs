//! One version of a file, on its way to a client.
//!
//! A file can be written to while it is sent. Before the last piece goes, the file is compared with how
//! it was when opened, and the transfer fails rather than complete a mix of two versions.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use nix::errno::Errno;
use nix::sys::stat::FileStat;

use crate::reactor::{Callback, Lane, Loop, OpId, Stored};
use crate::stream::{Pulled, Reader, Source};
use crate::sys::Fd;

/// What is read at a time, and held back until the file has been checked.
const PIECE_BYTES: u64 = 256 << 10;

/// What one job sends at most, so that a fast client does not keep a thread for its whole download.
const BURST_BYTES: u64 = 16 << 20;

const SAMPLE_BYTES: u64 = 2 << 10;

/// An open file as it was at one moment. Every method blocks.
#[derive(Clone)]
pub(crate) struct Version(Arc<Opened>);

struct Opened {
    fd: Fd,
    size: u64,
    modified: (i64, i64),
    sample: u64,
}

fn changed() -> io::Error {
    io::Error::other("the file changed while it was being sent")
}

#[expect(clippy::disallowed_methods, reason = "runs only in offloaded jobs")]
impl Version {
    pub fn new(fd: Fd, stat: &FileStat) -> io::Result<Self> {
        let size = stat.st_size as u64;
        let sample = Self::sample(&fd, size)?;
        Ok(Self(Arc::new(Opened { fd, size, modified: (stat.st_mtime, stat.st_mtime_nsec), sample })))
    }

    pub fn of(fd: Fd) -> io::Result<Self> {
        let stat = nix::sys::stat::fstat(&fd)?;
        Self::new(fd, &stat)
    }

    /// A hash of both ends of the first `size` bytes.
    fn sample(fd: &Fd, size: u64) -> io::Result<u64> {
        let mut ends = [[0; SAMPLE_BYTES as usize]; 2];
        for (end, offset) in ends.iter_mut().zip([0, size.saturating_sub(SAMPLE_BYTES)]) {
            Self::read_exactly(fd, &mut end[..size.min(SAMPLE_BYTES) as usize], offset)?;
        }
        Ok(foldhash::quality::FixedState::default().hash_one(ends))
    }

    pub fn read_exactly(fd: &Fd, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buffer.is_empty() {
            match nix::sys::uio::pread(fd, buffer, offset as i64) {
                Ok(0) => return Err(changed()),
                Ok(count) => (buffer, offset) = (&mut buffer[count..], offset + count as u64),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// The change time is left out, since renaming another file over this one moves it harmlessly.
    /// A file that has only grown may be a log, whose first bytes still stand, or a larger copy.
    fn verify(&self) -> io::Result<()> {
        let Opened { fd, size, modified, sample } = &*self.0;
        let now = nix::sys::stat::fstat(fd)?;
        let untouched = now.st_size as u64 == *size && (now.st_mtime, now.st_mtime_nsec) == *modified;
        let appended_to =
            || io::Result::Ok(now.st_size as u64 > *size && Self::sample(fd, *size)? == *sample);
        if untouched || appended_to()? { Ok(()) } else { Err(changed()) }
    }

    fn read_piece(&self, rest: Range<u64>, size: u64) -> io::Result<Bytes> {
        let mut piece = vec![0; (rest.end - rest.start).min(size) as usize];
        Self::read_exactly(&self.0.fd, &mut piece, rest.start)?;
        if rest.start + piece.len() as u64 == rest.end {
            self.verify()?;
        }
        Ok(piece.into())
    }

    /// Sends from the start of `rest` without a copy, and says whether the socket filled up.
    fn send(&self, socket: &Fd, rest: &mut Range<u64>) -> io::Result<bool> {
        let stop = rest.end.min(rest.start + BURST_BYTES);
        while rest.start < stop {
            let before_last = (rest.end - rest.start).saturating_sub(PIECE_BYTES);
            if before_last == 0 {
                self.verify()?;
            }
            let count = if before_last == 0 { rest.end - rest.start } else { before_last.min(BURST_BYTES) };
            match nix::sys::sendfile::sendfile64(
                socket,
                &self.0.fd,
                Some(&mut (rest.start as i64)),
                count as usize,
            ) {
                Ok(0) => return Err(changed()),
                Ok(sent) => {
                    rest.start += sent as u64;
                    if (sent as u64) < count {
                        return Ok(true);
                    }
                }
                Err(Errno::EAGAIN) => return Ok(true),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(false)
    }
}

/// A range of an open file, to be a message's body. Over plain TCP it is sent without a copy.
///
/// If the file is changed before all of it has gone, the transfer fails instead of completing.
#[derive(Clone)]
pub struct Contents {
    version: Version,
    range: Range<u64>,
    lane: Option<Lane>,
}

/// How far [`Contents::send`] came.
pub(crate) struct Progress {
    pub sent: u64,
    pub rest: Option<Contents>,
    pub socket_full: bool,
}

impl Contents {
    pub(crate) fn new(version: Version, lane: Option<Lane>) -> Self {
        Self { range: 0..version.0.size, version, lane }
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of these contents.
    ///
    /// # Panics
    /// If `range` is not within them.
    pub fn slice(&self, range: Range<u64>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len(),
            "{range:?} is not within {} bytes",
            self.len()
        );
        Self { range: self.range.start + range.start..self.range.start + range.end, ..self.clone() }
    }

    /// The bytes as a stream.
    pub fn into_reader(self) -> Reader {
        self.into_pieces(PIECE_BYTES)
    }

    pub(crate) fn into_pieces(self, size: u64) -> Reader {
        let length = self.len();
        Reader::new(Rc::new(Pieces { next: Cell::new(self.range.start), contents: self, size }), Some(length))
    }

    /// Sends what a non-blocking `socket` takes now. A pool thread does it, since the disk may be slow.
    pub(crate) fn send(self, lp: &mut Loop, socket: Fd, done: impl Callback<io::Result<Progress>>) -> OpId {
        let Self { version, range: Range { start, end }, lane } = self;
        let work = move || {
            let mut range = start..end;
            // Otherwise each acknowledgement pushes out a part of a segment, which costs a tenth more.
            let cork = |corked| {
                _ = (end - start > PIECE_BYTES).then(|| socket2::SockRef::from(&socket).set_tcp_cork(corked))
            };
            cork(true);
            let socket_full = version.send(&socket, &mut range)?;
            cork(false);

            // At the end the file closes here, which saves another hand-off.
            io::Result::Ok((range.start, socket_full, (!range.is_empty()).then_some(version)))
        };
        lp.add_job(lane.clone().as_ref(), work, move |lp, result| {
            let progress = result.flatten().map(|(reached, socket_full, version)| Progress {
                sent: reached - start,
                rest: version.map(|version| Self { version, range: reached..end, lane }),
                socket_full,
            });
            done(lp, progress);
        })
    }
}

struct Pieces {
    contents: Contents,
    next: Cell<u64>,
    size: u64,
}

impl Source for Pieces {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        let Contents { version, range, lane } = self.contents.clone();
        let rest = self.next.get()..range.end;
        if rest.is_empty() {
            return done.call_soon(lp, Ok(None));
        }
        let size = self.size;
        self.next.set(rest.end.min(rest.start + size));
        lp.add_job(
            lane.as_ref(),
            move || version.read_piece(rest, size),
            |lp, piece| done.call(lp, piece.flatten().map(Some)),
        );
    }
}
