//! Writes responses to a connection.

use core::fmt::NumBuffer;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::{Connection, State};
use crate::http::outflow::MAX_BACKLOG_BYTES;
use crate::http::server::response::{Exchange, Head};
use crate::http::{Body, Headers};
use crate::proto::h1::{self, Framing, write::Encoder};
use crate::proto::h2::hpack::{self, Known};
use crate::proto::h2::{Code, Fatal, MAX_PAYLOAD_BYTES, MAX_STREAMS, StreamId};
use crate::reactor::{Loop, OpId};
use crate::stream::{Pulled, Reader};

/// What is read of a file at a time. Each stream whose window is shut may hold one.
const FILE_PIECE_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(super) enum Answer {
    #[default]
    Awaited,
    Sending(Box<Sending>),
    Complete,
}

pub(super) struct Sending {
    chunk: Bytes,
    /// `None` if `chunk` is the last.
    source: Option<(Reader, Encoder)>,
    turn: Turn,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Queued,
    Pulling,
    AwaitsWindow,
}

impl Answer {
    /// For a window, or for its turn on a connection that the peer is slow to read.
    pub fn waits_for_peer(&self) -> bool {
        matches!(self, Self::Sending(sending) if sending.turn != Turn::Pulling)
    }
}

impl State {
    fn sending(&mut self, id: StreamId) -> Option<&mut Sending> {
        if let Answer::Sending(sending) = &mut self.session.stream(id)?.answer { Some(sending) } else { None }
    }

    pub(super) fn make_ready(&mut self, id: StreamId) {
        if let Some(sending) = self.sending(id).filter(|sending| sending.turn == Turn::AwaitsWindow) {
            sending.turn = Turn::Queued;
            self.enqueue(id);
        }
    }

    fn enqueue(&mut self, id: StreamId) {
        // Streams that were reset in the line are otherwise found only when it moves.
        if self.ready.len() > 2 * MAX_STREAMS {
            self.ready.retain(|&id| self.session.stream(id).is_some());
        }
        self.ready.push_back(id);
    }
}

impl Exchange for Connection {
    #[cfg(feature = "handlers")]
    fn server(&self) -> &Rc<crate::http::server::Shared> {
        &self.endpoint.server
    }

    fn awaits(&self, id: u32) -> bool {
        let awaited = |state: &mut State| {
            state.session.stream(id).is_some_and(|stream| matches!(stream.answer, Answer::Awaited))
        };
        self.state.try_borrow_mut().map_or(true, |mut state| awaited(&mut state))
    }

    fn bind(self: Rc<Self>, lp: &mut Loop, id: u32, work: OpId) {
        match self.state.borrow_mut().session.stream(id) {
            Some(stream) => stream.work = Some(work),
            None => _ = lp.cancel(work),
        }
    }

    fn make_last(&self) {
        self.state.borrow_mut().session.go_away(self.link.output().tail(), Fatal(Code::NoError, ""));
    }

    fn respond(self: Rc<Self>, lp: &mut Loop, id: u32, head: &Head<'_>, body: Body) {
        let mut state = self.state.borrow_mut();
        let Some(stream) = state.session.stream(id).filter(|stream| matches!(stream.answer, Answer::Awaited))
        else {
            return state.session.release_orphan(id);
        };
        let length = head.length.filter(|_| h1::allows_body(head.status));
        let has_body = h1::allows_body(head.status) && !stream.head_only && length != Some(0);
        let source = |reader| Some((reader, Encoder(length.map_or(Framing::UntilClose, Framing::Length))));
        let (mut chunk, source) = match body {
            Body::Bytes(bytes) if has_body => (bytes, None),
            Body::File(contents) if has_body => {
                (Bytes::new(), source(contents.into_pieces(FILE_PIECE_BYTES)))
            }
            Body::Stream(reader) if has_body => (Bytes::new(), source(reader)),
            _ => (Bytes::new(), None),
        };
        if let Some(trace) = &mut stream.trace {
            trace.status = head.status.as_u16();
        }
        if source.is_some() {
            self.invite_if_owed(&mut state, id);
        }
        let is_small =
            source.is_none() && chunk.len() <= MAX_PAYLOAD_BYTES && self.link.backlog() < MAX_BACKLOG_BYTES;
        let (date, mut output, mut complete) =
            (self.endpoint.server.date(lp), self.link.output(), chunk.is_empty() && source.is_none());
        state.session.send_headers(output.tail(), id, complete, |out| encode(out, head, &date, length));
        let mut sent = 0;
        if is_small && !complete {
            sent = state.session.send_data(&mut output, id, &mut chunk, true).unwrap_or(0);
            complete = chunk.is_empty();
        }
        drop(output);
        let answer = if complete {
            Answer::Complete
        } else {
            Answer::Sending(Box::new(Sending { chunk, source, turn: Turn::Queued }))
        };
        self.advance(lp, &mut state, id, sent, answer);
        drop(state);
        self.settle_soon(lp);
    }
}

