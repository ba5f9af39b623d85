//! Limits, just below and just above. Those of other parts are tried with their parts.

use std::io::Write;

use crate::proxy::{self, Upstream};
use crate::store;
use crate::support::{Wire, eventually, request};
use crate::{Daemon, Home, SITE};

#[test]
fn a_client_past_its_rate_gets_429_on_every_worker_and_others_do_not() {
    let home = Home::new();
    home.put("a", "a");
    let daemon =
        home.start(&format!("trusted_proxies = \"127.0.0.1\"\nlimits.client_rate = \"4/h\"\n{SITE}"));
    let mut wires = [daemon.wire(), daemon.wire()];
    let mut ask =
        |wire: usize, client: &str| wires[wire % 2].get("/a", &[&format!("X-Forwarded-For: {client}")]);
    for client in ["192.0.2.1", "192.0.2.2", "2001:db8::1"] {
        assert_eq!([0, 1, 2, 3, 4].map(|wire| ask(wire, client).status), [200, 200, 200, 200, 429]);
    }
    home.ringloop("reload", &[]).unwrap();
    assert!((800..=900).contains(&ask(0, "2001:db8::2").header("Retry-After").parse::<u32>().unwrap()));

    let home = Home::new();
    let daemon = home.start(&format!("limits.client_rate = \"1/300ms\"\n{SITE}"));
    eventually(|| daemon.get("/").status == 429);
    eventually(|| daemon.get("/").status == 404);
}

#[test]
fn a_client_past_its_connections_gets_429_until_one_closes() {
    let home = Home::new();
    let daemon = home.start(&format!("limits.client_connections = 3\n{SITE}"));
    let mut wires = Vec::from_iter((0..3).map(|_| daemon.wire()));
    wires.iter_mut().for_each(|wire| assert_eq!(wire.get("/", &[]).status, 404));
    let mut extra = daemon.wire();
    assert!(extra.get("/", &[]).status == 429 && extra.ends_cleanly());

    let other = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    other.bind(&std::net::SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
    other.connect(&daemon.addresses[0].into()).unwrap();
    assert_eq!(Wire::<std::net::TcpStream>(std::io::BufReader::new(other.into())).get("/", &[]).status, 404);
    drop(extra);
    eventually(|| home.status()["connections"] == 3);
    let mut standing = Vec::from_iter((0..64).map(|_| daemon.wire()));
    eventually(|| home.status()["connections"] == 3 + 64);
    assert!(daemon.wire().ends_cleanly());
    standing.clear();
    wires.pop();
    eventually(|| daemon.get("/").status == 404);
}

/// `status` gets the limit, and then one more.
#[track_caller]
fn at_and_past(limit: usize, expected: [u16; 2], status: impl FnMut(usize) -> u16) {
    assert_eq!([limit, limit + 1].map(status), expected);
}

#[test]
fn a_request_is_taken_up_to_each_default_limit() {
    let home = Home::new();
    home.put("a", [0; 100]);
    std::fs::create_dir(home.path("store")).unwrap();
    let daemon =
        home.start_capped(1, &format!("{SITE}[site.route.\"/s\"]\nstore = \"store\"\n{}", store::OPEN));
    let send = |text: String| daemon.wire().send(text).head().status;
    let get = |headers: &[&str]| send(request("GET", "/a", headers));
    at_and_past(16 << 10, [200, 414], |size| {
        send(request("GET", &format!("/a?{}", "x".repeat(size - 18)), &[]))
    });
    at_and_past(64 << 10, [200, 431], |size| get(&[&format!("X: {}", "x".repeat(size - 41))]));
    at_and_past(128, [200, 431], |count| get(&vec!["X: x"; count - 1]));
    at_and_past(32, [206, 200], |count| get(&[&format!("Range: bytes={}", "0-0,".repeat(count))]));
    at_and_past(64 << 30, [100, 413], |size| {
        send(request("PUT", "/s/a", &["Expect: 100-continue", &format!("Content-Length: {size}")]))
    });
    at_and_past(16 << 10, [201, 400], |size| {
        send(
            request("PUT", "/s/b", &["Transfer-Encoding: chunked"])
                + &format!("0\r\nX: {}\r\n\r\n", "x".repeat(size - 10)),
        )
    });
    at_and_past(1024, [201, 414], |size| {
        send(request(
            "PUT",
            &format!("/s/{}{}", format!("{}/", "d".repeat(199)).repeat(5), "x".repeat(size - 1000)),
            &[],
        ))
    });
    let put = |path: String| send(request("PUT", &format!("/s/{path}"), &[]));
    at_and_past(255, [201, 414], |size| put("n".repeat(size)));
    at_and_past(64, [201, 414], |count| put("n/".repeat(count - 1) + "x"));
    let skipped = |size| {
        daemon
            .wire()
            .send(request("GET", "/a", &[&format!("Content-Length: {size}")]))
            .reply()
            .header("Connection")
    };
    assert_eq!([256 << 10, (256 << 10) + 1].map(skipped), ["", "close"]);
    (1..=41).for_each(|count| {
        home.link(&format!("www/{count}"), if count == 1 { "a".into() } else { (count - 1).to_string() })
    });
    at_and_past(40, [200, 404], |count| daemon.get(&format!("/{count}")).status);
}

#[test]
fn an_upstream_is_heard_up_to_each_limit() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.start_capped(1, &format!("{SITE}{}", proxy::route(&upstream.url())));
    let answer = |before: String, fields: String| {
        let mut client = daemon.wire();
        client.send(request("GET", "/api", &[]));
        let mut server = upstream.accept();
        proxy::head(&mut server);
        let _refused =
            server.0.get_mut().write_all(format!("{before}HTTP/1.0 204 \r\n{fields}\r\n").as_bytes());
        std::iter::repeat_with(|| client.head().status).find(|&status| status != 102).unwrap()
    };
    at_and_past(256 << 10, [204, 502], |size| {
        answer(String::new(), format!("X: {}\r\n", "x".repeat(size - 22)))
    });
    at_and_past(1024, [204, 502], |count| answer(String::new(), "X: x\r\n".repeat(count)));
    at_and_past(10_000, [204, 502], |count| answer("HTTP/1.1 102 \r\n\r\n".repeat(count), String::new()));
    at_and_past(7, [204, 508], |count| {
        daemon
            .send("OPTIONS", "/api", &["Max-Forwards: 0", &format!("Via: {}", "1.1 ringloop,".repeat(count))])
            .status
    });
}

