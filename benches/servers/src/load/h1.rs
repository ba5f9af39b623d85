//! HTTP/1.1, and messages through a WebSocket.

use std::collections::VecDeque;
use std::io::Write;

use httparse::Status;

use super::{Fault, Flight, Transport};
use crate::scenarios::{Ask, Manner};

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
/// A masked binary frame of 64 bytes.
const MESSAGE: [u8; 70] = {
    let mut frame = [0; 70];
    (frame[0], frame[1]) = (0x82, 0x80 | 64);
    frame
};

pub struct Codec<'a> {
    fields: String,
    manner: Manner,
    flights: VecDeque<Flight<'a>>,
    /// Part of a head, or of a chunk's size.
    pending: Vec<u8>,
    expecting: Expecting,
    closes: bool,
    switched: bool,
}

#[derive(Clone, Copy)]
enum Expecting {
    Head,
    Body(usize),
    ChunkSize,
    /// With its line end.
    Chunk(usize),
}

impl<'a> Codec<'a> {
    pub fn new(headers: &[(&str, String)], manner: Manner) -> Self {
        let mut fields =
            String::from_iter(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        match manner {
            Manner::NewConnection => fields += "Connection: close\r\n",
            Manner::Upload(size) => fields += &format!("Content-Length: {size}\r\n"),
            Manner::WebSocket => fields += UPGRADE,
            _ => {}
        }
        Self {
            fields,
            manner,
            flights: VecDeque::new(),
            pending: Vec::new(),
            expecting: Expecting::Head,
            closes: false,
            switched: false,
        }
    }

    /// How much of `input` that took; `None` if it is not all there.
    fn head(&mut self, input: &[u8]) -> Result<Option<usize>, Fault> {
        let mut room = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut room);
        let Status::Complete(length) = head.parse(input)? else { return Ok(None) };
        let field = |name: &str| {
            head.headers.iter().find(|field| field.name.eq_ignore_ascii_case(name)).map(|field| field.value)
        };
        let status = head.code.unwrap_or(0);
        (self.closes, self.switched) = (field("connection") == Some(b"close"), status == 101);
        self.flights.front_mut().ok_or("it answered unasked")?.status =
            if self.switched { 200 } else { status };
        self.expecting = match field("content-length") {
            _ if matches!(status, 101 | 204 | 304) => Expecting::Body(0),
            Some(length) => Expecting::Body(str::from_utf8(length)?.parse()?),
            None => Expecting::ChunkSize,
        };
        Ok(Some(length))
    }
}

impl<'a> super::Codec<'a> for Codec<'a> {
    fn send(&mut self, mut flight: Flight<'a>, out: &mut Vec<u8>) {
        if self.switched {
            out.extend(MESSAGE);
            (self.expecting, flight.status) = (Expecting::Body(MESSAGE.len()), 200);
        } else {
            let Ask { method, path, host, .. } = flight.ask;
            let end = if self.manner == Manner::Scan {
                format!("{}.php", fastrand::u64(..))
            } else {
                String::new()
            };
            write!(out, "{method} {path}{end} HTTP/1.1\r\nHost: {host}\r\n{}\r\n", self.fields).unwrap();
        }
        self.flights.push_back(flight);
    }

    fn receive(&mut self, input: &[u8], _: &mut Vec<u8>, landed: &mut Vec<Flight<'a>>) -> Result<(), Fault> {
        let joined = (!self.pending.is_empty()).then(|| [&std::mem::take(&mut self.pending), input].concat());
        let mut rest = joined.as_deref().unwrap_or(input);
        while !rest.is_empty() {
            let used = match self.expecting {
                Expecting::Head => self.head(rest)?,
                Expecting::ChunkSize => {
                    match httparse::parse_chunk_size(rest).map_err(|_| "a chunk is malformed")? {
                        Status::Complete((used, 0)) if rest.len() >= used + 2 => {
                            self.expecting = Expecting::Body(0);
                            Some(used + 2)
                        }
                        Status::Complete((used, size @ 1..)) => {
                            self.expecting = Expecting::Chunk(size as usize + 2);
                            Some(used)
                        }
                        _ => None,
                    }
                }
                Expecting::Body(left) | Expecting::Chunk(left) => {
                    let (count, is_chunk) =
                        (left.min(rest.len()), matches!(self.expecting, Expecting::Chunk(_)));
                    let data = if is_chunk { count.min(left.saturating_sub(2)) } else { count };
                    if self.manner != Manner::WebSocket {
                        self.flights[0].take(&rest[..data]);
                    }
                    self.expecting = match left - count {
                        0 if is_chunk => Expecting::ChunkSize,
                        left if is_chunk => Expecting::Chunk(left),
                        left => Expecting::Body(left),
                    };
                    Some(count)
                }
            };
            let Some(used) = used else { break };
            rest = &rest[used..];
            if let Expecting::Body(0) = self.expecting {
                self.expecting = Expecting::Head;
                landed.extend(self.flights.pop_front());
            }
        }
        self.pending = rest.into();
        Ok(())
    }

    fn is_spent(&self) -> bool {
        self.closes
    }
}

/// The `ETag` that a server gives.
pub fn tag_of(mut transport: Transport, Ask { path, .. }: &Ask) -> Result<String, Fault> {
    write!(transport.out, "HEAD {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        transport.flush()?;
        transport
            .exchange(&mut [0; 4096], |input, _| Ok(head.write_all(input)?))?
            .then_some(())
            .ok_or("it closed")?;
    }
    let head = String::from_utf8(head)?;
    Ok(head.lines().find(|line| line.to_lowercase().starts_with("etag: ")).ok_or("it gives no ETag")?[6..]
        .into())
}
