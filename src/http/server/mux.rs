//! Many exchanges on one connection, for any protocol that has streams and flow control.
//!
//! Streams that have something to send take turns of one frame each, and the backlog is kept short, so that
//! a small file passes a large one. A body's window reopens only as its reader takes the bytes, so a stalled
//! upload holds no more than that window, and holds up no other.

use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use http::StatusCode;

use super::carrier::{self, Carrier};
use super::connections::Deadline;
use super::context::Context;
use super::deadlines::{Place, Wait};
use super::exchange::{Abilities, Exchange, Opening, Payload, Room, Step};
use super::response::ExchangeId;
use super::response_head::ResponseHead;
use crate::error::RequestError;
use crate::http::body::Body;
use crate::proto::headers::Headers;
use crate::reactor::Loop;
use crate::stream::{Gauge, budget};

/// What a stream sends in one turn.
const QUANTUM_BYTES: usize = 16 << 10;

/// What the streams of a connection together fetch ahead of sending, and the bounds on each one's share.
const FETCH_BYTES: usize = 1 << 20;
const SHARE_BYTES: (usize, usize) = (8 << 10, 128 << 10);

/// So many uploads of a connection that are being read get a window that is wider by so much.
const MAX_WIDE_UPLOADS: usize = 6;
const WIDENING_BYTES: usize = 448 << 10;

/// What a connection's uploads may hold even when the process's budget is spent.
const ASSURED_UPLOAD_BYTES: usize = 256 << 10;

/// What may be on its way to a peer, in our buffers and in its own.
const MAX_IN_FLIGHT_BYTES: u64 = 8 << 20;

/// Why a stream is reset.
#[derive(Clone, Copy)]
pub(super) enum Reset {
    /// Its answer is complete, and the rest of its request is not wanted.
    Done,
    Cancelled,
    Failed,
}

/// The frames and windows of a protocol.
pub(super) trait StreamWire {
    /// Returns how much the windows let a stream send.
    fn window(&self, id: ExchangeId) -> usize;

    /// Whether the window that all streams share is open.
    fn has_window(&self) -> bool;

    /// Whether the output that waits is little enough to add to.
    fn has_room(&self) -> bool;

    /// Whether the stream's window lets the peer send more of its body.
    fn peer_may_send(&self, id: ExchangeId) -> bool;

    fn interim(&mut self, id: ExchangeId, status: StatusCode, fields: &Headers);

    fn head(&mut self, id: ExchangeId, head: StreamHead<'_>);

    /// `chunk` is within the window.
    fn data(&mut self, id: ExchangeId, chunk: Bytes, ends: bool);

    fn trailers(&mut self, id: ExchangeId, fields: &Headers);

    /// Gives back to the peer the room of `bytes` that have been read.
    fn credit(&mut self, id: ExchangeId, bytes: usize);

    /// Lets the peer have `bytes` more on their way, from now on.
    fn widen(&mut self, id: ExchangeId, bytes: usize);

    fn reset(&mut self, id: ExchangeId, why: Reset);

    /// Forgets a stream that both sides have ended.
    fn close(&mut self, id: ExchangeId);

    /// Says whether a handler is still at work for a stream that has gone.
    fn set_orphan(&mut self, id: ExchangeId, is_orphan: bool);
}

/// The head of a stream's answer.
pub(super) struct StreamHead<'a> {
    pub exchange: &'a Exchange,
    pub head: &'a ResponseHead<'a>,
    pub date: &'a [u8; 29],
    pub length: Option<u64>,
    pub ends: bool,
}

pub(super) struct Mux<W> {
    pub wire: W,
    server: Rc<Context>,
    carrier: Weak<dyn Carrier>,
    /// In the order of their ids.
    streams: Vec<Stream>,
    /// The streams that wait for their turn.
    ready: VecDeque<ExchangeId>,
    /// The bodies that have unread bytes, also those whose streams have ended.
    unread: Vec<Gauge>,
    sent_bytes: u64,
    /// A stream has got further since this was last taken.
    has_progressed: bool,
}

struct Stream {
    id: ExchangeId,
    exchange: Exchange,
    /// Only a stream that outlasts its handler's call has one.
    deadline: Option<Deadline>,
    /// Bytes of the body that have come, and whose room has not been given back.
    uncredited: usize,
    /// The connection's count of sent bytes after this stream's latest.
    sent_up_to: u64,
    is_queued: bool,
    is_wide: bool,
}

