//! What must hold of each parser, for any input. The parsers do no I/O, so they are compiled in by themselves.

#[allow(dead_code, reason = "only the parsing is used")]
#[path = "../../src/buf.rs"]
mod buf;
#[allow(dead_code, reason = "only the parsing is used")]
#[path = "../../src/error.rs"]
mod error;
#[allow(dead_code, unused_imports, reason = "only the parsing is used")]
#[path = "../../src/proto/mod.rs"]
mod proto;
#[path = "../../src/net/proxy_header.rs"]
mod proxy_header;
#[path = "../../src/handlers/files/range.rs"]
mod range;

/// What `range` takes from the library's public API.
mod http {
    pub use crate::proto::{decimal, list as members};
}

use std::slice::Chunks;

use proto::h1::{self, Decoder, HeadLimits, Scan, Scanner};
use proto::h2::{self, Event, hpack};
use proto::path::CleanPath;
use range::Selection;

/// What the server announces.
const MAX_STREAMS: usize = 128;

const LIMITS: HeadLimits = HeadLimits { line_bytes: 200, head_bytes: 1000, fields: 40 };

/// The first byte of `input` says how to cut the rest, which must make no difference to `read`.
fn however_cut<T: PartialEq + std::fmt::Debug>(input: &[u8], read: impl Fn(Chunks<'_, u8>) -> T) {
    if let [size, rest @ ..] = input {
        assert_eq!(read(rest.chunks(usize::MAX)), read(rest.chunks(usize::from(*size) + 1)));
    }
}

fn assert_one_line(name: &str, value: &[u8]) {
    assert!(proto::TOKEN.contains_all(name.as_bytes()) && proto::is_field_value(value));
}

/// Writes down the start of `input` that is a part of `body`, and any trailers. `body` is taken when it ends.
fn read_body(body: &mut Option<Decoder>, input: &mut &[u8], said: &mut Vec<u8>) -> Result<(), h1::Error> {
    while let Some(decoder) = body.as_mut().filter(|decoder| !decoder.is_done() && !input.is_empty()) {
        said.extend(decoder.decode(input)?);
    }
    if let Some(trailers) = body.take_if(|body| body.is_done()).and_then(|body| body.trailers()) {
        trailers.iter().for_each(|(name, value)| assert_one_line(name, value));
        said.extend(trailers.as_lines());
    }
    Ok(())
}

/// Writes down what a stream of requests says.
fn requests(pieces: Chunks<'_, u8>, said: &mut Vec<u8>) -> Result<(), h1::Error> {
    let mut pending = Vec::new();
    let mut scanner = Scanner::default();
    let mut body = None;
    for piece in pieces {
        pending.extend(piece);
        let mut rest = &pending[..];
        loop {
            read_body(&mut body, &mut rest, said)?;
            if rest.is_empty() {
                break;
            }
            match scanner.scan(rest, &LIMITS)? {
                Scan::Partial => break,
                Scan::EmptyLine => rest = &rest[2..],
                Scan::Head { length, first_line, fields } => {
                    let framing = h1::with_room(fields, |room| {
                        let head = h1::RequestHead::parse(&rest[..length], first_line, room)?;
                        assert!(head.target.starts_with(['/', '*']));
                        assert!(head.target.bytes().all(|byte| byte > b' '));
                        head.fields.iter().for_each(|field| assert_one_line(field.name, field.value));
                        said.extend(format!("{head:?}").bytes());
                        Ok::<_, h1::Error>(head.framing)
                    })?;
                    body = Some(Decoder::new(framing, 1000)?);
                    rest = &rest[length..];
                }
            }
        }
        pending = rest.into();
    }
    Ok(())
}

/// Writes down what a stream of responses says.
fn responses(pieces: Chunks<'_, u8>, said: &mut Vec<u8>) -> Result<(), h1::Error> {
    let mut reader = h1::ResponseReader::default();
    let mut body = None;
    for mut piece in pieces {
        loop {
            read_body(&mut body, &mut piece, said)?;
            if piece.is_empty() {
                break;
            }
            if let Some(head) = reader.read(&mut piece, &LIMITS)? {
                head.headers.iter().for_each(|(name, value)| assert_one_line(name, value));
                said.extend(format!("{head:?}{:?}", head.keep_alive()).bytes());
                body = Some(Decoder::for_response(head.framing)?);
            }
        }
    }
    Ok(())
}

pub fn h1_request(input: &[u8]) {
    however_cut(input, |pieces| {
        let mut said = Vec::new();
        (requests(pieces, &mut said), said)
    });
}

pub fn h1_response(input: &[u8]) {
    however_cut(input, |pieces| {
        let mut said = Vec::new();
        (responses(pieces, &mut said), said)
    });
}

/// Answers each request, so that streams also close and windows move.
pub fn h2(input: &[u8]) {
    however_cut(input, |pieces| {
        let (mut out, mut framer, mut fields) =
            (buf::SendQueue::default(), h2::Framer::default(), hpack::Fields::default());
        let mut session = h2::Session::new(out.tail(), LIMITS);
        let mut opened = Vec::new();
        let opening: [&[u8]; 2] = [h2::PREFACE, b"\0\0\0\x04\0\0\0\0\0"];
        let outcome = opening.into_iter().chain(pieces).try_for_each(|mut piece| {
            while let Some(frame) = framer.next(&mut piece)? {
                let id = frame.stream;
                match session.receive(frame, &mut fields, out.tail())? {
                    Event::Request { .. } => {
                        opened.push(id);
                        h1::with_room(fields.len(), |room| {
                            let head = h2::RequestHead::parse(&fields, room, LIMITS.line_bytes);
                            head.iter()
                                .flat_map(|head| head.fields)
                                .for_each(|field| assert_one_line(field.name, field.value));
                        });
                        session.send_headers(out.tail(), id, false, |out| {
                            hpack::write_status(out, ::http::StatusCode::OK)
                        });
                        let data = bytes::Bytes::from(vec![0; session.send_window(id).min(300)]);
                        let ends = id % 4 == 1;
                        session.send_data(&mut out, id, &data, ends);
                        if ends {
                            session.close(id);
                        }
                    }
                    Event::Data { data, .. } => session.credit(out.tail(), id, data.len() as u32),
                    Event::Window if id == 15 => session.announce_farewell(out.tail()),
                    _ => {}
                }
                opened.retain(|&id| session.peer_may_send(id));
                assert!(opened.len() <= MAX_STREAMS);
            }
            Ok::<_, h2::Fatal>(())
        });
        (out.pieces().collect::<Vec<_>>().concat(), outcome)
    });
}

/// Two blocks share a table. What either gives is within the limits, and survives our own encoding.
pub fn hpack(input: &[u8]) {
    let (mut decoder, mut fields, mut again) =
        (hpack::Decoder::default(), hpack::Fields::default(), hpack::Fields::default());
    for block in <[_; 2]>::from(input.split_at(input.len() / 2)) {
        let Ok(_) = decoder.decode(block, &mut fields, LIMITS.head_bytes, LIMITS.fields) else { return };
        let size: usize = fields.iter().map(|(name, value)| name.len() + value.len()).sum();
        assert!(fields.len() <= LIMITS.fields && size <= LIMITS.head_bytes);
        let named = || {
            fields
                .iter()
                .filter(|(name, _)| name.iter().all(|&byte| byte == b'-' || byte.is_ascii_lowercase()))
        };
        let mut encoded = Vec::new();
        named()
            .for_each(|(name, value)| hpack::write_field(&mut encoded, str::from_utf8(name).unwrap(), value));
        hpack::Decoder::default().decode(&encoded, &mut again, 1 << 20, 1000).unwrap();
        assert!(again.iter().eq(named()));
    }
}

pub fn path(input: &[u8]) {
    let (Ok(raw), mut scratch) = (str::from_utf8(input), Vec::new()) else { return };
    let (readings, Ok(clean)) = (CleanPath::readings(raw), CleanPath::new(raw, &mut scratch)) else { return };
    let trimmed = clean.as_bytes().strip_suffix(b"/").unwrap_or(clean.as_bytes());
    let mut segments = trimmed.split(|&byte| byte == b'/');
    assert_eq!(segments.next(), Some(&[][..]));
    assert!(segments.all(|segment| !matches!(segment, b"" | b"." | b"..") && !segment.contains(&0)));
    assert_eq!(CleanPath::new(&clean.to_string(), &mut Vec::new()), Ok(clean));
    // Our own reading is among those that a proxy route is checked for.
    match readings.as_deref() {
        Ok([]) => assert_eq!(clean.as_bytes(), input),
        Ok(readings) => assert!(readings.iter().any(|reading| reading == trimmed)),
        Err(_) => {}
    }
}

pub fn range(input: &[u8]) {
    let [bits, less, header @ ..] = input else { return };
    let length = (u64::MAX >> (bits % 64)).saturating_sub((*less).into());
    let ranges = match range::select(header, length) {
        Selection::One(range) => Vec::from([range]),
        Selection::Several(ranges) => ranges,
        Selection::Whole | Selection::Unsatisfiable => return,
    };
    assert!(ranges.iter().all(|range| range.start < range.end && range.end <= length));
    assert!(ranges.iter().map(|range| u128::from(range.end - range.start)).sum::<u128>() <= length.into());
}

/// A header is complete with its last byte, whatever follows, and not before.
pub fn proxy_header(input: &[u8]) {
    if let Ok(Some(header)) = proxy_header::parse(input) {
        assert!(proxy_header::parse(&input[..header.length - 1]).is_ok_and(|early| early.is_none()));
        assert_eq!(proxy_header::parse(&input[..header.length]).unwrap(), Some(header));
    }
}
