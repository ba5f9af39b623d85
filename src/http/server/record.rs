//! What is known of an exchange when it has ended, for logs and metrics.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use http::Version;

use super::Request;
use crate::reactor::Loop;

/// One request and its answer, from [`Server::on_exchange`](super::Server::on_exchange).
///
/// The texts are as the client sent them, so escape them. All are empty for a request that was too
/// malformed to read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Record<'a> {
    /// As [`Request::client_ip`].
    pub client: Option<IpAddr>,
    /// The method.
    pub method: &'a [u8],
    /// The host and the port that were asked for.
    pub authority: &'a [u8],
    /// The path and the query.
    pub target: &'a [u8],
    /// The `Referer` field.
    pub referer: &'a [u8],
    /// The `User-Agent` field.
    pub user_agent: &'a [u8],
    /// The version of HTTP.
    pub version: Version,
    /// The status; 499 if the client left before there was one.
    pub status: u16,
    /// How much of the response's body was sent.
    pub body_bytes: u64,
    /// From the arrival of the request's head until the last of the response was queued.
    pub duration: Duration,
}

/// A record in the making. The head that it is copied from does not last.
pub(super) struct Trace {
    texts: Vec<u8>,
    ends: [usize; 5],
    client: Option<IpAddr>,
    version: Version,
    began: Instant,
    pub status: u16,
    pub body_bytes: u64,
}

impl Trace {
    /// Reuses the memory of `spare`.
    pub fn begin(
        spare: Option<Box<Self>>,
        lp: &Loop,
        client: Option<IpAddr>,
        request: Option<&Request<'_>>,
    ) -> Box<Self> {
        let (version, began) = (request.map_or(Version::HTTP_11, Request::version), lp.now());
        let blank = |texts| Self { texts, ends: [0; 5], client, version, began, status: 499, body_bytes: 0 };
        let mut trace = spare.unwrap_or_else(|| Box::new(blank(Vec::new())));
        trace.texts.clear();
        *trace = blank(std::mem::take(&mut trace.texts));
        if let Some(request) = request {
            let field = |wanted| {
                request
                    .headers()
                    .find(|field| field.0.eq_ignore_ascii_case(wanted))
                    .map_or(&[][..], |field| field.1)
            };
            let texts = [request.method.as_str(), request.authority, request.target].map(str::as_bytes);
            for (index, text) in texts.into_iter().chain([field("referer"), field("user-agent")]).enumerate()
            {
                trace.texts.extend_from_slice(text);
                trace.ends[index] = trace.texts.len();
            }
        }
        trace
    }

    pub fn record(&self) -> Record<'_> {
        let mut start = 0;
        let [method, authority, target, referer, user_agent] =
            self.ends.map(|end| &self.texts[std::mem::replace(&mut start, end)..end]);
        let Self { client, version, status, body_bytes, began, .. } = *self;
        Record {
            client,
            method,
            authority,
            target,
            referer,
            user_agent,
            version,
            status,
            body_bytes,
            duration: began.elapsed(),
        }
    }
}
