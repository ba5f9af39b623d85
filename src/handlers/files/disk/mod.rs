//! The filesystem as a look-up sees it. All that is here blocks, and runs in offloaded jobs, but for
//! [`Watcher::doorbell`], [`Watcher::catch_up`] and the reading of a [`Basis`] or of [`Mounts`].
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

mod mounts;
mod releases;
mod walk;
mod watch;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, SystemTime};

pub(super) use mounts::{MountId, MountTable, Mounts, Passage};
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::FileStat;
pub(super) use releases::Releases;
pub(super) use walk::{Kind, Place, Stop, Walk};
pub(super) use watch::{Basis, Doorbell, Epoch, Watcher, Watches};

use crate::fs::Version;
use crate::sys::Fd;

/// What tells one version of a file from another, short of reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    inode: (u64, u64),
    pub size: u64,
    pub modified: SystemTime,
    changed: SystemTime,
}

impl Stamp {
    pub fn new(stat: &FileStat) -> Self {
        // HTTP has no dates before 1970.
        let time = |seconds: i64, nanos: i64| {
            SystemTime::UNIX_EPOCH + Duration::new(seconds.clamp(0, 1 << 40) as u64, nanos as u32)
        };
        let (modified, changed) =
            (time(stat.st_mtime, stat.st_mtime_nsec), time(stat.st_ctime, stat.st_ctime_nsec));
        Self { inode: (stat.st_dev, stat.st_ino), size: stat.st_size as u64, modified, changed }
    }

    pub fn of(path: &Path) -> io::Result<Self> {
        Ok(Self::new(&nix::sys::stat::stat(path)?))
    }

    /// Without the device, whose number can differ from one boot to the next.
    pub fn to_bytes(self) -> Vec<u8> {
        let nanos =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        [self.inode.1.into(), self.size.into(), nanos(self.modified), nanos(self.changed)]
            .map(u128::to_le_bytes)
            .concat()
    }

    /// For how long the file has not been changed.
    pub fn quiet_time(&self) -> Duration {
        self.changed.elapsed().unwrap_or_default()
    }

    /// Whether a further write could leave the stamp as it is, because the clock has not moved on.
    pub fn is_unsettled(&self) -> bool {
        let whole_seconds =
            self.changed.duration_since(SystemTime::UNIX_EPOCH).is_ok_and(|time| time.subsec_nanos() == 0);
        self.changed
            .elapsed()
            .is_ok_and(|quiet| quiet < Duration::from_millis(if whole_seconds { 2000 } else { 20 }))
    }
}

/// Opens a path that a [`Walk`] has resolved. A link that has been slipped into it since is refused, so
/// the file is where the walk found it to be.
fn open(real_path: &Path, flags: OFlag) -> io::Result<Fd> {
    let how = OpenHow::new()
        .flags(OFlag::O_RDONLY | OFlag::O_CLOEXEC | flags)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    Ok(Fd::file(match nix::fcntl::openat2(AT_FDCWD, real_path, how) {
        Err(nix::Error::ENOSYS) => open_by_steps(real_path, flags)?,
        opened => opened?,
    }))
}

/// Whether nothing is at `path`, by one call. `None` if that cannot be told so, as with a link on the way.
pub(super) fn is_missing(path: &Path) -> Option<bool> {
    open(path, OFlag::O_PATH)
        .map_or_else(|error| (error.kind() == io::ErrorKind::NotFound).then_some(true), |_| Some(false))
}

/// For sandboxes such as gVisor, which have no `openat2`.
fn open_by_steps(real_path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    let open = |from: BorrowedFd<'_>, name: &OsStr, flags| {
        nix::fcntl::openat(
            from,
            name,
            flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW,
            nix::sys::stat::Mode::empty(),
        )
    };
    let mut parent = None::<OwnedFd>;
    for name in real_path.parent().into_iter().flatten() {
        parent = Some(open(
            parent.as_ref().map_or(AT_FDCWD, AsFd::as_fd),
            name,
            OFlag::O_PATH | OFlag::O_DIRECTORY,
        )?);
    }
    open(parent.as_ref().map_or(AT_FDCWD, AsFd::as_fd), real_path.file_name().unwrap_or("/".as_ref()), flags)
}

/// A directory, with a path that leads to it whatever becomes of its name.
pub(super) struct Pinned {
    pub path: std::path::PathBuf,
    fd: Fd,
}

impl Pinned {
    pub fn new(real_path: &Path) -> io::Result<Self> {
        let fd = open(real_path, OFlag::O_DIRECTORY)?;
        Ok(Self { path: format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&fd)).into(), fd })
    }

    pub fn stamp(&self, name: &OsStr) -> io::Result<Stamp> {
        Ok(Stamp::new(&nix::sys::stat::fstatat(&self.fd, name, nix::fcntl::AtFlags::empty())?))
    }
}

pub(super) struct Opened {
    fd: Fd,
    stat: FileStat,
    pub stamp: Stamp,
}

impl Opened {
    /// Opens a regular file.
    pub fn new(real_path: &Path) -> io::Result<Self> {
        let fd = open(real_path, OFlag::O_NONBLOCK | OFlag::O_NOCTTY)?;
        let stat = nix::sys::stat::fstat(&fd)?;
        if Kind::of(&stat) != Kind::File {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Self { fd, stat, stamp: Stamp::new(&stat) })
    }

    /// All the bytes, or `None` if the file was written to meanwhile.
    pub fn read(&self) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; self.stamp.size as usize];
        let read = Version::read_exactly(&self.fd, &mut bytes, 0);
        let after = Stamp::new(&nix::sys::stat::fstat(&self.fd)?);
        if after.size < self.stamp.size
            || (after.size == self.stamp.size && after.modified != self.stamp.modified)
        {
            return Ok(None);
        }
        read.map(|()| Some(bytes))
    }

    pub fn into_version(self) -> io::Result<Version> {
        Version::new(self.fd, &self.stat)
    }
}