#[inline]
fn encode(out: &mut Vec<u8>, head: &Head<'_>, date: &[u8], length: Option<u64>) {
    hpack::write_status(out, head.status);
    hpack::write_known(out, Known::Date, date);
    let [prepared, own, common] = head.headers;
    out.extend_from_slice(prepared.as_block());
    own.write_block(out);
    out.extend_from_slice(common.as_block());
    if let Some(length) = length {
        hpack::write_known(out, Known::ContentLength, length.format_into(&mut NumBuffer::new()).as_bytes());
    }
}

impl Connection {
    /// Notes that `sent` bytes of a stream's body have gone, and what is left of its answer.
    #[inline]
    fn advance(self: &Rc<Self>, lp: &mut Loop, state: &mut State, id: StreamId, sent: usize, answer: Answer) {
        let Some(stream) = state.session.stream(id) else { return };
        stream.note_progress(lp);
        state.wait = None;
        if let Some(trace) = &mut stream.trace {
            trace.body_bytes += sent as u64;
        }
        stream.answer = answer;
        match stream.answer {
            Answer::Complete if stream.incoming.is_some() => self.tend_body(lp, state, id),
            Answer::Complete => self.finish_if_done(lp, state, id),
            _ => state.enqueue(id),
        }
    }

    #[inline]
    pub(super) fn finish_if_done(&self, lp: &mut Loop, state: &mut State, id: StreamId) {
        if let Some(stream) = state.session.take_finished(id) {
            self.forget(lp, stream);
        }
    }

    /// Gives each stream one frame in turn, while the link has room.
    #[inline]
    pub(super) fn send_ready(self: &Rc<Self>, lp: &mut Loop, state: &mut State) {
        // While the connection's window is shut, the streams keep their places in the line.
        while self.link.backlog() < MAX_BACKLOG_BYTES
            && state.session.has_send_window()
            && let Some(id) = state.ready.pop_front()
        {
            let Some(Answer::Sending(mut sending)) =
                state.session.stream(id).map(|stream| std::mem::take(&mut stream.answer))
            else {
                continue;
            };
            if let Some((reader, _)) = sending.source.as_ref().filter(|_| sending.chunk.is_empty()) {
                let this = Rc::downgrade(self);
                reader.pull(lp, move |lp, pulled| _ = this.upgrade().map(|this| this.pulled(lp, id, pulled)));
                sending.turn = Turn::Pulling;
            } else {
                let ends = sending.source.is_none();
                let sent = state.session.send_data(&mut self.link.output(), id, &mut sending.chunk, ends);
                if let Some(sent) = sent {
                    let answer = if ends && sending.chunk.is_empty() {
                        Answer::Complete
                    } else {
                        Answer::Sending(sending)
                    };
                    self.advance(lp, state, id, sent, answer);
                    continue;
                }
                sending.turn = Turn::AwaitsWindow;
            }
            state.session.stream(id).expect("it was there just now").answer = Answer::Sending(sending);
        }
    }

    fn pulled(self: Rc<Self>, lp: &mut Loop, id: StreamId, pulled: Pulled) {
        let mut state = self.state.borrow_mut();
        let Some(sending) = state.sending(id) else { return };
        match sending.take(pulled) {
            Ok(Some(trailers)) => {
                state
                    .session
                    .send_headers(self.link.output().tail(), id, true, |out| trailers.write_block(out));
                self.advance(lp, &mut state, id, 0, Answer::Complete);
            }
            Ok(None) => {
                state.session.stream(id).into_iter().for_each(|stream| stream.note_progress(lp));
                state.enqueue(id);
            }
            // A body that cannot be completed ends in a reset, never in what looks like its end.
            Err(error) => {
                tracing::warn!("cut a response short: {error}");
                self.reset(lp, &mut state, id, Code::Internal);
            }
        }
        drop(state);
        self.settle_soon(lp);
    }
}

impl Sending {
    /// Gives the trailers, if the body has ended in some.
    fn take(&mut self, pulled: Pulled) -> io::Result<Option<Headers>> {
        self.turn = Turn::Queued;
        if let (Some(chunk), Some((_, encoder))) = (pulled?, &mut self.source) {
            encoder.count(&chunk)?;
            self.chunk = chunk;
        } else if let Some((reader, encoder)) = self.source.take() {
            return encoder.check_complete().map(|()| reader.trailers().take());
        }
        Ok(None)
    }
}
