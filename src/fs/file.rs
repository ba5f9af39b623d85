//! An open file, read and written through the ring.

use std::cell::Cell;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::contents::Contents;
use super::disk::Disk;
use super::job::{failed, offload};
use super::version::Version;
use crate::error::cancelled;
use crate::reactor::{Callback, Loop, OpId, Steps, Stored};
use crate::stream::{Pulled, Reader, Sink, Source, Writer};
use crate::sys::{AT_POSITION, Completion, Fd, Op, Payload, Readiness};

const CHUNK_BYTES: usize = 256 << 10;

/// What a file is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Reading.
    Read,
    /// Reading and writing what is there. The file is made if it does not exist.
    Update,
    /// Writing from empty. The file is made or truncated.
    Write,
    /// Writing at the end. The file is made if it does not exist.
    Append,
    /// Writing a file that must not exist yet.
    CreateNew,
}

/// Opens a file.
#[track_caller]
pub fn open(
    lp: &mut Loop,
    path: impl AsRef<Path>,
    mode: Mode,
    done: impl Callback<io::Result<File>>,
) -> OpId {
    let path = Arc::<Path>::from(path.as_ref());
    let flags = match mode {
        Mode::Read => libc::O_RDONLY,
        Mode::Update => libc::O_RDWR | libc::O_CREAT,
        Mode::Write => libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC,
        Mode::Append => libc::O_WRONLY | libc::O_CREAT | libc::O_APPEND,
        Mode::CreateNew => libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL,
    };
    let op = match CString::new(path.as_os_str().as_bytes()) {
        Ok(path) => Op::Open { path, flags: flags | libc::O_NOCTTY, mode: 0o666 },
        Err(error) => return lp.fail(failed("open", &path, error.into()), done),
    };
    lp.start(op, move |lp, completion| match (completion.result, completion.payload) {
        (Err(error), _) => done(lp, Err(failed("open", &path, error))),
        (_, Payload::Fd(fd)) => done(lp, Ok(File { fd, path })),
        _ => unreachable!("an open brings a descriptor"),
    })
}

/// Standard input as a stream, whether it is a terminal, a pipe or a file.
pub fn stdin() -> io::Result<Reader> {
    Ok(File::duplicate(io::stdin().as_fd(), "standard input")?.into_reader())
}

/// Standard output as a file. Unlike `println!`, writing to it cannot block the loop.
pub fn stdout() -> io::Result<File> {
    File::duplicate(io::stdout().as_fd(), "standard output")
}

/// An open file. Clones share it, and it is closed, off the loop, when the last has gone.
#[derive(Clone)]
pub struct File {
    fd: Fd,
    path: Arc<Path>,
}

impl AsFd for File {
    /// Lends the descriptor, for calls that an offloaded job makes.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl File {
    /// Takes over a descriptor. `path` is only for error messages.
    pub fn adopt(fd: impl Into<OwnedFd>, path: impl AsRef<Path>) -> Self {
        Self { fd: Fd::file(fd), path: path.as_ref().into() }
    }

    fn duplicate(fd: BorrowedFd<'_>, name: &str) -> io::Result<Self> {
        Ok(Self::adopt(fd.try_clone_to_owned().map_err(|error| failed("use", name.as_ref(), error))?, name))
    }

    /// Reads up to `length` bytes from `offset`. There are none at the end of the file.
    #[track_caller]
    pub fn read_at(
        &self,
        lp: &mut Loop,
        offset: u64,
        length: usize,
        done: impl Callback<io::Result<Bytes>>,
    ) -> OpId {
        match Self::checked(offset) {
            Ok(offset) => {
                self.clone().read(lp, Some(offset), length.min(i32::MAX as usize), Stored::new(done))
            }
            Err(error) => lp.fail(failed("read", &self.path, error), done),
        }
    }

    /// Writes all of `bytes` at `offset`.
    #[track_caller]
    pub fn write_at(
        &self,
        lp: &mut Loop,
        offset: u64,
        bytes: impl Into<Bytes>,
        done: impl Callback<io::Result<()>>,
    ) -> OpId {
        match Self::checked(offset) {
            Ok(offset) => self.clone().write_all(lp, Some(offset), bytes.into(), Stored::new(done)),
            Err(error) => lp.fail(failed("write", &self.path, error), done),
        }
    }

    /// Writes all of `bytes` at the file's position. Writes that overlap in time may land in any order.
    #[track_caller]
    pub fn write(&self, lp: &mut Loop, bytes: impl Into<Bytes>, done: impl Callback<io::Result<()>>) -> OpId {
        self.clone().write_all(lp, None, bytes.into(), Stored::new(done))
    }

    /// The kernel would read the largest offset as "the file's position".
    fn checked(offset: u64) -> io::Result<u64> {
        i64::try_from(offset).map(|_| offset).map_err(|_| io::Error::from_raw_os_error(libc::EINVAL))
    }

    /// Waits until what was written is on the disk.
    #[track_caller]
    pub fn sync(&self, lp: &mut Loop, done: impl Callback<io::Result<()>>) -> OpId {
        let path = Arc::clone(&self.path);
        lp.start(Op::Sync { file: self.fd.clone() }, move |lp, completion| {
            done(lp, completion.result.map(drop).map_err(|error| failed("sync", &path, error)));
        })
    }

    /// Looks up the size, the times and the kind of the file.
    #[track_caller]
    pub fn metadata(&self, lp: &mut Loop, done: impl Callback<io::Result<std::fs::Metadata>>) -> OpId {
        let fd = self.fd.clone();
        offload(
            lp,
            "look at",
            &self.path,
            move |_| std::fs::File::from(fd.as_fd().try_clone_to_owned()?).metadata(),
            done,
        )
    }

