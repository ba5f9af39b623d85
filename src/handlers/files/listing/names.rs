//! Reads a directory's names and sorts them. It blocks.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::fcntl::{AtFlags, OFlag};

use super::view::{Column, MAX_ENTRIES, PAGE_ENTRIES};
use crate::fs::Stamp;
use crate::handlers::files::directory::is_hidden;
use crate::handlers::files::disk::{Kind, Place, Stop};
use crate::handlers::files::locate::Locator;
use crate::http::decimal;

/// An open directory, with a path that leads to it whatever becomes of its name.
pub(super) struct OpenDirectory<'a> {
    fd: OwnedFd,
    pinned_path: PathBuf,
    real_path: PathBuf,
    pub stamp: Stamp,
    /// A mount is not asked about, since it may hang.
    mount_points: Vec<&'a OsStr>,
}

/// The names of a directory in order, in one block that the cache can hold: each is a byte that says whether
/// it is a directory, the name, and a NUL. Directories come first.
pub(super) struct Sorted {
    pub block: Vec<u8>,
    pub count: usize,
    /// Where a link leads can change without a change to the directory.
    pub has_links: bool,
}

struct Item {
    /// Where its name is in the text of all names.
    start: u32,
    length: u16,
    is_directory: bool,
    /// The size or the time, if the order is by one of those.
    key: u64,
}

#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
impl<'a> OpenDirectory<'a> {
    pub fn new(locator: &mut Locator<'a>, name: &Path) -> Result<Self, Stop> {
        let place = locator.inside(None, name)?.filter(|place| place.kind == Kind::Directory);
        let real_path = place.ok_or(io::ErrorKind::NotFound)?.path;
        locator.walk.watch_names(&real_path);
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let fd = nix::fcntl::open(&real_path, flags, nix::sys::stat::Mode::empty())?;
        let pinned_path = PathBuf::from(format!("/proc/self/fd/{}", fd.as_raw_fd()));
        // A link may have been slipped into the path since the walk. The case of its letters may differ.
        if !std::fs::read_link(&pinned_path)?.as_os_str().eq_ignore_ascii_case(&real_path) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mount_points = locator.walk.scope.mounts.names_in(&real_path);
        Ok(Self { stamp: Stamp::of_file(&fd)?, fd, pinned_path, real_path, mount_points })
    }

    /// Returns the size and the time of `name`.
    pub fn details(&self, name: &OsStr) -> Option<(u64, SystemTime)> {
        if self.mount_points.contains(&name) {
            return None;
        }
        let stat = nix::sys::stat::fstatat(&self.fd, name, AtFlags::empty()).ok()?;
        let time = Duration::new(stat.st_mtime.clamp(0, 1 << 33) as u64, stat.st_mtime_nsec as u32);
        Some((stat.st_size as u64, SystemTime::UNIX_EPOCH + time))
    }

    /// Reads the names that a request would be answered for. Without `may_be_large`, it stops after a page.
    pub fn sort(
        &self,
        locator: &mut Locator<'_>,
        name: &Path,
        column: Column,
        may_be_large: bool,
    ) -> Result<Sorted, Stop> {
        let mut text = Vec::new();
        let mut items = Vec::new();
        let mut has_links = false;
        for entry in std::fs::read_dir(&self.pinned_path)? {
            let entry = entry?;
            let entry_name = entry.file_name();
            has_links |= entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let Some(kind) = self.shown_as(locator, name, &entry, &entry_name)? else { continue };
            if items.len() == PAGE_ENTRIES && !may_be_large {
                return Err(Stop::TakesLong);
            } else if items.len() == MAX_ENTRIES {
                return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")).into());
            }
            let is_directory = kind == Kind::Directory;
            items.push(Item {
                start: text.len() as u32,
                length: entry_name.len() as u16,
                is_directory,
                key: 0,
            });
            text.extend_from_slice(entry_name.as_bytes());
        }
        let name_of = |item: &Item| &text[item.start as usize..][..item.length.into()];
        for item in items.iter_mut().filter(|_| column != Column::Name) {
            item.key = match self.details(OsStr::from_bytes(name_of(item))) {
                Some((_, time)) if column == Column::Modified => {
                    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
                }
                Some((size, _)) if !item.is_directory => size,
                _ => 0,
            };
        }
        items.sort_unstable_by(|a, b| {
            b.is_directory
                .cmp(&a.is_directory)
                .then(a.key.cmp(&b.key))
                .then_with(|| compare(name_of(a), name_of(b)))
        });
        let mut block = Vec::with_capacity(text.len() + 2 * items.len());
        for item in &items {
            block.push(if item.is_directory { DIRECTORY } else { FILE });
            block.extend_from_slice(name_of(item));
            block.push(0);
        }
        Ok(Sorted { block, count: items.len(), has_links })
    }

