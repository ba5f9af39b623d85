//! What must hold of each parser, for any input. The parsers do no I/O, so they are compiled in by themselves.

#[allow(dead_code, reason = "only the parsing is used")]
#[path = "../../src/buf.rs"]
mod buf;
#[allow(dead_code, unused_imports, reason = "only the parsing is used")]
#[path = "../../src/proto/mod.rs"]
mod proto;
#[path = "../../src/net/proxy_header.rs"]
mod proxy_header;

use proto::h1::{self, Decoder, Framing, HeadLimits, Scan, Scanner};
use proto::h2::{self, Event, hpack};
use proto::path::CleanPath;
use proto::range::{self, Selection};

const LIMITS: HeadLimits = HeadLimits { line_bytes: 200, head_bytes: 1000, fields: 40 };

/// The first byte of `input` says how to cut the rest, which must make no difference to `read`.
fn however_cut<T: PartialEq + std::fmt::Debug>(input: &[u8], read: impl Fn(std::slice::Chunks<'_, u8>) -> T) {
    if let [size, rest @ ..] = input {
        assert_eq!(read(rest.chunks(usize::MAX)), read(rest.chunks(usize::from(*size) + 1)));
    }
}

fn assert_one_line(name: &str, value: &[u8]) {
    assert!(
        proto::TOKEN.contains_all(name.as_bytes()) && value.iter().all(|&byte| proto::is_field_text(byte))
    );
}

/// Writes down what a stream of messages says. `head` reads one head.
fn messages(
    pieces: std::slice::Chunks<'_, u8>,
    head: impl Fn(&[u8], usize, usize) -> Result<(String, Framing), h1::Error>,
) -> (Vec<u8>, Result<(), h1::Error>) {
    let (mut said, mut pending, mut scanner, mut body) =
        (Vec::new(), Vec::new(), Scanner::default(), None::<Decoder>);
    let outcome = pieces.into_iter().try_for_each(|piece| {
        pending.extend(piece);
        let mut rest = &pending[..];
        while !rest.is_empty() {
            match &mut body {
                Some(body) => said.extend(body.decode(&mut rest)?),
                None => match scanner.scan(rest, &LIMITS)? {
                    Scan::Partial => break,
                    Scan::EmptyLine => rest = &rest[2..],
                    Scan::Head { length, first_line, fields } => {
                        let (text, framing) = head(&rest[..length], first_line, fields)?;
                        said.extend(text.bytes());
                        (body, rest) = (Some(Decoder::new(framing, 1000)?), &rest[length..]);
                    }
                },
            }
            if let Some(trailers) = body.take_if(|body| body.is_done()).and_then(|body| body.trailers()) {
                trailers.iter().for_each(|(name, value)| assert_one_line(name, value));
                said.extend(trailers.as_lines());
            }
        }
        pending = rest.into();
        Ok(())
    });
    (said, outcome)
}

pub fn h1_request(input: &[u8]) {
    let read = |bytes: &[u8], first_line, count| {
        h1::with_room(count, |room| {
            let head = h1::RequestHead::parse(bytes, first_line, room)?;
            assert!(head.target.starts_with(['/', '*']) && head.target.bytes().all(|byte| byte > b' '));
            head.fields.iter().for_each(|field| assert_one_line(field.name, field.value));
            Ok((format!("{head:?}"), head.framing))
        })
    };
    however_cut(input, |pieces| messages(pieces, read));
}

pub fn h1_response(input: &[u8]) {
    let read = |bytes: &[u8], first_line, count| {
        h1::with_room(count, |room| {
            let head = h1::ResponseHead::parse(bytes, first_line, room)?;
            head.fields.iter().for_each(|field| assert_one_line(field.name, field.value));
            Ok((format!("{head:?}"), head.framing))
        })
    };
    however_cut(input, |pieces| messages(pieces, read));
}

/// Answers each request, so that streams also close and windows move.
pub fn h2(input: &[u8]) {
    however_cut(input, |pieces| {
        let (mut out, mut framer, mut fields) =
            (buf::SendQueue::default(), h2::Framer::default(), hpack::Fields::default());
        let mut session = h2::Session::<()>::new(out.tail(), LIMITS);
        let opening: [&[u8]; 2] = [h2::PREFACE, b"\0\0\0\x04\0\0\0\0\0"];
        let outcome = opening.into_iter().chain(pieces).try_for_each(|mut piece| {
            while let Some(frame) = framer.next(&mut piece)? {
                match session.receive(frame, &mut fields, out.tail())? {
                    Event::Request { id, .. } => {
                        h1::with_room(fields.len(), |room| {
                            let head = h2::RequestHead::parse(&fields, room, LIMITS.line_bytes);
                            head.iter()
                                .flat_map(|head| head.fields)
                                .for_each(|field| assert_one_line(field.name, field.value));
                        });
                        session.send_headers(out.tail(), id, false, |out| {
                            hpack::write_status(out, http::StatusCode::OK)
                        });
                        session.send_data(
                            &mut out,
                            id,
                            &mut bytes::Bytes::from_static(&[0; 300]),
                            id % 4 == 1,
                        );
                        session.take_finished(id);
                    }
                    Event::Data { id, data, .. } => session.release(out.tail(), id, data.len() as u32, true),
                    Event::Window(15) => session.announce_farewell(out.tail()),
                    _ => {}
                }
                assert!(session.stream_ids().len() <= h2::MAX_STREAMS);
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
