//! Streams that are made of another, chunk by chunk.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::reader::Reader;
use super::source::{Pulled, Source};
use crate::proto::headers::Headers;
use crate::reactor::{Loop, Stored};

/// A codec for [`Reader::transform`], such as a compressor. It runs on the loop, so each call must be quick.
pub trait Transform: 'static {
    /// Takes the next chunk, and returns the output that is ready, which may be empty.
    fn push(&mut self, chunk: Bytes) -> io::Result<Bytes>;

    /// Returns the rest of the output, once the input has ended cleanly.
    fn finish(&mut self) -> io::Result<Bytes> {
        Ok(Bytes::new())
    }
}

impl Reader {
    /// Returns what `codec` makes of this stream. Trailers, failures, back-pressure and cancelling pass
    /// through it, and its length is unknown.
    pub fn transform(self, codec: impl Transform) -> Reader {
        Reader::new(Rc::new(Transformed { input: self, codec: RefCell::new(Some(codec)) }), None)
    }
}

struct Transformed<T> {
    input: Reader,
    /// `None` once it has finished.
    codec: RefCell<Option<T>>,
}

impl<T: Transform> Transformed<T> {
    fn convert(&self, input: Option<Bytes>) -> io::Result<Bytes> {
        let mut codec = self.codec.borrow_mut();
        match input {
            Some(chunk) => codec.as_mut().map_or(Ok(Bytes::new()), |codec| codec.push(chunk)),
            None => codec.take().map_or(Ok(Bytes::new()), |mut codec| codec.finish()),
        }
    }
}

impl<T: Transform> Source for Transformed<T> {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        if self.codec.borrow().is_none() {
            return done.call_soon(lp, Ok(None));
        }
        let this = Rc::clone(&self);
        self.input.pull(lp, move |lp, pulled| match pulled.and_then(|input| this.convert(input)) {
            Ok(output) if output.is_empty() => this.pull(lp, done),
            converted => done.call(lp, converted.map(Some)),
        });
    }

    fn take_trailers(&self) -> Option<Headers> {
        self.input.source.take_trailers()
    }

    fn set_room(&self, bytes: usize) {
        self.input.set_room(bytes);
    }

    fn reads_a_disk(&self) -> bool {
        self.input.reads_a_disk()
    }

    fn is_request_body(&self) -> bool {
        self.input.source.is_request_body()
    }

    fn on_failure(&self, wake: Stored<io::Error>) {
        self.input.source.on_failure(wake);
    }

    fn cancel(self: Rc<Self>, lp: &mut Loop) {
        Rc::clone(&self.input.source).cancel(lp);
    }

    // A pull that is pending holds this source, and so would keep the input from being dropped.
    fn abandon(self: Rc<Self>) {
        Rc::clone(&self.input.source).abandon();
    }
}
