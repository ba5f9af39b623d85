//! The reading of a response: its interim heads, its final head and its body.

use std::rc::Rc;
use std::time::Duration;

use http::{Method, StatusCode};

use crate::buf::Input;
use crate::http::client::response::ClientResponse;
use crate::http::client::transport::Outbound;
use crate::proto::h1::{self, Decoder, Framing, HeadLimits, ResponseHead, ResponseReader};
use crate::proto::headers::Headers;
use crate::stream::{self, Feed, Reader, Writer};

const LIMITS: HeadLimits = HeadLimits { line_bytes: 16 << 10, head_bytes: 256 << 10, fields: 1024 };
const MAX_INTERIM: u16 = 10_000;

pub(super) struct Download {
    pub stage: Stage,
    /// Some input has come.
    pub has_begun: bool,
    /// The connection can take another request, as far as the response goes.
    pub persists: bool,
    pub keep_alive: Option<Duration>,
    url: Rc<str>,
    head_only: bool,
    upgrades: bool,
    interim_count: u16,
}

pub(super) enum Stage {
    Head(ResponseReader),
    Body {
        decoder: Decoder,
        feed: Feed,
        is_success: bool,
    },
    /// With the first bytes of the new protocol.
    Switched(ResponseHead, Vec<u8>),
}

/// What some input has brought for the observer.
#[derive(Default)]
pub(super) struct News {
    pub interim: Vec<(StatusCode, Headers)>,
    /// The server has asked for the request's body.
    pub is_invited: bool,
    pub response: Option<ClientResponse>,
}

impl Download {
    pub fn new(request: &Outbound) -> Self {
        Self {
            stage: Stage::Head(ResponseReader::default()),
            has_begun: false,
            persists: false,
            keep_alive: None,
            url: Rc::clone(&request.url.text),
            head_only: request.method == Method::HEAD,
            upgrades: request.upgrade.is_some(),
            interim_count: 0,
        }
    }

    /// Takes in `input`. `news` has what came before any error.
    pub fn read(&mut self, input: Input<'_>, news: &mut News) -> Result<(), h1::Error> {
        self.has_begun = true;
        let mut rest = input.bytes;
        while !rest.is_empty() {
            match &mut self.stage {
                Stage::Head(reader) => match reader.read(&mut rest, &LIMITS)? {
                    Some(head) if head.status.is_informational() => self.take_interim(head, news)?,
                    Some(head) => news.response = Some(self.take_final(head)?),
                    None => {}
                },
                Stage::Body { decoder, feed, .. } if !decoder.is_done() => {
                    feed.push(input.keep(decoder.decode(&mut rest)?));
                }
                Stage::Body { .. } => {
                    // Nothing was asked for that these bytes could answer.
                    self.persists = false;
                    break;
                }
                Stage::Switched(_, early) => early.extend_from_slice(std::mem::take(&mut rest)),
            }
        }
        if let Stage::Body { decoder, feed, .. } = &self.stage
            && decoder.is_done()
        {
            feed.end_with(decoder.trailers());
        }
        Ok(())
    }

    fn take_interim(&mut self, head: ResponseHead, news: &mut News) -> Result<(), h1::Error> {
        self.interim_count += 1;
        match head.status {
            _ if self.interim_count > MAX_INTERIM => {
                return Err(h1::Error::Malformed("there are too many interim responses"));
            }
            StatusCode::SWITCHING_PROTOCOLS if self.upgrades => {
                self.stage = Stage::Switched(head, Vec::new());
                news.is_invited = true;
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(h1::Error::Malformed("nobody asked to switch protocols"));
            }
            StatusCode::CONTINUE => news.is_invited = true,
            status => news.interim.push((status, head.headers)),
        }
        Ok(())
    }

    fn take_final(&mut self, head: ResponseHead) -> Result<ClientResponse, h1::Error> {
        let has_body = !self.head_only && h1::allows_body(head.status);
        let framing = if has_body { head.framing } else { Framing::Length(0) };
        self.persists = head.persists && (has_body || !self.risks_stray_body(&head));
        self.keep_alive = head.keep_alive();
        let (feed, body) = stream::feed(framing.length());
        let decoder = Decoder::for_response(framing)?;
        self.stage = Stage::Body { decoder, feed, is_success: head.status.is_success() };
        Ok(response(head, Rc::clone(&self.url), body, None))
    }

    /// Whether a response that may have no body announces one. Careless servers then send it, at any time
    /// later, and it would be taken for the next response.
    fn risks_stray_body(&self, head: &ResponseHead) -> bool {
        let is_announced = match head.framing {
            Framing::Length(length) => length > 0,
            Framing::Chunked => true,
            Framing::UntilClose => self.head_only,
        };
        // A login of this kind can only go on over the same connection.
        let continues_login =
            |challenge: &[u8]| challenge.starts_with(b"NTLM ") || challenge.starts_with(b"Negotiate ");
        is_announced && !head.headers.values("WWW-Authenticate").any(continues_login)
    }

    /// Returns the response of a 101. `open` makes the tunnel, given its first bytes.
    pub fn into_tunnel(self, open: impl FnOnce(Vec<u8>) -> (Reader, Writer)) -> Option<ClientResponse> {
        let Stage::Switched(head, early) = self.stage else { return None };
        let (body, tunnel) = open(early);
        Some(response(head, self.url, body, Some(tunnel)))
    }
}

fn response(head: ResponseHead, url: Rc<str>, body: Reader, tunnel: Option<Writer>) -> ClientResponse {
    ClientResponse { status: head.status, reason: head.reason, headers: head.headers, body, tunnel, url }
}