    /// Returns what an entry is shown as, if at all, and watches that.
    fn shown_as(
        &self,
        locator: &mut Locator<'_>,
        directory: &Path,
        entry: &std::fs::DirEntry,
        name: &OsStr,
    ) -> Result<Option<Kind>, Stop> {
        let is_private = locator.private.as_ref().is_some_and(|private| {
            private.has_identity(self.stamp.device, entry.ino())
                || private.has_path(&self.real_path.join(name))
        });
        let kind = match entry.file_type() {
            _ if is_hidden(name.as_bytes()) || is_private => return Ok(None),
            Ok(kind) if kind.is_symlink() => return Self::follow(locator, &directory.join(name)),
            Ok(kind) if kind.is_dir() => Kind::Directory,
            Ok(kind) if kind.is_file() => Kind::File,
            _ => return Ok(None),
        };
        if locator.walk.is_watching() && !self.mount_points.contains(&name) {
            locator.walk.watch_details(&Place { path: self.pinned_path.join(name), kind });
        }
        Ok(Some(kind))
    }

    fn follow(locator: &mut Locator<'_>, link: &Path) -> Result<Option<Kind>, Stop> {
        match locator.inside(None, link) {
            Ok(Some(place)) => {
                locator.walk.watch_details(&place);
                Ok(Some(place.kind))
            }
            Ok(None) => Ok(None),
            Err(Stop::Failed(error)) => {
                // Only a link that is withheld is sure to fail again.
                if error.kind() != io::ErrorKind::NotFound {
                    locator.walk.stop_watching();
                }
                Ok(None)
            }
            Err(stop) => Err(stop),
        }
    }
}

const DIRECTORY: u8 = b'd';
const FILE: u8 = b'f';

/// Returns the names in the block of a [`Sorted`], each with whether it is a directory. Directories come
/// first in either order.
pub(super) fn in_order(block: &[u8], descending: bool) -> Box<dyn Iterator<Item = (&OsStr, bool)> + '_> {
    fn names(part: &[u8]) -> impl DoubleEndedIterator<Item = (&OsStr, bool)> {
        let records = part.split(|&byte| byte == 0).filter_map(<[u8]>::split_first);
        records.map(|(&kind, name)| (OsStr::from_bytes(name), kind == DIRECTORY))
    }
    if !descending {
        return Box::new(names(block));
    }
    let first_file = match block.first() {
        Some(&FILE) => 0,
        _ => memchr::memmem::find(block, &[0, FILE]).unwrap_or(block.len()),
    };
    let (directories, files) = block.split_at(first_file);
    Box::new(names(directories).rev().chain(names(files).rev()))
}

/// Compares without regard to case, and with `2` before `10`.
fn compare(a: &[u8], b: &[u8]) -> Ordering {
    fn ranks(name: &[u8]) -> impl Iterator<Item = (u8, u64)> {
        name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|run| match decimal(run) {
            Some(number) => (b'0', number),
            None => (run[0].to_ascii_lowercase(), 0),
        })
    }
    let common = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let start = a[..common].iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |last| last + 1);
    ranks(&a[start..]).cmp(ranks(&b[start..])).then_with(|| a.cmp(b))
}
