//! Copying one stream to another.

use std::cell::Cell;
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;

use super::reader::Reader;
use super::source::Source;
use super::writer::{Sink, Writer};
use crate::error::cancelled;
use crate::reactor::{Callback, Loop, OpId, Stored};

/// How long a writer is given to take what a reader had brought before it failed.
const GRACE: Duration = Duration::from_secs(1);

impl Reader {
    /// Copies the stream and its trailers to `writer` at the writer's pace, finishes that, and reports the
    /// bytes copied. If either side fails, the other is dropped.
    #[track_caller]
    pub fn pipe(self, lp: &mut Loop, writer: Writer, done: impl Callback<io::Result<u64>>) -> OpId {
        let pipe = Rc::new(Pipe {
            source: Rc::downgrade(&self.source),
            sink: writer.sink(),
            copied: Cell::new(0),
            done: Cell::new(None),
        });
        let on_cancel = Rc::clone(&pipe);
        let id = lp.cancellable(move |lp| on_cancel.break_off(lp, cancelled()));
        pipe.done.set(Some((id, Stored::new(done))));
        let on_failure = Rc::downgrade(&pipe);
        self.source.on_failure(Stored::new(move |lp, cause| Pipe::break_off_soon(on_failure, lp, cause)));
        pipe.read(lp, self, writer, id);
        id
    }
}

struct Pipe {
    source: Weak<dyn Source>,
    sink: Weak<dyn Sink>,
    copied: Cell<u64>,
    done: Cell<Option<(OpId, Stored<io::Result<u64>>)>>,
}

impl Pipe {
    fn read(self: Rc<Self>, lp: &mut Loop, reader: Reader, writer: Writer, id: OpId) {
        reader.source().pull(
            lp,
            Stored::new(move |lp, pulled| match pulled {
                _ if !lp.is_pending(id) => {}
                Ok(Some(chunk)) => self.write(lp, chunk, reader, writer, id),
                Ok(None) => {
                    let trailers = reader.trailers().take().unwrap_or_default();
                    writer.finish_with(lp, trailers, move |lp, finished| self.end(lp, finished));
                }
                Err(error) => self.end(lp, Err(error)),
            }),
        );
    }

    fn write(self: Rc<Self>, lp: &mut Loop, chunk: Bytes, reader: Reader, writer: Writer, id: OpId) {
        self.copied.update(|copied| copied + chunk.len() as u64);
        writer.write(lp, chunk, move |lp, written| match written {
            _ if !lp.is_pending(id) => {}
            Ok(writer) => self.read(lp, reader, writer, id),
            Err(error) => self.end(lp, Err(error)),
        });
    }

    /// A writer that is stuck would keep the pipe from ever coming to the reader's failure.
    fn break_off_soon(this: Weak<Self>, lp: &mut Loop, cause: io::Error) {
        let timer = lp.set_timeout(GRACE, move |lp| {
            if let Some(this) = this.upgrade() {
                this.break_off(lp, cause);
            }
        });
        lp.unref_timer(timer);
    }

    fn break_off(&self, lp: &mut Loop, cause: io::Error) {
        if let Some(source) = self.source.upgrade() {
            source.cancel(lp);
        }
        if let Some(sink) = self.sink.upgrade() {
            sink.abort();
        }
        self.end(lp, Err(cause));
    }

    fn end(&self, lp: &mut Loop, outcome: io::Result<()>) {
        if let Some((id, done)) = self.done.take() {
            lp.settle(id);
            done.call(lp, outcome.map(|()| self.copied.get()));
        }
    }
}
