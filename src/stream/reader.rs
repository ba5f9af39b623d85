//! The reading end of a stream, and the usual ways to consume one.

use std::cell::Cell;
use std::io;
use std::panic::Location;
use std::rc::Rc;

use bytes::Bytes;

use super::{Writer, feed};
use crate::error::cancelled;
use crate::proto::headers::Headers;
use crate::reactor::{Callback, Loop, OpId, Site, Stored};

/// The next chunk, which is not empty, or `None` at the end.
pub(crate) type Pulled = io::Result<Option<Bytes>>;

pub(crate) trait Source {
    /// Called again only after `done` has run, which it must not do inside this call.
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>);

    /// All that is left, if that has come already and in one piece.
    fn take_whole(&self) -> Option<Bytes> {
        None
    }

    fn take_trailers(&self) -> Option<Headers> {
        None
    }

    /// Makes a pull that is pending end soon, if it could wait for ever.
    fn cancel(self: Rc<Self>, _: &mut Loop) {}

    /// The reader was dropped. A pull that is pending need not complete.
    fn abandon(self: Rc<Self>) {}
}

/// A stream of bytes to read: a body, a file, a socket. Dropping it tells the source to stop.
pub struct Reader {
    source: Rc<dyn Source>,
    length: Option<u64>,
}

impl Reader {
    pub(crate) fn new(source: Rc<dyn Source>, length: Option<u64>) -> Self {
        Self { source, length }
    }

    /// How many bytes the whole stream has, if that is known.
    pub fn length(&self) -> Option<u64> {
        self.length
    }

    /// Declares how many bytes the stream has, so that HTTP can announce it instead of sending chunks.
    pub fn with_length(mut self, length: u64) -> Self {
        self.length = Some(length);
        self
    }

    /// Where the trailer fields of an HTTP body are, once it has been read to its end. A reader that is
    /// sent on as a body takes them along.
    pub fn trailers(&self) -> Trailers {
        Trailers(Rc::clone(&self.source))
    }

    /// All of the stream, if that has come already, in one piece and without trailers.
    #[cfg(feature = "handlers")]
    pub(crate) fn take_whole(&self) -> Option<Bytes> {
        self.source.take_whole()
    }

    /// Reads without giving up the reader, for an owner that may have to drop it in mid-read.
    #[track_caller]
    pub(crate) fn pull(&self, lp: &mut Loop, done: impl Callback<Pulled>) {
        Rc::clone(&self.source).pull(lp, Stored::new(done));
    }

    /// Reads the next chunk, and gives the reader back with it. `None` is the end.
    #[track_caller]
    pub fn read(self, lp: &mut Loop, done: impl Callback<io::Result<Option<(Bytes, Reader)>>>) {
        let done = |lp: &mut Loop, pulled: Pulled, this| {
            done(lp, pulled.map(|chunk| chunk.map(|chunk| (chunk, this))))
        };
        Rc::clone(&self.source).pull(lp, Stored::new(|lp, pulled| done(lp, pulled, self)));
    }

    /// Calls `on_data` with `state` and each chunk. Nothing flows until [`Flowing::on_end`] is called.
    ///
    /// ```
    /// use ringloop::stream::Reader;
    ///
    /// ringloop::run(|lp| {
    ///     Reader::from("four")
    ///         .on_data(0, |_, total, chunk| *total += chunk.len())
    ///         .on_end(lp, |_, total| assert_eq!(total.unwrap(), 4));
    /// })?;
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn on_data<S: 'static>(
        self,
        state: S,
        mut on_data: impl FnMut(&mut Loop, &mut S, Bytes) + 'static,
    ) -> Flowing<S> {
        self.try_on_data(state, move |lp, state, chunk| {
            on_data(lp, state, chunk);
            Ok(())
        })
    }

    /// As [`on_data`](Self::on_data), but an error from the callback ends the stream with that error.
    #[track_caller]
    pub fn try_on_data<S: 'static>(
        self,
        state: S,
        on_data: impl FnMut(&mut Loop, &mut S, Bytes) -> io::Result<()> + 'static,
    ) -> Flowing<S> {
        Flowing { reader: self, state, on_data: Box::new(on_data), site: Location::caller() }
    }

    /// Reads the whole stream into memory. More than `limit` bytes is an error of the kind
    /// [`FileTooLarge`](io::ErrorKind::FileTooLarge), at once if the length is known.
    #[track_caller]
    pub fn collect(self, lp: &mut Loop, limit: usize, done: impl Callback<io::Result<Bytes>>) -> OpId {
        let too_large =
            move || io::Error::new(io::ErrorKind::FileTooLarge, format!("the body is over {limit} bytes"));
        if self.length.is_some_and(|length| length > limit as u64) {
            return lp.fail(too_large(), done);
        }
        if let Some(whole) = self.source.take_whole() {
            return lp.conclude(if whole.len() > limit { Err(too_large()) } else { Ok(whole) }, done);
        }
        let gather = move |_: &mut Loop, all: &mut Vec<u8>, chunk: Bytes| {
            (all.len() + chunk.len() <= limit).then(|| all.extend_from_slice(&chunk)).ok_or_else(too_large)
        };
        self.try_on_data(Vec::new(), gather).on_end(lp, |lp, all| done(lp, all.map(Into::into)))
    }

    /// Copies the stream to `writer` at the writer's pace, finishes that, and reports the bytes copied.
    /// If either side fails, the other is dropped.
    #[track_caller]
    pub fn pipe(self, lp: &mut Loop, writer: Writer, done: impl Callback<io::Result<u64>>) -> OpId {
        let pipe = Rc::new(Pipe { copied: Cell::new(0), done: Cell::new(None) });
        let (on_cancel, source, sink) = (Rc::clone(&pipe), Rc::downgrade(&self.source), writer.sink());
        let id = lp.cancellable(move |lp| {
            source.upgrade().into_iter().for_each(|source| source.cancel(lp));
            sink.upgrade().into_iter().for_each(|sink| sink.abort());
            on_cancel.end(lp, Err(cancelled()));
        });
        pipe.done.set(Some((id, Stored::new(done))));
        pipe.read(lp, self, writer, id);
        id
    }
}