impl<W: StreamWire> Mux<W> {
    pub fn new(wire: W, server: Rc<Context>, carrier: Weak<dyn Carrier>) -> Self {
        Self {
            wire,
            server,
            carrier,
            streams: Vec::new(),
            ready: VecDeque::new(),
            unread: Vec::new(),
            sent_bytes: 0,
            has_progressed: false,
        }
    }

    #[inline]
    fn position(&self, id: ExchangeId) -> Option<usize> {
        match self.streams.last()?.id {
            last if last == id => Some(self.streams.len() - 1),
            _ => self.streams.binary_search_by_key(&id, |stream| stream.id).ok(),
        }
    }

    #[inline]
    pub fn exchange(&mut self, id: ExchangeId) -> Option<&mut Exchange> {
        self.position(id).map(|index| &mut self.streams[index].exchange)
    }

    /// Adds a stream, and returns its exchange for the caller to begin.
    #[inline]
    pub fn open(&mut self, id: ExchangeId) -> &mut Exchange {
        self.has_progressed = true;
        let stream = Stream {
            id,
            exchange: Exchange::default(),
            deadline: None,
            uncredited: 0,
            sent_up_to: 0,
            is_queued: false,
            is_wide: false,
        };
        let index = self.streams.iter().rposition(|other| other.id < id).map_or(0, |before| before + 1);
        &mut self.streams.insert_mut(index, stream).exchange
    }

    /// Takes a piece of a request's body. After an error the request is to be given up.
    pub fn on_data(&mut self, id: ExchangeId, data: &[u8]) -> Result<(), RequestError> {
        let Some(index) = self.position(id) else { return Ok(()) };
        let is_hoarding = budget::is_spent() && self.unread_bytes() > ASSURED_UPLOAD_BYTES;
        let stream = &mut self.streams[index];
        stream.uncredited += data.len();
        if !stream.exchange.wants_data() {
            stream.exchange.on_skipped(data.len());
            return Ok(());
        } else if is_hoarding && !data.is_empty() && stream.exchange.would_hold_data() {
            let cause = "the server has no memory to spare for this request's body";
            return Err(RequestError::new(StatusCode::SERVICE_UNAVAILABLE, cause));
        }
        if let Some(deadline) = stream.deadline.as_mut().filter(|_| !data.is_empty()) {
            deadline.extend(&[Wait::Body]);
            self.has_progressed = true;
        }
        if stream.exchange.unread_bytes() == 0 && stream.exchange.would_hold_data() {
            self.unread.retain(|gauge| gauge.unread_bytes() > 0);
            self.unread.extend(stream.exchange.gauge());
        }
        stream.exchange.on_data(Bytes::copy_from_slice(data))
    }

    fn unread_bytes(&self) -> usize {
        self.unread.iter().map(Gauge::unread_bytes).sum()
    }

    /// Returns whether it was sent.
    pub fn send_interim(
        &mut self,
        lp: &mut Loop,
        id: ExchangeId,
        status: StatusCode,
        fields: &Headers,
    ) -> bool {
        let Some(index) = self.position(id).filter(|_| self.wire.has_room()) else { return false };
        self.wire.interim(id, status, fields);
        if let Some(deadline) = &mut self.streams[index].deadline {
            deadline.extend(&[Wait::Response]);
        }
        self.drive(lp, index, 0);
        true
    }

    #[inline]
    pub fn respond(&mut self, lp: &mut Loop, id: ExchangeId, head: &ResponseHead<'_>, body: Body) {
        let Some(index) = self.position(id) else { return self.wire.set_orphan(id, false) };
        let inline_bytes = if self.wire.has_room() { self.wire.window(id).min(QUANTUM_BYTES) } else { 0 };
        let exchange = &mut self.streams[index].exchange;
        let abilities = Abilities { inline_bytes, sends_files: false };
        let Some(Opening { invites, length, payload }) = exchange.on_response(head, body, abilities) else {
            return;
        };
        if invites {
            self.wire.interim(id, StatusCode::CONTINUE, &Headers::new());
        }
        let ends =
            length == Some(0) && !matches!(payload, Payload::Later) || matches!(payload, Payload::None);
        self.wire.head(id, StreamHead { exchange, head, date: &self.server.date(lp), length, ends });
        if let Payload::Whole(bytes) = payload
            && !ends
        {
            self.wire.data(id, bytes, true);
        }
        self.has_progressed = true;
        if exchange.is_over() {
            self.close(lp, index);
        } else {
            self.drive(lp, index, if self.ready.is_empty() { inline_bytes } else { 0 });
        }
    }

    /// Goes on with a stream whose exchange or window has changed.
    #[inline]
    pub fn advance(&mut self, lp: &mut Loop, id: ExchangeId) {
        if let Some(index) = self.position(id) {
            self.drive(lp, index, 0);
        }
    }

