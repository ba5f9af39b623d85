//! A reader that is fed from the other side: by a protocol as bytes arrive, or by a [`Writer`].
//!
//! Neither side ever calls the other directly, so both can be used in the middle of anything.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::{Pulled, Reader, Sink, Source, Writer};
use crate::proto::headers::Headers;
use crate::reactor::{Loop, Stored, later};

/// A feed with this much unread asks for no more.
const FULL_BYTES: usize = 128 << 10;

/// What a chunk counts for beyond its length, so that tiny ones fill the feed too.
const CHUNK_OVERHEAD_BYTES: usize = 128;

/// A stream within one loop: what is written to one end is read from the other.
///
/// To stream a response or a request, send the reader as its body and keep the writer.
pub fn channel() -> (Writer, Reader) {
    let (feed, reader) = feed(None);
    (Writer::new(Rc::new(feed)), reader)
}

pub(crate) fn feed(length: Option<u64>) -> (Feed, Reader) {
    let shared = Rc::new(Shared::default());
    (Feed(Rc::clone(&shared)), Reader::new(shared, length))
}

/// The producer's end. Dropping it before [`Feed::end`] is an error for the reader.
pub(crate) struct Feed(Rc<Shared>);

#[derive(Default)]
struct Shared(RefCell<State>);

#[derive(Default)]
struct State {
    chunks: VecDeque<Bytes>,
    weight: usize,
    ended: bool,
    failure: Option<io::Error>,
    trailers: Option<Box<Headers>>,
    abandoned: bool,
    asked: bool,
    consumer: Option<Stored<Pulled>>,
    producer: Option<Stored<()>>,
    /// The producer waits for room, and not just to hear that the reader has gone.
    awaits_room: bool,
}

impl Feed {
    pub fn push(&self, chunk: Bytes) {
        let mut state = self.0.0.borrow_mut();
        if !chunk.is_empty() && !state.abandoned && !state.ended {
            state.weight += chunk.len() + CHUNK_OVERHEAD_BYTES;
            state.chunks.push_back(chunk);
            drop(state);
            self.0.deliver();
        }
    }

    /// The reader sees `result` after the chunks that are queued. Only the first call counts.
    pub fn end(&self, result: io::Result<()>) {
        self.0.end(result);
        let _producer = self.0.0.borrow_mut().producer.take();
    }

    /// Ends it cleanly.
    pub fn end_with(&self, trailers: Option<Headers>) {
        if let Some(trailers) = trailers {
            self.0.0.borrow_mut().trailers = Some(Box::new(trailers));
        }
        self.end(Ok(()));
    }

    pub fn is_full(&self) -> bool {
        self.0.0.borrow().weight >= FULL_BYTES
    }

    /// The reader was dropped.
    pub fn is_abandoned(&self) -> bool {
        self.0.0.borrow().abandoned
    }

    /// The reader has been read from.
    pub fn was_asked(&self) -> bool {
        self.0.0.borrow().asked
    }

    /// Calls `wake` once: when the reader next reads and leaves room, or is dropped.
    #[track_caller]
    pub fn on_demand(&self, wake: impl FnOnce(&mut Loop) + 'static) {
        self.on_abandon(wake);
        self.0.0.borrow_mut().awaits_room = true;
    }

    /// Calls `wake` if the reader is dropped from now on. Replaces [`Self::on_demand`].
    #[track_caller]
    pub fn on_abandon(&self, wake: impl FnOnce(&mut Loop) + 'static) {
        let mut state = self.0.0.borrow_mut();
        state.awaits_room = false;
        let _earlier = state.producer.replace(Stored::new(|lp, ()| wake(lp)));
        drop(state);
    }

    fn break_off(&self) {
        if !self.0.0.borrow().ended {
            self.end(Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the stream was dropped before its end",
            )));
        }
    }

    fn outcome(&self) -> io::Result<()> {
        if self.is_abandoned() {
            Err(io::Error::new(io::ErrorKind::BrokenPipe, "the reader has gone"))
        } else {
            Ok(())
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.break_off();
    }
}

// Nothing here is borrowed while a callback is handed to `later`, which may drop it, and the reader or
// the feed with it.
impl Shared {
    fn end(&self, result: io::Result<()>) {
        let mut state = self.0.borrow_mut();
        if !std::mem::replace(&mut state.ended, true) {
            state.failure = result.err();
        }
        drop(state);
        self.deliver();
    }

    fn deliver(&self) {
        let mut state = self.0.borrow_mut();
        let ready = state.ended || !state.chunks.is_empty();
        let Some(consumer) = state.consumer.take_if(|_| ready) else { return };
        let pulled = match state.chunks.pop_front() {
            Some(chunk) => {
                state.weight -= chunk.len() + CHUNK_OVERHEAD_BYTES;
                Ok(Some(chunk))
            }
            None => state.failure.take().map_or(Ok(None), Err),
        };
        drop(state);
        later(|lp| consumer.call(lp, pulled));
    }

    fn wake_producer(&self) {
        let mut state = self.0.borrow_mut();
        let due = state.abandoned || (state.awaits_room && state.weight < FULL_BYTES);
        let Some(producer) = state.producer.take_if(|_| due) else { return };
        drop(state);
        later(|lp| producer.call(lp, ()));
    }
}

impl Source for Shared {
    fn pull(self: Rc<Self>, _: &mut Loop, done: Stored<Pulled>) {
        let mut state = self.0.borrow_mut();
        (state.asked, state.consumer) = (true, Some(done));
        drop(state);
        self.deliver();
        self.wake_producer();
    }

    fn take_whole(&self) -> Option<Bytes> {
        let mut state = self.0.borrow_mut();
        (state.ended && state.failure.is_none() && state.trailers.is_none() && state.chunks.len() <= 1)
            .then(|| state.chunks.pop_front().unwrap_or_default())
    }

    fn take_trailers(&self) -> Option<Headers> {
        self.0.borrow_mut().trailers.take().map(|trailers| *trailers)
    }

    fn cancel(self: Rc<Self>, _: &mut Loop) {
        self.end(Err(crate::error::cancelled()));
    }

    fn abandon(self: Rc<Self>) {
        let mut state = self.0.borrow_mut();
        (state.abandoned, state.weight) = (true, 0);
        state.chunks.clear();
        let _consumer = state.consumer.take();
        drop(state);
        self.wake_producer();
    }
}

impl Sink for Feed {
    fn push(self: Rc<Self>, lp: &mut Loop, chunk: Bytes, done: Stored<io::Result<()>>) {
        Feed::push(&self, chunk);
        if self.is_full() {
            let this = Rc::clone(&self);
            self.on_demand(move |lp| done.call(lp, this.outcome()));
        } else {
            done.call_soon(lp, self.outcome());
        }
    }

    fn finish(self: Rc<Self>, lp: &mut Loop, done: Stored<io::Result<()>>) {
        self.end(Ok(()));
        done.call_soon(lp, self.outcome());
    }

    fn abort(self: Rc<Self>) {
        self.break_off();
    }
}
