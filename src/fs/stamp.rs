//! What tells one version of a file from another, short of reading it.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use nix::sys::stat::FileStat;

/// The identity, size and times of a file. Every write changes them, but for some through `mmap`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Stamp {
    /// The filesystem's number, which can differ from one boot to the next.
    pub device: u64,
    /// The file's number in its filesystem.
    pub inode: u64,
    /// The length in bytes.
    pub size: u64,
    /// When the bytes were last written, as far as the file's owner admits. It is never before 1970.
    pub modified: SystemTime,
    /// When the bytes or anything about them last changed, which nobody can set.
    pub changed: SystemTime,
    pub(super) links: u64,
    pub(super) mode: u32,
    pub(super) owner: (u32, u32),
}

impl Stamp {
    /// Returns the stamp of an open file. This blocks.
    pub fn of_file(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(&nix::sys::stat::fstat(file)?))
    }

    /// Returns the stamp of what `path` leads to. This blocks.
    pub fn of_path(path: impl AsRef<std::path::Path>) -> io::Result<Self> {
        Ok(Self::new(&nix::sys::stat::stat(path.as_ref())?))
    }

    #[allow(clippy::useless_conversion, reason = "the link count's type differs between targets")]
    fn new(stat: &FileStat) -> Self {
        let time = |seconds: i64, nanos: i64| {
            SystemTime::UNIX_EPOCH + Duration::new(seconds.clamp(0, 1 << 40) as u64, nanos as u32)
        };
        Self {
            device: stat.st_dev,
            inode: stat.st_ino,
            size: stat.st_size as u64,
            modified: time(stat.st_mtime, stat.st_mtime_nsec),
            changed: time(stat.st_ctime, stat.st_ctime_nsec),
            links: stat.st_nlink.into(),
            mode: stat.st_mode,
            owner: (stat.st_uid, stat.st_gid),
        }
    }

    /// Whether it is of a regular file.
    pub fn is_file(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG
    }

    /// Whether it is of a directory.
    pub fn is_directory(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    /// Returns for how long the file has not been changed.
    pub fn quiet_time(&self) -> Duration {
        self.changed.elapsed().unwrap_or_default()
    }

    /// Whether the filesystem's clock has moved on, so that a further write would change the stamp.
    pub fn is_settled(&self) -> bool {
        let since_1970 = self.changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let tick = Duration::from_millis(if since_1970.subsec_nanos() == 0 { 2000 } else { 20 });
        !self.changed.elapsed().is_ok_and(|quiet| quiet < tick)
    }
}
