//! A connection's streams and windows, and the frames that we send.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use foldhash::HashMap;

use super::frame::{self, HEAD_BYTES, MAX_PAYLOAD_BYTES, flag, kind};
use super::{Code, Fatal, StreamId, hpack};
use crate::buf::SendQueue;
use crate::proto::h1::HeadLimits;

pub const MAX_STREAMS: usize = 128;

/// Requests that were reset while their handler is still at work. With more, new ones are refused.
pub(super) const MAX_ORPHANS: usize = 2 * MAX_STREAMS;

/// What a peer may send ahead of our reading, on one stream and on all.
pub(super) const STREAM_WINDOW: u32 = 256 << 10;
pub(super) const CONNECTION_WINDOW: u32 = 2 << 20;

pub(super) const DEFAULT_WINDOW: i64 = 65_535;

/// Frames that get no request any further are paid for from this allowance. Time refills it, and so
/// does useful work. A peer that runs out is sent away.
const MAX_ALLOWANCE: u32 = 2000;
const ALLOWANCE_PER_SECOND: u32 = 200;

/// Less than this in a DATA frame is not useful work.
const USEFUL_BYTES: usize = 256;

pub(super) const FAREWELL_PING: &[u8; 8] = b"farewell";

/// `S` is what the driver keeps for a stream.
pub struct Session<S> {
    pub(super) streams: HashMap<StreamId, Stream<S>>,
    pub(super) limits: HeadLimits,
    pub(super) decoder: hpack::Decoder,
    /// A header block that waits for its CONTINUATION.
    pub(super) block: Option<(Opening, Vec<u8>)>,
    pub(super) highest: StreamId,
    /// The ids that the peer last skipped, and the streams that we last reset. They tell the three kinds
    /// of closed stream apart.
    pub(super) skipped: Range<StreamId>,
    pub(super) reset_by_us: VecDeque<StreamId>,
    pub(super) orphans: Vec<StreamId>,
    pub(super) send_window: i64,
    pub(super) initial_send_window: i64,
    pub(super) inflow: Inflow,
    pub(super) has_settings: bool,
    pub(super) owes_table_size: bool,
    pub(super) farewell: Farewell,
    allowance: u32,
}

pub(super) struct Stream<S> {
    pub send_window: i64,
    pub inflow: Inflow,
    /// What its `content-length` still promises.
    pub expected: Option<u64>,
    pub receiving: bool,
    pub sending: bool,
    pub state: S,
}

/// What a HEADERS frame said besides its block.
#[derive(Clone, Copy)]
pub(super) struct Opening {
    pub stream: StreamId,
    pub ends: bool,
    pub depends_on_itself: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Farewell {
    None,
    /// A first GOAWAY is out. Requests that cross it are still taken, until our ping comes back.
    Announced,
    /// No stream after this one is served.
    Final(StreamId),
}

/// A window that the peer sends into.
pub(super) struct Inflow {
    pub open: u32,
    /// Read by us, and not yet given back.
    consumed: u32,
}

impl Inflow {
    pub fn new(size: u32) -> Self {
        Self { open: size, consumed: 0 }
    }

    /// Gives back in batches, to save frames.
    pub fn release(&mut self, out: &mut Vec<u8>, stream: StreamId, count: u32) {
        self.consumed += count;
        if self.consumed >= STREAM_WINDOW / 4 {
            frame::write(out, kind::WINDOW_UPDATE, 0, stream, &self.consumed.to_be_bytes());
            self.open += std::mem::take(&mut self.consumed);
        }
    }
}

impl<S> Session<S> {
    /// Writes our preface.
    pub fn new(out: &mut Vec<u8>, limits: HeadLimits) -> Self {
        let settings =
            [(3u16, MAX_STREAMS as u32), (4, STREAM_WINDOW), (6, limits.head_bytes as u32), (9, 1)];
        let settings =
            settings.map(|(id, value)| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat()).concat();
        frame::write(out, kind::SETTINGS, 0, 0, &settings);
        frame::write(
            out,
            kind::WINDOW_UPDATE,
            0,
            0,
            &(CONNECTION_WINDOW - DEFAULT_WINDOW as u32).to_be_bytes(),
        );
        Self {
            streams: HashMap::default(),
            limits,
            decoder: hpack::Decoder::default(),
            block: None,
            highest: 0,
            skipped: 0..0,
            reset_by_us: VecDeque::new(),
            orphans: Vec::new(),
            send_window: DEFAULT_WINDOW,
            initial_send_window: DEFAULT_WINDOW,
            inflow: Inflow::new(CONNECTION_WINDOW),
            has_settings: false,
            owes_table_size: false,
            farewell: Farewell::None,
            allowance: MAX_ALLOWANCE,
        }
    }

    #[inline]
    pub fn stream(&mut self, id: StreamId) -> Option<&mut S> {
        self.streams.get_mut(&id).map(|stream| &mut stream.state)
    }

    pub fn stream_ids(&self) -> Vec<StreamId> {
        self.streams.keys().copied().collect()
    }

    pub fn all_streams(&self, hold: impl Fn(&S) -> bool) -> bool {
        self.streams.values().all(|stream| hold(&stream.state))
    }

    /// Notes a stream that has ended before its handler has answered.
    pub fn add_orphan(&mut self, id: StreamId) {
        self.orphans.push(id);
    }

    pub fn release_orphan(&mut self, id: StreamId) {
        self.orphans.retain(|&orphan| orphan != id);
    }

    pub fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn is_in_mid_request(&self) -> bool {
        self.block.is_some() || !self.has_settings
    }

    pub fn charge(&mut self, cost: u32) -> Result<(), Fatal> {
        let rest = self.allowance.checked_sub(cost);
        self.allowance = rest.ok_or(Fatal(Code::EnhanceYourCalm, "too many frames that serve no request"))?;
        Ok(())
    }

