//! What each frame that we receive means, and which rule it may break.

use super::frame::{self, Frame, MAX_PAYLOAD_BYTES, flag, kind};
use super::hpack::Fields;
use super::session::{
    FAREWELL_PING, Farewell, Inflow, MAX_ORPHANS, MAX_STREAMS, Opening, STREAM_WINDOW, Stream,
};
use super::{Code, Fatal, Session, StreamId, request};

const MAX_WINDOW: i64 = i32::MAX as i64;

/// What a stream that is reset costs the peer's allowance, against one for any other idle frame.
const RESET_COST: u32 = 4;

/// A header list costs one for so many bytes beyond its size on the wire.
const SWELLING_BYTES: usize = 8 << 10;

/// The four pseudo-headers do not count as fields.
const PSEUDO_FIELDS: usize = 4;

/// What a frame means for its stream.
#[derive(Debug, PartialEq)]
pub enum Event<'a> {
    None,
    /// A well-formed request, or one that overflowed. Its stream has been made.
    Request {
        ends: bool,
        length: Option<u64>,
    },
    /// The bytes are to be [credited](Session::credit).
    Data {
        data: &'a [u8],
        ends: bool,
    },
    /// They end the stream's body.
    Trailers,
    /// By either side.
    Reset,
    /// There may be room to send on this stream.
    Window,
    /// There may be room on any.
    Settings,
}

type Outcome<'a> = Result<Event<'a>, Fatal>;

const fn protocol(reason: &'static str) -> Fatal {
    Fatal(Code::Protocol, reason)
}

fn exactly<const SIZE: usize>(frame: &Frame<'_>) -> Result<[u8; SIZE], Fatal> {
    frame.payload.try_into().map_err(|_| Fatal(Code::FrameSize, "a frame has the wrong length for its type"))
}

