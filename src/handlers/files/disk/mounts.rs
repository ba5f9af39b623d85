//! Which mount a path is on, told from its text, since asking a hung mount is what must be avoided.

use std::ffi::{OsStr, OsString};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

pub const MOUNTINFO: &str = "/proc/self/mountinfo";

/// Where a filesystem keeps its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    /// On a block device that only this kernel changes, so that inotify hears of every change.
    Device,
    /// In memory, of which inotify hears too.
    Memory,
    /// Behind a server or a program, or in a place that is not known.
    #[default]
    Elsewhere,
}

impl Storage {
    fn of(filesystem: &[u8]) -> Self {
        match filesystem {
            b"bcachefs" | b"btrfs" | b"erofs" | b"exfat" | b"ext2" | b"ext3" | b"ext4" | b"f2fs"
            | b"overlay" | b"squashfs" | b"vfat" | b"xfs" | b"zfs" => Self::Device,
            b"devtmpfs" | b"ramfs" | b"rootfs" | b"tmpfs" => Self::Memory,
            _ => Self::Elsewhere,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MountId(u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    pub id: MountId,
    pub storage: Storage,
}

impl Mount {
    pub fn is_local(self) -> bool {
        self.storage != Storage::Elsewhere
    }
}

pub struct Mounts {
    by_point: HashMap<OsString, Mount>,
    /// How many changes had been heard of when they were read.
    pub generation: u64,
}

impl Mounts {
    fn parse(mountinfo: &[u8], generation: u64) -> Self {
        let mount = |line: &[u8]| {
            let mut words = line.split(|&byte| byte == b' ');
            let point = unescape(words.nth(4)?);
            let filesystem = words.skip_while(|word| *word != b"-").nth(1)?;
            let id = MountId(foldhash::quality::FixedState::default().hash_one((&point, filesystem)));
            Some((point, Mount { id, storage: Storage::of(filesystem) }))
        };
        Self { by_point: mountinfo.split(|&byte| byte == b'\n').filter_map(mount).collect(), generation }
    }

    /// Returns the mount whose top is `path`.
    pub fn at(&self, path: &Path) -> Option<Mount> {
        self.by_point.get(path.as_os_str()).copied()
    }

    /// Returns the mount points that are directly in `directory`.
    pub fn names_in(&self, directory: &Path) -> Vec<&OsStr> {
        self.by_point
            .keys()
            .map(Path::new)
            .filter(|point| point.parent() == Some(directory))
            .filter_map(Path::file_name)
            .collect()
    }

    /// Returns the mounts that `path` leads through, if it has no links.
    pub fn along(&self, path: &Path) -> impl Iterator<Item = Mount> {
        let bytes = path.as_os_str().as_bytes();
        let ends = memchr::memchr_iter(b'/', bytes).map(|slash| slash.max(1)).chain([bytes.len()]);
        ends.filter_map(|end| self.by_point.get(OsStr::from_bytes(&bytes[..end])).copied())
    }

    pub fn passage(&self, path: &Path) -> Passage {
        Passage(self.along(path).collect())
    }
}

/// The mounts that a job may touch. It runs in the lane of the last, and has passed the others.
#[derive(Clone)]
pub struct Passage(Vec<Mount>);

impl Passage {
    pub fn lane(&self) -> Mount {
        self.0.last().copied().unwrap_or_default()
    }

    pub fn includes(&self, mount: Mount) -> bool {
        self.0.contains(&mount)
    }

    pub fn extend_to(&mut self, mount: Mount) {
        self.0.push(mount);
    }

    /// Returns this passage with every local mount added.
    pub fn with_local(&self, mounts: &Mounts) -> Self {
        Self(mounts.by_point.values().filter(|mount| mount.is_local()).chain(&self.0).copied().collect())
    }
}

/// The kernel writes a blank or a backslash as a backslash and three octal digits.
fn unescape(word: &[u8]) -> OsString {
    let mut parts = word.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (octal, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(octal.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes)
}

/// The process's mounts, as they were last read.
pub struct MountTable(Mutex<Arc<Mounts>>);

impl MountTable {
    pub fn new() -> io::Result<Self> {
        let mountinfo = std::fs::read(MOUNTINFO)
            .map_err(|error| crate::error_context(error, format_args!("cannot read {MOUNTINFO}")))?;
        Ok(Self(Mutex::new(Arc::new(Mounts::parse(&mountinfo, 0)))))
    }

    /// Returns the mounts, read again if they are from before `generation`.
    pub fn at_least(&self, generation: u64) -> Arc<Mounts> {
        let mut mounts = self.0.lock().expect("nothing panics under it");
        if mounts.generation < generation
            && let Ok(mountinfo) = std::fs::read(MOUNTINFO)
        {
            *mounts = Arc::new(Mounts::parse(&mountinfo, generation));
        }
        Arc::clone(&mounts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_belongs_to_the_last_mount_on_its_longest_prefix() {
        let mounts = Mounts::parse(
            b"1 0 8:1 / / rw shared:1 - ext4 /dev/a rw\n\
              2 1 0:5 / /srv/my\\040files rw - tmpfs none rw\n\
              3 2 0:6 / /srv/my\\040files rw - nfs4 host:/ rw\n",
            0,
        );
        let (top, remote) =
            (mounts.at(Path::new("/")).unwrap(), mounts.at(Path::new("/srv/my files")).unwrap());
        assert!(top.is_local() && !remote.is_local());
        assert_eq!(mounts.passage(Path::new("/srv/my files/a")).0, [top, remote]);
        assert_eq!(mounts.passage(Path::new("/srv/my files2")).lane(), top);
    }
}