    pub fn advance_all(&mut self, lp: &mut Loop) {
        for id in Vec::from_iter(self.streams.iter().map(|stream| stream.id)) {
            self.advance(lp, id);
        }
    }

    /// Gives each stream one frame in turn, while the connection has room.
    #[inline]
    pub fn send_ready(&mut self, lp: &mut Loop) {
        // While the shared window is shut, the streams keep their places in the line.
        while !self.ready.is_empty()
            && self.wire.has_room()
            && self.wire.has_window()
            && let Some(index) = self.ready.pop_front().and_then(|id| self.position(id))
        {
            self.streams[index].is_queued = false;
            self.drive(lp, index, QUANTUM_BYTES);
        }
    }

    /// Carries out the steps of a stream's exchange, with up to `turn_bytes` of its body.
    fn drive(&mut self, lp: &mut Loop, index: usize, mut turn_bytes: usize) {
        let share = match budget::is_tight() {
            true => SHARE_BYTES.0 / 2,
            false => (FETCH_BYTES / self.streams.len()).clamp(SHARE_BYTES.0, SHARE_BYTES.1),
        };
        let stream = &mut self.streams[index];
        let id = stream.id;
        let mut window = self.wire.window(id);
        while let Some(step) = stream.exchange.poll(Room {
            send: window.min(turn_bytes),
            fetch: Some(window.min(share)),
            unsent: 0,
        }) {
            match step {
                Step::Continue => self.wire.interim(id, StatusCode::CONTINUE, &Headers::new()),
                Step::Data { chunk, is_last } => {
                    turn_bytes -= chunk.len();
                    window -= chunk.len();
                    self.sent_bytes += chunk.len() as u64;
                    self.has_progressed = true;
                    stream.sent_up_to = self.sent_bytes;
                    if let Some(deadline) = &mut stream.deadline {
                        deadline.extend(&[Wait::Send, Wait::Disk, Wait::Events, Wait::Body]);
                    }
                    self.wire.data(id, chunk, is_last);
                }
                Step::Pull => carrier::pull(self.carrier.clone(), lp, id),
                Step::End(Some(trailers)) => self.wire.trailers(id, &trailers),
                Step::End(None) => self.wire.data(id, Bytes::new(), true),
                Step::File(_) => unreachable!("a stream has not offered to send files"),
                Step::Abort(error) => {
                    carrier::log_cut(&error);
                    return self.reset(lp, id, Reset::Failed);
                }
            }
        }
        if stream.exchange.is_over() {
            return self.close(lp, index);
        } else if stream.exchange.is_uploading() {
            self.tend_upload(index);
        }
        self.await_next(lp, index, window);
    }

    /// Opens the stream's window by what the body's reader has taken.
    fn tend_upload(&mut self, index: usize) {
        let stream = &self.streams[index];
        let is_wide = |stream: &&Stream| stream.is_wide && stream.exchange.is_uploading();
        let widens = !stream.is_wide
            && stream.uncredited > 0
            && stream.exchange.is_upload_being_read()
            && !budget::is_tight()
            && self.streams.iter().filter(is_wide).count() < MAX_WIDE_UPLOADS;
        let stream = &mut self.streams[index];
        if stream.exchange.is_upload_futile() {
            return;
        } else if widens {
            stream.is_wide = true;
            self.wire.widen(stream.id, WIDENING_BYTES);
        }
        let read = stream.uncredited.saturating_sub(stream.exchange.unread_bytes());
        stream.uncredited -= read;
        self.wire.credit(stream.id, read);
        carrier::watch_upload(self.carrier.clone(), stream.id, &stream.exchange);
    }

    /// Puts the stream in line if it has something to send, and sets its deadline.
    fn await_next(&mut self, lp: &Loop, index: usize, window: usize) {
        let stream = &mut self.streams[index];
        let exchange = &stream.exchange;
        let needs_room = exchange.waits_for(false) == Wait::Send;
        if needs_room && !stream.is_queued && (window > 0 || !self.wire.has_window()) {
            stream.is_queued = true;
            self.ready.push_back(stream.id);
        }
        let wait = match exchange.waits_for(exchange.is_uploading() && self.wire.peer_may_send(stream.id)) {
            _ if exchange.is_answered() && exchange.is_upload_futile() => Wait::Stop,
            // The connection's deadline sees to it that the line moves.
            Wait::Send if stream.is_queued => Wait::Peer,
            wait => wait,
        };
        let connections = &self.server.connections;
        match &mut stream.deadline {
            Some(deadline) => connections.set_wait(lp, deadline, wait),
            None => stream.deadline = Some(connections.add_stream(lp, self.carrier.clone(), wait)),
        }
    }

