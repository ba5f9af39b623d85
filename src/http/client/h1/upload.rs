//! The sending of a request.

use std::io;

use http::Method;

use crate::buf::SendQueue;
use crate::http::body::Body;
use crate::http::client::transport::Outbound;
use crate::proto::h1::Framing;
use crate::proto::h1::write::{self, Encoder};
use crate::proto::headers::write_field;
use crate::reactor::{Callback, Loop, TimerId};
use crate::stream::{Pulled, Reader};

/// With this much output unsent, no more of a body is read.
const MAX_BACKLOG_BYTES: usize = 128 << 10;

/// A request's body that is still to be read.
pub(super) struct Upload {
    reader: Reader,
    encoder: Encoder,
    is_pulling: bool,
    was_pulled: bool,
    /// The body waits for a `100 Continue`, until this fires.
    pub invitation: Option<TimerId>,
}

/// Queues the head of a request and a body that is in memory, and returns one that is not.
pub(super) fn begin(out: &mut SendQueue, request: &Outbound, body: Body) -> Option<Box<Upload>> {
    let framing = body.length().map_or(Framing::Chunked, Framing::Length);
    let has_body =
        !matches!(body, Body::Empty) || matches!(request.method, Method::POST | Method::PUT | Method::PATCH);
    write_head(out.tail(), request, has_body.then_some(framing));
    match body {
        Body::Empty => None,
        Body::Bytes(bytes) => {
            out.push(&bytes);
            None
        }
        body => Some(Box::new(Upload {
            reader: body.into_reader(),
            encoder: Encoder(framing),
            is_pulling: false,
            was_pulled: false,
            invitation: None,
        })),
    }
}

fn write_head(out: &mut Vec<u8>, request: &Outbound, framing: Option<Framing>) {
    for part in [request.method.as_str(), " ", request.url.target(), " HTTP/1.1\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    if request.headers.get("Host").is_none() {
        write_field(out, "Host", request.url.authority().as_bytes());
    }
    out.extend_from_slice(request.headers.as_lines());
    if let Some(protocols) = &request.upgrade {
        write_field(out, "Connection", b"Upgrade");
        write_field(out, "Upgrade", protocols.as_bytes());
    } else if request.accepts_trailers {
        write_field(out, "Connection", b"TE");
        write_field(out, "TE", b"trailers");
    }
    if let Some(framing) = framing {
        write::framing_field(out, framing);
    }
    out.extend_from_slice(b"\r\n");
}

impl Upload {
    /// Ends the wait for an invitation, and returns whether there was one.
    pub fn stop_waiting(&mut self, lp: &mut Loop) -> bool {
        let Some(timer) = self.invitation.take() else { return false };
        lp.clear_timer(timer);
        true
    }

    /// Asks for the next chunk if that is due. `done` is to pass it to [`Self::write`].
    pub fn pull(&mut self, lp: &mut Loop, backlog_bytes: usize, done: impl Callback<Pulled>) {
        if !self.is_pulling && self.invitation.is_none() && backlog_bytes < MAX_BACKLOG_BYTES {
            self.is_pulling = true;
            self.was_pulled = true;
            self.reader.pull(lp, done);
        }
    }

    /// Queues what was pulled, and returns whether that was the end.
    pub fn write(&mut self, out: &mut SendQueue, pulled: Pulled) -> io::Result<bool> {
        self.is_pulling = false;
        match pulled? {
            Some(chunk) => self.encoder.data(out, &chunk).map(|()| false),
            None => self.encoder.end(out, self.reader.trailers().take().as_ref()).map(|()| true),
        }
    }

    /// Returns the body, if nothing has been read from it.
    pub fn into_unread(self) -> Option<Body> {
        (!self.was_pulled).then(|| self.reader.into())
    }
}
