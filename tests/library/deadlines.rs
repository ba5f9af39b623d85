//! Timeouts over every protocol: each ends the wait that it is for, and none ends a transfer that moves.

use std::io::ErrorKind;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ringloop::http::Limits;

use crate::observed::{LARGE, Observed, PART_BYTES, Seen};
use crate::support::client::{Connection, UNSIZED, Windows};
use crate::support::eventually;
use crate::support::protocols::{Protocol, over_all_at_once, over_each_protocol};

/// For a timeout that is to strike.
const SHORT: Duration = Duration::from_millis(60);
/// For a timeout that must not strike, although the transfer takes longer.
const AMPLE: Duration = Duration::from_secs(2);
/// Between the steps of a slow client.
const STEP: Duration = Duration::from_millis(50);

over_each_protocol!(
    a_connection_without_a_request_is_closed,
    an_idle_connection_is_closed,
    an_upload_that_stops_is_a_408,
    a_request_that_is_never_answered_is_a_504,
    a_client_that_stops_reading_is_cut,
    a_lower_timeout_applies_to_a_request_that_waits,
);

/// Takes `step` again and again, for half as long again as [`AMPLE`].
fn slowly(mut step: impl FnMut()) {
    let began = Instant::now();
    while began.elapsed() < AMPLE * 3 / 2 {
        step();
        sleep(STEP);
    }
}

fn a_connection_without_a_request_is_closed(protocol: Protocol) {
    let server = Observed::new(protocol);
    let connection = server.connect();
    let mut limits = Limits::default();
    limits.head_timeout = SHORT;
    limits.idle_timeout = SHORT;
    server.set_limits(limits);
    assert!(connection.ends());
}

fn an_idle_connection_is_closed(protocol: Protocol) {
    let server = Observed::new(protocol);
    let connection = server.connect();
    connection.get("/").ok();
    let mut limits = Limits::default();
    limits.idle_timeout = SHORT;
    server.set_limits(limits);
    assert!(connection.ends());
}

fn an_upload_that_stops_is_a_408(protocol: Protocol) {
    let server = Observed::limited(protocol, |limits| limits.body_timeout = SHORT);
    for framing in ["Content-Length: 4", UNSIZED] {
        let mut call = server.connect().begin("PUT", "/collect", &[framing]);
        assert_eq!(call.send("ab").reply().unwrap().status, 408, "{framing}");
        assert_eq!([server.seen(), server.seen()], [Seen::Began, Seen::ReadFailed(ErrorKind::TimedOut)]);
        assert_eq!(server.logged().status, 408);
    }
}

fn a_request_that_is_never_answered_is_a_504(protocol: Protocol) {
    let server = Observed::limited(protocol, |limits| limits.response_timeout = SHORT);
    for (path, told) in [("/work", Seen::Cancelled), ("/poll", Seen::Abandoned)] {
        assert_eq!(server.connect().get(path).status, 504);
        assert_eq!([server.seen(), server.seen()], [Seen::Began, told]);
        assert_eq!(server.logged().status, 504);
    }
}

fn a_client_that_stops_reading_is_cut(protocol: Protocol) {
    let server = Observed::limited(protocol, |limits| limits.send_timeout = SHORT);
    for windows in [Windows::Default, Windows::Open, Windows::Shared] {
        let mut call = server.connect_with(windows).begin("GET", "/endless", &[]);
        assert_eq!(server.seen(), Seen::WriteFailed, "{windows:?}");
        assert_eq!(server.logged().status, 200);
        assert!(call.reply().is_err(), "{windows:?}");
    }
}

fn a_lower_timeout_applies_to_a_request_that_waits(protocol: Protocol) {
    let server = Observed::new(protocol);
    let mut call = server.connect().begin("GET", "/work", &[]);
    assert_eq!(server.seen(), Seen::Began);
    let mut limits = Limits::default();
    limits.response_timeout = SHORT;
    server.set_limits(limits);
    assert_eq!(call.reply().unwrap().status, 504);
}

#[test]
fn a_higher_timeout_expires_nothing() {
    over_all_at_once(|protocol| {
        let server = Observed::limited(protocol, |limits| limits.linger_timeout = Duration::from_millis(40));
        let idle = server.connect();
        idle.get("/").ok();
        let mut upload = server.connect().begin("PUT", "/collect", &["Content-Length: 2"]);
        let mut download = server.connect().begin("GET", "/large", &[]);
        upload.send("a");
        sleep(Duration::from_secs(1));
        server.set_limits(Limits::default());
        sleep(Duration::from_millis(1200));
        assert_eq!(upload.send("b").finish().reply().unwrap().ok(), "ab");
        assert!(download.reply().unwrap().body == *LARGE);
        idle.get("/").ok();
    });
}

