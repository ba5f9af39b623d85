//! An open file as it was at one moment, and how to tell whether it still is.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use twox_hash::XxHash3_128;

use super::disk::Io;
use super::stamp::Stamp;
use crate::sys::Fd;

const SAMPLE_BYTES: u64 = 2 << 10;
const SCAN_BYTES: u64 = 64 << 10;

/// A write sets the times when it begins, so one that is still under way shows in no later stamp.
const WRITE_TIME: Duration = Duration::from_secs(1);

/// An open regular file as it was at one moment. Clones share it, and it is closed off the loop.
///
/// What takes an [`Io`] belongs in a job of a [`Disk`](super::Disk).
#[derive(Clone)]
pub struct Version(Arc<Opened>);

struct Opened {
    fd: Fd,
    path: PathBuf,
    stamp: Stamp,
    /// Hashes of the first and the last bytes, if they were read while the file was unchanged.
    head: OnceLock<u128>,
    tail: OnceLock<u128>,
    /// Set by [`Version::expect_changes`], to whether a write may have been under way.
    restless: OnceLock<bool>,
    excused: Mutex<Option<Box<Excused>>>,
}

/// The latest stamp that stands for the same bytes, and the name that the file then had.
type Excused = (Stamp, Option<OsString>);

/// What has become of a version.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    None,
    /// It may be a log whose first bytes still stand, or a larger copy.
    Grown,
    Rewritten,
}

pub(super) fn changed() -> io::Error {
    io::Error::other("the file changed while it was being read")
}

impl Version {
    /// Opens a regular file.
    ///
    /// # Errors
    /// `ELOOP` if `path` has a symbolic link in it, so that the file is known to be where the path says.
    /// [`IsADirectory`](io::ErrorKind::IsADirectory) for a directory, and
    /// [`InvalidInput`](io::ErrorKind::InvalidInput) for a FIFO, a socket or a device.
    pub async fn open(io: &Io, path: PathBuf) -> io::Result<Self> {
        let special = || io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file");
        let version = match io.0.open(&path).await {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => return Err(special()),
            fd => Self::new(fd?, path)?,
        };
        match version.stamp() {
            stamp if stamp.is_file() => Ok(version),
            stamp if stamp.is_directory() => Err(io::ErrorKind::IsADirectory.into()),
            _ => Err(special()),
        }
    }

    /// Takes a file that is open already.
    pub(super) async fn of(io: &Io, fd: Fd) -> io::Result<Self> {
        let path = present_path(&fd).unwrap_or_default();
        let version = Self::new(fd, path)?;
        if version.stamp().quiet_time() < WRITE_TIME {
            version.expect_changes(io).await;
        }
        Ok(version)
    }

    fn new(fd: Fd, path: PathBuf) -> io::Result<Self> {
        Ok(Self(Arc::new(Opened {
            stamp: Stamp::of_file(&fd)?,
            fd,
            path,
            head: OnceLock::new(),
            tail: OnceLock::new(),
            restless: OnceLock::new(),
            excused: Mutex::new(None),
        })))
    }

    /// Returns the path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Returns the stamp that it had when it was opened.
    pub fn stamp(&self) -> &Stamp {
        &self.0.stamp
    }

    /// Reads all of `range`, as it is now. It is an error if the file has become shorter than that.
    pub async fn read(&self, io: &Io, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.read_into(io, range, Vec::new()).await
    }

    async fn read_into(&self, io: &Io, range: Range<u64>, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        let length = (range.end - range.start) as usize;
        while buffer.len() < length {
            let had = buffer.len();
            buffer = io.0.read(&self.0.fd, range.start + had as u64, length - had, buffer).await?;
            if buffer.len() == had {
                return Err(changed());
            }
        }
        Ok(buffer)
    }

    /// Gives `take` the bytes of `range` piece by piece, in constant memory.
    pub async fn scan(&self, io: &Io, range: Range<u64>, mut take: impl FnMut(&[u8])) -> io::Result<()> {
        let mut buffer = Vec::new();
        for start in range.clone().step_by(SCAN_BYTES as usize) {
            buffer.clear();
            buffer = self.read_into(io, start..range.end.min(start + SCAN_BYTES), buffer).await?;
            take(&buffer);
        }
        Ok(())
    }

