use std::io::{self, Write};
mod failures;
mod policies;
mod seam;
mod stops;

use std::net::Shutdown;
use std::sync::mpsc;
use std::time::Duration;

use ringloop::http::{Limits, Request, Response};
use ringloop::stream::{Reader, Writer};
use ringloop::{Builder, Loop};

use crate::Served;
use crate::support::{PATIENCE, Wire, eventually, noise, request};

const CHUNKED: &str = "Transfer-Encoding: chunked";

/// Answers in many ways, by path.
pub fn handle(lp: &mut Loop, request: Request<'_>, response: Response) {
    match request.path() {
        "/later" => _ = lp.set_timeout(Duration::from_millis(10), |lp| response.send(lp, "later")),
        "/never" => _ = lp.insert(response),
        "/echo" => response.send(lp, request.body()),
        "/whole" => {
            request.body().collect(lp, 1 << 20, |lp, body| match body {
                Ok(body) => response.send(lp, body),
                Err(error) => response.send_failure(lp, &error),
            });
        }
        "/hoard" => _ = lp.insert((request.body(), response)),
        "/slow-sum" => {
            let counting = request.body().on_data(0, |_, total, chunk| *total += chunk.len());
            lp.set_timeout(Duration::from_millis(50), |lp| {
                _ = counting.on_end(lp, |lp, total| response.send(lp, total.unwrap().to_string()))
            });
        }
        "/dropped" => drop(response),
        "/panic" => panic!("expected"),
        "/injected" => response.header("X", "a\r\nY: b").send(lp, ()),
        "/unfinished" => response.stream(lp).write(lp, "half", |_, _| ()),
        "/too-short" => response.send(lp, Reader::from("abc").with_length(4)),
        "/no-content" => response.status(204).send(lp, "ignored"),
        "/large" => response.send(lp, vec![0; 32 << 20]),
        path => response.send(lp, path.to_owned()),
    }
}

fn limited(change: impl FnOnce(&mut Limits)) -> Served {
    let mut limits = Limits::default();
    change(&mut limits);
    Served::with(Builder::new(), limits, |_| handle)
}

#[test]
fn pipelined_answers_keep_their_order_however_long_each_takes() {
    let (server, paths) = (Served::new(handle), ["/a", "/later", "/b", "/later", "/c"].repeat(8));
    let mut wire = server.wire();
    wire.send(String::from_iter(paths.iter().map(|path| request("GET", path, &[]))));
    wire.0.get_ref().shutdown(Shutdown::Write).unwrap();
    for path in paths {
        assert!(path.ends_with(&wire.reply().ok()));
    }
    assert!(wire.ends_cleanly());
}

#[test]
fn a_chunked_body_is_echoed_as_it_comes() {
    let server = Served::new(handle);
    let mut wire = server.wire();
    assert_eq!(wire.send(request("POST", "/echo", &[CHUNKED])).head().header("Transfer-Encoding"), "chunked");
    for word in ["one", "two"] {
        assert_eq!(wire.send(format!("3\r\n{word}\r\n")).chunk().unwrap().unwrap(), word.as_bytes());
    }
    assert_eq!(wire.send("0\r\n\r\n").chunk().unwrap(), None);
    assert_eq!(wire.get("/next", &[]).ok(), "/next");
}

#[test]
fn a_large_body_passes_through_both_ways_at_once() {
    let (server, content) = (Served::new(handle), noise(24_000_001, 1));
    let mut wire = server.wire();
    let mut sender =
        wire.send(request("POST", "/echo", &["Content-Length: 24000001"])).0.get_ref().try_clone().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.write_all(&content).unwrap());
        assert!(wire.reply().body == content);
    });
}

#[test]
fn continue_is_sent_only_for_a_body_that_is_wanted() {
    let server = Served::new(handle);
    let post = |path| request("POST", path, &["Expect: 100-continue", "Content-Length: 2"]);
    let mut wire = server.wire();
    for path in ["/whole", "/echo"] {
        assert_eq!(wire.send(post(path)).head().status, 100);
        assert_eq!(wire.send("hi").reply().ok(), "hi");
    }
    assert_eq!(wire.send(post("/unread")).reply().header("Connection"), "close");
    assert!(wire.ends_cleanly());
}

