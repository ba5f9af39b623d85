//! Takes a body out of its framing. It keeps no bytes but the trailers, so a cut can fall anywhere.

use super::error::Error;
use crate::proto::headers::Headers;
use crate::proto::text::is_field_text;

/// The most framing between two pieces of data: a chunk's size and extensions, or the trailers.
const MAX_FRAMING_BYTES: u32 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    /// The body ends when the connection does.
    UntilClose,
}

impl Framing {
    pub fn length(self) -> Option<u64> {
        if let Self::Length(length) = self { Some(length) } else { None }
    }
}

pub struct Decoder {
    framing: Framing,
    state: State,
    /// Of this chunk, or of the whole body.
    remaining: u64,
    allowance: u64,
    framing_bytes: u32,
    trailers: Vec<u8>,
    takes_bare_lf: bool,
}

/// What is expected next.
#[derive(Clone, Copy, PartialEq)]
enum State {
    FirstDigit,
    Digit,
    Semicolon,
    Extension,
    SizeLf,
    Data,
    DataCr,
    DataLf,
    TrailerStart,
    Trailer,
    TrailerLf,
    LastLf,
    Nothing,
}

impl Decoder {
    pub fn new(framing: Framing, max_bytes: u64) -> Result<Self, Error> {
        let (state, remaining) = match framing {
            Framing::Length(length) if length > max_bytes => return Err(Error::BodyTooLarge),
            Framing::Length(0) => (State::Nothing, 0),
            Framing::Length(length) => (State::Data, length),
            Framing::Chunked => (State::FirstDigit, 0),
            Framing::UntilClose => (State::Data, u64::MAX),
        };
        Ok(Self {
            framing,
            state,
            remaining,
            allowance: max_bytes,
            framing_bytes: 0,
            trailers: Vec::new(),
            takes_bare_lf: false,
        })
    }

    /// Makes a decoder without a limit, whose lines may end in LF alone.
    pub fn for_response(framing: Framing) -> Result<Self, Error> {
        Ok(Self { takes_bare_lf: true, ..Self::new(framing, u64::MAX)? })
    }

    pub fn framing(&self) -> Framing {
        self.framing
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Nothing
    }

    /// The fields that followed a body which is done.
    pub fn trailers(&self) -> Option<Headers> {
        let lines = self.trailers.split_inclusive(|&byte| byte == b'\r');
        Headers::from_trailers(lines.filter_map(|line| {
            let (name, value) = line.split_at(memchr::memchr(b':', line)?);
            Some((name, value[1..].trim_ascii()))
        }))
    }

    /// Consumes from the front of `input` up to the end of the next piece of data, which may be empty.
    pub fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<&'a [u8], Error> {
        while !matches!(self.state, State::Data | State::Nothing)
            && let Some(&byte) = input.split_off_first()
        {
            self.framing_bytes += 1;
            if self.framing_bytes > MAX_FRAMING_BYTES {
                return Err(Error::Malformed("a chunk's extensions or the trailers are too long"));
            }
            let follows_cr =
                matches!(self.state, State::SizeLf | State::DataLf | State::TrailerLf | State::LastLf);
            if byte == b'\n' && self.takes_bare_lf && !follows_cr {
                self.advance(b'\r')?;
            }
            self.advance(byte)?;
        }
        if self.state != State::Data {
            return Ok(&[]);
        }
        let data;
        (data, *input) = input.split_at(self.remaining.min(input.len() as u64) as usize);
        self.remaining -= data.len() as u64;
        if self.remaining == 0 {
            self.framing_bytes = 0;
            self.state = if self.framing == Framing::Chunked { State::DataCr } else { State::Nothing };
        }
        Ok(data)
    }

    fn advance(&mut self, byte: u8) -> Result<(), Error> {
        self.state = self.after(byte)?;
        if matches!(self.state, State::Trailer | State::TrailerLf) {
            self.trailers.push(byte);
        }
        Ok(())
    }

    fn after(&mut self, byte: u8) -> Result<State, Error> {
        use State::*;
        if let (FirstDigit | Digit, Some(digit)) = (self.state, char::from(byte).to_digit(16)) {
            let shifted =
                self.remaining.checked_mul(16).ok_or(Error::Malformed("a chunk's size is too large"))?;
            self.remaining = shifted + u64::from(digit);
            return Ok(Digit);
        }
        Ok(match (self.state, byte) {
            (Digit | Semicolon, b' ' | b'\t') => Semicolon,
            (Digit | Semicolon, b';') => Extension,
            (Digit | Semicolon | Extension, b'\r') => SizeLf,
            (Extension, _) if is_field_text(byte) => Extension,
            (SizeLf, b'\n') if self.remaining == 0 => TrailerStart,
            (SizeLf, b'\n') => {
                self.allowance = self.allowance.checked_sub(self.remaining).ok_or(Error::BodyTooLarge)?;
                Data
            }
            (DataCr, b'\r') => DataLf,
            (DataLf, b'\n') => FirstDigit,
            (TrailerStart, b'\r') => LastLf,
            (Trailer, b'\r') => TrailerLf,
            (TrailerStart | Trailer, _) if is_field_text(byte) => Trailer,
            (TrailerLf, b'\n') => TrailerStart,
            (LastLf, b'\n') => Nothing,
            _ => return Err(Error::Malformed("the chunked framing is malformed")),
        })
    }
}
