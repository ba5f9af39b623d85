//! A request's life over every protocol: `Expect`, a client that leaves, and the record at the end.

use std::assert_matches;
use std::cell::Cell;
use std::sync::mpsc;

use ringloop::Loop;
use ringloop::http::{Request, Response, Version};

use crate::Served;
use crate::observed::{LARGE, Logged, Observed, Seen, speak};
use crate::support::client::{Connection, Departure, UNSIZED};
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{PATIENCE, eventually};

const EXPECT: &str = "Expect: 100-continue";

over_each_protocol!(
    a_body_is_invited_when_it_is_read,
    a_body_that_is_unwanted_or_too_large_is_not_invited,
    an_unsized_body_is_refused_once_it_is_too_large,
    bound_work_is_cancelled_when_the_client_leaves,
    a_response_is_abandoned_when_the_client_leaves,
    a_reset_is_noticed_behind_an_upload_that_nobody_reads,
    an_upload_that_is_given_up_is_an_error_for_its_reader,
    a_download_that_is_given_up_is_an_error_for_its_writer,
    each_exchange_has_one_record,
    a_record_never_comes_inside_a_call,
    closing_finishes_a_request_in_flight,
);

fn a_body_is_invited_when_it_is_read(protocol: Protocol) {
    let server = Observed::new(protocol);
    let connection = server.connect();
    for path in ["/collect", "/echo"] {
        for framing in ["Content-Length: 2", UNSIZED] {
            let mut call = connection.begin("PUT", path, &[EXPECT, framing]);
            assert_eq!(call.head().unwrap().status, 100, "{path} {framing}");
            assert_eq!(call.send("hi").finish().reply().unwrap().ok(), "hi");
        }
    }
}

fn a_body_that_is_unwanted_or_too_large_is_not_invited(protocol: Protocol) {
    let server = Observed::limited(protocol, |limits| limits.body_bytes = 10);
    for (path, length, status) in [("/unread", 10, 200), ("/collect", 11, 413)] {
        let mut call = server.connect().begin("PUT", path, &[EXPECT, &format!("Content-Length: {length}")]);
        assert_eq!(call.head().unwrap().status, status);
        call.rest().unwrap();
        assert_eq!(server.logged().status, status);
    }
}

fn an_unsized_body_is_refused_once_it_is_too_large(protocol: Protocol) {
    let server = Observed::limited(protocol, |limits| limits.body_bytes = 10);
    for (length, status) in [(10, 200), (11, 413)] {
        let reply = server.connect().send("PUT", "/collect", &[UNSIZED], &vec![0; length]).unwrap();
        assert_eq!([reply.status, server.logged().status], [status; 2]);
    }
}

/// Asserts that a connection which outlived a cancelled request still serves, and that none stays behind.
fn assert_clean_departure(server: &Observed, kept: Option<Connection>) {
    if let Some(connection) = kept {
        connection.get("/next").ok();
        assert_eq!(server.logged().line, "GET localhost /next");
    }
    eventually(|| server.connections() == 0);
}

fn leave_while_waiting(protocol: Protocol, path: &str, told: Seen) {
    let server = Observed::new(protocol);
    for departure in Departure::ALL {
        let connection = server.connect();
        let call = connection.begin("GET", path, &[]);
        assert_eq!(server.seen(), Seen::Began);
        let kept = connection.leave(call, departure);
        assert_eq!(server.seen(), told, "{departure:?}");
        assert_eq!(server.logged().status, 499, "{departure:?}");
        assert_clean_departure(&server, kept);
    }
}

fn bound_work_is_cancelled_when_the_client_leaves(protocol: Protocol) {
    leave_while_waiting(protocol, "/work", Seen::Cancelled);
}

fn a_response_is_abandoned_when_the_client_leaves(protocol: Protocol) {
    leave_while_waiting(protocol, "/poll", Seen::Abandoned);
}

fn a_reset_is_noticed_behind_an_upload_that_nobody_reads(protocol: Protocol) {
    let server = Observed::new(protocol);
    for (path, told) in [("/work", Seen::Cancelled), ("/poll", Seen::Abandoned)] {
        let connection = server.connect();
        let mut call = connection.begin("PUT", path, &[UNSIZED]);
        assert_eq!(server.seen(), Seen::Began);
        connection.flood(&mut call);
        connection.leave(call, Departure::Reset);
        assert_eq!(server.seen(), told);
        eventually(|| server.connections() == 0);
    }
}