#[test]
fn an_unread_body_is_skipped_if_small_and_ends_the_connection_if_large() {
    let server = Served::new(handle);
    let mut wire = server.wire();
    assert_eq!(wire.post("/small", "text/plain", vec![0; 200_000]).ok(), "/small");
    assert_eq!(wire.post("/big", "text/plain", vec![0; 8_000_000]).header("Connection"), "close");
    assert!(wire.ends_cleanly());
}

#[test]
fn a_handler_that_fails_costs_one_request() {
    let server = Served::with(Builder::new().survive_panics(), Limits::default(), |_| handle);
    let mut wire = server.wire();
    for path in ["/dropped", "/panic", "/injected"] {
        let reply = wire.get(path, &[]);
        assert_eq!((reply.status, reply.header("Y")), (500, String::new()), "{path}");
    }
    assert_eq!(wire.get("/fine", &[]).ok(), "/fine");
}

#[test]
fn a_body_that_cannot_be_completed_never_looks_complete() {
    let server = Served::new(handle);
    for (path, version) in [("/unfinished", "1.1"), ("/unfinished", "1.0"), ("/too-short", "1.1")] {
        let mut wire = server.wire();
        wire.send(format!("GET {path} HTTP/{version}\r\nHost: a\r\n\r\n"));
        assert_eq!(
            io::copy(&mut wire.0, &mut io::sink()).unwrap_err().kind(),
            io::ErrorKind::ConnectionReset
        );
    }
}

#[test]
fn head_and_204_have_no_body() {
    let server = Served::new(handle);
    let mut wire = server.wire();
    assert_eq!(wire.send(request("HEAD", "/four", &[])).head().header("Content-Length"), "5");
    assert_eq!(wire.get("/no-content", &[]).header("Content-Length"), "");
    assert_eq!(wire.get("/next", &[]).ok(), "/next");
}

#[test]
fn a_writer_is_held_back_by_a_slow_client_and_told_when_it_leaves() {
    fn flood(lp: &mut Loop, writer: Writer, megabytes: usize, ended: mpsc::Sender<usize>) {
        writer.write(lp, vec![0; 1 << 20], move |lp, writer| match writer {
            Ok(writer) if megabytes < 256 => flood(lp, writer, megabytes + 1, ended),
            _ => ended.send(megabytes).unwrap(),
        });
    }
    let (ended, written) = mpsc::channel();
    let server = Served::new(move |lp: &mut Loop, _: Request<'_>, response: Response| {
        let writer = response.stream(lp);
        flood(lp, writer, 0, ended.clone());
    });
    let mut wire = server.wire();
    wire.send(request("GET", "/", &[])).head();
    assert!(written.recv_timeout(Duration::from_millis(200)).is_err());
    drop(wire);
    assert!(written.recv_timeout(PATIENCE).unwrap() < 32);
}

#[test]
fn a_body_that_is_cut_short_or_malformed_is_an_error_for_its_reader() {
    let server = Served::new(handle);
    for (framing, body) in
        [("Content-Length: 5", "abc"), (CHUNKED, "3\r\nabc\r\n"), (CHUNKED, "3\r\nabc\r\nzz")]
    {
        let mut wire = server.wire();
        wire.send(request("POST", "/whole", &[framing]) + body)
            .0
            .get_ref()
            .shutdown(Shutdown::Write)
            .unwrap();
        assert_eq!(wire.reply().status, 400, "{body:?}");
        assert!(wire.ends_cleanly());
    }
}

#[test]
fn each_size_is_taken_up_to_its_limit_and_refused_past_it() {
    let server = limited(|limits| {
        (limits.request_line_bytes, limits.head_bytes, limits.header_fields, limits.body_bytes) =
            (100, 300, 4, 10)
    });
    let cases = |extra: usize| {
        let body = "b".repeat(10 + extra);
        [
            (request("GET", &format!("/{}", "a".repeat(84 + extra)), &[]), 414),
            (request("GET", "/", &[&format!("X: {}", "a".repeat(260 + extra))]), 431),
            (request("GET", "/", &vec!["X: a"; 3 + extra]), 431),
            (request("POST", "/whole", &[&format!("Content-Length: {}", body.len())]) + &body, 413),
            (
                request("POST", "/whole", &[CHUNKED]) + &format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len()),
                413,
            ),
        ]
    };
    for ((fits, _), (too_much, status)) in cases(0).into_iter().zip(cases(1)) {
        let mut wire = server.wire();
        wire.send(fits).reply().ok();
        assert_eq!(wire.send(too_much).reply().status, status);
        assert!(wire.ends_cleanly());
    }
}

