//! One HTTP/1.1 connection to a server, which carries one call at a time.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{Call, Message};
use crate::buf::Input;
use crate::error::duplicate;
use crate::http::outflow::Outflow;
use crate::http::{Body, Headers, Method, StatusCode};
use crate::net::{Link, Protocol, Stream};
use crate::proto::h1::{self, Decoder, Framing, HeadLimits, ResponseHead, Scan, Scanner, write};
use crate::proto::headers::write_field;
use crate::reactor::Loop;
use crate::stream::{self, Feed, Pulled};

const LIMITS: HeadLimits = HeadLimits { line_bytes: 16 << 10, head_bytes: 256 << 10, fields: 1024 };

/// Interim responses before the final one.
const MAX_INTERIM: u8 = 32;

pub(super) struct Connection {
    link: Rc<Link>,
    exchange: RefCell<Option<Exchange>>,
    reused: Cell<bool>,
    last_progress: Cell<Instant>,
}

struct Exchange {
    call: Rc<Call>,
    head_only: bool,
    /// What is still to be sent of the request's body.
    outflow: Option<Box<Outflow>>,
    heard: bool,
    interim: u8,
    reading: Reading,
}

enum Reading {
    /// With the part of the head that came earlier.
    Head(Scanner, Vec<u8>),
    Body {
        decoder: Decoder,
        feed: Feed,
        until_close: bool,
        persists: bool,
    },
    /// The body of a redirect is not waited for.
    Redirected {
        status: StatusCode,
        location: Vec<u8>,
        reusable: bool,
    },
}

impl Connection {
    pub fn open(lp: &mut Loop, stream: Stream) -> Rc<Self> {
        let (link, last_progress) = (stream.into_link(), Cell::new(lp.now()));
        let this =
            Rc::new(Self { link, exchange: RefCell::new(None), reused: Cell::new(false), last_progress });
        this.link.attach(lp, &this);
        // The call's timer keeps the loop alive, so that an idle connection does not.
        this.link.run_in_background();
        this
    }

    pub fn is_open(&self) -> bool {
        !self.link.is_closed()
    }

    pub fn close(&self, lp: &mut Loop) {
        self.link.close(lp);
    }

    pub fn begin(self: &Rc<Self>, lp: &mut Loop, call: Rc<Call>, message: &Message, body: Body) {
        let framing = body.length().map_or(Framing::Chunked, Framing::Length);
        let mut output = self.link.output();
        let out = output.tail();
        for part in [message.method.as_str(), " ", message.url.target(), " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        if message.headers.get("Host").is_none() {
            write_field(out, "Host", message.url.authority().as_bytes());
        }
        out.extend_from_slice(message.headers.as_lines());
        if framing != Framing::Length(0)
            || matches!(message.method, Method::POST | Method::PUT | Method::PATCH)
        {
            write::framing_field(out, framing);
        }
        out.extend_from_slice(b"\r\n");
        let outflow = match body {
            Body::Empty => None,
            Body::Bytes(bytes) => {
                output.push(&bytes);
                None
            }
            body => Some(Outflow::new(body.into_reader(), framing)),
        };
        drop(output);
        let (head_only, reading) =
            (message.method == Method::HEAD, Reading::Head(Scanner::default(), Vec::new()));
        self.exchange.replace(Some(Exchange { call, head_only, outflow, heard: false, interim: 0, reading }));
        self.settle(lp);
    }

    /// For how long the server has kept us waiting. Time spent waiting for our own side does not count.
    pub fn silence(&self, lp: &Loop) -> Duration {
        let ours = self.exchange.borrow().as_ref().is_some_and(|exchange| {
            (exchange.outflow.is_some() && self.link.is_drained())
                || matches!(&exchange.reading, Reading::Body { feed, .. } if feed.is_full())
        });
        if ours { Duration::ZERO } else { lp.now() - self.last_progress.get() }
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        self.last_progress.set(lp.now());
        let mut slot = self.exchange.borrow_mut();
        let Some(exchange) = &mut *slot else { return };
        if let Some(outflow) = &mut exchange.outflow {
            outflow.pull(lp, &self.link, Rc::downgrade(self), Self::pulled);
        }
        self.link.flush(lp);
        let ending = match &exchange.reading {
            Reading::Head(..) => None,
            Reading::Redirected { reusable, .. } => Some(*reusable),
            Reading::Body { decoder, persists, .. } if decoder.is_done() => Some(*persists),
            Reading::Body { feed, .. } => feed.is_abandoned().then_some(false),
        };
        if let Some((reusable, exchange)) = ending.and_then(|reusable| Some((reusable, slot.take()?))) {
            drop(slot);
            return self.finish(lp, exchange, reusable);
        }
        match slot.as_ref().map(|exchange| &exchange.reading) {
            Some(Reading::Body { feed, .. }) => {
                let this = Rc::downgrade(self);
                self.link.fill(lp, feed, move |lp| _ = this.upgrade().map(|this| this.settle(lp)));
            }
            _ => self.link.resume(lp),
        }
    }

