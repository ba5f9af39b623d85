//! Which mount a path is on, told from its text, since asking a hung mount is what must be avoided.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use nix::poll::{PollFd, PollFlags, PollTimeout};

const MOUNTINFO: &str = "/proc/self/mountinfo";

/// Filesystems that only this kernel changes, so that inotify hears of every change.
const LOCAL: [&str; 16] = [
    "bcachefs", "btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "rootfs",
    "squashfs", "tmpfs", "vfat", "xfs", "zfs",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MountId(u64);

#[derive(Clone, Copy, Default)]
pub struct Mount {
    pub id: MountId,
    pub is_local: bool,
}

#[derive(Default)]
pub struct Mounts(HashMap<OsString, Mount>);

impl Mounts {
    fn parse(mountinfo: &[u8]) -> Self {
        let mount = |line: &[u8]| {
            let mut words = line.split(|&byte| byte == b' ');
            let point = unescape(words.nth(4)?);
            let filesystem = words.skip_while(|word| *word != b"-").nth(1)?;
            let id = MountId(foldhash::quality::FixedState::default().hash_one(&point));
            Some((point, Mount { id, is_local: LOCAL.iter().any(|local| local.as_bytes() == filesystem) }))
        };
        Self(mountinfo.split(|&byte| byte == b'\n').filter_map(mount).collect())
    }

    /// The mount whose top is `path`.
    pub fn at(&self, path: &Path) -> Option<Mount> {
        self.0.get(path.as_os_str()).copied()
    }

    /// The mount points that are directly in `directory`.
    pub fn names_in(&self, directory: &Path) -> Vec<&OsStr> {
        self.0
            .keys()
            .map(Path::new)
            .filter(|point| point.parent() == Some(directory))
            .filter_map(Path::file_name)
            .collect()
    }

    /// The mounts that `path` leads through, if it has no links.
    pub fn passage(&self, path: &Path) -> Passage {
        let bytes = path.as_os_str().as_bytes();
        let ends = memchr::memchr_iter(b'/', bytes).map(|slash| slash.max(1)).chain([bytes.len()]);
        Passage(ends.filter_map(|end| Some(self.0.get(OsStr::from_bytes(&bytes[..end]))?.id)).collect())
    }
}

/// The mounts that a job may touch. It runs in the lane of the last, and has passed the others.
#[derive(Clone)]
pub struct Passage(Vec<MountId>);

impl Passage {
    pub fn lane(&self) -> MountId {
        self.0.last().copied().unwrap_or_default()
    }

    pub fn includes(&self, mount: MountId) -> bool {
        self.0.contains(&mount)
    }

    pub fn extend_to(&mut self, mount: MountId) {
        self.0.push(mount);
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

/// The process's mounts, read again whenever they have changed.
pub struct MountTable(Mutex<(File, Arc<Mounts>)>);

impl MountTable {
    pub fn new() -> io::Result<Self> {
        let read = || {
            Ok(Self(Mutex::new((
                File::open(MOUNTINFO)?,
                Arc::new(Mounts::parse(&std::fs::read(MOUNTINFO)?)),
            ))))
        };
        read().map_err(|error| crate::error::context(error, format_args!("cannot read {MOUNTINFO}")))
    }

    pub fn current(&self, on_change: impl FnOnce()) -> Arc<Mounts> {
        let (file, mounts) = &mut *self.0.lock().expect("nothing panics under it");
        if nix::poll::poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO) == Ok(1) {
            let mut mountinfo = Vec::new();
            if io::Seek::rewind(file).and_then(|()| io::Read::read_to_end(file, &mut mountinfo)).is_ok() {
                *mounts = Arc::new(Mounts::parse(&mountinfo));
            }
            on_change();
        }
        Arc::clone(mounts)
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
        );
        let (top, remote) =
            (mounts.at(Path::new("/")).unwrap(), mounts.at(Path::new("/srv/my files")).unwrap());
        assert!(top.is_local && !remote.is_local);
        assert_eq!(mounts.passage(Path::new("/srv/my files/a")).0, [top.id, remote.id]);
        assert_eq!(mounts.passage(Path::new("/srv/my files2")).lane(), top.id);
    }
}
