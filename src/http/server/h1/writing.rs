//! Encodes the heads of responses.

use http::StatusCode;

use crate::http::server::exchange::Exchange;
use crate::http::server::response_head::{FieldWriter, ResponseHead};
use crate::proto::h1::{Framing, write};
use crate::proto::headers::{Headers, write_field};

/// What a head says besides what the handler gave.
pub(super) struct Envelope<'a> {
    pub date: &'a [u8; 29],
    pub framing: Option<Framing>,
    /// The value of the `Connection` field.
    pub connection: Option<&'static [u8]>,
}

struct Lines<'a>(&'a mut Vec<u8>);

impl FieldWriter for Lines<'_> {
    #[inline]
    fn shared(&mut self, fields: &Headers) {
        if !fields.is_empty() {
            self.0.extend_from_slice(fields.as_lines());
        }
    }

    #[inline]
    fn once(&mut self, fields: &Headers) {
        self.shared(fields);
    }

    fn field(&mut self, name: &str, value: &[u8]) {
        write_field(self.0, name, value);
    }
}

#[inline]
pub(super) fn head(out: &mut Vec<u8>, exchange: &Exchange, head: &ResponseHead<'_>, envelope: Envelope<'_>) {
    write::status_line(out, head.status, head.reason);
    write_field(out, "Date", envelope.date);
    exchange.write_fields(head, &mut Lines(out));
    if let Some(framing) = envelope.framing {
        write::framing_field(out, framing);
    }
    if let Some(options) = envelope.connection {
        write_field(out, "Connection", options);
    }
    out.extend_from_slice(b"\r\n");
}

pub(super) fn interim(out: &mut Vec<u8>, status: StatusCode, fields: &Headers) {
    write::status_line(out, status, None);
    out.extend_from_slice(fields.as_lines());
    out.extend_from_slice(b"\r\n");
}
