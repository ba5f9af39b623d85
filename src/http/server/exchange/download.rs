//! A response's body that did not leave with its head.
//!
//! Nothing is fetched that could not be sent, and what has been fetched counts against the process's budget.

use std::io;
use std::rc::Rc;

use bytes::Bytes;

use crate::fs::Contents;
use crate::http::server::deadlines::Wait;
use crate::proto::h1::Framing;
use crate::proto::h1::write::Encoder;
use crate::proto::headers::Headers;
use crate::reactor::OpId;
use crate::stream::{Pulled, Reader, Reservation, Source};

/// What a connection can take of a response just now.
#[derive(Clone, Copy)]
pub(in crate::http::server) struct Room {
    /// The bytes that it can send.
    pub send: usize,
    /// The bytes that are worth fetching, which is 0 behind a shut window. `None` forbids any fetch.
    pub fetch: Option<usize>,
    /// The bytes of this response that it still holds itself.
    pub unsent: usize,
}

/// What a connection is to do next for an exchange.
pub(in crate::http::server) enum Step {
    /// Send `100 Continue`.
    Continue,
    /// Send these bytes of the body, and then end it if `is_last`.
    Data { chunk: Bytes, is_last: bool },
    /// Have the next chunk pulled, for [`Exchange::on_pulled`](super::Exchange::on_pulled).
    Pull,
    /// Send what can be sent of a file, and tell [`Exchange::on_file_sent`](super::Exchange::on_file_sent).
    File(Contents),
    /// End the body, with these trailers.
    End(Option<Headers>),
    /// The body cannot be completed, and must not look as if it were.
    Abort(io::Error),
}

pub(super) struct Download {
    /// What is to be sent next.
    chunk: Bytes,
    rest: Rest,
    /// The deadline while more is being fetched.
    pace: Wait,
    held: Reservation,
}

/// What follows the chunk at hand.
enum Rest {
    Nothing,
    Stream {
        reader: Reader,
        length: Encoder,
        is_pulling: bool,
    },
    File(Contents),
    /// The connection is sending some of a file, by this job once it has one.
    FileInFlight(Option<OpId>),
    End(Option<Headers>),
    Failure(io::Error),
}

impl Download {
    fn new(chunk: Bytes, rest: Rest, pace: Wait) -> Box<Self> {
        Box::new(Self { chunk, rest, pace, held: Reservation::default() })
    }

    pub fn of_bytes(bytes: Bytes) -> Box<Self> {
        Self::new(bytes, Rest::Nothing, Wait::Send)
    }

    pub fn of_file(contents: Contents) -> Box<Self> {
        Self::new(Bytes::new(), Rest::File(contents), Wait::Disk)
    }

    pub fn of_stream(reader: Reader, length: Option<u64>, pace: Wait) -> Box<Self> {
        let length = Encoder(length.map_or(Framing::UntilClose, Framing::Length));
        Self::new(Bytes::new(), Rest::Stream { reader, length, is_pulling: false }, pace)
    }

    pub fn is_file(&self) -> bool {
        matches!(self.rest, Rest::File(_) | Rest::FileInFlight(_))
    }

    pub fn waits_for(&self) -> Wait {
        match self.rest {
            Rest::Stream { is_pulling: true, .. } | Rest::FileInFlight(_) => self.pace,
            _ => Wait::Send,
        }
    }

    pub fn poll(&mut self, room: Room) -> Option<Step> {
        if !self.chunk.is_empty() {
            let chunk = self.chunk.split_to(self.chunk.len().min(room.send));
            let is_last = self.chunk.is_empty() && matches!(self.rest, Rest::Nothing);
            self.count(room);
            return (!chunk.is_empty()).then_some(Step::Data { chunk, is_last });
        }
        match std::mem::replace(&mut self.rest, Rest::Nothing) {
            Rest::End(trailers) => Some(Step::End(trailers)),
            Rest::Failure(error) => Some(Step::Abort(error)),
            Rest::File(contents) if room.fetch.is_some() => {
                self.rest = Rest::FileInFlight(None);
                Some(Step::File(contents))
            }
            rest => {
                self.rest = rest;
                self.poll_stream(room)
            }
        }
    }

    /// Bytes that came from memory are not counted, since they are mostly a cache's.
    fn count(&mut self, room: Room) {
        if matches!(self.rest, Rest::Stream { .. }) {
            self.held.resize(self.chunk.len() + room.unsent);
        }
    }

    fn poll_stream(&mut self, room: Room) -> Option<Step> {
        self.count(room);
        let Rest::Stream { reader, length, is_pulling } = &mut self.rest else { return None };
        let bytes = room.fetch.filter(|_| !*is_pulling)?;
        reader.set_room(bytes);
        // The end needs no room, and the client may open its window no further until it has that.
        let may_end_here = matches!(length.0, Framing::Length(0) | Framing::UntilClose);
        *is_pulling = bytes > 0 || may_end_here;
        is_pulling.then_some(Step::Pull)
    }

    pub fn source(&self) -> Option<Rc<dyn Source>> {
        if let Rest::Stream { reader, .. } = &self.rest { Some(reader.source()) } else { None }
    }

    pub fn on_pulled(&mut self, pulled: Pulled) {
        let Rest::Stream { reader, length, is_pulling } = &mut self.rest else { return };
        *is_pulling = false;
        let checked = pulled.and_then(|chunk| match chunk {
            Some(chunk) => length.count(&chunk).map(|()| Some(chunk)),
            None => length.check_complete().map(|()| None),
        });
        match checked {
            Ok(Some(chunk)) => {
                self.held.resize(self.held.bytes() + chunk.len());
                self.chunk = chunk;
            }
            Ok(None) => self.rest = Rest::End(reader.trailers().take()),
            Err(error) => self.rest = Rest::Failure(error),
        }
    }

    pub fn set_file_job(&mut self, job: OpId) {
        self.rest = Rest::FileInFlight(Some(job));
    }

    pub fn file_job(&self) -> Option<OpId> {
        if let Rest::FileInFlight(job) = self.rest { job } else { None }
    }

    pub fn on_file_sent(&mut self, rest: io::Result<Option<Contents>>) {
        self.rest = match rest {
            Ok(Some(contents)) => Rest::File(contents),
            Ok(None) => Rest::End(None),
            Err(error) => Rest::Failure(error),
        };
    }
}
