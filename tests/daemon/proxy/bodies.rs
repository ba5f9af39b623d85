//! Requests' bodies, which reach the upstream whole and with a length.

use std::io::Read;

use super::{OK, Upstream, head, relayed, route};
use crate::support::client::UNSIZED;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Reply, eventually, noise, request};
use crate::{Daemon, Home, SITE};

fn spooling(home: &Home, upstreams: &str, size: &str) -> Daemon {
    home.start(&format!("spool_dir = \"spool/new\"\nspool_size = \"{size}\"\n{SITE}{}", route(upstreams)))
}

fn post(daemon: &Daemon, body: &[u8]) -> Reply {
    daemon.protocol.connect(daemon.addresses[0]).send("POST", "/api", &[UNSIZED], body).unwrap()
}

/// The sizes of the daemon's open files in the spool.
fn spooled(daemon: &Daemon) -> Vec<u64> {
    let open = std::fs::read_dir(format!("/proc/{}/fd", daemon.process.child.id())).unwrap();
    let in_spool = |link: &std::path::PathBuf| {
        link.read_link().is_ok_and(|path| path.to_string_lossy().contains("/spool/new/"))
    };
    open.filter_map(|entry| Some(entry.ok()?.path()).filter(in_spool)?.metadata().ok())
        .map(|file| file.len())
        .collect()
}

over_each_protocol!(
    a_body_of_unknown_length_gets_one,
    an_empty_body_of_unknown_length_is_never_chunked,
    grpc_and_an_unbuffered_route_stream,
    a_body_that_expects_an_invitation_gets_ours,
    a_length_of_zero_passes,
);

fn a_body_of_unknown_length_gets_one(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = spooling(&home, &Upstream::new().echo("a"), "4 MiB");
    for size in [3, 256 << 10, (256 << 10) + 1, 4 << 20, 3_000_001] {
        let body = noise(size, size as u64);
        let reply = post(&daemon, &body);
        assert_eq!(
            [reply.header("Seen-Content-Length"), reply.header("Seen-Transfer-Encoding")],
            [size.to_string(), "".into()]
        );
        assert!(reply.body == body);
    }
    assert_eq!(home.path("spool/new").read_dir().unwrap().count(), 0);
    eventually(|| spooled(&daemon).is_empty());
}

fn an_empty_body_of_unknown_length_is_never_chunked(protocol: Protocol) {
    let (home, url) = (Home::over(protocol), Upstream::new().echo("a"));
    let daemon = home.serve(&format!("{}[site.route.\"/raw\"]\nproxy = {url}\nbuffer = false", route(&url)));
    let connection = protocol.connect(daemon.addresses[0]);
    for (method, target, length) in
        [("GET", "/api", ""), ("GET", "/raw", ""), ("DELETE", "/raw", "0"), ("POST", "/api", "0")]
    {
        let reply = connection.begin(method, target, &[UNSIZED]).finish().reply().unwrap();
        assert_eq!(
            [reply.header("Seen-Content-Length"), reply.header("Seen-Transfer-Encoding")],
            [length, ""],
            "{method} {target}"
        );
    }
}

fn grpc_and_an_unbuffered_route_stream(protocol: Protocol) {
    for (setting, media_type) in [("", "application/grpc+proto"), ("buffer = false", "text/plain")] {
        let home = Home::over(protocol);
        let upstream = Upstream::new();
        let daemon = home.serve(&(route(&upstream.url()) + setting));
        let address = daemon.addresses[0];
        let client = std::thread::spawn(move || {
            let connection = protocol.connect(address);
            let mut call =
                connection.begin("POST", "/api", &[UNSIZED, &format!("Content-Type: {media_type}")]);
            call.send("first").head().unwrap().status
        });
        let mut server = upstream.accept();
        assert_eq!(head(&mut server).1.header("Transfer-Encoding"), "chunked");
        assert_eq!(server.chunk().unwrap().unwrap(), b"first");
        server.send(OK);
        assert_eq!(client.join().unwrap(), 200);
    }
}

fn a_body_that_expects_an_invitation_gets_ours(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = home.serve(&route(&Upstream::new().echo("a")));
    let connection = protocol.connect(daemon.addresses[0]);
    let mut call = connection.begin("PUT", "/api", &[UNSIZED, "Expect: 100-continue"]);
    assert_eq!(call.head().unwrap().status, 100);
    let reply = call.send("body").finish().reply().unwrap();
    assert_eq!([reply.ok(), reply.header("Seen-Expect")], ["body", ""]);
}

