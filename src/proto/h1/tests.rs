use proptest::prelude::*;

use super::*;

const LIMITS: HeadLimits = HeadLimits { line_bytes: 48, head_bytes: 128, fields: 4 };

#[derive(Debug, PartialEq)]
enum Event {
    Head(String),
    Data(Vec<u8>),
    End,
    Failed(Error),
}

#[derive(Default)]
struct Peer {
    pending: Vec<u8>,
    scanner: Scanner,
    body: Option<Decoder>,
    events: Vec<Event>,
}

impl Peer {
    /// Whether it got any further.
    fn step(&mut self) -> Result<bool, Error> {
        let mut rest = &self.pending[..];
        if let Some(body) = &mut self.body {
            match (body.decode(&mut rest)?, self.events.last_mut()) {
                ([], _) => {}
                (data, Some(Event::Data(earlier))) => earlier.extend(data),
                (data, _) => self.events.push(Event::Data(data.to_vec())),
            }
        } else {
            match self.scanner.scan(rest, &LIMITS)? {
                Scan::Partial => {}
                Scan::EmptyLine => rest = &rest[2..],
                Scan::Head { length, first_line, fields } => {
                    let (head, framing) = with_room(fields, |room| {
                        RequestHead::parse(&rest[..length], first_line, room)
                            .map(|head| (format!("{head:?}"), head.framing))
                    })?;
                    self.events.push(Event::Head(head));
                    self.body = Some(Decoder::new(framing, 64)?);
                    rest = &rest[length..];
                }
            }
        }
        if self.body.take_if(|body| body.is_done()).is_some() {
            self.events.push(Event::End);
        }
        let used = self.pending.len() - rest.len();
        self.pending.drain(..used);
        Ok(used > 0)
    }
}

fn events<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Event> {
    let mut peer = Peer::default();
    for piece in pieces {
        peer.pending.extend(piece);
        if let Some(Err(error)) = std::iter::repeat_with(|| peer.step()).find(|step| *step != Ok(true)) {
            peer.events.push(Event::Failed(error));
            break;
        }
    }
    peer.events
}

const POST: &str = "POST / HTTP/1.1\r\nHost: a\r\n";

fn message() -> impl Strategy<Value = Vec<u8>> {
    let sound = prop_oneof![
        "(\r\n)?GET (http://b)?/[a-z]{0,40} HTTP/1\\.[012]\r\nHost: a\r\n(X: [a-z ]{0,40}\r\n){0,4}\r\n",
        "[ -~]{0,70}".prop_map(|body| format!("{POST}Content-Length: {}\r\n\r\n{body}", body.len())),
        "(3(;a=b)?\r\n[a-z\r\n]{3}\r\n){0,4}0\r\n(X: y\r\n)?\r\n"
            .prop_map(|chunks| format!("{POST}Transfer-Encoding: chunked\r\n\r\n{chunks}")),
    ];
    let damage = prop::option::weighted(
        0.3,
        (any::<prop::sample::Index>(), prop::sample::select(b"\r\n :;0f\0".to_vec())),
    );
    (sound, damage).prop_map(|(text, damage)| {
        let mut bytes = text.into_bytes();
        if let Some((index, byte)) = damage {
            *index.get_mut(&mut bytes) = byte;
        }
        bytes
    })
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_cut_gives_the_same_events(messages in prop::collection::vec(message(), 1..4)) {
        let input = messages.concat();
        let whole = events([&input[..]]);
        for cut in 1..input.len() {
            prop_assert_eq!(&events([&input[..cut], &input[cut..]]), &whole, "cut at {}", cut);
        }
        for size in 1..8 {
            prop_assert_eq!(&events(input.chunks(size)), &whole, "pieces of {}", size);
        }
    }
}

#[test]
fn chunks_are_joined_and_trailers_skipped() {
    let input =
        format!("{POST}Transfer-Encoding: Chunked\r\n\r\n2 ;a=\"b\"\r\nhe\r\n03\r\nllo\r\n0\r\nX: 1\r\n\r\n");
    assert_eq!(events([input.as_bytes()])[1..], [Event::Data(b"hello".to_vec()), Event::End]);
}

