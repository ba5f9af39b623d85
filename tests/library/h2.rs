//! HTTP/2 frame by frame, against what RFC 9113 and RFC 7541 demand of a server.

use std::io::Read;
use std::time::Duration;

use ringloop::Builder;
use ringloop::http::Limits;

use crate::Served;
use crate::server::handle;
use crate::support::Wire;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const PRIORITY: u8 = 2;
const RESET: u8 = 3;
const SETTINGS: u8 = 4;
const PUSH: u8 = 5;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW: u8 = 8;
const CONTINUATION: u8 = 9;

const END: u8 = 1;
const ACK: u8 = 1;
const WHOLE: u8 = 4;
const PADDED: u8 = 8;
const WEIGHTED: u8 = 0x20;

const PROTOCOL: u32 = 1;
const FLOW: u32 = 3;
const CLOSED: u32 = 5;
const SIZE: u32 = 6;
const REFUSED: u32 = 7;
const CANCEL: u32 = 8;
const COMPRESSION: u32 = 9;
const CALM: u32 = 11;

const MAX: u32 = i32::MAX as u32;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Literals of under 127 bytes.
fn block(fields: &[(&str, &str)]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    fields.iter().flat_map(literal).collect()
}

fn asking(path: &str, more: &[(&str, &str)]) -> Vec<u8> {
    block(&[&[(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", path)], more].concat())
}

fn get(stream: u32, path: &str) -> Vec<u8> {
    frame(HEADERS, END | WHOLE, stream, &asking(path, &[]))
}

/// A request whose body is still to come.
fn open(stream: u32, path: &str, more: &[(&str, &str)]) -> Vec<u8> {
    frame(HEADERS, WHOLE, stream, &asking(path, more))
}

fn setting(id: u16, value: u32) -> Vec<u8> {
    frame(SETTINGS, 0, 0, &[&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
}

fn window(stream: u32, increment: u32) -> Vec<u8> {
    frame(WINDOW, 0, stream, &increment.to_be_bytes())
}

fn cancel(stream: u32) -> Vec<u8> {
    frame(RESET, 0, stream, &CANCEL.to_be_bytes())
}

#[derive(Debug, PartialEq)]
enum Heard {
    /// With the status, for a block that begins with it.
    Head(u32, u16),
    Data(u32, usize, bool),
    Reset(u32, u32),
    GoAway(u32, u32),
    Ping(Vec<u8>, bool),
    Closed,
}

struct Peer(Wire);

impl Peer {
    fn of(server: &Served) -> Self {
        let mut peer = Self(server.wire());
        peer.send(&[PREFACE.into(), frame(SETTINGS, 0, 0, &[])]);
        assert_eq!(
            [(); 3].map(|()| peer.frame().map(|frame| (frame.0, frame.1))),
            [(SETTINGS, 0), (WINDOW, 0), (SETTINGS, ACK)].map(Some)
        );
        peer
    }

    fn send(&mut self, frames: &[Vec<u8>]) -> &mut Self {
        self.0.send(frames.concat());
        self
    }

    fn frame(&mut self) -> Option<(u8, u8, u32, Vec<u8>)> {
        let mut head = [0; 9];
        (!self.0.ends_cleanly()).then(|| self.0.0.read_exact(&mut head).unwrap())?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        assert!(payload.len() <= 16_384);
        self.0.0.read_exact(&mut payload).unwrap();
        Some((head[3], head[4], u32::from_be_bytes(head[5..].try_into().unwrap()), payload))
    }

    fn hear(&mut self) -> Heard {
        while let Some((kind, flags, stream, payload)) = self.frame() {
            let number = |at: usize| u32::from_be_bytes(payload[at..at + 4].try_into().unwrap());
            return match (kind, &payload[..]) {
                (HEADERS, [0x08, 3, digits @ ..]) => {
                    Heard::Head(stream, str::from_utf8(&digits[..3]).unwrap().parse().unwrap())
                }
                (HEADERS, _) => Heard::Head(stream, if payload[0] == 0x88 { 200 } else { payload[0].into() }),
                (DATA, _) => Heard::Data(stream, payload.len(), flags == END),
                (RESET, _) => Heard::Reset(stream, number(0)),
                (GOAWAY, _) => Heard::GoAway(number(0), number(4)),
                (PING, _) => Heard::Ping(payload, flags == ACK),
                _ => continue,
            };
        }
        Heard::Closed
    }

    /// All that comes in answer to what has been sent, up to the answer to a ping or the end.
    fn hear_all(&mut self) -> Vec<Heard> {
        self.send(&[frame(PING, 0, 0, b"the last")]);
        std::iter::repeat_with(|| self.hear())
            .take_while(|heard| ![Heard::Closed, Heard::Ping(b"the last".into(), true)].contains(heard))
            .collect()
    }
}

#[test]
fn each_connection_error_ends_the_connection_with_its_code() {
    let (never, begun) = (|id| open(id, "/never", &[]), || frame(HEADERS, END, 1, &asking("/", &[])));
    let coded = |extra: &[u8]| vec![frame(HEADERS, END | WHOLE, 1, &[&asking("/", &[]), extra].concat())];
    let cases = [
        ("4.2 DATA too large", vec![never(1), frame(DATA, 0, 1, &[0; 16_385])], SIZE),
        ("4.2 HEADERS too large", vec![frame(HEADERS, WHOLE, 1, &[0x82; 16_385])], SIZE),
        ("4.3 a block cut short", coded(b"\x40"), COMPRESSION),
        ("4.3 PRIORITY inside a block", vec![begun(), frame(PRIORITY, 0, 1, &[0; 5])], PROTOCOL),
        ("4.3 HEADERS inside a block", vec![begun(), get(3, "/")], PROTOCOL),
        ("5.1 DATA when idle", vec![frame(DATA, 0, 1, b"a")], PROTOCOL),
        ("5.1 RST_STREAM when idle", vec![cancel(1)], PROTOCOL),
        ("5.1 WINDOW_UPDATE when idle", vec![window(1, 1)], PROTOCOL),
        ("5.1 CONTINUATION when idle", vec![frame(CONTINUATION, WHOLE, 1, &[])], PROTOCOL),
        ("5.1 HEADERS when closed", vec![get(1, "/"), get(1, "/")], CLOSED),
        ("5.1 HEADERS after a reset", vec![never(1), cancel(1), get(1, "/")], CLOSED),
        ("5.1.1 an even id", vec![get(2, "/")], PROTOCOL),
        ("5.1.1 a lower id", vec![get(5, "/"), get(3, "/")], PROTOCOL),
        ("5.3 an idle stream depends on itself", vec![frame(PRIORITY, 0, 1, &[0, 0, 0, 1, 0])], PROTOCOL),
        ("5.5 an unknown frame inside a block", vec![begun(), frame(99, 0, 1, &[])], PROTOCOL),
        ("6.1 DATA without a stream", vec![frame(DATA, 0, 0, b"a")], PROTOCOL),
        ("6.1 too much padding", vec![never(1), frame(DATA, PADDED, 1, &[2, 0])], PROTOCOL),
        ("6.1 no pad length", vec![never(1), frame(DATA, PADDED, 1, &[])], SIZE),
        ("6.2 HEADERS without a stream", vec![get(0, "/")], PROTOCOL),
        ("6.2 too much padding", vec![frame(HEADERS, WHOLE | PADDED, 1, &[2, 0x82])], PROTOCOL),
        ("6.2 no room for the priority", vec![frame(HEADERS, WHOLE | WEIGHTED, 1, &[0; 4])], SIZE),
        ("6.3 PRIORITY without a stream", vec![frame(PRIORITY, 0, 0, &[0; 5])], PROTOCOL),
        ("6.4 RST_STREAM without a stream", vec![cancel(0)], PROTOCOL),
        ("6.4 RST_STREAM of the wrong size", vec![never(1), frame(RESET, 0, 1, &[0; 3])], SIZE),
        ("6.5 an ACK with settings", vec![frame(SETTINGS, ACK, 0, &[0; 6])], SIZE),
        ("6.5 SETTINGS with a stream", vec![frame(SETTINGS, 0, 1, &[])], PROTOCOL),
        ("6.5 SETTINGS of the wrong size", vec![frame(SETTINGS, 0, 0, &[0; 5])], SIZE),
        ("6.5.2 ENABLE_PUSH", vec![setting(2, 2)], PROTOCOL),
        ("6.5.2 INITIAL_WINDOW_SIZE", vec![setting(4, MAX + 1)], FLOW),
        ("6.5.2 MAX_FRAME_SIZE too small", vec![setting(5, 16_383)], PROTOCOL),
        ("6.5.2 MAX_FRAME_SIZE too large", vec![setting(5, 1 << 24)], PROTOCOL),
        ("6.7 PING with a stream", vec![frame(PING, 0, 1, &[0; 8])], PROTOCOL),
        ("6.7 PING of the wrong size", vec![frame(PING, 0, 0, &[0; 7])], SIZE),
        ("6.8 GOAWAY with a stream", vec![frame(GOAWAY, 0, 1, &[0; 8])], PROTOCOL),
        ("6.8 GOAWAY too short", vec![frame(GOAWAY, 0, 0, &[0; 7])], SIZE),
        ("6.9 an update of nothing", vec![window(0, 0)], PROTOCOL),
        ("6.9 WINDOW_UPDATE of the wrong size", vec![frame(WINDOW, 0, 0, &[1; 3])], SIZE),
        ("6.9.1 a window too large", vec![window(0, MAX)], FLOW),
        (
            "6.9.2 a setting overflows a window",
            vec![never(1), window(1, MAX - 65_535), setting(4, 65_536)],
            FLOW,
        ),
        ("6.10 CONTINUATION without a stream", vec![begun(), frame(CONTINUATION, WHOLE, 0, &[])], PROTOCOL),
        ("6.10 CONTINUATION of another stream", vec![begun(), frame(CONTINUATION, WHOLE, 3, &[])], PROTOCOL),
        ("6.10 CONTINUATION of a whole block", vec![never(1), frame(CONTINUATION, WHOLE, 1, &[])], PROTOCOL),
        ("8.4 a push", vec![never(1), frame(PUSH, WHOLE, 1, &[0, 0, 0, 2])], PROTOCOL),
        ("HPACK 2.3.3 an index past the table", coded(b"\xbe"), COMPRESSION),
        ("HPACK 2.3.3 a name past the table", coded(b"\x7e\x00"), COMPRESSION),
        ("HPACK 4.2 a size update after a field", coded(b"\x21"), COMPRESSION),
        ("HPACK 5.1 an endless integer", coded(&[0xff; 12]), COMPRESSION),
        ("HPACK 5.2 long padding", coded(b"\x00\x01x\x82\x1f\xff"), COMPRESSION),
        ("HPACK 5.2 padding with a zero", coded(b"\x00\x01x\x81\x18"), COMPRESSION),
        ("HPACK 5.2 the end symbol", coded(b"\x00\x01x\x84\xff\xff\xff\xff"), COMPRESSION),
        ("HPACK 6.1 index zero", coded(b"\x80"), COMPRESSION),
        ("HPACK 6.3 a table too large", vec![frame(HEADERS, WHOLE, 1, b"\x3f\xe2\x1f")], COMPRESSION),
        (
            "10.5 a list that swells",
            coded(&[&b"\x40\x01x\x7f\xa1\x1e"[..], &[b'v'; 4000], &[0xbe; 12_000]].concat()),
            CALM,
        ),
        ("10.5 pings", vec![frame(PING, 0, 0, &[0; 8]); 9000], CALM),
        ("10.5 settings", vec![setting(3, 1); 9000], CALM),
        ("10.5 priorities", vec![frame(PRIORITY, 0, 1, &[0; 5]); 9000], CALM),
        ("10.5 window updates", vec![window(0, 1); 9000], CALM),
        ("10.5 empty DATA", vec![never(1), frame(DATA, 0, 1, &[]).repeat(9000)], CALM),
        ("10.5 empty CONTINUATION", vec![begun(), frame(CONTINUATION, 0, 1, &[]).repeat(9000)], CALM),
        ("10.5 an endless block", vec![begun(), frame(CONTINUATION, 0, 1, &[0x82; 16_384]).repeat(12)], CALM),
        ("10.5 resets", Vec::from_iter((1..4000).step_by(2).flat_map(|id| [never(id), cancel(id)])), CALM),
        (
            "10.5 provoked resets",
            Vec::from_iter((1..4000).step_by(2).map(|id| open(id, "/", &[("X", "")]))),
            CALM,
        ),
    ];
    let server = Served::new(handle);
    for (rule, frames, code) in cases {
        let heard = Peer::of(&server).send(&frames).hear_all();
        assert!(
            matches!(heard.last(), Some(&Heard::GoAway(_, said)) if said == code),
            "{rule}: {:?}",
            heard.last()
        );
    }
    for start in [[&PREFACE[..18], b"XX\r\n\r\n"].concat(), [PREFACE, &frame(PING, 0, 0, &[0; 8])].concat()] {
        assert_eq!(Peer(server.wire()).send(&[start]).hear_all(), [Heard::GoAway(0, PROTOCOL)], "3.4");
    }
}

#[test]
fn each_stream_error_ends_that_stream_and_nothing_else() {
    let (never, with) = (|| open(1, "/never", &[]), |field| vec![open(1, "/", &[field])]);
    let listing = |fields: &[(&str, &str)]| vec![frame(HEADERS, END | WHOLE, 1, &block(fields))];
    let (method, scheme, path) = ((":method", "GET"), (":scheme", "http"), (":path", "/"));
    let (four, trailers) = (
        || open(1, "/never", &[("content-length", "4")]),
        |flags, field| frame(HEADERS, flags, 1, &block(&[field])),
    );
    let cases = [
        ("5.1 DATA when half closed", vec![get(1, "/never"), frame(DATA, 0, 1, b"a")], CLOSED),
        ("5.1 HEADERS when half closed", vec![get(1, "/never"), get(1, "/")], CLOSED),
        ("5.1 DATA after a reset", vec![never(), cancel(1), frame(DATA, 0, 1, b"a")], CLOSED),
        ("5.1 DATA when closed", vec![get(1, "/"), frame(DATA, 0, 1, b"a")], CLOSED),
        (
            "5.3 HEADERS depends on itself",
            vec![frame(HEADERS, WHOLE | WEIGHTED, 1, &[&[0, 0, 0, 1, 0][..], &asking("/", &[])].concat())],
            PROTOCOL,
        ),
        ("6.3 PRIORITY of the wrong size", vec![never(), frame(PRIORITY, 0, 1, &[0; 4])], SIZE),
        ("6.9 an update of nothing", vec![never(), window(1, 0)], PROTOCOL),
        ("6.9.1 a window too large", vec![never(), window(1, MAX)], FLOW),
        (
            "6.9.1 the window overrun",
            vec![open(1, "/hoard", &[]), frame(DATA, 0, 1, &[0; 16_384]).repeat(32)],
            FLOW,
        ),
        ("8.1 trailers that do not end it", vec![never(), trailers(WHOLE, ("a", "b"))], PROTOCOL),
        ("8.1 a pseudo-header in trailers", vec![never(), trailers(END | WHOLE, path)], PROTOCOL),
        ("8.1.1 more than the length", vec![four(), frame(DATA, 0, 1, b"abcde")], PROTOCOL),
        (
            "8.1.1 less than the length",
            vec![four(), frame(DATA, 0, 1, b"ab"), frame(DATA, END, 1, b"c")],
            PROTOCOL,
        ),
        ("8.1.1 trailers before the length", vec![four(), trailers(END | WHOLE, ("a", "b"))], PROTOCOL),
        ("8.1.1 a length and no body", listing(&[method, scheme, path, ("content-length", "1")]), PROTOCOL),
        (
            "8.1.1 two lengths",
            vec![open(1, "/", &[("content-length", "1"), ("content-length", "2")])],
            PROTOCOL,
        ),
        ("8.2.1 upper case", with(("Name", "a")), PROTOCOL),
        ("8.2.1 a blank in a name", with(("a b", "a")), PROTOCOL),
        ("8.2.1 a colon in a name", with(("a:b", "a")), PROTOCOL),
        ("8.2.1 no name", with(("", "a")), PROTOCOL),
        ("8.2.1 a line break", with(("a", "b\r\nc: d")), PROTOCOL),
        ("8.2.1 NUL", with(("a", "b\0")), PROTOCOL),
        ("8.2.2 connection", with(("connection", "close")), PROTOCOL),
        ("8.2.2 transfer-encoding", with(("transfer-encoding", "chunked")), PROTOCOL),
        ("8.2.2 te", with(("te", "gzip")), PROTOCOL),
        ("8.3 an unknown pseudo-header", with((":other", "a")), PROTOCOL),
        ("8.3 a response's pseudo-header", with((":status", "200")), PROTOCOL),
        ("8.3 a pseudo-header twice", with(path), PROTOCOL),
        ("8.3 a pseudo-header late", listing(&[method, scheme, ("a", "b"), path]), PROTOCOL),
        ("8.3.1 no method", listing(&[scheme, path]), PROTOCOL),
        ("8.3.1 no scheme", listing(&[method, path]), PROTOCOL),
        ("8.3.1 no path", listing(&[method, scheme]), PROTOCOL),
        ("8.3.1 an empty path", listing(&[method, scheme, (":path", "")]), PROTOCOL),
        ("8.3.1 another host", with(("host", "b")), PROTOCOL),
        (
            "8.5 CONNECT with a path",
            listing(&[(":method", "CONNECT"), (":authority", "a:1"), path]),
            PROTOCOL,
        ),
    ];
    let server = Served::new(handle);
    for (rule, frames, code) in cases {
        let heard = Peer::of(&server).send(&frames).send(&[get(3, "/ok")]).hear_all();
        assert!(
            heard.ends_with(&[Heard::Reset(1, code), Heard::Head(3, 200), Heard::Data(3, 3, true)]),
            "{rule}: {heard:?}"
        );
    }
}

#[test]
fn what_is_allowed_is_served() {
    let (fields, whole) = (asking("/ok", &[("te", "trailers"), ("host", "A")]), |block: &[u8]| {
        frame(HEADERS, END | WHOLE, 5, block)
    });
    let cases = [
        (
            "4.1 unknown types and flags",
            vec![frame(99, 0, 0, b"a"), frame(HEADERS, END | WHOLE | 0x50, 5, &fields)],
        ),
        ("4.1 the reserved bit", vec![frame(HEADERS, END | WHOLE, 5 | 1 << 31, &fields)]),
        ("5.1 PRIORITY when idle", vec![frame(PRIORITY, 0, 9, &[0; 5]), whole(&fields)]),
        (
            "5.1 late frames when closed",
            vec![
                open(1, "/never", &[]),
                cancel(1),
                window(1, 1),
                cancel(1),
                frame(PRIORITY, 0, 1, &[0; 5]),
                whole(&fields),
            ],
        ),
        (
            "6.2 padding and priority",
            vec![frame(
                HEADERS,
                END | WHOLE | PADDED | WEIGHTED,
                5,
                &[&[2, 0, 0, 0, 0, 9][..], &fields, &[0, 0]].concat(),
            )],
        ),
        ("6.5.2 an unknown setting", vec![setting(99, 1), whole(&fields)]),
        ("6.7 an answer to no ping", vec![frame(PING, ACK, 0, &[0; 8]), whole(&fields)]),
        (
            "6.10 a block in pieces",
            vec![
                frame(HEADERS, END, 5, &fields[..5]),
                frame(CONTINUATION, 0, 5, &[]),
                frame(CONTINUATION, WHOLE, 5, &fields[5..]),
            ],
        ),
        (
            "7 unknown error codes",
            vec![
                open(1, "/never", &[]),
                frame(RESET, 0, 1, &[9; 4]),
                frame(GOAWAY, 0, 0, &[0, 0, 0, 0, 9, 9, 9, 9]),
                whole(&fields),
            ],
        ),
        ("HPACK 4.2 two size updates", vec![whole(&[&b"\x20\x3f\xe1\x1f"[..], &fields].concat())]),
        (
            "HPACK 6.2 each kind of literal",
            vec![whole(&[&fields, &b"\x40\x01a\x01b\x10\x01c\x81\x1f\xbe\x0f\x2f\x00"[..]].concat())],
        ),
    ];
    let server = Served::new(handle);
    for (rule, frames) in cases {
        assert_eq!(
            Peer::of(&server).send(&frames).hear_all(),
            [Heard::Head(5, 200), Heard::Data(5, 3, true)],
            "{rule}"
        );
    }
    assert_eq!(
        Peer::of(&server).send(&[setting(1, 0), get(1, "/")]).hear(),
        Heard::Head(1, 0x20),
        "HPACK 4.2: a size update comes first"
    );
}

#[test]
fn a_body_is_invited_padded_and_ended_by_trailers() {
    let server = Served::new(handle);
    let mut peer = Peer::of(&server);
    assert_eq!(peer.send(&[open(1, "/whole", &[("expect", "100-continue")])]).hear(), Heard::Head(1, 100));
    peer.send(&[
        frame(DATA, PADDED, 1, b"\x02abc\0\0"),
        frame(HEADERS, END | WHOLE, 1, &block(&[("sum", "1")])),
    ]);
    assert_eq!([peer.hear(), peer.hear()], [Heard::Head(1, 200), Heard::Data(1, 3, true)]);
    let heard = peer.send(&[open(3, "/ok", &[("expect", "100-continue")])]).hear_all();
    assert_eq!(heard[..2], [Heard::Head(3, 200), Heard::Data(3, 3, true)]);
    assert_eq!(heard.into_iter().nth(2).unwrap_or_else(|| peer.hear()), Heard::Reset(3, 0));
}

#[test]
fn the_129th_stream_is_refused_and_a_list_that_decodes_too_large_is_a_431() {
    let server = Served::new(handle);
    assert_eq!(
        Peer::of(&server).send(&Vec::from_iter((1..=257).step_by(2).map(|id| get(id, "/never")))).hear_all(),
        [Heard::Reset(257, REFUSED)]
    );
    // One entry of 4,000 bytes, and then 20 references to it.
    let swelling = [&asking("/", &[]), &b"\x40\x01x\x7f\xa1\x1e"[..], &[b'v'; 4000], &[0xbe; 20]].concat();
    let heard = Peer::of(&server)
        .send(&[
            frame(HEADERS, END | WHOLE, 1, &swelling),
            frame(HEADERS, END | WHOLE, 3, &[&asking("/", &[])[..], &[0xbe]].concat()),
        ])
        .hear_all();
    assert_eq!([&heard[0], &heard[2]], [&Heard::Head(1, 431), &Heard::Head(3, 200)]);
}

#[test]
fn windows_are_obeyed_even_when_a_setting_makes_one_negative() {
    let server = Served::new(handle);
    let mut peer = Peer::of(&server);
    assert_eq!(
        peer.send(&[setting(4, 100), setting(4, 3), get(1, "/eleven-long")]).hear_all(),
        [Heard::Head(1, 200), Heard::Data(1, 3, false)]
    );
    assert_eq!(peer.send(&[setting(4, 1), window(1, 3)]).hear(), Heard::Data(1, 1, false));
    assert_eq!(peer.send(&[setting(4, 100)]).hear(), Heard::Data(1, 8, true));
}

#[test]
fn a_small_response_passes_a_large_one() {
    let server = Served::new(handle);
    let mut peer = Peer::of(&server);
    assert_eq!(
        peer.send(&[setting(4, MAX), window(0, MAX - 65_535), get(1, "/large")]).hear(),
        Heard::Head(1, 200)
    );
    peer.send(&[get(3, "/ok")]);
    let frames_before =
        std::iter::repeat_with(|| peer.hear()).take_while(|heard| *heard != Heard::Data(3, 3, true)).count();
    assert!(frames_before < 512, "{frames_before} of the large one's 2,048 frames came first");
}

#[test]
fn a_stream_times_out_alone_and_then_an_idle_connection_does() {
    let (mut limits, short) = (Limits::default(), Duration::from_millis(50));
    (limits.body_timeout, limits.response_timeout, limits.send_timeout, limits.idle_timeout) =
        (short, short, short, 10 * short);
    let server = Served::with(Builder::new(), limits, |_| handle);
    let mut peer = Peer::of(&server);
    peer.send(&[setting(4, 0), get(1, "/window-never-opens"), get(3, "/never"), open(5, "/whole", &[])]);
    let heard =
        Vec::from_iter(std::iter::repeat_with(|| peer.hear()).take_while(|heard| *heard != Heard::Closed));
    assert!(
        [Heard::Reset(1, CANCEL), Heard::Head(3, 504), Heard::Head(5, 408)]
            .iter()
            .all(|expected| heard.contains(expected)),
        "{heard:?}"
    );
    assert_eq!(heard.last(), Some(&Heard::GoAway(5, 0)));
}

#[test]
fn a_graceful_end_serves_the_requests_that_cross_it() {
    let server = Served::new(handle);
    let mut peer = Peer::of(&server);
    server.on_loop(|lp, server| server.close(lp, crate::support::PATIENCE, |_| ()));
    let (Heard::GoAway(MAX, 0), Heard::Ping(payload, false)) = (peer.hear(), peer.hear()) else {
        panic!("no warning came")
    };
    assert_eq!(
        peer.send(&[open(1, "/whole", &[]), frame(PING, ACK, 0, &payload), get(3, "/too-late")]).hear(),
        Heard::GoAway(1, 0)
    );
    peer.send(&[frame(DATA, END, 1, b"ab")]);
    assert_eq!([(); 3].map(|()| peer.hear()), [Heard::Head(1, 200), Heard::Data(1, 2, true), Heard::Closed]);
}

#[test]
fn a_long_head_goes_in_continuations_and_cookies_are_joined() {
    let server = Served::new(
        |lp: &mut _, request: ringloop::http::Request<'_>, response: ringloop::http::Response| {
            response
                .header("Long", "v".repeat(40_000))
                .send(lp, request.header("cookie").unwrap().to_owned());
        },
    );
    let mut peer = Peer::of(&server);
    peer.send(&[frame(HEADERS, END | WHOLE, 1, &asking("/", &[("cookie", "a=1"), ("cookie", "b=2")]))]);
    let frames = [(); 4].map(|()| peer.frame().unwrap());
    assert_eq!(
        frames.each_ref().map(|frame| (frame.0, frame.1)),
        [(HEADERS, 0), (CONTINUATION, 0), (CONTINUATION, WHOLE), (DATA, END)]
    );
    assert_eq!(frames[3].3, b"a=1; b=2");
}

#[test]
fn streams_take_turns_at_the_connections_window() {
    let server = Served::new(handle);
    let mut peer = Peer::of(&server);
    peer.send(&[setting(4, MAX)])
        .send(&Vec::from_iter((1..16).step_by(2).map(|id| get(id, "/large"))))
        .hear_all();
    let mut served = [(); 8].map(|()| {
        let Heard::Data(stream, ..) = peer.send(&[window(0, 16_384)]).hear() else { panic!("no data came") };
        stream
    });
    served.sort_unstable();
    assert_eq!(served, [1, 3, 5, 7, 9, 11, 13, 15]);
}

#[test]
fn resets_do_not_get_a_peer_past_the_limit_on_requests_being_handled() {
    let server = Served::new(handle);
    let frames = Vec::from_iter((1..600).step_by(2).flat_map(|id| [get(id, "/never"), cancel(id)]));
    assert_eq!(Peer::of(&server).send(&frames).hear_all()[0], Heard::Reset(513, REFUSED));
    assert_eq!(server.on_loop(|_, server| server.requests()), 256);
}

#[test]
fn pings_do_not_keep_an_idle_connection_open() {
    let mut limits = Limits::default();
    limits.idle_timeout = Duration::from_millis(200);
    let server = Served::with(Builder::new(), limits, |_| handle);
    let mut peer = Peer::of(&server);
    crate::support::eventually(|| peer.hear_all() == [Heard::GoAway(0, 0)]);
}

#[test]
fn blanks_around_a_value_are_trimmed() {
    let server =
        Served::new(|lp, request, response| response.send(lp, request.header("a").unwrap().to_owned()));
    let heard = Peer::of(&server)
        .send(&[frame(HEADERS, END | WHOLE, 1, &asking("/", &[("a", " \tb c ")]))])
        .hear_all();
    assert_eq!(heard, [Heard::Head(1, 200), Heard::Data(1, 3, true)]);
}

#[test]
fn an_upload_in_tiny_frames_may_wait_for_its_reader() {
    let server = Served::new(|lp, request, response| {
        let body = request.body();
        lp.set_timeout(Duration::from_millis(100), |lp| {
            body.collect(lp, 1 << 20, |lp, all| response.send(lp, vec![0; all.unwrap().len() / 100]));
        });
    });
    let mut peer = Peer::of(&server);
    peer.send(&[open(1, "/", &[]), frame(DATA, 0, 1, b"ten bytes.").repeat(6000), frame(DATA, END, 1, &[])]);
    assert_eq!([peer.hear(), peer.hear()], [Heard::Head(1, 200), Heard::Data(1, 600, true)]);
}

#[test]
fn stalled_uploads_hold_up_no_other() {
    let server = Served::new(handle);
    let mut peer = Peer::of(&server);
    // Together they are three times the connection's window.
    for id in (1..200).step_by(2) {
        peer.send(&[open(id, "/hoard", &[]), frame(DATA, 0, id, &[0; 16_384]).repeat(4)]);
    }
    peer.send(&[open(201, "/whole", &[]), frame(DATA, END, 201, b"small")]);
    assert_eq!([peer.hear(), peer.hear()], [Heard::Head(201, 200), Heard::Data(201, 5, true)]);
}

/// Tells of the room that each pull was made with.
struct Zeroes(std::cell::Cell<usize>, std::sync::mpsc::Sender<usize>);

impl ringloop::stream::Source for Zeroes {
    fn set_room(&self, bytes: usize) {
        self.0.set(bytes);
    }

    fn pull(
        self: std::rc::Rc<Self>,
        lp: &mut ringloop::Loop,
        done: ringloop::Stored<ringloop::stream::Pulled>,
    ) {
        self.1.send(self.0.get()).unwrap();
        done.call_soon(lp, Ok(Some(vec![0; self.0.get()].into())));
    }
}

#[test]
fn nothing_is_pulled_that_the_window_would_not_let_out() {
    let (tell, pulls) = std::sync::mpsc::channel();
    let server = Served::new(move |lp, _, response| {
        let zeroes = std::rc::Rc::new(Zeroes(0.into(), tell.clone()));
        response.send(lp, ringloop::stream::Reader::new(zeroes, Some(1 << 30)));
    });
    let mut peer = Peer::of(&server);
    assert_eq!(peer.send(&[setting(4, 0), get(1, "/")]).hear_all(), [Heard::Head(1, 200)]);
    assert_eq!(peer.send(&[window(1, 700)]).hear(), Heard::Data(1, 700, false));
    assert_eq!(peer.hear_all(), []);
    assert_eq!(Vec::from_iter(pulls.try_iter()), [700]);
}

#[test]
fn the_end_of_a_stream_needs_no_window() {
    let server = Served::new(|lp, _, response| {
        response.stream(lp).write(lp, "abc", |lp, writer| writer.unwrap().finish(lp, |_, _| ()));
    });
    let mut peer = Peer::of(&server);
    peer.send(&[setting(4, 3), get(1, "/")]);
    let heard = [(); 3].map(|()| peer.hear());
    assert_eq!(heard, [Heard::Head(1, 200), Heard::Data(1, 3, false), Heard::Data(1, 0, true)]);
}

#[test]
fn a_stream_whose_frames_are_stuck_in_the_kernel_is_cancelled() {
    let server = crate::observed::Observed::limited(crate::support::protocols::Protocol::H2Plain, |limits| {
        limits.send_timeout = Duration::from_millis(100);
    });
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.connect(&server.served.address.into()).unwrap();
    let mut peer = Peer(Wire(std::io::BufReader::new(socket.into())));
    peer.send(&[PREFACE.into(), setting(4, 65_535), window(0, 1 << 20), get(1, "/endless")]);
    assert_eq!(server.seen(), crate::observed::Seen::WriteFailed);
}

#[test]
fn an_answer_that_flows_outlasts_a_silent_upload() {
    fn tick(lp: &mut ringloop::Loop, writer: ringloop::stream::Writer, left: u32) {
        if left == 0 {
            return writer.finish(lp, |_, _| ());
        }
        lp.set_timeout(Duration::from_millis(20), move |lp| {
            writer.write(lp, ".", move |lp, writer| tick(lp, writer.unwrap(), left - 1));
        });
    }
    let mut limits = Limits::default();
    limits.body_timeout = Duration::from_millis(400);
    let server = Served::with(Builder::new(), limits, |_| {
        |lp: &mut ringloop::Loop, request: ringloop::http::Request<'_>, response: ringloop::http::Response| {
            request.body().collect(lp, 100, |_, _| ());
            let writer = response.stream(lp);
            tick(lp, writer, 50);
        }
    });
    let mut peer = Peer::of(&server);
    assert_eq!(peer.send(&[open(1, "/", &[])]).hear(), Heard::Head(1, 200));
    let last = std::iter::repeat_with(|| peer.hear()).find(|heard| *heard != Heard::Data(1, 1, false));
    assert_eq!(last, Some(Heard::Data(1, 0, true)));
}
