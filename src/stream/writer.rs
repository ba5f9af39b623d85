//! The writing end of a stream.

use std::io;
use std::rc::Rc;

use bytes::Bytes;

use crate::proto::headers::Headers;
use crate::reactor::{Callback, Loop, Stored};

/// A consumer of chunks, which [`Writer::new`] makes a stream of.
///
/// Each call is made only after the last one's `done` has run, which it must not do inside the call.
pub trait Sink {
    /// Takes `chunk`, and calls `done` when there is room for more.
    fn push(self: Rc<Self>, lp: &mut Loop, chunk: Bytes, done: Stored<io::Result<()>>);

    /// Takes the fields that follow the last chunk, just before `finish`. Only a body has a place for them.
    fn set_trailers(&self, _trailers: Headers) {}

    /// Ends the stream cleanly.
    fn finish(self: Rc<Self>, lp: &mut Loop, done: Stored<io::Result<()>>);

    /// Notes that the writer was dropped unfinished, or given up. A call that is pending need not complete.
    fn abort(self: Rc<Self>) {}
}

/// A stream of bytes to write.
///
/// Only [`finish`](Self::finish) ends it cleanly. If it is dropped instead, the other side gets an
/// error, and so cannot take part of the stream for the whole.
pub struct Writer(Option<Rc<dyn Sink>>);

impl Writer {
    /// Makes a stream that `sink` consumes.
    pub fn new(sink: Rc<dyn Sink>) -> Self {
        Self(Some(sink))
    }

    /// A way to abort it while a write has it.
    pub(super) fn sink(&self) -> std::rc::Weak<dyn Sink> {
        Rc::downgrade(self.0.as_ref().expect("taken only by `finish`"))
    }

    /// Writes `chunk`, and gives the writer back when there is room for more.
    #[track_caller]
    pub fn write(self, lp: &mut Loop, chunk: impl Into<Bytes>, done: impl Callback<io::Result<Writer>>) {
        let sink = Rc::clone(self.0.as_ref().expect("taken only by `finish`"));
        sink.push(
            lp,
            chunk.into(),
            Stored::new(|lp, pushed: io::Result<()>| done(lp, pushed.map(|()| self))),
        );
    }

    /// Ends the stream.
    #[track_caller]
    pub fn finish(mut self, lp: &mut Loop, done: impl Callback<io::Result<()>>) {
        self.0.take().expect("taken only here").finish(lp, Stored::new(done));
    }

    /// Ends the stream with trailer fields, which reach the other side if it is the body of a message.
    #[track_caller]
    pub fn finish_with(self, lp: &mut Loop, trailers: Headers, done: impl Callback<io::Result<()>>) {
        if let Some(sink) = &self.0 {
            sink.set_trailers(trailers);
        }
        self.finish(lp, done);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(sink) = self.0.take() {
            sink.abort();
        }
    }
}