#[test]
fn what_two_parsers_could_read_differently_is_refused() {
    let chunked = |chunks: &str| format!("{POST}Transfer-Encoding: chunked\r\n\r\n{chunks}");
    let cases = [
        ("GET / HTTP/1.1\nHost: a\n\n".into(), 400),
        ("GET /  HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        ("GET / HTTP/2.0\r\n\r\n".into(), 505),
        ("GET http://user@b/ HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400),
        (format!("GET /{} HTTP/1.1\r\n", "a".repeat(40)), 414),
        (format!("{POST}X: {}", "a".repeat(100)), 431),
        (format!("{POST}{}", "X: a\r\n".repeat(4)), 431),
        (format!("{POST}Host: a\r\n\r\n"), 400),
        (format!("{POST}X: a\r\n b\r\n\r\n"), 400),
        (format!("{POST}Content-Length: +1\r\n\r\n"), 400),
        (format!("{POST}Content-Length: 18446744073709551621\r\n\r\n"), 400),
        (format!("{POST}Content-Length: 65\r\n\r\n"), 413),
        (format!("{POST}Content-Length: 1\r\nContent-Length: 2\r\n\r\n"), 400),
        (format!("{POST}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"), 400),
        (format!("{POST}Transfer-Encoding:\r\n\r\n"), 400),
        (format!("{POST}Transfer-Encoding: gzip, chunked\r\n\r\n"), 501),
        (format!("{POST}Expect: magic\r\n\r\n"), 417),
        (chunked("\r\n\r\n"), 400),
        (chunked("1;a\nb\r\n"), 400),
        (chunked("1\na\r\n"), 400),
        (chunked("1\r\na\n"), 400),
        (chunked("1 1\r\n"), 400),
        (chunked("1\r\nab\r\n"), 400),
        (chunked("10000000000000005\r\n"), 400),
        (chunked("41\r\n"), 413),
    ];
    for (input, status) in cases {
        let last = events([input.as_bytes()]).pop();
        assert!(
            matches!(last, Some(Event::Failed(error)) if error.status() == status),
            "{input:?}: {last:?}"
        );
    }
}

/// What a response says, when it comes in pieces of `size`.
fn response(input: &[u8], size: usize) -> (Option<ResponseHead>, Vec<u8>, Result<(), Error>) {
    let mut reader = ResponseReader::default();
    let mut head = None;
    let mut decoder = None;
    let mut body = Vec::new();
    let outcome = input.chunks(size).try_for_each(|mut piece| {
        while !piece.is_empty() && !decoder.as_ref().is_some_and(Decoder::is_done) {
            if let Some(decoder) = &mut decoder {
                body.extend(decoder.decode(&mut piece)?);
            } else if let Some(whole) = reader.read(&mut piece, &LIMITS)? {
                decoder = Some(Decoder::for_response(head.insert(whole).framing)?);
            }
        }
        Ok(())
    });
    (head, body, outcome)
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn an_untidy_response_reads_the_same_at_every_cut_and_has_sound_fields(
        input in "[\r\n]{0,2}HTTP/1\\.1 {1,2}200( [a-z]{0,4})?\r?\n([ a:\r\t\x01]{1,24}\r?\n){0,4}(Transfer-Encoding ?: chunked\r?\n)?\r?\n(2 ?\r?\nhi\r?\n){0,2}0\r?\n\r?\n",
    ) {
        let whole = response(input.as_bytes(), usize::MAX);
        for size in 1..8 {
            prop_assert_eq!(&response(input.as_bytes(), size), &whole, "pieces of {}", size);
        }
        for (name, value) in whole.0.iter().flat_map(|head| head.headers.iter()) {
            prop_assert!(crate::proto::text::TOKEN.contains_all(name.as_bytes()) && crate::proto::text::is_field_value(value));
        }
    }
}

#[test]
fn a_response_is_held_to_its_limits() {
    for (input, error) in [
        (format!("HTTP/1.1 200 {}\r\n\r\n", "a".repeat(40)), Error::LineTooLong),
        (format!("HTTP/1.1 200\r\nX: {}", "a".repeat(120)), Error::HeadTooLarge),
        ("\r\n".repeat(65), Error::HeadTooLarge),
        (format!("HTTP/1.1 200\r\n{}\r\n", "X: a\r\n".repeat(5)), Error::TooManyFields),
    ] {
        assert_eq!(response(input.as_bytes(), 7).2, Err(error), "{input:?}");
    }
}