/// The fields that may follow a body, from [`Reader::trailers`].
pub struct Trailers(Rc<dyn Source>);

impl Trailers {
    /// `None` before the end of the body, and if there were none.
    pub fn take(&self) -> Option<Headers> {
        self.0.take_trailers()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        Rc::clone(&self.source).abandon();
    }
}

impl<B: Into<Bytes>> From<B> for Reader {
    fn from(bytes: B) -> Self {
        let bytes = bytes.into();
        let (feed, reader) = feed(Some(bytes.len() as u64));
        feed.push(bytes);
        feed.end(Ok(()));
        reader
    }
}

type OnData<S> = Box<dyn FnMut(&mut Loop, &mut S, Bytes) -> io::Result<()>>;

/// A stream with a callback for its chunks, from [`Reader::on_data`].
#[must_use = "nothing flows until `on_end` is called"]
pub struct Flowing<S> {
    reader: Reader,
    state: S,
    on_data: OnData<S>,
    site: Site,
}

impl<S: 'static> Flowing<S> {
    /// Starts the flow. `done` gets the state back at the end of the stream, or an error if it is cancelled.
    #[track_caller]
    pub fn on_end(self, lp: &mut Loop, done: impl Callback<io::Result<S>>) -> OpId {
        let source = Rc::downgrade(&self.reader.source);
        let id = lp.cancellable(move |lp| _ = source.upgrade().map(|source| source.cancel(lp)));
        Self::flow(Box::new((self, Stored::new(done))), lp, id);
        id
    }

    fn flow(mut this: Box<(Self, Stored<io::Result<S>>)>, lp: &mut Loop, id: OpId) {
        let (source, site) = (Rc::clone(&this.0.reader.source), this.0.site);
        let step = move |lp: &mut Loop, pulled: Pulled| {
            let pulled = if lp.is_pending(id) { pulled } else { Err(cancelled()) };
            let Self { state, on_data, .. } = &mut this.0;
            match pulled.and_then(|chunk| chunk.map(|chunk| on_data(lp, state, chunk)).transpose()) {
                Ok(Some(())) => Self::flow(this, lp, id),
                ended => {
                    lp.settle(id);
                    let (flowing, done) = *this;
                    done.call(lp, ended.map(|_| flowing.state));
                }
            }
        };
        source.pull(lp, Stored::at(site, step));
    }
}

struct Pipe {
    copied: Cell<u64>,
    done: Cell<Option<(OpId, Stored<io::Result<u64>>)>>,
}

impl Pipe {
    fn read(self: Rc<Self>, lp: &mut Loop, reader: Reader, writer: Writer, id: OpId) {
        reader.read(lp, move |lp, read| match read {
            _ if !lp.is_pending(id) => {}
            Ok(Some((chunk, reader))) => self.write(lp, chunk, reader, writer, id),
            Ok(None) => writer.finish(lp, move |lp, finished| self.end(lp, finished)),
            Err(error) => self.end(lp, Err(error)),
        });
    }

    fn write(self: Rc<Self>, lp: &mut Loop, chunk: Bytes, reader: Reader, writer: Writer, id: OpId) {
        self.copied.update(|copied| copied + chunk.len() as u64);
        writer.write(lp, chunk, move |lp, written| match written {
            _ if !lp.is_pending(id) => {}
            Ok(writer) => self.read(lp, reader, writer, id),
            Err(error) => self.end(lp, Err(error)),
        });
    }

    fn end(&self, lp: &mut Loop, outcome: io::Result<()>) {
        if let Some((id, done)) = self.done.take() {
            lp.settle(id);
            done.call(lp, outcome.map(|()| self.copied.get()));
        }
    }
}
