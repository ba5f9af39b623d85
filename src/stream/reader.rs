//! The reading end of a stream, and the usual ways to consume one.

use std::io;
use std::panic::Location;
use std::rc::Rc;

use bytes::Bytes;
use http::StatusCode;

use super::source::{Pulled, Source, Whole};
use crate::error::{RequestError, cancelled};
use crate::proto::headers::Headers;
use crate::reactor::{Callback, Loop, OpId, Site, Stored};

/// A stream of bytes to read: a body, a file, a socket. Dropping it tells the source to stop.
pub struct Reader {
    pub(super) source: Rc<dyn Source>,
    length: Option<u64>,
}

impl Reader {
    /// Makes a stream of what `source` yields, which is `length` bytes if that is known.
    pub fn new(source: Rc<dyn Source>, length: Option<u64>) -> Self {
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

    /// Takes all of the stream, if that has come already, in one piece and without trailers.
    pub fn take_whole(&self) -> Option<Bytes> {
        self.source.take_whole()
    }

    /// Tells the source how many bytes can be taken now, so that it fetches little more than that.
    pub fn set_room(&self, bytes: usize) {
        self.source.set_room(bytes);
    }

    /// Whether the stream waits only for a disk.
    pub fn reads_a_disk(&self) -> bool {
        self.source.reads_a_disk()
    }

    /// Reads without giving up the reader, for an owner that may have to drop it in mid-read. It must not
    /// be called again before `done` has run.
    #[track_caller]
    pub fn pull(&self, lp: &mut Loop, done: impl Callback<Pulled>) {
        self.source().pull(lp, Stored::new(done));
    }

    pub(crate) fn source(&self) -> Rc<dyn Source> {
        Rc::clone(&self.source)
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
        let is_request_body = self.source.is_request_body();
        let too_large = move || {
            let problem = format!("the body is over {limit} bytes");
            if is_request_body {
                return RequestError::new(StatusCode::PAYLOAD_TOO_LARGE, problem).into();
            }
            io::Error::new(io::ErrorKind::FileTooLarge, problem)
        };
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
        let length = bytes.len() as u64;
        Self::new(Rc::new(Whole(bytes.into())), Some(length))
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
