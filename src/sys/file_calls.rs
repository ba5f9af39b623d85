//! Opens and reads for a job, which is written once and runs either on a [`FileRing`] or by calls that block.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::Mode;

use super::fd::Fd;
use super::file_ring::{self, FileRing, TaskId};

/// The means by which one job reaches its files.
pub(crate) struct FileCalls(Option<(Rc<FileRing>, TaskId)>);

impl FileCalls {
    pub fn blocking() -> Self {
        Self(None)
    }

    pub(super) fn on_ring(ring: &Rc<FileRing>, task: TaskId) -> Self {
        Self(Some((Rc::clone(ring), task)))
    }

    pub fn is_on_ring(&self) -> bool {
        self.0.is_some()
    }

    /// Opens a file to read, without waiting for a FIFO's writer. A symbolic link in `path` gives `ELOOP`.
    pub async fn open(&self, path: &Path) -> io::Result<Fd> {
        let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC | OFlag::O_NOCTTY | OFlag::O_NONBLOCK;
        let opened = match &self.0 {
            Some((ring, task)) => {
                let name = CString::new(path.as_os_str().as_bytes())?;
                ring.open(*task, name, flags.bits(), libc::RESOLVE_NO_SYMLINKS).await
            }
            None => open_without_links(path, flags),
        };
        opened.map(Fd::file)
    }

    /// Appends up to `length` bytes from `offset` to `buffer`.
    pub async fn read(&self, file: &Fd, offset: u64, length: usize, buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        match &self.0 {
            Some((ring, task)) => ring.read(*task, file, offset, length, buffer).await,
            None => file_ring::read_blocking(file, offset, length, buffer),
        }
    }
}

fn open_without_links(path: &Path, flags: OFlag) -> io::Result<OwnedFd> {
    let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    match nix::fcntl::openat2(AT_FDCWD, path, how) {
        Err(nix::Error::ENOSYS) => Ok(open_by_steps(path, flags)?),
        opened => Ok(opened?),
    }
}

/// For sandboxes such as gVisor, which have no `openat2`.
fn open_by_steps(path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    let open = |from: BorrowedFd<'_>, name: &OsStr, flags| {
        nix::fcntl::openat(from, name, flags | OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW, Mode::empty())
    };
    let mut parent = None::<OwnedFd>;
    for name in path.parent().into_iter().flatten() {
        let step = open(parent.as_ref().map_or(AT_FDCWD, AsFd::as_fd), name, OFlag::O_PATH)?;
        if nix::sys::stat::fstat(&step)?.st_mode & libc::S_IFMT == libc::S_IFLNK {
            return Err(nix::Error::ELOOP);
        }
        parent = Some(step);
    }
    open(parent.as_ref().map_or(AT_FDCWD, AsFd::as_fd), path.file_name().unwrap_or("/".as_ref()), flags)
}