    fn reward(&mut self, amount: u32) {
        self.allowance = self.allowance.saturating_add(amount).min(MAX_ALLOWANCE);
    }

    pub fn seconds_passed(&mut self, seconds: u32) {
        self.reward(seconds.saturating_mul(ALLOWANCE_PER_SECOND));
    }

    /// Says that `count` bytes which came on a stream have been read, so that the peer may send more.
    /// For those that were only thrown away, the stream's own window stays as it is.
    pub fn release(&mut self, out: &mut Vec<u8>, id: StreamId, count: u32, wanted: bool) {
        self.inflow.release(out, 0, count);
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| wanted && stream.receiving) {
            stream.inflow.release(out, id, count);
        }
    }

    /// Whether the peer has sent all that it may on the stream.
    pub fn is_peer_blocked(&self, id: StreamId) -> bool {
        self.streams
            .get(&id)
            .is_some_and(|stream| stream.receiving && stream.inflow.open < MAX_PAYLOAD_BYTES as u32)
    }

    /// Sends the header block that `encode` writes.
    #[inline]
    pub fn send_headers(
        &mut self,
        out: &mut Vec<u8>,
        id: StreamId,
        ends: bool,
        encode: impl FnOnce(&mut Vec<u8>),
    ) {
        let (start, flags) = (out.len() + HEAD_BYTES, if ends { flag::END_STREAM } else { 0 });
        out.resize(start, 0);
        if std::mem::take(&mut self.owes_table_size) {
            out.push(hpack::NO_TABLE);
        }
        encode(out);
        let overflow = out.split_off(out.len().min(start + MAX_PAYLOAD_BYTES));
        let head = frame::head(
            kind::HEADERS,
            flags | if overflow.is_empty() { flag::END_HEADERS } else { 0 },
            id,
            out.len() - start,
        );
        out[start - HEAD_BYTES..start].copy_from_slice(&head);
        let mut pieces = overflow.chunks(MAX_PAYLOAD_BYTES);
        while let Some(piece) = pieces.next() {
            frame::write(
                out,
                kind::CONTINUATION,
                if pieces.len() == 0 { flag::END_HEADERS } else { 0 },
                id,
                piece,
            );
        }
        if let Some(stream) = self.streams.get_mut(&id).filter(|_| ends) {
            stream.sending = false;
        }
    }

    pub fn has_send_window(&self) -> bool {
        self.send_window > 0
    }

    /// Sends one frame from the front of `data`, as the windows allow, and says how much that was.
    /// `None` if they allow nothing. With `ends`, the frame that empties `data` ends the stream.
    #[inline]
    pub fn send_data(
        &mut self,
        out: &mut SendQueue,
        id: StreamId,
        data: &mut Bytes,
        ends: bool,
    ) -> Option<usize> {
        let stream = self.streams.get_mut(&id)?;
        let count = data
            .len()
            .min(stream.send_window.min(self.send_window).clamp(0, MAX_PAYLOAD_BYTES as i64) as usize);
        if count == 0 && !data.is_empty() {
            return None;
        }
        stream.sending = !ends || count < data.len();
        stream.send_window -= count as i64;
        self.send_window -= count as i64;
        out.tail().extend_from_slice(&frame::head(
            kind::DATA,
            if stream.sending { 0 } else { flag::END_STREAM },
            id,
            count,
        ));
        out.push(&data.split_to(count));
        // The peer may answer with an update for each of the two windows.
        self.reward(if count >= USEFUL_BYTES { 2 } else { 0 });
        Some(count)
    }

    /// Forgets a stream if both sides have ended it.
    #[inline]
    pub fn take_finished(&mut self, id: StreamId) -> Option<S> {
        let std::collections::hash_map::Entry::Occupied(entry) = self.streams.entry(id) else { return None };
        let state = (!entry.get().sending && !entry.get().receiving).then(|| entry.remove().state)?;
        self.reward(2);
        Some(state)
    }

    pub fn reset(&mut self, out: &mut Vec<u8>, id: StreamId, code: Code) -> Option<S> {
        frame::write(out, kind::RST_STREAM, 0, id, &(code as u32).to_be_bytes());
        self.reset_by_us.truncate(2 * MAX_STREAMS);
        self.reset_by_us.push_front(id);
        self.streams.remove(&id).map(|stream| stream.state)
    }

    /// Begins a graceful end. Further calls do nothing.
    pub fn announce_farewell(&mut self, out: &mut Vec<u8>) {
        if self.farewell == Farewell::None {
            self.farewell = Farewell::Announced;
            frame::write(out, kind::GOAWAY, 0, 0, &[i32::MAX.to_be_bytes(), [0; 4]].concat());
            frame::write(out, kind::PING, 0, 0, FAREWELL_PING);
        }
    }

    pub fn go_away(&mut self, out: &mut Vec<u8>, Fatal(code, reason): Fatal) {
        let last = if let Farewell::Final(last) = self.farewell { last } else { self.highest };
        self.farewell = Farewell::Final(last);
        frame::write(
            out,
            kind::GOAWAY,
            0,
            0,
            &[&last.to_be_bytes(), &(code as u32).to_be_bytes(), reason.as_bytes()].concat(),
        );
    }

    pub fn is_leaving(&self) -> bool {
        self.farewell != Farewell::None
    }

    /// No stream is open, and none will be.
    pub fn is_over(&self) -> bool {
        matches!(self.farewell, Farewell::Final(_)) && self.streams.is_empty()
    }

    pub fn take_all(&mut self) -> Vec<S> {
        self.streams.drain().map(|(_, stream)| stream.state).collect()
    }
}
