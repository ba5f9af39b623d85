//! Resolves a path one name at a time, as the kernel would. That tells where it really ends, lets each
//! step be watched, and stops short of a mount that the job has no thread for.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::stat::FileStat;

use super::watch::Trail;
use super::{Basis, MountId, Mounts, Passage, Watcher, Watches};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Link,
    Special,
}

impl Kind {
    pub(super) fn of(stat: &FileStat) -> Self {
        match stat.st_mode & libc::S_IFMT {
            libc::S_IFREG => Self::File,
            libc::S_IFDIR => Self::Directory,
            libc::S_IFLNK => Self::Link,
            _ => Self::Special,
        }
    }
}

/// Something that exists, by its absolute path without links.
#[derive(Clone)]
pub struct Place {
    pub path: PathBuf,
    pub kind: Kind,
}

impl Place {
    pub fn top() -> Self {
        Self { path: "/".into(), kind: Kind::Directory }
    }
}

pub enum Stop {
    /// The job must start again in the lane of this mount.
    Enter(MountId),
    Failed(io::Error),
}

impl<E: Into<io::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub struct Walk<'a> {
    mounts: &'a Mounts,
    passage: &'a Passage,
    trail: Trail,
}

impl<'a> Walk<'a> {
    pub fn new(watcher: &Arc<Watcher>, mounts: &'a Mounts, passage: &'a Passage) -> Self {
        let mut trail = watcher.begin();
        trail.complete &= mounts.at(Path::new("/")).is_some_and(|mount| mount.is_local);
        Self { mounts, passage, trail }
    }

    /// From here on nothing is watched, and the result is good for one request.
    pub fn stop_watching(&mut self) {
        self.trail.complete = false;
    }

    /// Past `count` watches, it stops watching.
    pub fn limit_watches(&mut self, count: usize) {
        self.trail.allowance = count;
    }

    pub fn watch_names(&mut self, directory: &Path) {
        self.trail.complete &= self.trail.names_in(directory);
    }

    /// Watches what a listing shows of `name` in `directory`: its size and its time.
    pub fn watch_entry(&mut self, directory: &Path, name: &OsStr, kind: Kind) {
        if self.trail.complete {
            let place = Place { path: directory.join(name), kind };
            self.watch_details(&place);
        }
    }

    /// A directory's time changes with the names in it.
    pub fn watch_details(&mut self, Place { path, kind }: &Place) {
        self.trail.complete &= self.trail.file(path);
        if *kind == Kind::Directory {
            self.watch_names(path);
        }
    }

    pub fn finish(self) -> Option<(Basis, Watches)> {
        self.trail.finish()
    }

    /// Where `path` leads from the directory `start`; `None` if to nothing.
    pub fn resolve(&mut self, start: &Place, path: &Path) -> Result<Option<Place>, Stop> {
        let (mut at, mut ahead, mut links) = (start.clone(), Vec::new(), 0);
        Self::put_ahead(&mut at, &mut ahead, path);
        while let Some(name) = ahead.pop() {
            if at.kind != Kind::Directory {
                return Ok(None);
            } else if name == ".." {
                at.path.pop();
                continue;
            }
            at.path.push(name);
            match self.step(&at.path, ahead.is_empty())? {
                Some(Kind::Link) if links == MAX_LINKS => return Err(Errno::ELOOP.into()),
                Some(Kind::Link) => {
                    links += 1;
                    let target = std::fs::read_link(&at.path)?;
                    at.path.pop();
                    Self::put_ahead(&mut at, &mut ahead, &target);
                }
                Some(kind) => at.kind = kind,
                None => return Ok(None),
            }
        }
        Ok(Some(at))
    }

    fn put_ahead(at: &mut Place, ahead: &mut Vec<OsString>, path: &Path) {
        if path.has_root() {
            *at = Place::top();
        }
        let names =
            path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
        ahead.extend(names.rev().map(|part| part.as_os_str().to_owned()));
    }

    fn step(&mut self, path: &Path, is_last: bool) -> Result<Option<Kind>, Stop> {
        if let Some(mount) = self.mounts.at(path) {
            if !self.passage.includes(mount.id) {
                return Err(Stop::Enter(mount.id));
            }
            self.trail.complete &= mount.is_local;
        }
        if !is_last && self.trail.directory(path) {
            return Ok(Some(Kind::Directory));
        }
        // A first look chooses the watch, and a second confirms what was seen now that it is set.
        let kind = Self::look(path)?;
        if self.trail.complete {
            let watched = match kind {
                Some(Kind::Directory) => self.trail.directory(path),
                Some(_) => self.trail.file(path),
                None => true,
            };
            if matches!(kind, None | Some(Kind::Directory)) {
                self.trail.name(path);
            }
            // A directory that someone has open is removed without an event of its own.
            if let (None, Some(parent)) = (kind, path.parent()) {
                self.trail.name(parent);
            }
            self.trail.complete &= watched && Self::look(path)? == kind;
        }
        Ok(kind)
    }

    fn look(path: &Path) -> Result<Option<Kind>, Errno> {
        match nix::sys::stat::lstat(path) {
            Ok(stat) => Ok(Some(Kind::of(&stat))),
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ENAMETOOLONG) => Ok(None),
            Err(errno) => Err(errno),
        }
    }
}
