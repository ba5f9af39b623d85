//! Resolves a path one name at a time, as the kernel would. That tells where it really ends, lets each
//! step be watched, and stops short of a mount that the job has no thread for.

use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::stat::FileStat;

use super::mounts::{Mount, Mounts, Passage};
use super::watch::{Basis, Trail, Watcher, Watches};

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
    fn of(stat: &FileStat) -> Self {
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

/// Why a job did not get to its end.
pub enum Stop {
    /// The job must start again in the lane of this mount.
    Enter(Mount),
    /// It must start again on a thread of its own, for calls that the ring does not have.
    NeedsThread,
    /// It must start again among the jobs that take long.
    TakesLong,
    Failed(io::Error),
}

impl<E: Into<io::Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What a job knows of the filesystems, and may touch of them.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub watcher: &'a Arc<Watcher>,
    pub mounts: &'a Mounts,
    pub passage: &'a Passage,
}

impl Scope<'_> {
    /// Returns the mount of a path without links, if the job may touch it.
    pub fn reach(&self, real_path: &Path) -> Result<Mount, Stop> {
        self.mounts.along(real_path).try_fold(Mount::default(), |_, mount| {
            if self.passage.includes(mount) { Ok(mount) } else { Err(Stop::Enter(mount)) }
        })
    }
}

pub struct Walk<'a> {
    pub scope: Scope<'a>,
    /// `None` once it is sure that not every change would raise an event.
    trail: Option<Trail>,
    /// The directories that held the links which the latest path went through.
    pub linked_from: Vec<PathBuf>,
}

impl<'a> Walk<'a> {
    /// Makes a walk whose result is good for one request.
    pub fn unwatched(scope: Scope<'a>) -> Self {
        Self { scope, trail: None, linked_from: Vec::new() }
    }

    /// Makes a walk that sets up to `allowance` watches, unless too many are in use.
    pub fn watched(scope: Scope<'a>, allowance: usize) -> Self {
        if scope.watcher.is_over_budget() {
            Self::unwatched(scope)
        } else {
            Self::new(scope, allowance, true)
        }
    }

    /// Makes a walk that many entries will rely on, for which files there are and not for their bytes.
    pub fn for_anchor(scope: Scope<'a>) -> Self {
        Self::new(scope, usize::MAX, false)
    }

    fn new(scope: Scope<'a>, allowance: usize, hears_writes: bool) -> Self {
        let mut trail = scope.watcher.begin();
        trail.allowance = allowance;
        trail.hears_writes = hears_writes;
        trail.complete &= scope.mounts.generation == scope.watcher.mount_generation()
            && scope.mounts.at(Path::new("/")).is_some_and(Mount::is_local);
        Self { scope, trail: Some(trail), linked_from: Vec::new() }
    }

    fn trail(&mut self) -> Option<&mut Trail> {
        self.trail.as_mut().filter(|trail| trail.complete)
    }

    pub fn is_watching(&self) -> bool {
        self.trail.as_ref().is_some_and(|trail| trail.complete)
    }

    /// From here on nothing is watched, and the result is good for one request.
    pub fn stop_watching(&mut self) {
        self.trail = None;
    }

    pub fn watch_names(&mut self, directory: &Path) {
        if let Some(trail) = self.trail() {
            trail.complete &= trail.names_in(directory);
        }
    }

    /// Watches what a listing shows of a place: its size and its time, which for a directory changes with
    /// the names in it.
    pub fn watch_details(&mut self, Place { path, kind }: &Place) {
        if let Some(trail) = self.trail() {
            trail.complete &= trail.file(path);
        }
        if *kind == Kind::Directory {
            self.watch_names(path);
        }
    }

    pub fn finish(self) -> Option<(Basis, Watches)> {
        self.trail?.finish()
    }

    /// Where `path` leads from the directory `start`; `None` if to nothing.
    pub fn resolve(&mut self, start: &Place, path: &Path) -> Result<Option<Place>, Stop> {
        let (mut at, mut ahead, mut links) = (start.clone(), Vec::new(), 0);
        self.linked_from.clear();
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
                    self.linked_from.push(at.path.clone());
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
        if let Some(mount) = self.scope.mounts.at(path) {
            if !self.scope.passage.includes(mount) {
                return Err(Stop::Enter(mount));
            } else if !mount.is_local() {
                self.stop_watching();
            }
        }
        let Some(trail) = self.trail() else { return Ok(Self::look(path)?) };
        if !is_last && trail.directory(path) {
            return Ok(Some(Kind::Directory));
        }
        // A first look chooses the watch, and a second confirms what was seen now that it is set.
        let kind = Self::look(path).inspect_err(|_| trail.complete = false)?;
        let watched = match kind {
            Some(Kind::Directory) => trail.directory(path),
            Some(_) => trail.file(path),
            None => true,
        };
        if matches!(kind, None | Some(Kind::Directory)) {
            trail.name(path);
        }
        // A directory that someone has open is removed without an event of its own.
        if let (None, Some(parent)) = (kind, path.parent()) {
            trail.name(parent);
        }
        trail.complete &= watched && Self::look(path) == Ok(kind);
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
