//! What the multiplexer sends, as HTTP/2 frames.

use core::fmt::NumBuffer;
use std::rc::Rc;

use bytes::Bytes;
use http::StatusCode;

use crate::http::server::mux::{Reset, StreamHead, StreamWire};
use crate::http::server::response::ExchangeId;
use crate::http::server::response_head::FieldWriter;
use crate::net::Link;
use crate::proto::h2::hpack::{self, Known};
use crate::proto::h2::{Code, Session, StreamId};
use crate::proto::headers::Headers;
use crate::stream::budget;

/// With this much output unsent, no more bodies are added to it.
pub(super) const MAX_UNSENT_BYTES: usize = 128 << 10;

pub(super) struct Wire {
    pub session: Session,
    pub link: Rc<Link>,
}

struct Block<'a>(&'a mut Vec<u8>);

impl FieldWriter for Block<'_> {
    #[inline]
    fn shared(&mut self, fields: &Headers) {
        if !fields.is_empty() {
            self.0.extend_from_slice(fields.as_block());
        }
    }

    #[inline]
    fn once(&mut self, fields: &Headers) {
        fields.write_block(self.0);
    }

    fn field(&mut self, name: &str, value: &[u8]) {
        hpack::write_field(self.0, name, value);
    }
}

impl StreamWire for Wire {
    #[inline]
    fn window(&self, id: ExchangeId) -> usize {
        self.session.send_window(id as StreamId)
    }

    #[inline]
    fn has_window(&self) -> bool {
        self.session.has_send_window()
    }

    #[inline]
    fn has_room(&self) -> bool {
        let unsent = self.link.backlog();
        unsent < MAX_UNSENT_BYTES / 8 || (unsent < MAX_UNSENT_BYTES && !budget::is_tight())
    }

    fn peer_may_send(&self, id: ExchangeId) -> bool {
        self.session.peer_may_send(id as StreamId)
    }

    fn interim(&mut self, id: ExchangeId, status: StatusCode, fields: &Headers) {
        self.session.send_headers(self.link.output().tail(), id as StreamId, false, |out| {
            hpack::write_status(out, status);
            fields.write_block(out);
        });
    }

    #[inline]
    fn head(&mut self, id: ExchangeId, StreamHead { exchange, head, date, length, ends }: StreamHead<'_>) {
        self.session.send_headers(self.link.output().tail(), id as StreamId, ends, |out| {
            hpack::write_status(out, head.status);
            hpack::write_known(out, Known::Date, date);
            exchange.write_fields(head, &mut Block(out));
            if let Some(length) = length {
                hpack::write_known(
                    out,
                    Known::ContentLength,
                    length.format_into(&mut NumBuffer::new()).as_bytes(),
                );
            }
        });
    }

    #[inline]
    fn data(&mut self, id: ExchangeId, chunk: Bytes, ends: bool) {
        self.session.send_data(&mut self.link.output(), id as StreamId, &chunk, ends);
    }

    fn trailers(&mut self, id: ExchangeId, fields: &Headers) {
        self.session
            .send_headers(self.link.output().tail(), id as StreamId, true, |out| fields.write_block(out));
    }

    fn credit(&mut self, id: ExchangeId, bytes: usize) {
        self.session.credit(self.link.output().tail(), id as StreamId, bytes as u32);
    }

    fn widen(&mut self, id: ExchangeId, bytes: usize) {
        self.session.widen(self.link.output().tail(), id as StreamId, bytes as u32);
    }

    fn reset(&mut self, id: ExchangeId, why: Reset) {
        let code = match why {
            Reset::Done => Code::NoError,
            Reset::Cancelled => Code::Cancel,
            Reset::Failed => Code::Internal,
        };
        self.session.reset(self.link.output().tail(), id as StreamId, code);
    }

    #[inline]
    fn close(&mut self, id: ExchangeId) {
        self.session.close(id as StreamId);
    }

    fn set_orphan(&mut self, id: ExchangeId, is_orphan: bool) {
        self.session.set_orphan(id as StreamId, is_orphan);
    }
}