#[test]
fn every_phase_times_out() {
    let short = Duration::from_millis(40);
    let stalled = |change: fn(&mut Limits) -> &mut Duration, sent: String, expect: fn(&mut Wire)| {
        let server = limited(|limits| *change(limits) = short);
        let mut wire = server.wire();
        expect(wire.send(sent));
        eventually(|| {
            server.on_loop(|_, server| server.connections()) == 0
                || wire.0.buffer().is_empty() && wire.ends_cleanly()
        });
    };
    stalled(|limits| &mut limits.head_timeout, String::new(), |wire| assert!(wire.ends_cleanly()));
    stalled(
        |limits| &mut limits.head_timeout,
        "GET / HT".into(),
        |wire| assert_eq!(wire.reply().status, 408),
    );
    stalled(
        |limits| &mut limits.body_timeout,
        request("POST", "/whole", &[CHUNKED]),
        |wire| assert_eq!(wire.reply().status, 408),
    );
    stalled(
        |limits| &mut limits.response_timeout,
        request("GET", "/never", &[]),
        |wire| assert_eq!(wire.reply().status, 504),
    );
    stalled(
        |limits| &mut limits.idle_timeout,
        request("GET", "/", &[]),
        |wire| assert_eq!(wire.reply().status, 200),
    );

    // Here the client neither reads nor closes, and the server must let go by itself.
    for (server, sent) in [
        (limited(|limits| limits.send_timeout = short), request("GET", "/large", &[])),
        (limited(|limits| limits.linger_timeout = short), "nonsense\r\n\r\n".into()),
    ] {
        let mut wire = server.wire();
        wire.send(sent).head();
        eventually(|| server.on_loop(|_, server| server.connections()) == 0);
    }
}

#[test]
fn at_the_connection_limit_a_silent_client_makes_room() {
    let server = limited(|limits| limits.connections = 3);
    let (mut busy, _silent) = (server.wire(), [server.wire(), server.wire()]);
    busy.send(request("POST", "/echo", &[CHUNKED])).head();
    assert_eq!(server.wire().get("/honest", &[]).ok(), "/honest");
    assert_eq!(busy.send("1\r\nx\r\n").chunk().unwrap().unwrap(), b"x");
    assert!(server.on_loop(|_, server| server.connections()) <= 3);
}

#[test]
fn closing_finishes_what_is_in_flight_and_cuts_the_rest_at_the_deadline() {
    let (server, (closed, done)) = (Served::new(handle), mpsc::channel());
    let [mut idle, mut uploading, mut stuck] = [(); 3].map(|()| server.wire());
    idle.get("/", &[]);
    uploading.send(request("POST", "/whole", &["Content-Length: 2"]));
    stuck.send(request("GET", "/never", &[]));
    eventually(|| server.on_loop(|_, server| server.requests()) == 3);
    server.on_loop(|lp, server| server.close(lp, Duration::from_secs(2), move |_| closed.send(()).unwrap()));
    assert!(idle.ends_cleanly());
    let reply = uploading.send("hi").reply();
    assert_eq!((reply.ok(), reply.header("Connection")), ("hi".into(), "close".into()));
    assert!(!stuck.ends_cleanly());
    done.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_slow_client_that_has_half_closed_gets_all_of_its_response() {
    let server = Served::new(handle);
    let mut wire = server.wire();
    wire.send(request("GET", "/large", &[])).0.get_ref().shutdown(Shutdown::Write).unwrap();
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(wire.reply().body.len(), 32 << 20);
}

#[test]
fn a_form_may_have_a_thousand_parts() {
    let served = Served::new(|lp, request, response| {
        request.multipart(lp, 1 << 20, |lp, parts| match parts {
            Ok(parts) => response.send(lp, parts.len().to_string()),
            Err(error) => response.send_failure(lp, &error),
        })
    });
    let post = |count| {
        let body =
            "--b\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\nx\r\n".repeat(count) + "--b--\r\n";
        served.wire().post("/", "multipart/form-data; boundary=b", body)
    };
    assert_eq!((post(1000).ok(), post(1001).status), ("1000".into(), 413));
}