fn a_length_of_zero_passes(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = home.serve(&route(&Upstream::new().echo("a")));
    let connection = protocol.connect(daemon.addresses[0]);
    for method in ["GET", "DELETE", "MKCOL", "POST"] {
        let reply = connection.send(method, "/api", &["Content-Length: 0"], &[]).unwrap();
        assert_eq!(
            [reply.header("Seen-Content-Length"), reply.header("Content-Length")],
            ["0", "0"],
            "{method}"
        );
    }
    assert_eq!(connection.get("/api").header("Seen-Content-Length"), "");
}

#[test]
fn a_body_past_the_spool_is_refused_and_its_room_comes_back() {
    let home = Home::new();
    let daemon = spooling(&home, &Upstream::new().echo("a"), "1 MiB");
    assert_eq!(post(&daemon, &noise((1 << 20) + 1, 1)).status, 413);
    eventually(|| spooled(&daemon).is_empty());
    let connection = Protocol::Plain.connect(daemon.addresses[0]);
    let mut unfinished = connection.begin("POST", "/api", &[UNSIZED]);
    unfinished.send(noise(1 << 20, 1));
    eventually(|| spooled(&daemon).iter().sum::<u64>() > 700_000);
    let refused = post(&daemon, &noise(600_000, 1));
    assert_eq!((refused.status, refused.header("Retry-After")), (503, "1".into()));
    assert_eq!(post(&daemon, b"small").ok(), "small");
    drop((unfinished, connection));
    eventually(|| post(&daemon, &noise(600_000, 1)).status == 200);
}

#[test]
fn a_spool_that_cannot_be_written_gives_503_and_is_named() {
    let home = Home::new();
    let mut daemon = spooling(&home, &Upstream::new().echo("a"), "1 MiB");
    home.write("spool", "a file in the way");
    assert_eq!([post(&daemon, &noise(600_000, 1)).status, post(&daemon, b"small").status], [503, 200]);
    assert!(daemon.process.says("the spool fails").contains("spool/new"));
}

#[test]
fn a_spooled_body_goes_to_the_next_upstream() {
    let home = Home::new();
    let (_socket, dead) = super::dead();
    let daemon = spooling(&home, &format!("[{dead}, {}]", Upstream::new().echo("b")), "1 MiB");
    assert!(post(&daemon, &noise(600_000, 1)).body == noise(600_000, 1));
}

#[test]
fn a_broken_body_never_reaches_the_upstream() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.start(&format!("limits.body = 10\n{SITE}{}", route(&upstream.url())));
    for (chunks, status) in [("2\r\nab\r\nzz\r\n", 400), ("6\r\nabcdef\r\n6\r\nabcdef\r\n0\r\n\r\n", 413)] {
        assert_eq!(
            daemon.wire().send(request("POST", "/api/broken", &[UNSIZED])).send(chunks).reply().status,
            status
        );
    }
    let mut client = daemon.wire();
    client.send(request("GET", "/api", &[]));
    assert_eq!(head(&mut upstream.accept()).0, "GET /api HTTP/1.1");
}

#[test]
fn a_gathered_body_keeps_only_its_digest_of_the_trailers() {
    let home = Home::new();
    let daemon = home.serve(&route(&Upstream::new().echo("a")));
    // Java's client offers HTTP/2 in this way, which is no reason to stream.
    let fields = [UNSIZED, "Trailer: Content-Digest", "Connection: Upgrade", "Upgrade: h2c"];
    let chunks = "1 \r\na\r\n0\r\nContent-Digest: sha-256=:x:\r\nAuthorization: late\r\n\r\n";
    let reply = daemon.wire().send(request("POST", "/api", &fields)).send(chunks).reply();
    let seen = ["Content-Length", "Content-Digest", "Authorization", "Trailer"]
        .map(|name| reply.header(&format!("Seen-{name}")));
    assert_eq!(seen, ["1", "sha-256=:x:", "", ""]);
}

#[test]
fn an_upgrade_may_have_a_body_which_goes_before_the_tunnel() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    for (framing, body) in [("Content-Length: 2", "{}"), (UNSIZED, "2\r\n{}\r\n0\r\n\r\n")] {
        let (mut client, mut server) =
            relayed(&daemon, &upstream, "POST", &["Connection: Upgrade", "Upgrade: tcp", framing]);
        server.send("HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\nout");
        assert_eq!(client.send(body).head().status, 101);
        client.send("in");
        let (mut input, mut output) = (vec![0; body.len() + 2], [0; 3]);
        server.0.read_exact(&mut input).unwrap();
        client.0.read_exact(&mut output).unwrap();
        assert_eq!((String::from_utf8(input).unwrap(), &output), (format!("{body}in"), b"out"));
    }
}