    fn finish(self: &Rc<Self>, lp: &mut Loop, exchange: Exchange, reusable: bool) {
        if reusable && exchange.outflow.is_none() && self.link.backlog() == 0 {
            self.reused.set(true);
            self.link.resume(lp);
            exchange.call.release(lp, self);
        } else {
            self.close(lp);
        }
        match exchange.reading {
            Reading::Redirected { status, location, .. } => {
                return exchange.call.redirect(lp, status, &location);
            }
            Reading::Body { feed, .. } => feed.end(Ok(())),
            Reading::Head(..) => {}
        }
        exchange.call.end(lp);
    }

    fn pulled(self: Rc<Self>, lp: &mut Loop, pulled: Pulled) {
        let mut slot = self.exchange.borrow_mut();
        let Some(exchange) = &mut *slot else { return };
        let written = exchange.outflow.as_mut().map_or(Ok(None), |outflow| outflow.write(&self.link, pulled));
        if let Ok(None) = written {
            exchange.outflow = None;
        }
        drop(slot);
        match written {
            Ok(_) => self.settle(lp),
            Err(error) => self.failed(lp, error),
        }
    }

    /// Ends the connection, and tells the reader of the body why.
    pub fn interrupt(&self, lp: &mut Loop, error: io::Error) -> Option<(Rc<Call>, bool)> {
        self.close(lp);
        let Exchange { call, heard, reading, .. } = self.exchange.take()?;
        if let Reading::Body { feed, .. } = reading {
            feed.end(Err(error));
        }
        Some((call, heard))
    }
}

impl Exchange {
    fn read(&mut self, lp: &mut Loop, input: Input<'_>) -> Result<(), h1::Error> {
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
                    let data = decoder.decode(&mut rest)?;
                    feed.push(input.keep(data));
                }
                // Nothing was asked for that these bytes could answer.
                Reading::Body { persists: reusable, .. } | Reading::Redirected { reusable, .. } => {
                    *reusable = false;
                    break;
                }
            }
        }
        Ok(())
    }

    fn take_head(&mut self, lp: &mut Loop, head: ResponseHead<'_>) -> Result<(), h1::Error> {
        let ResponseHead { status, fields, framing, persists } = head;
        if status.is_informational() {
            self.interim += 1;
            let expected = status != StatusCode::SWITCHING_PROTOCOLS && self.interim <= MAX_INTERIM;
            return if expected {
                Ok(())
            } else {
                Err(h1::Error::Malformed("an interim response was not expected"))
            };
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
                self.call.deliver(lp, status, headers, body);
                let (decoder, until_close) =
                    (Decoder::new(framing, u64::MAX)?, framing == Framing::UntilClose);
                Reading::Body { decoder, feed, until_close, persists }
            }
        };
        Ok(())
    }
}

impl Protocol for Connection {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        let read = self.exchange.borrow_mut().as_mut().map(|exchange| exchange.read(lp, input));
        match read {
            Some(Ok(())) => self.settle(lp),
            Some(Err(error)) => {
                self.failed(lp, crate::error::context(error.into(), "the response is invalid"))
            }
            None => self.close(lp),
        }
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        let complete = self.exchange.borrow_mut().take_if(|exchange| {
            matches!(exchange.reading, Reading::Body { until_close: true, .. })
                && self.link.confirm_end().is_ok()
        });
        match complete {
            Some(exchange) => self.finish(lp, exchange, false),
            None => self.failed(
                lp,
                io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection too soon"),
            ),
        }
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        self.settle(lp);
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error) {
        if let Some((call, heard)) = self.interrupt(lp, duplicate(&error)) {
            call.broke(lp, error, self.reused.get() && !heard);
        }
    }
}
