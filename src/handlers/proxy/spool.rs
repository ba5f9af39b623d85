//! The disk space for request bodies that outgrow memory.

use std::cell::Cell;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crate::fs::File;
use crate::stream::{Pulled, Reader, Source};
use crate::{Bytes, Callback, Lane, Loop, Stored, error_context};

/// What is read back at a time.
const PIECE_BYTES: u64 = 128 << 10;

thread_local! {
    /// A spool's disk that hangs takes no more threads than these.
    static LANE: Lane = Lane::new(4, 1024);
}

/// A directory for request bodies that outgrow memory, and a limit on their sum. Clones share the limit,
/// and can go to other loops.
#[derive(Clone)]
pub struct Spool(Arc<Space>);

struct Space {
    directory: PathBuf,
    size_bytes: u64,
    used_bytes: AtomicU64,
}

impl Spool {
    /// The size of the [default](Self::default) spool: 1 GiB.
    pub const DEFAULT_SIZE_BYTES: u64 = 1 << 30;

    /// A spool that holds up to `size_bytes`. The directory is made when it is first needed.
    pub fn new(directory: impl Into<PathBuf>, size_bytes: u64) -> Self {
        Self(Arc::new(Space { directory: directory.into(), size_bytes, used_bytes: AtomicU64::new(0) }))
    }

    /// Makes a file that has no name, so that nothing is left of it however the process ends.
    pub(super) fn create(&self, lp: &mut Loop, done: impl Callback<io::Result<File>>) {
        let space = Arc::clone(&self.0);
        let create = move || {
            let directory = &space.directory;
            let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
            match made.and_then(|()| tempfile::tempfile_in(directory)) {
                Ok(file) => Ok(File::adopt(file, directory)),
                Err(error) => {
                    Err(error_context(error, format_args!("cannot make a file in {}", directory.display())))
                }
            }
        };
        lp.offload_in(&LANE.with(Lane::clone), create, |lp, file| done(lp, file.flatten()));
    }
}

impl Default for Spool {
    /// The process's own spool, in `$TMPDIR`, or else in `/var/tmp`, since `/tmp` may be memory.
    fn default() -> Self {
        static OWN: LazyLock<Spool> = LazyLock::new(|| {
            let named = std::env::var_os("TMPDIR").filter(|directory| !directory.is_empty());
            Spool::new(named.unwrap_or_else(|| "/var/tmp".into()), Spool::DEFAULT_SIZE_BYTES)
        });
        OWN.clone()
    }
}

/// The part of a spool that one body takes, until this is dropped.
pub(super) struct Share {
    spool: Spool,
    bytes: u64,
}

/// Why a share cannot grow.
pub(super) enum NoRoom {
    /// The body alone is larger than the spool, which has this size.
    Ever(u64),
    Now,
}

impl Share {
    pub fn new(spool: Spool) -> Self {
        Self { spool, bytes: 0 }
    }

    pub fn spool(&self) -> &Spool {
        &self.spool
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn grow(&mut self, bytes: u64) -> Result<(), NoRoom> {
        let Space { size_bytes, used_bytes, .. } = &*self.spool.0;
        if self.bytes + bytes > *size_bytes {
            return Err(NoRoom::Ever(*size_bytes));
        }
        let fit = |used: u64| used.checked_add(bytes).filter(|sum| sum <= size_bytes);
        used_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, fit).map_err(|_| NoRoom::Now)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Returns the body that was written to `file`, as a stream that keeps the share.
    pub fn into_reader(self, file: File) -> Reader {
        let length = self.bytes;
        Reader::new(Rc::new(Spooled { file, share: self, offset: Cell::new(0) }), Some(length))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.spool.0.used_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

struct Spooled {
    file: File,
    share: Share,
    offset: Cell<u64>,
}

impl Source for Spooled {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        let offset = self.offset.get();
        let length = PIECE_BYTES.min(self.share.bytes - offset);
        if length == 0 {
            return done.call_soon(lp, Ok(None));
        }
        self.file.clone().read_at(lp, offset, length as usize, move |lp, piece: io::Result<Bytes>| {
            self.offset.set(offset + piece.as_ref().map_or(0, Bytes::len) as u64);
            done.call(lp, piece.map(|piece| (!piece.is_empty()).then_some(piece)));
        });
    }
}
