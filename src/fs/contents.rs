//! One version of a file, on its way to a client.
//!
//! A file can be written to while it is sent. Before the last bytes go, the file is compared with how it
//! was when opened, and the transfer fails rather than complete a mix of two versions.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use nix::errno::Errno;
use socket2::SockRef;

use super::disk::{Disk, Io};
use super::pieces::{MAX_PIECE_BYTES, Pieces};
use super::version::{Version, changed};
use crate::reactor::{Callback, Loop, OpId};
use crate::stream::Reader;
use crate::sys::{Fd, Readiness};

/// What one job sends at most, so that a fast client does not keep a thread for its whole download.
const BURST_BYTES: u64 = 16 << 20;

/// A socket holds the file's own pages, which a write changes. A transfer of more than this lets them all
/// leave before its last check, which costs a round trip.
const LONG_BYTES: u64 = 8 << 20;

/// A range of an open file, to be a message's body. Over plain TCP it is sent without a copy.
///
/// If the file is changed before all of it has gone, the transfer fails instead of completing.
#[derive(Clone)]
pub struct Contents {
    version: Version,
    range: Range<u64>,
    disk: Rc<Disk>,
    is_long: bool,
    may_grow: bool,
}

/// How far [`Contents::send`] came.
pub(crate) struct Progress {
    pub sent: u64,
    pub rest: Option<Contents>,
    pub socket_full: bool,
}

impl Contents {
    /// Makes the contents of a whole file, which jobs of `disk` will read.
    pub fn new(version: Version, disk: Disk) -> Self {
        let size = version.stamp().size;
        Self { version, range: 0..size, disk: Rc::new(disk), is_long: size > LONG_BYTES, may_grow: true }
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
        Self {
            is_long: range.end - range.start > LONG_BYTES,
            range: self.range.start + range.start..self.range.start + range.end,
            ..self.clone()
        }
    }

    /// Makes the transfer fail even if the file has only grown. Growth is otherwise excused when the bytes of
    /// this transfer are still in the file, which says nothing of other parts that a client has.
    pub fn without_growth(self) -> Self {
        Self { may_grow: false, ..self }
    }

    /// The bytes as a stream.
    pub fn into_reader(self) -> Reader {
        let length = self.len();
        Reader::new(
            Rc::new(Pieces::new(self.version, self.range, Rc::unwrap_or_clone(self.disk), self.may_grow)),
            Some(length),
        )
    }

    /// Whether the bytes are to go as a stream, because the file is expected to change.
    pub(crate) fn needs_copy(&self) -> bool {
        self.version.expects_changes()
    }

    /// Sends what a non-blocking `socket` takes now. A thread does it, since the disk may be slow.
    pub(crate) fn send(self, lp: &mut Loop, socket: Fd, done: impl Callback<io::Result<Progress>>) -> OpId {
        let Self { version, range: Range { start, end }, disk, is_long, may_grow } = self;
        let work = async move |io: Io| {
            let mut sender = Sender { version, socket, rest: start..end };
            let socket_full =
                if is_long { sender.send_long(&io).await? } else { sender.send_short(&io).await? };
            // At the end the file closes here, which saves another hand-off.
            io::Result::Ok((
                sender.rest.start,
                socket_full,
                (!sender.rest.is_empty()).then_some(sender.version),
            ))
        };
        disk.without_ring().run(lp, work, move |lp, result| {
            let progress = result.flatten().map(|(reached, socket_full, version)| Progress {
                sent: reached - start,
                rest: version.map(|version| Self { version, range: reached..end, disk, is_long, may_grow }),
                socket_full,
            });
            done(lp, progress);
        })
    }
}

/// One job's part of a transfer without a copy. Each method says whether to wait for room in the socket.
struct Sender {
    version: Version,
    socket: Fd,
    rest: Range<u64>,
}

impl Sender {
    async fn send_short(&mut self, io: &Io) -> io::Result<bool> {
        let before_last = self.rest.end.saturating_sub(MAX_PIECE_BYTES as u64);
        let _corked = (self.rest.start < before_last).then(|| cork(&self.socket));
        let mut socket_full = self.send_until(before_last)?;
        if !socket_full {
            self.verify(io).await?;
            socket_full = self.send_until(self.rest.end)?;
        }
        if socket_full {
            self.version.take_samples(io, false).await?;
        }
        Ok(socket_full)
    }

    async fn send_long(&mut self, io: &Io) -> io::Result<bool> {
        let last_byte = self.rest.end - 1;
        if self.rest.start < last_byte {
            self.version.take_samples(io, false).await?;
            self.verify(io).await?;
            let _corked = cork(&self.socket);
            let socket_full = self.send_until(last_byte.min(self.rest.start + BURST_BYTES))?;
            if socket_full || self.rest.start < last_byte {
                return Ok(socket_full);
            }
        }
        // With this mark, a TCP socket has room only once it has sent everything. Other sockets refuse it.
        let _ = SockRef::from(&self.socket).set_tcp_notsent_lowat(1);
        if !self.socket.is_ready(Readiness::Writable) {
            return Ok(true);
        }
        let _ = SockRef::from(&self.socket).set_tcp_notsent_lowat(0);
        self.verify(io).await?;
        self.send_until(self.rest.end)
    }

    /// Growth fails too, since nothing says what the bytes were that have gone.
    async fn verify(&self, io: &Io) -> io::Result<()> {
        self.version.is_unchanged(io).await?.ok_or_else(changed)
    }

    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    fn send_until(&mut self, stop: u64) -> io::Result<bool> {
        while self.rest.start < stop {
            let count = (stop - self.rest.start) as usize;
            let mut offset = self.rest.start as i64;
            match nix::sys::sendfile::sendfile64(&self.socket, self.version.fd(), Some(&mut offset), count) {
                Ok(0) => return Err(changed()),
                Ok(sent) => {
                    self.rest.start += sent as u64;
                    if sent < count {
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

/// Corks `socket` until the result is dropped. Otherwise each acknowledgement pushes out a part of a
/// segment, which costs a tenth more.
fn cork(socket: &Fd) -> impl Drop + use<> {
    let _ = SockRef::from(socket).set_tcp_cork(true);
    std::mem::DropGuard::new(socket.clone(), |socket| _ = SockRef::from(&socket).set_tcp_cork(false))
}