#[test]
fn the_operators_files_are_taken_up_to_their_limits() {
    let home = Home::new();
    let accepts = |name: &str, start: &str, size: usize| {
        home.write(name, format!("{start}{}", "x".repeat(size - start.len())));
        home.ringloop("check", &[]).is_ok()
    };
    let config = format!("{}write = {{ tokens_file = \"tokens\" }}\n#", SITE.replace("dir", "store"));
    home.write("tokens", "");
    assert_eq!([16 << 20, (16 << 20) + 1].map(|size| accepts("ringloop.toml", &config, size)), [true, false]);
    assert_eq!(
        [1024, 1025].map(|count| accepts("ringloop.toml", &format!("workers = {count}\n{config}"), 1000)),
        [true, false]
    );
    home.configure(&config);
    assert_eq!([16 << 20, (16 << 20) + 1].map(|size| accepts("tokens", "#", size)), [true, false]);
    assert_eq!([512, 513].map(|size| accepts("tokens", "", size)), [true, false]);
    home.configure(&crate::certificates::secured(SITE, "site"));
    let pem = std::fs::read_to_string(home.path("site.cert")).unwrap();
    assert_eq!([1 << 20, (1 << 20) + 1].map(|size| accepts("site.cert", &pem, size)), [true, false]);
}

#[test]
#[ignore = "makes a million files"]
fn a_directory_is_listed_up_to_a_million_entries() {
    let home = Home::new();
    // Links are quicker to make than files, and a file can have 65,000.
    for group in 0..20 {
        let first = home.put(group.to_string(), "");
        (1..50_000).for_each(|number| {
            std::fs::hard_link(&first, home.path(format!("www/{group}-{number}"))).unwrap()
        });
    }
    let daemon = home.start_capped(1, &format!("{SITE}list = true"));
    assert_eq!(daemon.get("/").status, 200);
    home.put("more", "");
    assert_eq!(daemon.get("/").status, 500);
}

#[test]
fn credentials_and_earlier_releases_count_up_to_their_limits() {
    let home = Home::new();
    home.write("tokens", "token");
    home.link("current", home.write("0/0.js", "").parent().unwrap());
    let routes = "keep_previous = '1h'\n[site.route.'/s']\nstore = 'www'\nwrite.tokens_file = 'tokens'";
    let daemon = home.start_capped(1, &(SITE.replace("www", "current") + routes));
    at_and_past(1024, [201, 401], |size| {
        store::put(&daemon, "a", &[&format!("Authorization: Bearer{}token", " ".repeat(size - 11))], "")
            .status
    });
    for release in 0..=17 {
        home.link("current", home.write(format!("{release}/{release}.js"), "").parent().unwrap());
        daemon.get(&format!("/{release}.js")).ok();
    }
    at_and_past(16, [200, 404], |age| daemon.get(&format!("/{}.js", 17 - age)).status);
}