#[test]
fn a_reset_ends_a_tunnel_that_is_full() {
    for protocol in [Protocol::Plain, Protocol::Tls] {
        let server = Observed::new(protocol);
        let connection = server.connect();
        let mut call = connection.begin("GET", "/tunnel", &["Connection: upgrade", "Upgrade: test"]);
        assert_eq!(call.head().unwrap().status, 101);
        connection.flood(&mut call);
        connection.leave(call, Departure::Reset);
        eventually(|| server.connections() == 0);
    }
}

fn an_upload_that_is_given_up_is_an_error_for_its_reader(protocol: Protocol) {
    let server = Observed::new(protocol);
    for departure in Departure::ALL {
        for framing in ["Content-Length: 4", UNSIZED] {
            let connection = server.connect();
            let mut call = connection.begin("PUT", "/collect", &[framing]);
            call.send("ab");
            assert_eq!(server.seen(), Seen::Began);
            let kept = connection.leave(call, departure);
            assert_matches!(server.seen(), Seen::ReadFailed(_), "{departure:?} {framing}");
            assert_matches!(server.logged().status, 400 | 499);
            assert_clean_departure(&server, kept);
        }
    }
}

fn a_download_that_is_given_up_is_an_error_for_its_writer(protocol: Protocol) {
    let server = Observed::new(protocol);
    for departure in Departure::ALL {
        let connection = server.connect();
        let mut call = connection.begin("GET", "/endless", &[]);
        call.head().unwrap();
        let received = call.read().unwrap().unwrap().len() as u64;
        let kept = connection.leave(call, departure);
        assert_eq!(server.seen(), Seen::WriteFailed, "{departure:?}");
        let logged = server.logged();
        assert_eq!(logged.status, 200);
        // What is left unsent is taken off with the framing of its chunks and records.
        assert!((received - received / 100..64 << 20).contains(&logged.body_bytes), "{logged:?}");
        assert_clean_departure(&server, kept);
    }
}

fn each_exchange_has_one_record(protocol: Protocol) {
    let server = Observed::new(protocol);
    let connection = server.connect();
    let version = if protocol.is_h2() { Version::HTTP_2 } else { Version::HTTP_11 };
    let cases = [
        ("GET", "/four?q", "", 5),
        ("HEAD", "/four", "", 0),
        ("GET", "/large", "", LARGE.len() as u64),
        ("GET", "/pause?1", "", 13),
        ("PUT", "/echo", "abc", 3),
        ("GET", "/", "", 1),
    ];
    for (method, target, body, body_bytes) in cases {
        connection.send(method, target, &["Referer: /from", "User-Agent: test"], body.as_bytes()).unwrap();
        let line = format!("{method} localhost {target} /from test");
        assert_eq!(server.logged(), Logged { line, version, status: 200, body_bytes });
    }
}

fn a_record_never_comes_inside_a_call(protocol: Protocol) {
    thread_local!(static IS_SENDING: Cell<bool> = const { Cell::new(false) });
    fn send(lp: &mut Loop, response: Response) {
        IS_SENDING.set(true);
        response.send(lp, "answer");
        IS_SENDING.set(false);
    }
    let server = Served::new(|lp: &mut Loop, request: Request<'_>, response| match request.path() {
        "/now" => send(lp, response),
        _ => lp.defer(|lp| send(lp, response)),
    });
    speak(&server, protocol);
    let (tell, was_sending) = mpsc::channel();
    server.on_loop(|_, server| server.on_exchange(move |_, _| tell.send(IS_SENDING.get()).unwrap()));
    for path in ["/now", "/later"] {
        protocol.connect(server.address).get(path).ok();
        assert_eq!(was_sending.recv_timeout(PATIENCE), Ok(false), "{path}");
    }
}

fn closing_finishes_a_request_in_flight(protocol: Protocol) {
    let server = Observed::new(protocol);
    let idle = server.connect();
    idle.get("/").ok();
    let busy = server.connect();
    let mut call = busy.begin("PUT", "/collect", &["Content-Length: 2"]);
    assert_eq!(server.seen(), Seen::Began);
    let (tell, closed) = mpsc::channel();
    server.served.on_loop(|lp, server| server.close(lp, PATIENCE * 2, move |_| tell.send(()).unwrap()));
    assert!(idle.ends());
    assert_eq!(call.send("hi").finish().reply().unwrap().ok(), "hi");
    assert!(busy.ends());
    drop((idle, busy, call));
    closed.recv_timeout(PATIENCE).unwrap();
}
