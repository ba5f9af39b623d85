//! The timeouts at their defaults, all at once. Other tests shorten them to look closer.

use std::io::Read;
use std::time::{Duration, Instant};

use crate::limits::{GUARDED, hang_tokens};
use crate::proxy::{self, Upstream};
use crate::support::client::Connection;
use crate::support::protocols::Protocol;
use crate::support::{Wire, request};
use crate::{Daemon, Home, SITE};

/// Longer than any default.
const LONGEST: Duration = Duration::from_secs(150);

const TOKEN: &str = "Authorization: Bearer right";

/// What comes until the server ends the connection.
fn rest_of(mut wire: Wire) -> String {
    let mut rest = String::new();
    wire.0.get_ref().set_read_timeout(Some(LONGEST)).unwrap();
    let _reset = wire.0.read_to_string(&mut rest);
    rest
}

fn send(daemon: &Daemon, text: String) -> Wire {
    let mut wire = daemon.wire();
    wire.send(text);
    wire
}

fn connect(daemon: &Daemon) -> Connection {
    let connection = daemon.protocol.connect(daemon.addresses[0]);
    connection.set_patience(LONGEST);
    connection
}

#[track_caller]
fn assert_status(daemon: &Daemon, method: &str, target: &str, headers: &[&str], status: u16) {
    assert_eq!(connect(daemon).begin(method, target, headers).reply().unwrap().status, status);
}

/// For an end that a client which does not read cannot see.
fn await_until(mut has_ended: impl FnMut() -> bool) {
    let began = Instant::now();
    std::thread::sleep(Duration::from_secs(1));
    while !has_ended() && began.elapsed() < LONGEST {
        std::thread::sleep(Duration::from_millis(250));
    }
}

/// A timeout's name, its default in seconds, and what waits for it.
type Case = (&'static str, u64, fn(&Home, Daemon, &Upstream));

const OF_EVERY_PROTOCOL: [Case; 6] = [
    ("body", 60, |_, daemon, _| assert_status(&daemon, "PUT", "/s/a", &[TOKEN, "Content-Length: 1"], 408)),
    ("response", 120, |home, daemon, _| {
        let _pipe = hang_tokens(home);
        assert_status(&daemon, "PUT", "/s/a", &[TOKEN], 504);
    }),
    ("send", 60, |home, daemon, _| {
        std::fs::File::create(home.path("www/large")).unwrap().set_len(1 << 30).unwrap();
        let _unread = connect(&daemon).begin("GET", "/large", &[]);
        await_until(|| std::fs::read_to_string(home.path("log")).is_ok_and(|log| log.contains("/large")));
    }),
    ("idle", 75, |_, daemon, _| {
        let connection = connect(&daemon);
        assert_eq!(connection.get("/none").status, 404);
        assert!(connection.ends());
    }),
    ("upstream", 60, |_, daemon, _| assert_status(&daemon, "GET", "/api", &[], 504)),
    ("stop", 30, |_, daemon, upstream| {
        let mut call = connect(&daemon).begin("GET", "/api", &[]);
        let _silent = upstream.accept();
        daemon.process.signal(nix::sys::signal::SIGTERM);
        assert!(call.reply().is_err());
    }),
];

const OF_PLAIN_HTTP: [Case; 3] = [
    ("head", 30, |_, daemon, _| assert!(rest_of(send(&daemon, "GET /".into())).contains(" 408 "))),
    ("linger", 10, |home, daemon, _| {
        let _wire = send(&daemon, "BAD\r\n\r\n".into());
        await_until(|| home.status()["connections"] == 0);
    }),
    ("handshake", 5, |_, daemon, _| {
        assert_eq!(send(&daemon, request("GET", "/secure", &[])).reply().status, 504)
    }),
];

fn ends_just_after_its_default(protocol: Protocol, (name, seconds, wait): Case) {
    let home = Home::over(protocol);
    let upstream = Upstream::new();
    home.write("tokens", "right");
    let secure = format!("[site.route.'/secure']\nproxy = {}\n", upstream.url().replace("http", "https"));
    let plain = proxy::route(&upstream.url());
    let daemon = home.start(&format!("access_log = 'log'\n{SITE}{GUARDED}{secure}{plain}"));
    let began = Instant::now();
    wait(&home, daemon, &upstream);
    // The upper bound only tells this timeout from the others.
    let waited = began.elapsed();
    assert!((seconds..seconds + 5).contains(&waited.as_secs()), "{name} over {protocol:?}: {waited:?}");
}

#[test]
#[ignore = "takes two minutes"]
fn each_wait_ends_just_after_its_default() {
    let common =
        Protocol::ALL.into_iter().flat_map(|protocol| OF_EVERY_PROTOCOL.map(|case| (protocol, case)));
    std::thread::scope(|scope| {
        for (protocol, case) in common.chain(OF_PLAIN_HTTP.map(|case| (Protocol::Plain, case))) {
            scope.spawn(move || ends_just_after_its_default(protocol, case));
        }
    });
}