impl Session {
    /// The list of a request's headers, or of its trailers, is left in `fields`.
    #[inline]
    pub fn receive<'a>(&mut self, frame: Frame<'a>, fields: &mut Fields, out: &mut Vec<u8>) -> Outcome<'a> {
        let continues = self.block.as_ref().map(|(opening, _)| opening.stream);
        if continues != (frame.kind == kind::CONTINUATION).then_some(frame.stream) {
            return Err(protocol("a header block is interrupted, or continues nothing"));
        } else if !self.has_settings && (frame.kind != kind::SETTINGS || frame.has(flag::ACK)) {
            return Err(protocol("the first frame is not SETTINGS"));
        }
        match (frame.kind, frame.stream) {
            (kind::DATA | kind::HEADERS | kind::PRIORITY | kind::RST_STREAM, 0) => {
                Err(protocol("a frame needs a stream"))
            }
            (kind::SETTINGS | kind::PING | kind::GOAWAY, 1..) => {
                Err(protocol("a frame must not have a stream"))
            }
            (kind::PUSH_PROMISE, _) => Err(protocol("a client cannot push")),
            (kind::DATA | kind::RST_STREAM | kind::WINDOW_UPDATE, id @ 1..) if self.is_idle(id) => {
                Err(protocol("a frame is for a stream that was never opened"))
            }
            (kind::HEADERS, _) => self.headers(frame, fields, out),
            (kind::DATA, _) => self.data(frame, out),
            _ => {
                self.charge(1)?;
                self.control(frame, fields, out)
            }
        }
    }

    fn is_idle(&self, id: StreamId) -> bool {
        id > self.highest || id.is_multiple_of(2)
    }

    /// The peer cannot know yet that we have dropped the stream.
    fn is_ignored(&self, id: StreamId) -> bool {
        matches!(self.farewell, Farewell::Final(last) if id > last) || self.reset_by_us.contains(&id)
    }

    fn stream_error<'a>(&mut self, out: &mut Vec<u8>, id: StreamId, code: Code) -> Outcome<'a> {
        if self.is_idle(id) {
            return Err(Fatal(code, "a frame for an idle stream is invalid"));
        }
        self.charge(RESET_COST)?;
        Ok(if self.reset(out, id, code) { Event::Reset } else { Event::None })
    }

    fn control<'a>(&mut self, frame: Frame<'a>, fields: &mut Fields, out: &mut Vec<u8>) -> Outcome<'a> {
        let id = frame.stream;
        match frame.kind {
            kind::CONTINUATION => {
                let (opening, mut block) = self.block.take().expect("it continues a block");
                block.extend_from_slice(frame.payload);
                if frame.has(flag::END_HEADERS) {
                    return self.header_block(opening, &block, fields, out);
                } else if block.len() > 2 * self.limits.head_bytes + MAX_PAYLOAD_BYTES {
                    return Err(Fatal(Code::EnhanceYourCalm, "a header block is too large"));
                }
                self.block = Some((opening, block));
            }
            kind::PRIORITY => match exactly::<5>(&frame) {
                Ok([a, b, c, d, _]) if frame::number([a, b, c, d]) == id => {
                    return self.stream_error(out, id, Code::Protocol);
                }
                Ok(_) => {}
                Err(Fatal(code, _)) => return self.stream_error(out, id, code),
            },
            kind::RST_STREAM => {
                exactly::<4>(&frame)?;
                self.charge(RESET_COST - 1)?;
                return Ok(self.streams.remove(&id).map_or(Event::None, |_| Event::Reset));
            }
            kind::SETTINGS => return self.settings(frame, out),
            kind::PING => match exactly::<8>(&frame)? {
                payload if !frame.has(flag::ACK) => frame::write(out, kind::PING, flag::ACK, 0, &payload),
                payload if payload == *FAREWELL_PING && self.farewell == Farewell::Announced => {
                    self.go_away(out, Fatal(Code::NoError, ""));
                }
                _ => {}
            },
            kind::GOAWAY if frame.payload.len() < 8 => {
                return Err(Fatal(Code::FrameSize, "a GOAWAY is too short"));
            }
            kind::WINDOW_UPDATE => return self.window_update(id, frame::number(exactly(&frame)?), out),
            // A client's GOAWAY only stops pushes, and unknown types are to be ignored.
            _ => {}
        }
        Ok(Event::None)
    }

    #[inline]
    fn headers<'a>(&mut self, frame: Frame<'a>, fields: &mut Fields, out: &mut Vec<u8>) -> Outcome<'a> {
        let mut block = frame.unpadded()?;
        let mut opening =
            Opening { stream: frame.stream, ends: frame.has(flag::END_STREAM), depends_on_itself: false };
        if frame.has(flag::PRIORITY) {
            let short = if frame.has(flag::PADDED) { Code::Protocol } else { Code::FrameSize };
            let (&[a, b, c, d, _], rest) =
                block.split_first_chunk().ok_or(Fatal(short, "HEADERS has no room for its priority"))?;
            (block, opening.depends_on_itself) = (rest, frame::number([a, b, c, d]) == frame.stream);
        }
        if frame.has(flag::END_HEADERS) {
            return self.header_block(opening, block, fields, out);
        }
        self.block = Some((opening, block.into()));
        Ok(Event::None)
    }

    #[inline]
    fn header_block<'a>(
        &mut self,
        opening: Opening,
        block: &[u8],
        fields: &mut Fields,
        out: &mut Vec<u8>,
    ) -> Outcome<'a> {
        let Opening { stream: id, ends, depends_on_itself } = opening;
        // Also for a stream that is refused, since the table has to stay in step.
        let decoded =
            self.decoder.decode(block, fields, self.limits.head_bytes, self.limits.fields + PSEUDO_FIELDS);
        let swelling = decoded?.saturating_sub(block.len());
        self.charge((swelling / SWELLING_BYTES) as u32)?;
        if id.is_multiple_of(2) {
            return Err(protocol("a client's streams have odd ids"));
        } else if id <= self.highest {
            return self.trailers(opening, fields, out);
        } else if id > self.highest + 2 {
            self.skipped = self.highest + 1..id;
        }
        self.highest = id;
        let length = match request::check(fields)
            .filter(|length| !(depends_on_itself || ends && *length > Some(0)))
        {
            _ if matches!(self.farewell, Farewell::Final(_)) => return self.charge(1).map(|()| Event::None),
            _ if self.streams.len() >= MAX_STREAMS || self.orphans.len() >= MAX_ORPHANS => {
                return self.stream_error(out, id, Code::RefusedStream);
            }
            _ if fields.overflowed => self.charge(RESET_COST).map(|()| None)?,
            Some(length) => length,
            None => return self.stream_error(out, id, Code::Protocol),
        };
        let inflow = Inflow::new(STREAM_WINDOW);
        let stream =
            Stream { send_window: self.initial_send_window, inflow, expected: length, receiving: !ends };
        self.streams.insert(id, stream);
        Ok(Event::Request { ends, length })
    }

    fn trailers<'a>(&mut self, opening: Opening, fields: &Fields, out: &mut Vec<u8>) -> Outcome<'a> {
        let id = opening.stream;
        let is_ignored = self.is_ignored(id);
        match self.streams.get_mut(&id) {
            Some(stream) if !stream.receiving => self.stream_error(out, id, Code::StreamClosed),
            Some(stream)
                if opening.ends
                    && !opening.depends_on_itself
                    && stream.expected <= Some(0)
                    && request::are_trailers(fields) =>
            {
                stream.receiving = false;
                Ok(Event::Trailers)
            }
            Some(_) => self.stream_error(out, id, Code::Protocol),
            None if is_ignored => self.charge(1).map(|()| Event::None),
            None if self.skipped.contains(&id) => {
                Err(protocol("a new stream's id is lower than an earlier one"))
            }
            None => Err(Fatal(Code::StreamClosed, "HEADERS came on a closed stream")),
        }
    }

    fn data<'a>(&mut self, frame: Frame<'a>, out: &mut Vec<u8>) -> Outcome<'a> {
        let (id, data, ends, size) =
            (frame.stream, frame.unpadded()?, frame.has(flag::END_STREAM), frame.payload.len() as u32);
        self.inflow.open =
            self.inflow.open.checked_sub(size).ok_or(Fatal(Code::FlowControl, "the window is overrun"))?;
        self.inflow.release(out, 0, size);
        self.charge((data.is_empty() && !ends).into())?;
        let fault = match self.streams.get_mut(&id).filter(|stream| stream.receiving) {
            None => Code::StreamClosed,
            Some(stream) if size > stream.inflow.open => Code::FlowControl,
            Some(Stream { expected: Some(rest), .. })
                if data.len() as u64 > *rest || (ends && (data.len() as u64) < *rest) =>
            {
                Code::Protocol
            }
            Some(stream) => {
                stream.inflow.open -= size;
                stream.receiving = !ends;
                stream.expected = stream.expected.map(|rest| rest - data.len() as u64);
                self.credit(out, id, size - data.len() as u32);
                return Ok(Event::Data { data, ends });
            }
        };
        if self.is_ignored(id) {
            self.charge(1).map(|()| Event::None)
        } else {
            self.stream_error(out, id, fault)
        }
    }

    fn settings<'a>(&mut self, frame: Frame<'a>, out: &mut Vec<u8>) -> Outcome<'a> {
        let (settings, rest) = frame.payload.as_chunks::<6>();
        if !rest.is_empty() || (frame.has(flag::ACK) && !settings.is_empty()) {
            return Err(Fatal(Code::FrameSize, "SETTINGS has the wrong length"));
        } else if frame.has(flag::ACK) {
            return Ok(Event::None);
        }
        self.charge(settings.len() as u32)?;
        for &[high, low, a, b, c, d] in settings {
            match (u16::from_be_bytes([high, low]), i64::from(u32::from_be_bytes([a, b, c, d]))) {
                (1, _) => self.owes_table_size = true,
                (2, 2..) | (5, ..0x4000 | 0x100_0000..) => return Err(protocol("a setting is out of range")),
                (4, size) => {
                    let change = size - std::mem::replace(&mut self.initial_send_window, size);
                    self.streams.values_mut().for_each(|stream| stream.send_window += change);
                    if size > MAX_WINDOW
                        || self.streams.values().any(|stream| stream.send_window > MAX_WINDOW)
                    {
                        return Err(Fatal(Code::FlowControl, "a window is too large"));
                    }
                }
                _ => {}
            }
        }
        self.has_settings = true;
        frame::write(out, kind::SETTINGS, flag::ACK, 0, &[]);
        Ok(Event::Settings)
    }

    fn window_update<'a>(&mut self, id: StreamId, increment: u32, out: &mut Vec<u8>) -> Outcome<'a> {
        let window = match self.streams.get_mut(&id) {
            Some(stream) => &mut stream.send_window,
            None if id == 0 => &mut self.send_window,
            None => return Ok(Event::None),
        };
        *window += i64::from(increment);
        match (increment, *window) {
            (0, _) => self.stream_error(out, id, Code::Protocol),
            (_, ..=MAX_WINDOW) => Ok(Event::Window),
            _ => self.stream_error(out, id, Code::FlowControl),
        }
    }
}