/// Puts a pipe in place of the file `tokens`. Whoever reads it waits until the result is dropped.
pub fn hang_tokens(home: &Home) -> std::fs::File {
    nix::unistd::mkfifo(&home.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let pipe = std::fs::File::options().read(true).write(true).open(home.path("pipe")).unwrap();
    std::fs::rename(home.path("pipe"), home.path("tokens")).unwrap();
    pipe
}

pub const GUARDED: &str = "[site.route.'/s']\nstore = 'www'\nwrite.tokens_file = 'tokens'\n";

/// With the check of tokens hung, `fill` makes `limit - 1` requests wait. One more can, and the next cannot.
fn tokens_wait_up_to<T>(limit: usize, tokens: [&str; 2], fill: impl FnOnce(&Daemon) -> T) {
    let home = Home::new();
    home.write("tokens", "right");
    let (daemon, pipe) = (home.start_capped(1, &format!("{SITE}{GUARDED}")), hang_tokens(&home));
    let _waiting = fill(&daemon);
    let [mut last, mut extra] = [0, 1].map(|number| {
        eventually(|| home.status()["requests"] == limit - 1 + number);
        offer_token(&daemon, tokens[number])
    });
    assert_eq!(extra.head().status, 503);
    std::fs::rename(home.write("next", "right"), home.path("tokens")).unwrap();
    drop(pipe);
    assert_eq!([last.head().status, offer_token(&daemon, "right").head().status], [401, 201]);
    assert_eq!(daemon.stop().matches("answering 503").count(), 1);
}

pub fn offer_token(daemon: &Daemon, token: &str) -> Wire {
    let mut wire = daemon.wire();
    wire.send(request("PUT", "/s/a", &[&format!("Authorization: Bearer {token}")]));
    wire
}

#[test]
fn different_tokens_wait_for_their_check_up_to_a_limit() {
    crate::support::allow_all_descriptors();
    tokens_wait_up_to(1 + 256, ["a", "b"], |daemon| {
        Vec::from_iter((0..256).map(|number| offer_token(daemon, &number.to_string())))
    });
}

#[test]
#[ignore = "takes ten seconds"]
fn requests_wait_for_one_job_up_to_a_limit() {
    // In HPACK, each field is a literal with the index of its name.
    let fields = b"\x02\x03PUT\x86\x04\x04/s/a\x01\x01h\x0f\x08\x08Bearer a";
    let open = |number: u32| {
        [&[0, 0, fields.len() as u8, 1, 5][..], &(2 * number + 1).to_be_bytes(), fields].concat()
    };
    tokens_wait_up_to(1 + 65_535, ["a", "a"], |daemon| {
        let connect = |number| {
            let mut wire = daemon.wire();
            wire.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
            wire.send(Vec::from_iter((0..if number == 0 { 127 } else { 128 }).flat_map(open)));
            wire
        };
        Vec::from_iter((0..512).map(connect))
    });
}

#[test]
#[ignore = "needs 2,100 descriptors"]
fn idle_connections_to_an_upstream_are_kept_up_to_a_limit() {
    crate::support::allow_all_descriptors();
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.start_capped(1, &format!("{SITE}{}", proxy::route(&upstream.url())));
    let open = |_| {
        let mut client = daemon.wire();
        client.send(request("GET", "/api", &[]));
        (client, upstream.accept())
    };
    let mut pairs = Vec::from_iter((0..1025).map(open));
    let busy = daemon.process.descriptors();
    for (client, server) in &mut pairs {
        proxy::head(server);
        server.send("HTTP/1.1 204 \r\n\r\n");
        assert_eq!(client.head().status, 204);
    }
    assert!(pairs[1024].1.ends_cleanly());
    assert_eq!(daemon.process.descriptors(), busy - 1);
}

#[test]
fn the_metrics_address_takes_connections_up_to_a_limit() {
    let home = Home::new();
    let daemon = home.start_capped(1, &format!("metrics = '127.0.0.1:0'\n{SITE}"));
    let (at_rest, mut wires) = (daemon.process.descriptors(), Vec::new());
    for count in 1..=65 {
        wires.push(Wire::connect(daemon.metrics_address()));
        wires[count - 1].get("/healthz", &[]).ok();
        eventually(|| daemon.process.descriptors() == at_rest + count.min(64));
    }
}
