//! A reader that is fed from the other side: by a protocol as bytes arrive, or by a [`Writer`].
//!
//! Neither side ever calls the other directly, so both can be used in the middle of anything.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};

use bytes::{Bytes, BytesMut};

use super::budget::{self, Reservation};
use super::reader::Reader;
use super::source::{Pulled, Source};
use super::writer::{Sink, Writer};
use crate::error::{cancelled, duplicate};
use crate::proto::headers::Headers;
use crate::reactor::{Loop, Stored, later};

/// A feed with this much unread asks for no more.
const FULL_BYTES: usize = 128 << 10;

/// A smaller chunk that has to wait behind another is copied together with its neighbours, since it would
/// take more memory than it counts for.
const SMALL_CHUNK_BYTES: usize = 1 << 10;

/// A stream within one loop: what is written to one end is read from the other.
///
/// To stream a response or a request, send the reader as its body and keep the writer.
pub fn channel() -> (Writer, Reader) {
    let (feed, reader) = feed(None);
    (Writer::new(Rc::new(feed)), reader)
}

/// A stream of `length` bytes, if that is known, for a producer that cannot wait for a callback between chunks.
pub fn feed(length: Option<u64>) -> (Feed, Reader) {
    let queue = Rc::new(Queue::default());
    (Feed(Rc::clone(&queue)), Reader::new(queue, length))
}

/// The producer's end of a [`feed`]. It is to pause while that [is full](Self::is_full), and what is unread
/// counts against the [budget](super::set_budget). Dropping it before [`Feed::end`] is an error for the reader.
pub struct Feed(Rc<Queue>);

/// A view of how much of a feed is unread, which outlasts its producer.
pub(crate) struct Gauge(Weak<Queue>);

impl Gauge {
    pub fn unread_bytes(&self) -> usize {
        self.0.upgrade().map_or(0, |queue| queue.0.borrow().unread.bytes())
    }
}

#[derive(Default)]
struct Queue(RefCell<State>);

#[derive(Default)]
struct State {
    chunks: VecDeque<Bytes>,
    /// Small chunks that come after `chunks`.
    gathered: BytesMut,
    unread: Reservation,
    /// What the consumer last said that it can take.
    room_bytes: Option<usize>,
    ended: bool,
    failure: Option<io::Error>,
    trailers: Option<Box<Headers>>,
    abandoned: bool,
    asked: bool,
    is_request_body: bool,
    consumer: Option<Stored<Pulled>>,
    watcher: Option<Box<Stored<io::Error>>>,
    producer: Option<Stored<()>>,
    /// The producer waits for room, and not just to hear that the reader has gone.
    awaits_room: bool,
}

impl State {
    fn push(&mut self, chunk: Bytes) {
        let waits = self.unread.bytes() > 0;
        self.unread.resize(self.unread.bytes() + chunk.len());
        let is_gathered = waits && chunk.len() < SMALL_CHUNK_BYTES;
        if is_gathered {
            self.gathered.extend_from_slice(&chunk);
        }
        if !self.gathered.is_empty() && (!is_gathered || self.gathered.len() >= 16 * SMALL_CHUNK_BYTES) {
            self.chunks.push_back(std::mem::take(&mut self.gathered).freeze());
        }
        if !is_gathered {
            self.chunks.push_back(chunk);
        }
    }

    fn pop(&mut self) -> Bytes {
        let chunk = self.chunks.pop_front().unwrap_or_else(|| std::mem::take(&mut self.gathered).freeze());
        self.unread.resize(self.unread.bytes() - chunk.len());
        chunk
    }

    fn capacity(&self) -> usize {
        if budget::is_tight() { 1 } else { self.room_bytes.unwrap_or(FULL_BYTES).clamp(1, FULL_BYTES) }
    }

    fn is_full(&self) -> bool {
        self.unread.bytes() >= self.capacity()
    }
}

impl Feed {
    /// Adds a chunk, full or not.
    pub fn push(&self, chunk: Bytes) {
        let mut state = self.0.0.borrow_mut();
        if !chunk.is_empty() && !state.abandoned && !state.ended {
            state.push(chunk);
            drop(state);
            self.0.deliver();
        }
    }

    /// Ends the stream. The reader sees `result` after the chunks that are queued. Only the first call counts.
    pub fn end(&self, result: io::Result<()>) {
        self.0.end(result);
        let _producer = self.0.0.borrow_mut().producer.take();
    }