    /// The file as it is now, to be the body of a response.
    #[track_caller]
    pub fn contents(&self, lp: &mut Loop, done: impl Callback<io::Result<Contents>>) -> OpId {
        let Self { fd, path } = self.clone();
        let disk = Disk::common(lp);
        disk.clone().run(
            lp,
            async |io| Version::of(&io, fd).await,
            move |lp, version| match version.flatten() {
                Ok(version) => done(lp, Ok(Contents::new(version, disk))),
                Err(error) => done(lp, Err(failed("read", &path, error))),
            },
        )
    }

    /// The rest of the file, from its position, as a stream.
    pub fn into_reader(self) -> Reader {
        Reader::new(Rc::new(Chunks { file: self, pending: Cell::new(None) }), None)
    }

    /// A stream that writes at the file's position. Finishing it does not sync.
    pub fn into_writer(self) -> Writer {
        Writer::new(Rc::new(Chunks { file: self, pending: Cell::new(None) }))
    }

    fn read(
        self,
        lp: &mut Loop,
        offset: Option<u64>,
        length: usize,
        done: Stored<io::Result<Bytes>>,
    ) -> OpId {
        let op = Op::Read {
            file: self.fd.clone(),
            offset: offset.unwrap_or(AT_POSITION),
            buffer: Vec::with_capacity(length),
        };
        lp.start(op, move |lp, Completion { result, payload, .. }| match (result, payload) {
            (Err(error), _) => done.call(lp, Err(failed("read", &self.path, error))),
            (_, Payload::Buffer(mut bytes)) => {
                bytes.shrink_to_fit();
                done.call(lp, Ok(bytes.into()));
            }
            _ => unreachable!("a read brings its buffer"),
        })
    }

    fn write_all(
        self,
        lp: &mut Loop,
        offset: Option<u64>,
        bytes: Bytes,
        done: Stored<io::Result<()>>,
    ) -> OpId {
        let steps = Steps::new(lp);
        Box::new(Writing { file: self, offset, steps: steps.clone(), done }).write(lp, bytes);
        steps.id
    }

    fn poll(&self, until: Readiness) -> Op {
        Op::Poll { fd: self.fd.clone(), until, repeat: false }
    }
}

struct Writing {
    file: File,
    offset: Option<u64>,
    steps: Steps,
    done: Stored<io::Result<()>>,
}

impl Writing {
    fn write(self: Box<Self>, lp: &mut Loop, bytes: Bytes) {
        if !lp.is_pending(self.steps.id) {
            return self.end(lp, Err(cancelled()));
        }
        let op = Op::Write {
            file: self.file.fd.clone(),
            offset: self.offset.unwrap_or(AT_POSITION),
            bytes: Box::new(bytes),
        };
        self.steps.clone().await_step(lp.start(op, |lp, completion| self.written(lp, completion)));
    }

    fn written(mut self: Box<Self>, lp: &mut Loop, completion: Completion) {
        let Payload::Rest(rest) = completion.payload else { unreachable!("a write brings what is left") };
        match completion.result {
            Ok(_) if rest.is_empty() => self.end(lp, Ok(())),
            Ok(0) => self.end(lp, Err(io::ErrorKind::WriteZero.into())),
            Ok(count) => {
                self.offset = self.offset.map(|offset| offset + count as u64);
                self.write(lp, rest);
            }
            // A pipe or a terminal that another process has made non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && lp.is_pending(self.steps.id) => {
                let poll = self.file.poll(Readiness::Writable);
                self.steps.clone().await_step(lp.start(poll, |lp, _| self.write(lp, rest)));
            }
            Err(error) => self.end(lp, Err(error)),
        }
    }

    fn end(self, lp: &mut Loop, outcome: io::Result<()>) {
        lp.settle(self.steps.id);
        self.done.call(lp, outcome.map_err(|error| failed("write", &self.file.path, error)));
    }
}

impl Sink for Chunks {
    fn push(self: Rc<Self>, lp: &mut Loop, chunk: Bytes, done: Stored<io::Result<()>>) {
        self.pending.set(Some(self.file.clone().write_all(lp, None, chunk, done)));
    }

    fn finish(self: Rc<Self>, lp: &mut Loop, done: Stored<io::Result<()>>) {
        done.call_soon(lp, Ok(()));
    }

    fn abort(self: Rc<Self>) {
        self.abandon();
    }
}

/// A file as a stream, in either direction.
struct Chunks {
    file: File,
    /// A terminal or a pipe may never complete it.
    pending: Cell<Option<OpId>>,
}

impl Source for Chunks {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        let this = Rc::clone(&self);
        let read = move |lp: &mut Loop, chunk: io::Result<Bytes>| match chunk {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let (poll, again) = (this.file.poll(Readiness::Readable), Rc::clone(&this));
                this.pending.set(Some(lp.start(poll, |lp, polled| match polled.result {
                    Ok(_) => again.pull(lp, done),
                    Err(error) => done.call(lp, Err(error)),
                })));
            }
            chunk => {
                this.pending.set(None);
                done.call(lp, chunk.map(|chunk| Some(chunk).filter(|chunk| !chunk.is_empty())));
            }
        };
        self.pending.set(Some(self.file.clone().read(lp, None, CHUNK_BYTES, Stored::new(read))));
    }

    fn cancel(self: Rc<Self>, lp: &mut Loop) {
        self.pending.get().map(|read| lp.cancel(read));
    }

    fn abandon(self: Rc<Self>) {
        if self.pending.get().is_some() {
            crate::reactor::later(|lp| self.cancel(lp));
        }
    }
}
