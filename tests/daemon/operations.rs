//! Reloads, stops, and what the operator can ask.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{SIGHUP, SIGTERM};

use crate::support::{self, Wire, eventually, noise, request};
use crate::{Home, PROGRAM, SITE, finish};

/// Runs `work` while clients ask for `/a` as fast as they can: some on new connections and `kept` on kept
/// ones. Any failed request fails the test.
pub fn under_load(address: SocketAddr, kept: usize, work: impl FnOnce()) {
    struct Finished<'a>(&'a AtomicBool);

    impl Drop for Finished<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let finished = AtomicBool::new(false);
    let client = |keeps: bool| {
        let mut wire = keeps.then(|| Wire::connect(address));
        let ask = |_| {
            wire.as_mut()
                .map_or_else(
                    || support::get(address, "/a", &["Connection: close"]),
                    |wire| wire.get("/a", &[]),
                )
                .ok()
        };
        (0..2_000_000).take_while(|_| !finished.load(Relaxed)).map(ask).count()
    };
    std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..4 + kept).map(|index| scope.spawn(move || client(index < kept))));
        let finishing = Finished(&finished);
        work();
        drop(finishing);
        let counts = Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()));
        println!("requests by each client: {counts:?}");
        assert!(counts.iter().all(|&count| count > 0));
    });
}

#[test]
fn a_hundred_reloads_under_load_fail_no_request() {
    let home = Home::new();
    home.put("a", "");
    let daemon = home.serve("");
    let mut idle = daemon.wire();
    under_load(daemon.addresses[0], 4, || {
        for round in 0..100 {
            let extra = if round % 2 == 0 { SITE.replace("127.0.0.1", "127.0.0.2") } else { String::new() };
            home.configure(&format!(
                "{SITE}headers = {{ Round = \"{round}\" }}\nlist = {}\n{extra}",
                round % 3 == 0
            ));
            home.ringloop("reload", &[]).unwrap();
            assert_eq!(idle.get("/a", &[]).header("Round"), round.to_string());
        }
    });
}

#[test]
fn a_reload_adds_and_removes_listeners_and_keeps_their_connections() {
    let home = Home::new();
    home.put("a", "text");
    let mut daemon = home.serve("");
    let mut kept = daemon.wire();
    kept.get("/a", &[]).ok();
    home.configure(&SITE.replace("127.0.0.1", "127.0.0.2"));
    daemon.process.signal(SIGHUP);
    assert_eq!(support::get(daemon.process.addresses("reloaded")[0], "/a", &[]).ok(), "text");
    eventually(|| TcpStream::connect(daemon.addresses[0]).is_err());
    let last = kept.get("/a", &[]);
    assert_eq!((last.ok(), last.header("Connection")), ("text".into(), "close".into()));
}

