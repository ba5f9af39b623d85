//! As much of an HTTP/2 client as GET needs. Like a browser, it sends its common fields once, and then by index.

use super::{Fault, Flight};

const WINDOW: u32 = 1 << 30;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

pub struct Codec<'a> {
    headers: &'a [(&'a str, String)],
    flights: Vec<(u32, Flight<'a>)>,
    next_stream: u32,
    pending: Vec<u8>,
    unreleased: u32,
    leaving: bool,
}

fn frame(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend(
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat(),
    );
}

/// Of up to 16 KiB, without Huffman coding.
fn string(out: &mut Vec<u8>, text: &str) {
    match text.len().checked_sub(127) {
        None => out.push(text.len() as u8),
        Some(rest) => out.extend([127, rest as u8 | 0x80, (rest >> 7) as u8]),
    }
    out.extend(text.bytes());
}

impl<'a> Codec<'a> {
    pub fn new(headers: &'a [(&'a str, String)], out: &mut Vec<u8>) -> Self {
        out.extend(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
        frame(out, SETTINGS, 0, 0, &[&[0, 2, 0, 0, 0, 0, 0, 4][..], &WINDOW.to_be_bytes()].concat());
        frame(out, WINDOW_UPDATE, 0, 0, &WINDOW.to_be_bytes());
        Self {
            headers,
            flights: Vec::new(),
            next_stream: 1,
            pending: Vec::new(),
            unreleased: 0,
            leaving: false,
        }
    }

    fn take(
        &mut self,
        head: &[u8; 9],
        payload: &[u8],
        out: &mut Vec<u8>,
        landed: &mut Vec<Flight<'a>>,
    ) -> Result<(), Fault> {
        let (kind, ends, stream) = (head[3], head[4] & 1 == 1, u32::from_be_bytes(head[5..].try_into()?));
        match (kind, self.flights.iter().position(|flight| flight.0 == stream)) {
            (SETTINGS, _) if !ends => frame(out, SETTINGS, 1, 0, &[]),
            (GOAWAY, _) => self.leaving = true,
            (HEADERS | DATA, Some(index)) => {
                let flight = &mut self.flights[index].1;
                if kind == HEADERS {
                    // The statuses that are expected here are all in the static table.
                    let status = payload.first().and_then(|&byte| {
                        [200, 204, 206, 304, 400, 404].get(usize::from(byte).wrapping_sub(0x88))
                    });
                    flight.status = status.copied().unwrap_or(0);
                } else {
                    flight.take(payload);
                    self.unreleased += payload.len() as u32;
                }
                landed.extend(ends.then(|| self.flights.swap_remove(index).1));
            }
            (_, Some(_)) if kind != WINDOW_UPDATE => return Err("it reset a stream".into()),
            _ => {}
        }
        if self.unreleased > WINDOW / 4 {
            frame(out, WINDOW_UPDATE, 0, 0, &std::mem::take(&mut self.unreleased).to_be_bytes());
        }
        Ok(())
    }
}

impl<'a> super::Codec<'a> for Codec<'a> {
    fn send(&mut self, flight: Flight<'a>, out: &mut Vec<u8>) {
        // GET and https, and then the path and the authority, which are not indexed.
        let mut block = vec![0x82, 0x87];
        for (name, value) in [(4, &flight.ask.path), (1, &flight.ask.host)] {
            block.push(name);
            string(&mut block, value);
        }
        for (position, (name, value)) in self.headers.iter().enumerate() {
            if self.next_stream == 1 {
                block.push(0x40);
                [name, value.as_str()].iter().for_each(|text| string(&mut block, text));
            } else {
                block.push(0x80 | (61 + self.headers.len() - position) as u8);
            }
        }
        frame(out, HEADERS, 5, self.next_stream, &block);
        self.flights.push((self.next_stream, flight));
        self.next_stream += 2;
    }

    fn receive(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        landed: &mut Vec<Flight<'a>>,
    ) -> Result<(), Fault> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend(input);
        let mut rest = &pending[..];
        while let Some((head, after)) = rest.split_first_chunk::<9>()
            && let Some((payload, next)) =
                after.split_at_checked(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize)
        {
            self.take(head, payload, out, landed)?;
            rest = next;
        }
        let used = pending.len() - rest.len();
        pending.drain(..used);
        self.pending = pending;
        Ok(())
    }

    fn is_spent(&self) -> bool {
        self.leaving
    }
}