    /// Reads the whole file. Returns `None` if it was written to meanwhile, other than at its end.
    pub async fn read_whole(&self, io: &Io) -> io::Result<Option<Vec<u8>>> {
        let all = 0..self.stamp().size;
        let bytes = self.read(io, all.clone()).await;
        Ok(match self.change(io).await? {
            Change::None => Some(bytes?),
            Change::Grown => {
                let again = self.hash(io, all).await.ok();
                bytes.ok().filter(|bytes| Some(XxHash3_128::oneshot(bytes)) == again)
            }
            Change::Rewritten => None,
        })
    }

    /// Whether the file still has the bytes that it was opened with, and no more.
    pub async fn is_unchanged(&self, io: &Io) -> io::Result<bool> {
        Ok(self.change(io).await? == Change::None)
    }

    /// Prepares for a file that may be written to while it is sent, such as a log. Its
    /// [`Contents`](super::Contents) are then copied and hashed as they go, so that they survive an append.
    pub async fn expect_changes(&self, io: &Io) {
        let _ = self.0.restless.set(self.stamp().quiet_time() < WRITE_TIME);
        // A file that has shrunk since fails its transfer in any case.
        if let Ok(tail) = self.hash(io, self.tail()).await {
            let _ = self.0.tail.set(tail);
        }
    }

    pub(super) fn expects_changes(&self) -> bool {
        self.0.restless.get().is_some()
    }

    pub(super) fn may_be_half_written(&self) -> bool {
        self.0.restless.get() == Some(&true)
    }

    pub(super) fn fd(&self) -> &Fd {
        &self.0.fd
    }

    fn head(&self) -> Range<u64> {
        0..self.stamp().size.min(SAMPLE_BYTES)
    }

    fn tail(&self) -> Range<u64> {
        self.stamp().size.saturating_sub(SAMPLE_BYTES)..self.stamp().size
    }

    pub(super) async fn hash(&self, io: &Io, range: Range<u64>) -> io::Result<u128> {
        // It is seldom needed, and would make every job's future large.
        Box::pin(async {
            let mut hasher = XxHash3_128::new();
            self.scan(io, range, |piece| hasher.write(piece)).await?;
            Ok(hasher.finish_128())
        })
        .await
    }

    /// Notes the first bytes, and with `both_ends` the last, for a slow transfer to compare with.
    pub(super) async fn take_samples(&self, io: &Io, both_ends: bool) -> io::Result<()> {
        let samples = [(&self.0.head, self.head()), (&self.0.tail, self.tail())];
        for (sample, range) in samples.into_iter().take(1 + usize::from(both_ends)) {
            if sample.get().is_none() {
                let hash = self.hash(io, range).await?;
                if self.is_unchanged(io).await? {
                    let _ = sample.set(hash);
                }
            }
        }
        Ok(())
    }

    /// Whether the bytes before the old end are known to be there still.
    pub(super) async fn has_same_tail(&self, io: &Io) -> io::Result<bool> {
        Ok(self.0.tail.get() == Some(&self.hash(io, self.tail()).await?))
    }

    /// Compares the file with how it was. The time of change shows a rewrite that kept the size and the date,
    /// unless the file was also linked, unlinked, renamed or given other rights, which move that time too.
    pub(super) async fn change(&self, io: &Io) -> io::Result<Change> {
        let now = Stamp::of_file(&self.0.fd)?;
        if now == self.0.stamp { Ok(Change::None) } else { Box::pin(self.judge(io, now)).await }
    }

    async fn judge(&self, io: &Io, now: Stamp) -> io::Result<Change> {
        if now.size > self.0.stamp.size {
            return Ok(Change::Grown);
        } else if (now.size, now.modified) != (self.0.stamp.size, self.0.stamp.modified) {
            return Ok(Change::Rewritten);
        }
        let excused = || self.0.excused.lock().expect("nothing panics under it");
        let known = excused().as_deref().cloned();
        let (last, last_name) =
            known.unwrap_or_else(|| (self.0.stamp, self.0.path.file_name().map(Into::into)));
        if now == last {
            return Ok(Change::None);
        }
        let name = present_path(&self.0.fd).and_then(|path| path.file_name().map(OsString::from));
        let has_reason = (now.links, now.mode, now.owner) != (last.links, last.mode, last.owner)
            || (name.is_some() && name != last_name);
        let has_same_head = match self.0.head.get() {
            Some(&head) => head == self.hash(io, self.head()).await?,
            None => true,
        };
        if has_reason && has_same_head {
            *excused() = Some(Box::new((now, name)));
            Ok(Change::None)
        } else {
            Ok(Change::Rewritten)
        }
    }
}

fn present_path(fd: &Fd) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok()
}
