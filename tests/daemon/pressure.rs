//! Crowds, shortages and very large bodies. With `--nocapture`, the marked tests print what they measure.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use crate::proxy::{self, Upstream};
use crate::support::{self, Wire, eventually, request};
use crate::{Daemon, Home, SITE, store};

/// A file that is too large to cache, and to fit in a socket.
fn put_large(home: &Home) {
    std::fs::File::create(home.path("www/large")).unwrap().set_len(1 << 30).unwrap();
}

fn is_served(address: SocketAddr, target: &str) -> bool {
    support::protocols::Protocol::Plain
        .send(address, "GET", target, &[], &[])
        .is_ok_and(|reply| reply.status == 200)
}

#[test]
fn out_of_descriptors_the_stalled_make_room_and_it_is_said_once() {
    let home = Home::new();
    put_large(&home);
    let daemon = home.start_under(
        &["sh", "-c", "ulimit -n 400 && exec \"$0\" \"$@\""],
        &format!("limits.send_timeout = \"24s\"\n{SITE}"),
    );
    let at_rest = daemon.process.descriptors();
    // Each takes a socket and a file, so they are fewer than the limit on connections.
    let stalled = Vec::from_iter((0..250).map(|number| {
        home.link(&format!("www/{number}"), "large");
        let mut wire = daemon.wire();
        wire.send(request("GET", &format!("/{number}"), &[]));
        wire
    }));
    home.put("cold", "cold");
    eventually(|| is_served(daemon.addresses[0], "/cold"));
    drop(stalled);
    eventually(|| daemon.process.descriptors() <= at_rest);
    let said = daemon.stop();
    let [accepts, reads, all] =
        ["cannot accept", "answering 503", "Too many open files"].map(|text| said.matches(text).count());
    assert!(accepts <= 1 && reads <= 1 && all == accepts + reads && all > 0, "{said}");
}

#[test]
fn clients_that_trickle_cannot_hold_out_an_honest_one() {
    let home = Home::new();
    home.put("a", "a");
    let limits = "limits = { connections = 8, body_timeout = \"4s\" }";
    let daemon =
        home.start(&format!("{limits}\n{SITE}[site.route.\"/s\"]\nstore = \"www\"\n{}", store::OPEN));
    let mut tricklers = [(); 8].map(|()| {
        let mut wire = daemon.wire();
        assert_eq!(
            wire.send(request("PUT", "/s/b", &["Content-Length: 1000000", "Expect: 100-continue"]))
                .head()
                .status,
            100
        );
        wire
    });
    eventually(|| {
        tricklers.iter_mut().for_each(|wire| _ = wire.0.get_mut().write(b"x"));
        is_served(daemon.addresses[0], "/a")
    });
    drop(tricklers);
    assert_eq!(daemon.stop().matches("at its limit").count(), 1);
}

#[test]
fn a_client_that_half_closes_and_never_reads_times_out() {
    let home = Home::new();
    put_large(&home);
    let daemon = home.start(&format!("limits.send_timeout = \"300ms\"\n{SITE}"));
    // With enough behind the request, the server stops reading and never sees the end.
    for behind in [0, 40_000] {
        let mut wire = daemon.wire();
        wire.send(request("GET", "/large", &[]) + &"x".repeat(behind))
            .0
            .get_ref()
            .shutdown(Shutdown::Write)
            .unwrap();
        assert_eq!(wire.head().status, 200);
        eventually(|| home.status()["connections"] == 0);
    }
}

#[test]
#[ignore = "needs a user namespace"]
fn out_of_watches_files_are_still_fresh_and_it_is_said_once() {
    let home = Home::new();
    let few = "echo 12 > /proc/sys/user/max_inotify_watches && exec \"$0\" \"$@\"";
    let daemon = home.start_under(&["unshare", "--map-root-user", "sh", "-c", few], SITE);
    for (version, number) in
        ["1", "2"].into_iter().flat_map(|version| (0..40).map(move |number| (version, number)))
    {
        home.put(number.to_string(), version);
        (0..2).for_each(|_| assert_eq!(daemon.get(&format!("/{number}")).ok(), version));
    }
    assert_eq!(daemon.stop().matches("out of inotify watches").count(), 1);
}

