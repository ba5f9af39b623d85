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

/// What a peer may send ahead of our reading on a stream, until that is [widened](Session::widen).
pub(super) const STREAM_WINDOW: u32 = 64 << 10;

/// This one is given back as bytes arrive, so that no stream can use up another's room.
pub(super) const CONNECTION_WINDOW: u32 = 2 << 20;

pub(super) const DEFAULT_WINDOW: i64 = 65_535;

/// Frames that get no request any further are paid for from this allowance. Time refills it, and so
/// does useful work. A peer that runs out is sent away.
const MAX_ALLOWANCE: u32 = 2000;
const ALLOWANCE_PER_SECOND: u32 = 200;

/// Less than this in a DATA frame is not useful work.
const USEFUL_BYTES: usize = 256;

pub(super) const FAREWELL_PING: &[u8; 8] = b"farewell";

pub struct Session {
    pub(super) streams: HashMap<StreamId, Stream>,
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

pub(super) struct Stream {
    pub send_window: i64,
    pub inflow: Inflow,
    /// What its `content-length` still promises.
    pub expected: Option<u64>,
    pub receiving: bool,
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
    size: u32,
    /// Read by us, and not yet given back.
    consumed: u32,
}

impl Inflow {
    pub fn new(size: u32) -> Self {
        Self { open: size, size, consumed: 0 }
    }

    /// Gives back in batches, to save frames.
    pub fn release(&mut self, out: &mut Vec<u8>, stream: StreamId, count: u32) {
        self.consumed += count;
        if self.consumed >= self.size / 4 {
            frame::write(out, kind::WINDOW_UPDATE, 0, stream, &self.consumed.to_be_bytes());
            self.open += std::mem::take(&mut self.consumed);
        }
    }
}

impl Session {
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

    /// Says whether a handler is still at work for a stream that has ended.
    pub fn set_orphan(&mut self, id: StreamId, is_orphan: bool) {
        self.orphans.retain(|&orphan| orphan != id);
        self.orphans.extend(is_orphan.then_some(id));
    }

    pub fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn is_in_mid_request(&self) -> bool {
        self.block.is_some() || !self.has_settings
    }

    pub(super) fn charge(&mut self, cost: u32) -> Result<(), Fatal> {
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
    pub fn credit(&mut self, out: &mut Vec<u8>, id: StreamId, count: u32) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.receiving) {
            stream.inflow.release(out, id, count);
        }
    }

    /// Makes a stream's window larger for good.
    pub fn widen(&mut self, out: &mut Vec<u8>, id: StreamId, count: u32) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.inflow.size += count;
        }
        self.credit(out, id, count);
    }

    /// Whether the stream's window has room for a whole frame.
    pub fn peer_may_send(&self, id: StreamId) -> bool {
        self.streams.get(&id).is_some_and(|stream| stream.inflow.open >= MAX_PAYLOAD_BYTES as u32)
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
    }

    pub fn has_send_window(&self) -> bool {
        self.send_window > 0
    }

    /// Returns how much both windows let a stream send.
    #[inline]
    pub fn send_window(&self, id: StreamId) -> usize {
        self.streams.get(&id).map_or(0, |stream| stream.send_window.min(self.send_window).max(0) as usize)
    }

    /// Sends one frame, which must fit the [windows](Self::send_window).
    #[inline]
    pub fn send_data(&mut self, out: &mut SendQueue, id: StreamId, data: &Bytes, ends: bool) {
        debug_assert!(data.len() <= self.send_window(id).min(MAX_PAYLOAD_BYTES));
        if !ends && let Some(stream) = self.streams.get_mut(&id) {
            stream.send_window -= data.len() as i64;
        }
        self.send_window -= data.len() as i64;
        let flags = if ends { flag::END_STREAM } else { 0 };
        out.tail().extend_from_slice(&frame::head(kind::DATA, flags, id, data.len()));
        out.push(data);
        // The peer may answer with an update for each of the two windows.
        self.reward(if data.len() >= USEFUL_BYTES { 2 } else { 0 });
    }

    /// Forgets a stream that both sides have ended.
    #[inline]
    pub fn close(&mut self, id: StreamId) {
        self.streams.remove(&id);
        self.reward(2);
    }

    /// Returns whether the stream was open.
    pub fn reset(&mut self, out: &mut Vec<u8>, id: StreamId, code: Code) -> bool {
        frame::write(out, kind::RST_STREAM, 0, id, &(code as u32).to_be_bytes());
        self.reset_by_us.truncate(2 * MAX_STREAMS);
        self.reset_by_us.push_front(id);
        self.streams.remove(&id).is_some()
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

    pub fn is_closed_to_new_streams(&self) -> bool {
        matches!(self.farewell, Farewell::Final(_))
    }

    pub fn forget_streams(&mut self) {
        self.streams.clear();
    }
}
