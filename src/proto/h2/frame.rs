//! Frames, in and out.

use super::{Code, Fatal, StreamId};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The protocol's default, which we keep in both directions.
pub const MAX_PAYLOAD_BYTES: usize = 16 << 10;

pub const HEAD_BYTES: usize = 9;

pub mod kind {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const PRIORITY: u8 = 2;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PUSH_PROMISE: u8 = 5;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
}

pub mod flag {
    pub const END_STREAM: u8 = 1;
    pub const ACK: u8 = 1;
    pub const END_HEADERS: u8 = 4;
    pub const PADDED: u8 = 8;
    pub const PRIORITY: u8 = 0x20;
}

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream: StreamId,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn unpadded(&self) -> Result<&'a [u8], Fatal> {
        match self.payload {
            payload if !self.has(flag::PADDED) => Ok(payload),
            [] => Err(Fatal(Code::FrameSize, "a padded frame is empty")),
            [padding, rest @ ..] => {
                let length = rest.len().checked_sub(usize::from(*padding));
                length
                    .map(|length| &rest[..length])
                    .ok_or(Fatal(Code::Protocol, "the padding is longer than its frame"))
            }
        }
    }
}

/// The 31 bits after a reserved one.
pub fn number(bytes: [u8; 4]) -> u32 {
    u32::from_be_bytes(bytes) & i32::MAX as u32
}

#[inline]
pub fn head(kind: u8, flags: u8, stream: StreamId, length: usize) -> [u8; HEAD_BYTES] {
    let ([_, high, middle, low], [a, b, c, d]) = ((length as u32).to_be_bytes(), stream.to_be_bytes());
    [high, middle, low, kind, flags, a, b, c, d]
}

pub fn write(out: &mut Vec<u8>, kind: u8, flags: u8, stream: StreamId, payload: &[u8]) {
    out.extend_from_slice(&head(kind, flags, stream, payload.len()));
    out.extend_from_slice(payload);
}

/// Takes the preface, and then frames. Only a frame that spans two inputs is copied.
#[derive(Default)]
pub struct Framer {
    preface_seen: usize,
    partial: Vec<u8>,
    /// `partial` holds the frame that was returned last.
    spent: bool,
}

impl Framer {
    pub fn is_in_mid_frame(&self) -> bool {
        self.preface_seen < PREFACE.len() || !(self.spent || self.partial.is_empty())
    }

    /// `None` when all the input is used.
    #[inline]
    pub fn next<'s, 'i: 's>(&'s mut self, input: &mut &'i [u8]) -> Result<Option<Frame<'s>>, Fatal> {
        while self.preface_seen < PREFACE.len()
            && let Some(&byte) = input.split_off_first()
        {
            if byte != PREFACE[self.preface_seen] {
                return Err(Fatal(Code::Protocol, "the connection's preface is wrong"));
            }
            self.preface_seen += 1;
        }
        if std::mem::take(&mut self.spent) {
            self.partial = Vec::new();
        }
        if self.partial.is_empty()
            && let Some(whole) = input.split_off(..size(input)?)
        {
            return Ok(Some(parse(whole)));
        }
        while let missing @ 1.. = size(&self.partial)? - self.partial.len() {
            let Some(more @ [_, ..]) = input.split_off(..missing.min(input.len())) else { return Ok(None) };
            self.partial.extend_from_slice(more);
        }
        self.spent = true;
        Ok(Some(parse(&self.partial)))
    }
}

/// Of the frame that `bytes` begin, or of its head while that is incomplete.
#[inline]
fn size(bytes: &[u8]) -> Result<usize, Fatal> {
    let Some(&[high, middle, low, ..]) = bytes.first_chunk::<HEAD_BYTES>() else { return Ok(HEAD_BYTES) };
    match u32::from_be_bytes([0, high, middle, low]) as usize {
        length @ ..=MAX_PAYLOAD_BYTES => Ok(HEAD_BYTES + length),
        _ => Err(Fatal(Code::FrameSize, "a frame is over 16 KiB")),
    }
}

#[inline]
fn parse(whole: &[u8]) -> Frame<'_> {
    let (&[_, _, _, kind, flags, a, b, c, d], payload) =
        whole.split_first_chunk().expect("a frame has a head");
    Frame { kind, flags, stream: number([a, b, c, d]), payload }
}
