//! A file that is being uploaded, out of sight until it is whole. All but its making blocks.
//!
//! It ends by [`Draft::commit`] or [`Draft::discard`], never by a drop, which could be on a loop thread.
//! One that a crash leaves is cleared by [`Store::prepare`].

#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::SystemTime;

use bytes::Bytes;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, PosixFadviseAdvice, posix_fadvise};
use nix::sys::stat::Mode;

use super::checksum::Checksum;
use super::ledger::Size;
use super::name::Name;
use super::refusal::Refusal;
use super::store::{Shared, Store};
use super::volume::Volume;
use crate::fs::File;
use crate::handlers::files::{MAX_HASHED_BYTES, Tagger};
use crate::http::{Headers, Request, StatusCode};

/// A large file is synced as it grows, so that the last sync cannot outlast the client's patience.
const SYNC_EVERY_BYTES: u64 = 256 << 20;
/// It also leaves the page cache as it grows, so that it does not push out the files that are being served.
const UNCACHE_EVERY_BYTES: u64 = 32 << 20;

pub(super) struct Draft {
    store: Store,
    name: Name,
    conditions: Headers,
    checksum: Checksum,
    tagger: Tagger,
    announced: u64,
    written: u64,
    /// Of the volume's `max_size`.
    reserved: u64,
    /// The size of the file that it will replace.
    replaces: u64,
    file: Option<(File, PathBuf)>,
}

pub(super) struct Stored {
    pub tag: Box<str>,
    pub is_new: bool,
}

impl Draft {
    /// Refuses what can be refused without the disk.
    pub fn new(
        store: Store,
        name: Name,
        conditions: Headers,
        request: &Request<'_>,
    ) -> Result<Box<Self>, Refusal> {
        if name.is_directory {
            return Err(Refusal::Client(StatusCode::CONFLICT, "the name of a file cannot end in a slash"));
        } else if request.header("Content-Range").is_some() {
            return Err(Refusal::Client(
                StatusCode::BAD_REQUEST,
                "a store takes whole files, not a Content-Range",
            ));
        } else if request
            .header("Content-Encoding")
            .is_some_and(|coding| !coding.eq_ignore_ascii_case("identity"))
        {
            return Err(Refusal::Client(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "a store keeps no Content-Encoding",
            ));
        }
        Ok(Box::new(Self {
            store,
            name,
            conditions,
            checksum: Checksum::new(request)?,
            tagger: Tagger::default(),
            announced: 0,
            written: 0,
            reserved: 0,
            replaces: 0,
            file: None,
        }))
    }

    pub fn expecting(mut self: Box<Self>, length: Option<u64>) -> Box<Self> {
        self.announced = length.unwrap_or(0);
        self
    }

    pub fn path(&self) -> PathBuf {
        self.store.0.volume.path().join(&self.name.path)
    }

    /// The first call, which may bring nothing, finds out whether the upload can succeed.
    pub fn write(&mut self, chunks: &[Bytes]) -> Result<(), Refusal> {
        let Shared { volume, options, .. } = &*self.store.0;
        let size =
            self.announced.max(self.written + chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>());
        if [options.max_file, options.max_size].into_iter().flatten().any(|limit| size > limit) {
            return Err(Refusal::FILE_TOO_LARGE);
        }
        // A body that is here already loses nothing by waiting for the check at the commit.
        if self.file.is_none() && (chunks.is_empty() || options.max_size.is_some()) {
            self.replaces = volume.check(&self.name, &self.conditions)?;
        }
        if size > self.reserved && options.max_size.is_some() {
            volume.reserve(size - self.reserved, self.replaces, options)?;
            self.reserved = size;
        }
        let (file, _) = match &mut self.file {
            Some(file) => file,
            none => none.insert(volume.retry_when_full(options, size, || Ok(create(volume)?))?),
        };
        let before = self.written;
        let mut slices = Vec::from_iter(chunks.iter().map(|chunk| IoSlice::new(chunk)));
        let mut rest = &mut slices[..];
        // One of unknown length is taken to be half done, so that it cannot empty the store and then fail.
        let to_come = if self.announced == 0 { size } else { size - before };
        volume.retry_when_full(options, to_come, || Ok(write_all(file, &mut rest)?))?;
        for chunk in chunks {
            self.checksum.update(chunk);
            self.tagger.update(chunk, size);
            self.written += chunk.len() as u64;
        }
        let has_passed = |step| self.written / step > before / step;
        if options.sync && has_passed(SYNC_EVERY_BYTES) {
            nix::unistd::fdatasync(&*file)?;
        }
        if has_passed(UNCACHE_EVERY_BYTES) {
            // Starts writing what is dirty, and frees what has been written. It is only advice.
            _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
        Ok(())
    }

    pub fn commit(&mut self, trailers: &Headers) -> Result<Stored, Refusal> {
        let Shared { volume, options, .. } = &*self.store.0;
        self.checksum.verify(trailers)?;
        let (file, path) = self.file.as_ref().expect("the first write has made it");
        let copy = std::fs::File::from(file.as_fd().try_clone_to_owned()?);
        // A large file's tag comes from its stamp, for which the filesystem's own clock can be too coarse.
        if self.written > MAX_HASHED_BYTES {
            copy.set_modified(SystemTime::now())?;
        }
        if options.sync {
            nix::unistd::fsync(file)?;
        }
        let is_new = volume.replace(
            &self.name,
            &self.conditions,
            options,
            (Size::of(&copy.metadata()?), &mut self.reserved),
            |directory, leaf| nix::fcntl::renameat(AT_FDCWD, path, directory, leaf),
        )?;
        Ok(Stored { tag: self.tagger.finish(file)?, is_new })
    }

    pub fn discard(self: Box<Self>) {
        self.file.map(|(_, path)| std::fs::remove_file(path));
        self.store.0.volume.unreserve(self.reserved);
    }
}

fn create(volume: &Volume) -> io::Result<(File, PathBuf)> {
    let path = volume.drafts().join(format!("{:032x}", fastrand::u128(..)));
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let open = || nix::fcntl::open(&path, flags, Mode::from_bits_truncate(0o666));
    let file = match open() {
        // Somebody has emptied the store by hand.
        Err(Errno::ENOENT) => volume.make_drafts().and_then(|()| Ok(open()?))?,
        file => file?,
    };
    Ok((File::adopt(file, &path), path))
}

/// In one call if it can, since the filesystem's cost is mostly for each write, not for each byte.
fn write_all(file: &File, rest: &mut &mut [IoSlice<'_>]) -> nix::Result<()> {
    while !rest.is_empty() {
        match nix::sys::uio::writev(file, rest) {
            Err(Errno::EINTR) => {}
            count => IoSlice::advance_slices(rest, count?),
        }
    }
    Ok(())
}
