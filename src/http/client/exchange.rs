//! One request on a connection, and the reading of its response.

use std::rc::Rc;

use super::{Call, Message};
use crate::buf::Input;
use crate::http::outflow::Outflow;
use crate::http::{Headers, Method, StatusCode};
use crate::proto::h1::{self, Decoder, Framing, HeadLimits, ResponseHead, Scan, Scanner};
use crate::reactor::{Loop, TimerId};
use crate::stream::{self, Feed};

const LIMITS: HeadLimits = HeadLimits { line_bytes: 16 << 10, head_bytes: 256 << 10, fields: 1024 };
/// Interim responses before the final one.
const MAX_INTERIM: u8 = 32;

pub(super) struct Exchange {
    pub call: Rc<Call>,
    /// What is still to be sent of the request's body.
    pub outflow: Option<Box<Outflow>>,
    /// The body waits for a `100 Continue`, until this fires.
    pub invitation: Option<TimerId>,
    pub heard: bool,
    pub reading: Reading,
    head_only: bool,
    upgrades: bool,
    interim: u8,
}

pub(super) enum Reading {
    /// With the part of the head that came earlier.
    Head(Scanner, Vec<u8>),
    Body {
        decoder: Decoder,
        feed: Feed,
        persists: bool,
        is_success: bool,
    },
    /// The body of a redirect is not waited for.
    Redirected {
        status: StatusCode,
        location: Vec<u8>,
        reusable: bool,
    },
    /// With the first bytes of the new protocol.
    Switched(Headers, Vec<u8>),
}

impl Exchange {
    pub fn new(call: Rc<Call>, message: &Message, outflow: Option<Box<Outflow>>) -> Self {
        Self {
            call,
            outflow,
            invitation: None,
            heard: false,
            reading: Reading::Head(Scanner::default(), Vec::new()),
            head_only: message.method == Method::HEAD,
            upgrades: message.upgrades,
            interim: 0,
        }
    }

    /// Whether the body was waiting for an invitation.
    pub fn stop_waiting(&mut self, lp: &mut Loop) -> bool {
        self.invitation.take().map(|timer| lp.clear_timer(timer)).is_some()
    }

    pub fn read(&mut self, lp: &mut Loop, input: Input<'_>) -> Result<(), h1::Error> {
        self.heard = true;
        let mut joined = Vec::new();
        if let Reading::Head(_, earlier) = &mut self.reading
            && !earlier.is_empty()
        {
            joined = std::mem::take(earlier);
            joined.extend_from_slice(input.bytes);
        }
        let input = if joined.is_empty() { input } else { Input::borrowed(&joined) };
        let mut rest = input.bytes;
        while !rest.is_empty() {
            match &mut self.reading {
                Reading::Head(scanner, earlier) => match scanner.scan(rest, &LIMITS)? {
                    Scan::Partial => {
                        *earlier = if rest.len() == joined.len() { joined } else { rest.to_vec() };
                        break;
                    }
                    Scan::EmptyLine => rest = &rest[2..],
                    Scan::Head { length, first_line, fields } => {
                        let head;
                        (head, rest) = rest.split_at(length);
                        h1::with_room(fields, |room| {
                            self.take_head(lp, ResponseHead::parse(head, first_line, room)?)
                        })?;
                    }
                },
                Reading::Body { decoder, feed, .. } if !decoder.is_done() => {
                    feed.push(input.keep(decoder.decode(&mut rest)?));
                }
                Reading::Switched(_, early) => early.extend_from_slice(std::mem::take(&mut rest)),
                // Nothing was asked for that these bytes could answer.
                Reading::Body { persists: reusable, .. } | Reading::Redirected { reusable, .. } => {
                    *reusable = false;
                    break;
                }
            }
        }
        if let Reading::Body { decoder, feed, .. } = &self.reading
            && decoder.is_done()
        {
            feed.end_with(decoder.trailers());
        }
        Ok(())
    }

    fn take_head(&mut self, lp: &mut Loop, head: ResponseHead<'_>) -> Result<(), h1::Error> {
        let ResponseHead { status, fields, framing, mut persists } = head;
        if status.is_informational() {
            return self.take_interim(lp, head);
        } else if self.stop_waiting(lp) {
            // The server has decided without the body, and cannot know that none will come.
            (self.outflow, persists) = (None, false);
        }
        let framing = if self.head_only || !h1::allows_body(status) { Framing::Length(0) } else { framing };
        let headers = Headers::from_parsed(fields);
        self.reading = match self.call.location(status, &headers) {
            Some(location) => Reading::Redirected {
                status,
                location: location.into(),
                reusable: persists && framing == Framing::Length(0),
            },
            None => {
                let (feed, body) = stream::feed(framing.length());
                self.call.deliver(lp, status, headers, body, None);
                Reading::Body {
                    decoder: Decoder::new(framing, u64::MAX)?,
                    feed,
                    persists,
                    is_success: status.is_success(),
                }
            }
        };
        Ok(())
    }

    fn take_interim(&mut self, lp: &mut Loop, head: ResponseHead<'_>) -> Result<(), h1::Error> {
        self.interim += 1;
        match head.status {
            _ if self.interim > MAX_INTERIM => {
                return Err(h1::Error::Malformed("there are too many interim responses"));
            }
            StatusCode::SWITCHING_PROTOCOLS if self.upgrades && self.outflow.is_none() => {
                self.reading = Reading::Switched(Headers::from_parsed(head.fields), Vec::new());
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(h1::Error::Malformed("nobody asked to switch protocols"));
            }
            StatusCode::CONTINUE => _ = self.stop_waiting(lp),
            _ => {}
        }
        Ok(())
    }
}
