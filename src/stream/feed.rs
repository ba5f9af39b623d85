//! A reader that is fed from the other side: by a protocol as bytes arrive, or by a [`Writer`].
//!
//! Neither side ever calls the other directly, so both can be used in the middle of anything.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::{Pulled, Reader, Sink, Source, Writer};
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
        if !chunk.is_empty() && !state.abandoned {
            state.weight += chunk.len() + CHUNK_OVERHEAD_BYTES;
            state.chunks.push_back(chunk);
            state.deliver();
        }
    }

    /// The reader sees `result` after the chunks that are queued. Only the first call counts.
    pub fn end(&self, result: io::Result<()>) {
        let mut state = self.0.0.borrow_mut();
        if !std::mem::replace(&mut state.ended, true) {
            state.failure = result.err();
            state.deliver();
        }
        let _producer = state.producer.take();
        drop(state);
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
        if !self.0.0.borrow().ended {
            self.end(Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the stream was dropped before its end",
            )));
        }
    }
}

impl State {
    fn deliver(&mut self) {
        let Some(consumer) = self.consumer.take_if(|_| self.ended || !self.chunks.is_empty()) else { return };
        let pulled = match self.chunks.pop_front() {
            Some(chunk) => {
                self.weight -= chunk.len() + CHUNK_OVERHEAD_BYTES;
                Ok(Some(chunk))
            }
            None => self.failure.take().map_or(Ok(None), Err),
        };
        later(|lp| consumer.call(lp, pulled));
    }

    fn wake_producer(&mut self) {
        if let Some(producer) = self.producer.take() {
            later(|lp| producer.call(lp, ()));
        }
    }
}

impl Source for Shared {
    fn pull(self: Rc<Self>, _: &mut Loop, done: Stored<Pulled>) {
        let mut state = self.0.borrow_mut();
        (state.asked, state.consumer) = (true, Some(done));
        state.deliver();
        if state.awaits_room && state.weight < FULL_BYTES {
            state.wake_producer();
        }
    }

    fn cancel(self: Rc<Self>, _: &mut Loop) {
        let mut state = self.0.borrow_mut();
        (state.ended, state.failure) = (true, Some(crate::error::cancelled()));
        state.deliver();
    }

    fn abandon(self: Rc<Self>) {
        let mut state = self.0.borrow_mut();
        (state.abandoned, state.weight) = (true, 0);
        state.chunks.clear();
        state.wake_producer();
        let _consumer = state.consumer.take();
        drop(state);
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
}