#[test]
fn a_bad_reload_says_why_and_changes_nothing() {
    let (home, taken) = (Home::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    home.put("a", "text");
    let (daemon, changed) = (home.serve(""), format!("{SITE}headers = {{ New = \"1\" }}\n"));
    let cases = [
        (
            format!("{changed}{}", SITE.replace("127.0.0.1:0", &taken.local_addr().unwrap().to_string())),
            "Address already in use",
        ),
        (
            changed.replace("127.0.0.1:0", &format!("0.0.0.0:{}", daemon.addresses[0].port())),
            "needs a restart",
        ),
        (format!("{changed}spaa = true"), "did you mean `spa`?"),
        (format!("{changed}[[["), "ringloop.toml:7"),
        (format!("cache_size = \"1GB\"\n{changed}"), "`cache_size` has changed, and that needs a restart"),
    ];
    for (config, words) in cases {
        home.configure(&config);
        let said = home.ringloop("reload", &[]).unwrap_err();
        assert!(said.contains(words) && said.contains("Nothing was applied"), "{said}");
        assert!(home.ringloop("status", &[]).unwrap().contains(words));
        let reply = daemon.get("/a");
        assert_eq!((reply.ok(), reply.header("New")), ("text".into(), String::new()));
    }
}

#[test]
fn a_stop_finishes_a_download_and_cuts_a_stuck_one_at_the_deadline() {
    let (home, content) = (Home::new(), noise(30 << 20, 1));
    home.put("large", &content);
    let mut daemon = home.start(&format!("limits.stop_timeout = \"3s\"\n{SITE}"));
    let [mut reader, mut stuck] = [(); 2].map(|()| daemon.wire());
    let head = [&mut reader, &mut stuck].map(|wire| wire.send(request("GET", "/large", &[])).head());
    daemon.process.signal(SIGTERM);
    eventually(|| TcpStream::connect(daemon.addresses[0]).is_err());
    assert!(reader.body(&head[0]).unwrap() == content);
    assert!(daemon.process.ends().success());
    assert!(stuck.body(&head[1]).is_err());
}

#[test]
fn healthz_fails_first_while_requests_are_still_served() {
    let home = Home::new();
    home.put("a", "");
    let mut daemon = home.start(&format!("metrics = \"127.0.0.1:0\"\nlimits.stop_notice = \"1h\"\n{SITE}"));
    let metrics = daemon.metrics_address();
    support::get(metrics, "/healthz", &[]).ok();
    daemon.process.signal(SIGTERM);
    daemon.process.says("stopping in");
    assert_eq!((support::get(metrics, "/healthz", &[]).status, daemon.get("/a").status), (503, 200));
    daemon.stop();
}

#[test]
fn metrics_and_status_count_what_was_served() {
    let home = Home::new();
    home.put("a", "four");
    let daemon = home.start(&format!("metrics = \"127.0.0.1:0\"\n{SITE}"));
    let mut wire = daemon.wire();
    ["/a", "/a", "/a", "/missing"].iter().for_each(|target| _ = wire.get(target, &[]));
    let text = support::get(daemon.metrics_address(), "/metrics", &[]).ok();
    let lines = [
        "requests_total{status=\"2xx\"} 3",
        "requests_total{status=\"4xx\"} 1",
        "request_duration_seconds_count 4",
        "response_body_bytes_total 26",
        "cache_loads_total 3",
    ];
    assert!(lines.iter().all(|line| text.contains(&format!("\nringloop_{line}\n"))), "{text}");
    let status: serde_json::Value =
        serde_json::from_str(&home.ringloop("status", &["--json"]).unwrap()).unwrap();
    assert_eq!([&status["requests"], &status["connections"], &status["workers"]], [4, 1, 2]);
}

#[test]
fn the_control_socket_is_private_and_goes_with_the_server() {
    let home = Home::new();
    let daemon = home.serve("");
    assert_eq!(
        (home.path("run").metadata().unwrap().mode() & 0o777, home.path("run").read_dir().unwrap().count()),
        (0o700, 1)
    );
    daemon.stop();
    assert_eq!(home.path("run").read_dir().unwrap().count(), 0);
    assert!(home.ringloop("status", &[]).unwrap_err().contains("no server is running"));
}

#[test]
fn an_idle_server_does_not_wake() {
    let home = Home::new();
    let daemon = home.serve("");
    let switches = || -> Vec<String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", daemon.process.child.id())).unwrap();
        let statuses =
            threads.filter_map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).ok());
        statuses
            .flat_map(|status| {
                Vec::from_iter(status.lines().filter(|line| line.contains("ctxt_switches")).map(String::from))
            })
            .collect()
    };
    daemon.get("/");
    eventually(|| {
        let before = switches();
        std::thread::sleep(std::time::Duration::from_millis(1200));
        switches() == before
    });
}

#[test]
fn doctor_says_whether_there_is_a_ring() {
    let has_ring = ringloop::Builder::new().backend(ringloop::Backend::IoUring).run(|_| ()).is_ok();
    assert_eq!(
        finish(Command::new(PROGRAM).arg("doctor")).unwrap().contains("ok    io_uring works"),
        has_ring
    );
}
