//! What stands behind a [`Reader`](super::Reader).

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use crate::proto::headers::Headers;
use crate::reactor::{Loop, Stored};

/// The next chunk, which is not empty, or `None` at the end.
pub type Pulled = io::Result<Option<Bytes>>;

/// A producer of chunks, which [`Reader::new`](super::Reader::new) makes a stream of. Only `pull` is required.
pub trait Source {
    /// Gives `done` the next chunk, but not inside this call. It is called again only after `done` has run.
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>);

    /// Takes all that is left, if that has come already, in one piece and without trailers.
    fn take_whole(&self) -> Option<Bytes> {
        None
    }

    /// Takes the fields that followed the last chunk.
    fn take_trailers(&self) -> Option<Headers> {
        None
    }

    /// Notes how many bytes the consumer can take now, so that the source makes or fetches little more.
    /// A source that is pulled must yield something, however small the room is.
    fn set_room(&self, _bytes: usize) {}

    /// Whether a pull waits only for a disk. A server then cuts the response if one takes too long.
    fn reads_a_disk(&self) -> bool {
        false
    }

    /// Whether the bytes are a request's, so that the client may be told what is wrong with them.
    fn is_request_body(&self) -> bool {
        false
    }

    /// Has `wake` called if the source fails while chunks are unread, which a consumer that is stuck would miss.
    fn on_failure(&self, _wake: Stored<io::Error>) {}

    /// Makes a pull that is pending end soon, if it could wait for ever.
    fn cancel(self: Rc<Self>, _: &mut Loop) {}

    /// Notes that the reader was dropped. A pull that is pending need not complete.
    fn abandon(self: Rc<Self>) {}
}

/// A source of bytes that are all in memory.
pub(super) struct Whole(pub Cell<Bytes>);

impl Source for Whole {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        let bytes = self.0.take();
        done.call_soon(lp, Ok((!bytes.is_empty()).then_some(bytes)));
    }

    fn take_whole(&self) -> Option<Bytes> {
        Some(self.0.take())
    }
}