    /// Ends the stream cleanly.
    pub fn end_with(&self, trailers: Option<Headers>) {
        if let Some(trailers) = trailers {
            self.set_trailers(trailers);
        }
        self.end(Ok(()));
    }

    /// Whether the reader is so far behind that no more should be fetched.
    pub fn is_full(&self) -> bool {
        self.0.0.borrow().is_full()
    }

    /// Returns how many bytes it takes to make the feed full when it is empty.
    pub fn capacity(&self) -> usize {
        self.0.0.borrow().capacity()
    }

    /// Returns how many bytes wait for the reader.
    pub fn unread_bytes(&self) -> usize {
        self.0.0.borrow().unread.bytes()
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge(Rc::downgrade(&self.0))
    }

    /// Whether the next chunk would be passed on at once.
    pub(crate) fn is_awaited(&self) -> bool {
        self.0.0.borrow().consumer.is_some()
    }

    pub(crate) fn mark_as_request_body(&self) {
        self.0.0.borrow_mut().is_request_body = true;
    }

    /// Whether the reader was dropped.
    pub fn is_abandoned(&self) -> bool {
        self.0.0.borrow().abandoned
    }

    /// Whether the reader has been read from.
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
impl Queue {
    fn end(&self, result: io::Result<()>) {
        let mut state = self.0.borrow_mut();
        if std::mem::replace(&mut state.ended, true) {
            return;
        }
        state.failure = result.err();
        let watcher = state.watcher.take();
        let unnoticed = state.failure.as_ref().filter(|_| state.consumer.is_none()).map(duplicate);
        drop(state);
        if let (Some(watcher), Some(failure)) = (watcher, unnoticed) {
            later(|lp| watcher.call(lp, failure));
        }
        self.deliver();
    }

    fn deliver(&self) {
        let mut state = self.0.borrow_mut();
        let has_chunk = state.unread.bytes() > 0;
        if !has_chunk && !state.ended {
            return;
        }
        let Some(consumer) = state.consumer.take() else { return };
        let pulled =
            if has_chunk { Ok(Some(state.pop())) } else { state.failure.take().map_or(Ok(None), Err) };
        drop(state);
        later(|lp| consumer.call(lp, pulled));
    }

    fn wake_producer(&self) {
        let mut state = self.0.borrow_mut();
        let due = state.abandoned || (state.awaits_room && !state.is_full());
        let Some(producer) = state.producer.take_if(|_| due) else { return };
        drop(state);
        later(|lp| producer.call(lp, ()));
    }
}

impl Source for Queue {
    fn pull(self: Rc<Self>, _: &mut Loop, done: Stored<Pulled>) {
        let mut state = self.0.borrow_mut();
        state.asked = true;
        state.consumer = Some(done);
        drop(state);
        self.deliver();
        self.wake_producer();
    }

    fn take_whole(&self) -> Option<Bytes> {
        let mut state = self.0.borrow_mut();
        let pieces = state.chunks.len() + usize::from(!state.gathered.is_empty());
        let is_whole = state.ended && state.failure.is_none() && state.trailers.is_none() && pieces <= 1;
        is_whole.then(|| state.pop())
    }

    fn set_room(&self, bytes: usize) {
        self.0.borrow_mut().room_bytes = Some(bytes);
    }

    fn is_request_body(&self) -> bool {
        self.0.borrow().is_request_body
    }

    fn on_failure(&self, wake: Stored<io::Error>) {
        let _earlier = self.0.borrow_mut().watcher.replace(Box::new(wake));
    }

    fn take_trailers(&self) -> Option<Headers> {
        self.0.borrow_mut().trailers.take().map(|trailers| *trailers)
    }

    fn cancel(self: Rc<Self>, _: &mut Loop) {
        self.end(Err(cancelled()));
    }

    fn abandon(self: Rc<Self>) {
        let mut state = self.0.borrow_mut();
        state.abandoned = true;
        state.unread.resize(0);
        state.chunks.clear();
        state.gathered = BytesMut::new();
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

    fn set_trailers(&self, trailers: Headers) {
        if !trailers.is_empty() {
            self.0.0.borrow_mut().trailers = Some(Box::new(trailers));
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
