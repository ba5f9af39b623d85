//! Changes to a file or a directory, as events.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::Location;
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent};

use super::job;
use crate::reactor::{Loop, OpId, Site, Steps};
use crate::sys::{Fd, Op, Readiness};

/// What a [`watch`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// The watch is set, and every change from now on is reported.
    Ready,
    /// Made, or renamed to this name.
    Created(PathBuf),
    /// Written to, or given other times or permissions.
    Modified(PathBuf),
    /// Removed, or renamed to another name.
    Removed(PathBuf),
    /// Changes came faster than they were taken, and some are lost.
    Overflowed,
}

/// Reports changes to a file, or to what is directly in a directory, until cancelled or until an error.
///
/// A file is watched by its name, so the watch outlives its being replaced, as editors do. Each watch
/// counts against `fs.inotify.max_user_instances`; for many files, watch their directory.
#[track_caller]
pub fn watch(
    lp: &mut Loop,
    path: impl AsRef<Path>,
    on_change: impl FnMut(&mut Loop, io::Result<Change>) + 'static,
) -> OpId {
    let (on_change, steps) = (Box::new(on_change), Steps::new(lp));
    let mut watch = Watch { on_change, site: Location::caller(), steps: steps.clone() };
    let begin = |lp: &mut Loop, target: io::Result<Target>| match target {
        Ok(target) => {
            watch.report(lp, Ok(Change::Ready));
            watch.wait(lp, target);
        }
        Err(error) => watch.report(lp, Err(error)),
    };
    job::offload(lp, "watch", path.as_ref(), Target::new, begin);
    steps.id
}

type OnChange = Box<dyn FnMut(&mut Loop, io::Result<Change>)>;

struct Watch {
    on_change: OnChange,
    site: Site,
    steps: Steps,
}

impl Watch {
    fn wait(self, lp: &mut Loop, target: Target) {
        if lp.is_pending(self.steps.id) {
            let poll = Op::Poll { fd: target.fd.clone(), until: Readiness::Readable, repeat: false };
            self.steps.clone().await_step(lp.start(poll, |lp, _| self.read(lp, target)));
        }
    }

    fn read(mut self, lp: &mut Loop, target: Target) {
        let events = target.inotify.as_ref().and_then(|inotify| inotify.read_events().ok());
        for change in events.into_iter().flatten().filter_map(|event| target.interpret(event)) {
            self.report(lp, change);
        }
        self.wait(lp, target);
    }

    fn report(&mut self, lp: &mut Loop, change: io::Result<Change>) {
        if lp.is_pending(self.steps.id) {
            if change.is_err() {
                lp.settle(self.steps.id);
            }
            lp.blame(self.site);
            lp.shield(|lp| (self.on_change)(lp, change));
        }
    }
}

struct Target {
    inotify: Option<Inotify>,
    /// The same instance, to poll.
    fd: Fd,
    directory: PathBuf,
    only: Option<OsString>,
}

impl Target {
    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    fn new(path: &Path) -> io::Result<Self> {
        let only = path.file_name().filter(|_| !path.is_dir()).map(Into::into);
        let directory = path.parent().filter(|_| only.is_some()).unwrap_or(path).to_owned();
        std::fs::metadata(path)?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let flags = Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_MOVE
            | Flags::IN_MODIFY
            | Flags::IN_ATTRIB
            | Flags::IN_MOVE_SELF;
        inotify.add_watch(&directory.join("."), flags)?;
        Ok(Self {
            fd: Fd::file(inotify.as_fd().try_clone_to_owned()?),
            inotify: Some(inotify),
            directory,
            only,
        })
    }

    fn interpret(&self, event: InotifyEvent) -> Option<io::Result<Change>> {
        if event.mask.contains(Flags::IN_Q_OVERFLOW) {
            return Some(Ok(Change::Overflowed));
        } else if event.mask.intersects(Flags::IN_IGNORED | Flags::IN_MOVE_SELF) {
            let gone = io::Error::new(io::ErrorKind::NotFound, "it was moved or removed");
            return Some(Err(super::job::failed("go on watching", &self.directory, gone)));
        }
        let path = self
            .directory
            .join(event.name.filter(|name| self.only.as_ref().is_none_or(|only| only == name))?);
        Some(Ok(match event.mask {
            mask if mask.intersects(Flags::IN_CREATE | Flags::IN_MOVED_TO) => Change::Created(path),
            mask if mask.intersects(Flags::IN_DELETE | Flags::IN_MOVED_FROM) => Change::Removed(path),
            _ => Change::Modified(path),
        }))
    }
}

impl Drop for Target {
    /// Closing an instance waits for the kernel to free its watches.
    fn drop(&mut self) {
        self.inotify.take().map(|inotify| Fd::file(OwnedFd::from(inotify)));
    }
}
