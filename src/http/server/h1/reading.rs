//! Cuts a connection's input into heads and pieces of bodies, and keeps what has to wait.

use bytes::{Buf, BytesMut};

use crate::buf::Input;
use crate::error::RequestError;
use crate::http::server::exchange::Exchange;
use crate::proto::h1::{self, Decoder, Framing, HeadLimits, Scan, Scanner};

/// With this much input that has to wait, no more is received.
const MAX_BACKLOG_BYTES: usize = 16 << 10;

/// Input that was not used when it came: part of a head, or what follows a request in progress. It is
/// boxed, since an idle connection has none.
#[derive(Default)]
pub(super) struct Backlog(Option<Box<BytesMut>>);

impl Backlog {
    /// Gives `consume` what has waited and then `input`, and keeps what that leaves of them.
    #[inline]
    pub fn drain<R>(&mut self, input: Input<'_>, consume: impl FnOnce(&Input<'_>, &mut &[u8]) -> R) -> R {
        if let Some(earlier) = &mut self.0 {
            earlier.extend_from_slice(input.bytes);
        }
        let all = self.0.as_deref().map_or(input, |all| Input::borrowed(all));
        let mut rest = all.bytes;
        let outcome = consume(&all, &mut rest);
        match (rest.len(), &mut self.0) {
            (0, _) => self.0 = None,
            (left, Some(all)) => all.advance(all.len() - left),
            (left, None) => self.0 = Some(Box::new(input.bytes[input.bytes.len() - left..].into())),
        }
        outcome
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether it has no start of another request.
    pub fn is_blank(&self) -> bool {
        self.0.as_ref().is_none_or(|bytes| bytes.trim_ascii().is_empty())
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.as_ref().is_some_and(|bytes| bytes.len() >= MAX_BACKLOG_BYTES)
    }
}

/// The bytes of a whole head.
pub(super) struct RawHead<'a> {
    pub bytes: &'a [u8],
    pub first_line: usize,
    pub fields: usize,
}

/// How far the framing of the input has been read.
#[derive(Default)]
pub(super) struct Framer {
    scanner: Scanner,
    /// Counts requests, so that a late answer cannot be taken for the next one's.
    pub serial: u32,
    body: Option<Box<Decoder>>,
}

impl Framer {
    /// Takes a head off `rest`. `None` if only a part of one is there.
    #[inline]
    pub fn next_head<'a>(
        &mut self,
        rest: &mut &'a [u8],
        limits: &HeadLimits,
    ) -> Result<Option<RawHead<'a>>, h1::Error> {
        loop {
            match self.scanner.scan(rest, limits)? {
                Scan::Partial => return Ok(None),
                Scan::EmptyLine => *rest = &rest[2..],
                Scan::Head { length, first_line, fields } => {
                    let bytes;
                    (bytes, *rest) = rest.split_at(length);
                    return Ok(Some(RawHead { bytes, first_line, fields }));
                }
            }
        }
    }

    /// With `max_bytes`, a chunk that is too large is refused when it is announced.
    pub fn expect_body(&mut self, framing: Framing, max_bytes: u64) {
        let max_bytes = if framing == Framing::Chunked { max_bytes } else { u64::MAX };
        self.body = Decoder::new(framing, max_bytes).ok().map(Box::new);
    }

    /// Moves one piece of the body from `rest` to `exchange`.
    pub fn pass_on(
        &mut self,
        exchange: &mut Exchange,
        input: &Input<'_>,
        rest: &mut &[u8],
    ) -> Result<(), RequestError> {
        let decoder = self.body.as_mut().expect("an exchange that is uploading has a body");
        let before = rest.len();
        let data = decoder.decode(rest)?;
        if exchange.wants_data() {
            exchange.on_data(input.keep(data))?;
        } else {
            exchange.on_skipped(before - rest.len());
        }
        if let Some(decoder) = self.body.take_if(|decoder| decoder.is_done()) {
            exchange.on_end(decoder.trailers());
        }
        Ok(())
    }
}