    /// Acts on the deadline at `place`. Returns the stream and the cause if its client is to be told.
    /// `is_delivering` says whether the peer is working through output that is on its way to it.
    pub fn time_out(
        &mut self,
        lp: &mut Loop,
        place: Place,
        wait: Wait,
        is_delivering: bool,
    ) -> Option<(ExchangeId, RequestError)> {
        let is_there = |stream: &Stream| stream.deadline.is_some_and(|deadline| deadline.place() == place);
        let index = self.streams.iter().position(is_there)?;
        let stream = &mut self.streams[index];
        let id = stream.id;
        if let Some(cause) = carrier::lateness(wait).filter(|_| stream.exchange.is_awaited()) {
            return Some((id, cause));
        }
        // A slow peer opens a stream's window only when it has read its way to that stream's last frame.
        if wait == Wait::Send && is_delivering && self.sent_bytes - stream.sent_up_to < MAX_IN_FLIGHT_BYTES {
            stream.deadline.as_mut()?.reset();
            self.drive(lp, index, 0);
            return None;
        }
        if let Some(cause) = carrier::lateness(wait) {
            stream.exchange.reject(lp, &cause);
        }
        let why = if stream.exchange.is_answered() { Reset::Done } else { Reset::Cancelled };
        self.reset(lp, id, why);
        None
    }

    pub fn reset(&mut self, lp: &mut Loop, id: ExchangeId, why: Reset) {
        if self.position(id).is_some() {
            self.wire.reset(id, why);
            self.on_reset(lp, id);
        }
    }

    /// Lets go of a stream that either side has reset.
    pub fn on_reset(&mut self, lp: &mut Loop, id: ExchangeId) {
        let Some(index) = self.position(id) else { return };
        let stream = self.streams.remove(index);
        if stream.exchange.is_awaited() {
            self.wire.set_orphan(id, true);
        }
        self.release(lp, stream);
    }

    #[inline]
    fn close(&mut self, lp: &mut Loop, index: usize) {
        let stream = self.streams.remove(index);
        self.wire.close(stream.id);
        self.release(lp, stream);
    }

    #[inline]
    fn release(&mut self, lp: &mut Loop, stream: Stream) {
        if stream.is_queued {
            self.ready.retain(|&id| id != stream.id);
        }
        if let Some(deadline) = stream.deadline {
            self.server.connections.remove_stream(deadline);
        }
        stream.exchange.finish(lp, &self.server, io::ErrorKind::UnexpectedEof, 0);
    }

    /// Ends every stream, without a word to the peer.
    pub fn release_all(&mut self, lp: &mut Loop) {
        self.ready.clear();
        for stream in std::mem::take(&mut self.streams) {
            self.release(lp, stream);
        }
    }

    /// Ends the streams that the end of the peer's input has left without a purpose, or without a way to finish.
    pub fn on_input_ended(&mut self, lp: &mut Loop) {
        let is_lost = |Stream { id, exchange, .. }: &&Stream| {
            let is_held_back = exchange.waits_for(false) == Wait::Send && self.wire.window(*id) == 0;
            exchange.is_uploading() || exchange.is_bound_to_client() || is_held_back
        };
        for id in Vec::from_iter(self.streams.iter().filter(is_lost).map(|stream| stream.id)) {
            self.reset(lp, id, Reset::Cancelled);
        }
    }

    pub fn is_uploading(&self) -> bool {
        self.streams.iter().any(|stream| stream.exchange.is_uploading())
    }

    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Returns what the connection waits for on behalf of its streams. `None` if it has none.
    pub fn waits_for(&self, is_drained: bool) -> Option<Wait> {
        let waits_for_peer = |stream: &Stream| {
            let wait = stream.deadline.and_then(|deadline| deadline.wait());
            matches!(wait, Some(Wait::Body | Wait::Send | Wait::Peer | Wait::Stop))
        };
        Some(match self.streams[..] {
            [] => return None,
            // This comes first, so that answering a ping is no reason to wait anew.
            _ if !self.ready.is_empty() && !self.wire.has_window() => Wait::Window,
            _ if !is_drained => Wait::Send,
            _ if self.streams.iter().all(waits_for_peer) => Wait::Peer,
            _ => Wait::Stream,
        })
    }

    /// Frees what a busy time has left, for a connection without streams.
    pub fn shrink(&mut self) {
        self.unread.retain(|gauge| gauge.unread_bytes() > 0);
        if self.streams.capacity() > 8 {
            self.streams = Vec::new();
        }
    }
}
