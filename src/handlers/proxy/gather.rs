//! The gathering of a request's body of unknown length: in memory, and past that in a spool's file.
//!
//! WSGI and CGI applications read a body that has no `Content-Length` as empty, and answer as if all were well.

use std::io;

use super::spool::{NoRoom, Share, Spool};
use crate::fs::File;
use crate::http::{Body, Headers, Response, StatusCode};
use crate::stream::{Reader, Reservation, Trailers};
use crate::{Bytes, Callback, Loop, Notice, Stored};

/// What one body holds in memory, if the process's budget has room for that.
const MEMORY_BYTES: usize = 256 << 10;

/// A whole body, whose length is known.
pub(super) struct Gathered {
    pub body: Body,
    pub trailers: Option<Headers>,
}

pub(super) enum Refusal {
    Unreadable(io::Error),
    NoRoom(NoRoom),
    Disk(io::Error),
}

impl Refusal {
    pub fn send(self, lp: &mut Loop, response: Response) {
        static FULL: Notice = Notice::new();
        static DISK: Notice = Notice::new();
        match self {
            Self::Unreadable(error) => return response.send_failure(lp, &error),
            Self::NoRoom(NoRoom::Ever(bytes)) => {
                let cause = format_args!("a body without a Content-Length may have {bytes} bytes");
                return response.send_error(lp, StatusCode::PAYLOAD_TOO_LARGE, cause);
            }
            Self::NoRoom(NoRoom::Now) if FULL.is_due() => {
                tracing::warn!("answering 503 to large bodies of unknown length while the spool is full");
            }
            Self::Disk(error) if DISK.is_due() => {
                tracing::error!(
                    "answering 503 to large bodies of unknown length, since the spool fails: {error}"
                );
            }
            Self::NoRoom(NoRoom::Now) | Self::Disk(_) => {}
        }
        response.header("Retry-After", "1").send_status(lp, StatusCode::SERVICE_UNAVAILABLE);
    }
}

/// Reads all of `body`.
pub(super) fn gather(
    lp: &mut Loop,
    body: Reader,
    spool: &Spool,
    done: impl Callback<Result<Gathered, Refusal>>,
) {
    let gathering = Gathering {
        trailers: body.trailers(),
        held: Held::default(),
        file: None,
        share: Share::new(spool.clone()),
        done: Stored::new(done),
    };
    Box::new(gathering).proceed(lp, Some(body));
}

/// Nothing is read while the disk is being waited for, so a slow one slows the client.
struct Gathering {
    trailers: Trailers,
    /// What follows the bytes in the file.
    held: Held,
    file: Option<File>,
    share: Share,
    done: Stored<Result<Gathered, Refusal>>,
}

/// Bytes that count against the process's budget for as long as they last.
#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    reservation: Reservation,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Held {
    /// Adds `chunk`, and returns whether all can stay in memory.
    fn push(&mut self, chunk: &[u8]) -> bool {
        self.bytes.extend_from_slice(chunk);
        let growth = self.bytes.capacity() - self.reservation.bytes();
        let fits = self.bytes.len() <= MEMORY_BYTES && self.reservation.try_grow(growth);
        self.reservation.resize(self.bytes.capacity());
        fits
    }

    fn take(&mut self) -> Bytes {
        Bytes::from_owner(std::mem::take(self))
    }
}

impl Gathering {
    /// Reads on. Here and below, `rest` is `None` once the body has ended.
    fn proceed(mut self: Box<Self>, lp: &mut Loop, rest: Option<Reader>) {
        if let Some(rest) = rest {
            return rest.read(lp, |lp, read| self.received(lp, read));
        }
        let body = match self.file.take() {
            Some(file) => self.share.into_reader(file).into(),
            None => self.held.take().into(),
        };
        self.done.call(lp, Ok(Gathered { body, trailers: self.trailers.take() }));
    }

    fn received(mut self: Box<Self>, lp: &mut Loop, read: io::Result<Option<(Bytes, Reader)>>) {
        match read {
            Ok(Some((chunk, rest))) => match self.held.push(&chunk) {
                true => self.proceed(lp, Some(rest)),
                false => self.spill(lp, Some(rest)),
            },
            Ok(None) if self.file.is_some() && !self.held.bytes.is_empty() => self.spill(lp, None),
            Ok(None) => self.proceed(lp, None),
            Err(error) => self.done.call(lp, Err(Refusal::Unreadable(error))),
        }
    }

    /// Moves what is held to the file.
    fn spill(mut self: Box<Self>, lp: &mut Loop, rest: Option<Reader>) {
        let offset = self.share.bytes();
        if let Err(no_room) = self.share.grow(self.held.bytes.len() as u64) {
            return self.done.call(lp, Err(Refusal::NoRoom(no_room)));
        }
        match self.file.clone() {
            Some(file) => self.write(lp, Ok(file), offset, rest),
            None => self.share.spool().clone().create(lp, move |lp, file| self.write(lp, file, offset, rest)),
        }
    }

    fn write(mut self: Box<Self>, lp: &mut Loop, file: io::Result<File>, offset: u64, rest: Option<Reader>) {
        let file = match file {
            Ok(file) => self.file.insert(file).clone(),
            Err(error) => return self.done.call(lp, Err(Refusal::Disk(error))),
        };
        file.write_at(lp, offset, self.held.take(), |lp, written| match written {
            Ok(()) => self.proceed(lp, rest),
            Err(error) => self.done.call(lp, Err(Refusal::Disk(error))),
        });
    }
}
