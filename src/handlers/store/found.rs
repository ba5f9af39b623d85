//! Follows a name down from the top of a volume, through no link, so that no change can be led out of it.
//! All of this blocks.

#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::SystemTime;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, fsync, unlinkat};

use super::ledger::Size;
use super::refusal::Refusal;
use crate::handlers::files::Tagger;
use crate::handlers::files::condition::{self, Validators};
use crate::http::{Headers, StatusCode};

/// How far a name leads.
pub(super) struct Found<'a> {
    /// From the top down, as far as they exist.
    directories: Vec<OwnedFd>,
    pub missing: Vec<&'a OsStr>,
    pub leaf: &'a OsStr,
    /// While this is held, a rename over the file does not wait for its blocks to be freed.
    pub entry: Option<(File, Metadata)>,
}

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

impl<'a> Found<'a> {
    pub fn new(root: &Path, name: &'a Path) -> Result<Self, Refusal> {
        let (top, leaf) =
            (nix::fcntl::open(root, DIRECTORY, Mode::empty())?, name.file_name().unwrap_or(".".as_ref()));
        let mut found = Self { directories: vec![top], missing: Vec::new(), leaf, entry: None };
        for step in name.parent().into_iter().flatten() {
            match found.missing.is_empty().then(|| found.enter(step)) {
                None | Some(Err(Errno::ENOENT)) => found.missing.push(step),
                Some(entered) => entered?,
            }
        }
        if found.missing.is_empty() {
            match found.open(OFlag::O_PATH) {
                Err(Errno::ENOENT) => {}
                file => {
                    let file = file?;
                    found.entry = Some(file.metadata().map(|entry| (file, entry))?);
                }
            }
        }
        match &found.entry {
            Some((_, entry)) if !entry.is_file() && !entry.is_dir() => Err(Refusal::IN_THE_WAY),
            _ => Ok(found),
        }
    }

    pub fn parent(&self) -> &OwnedFd {
        self.directories.last().expect("the top is there")
    }

    fn enter(&mut self, step: &OsStr) -> nix::Result<()> {
        self.directories.push(openat(self.parent(), step, DIRECTORY | OFlag::O_NOFOLLOW, Mode::empty())?);
        Ok(())
    }

    fn open(&self, flags: OFlag) -> nix::Result<File> {
        openat(self.parent(), self.leaf, flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())
            .map(File::from)
    }

    pub fn make_parents(&mut self) -> nix::Result<()> {
        std::mem::take(&mut self.missing).into_iter().try_for_each(|step| {
            nix::sys::stat::mkdirat(self.parent(), step, Mode::from_bits_truncate(0o777))?;
            self.enter(step)
        })
    }

    /// Removes the file `name`, if it is there, and the directories that this leaves empty. Counts the latter.
    pub fn remove_with_parents(&self, name: &Path) -> Result<u64, Refusal> {
        if self.entry.is_none() {
            return Ok(0);
        }
        unlinkat(self.parent(), self.leaf, UnlinkatFlags::NoRemoveDir)?;
        let upwards = self.directories.iter().rev().zip(name.iter().rev()).skip(1);
        Ok(upwards
            .take_while(|(parent, step)| unlinkat(parent, *step, UnlinkatFlags::RemoveDir).is_ok())
            .count() as u64)
    }

    pub fn is_directory(&self) -> bool {
        self.entry.as_ref().is_some_and(|(_, entry)| entry.is_dir())
    }

    /// Returns the size, if it is a file.
    pub fn size(&self) -> Option<Size> {
        self.entry.as_ref().filter(|(_, entry)| entry.is_file()).map(|(_, entry)| Size::of(entry))
    }

    pub fn meets(&self, conditions: &Headers) -> Result<(), Refusal> {
        let needs_tag = conditions.iter().any(|(_, value)| value.ends_with(b"\"")) && !self.is_directory();
        let tag = match self.entry {
            Some(_) if needs_tag => Tagger::of_file(&self.open(OFlag::O_NONBLOCK)?)?,
            _ => Box::default(),
        };
        let current = self.entry.as_ref().map(|(_, entry)| Validators {
            tag: &tag,
            modified: modified(entry),
            is_dated: true,
        });
        match condition::allows_change(conditions.iter(), current.as_ref()) {
            true => Ok(()),
            false => Err(Refusal::Client(
                StatusCode::PRECONDITION_FAILED,
                "the file is not as the request's conditions say",
            )),
        }
    }

    pub fn takes_file(&self, conditions: &Headers) -> Result<(), Refusal> {
        if self.is_directory() { Err(Refusal::IN_THE_WAY) } else { self.meets(conditions) }
    }

    /// All of them, since another request may have made one and not synced it yet.
    pub fn sync_if(&self, wanted: bool) -> Result<(), Refusal> {
        Ok(self.directories.iter().rev().filter(|_| wanted).try_for_each(fsync)?)
    }
}

/// In whole seconds, and within what an HTTP date can say.
pub(super) fn modified(entry: &Metadata) -> SystemTime {
    let time = entry.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    httpdate::HttpDate::from(time.min(SystemTime::now()).max(SystemTime::UNIX_EPOCH)).into()
}