#[test]
#[ignore = "needs 20,000 descriptors"]
fn as_many_connections_as_there_are_descriptors_for_stay_usable() {
    assert!(support::allow_all_descriptors() >= 20_000, "raise `ulimit -Hn`");
    let home = Home::new();
    home.put("a", [0; 1000]);
    let bytes_each = [1860, 18_600].map(|count| {
        let daemon = home.serve("");
        // All ask before any reads, so that they compete for the receive buffers.
        let round = |wires: &mut [Wire]| {
            let began = daemon.process.cpu_time();
            wires.iter_mut().for_each(|wire| _ = wire.send(request("GET", "/a", &[])));
            wires.iter_mut().for_each(|wire| assert_eq!(wire.reply().body.len(), 1000));
            (daemon.process.cpu_time() - began) / wires.len() as u32
        };
        let mut wires = Vec::from_iter((0..600).map(|_| daemon.wire()));
        (0..5).for_each(|_| _ = round(&mut wires));
        let before = daemon.process.memory_kib("RssAnon");
        wires.extend((600..count).map(|_| daemon.wire()));
        let mut times = [(); 7].map(|()| round(&mut wires));
        times.sort();
        let bytes = daemon.process.memory_kib("RssAnon").saturating_sub(before) * 1024 / (count - 600);
        println!("{count} connections: {:?} of CPU a request, {bytes} bytes each", times[3]);
        bytes
    });
    assert!(bytes_each[1] < 1024.max(bytes_each[0] * 3 / 2));
}

const HUGE_BYTES: usize = 5_000_000_000;
const BLOCK_BYTES: usize = 1_000_000;

/// Asks for a cached file every millisecond while `transfer` runs, and holds the daemon to 16 MiB more.
fn beside_a_hot_file(home: &Home, daemon: &Daemon, name: &str, transfer: impl FnOnce() + Send) {
    home.put("hot", [0; 1000]);
    let (mut wire, mut waits) = (daemon.wire(), Vec::new());
    wire.get("/hot", &[]).ok();
    let before = daemon.process.memory_kib("VmRSS");
    std::thread::scope(|scope| {
        let transfer = scope.spawn(transfer);
        while !transfer.is_finished() {
            let began = Instant::now();
            wire.get("/hot", &[]).ok();
            waits.push(began.elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    waits.sort();
    let grown_kib = daemon.process.memory_kib("VmHWM") - before;
    println!(
        "{name}: {grown_kib} KiB more, and a p99 of {:?} in {} requests",
        waits[waits.len() * 99 / 100],
        waits.len()
    );
    assert!(grown_kib < 16 << 10);
}

fn send_huge(wire: &mut Wire) {
    let block = support::noise(BLOCK_BYTES, 1);
    (0..HUGE_BYTES / BLOCK_BYTES).for_each(|_| _ = wire.send(&block));
}

#[test]
#[ignore = "needs 5 GB of disk"]
fn a_huge_upload_takes_little_memory() {
    let home = Home::new();
    let daemon = store::serve(&home, store::OPEN);
    let mut wire = daemon.wire();
    beside_a_hot_file(&home, &daemon, "upload", || {
        send_huge(wire.send(request("PUT", "/s/huge", &[&format!("Content-Length: {HUGE_BYTES}")])));
        assert_eq!(wire.head().status, 201);
    });
    assert_eq!(std::fs::metadata(home.path("store/huge")).unwrap().len(), HUGE_BYTES as u64);
}

#[test]
#[ignore = "takes a quarter of a minute"]
fn a_huge_download_to_a_slow_client_takes_little_memory() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&proxy::route(&upstream.url()));
    let mut client = daemon.wire();
    client.send(request("GET", "/api", &[]));
    let mut server = upstream.accept();
    proxy::head(&mut server);
    std::thread::spawn(move || {
        send_huge(server.send(format!("HTTP/1.1 200 OK\r\nContent-Length: {HUGE_BYTES}\r\n\r\n")))
    });
    beside_a_hot_file(&home, &daemon, "download", || {
        let (expected, mut block) = (support::noise(BLOCK_BYTES, 1), vec![0; BLOCK_BYTES]);
        client.head();
        for number in 0..HUGE_BYTES / BLOCK_BYTES {
            std::thread::sleep(Duration::from_millis(if number % 1000 == 1 { 500 } else { 1 }));
            client.0.read_exact(&mut block).unwrap();
            assert!(block == expected);
        }
    });
}

#[test]
fn the_memory_of_a_crowd_is_given_back_after_it() {
    let home = Home::new();
    let daemon = home.serve("");
    let memory_kib = || daemon.process.memory_kib("RssAnon");
    let (before, mut crowd) = (memory_kib(), Vec::from_iter((0..400).map(|_| daemon.wire())));
    crowd.iter_mut().for_each(|wire| _ = wire.send(format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(60_000))));
    eventually(|| memory_kib() > before + (20 << 10));
    crowd.iter_mut().for_each(|wire| assert_eq!(wire.send("\r\nHost: a\r\n\r\n").reply().status, 404));
    drop(crowd);
    eventually(|| memory_kib() < before + (10 << 10));
}
