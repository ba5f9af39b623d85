//! A request's body, on its way from the connection to whoever reads it.

use std::io;

use bytes::Bytes;
use http::StatusCode;

use crate::error::RequestError;
use crate::proto::h1;
use crate::proto::headers::Headers;
use crate::reactor::Loop;
use crate::stream::{self, Feed, Reader};

/// A body that nobody reads is skipped if it is no larger. Otherwise its stream or connection ends.
const MAX_SKIPPED_BYTES: u64 = 256 << 10;

/// What a head says of the bytes that follow it.
#[derive(Clone, Copy)]
pub(in crate::http::server) struct Content {
    pub length: Option<u64>,
    pub expects_continue: bool,
}

pub(super) struct Upload {
    pub feed: Feed,
    /// What the limit on a body still allows.
    allowance: u64,
    /// What the head still promises, or 0.
    promised: u64,
    skipped: u64,
    /// The client waits for `100 Continue`.
    owes_continue: bool,
    /// The request was refused, and the reader told so.
    is_rejected: bool,
    pub is_tunnel: bool,
}

impl Upload {
    pub fn new(content: Content, max_bytes: u64) -> (Box<Self>, Reader) {
        let (feed, reader) = stream::feed(content.length);
        feed.mark_as_request_body();
        let upload = Self {
            feed,
            allowance: max_bytes,
            promised: content.length.unwrap_or(0),
            skipped: 0,
            owes_continue: content.expects_continue,
            is_rejected: false,
            is_tunnel: false,
        };
        (Box::new(upload), reader)
    }

    pub fn tunnel() -> (Box<Self>, Reader) {
        let (mut upload, reader) = Self::new(Content { length: None, expects_continue: false }, u64::MAX);
        upload.is_tunnel = true;
        (upload, reader)
    }

    pub fn is_wanted(&self) -> bool {
        !self.is_rejected && !self.feed.is_abandoned()
    }

    pub fn is_being_read(&self) -> bool {
        self.is_wanted() && self.feed.was_asked()
    }

    pub fn is_full(&self) -> bool {
        !self.is_rejected && self.feed.is_full()
    }

    pub fn unread_bytes(&self) -> usize {
        self.feed.unread_bytes()
    }

    pub fn waits_for_client(&self) -> bool {
        !self.owes_continue && !self.is_full()
    }

    /// Whether the end can be reached if nobody reads the rest.
    pub fn can_be_skipped(&self) -> bool {
        !self.owes_continue
            && !self.is_rejected
            && self.skipped.saturating_add(self.promised) <= MAX_SKIPPED_BYTES
    }

    pub fn owes_continue(&self) -> bool {
        self.owes_continue
    }

    /// Returns whether a `100 Continue` was owed, which the caller is then to send.
    pub fn invite(&mut self) -> bool {
        std::mem::take(&mut self.owes_continue)
    }

    pub fn push(&mut self, chunk: Bytes) -> Result<(), RequestError> {
        self.note_arrival(chunk.len());
        self.allowance = self.allowance.checked_sub(chunk.len() as u64).ok_or(h1::Error::BodyTooLarge)?;
        self.feed.push(chunk);
        Ok(())
    }

    pub fn skip(&mut self, count: usize) {
        self.note_arrival(count);
        self.skipped += count as u64;
    }

    fn note_arrival(&mut self, count: usize) {
        self.owes_continue = false;
        self.promised = self.promised.saturating_sub(count as u64);
    }

    pub fn end(&self, trailers: Option<Headers>) {
        self.feed.end_with(trailers);
    }

    pub fn reject(&mut self, cause: RequestError) {
        self.is_rejected = true;
        self.feed.end(Err(cause.into()));
    }

    pub fn break_off(&self, cause: &io::Error) {
        let text = format!("the request's body is incomplete: {cause}");
        self.feed.end(Err(RequestError::new(StatusCode::BAD_REQUEST, text).with_kind(cause.kind())));
    }

    /// Has `wake` called when the reader next does something that the connection must act on.
    pub fn watch(&self, wake: impl FnOnce(&mut Loop) + 'static) {
        if self.owes_continue || self.unread_bytes() > 0 {
            self.feed.on_demand(wake);
        } else {
            self.feed.on_abandon(wake);
        }
    }
}
