//! The timeouts at their defaults, all at once. Other tests shorten them to look closer.

use std::io::Read;
use std::time::{Duration, Instant};

use crate::limits::{GUARDED, hang_tokens, offer_token};
use crate::proxy::{self, Upstream};
use crate::support::{Wire, request};
use crate::{Daemon, Home, SITE};

/// What comes until the server ends the connection.
fn rest_of(mut wire: Wire) -> String {
    let mut rest = String::new();
    wire.0.get_ref().set_read_timeout(Some(Duration::from_secs(150))).unwrap();
    let _reset = wire.0.read_to_string(&mut rest);
    rest
}

fn send(daemon: &Daemon, text: String) -> Wire {
    let mut wire = daemon.wire();
    wire.send(text);
    wire
}

/// For a close that a client which does not read cannot see.
fn await_close(home: &Home, began: Instant) {
    std::thread::sleep(Duration::from_secs(1));
    while home.status()["connections"] != 0 && began.elapsed().as_secs() < 150 {
        std::thread::sleep(Duration::from_millis(250));
    }
}

type Case = fn(&Home, Daemon, &Upstream);

#[test]
#[ignore = "takes two minutes"]
fn each_wait_ends_just_after_its_default() {
    let cases: [(&str, u64, Case); 9] = [
        ("head", 30, |_, daemon, _| assert!(rest_of(send(&daemon, "GET /".into())).contains(" 408 "))),
        ("body", 60, |_, daemon, _| {
            let head = request("PUT", "/s/a", &["Authorization: Bearer right", "Content-Length: 1"]);
            assert!(rest_of(send(&daemon, head)).contains(" 408 "));
        }),
        ("response", 120, |home, daemon, _| {
            let _pipe = hang_tokens(home);
            assert!(rest_of(offer_token(&daemon, "right")).contains(" 504 "));
        }),
        ("send", 60, |home, daemon, _| {
            std::fs::File::create(home.path("www/large")).unwrap().set_len(1 << 30).unwrap();
            let _wire = send(&daemon, request("GET", "/large", &[]));
            await_close(home, Instant::now());
        }),
        ("idle", 75, |_, daemon, _| {
            assert!(rest_of(send(&daemon, request("GET", "/", &[]))).contains(" 404 "))
        }),
        ("linger", 10, |home, daemon, _| {
            let _wire = send(&daemon, "BAD\r\n\r\n".into());
            await_close(home, Instant::now());
        }),
        ("handshake", 5, |_, daemon, _| assert_eq!(daemon.get("/secure").status, 504)),
        ("upstream", 60, |_, daemon, _| {
            assert!(rest_of(send(&daemon, request("GET", "/api", &["Connection: close"]))).contains(" 504 "));
        }),
        ("stop", 30, |_, daemon, upstream| {
            let (client, _server) = (send(&daemon, request("GET", "/api", &[])), upstream.accept());
            daemon.process.signal(nix::sys::signal::SIGTERM);
            assert_eq!(rest_of(client), "");
        }),
    ];
    std::thread::scope(|scope| {
        for (name, seconds, case) in cases {
            scope.spawn(move || {
                let (home, upstream) = (Home::new(), Upstream::new());
                home.write("tokens", "right");
                let secure =
                    format!("[site.route.'/secure']\nproxy = {}\n", upstream.url().replace("http", "https"));
                let daemon = home
                    .start_capped(1, &format!("{SITE}{GUARDED}{secure}{}", proxy::route(&upstream.url())));
                let began = Instant::now();
                case(&home, daemon, &upstream);
                // The upper bound only tells this timeout from the others.
                assert!(
                    (seconds..seconds + 5).contains(&began.elapsed().as_secs()),
                    "{name}: {:?}",
                    began.elapsed()
                );
            });
        }
    });
}
