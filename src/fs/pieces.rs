//! A range of a file as a stream, which fails rather than end as a mix of two versions.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use twox_hash::XxHash3_128;

use super::disk::{Disk, Io};
use super::version::{Change, Version, changed};
use crate::reactor::{Loop, OpId, Stored};
use crate::stream::{Pulled, Source};

pub(super) const MAX_PIECE_BYTES: usize = 256 << 10;
const MIN_PIECE_BYTES: usize = 4 << 10;
/// A piece of this size is read whatever the budget says, so that every transfer goes on.
const TIGHT_PIECE_BYTES: usize = 16 << 10;

pub(super) struct Pieces {
    disk: Disk,
    /// Away while a job has it, and gone at the end.
    transfer: Cell<Option<Transfer>>,
    has_failed: Cell<bool>,
    room: Cell<usize>,
    job: Cell<Option<OpId>>,
}

struct Transfer {
    version: Version,
    range: Range<u64>,
    next: u64,
    may_grow: bool,
    /// A hash of the pieces so far.
    sent: Option<Box<XxHash3_128>>,
}

impl Pieces {
    pub fn new(version: Version, range: Range<u64>, disk: Disk, may_grow: bool) -> Self {
        let transfer = Transfer { version, next: range.start, range, may_grow, sent: None };
        Self {
            disk,
            transfer: Cell::new(Some(transfer)),
            has_failed: Cell::new(false),
            room: Cell::new(MAX_PIECE_BYTES),
            job: Cell::new(None),
        }
    }
}

impl Source for Pieces {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        if self.has_failed.get() {
            return done.call_soon(lp, Err(io::Error::other("an earlier read of the file failed")));
        }
        let Some(mut transfer) = self.transfer.take().filter(|transfer| transfer.next < transfer.range.end)
        else {
            return done.call_soon(lp, Ok(None));
        };
        let wanted = (transfer.range.end - transfer.next).min(self.room.get() as u64) as usize;
        let budget = self.disk.budget().cloned();
        let read = async move |io: Io| {
            let lease = budget.as_ref().and_then(|budget| budget.lease(wanted));
            let has_room = lease.is_some() || budget.is_none();
            let piece =
                transfer.read(&io, if has_room { wanted } else { wanted.min(TIGHT_PIECE_BYTES) }).await?;
            let piece = match lease {
                Some(lease) => lease.hold(piece),
                None => Bytes::from(piece),
            };
            // At the end the file closes here, which saves another hand-off.
            io::Result::Ok((piece, (transfer.next < transfer.range.end).then_some(transfer)))
        };
        let this = Rc::clone(&self);
        let job = self.disk.run(lp, read, move |lp, read| {
            this.job.set(None);
            let piece = read.flatten().map(|(piece, rest)| {
                this.transfer.set(rest);
                Some(piece)
            });
            this.has_failed.set(piece.is_err());
            done.call(lp, piece);
        });
        self.job.set(Some(job));
    }

    fn set_room(&self, bytes: usize) {
        self.room.set(bytes.clamp(MIN_PIECE_BYTES, MAX_PIECE_BYTES));
    }

    fn reads_a_disk(&self) -> bool {
        true
    }

    fn cancel(self: Rc<Self>, lp: &mut Loop) {
        if let Some(job) = self.job.get() {
            lp.cancel(job);
        }
    }

    fn abandon(self: Rc<Self>) {
        if self.job.get().is_some() {
            crate::reactor::later(|lp| self.cancel(lp));
        }
    }
}

impl Transfer {
    /// Reads the next piece. If the file has grown, the last one comes only if all the pieces are in it still.
    async fn read(&mut self, io: &Io, length: usize) -> io::Result<Vec<u8>> {
        let end = self.next + length as u64;
        let is_last = end == self.range.end;
        if self.next == self.range.start && !is_last {
            self.version.take_samples(io, true).await?;
        }
        let piece = self.version.read(io, self.next..end).await?;
        self.next = end;
        let must_compare = match self.version.change(io).await? {
            Change::None => self.version.may_be_half_written(),
            Change::Grown if self.may_grow => true,
            Change::Grown | Change::Rewritten => return Err(changed()),
        };
        if !is_last || must_compare {
            let sent = self.sent.get_or_insert_default();
            sent.write(&piece);
            if is_last {
                let is_whole = self.version.has_same_tail(io).await?
                    && self.version.hash(io, self.range.clone()).await? == sent.finish_128();
                is_whole.ok_or_else(changed)?;
            }
        }
        Ok(piece)
    }
}
