//! Which upstream gets a request, and how often.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::{OK, Upstream, dead, head, relayed, route};
use crate::support::{Wire, request};
use crate::{Home, SITE};

/// A server that closes its connection on a request for `/api/crash`, and counts those.
fn crashing(crashes: &Arc<AtomicUsize>) -> String {
    let upstream = Upstream::new();
    let url = upstream.url();
    let crashes = Arc::clone(crashes);
    std::thread::spawn(move || {
        for stream in upstream.0.incoming() {
            let mut wire = Wire(BufReader::new(stream.unwrap()));
            let crashes = Arc::clone(&crashes);
            std::thread::spawn(move || {
                while wire.0.fill_buf().is_ok_and(|input| !input.is_empty()) {
                    if head(&mut wire).0.contains("/crash") {
                        crashes.fetch_add(1, Ordering::Relaxed);
                        return;
                    }
                    wire.send(OK);
                }
            });
        }
    });
    url
}

/// The most trials that a failed upstream can have had since `began`.
fn most_trials(began: Instant) -> usize {
    began.elapsed().as_secs() as usize
}

#[test]
fn a_sent_request_is_repeated_at_most_once() {
    let home = Home::new();
    let crashes = Arc::default();
    let upstreams = [(); 4].map(|()| crashing(&crashes)).join(", ");
    for warm_ups in [0, 4] {
        for (method, deliveries) in [("DELETE", 2), ("POST", 1)] {
            let daemon = home.serve(&route(&format!("[{upstreams}]")));
            let mut client = daemon.wire();
            for _ in 0..warm_ups {
                client.get("/api", &[]).ok();
            }
            assert_eq!(client.send(request(method, "/api/crash", &[])).reply().status, 502);
            assert_eq!(crashes.swap(0, Ordering::Relaxed), deliveries, "{method} after {warm_ups}");
        }
    }
}

#[test]
fn one_error_from_a_healthy_upstream_sends_nothing_to_a_dead_one() {
    let home = Home::new();
    let (_socket, dead) = dead();
    let daemon = home.serve(&route(&format!("[{dead}, {}]", crashing(&Arc::default()))));
    let mut client = daemon.wire();
    let began = Instant::now();
    for _ in 0..20 {
        client.get("/api", &[]).ok();
        // The second has a new connection, whose failure counts against its upstream.
        for _ in 0..2 {
            assert_eq!(client.send(request("POST", "/api/crash", &[])).reply().status, 502);
        }
    }
    let allowed = 1 + most_trials(began);
    let said = daemon.stop();
    assert!(said.matches(&format!("{} failed", dead.trim_matches('"'))).count() <= allowed, "{said}");
}

#[test]
fn health_is_shared_by_routes_and_workers_and_outlasts_a_reload() {
    let home = Home::new();
    let (_socket, dead) = dead();
    let both = format!("[{dead}, {}]", Upstream::new().echo("b"));
    let daemon = home.serve(&format!("{}[site.route.\"/other\"]\nproxy = {both}", route(&both)));
    let began = Instant::now();
    for _ in 0..5 {
        for target in ["/api", "/other"] {
            daemon.get(target).ok();
        }
        home.ringloop("reload", &[]).unwrap();
    }
    let allowed = 1 + most_trials(began);
    let said = daemon.stop();
    assert!((1..=allowed).contains(&said.matches("failed").count()), "{said}");
}

#[test]
fn a_hung_upstream_rests_though_its_clients_give_up_first() {
    let (home, hung) = (Home::new(), Upstream::new());
    let mut daemon = home.start_capped(
        1,
        &format!("{SITE}{}", route(&format!("[{}, {}]", hung.url(), Upstream::new().echo("b")))),
    );
    let ask = |client: &mut Wire, patience| {
        client.send(request("GET", "/api", &[])).0.get_ref().set_read_timeout(Some(patience)).unwrap();
        client.0.read(&mut [0]).is_ok()
    };
    // Every other request goes to it, and waits for less than it takes to count as hung.
    for _ in 0..5 {
        ask(&mut daemon.wire(), Duration::from_millis(450));
    }
    let began = Instant::now();
    assert!(daemon.process.says("rests").contains(&hung.address().to_string()));
    let lost = (0..20).filter(|_| !ask(&mut daemon.wire(), Duration::from_secs(3))).count();
    assert!(lost <= 5.min(1 + most_trials(began)), "{lost} of 20 were lost");
}

#[test]
fn a_connection_is_not_used_past_the_servers_keep_alive_hint() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    for (hint, pause_ms) in [("max=100, timeout=1", 600), ("timeout=0", 0), ("timeout=5, max=0", 0)] {
        let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
        server.send(OK.replacen('\n', &format!("\nKeep-Alive: {hint}\r\n"), 1));
        assert_eq!(client.reply().header("Keep-Alive"), "");
        std::thread::sleep(Duration::from_millis(pause_ms));
        client.send(request("POST", "/api", &[]));
        assert!(server.ends_cleanly(), "{hint}");
        let mut fresh = upstream.accept();
        head(&mut fresh);
        fresh.send(OK.replacen('\n', "\nConnection: close\r\n", 1));
        client.reply().ok();
    }
}