#[test]
fn a_response_may_pause_for_longer_than_any_timeout() {
    over_all_at_once(|protocol| {
        let server = Observed::new(protocol);
        let mut call = server.connect().begin("GET", "/pause?600", &[]);
        assert_eq!(call.head().unwrap().status, 200);
        assert_eq!(call.read().unwrap().unwrap(), b"before, ");
        let mut limits = Limits::default();
        limits.head_timeout = SHORT;
        limits.body_timeout = SHORT;
        limits.response_timeout = SHORT;
        limits.send_timeout = SHORT;
        limits.idle_timeout = SHORT;
        server.set_limits(limits);
        assert_eq!(call.rest().unwrap(), b"after");
    });
}

#[test]
fn a_steady_slow_upload_outlasts_the_timeouts() {
    over_all_at_once(|protocol| {
        let server = Observed::limited(protocol, |limits| {
            limits.body_timeout = AMPLE;
            limits.response_timeout = AMPLE;
            limits.idle_timeout = AMPLE;
        });
        let mut call = server.connect().begin("PUT", "/collect", &[UNSIZED]);
        let mut sent = String::new();
        slowly(|| {
            call.send("piece");
            sent.push_str("piece");
        });
        assert_eq!(call.finish().reply().unwrap().ok(), sent);
    });
}

/// So little that the server's socket does not become writable again within [`AMPLE`].
fn sip(connection: &Connection) {
    connection.sip(16 << 10).expect("the reader was cut");
}

#[test]
fn a_steady_slow_reader_is_not_cut() {
    over_all_at_once(|protocol| {
        let server = Observed::limited(protocol, |limits| limits.send_timeout = AMPLE);
        let connection = server.connect_with(Windows::Open);
        let mut call = connection.begin("GET", "/large", &[]);
        slowly(|| sip(&connection));
        assert!(call.reply().unwrap().body == *LARGE);
    });
}

#[test]
fn a_steady_slow_reader_is_not_shed_for_a_newcomer() {
    over_all_at_once(|protocol| {
        // A transfer may be shed once it has been stuck for an eighth of its timeout.
        let server = Observed::limited(protocol, |limits| {
            limits.connections = 1;
            limits.send_timeout = AMPLE * 8;
            // The shortest timeout sets how finely the server keeps time.
            limits.linger_timeout = AMPLE / 2;
        });
        let connection = server.connect_with(Windows::Open);
        let mut call = connection.begin("GET", "/large", &[]);
        sip(&connection);
        eventually(|| server.served.on_loop(|_, server| server.requests()) == 1);
        slowly(|| {
            sip(&connection);
            drop(server.served.wire());
        });
        assert!(call.reply().unwrap().body == *LARGE);
    });
}

#[test]
fn streams_are_not_cancelled_while_they_wait_their_turn() {
    over_all_at_once(|protocol| {
        // One protocol is held back by its socket, and the other by its window.
        let windows = match protocol {
            Protocol::H2Plain => Windows::Open,
            Protocol::H2Tls => Windows::Shared,
            Protocol::Plain | Protocol::Tls => return,
        };
        let server = Observed::limited(protocol, |limits| limits.send_timeout = AMPLE);
        let connection = server.connect_with(windows);
        connection.get("/").ok();
        // The server holds still meanwhile, or the client could read all of the answers as it asks.
        let (release, held) = std::sync::mpsc::channel::<()>();
        server.served.remote.post(move |_| _ = held.recv()).unwrap();
        let first = connection.begin("GET", "/large", &[]);
        let others = Vec::from_iter((0..100).map(|_| connection.begin("GET", "/part", &[])));
        drop(release);
        if windows == Windows::Open {
            slowly(|| sip(&connection));
        } else {
            slowly(|| connection.widen(16 << 10));
            connection.widen(1 << 29);
        }
        for mut call in others {
            assert!(call.reply().unwrap().body == LARGE[..PART_BYTES]);
        }
        assert!({ first }.reply().unwrap().body == *LARGE);
    });
}
