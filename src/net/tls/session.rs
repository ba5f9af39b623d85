//! One connection's TLS, as bytes in and bytes out. The link moves them.

use std::io::{self, IoSlice, Write};

use rustls::Connection;

use super::engine::Engine;
use crate::sys::Outgoing;

/// What is encrypted at a time. It stays in the CPU's cache until the kernel has copied it, and a slow
/// client makes us hold no more.
const SEAL_BYTES: usize = 192 << 10;

/// A record's worth, since rustls allocates for each and small blocks are the cheapest.
const WRITE_BYTES: usize = 16 << 10;

const MAX_PIECES: usize = 16;

pub(in crate::net) struct Session {
    /// Away while a job computes a step of the handshake.
    engine: Option<Box<Engine>>,
    /// The latest such job.
    pub job: Option<crate::OpId>,
    /// Plain output of which a part has been sealed.
    unsealed: Option<Outgoing>,
    ending: Ending,
    /// The peer has said that its data is complete.
    pub peer_closed: bool,
    /// Until the first input: a client that does not speak TLS is to be let through, to be told so.
    pub lets_plain_through: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Open,
    Asked,
    Sealed,
}

/// What came of some input.
pub(in crate::net) struct Opened {
    engine: Box<Engine>,
    plain: Vec<u8>,
    /// Whether the peer has closed.
    outcome: io::Result<bool>,
}

impl Opened {
    /// During a handshake this takes up to milliseconds.
    pub fn new(mut engine: Box<Engine>, input: &[u8]) -> Self {
        let mut plain = Vec::with_capacity(input.len());
        let outcome = engine.open(input, &mut plain);
        Self { engine, plain, outcome }
    }
}

impl Session {
    pub(super) fn new(engine: Box<Engine>) -> Self {
        Self {
            engine: Some(engine),
            job: None,
            unsealed: None,
            ending: Ending::Open,
            peer_closed: false,
            lets_plain_through: false,
        }
    }

    fn connection(&self) -> Option<&Connection> {
        self.engine.as_ref()?.connection()
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection().is_none_or(|connection| connection.is_handshaking())
    }

    pub fn is_away(&self) -> bool {
        self.engine.is_none()
    }

    /// Whether a part of a record has come, and not the rest.
    pub fn is_within_record(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| engine.is_within_record())
    }

    pub fn protocol(&self) -> Option<&[u8]> {
        self.connection()?.alpn_protocol()
    }

    pub fn lend(&mut self) -> Box<Engine> {
        self.engine.take().expect("nothing is received while it is away")
    }

    /// Takes the engine back, and returns the plain input.
    pub fn restore(&mut self, Opened { engine, plain, outcome }: Opened) -> io::Result<Vec<u8>> {
        self.engine = Some(engine);
        self.peer_closed |= outcome?;
        Ok(plain)
    }

    pub fn unsealed_bytes(&self) -> usize {
        self.unsealed.as_ref().map_or(0, |rest| rest.len()) + usize::from(self.ending == Ending::Asked)
    }

    /// A `close_notify` is to follow the output.
    pub fn end_output(&mut self) {
        if self.ending == Ending::Open {
            self.ending = Ending::Asked;
        }
    }

    /// The next bytes for the wire: the handshake's, then those of `queued`, then the end.
    pub fn seal(&mut self, queued: &mut Option<Outgoing>) -> Option<Outgoing> {
        let engine = self.engine.as_mut()?;
        let mut sealed = None;
        let mut collect = |engine: &mut Engine| {
            if engine.has_output() {
                engine.take_output(sealed.get_or_insert_with(Outgoing::take).tail());
            }
            sealed.as_ref().map_or(0, |sealed| sealed.len())
        };
        while collect(engine) < SEAL_BYTES
            && let Some(connection) = engine.established()
            && let Some(mut plain) = self.unsealed.take().or_else(|| queued.take())
        {
            let (mut slices, mut room) = ([IoSlice::new(&[]); MAX_PIECES], WRITE_BYTES);
            let pieces = plain.pieces().map_while(|piece| {
                let part = &piece[..piece.len().min(room)];
                room -= part.len();
                (!part.is_empty()).then(|| IoSlice::new(part))
            });
            let count = slices.iter_mut().zip(pieces).map(|(slot, slice)| *slot = slice).count();
            let written =
                connection.writer().write_vectored(&slices[..count]).expect("its buffer has no limit");
            plain.advance(written);
            if plain.is_empty() { plain.recycle() } else { self.unsealed = Some(plain) }
        }
        if self.ending == Ending::Asked
            && self.unsealed.is_none()
            && queued.is_none()
            && let Some(connection) = engine.established()
        {
            self.ending = Ending::Sealed;
            connection.send_close_notify();
            collect(engine);
        }
        sealed
    }
}
