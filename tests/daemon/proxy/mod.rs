//! The reverse proxy, with the test itself as the upstream.

mod answers;
mod bodies;
mod clients;
mod failures;
mod health;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::Duration;

use crate::support::child::Running;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{self, PATIENCE, Reply, Wire, noise, request};
use crate::{Daemon, Home, PROGRAM, SITE};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

pub struct Upstream(TcpListener);

impl Upstream {
    pub fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn url(&self) -> String {
        format!("\"http://{}\"", self.address())
    }

    pub fn accept(&self) -> Wire {
        socket2::SockRef::from(&self.0).set_read_timeout(Some(PATIENCE)).unwrap();
        Wire(BufReader::new(self.0.accept().unwrap().0))
    }

    /// Answers every request with its first line, fields and body, and with `name` in a header.
    pub fn echo(self, name: &'static str) -> String {
        let url = self.url();
        std::thread::spawn(move || {
            for stream in self.0.incoming() {
                std::thread::spawn(move || echo(Wire(BufReader::new(stream.unwrap())), name));
            }
        });
        url
    }
}

/// The first line of a request, and its fields.
pub fn head<S: Read + Write>(wire: &mut Wire<S>) -> (String, Reply) {
    let mut lines = (&mut wire.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let first = lines.next().unwrap();
    let headers =
        lines.map(|line| line.split_once(": ").map(|(name, value)| (name.into(), value.into())).unwrap());
    (first, Reply { status: 204, headers: headers.collect(), body: Vec::new() })
}

fn echo<S: Read + Write>(mut wire: Wire<S>, name: &str) {
    while wire.0.fill_buf().is_ok_and(|input| !input.is_empty()) {
        let (first, fields) = head(&mut wire);
        let Ok(body) = wire.body(&fields) else { return };
        let seen =
            String::from_iter(fields.headers.iter().map(|(name, value)| format!("Seen-{name}: {value}\r\n")));
        let head = format!(
            "HTTP/1.1 200 OK\r\nName: {name}\r\nLine: {first}\r\n{seen}Content-Length: {}\r\n\r\n",
            body.len()
        );
        let _gone = wire.0.get_mut().write_all(&[head.as_bytes(), &body].concat());
    }
}

/// Refuses connections, and keeps its port from being given out again.
fn dead() -> (socket2::Socket, String) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let url = format!("\"http://{}\"", socket.local_addr().unwrap().as_socket().unwrap());
    (socket, url)
}

pub fn route(upstreams: &str) -> String {
    format!("[site.route.\"/api\"]\nproxy = {upstreams}\n")
}

/// A request for `/api` that has reached the upstream: the client's end, and the upstream's.
fn relayed(daemon: &Daemon, upstream: &Upstream, method: &str, headers: &[&str]) -> (Wire, Wire) {
    let mut client = daemon.wire();
    client.send(request(method, "/api", headers));
    let mut server = upstream.accept();
    head(&mut server);
    (client, server)
}

over_each_protocol!(
    a_large_post_and_odd_names_pass_unchanged,
    a_body_cut_short_is_never_passed_on_as_complete
);

fn a_large_post_and_odd_names_pass_unchanged(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = home.serve(&route(&Upstream::new().echo("a")));
    let (target, headers) =
        ("/api/a%2Fb/./%7e?q=[1]&r=%zz", ["date: then", "my_name: 1", "cookie: a=1", "cookie: b=2"]);
    for body in [noise(2_000_000, 1), noise(10, 2)] {
        let reply = protocol.send(daemon.addresses[0], "POST", target, &headers, &body).unwrap();
        assert_eq!(reply.header("Line"), format!("POST {target} HTTP/1.1"));
        assert_eq!(
            ["Seen-date", "Seen-my_name", "Seen-Cookie"].map(|name| reply.header(name)),
            ["then", "1", "a=1; b=2"]
        );
        assert_eq!(
            reply.header("Seen-X-Forwarded-Proto"),
            if protocol.is_secure() { "https" } else { "http" }
        );
        assert!(reply.body == body && reply.header("Seen-Host") == "localhost");
    }
}

fn a_body_cut_short_is_never_passed_on_as_complete(protocol: Protocol) {
    let (home, upstream) = (Home::over(protocol), Upstream::new());
    let mut daemon = home.serve(&route(&upstream.url()));
    for answer in [
        "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf".into(),
        format!("{CHUNKED}4\r\nhalf\r\n"),
        format!("{CHUNKED}zz\r\n"),
    ] {
        let address = daemon.addresses[0];
        let client = std::thread::spawn(move || {
            protocol.send(address, "GET", "/api", &[], &[]).map(|reply| reply.status)
        });
        let mut server = upstream.accept();
        head(&mut server);
        server.send(answer).0.get_ref().shutdown(Shutdown::Write).unwrap();
        assert!(client.join().unwrap().is_err());
        daemon.process.says(&upstream.address().to_string());
    }
}

#[test]
fn hop_by_hop_fields_stop() {
    let home = Home::new();
    let many = format!("Connection: {}", String::from_iter((0..100).map(|number| format!("o{number},"))));
    let hops = [
        &many,
        "Connection: Secret, X-Forwarded-Host",
        "Secret: 1",
        "Keep-Alive: 5",
        "Proxy: a",
        "Proxy-Authorization: a",
        "TE: gzip, trailers",
        "Upgrade: a",
    ];
    let reply = home.serve(&route(&Upstream::new().echo("a"))).get_with("/api", &hops);
    let seen = Vec::from_iter(reply.headers.iter().filter_map(|(name, _)| name.strip_prefix("Seen-")));
    let ours =
        "Host Via X-Forwarded-For X-Real-IP X-Forwarded-Proto X-Forwarded-Host Forwarded Connection TE";
    assert_eq!(seen.join(" "), ours);
    assert_eq!(
        ["Seen-Via", "Seen-Connection", "Seen-TE"].map(|name| reply.header(name)),
        ["1.1 ringloop", "TE", "trailers"]
    );
}

#[test]
fn an_answer_keeps_its_fields_but_for_hops_and_the_configs() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(
        &(route(&upstream.url()) + "headers = { X-Frame-Options = \"DENY\", Cache-Control = \"max-age=9\" }"),
    );
    let (mut client, mut server) = relayed(&daemon, &upstream, "HEAD", &[]);
    server.send("HTTP/1.1 200 OK\r\nConnection: Hop\r\nHop: 1\r\nX-Frame-Options: no\r\nSet-Cookie: a\r\nSet-Cookie: b\r\nContent-Length: 7\r\n\r\n");
    let reply = client.head();
    let fields = ["Hop", "X-Frame-Options", "Set-Cookie", "Content-Length", "Cache-Control"]
        .map(|name| reply.header(name));
    assert_eq!(fields, ["", "DENY", "a, b", "7", "private, max-age=9"]);
    let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
    server.send(OK);
    client.reply().ok();
    for (answer, cache_control) in
        [("204 None\r\nCache-Control: private", "private"), ("404 None\r\nContent-Length: 0", "")]
    {
        client.send(request("GET", "/api", &[]));
        head(&mut server);
        server.send(format!("HTTP/1.1 {answer}\r\n\r\n"));
        assert_eq!(client.reply().header("Cache-Control"), cache_control);
    }
}

#[test]
fn a_path_that_could_take_another_route_is_refused() {
    let (home, url) = (Home::new(), Upstream::new().echo("a"));
    home.put("file", "file");
    let strip = format!("[site.route.\"/v é\"]\nproxy = {url}\nstrip_prefix = true\n");
    let daemon =
        home.serve(&format!("{}{strip}[site.route.\"/api/a/b/admin\"]\nredirect = \"/\"\n", route(&url)));
    let refused = [
        "/api/../file",
        "/api/%2e%2E/file",
        "/x/../api",
        "/api/..%2Ffile",
        "/api/..;/file",
        "/api/..\\file",
        "/api/a/b//../admin",
        "/api/%00",
        "/api/a/b/.%3B/..;/admin",
        "/api/a/b/c%5Cd\\..\\admin",
        "/v%20%C3%A9/\\host/x",
        "/v%20%C3%A9/../v%20%C3%A9/x",
    ];
    refused.iter().for_each(|target| assert_eq!(daemon.get(target).status, 400, "{target}"));
    for (target, onward) in [
        ("/api/x/../y//z", "/api/x/../y//z"),
        ("/v%20%C3%A9/a%2Fb?c", "/a%2Fb?c"),
        ("/v%20%C3%A9?/c", "/?/c"),
        ("/v%20%C3%A9//host//x", "/host//x"),
    ] {
        assert_eq!(daemon.get(target).header("Line"), format!("GET {onward} HTTP/1.1"));
    }
    assert_eq!(
        [daemon.get("/x/../file").ok(), daemon.get("/v%20%C3%A9/").header("Seen-X-Forwarded-Prefix")],
        ["file", "/v%20%C3%A9"]
    );
}

#[test]
fn events_arrive_as_they_are_written_after_any_pause() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&(route(&upstream.url()) + "upstream_timeout = \"200ms\""));
    let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
    server.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(client.head().header("Content-Type"), "text/event-stream");
    for pause in [0, 500] {
        std::thread::sleep(Duration::from_millis(pause));
        server.send("1\r\nx\r\n");
        assert_eq!(client.chunk().unwrap().unwrap(), b"x");
    }
    drop(client);
    assert!(server.ends_cleanly(), "a client that leaves ends the stream");
}

#[test]
fn a_tunnel_outlasts_timeouts_and_a_reload_and_closes_by_halves() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let times =
        ["idle", "body", "response", "send"].map(|wait| format!("{wait}_timeout = \"300ms\"")).join("\n");
    let daemon = home
        .start(&format!("[limits]\n{times}\n{SITE}{}upstream_timeout = \"300ms\"", route(&upstream.url())));
    let mut tunnels = [0, 1].map(|_| {
        let mut client = daemon.wire();
        client.send(
            request("GET", "/api", &["Connection: keep-alive, Upgrade", "Upgrade: websocket"]) + "early\n",
        );
        let mut server = upstream.accept();
        assert_eq!(head(&mut server).1.header("Upgrade"), "websocket");
        server
            .send("HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\nAccept: 1\r\n\r\nhello\n");
        let reply = client.head();
        assert_eq!(
            (reply.status, ["Connection", "Upgrade", "Accept"].map(|name| reply.header(name)).concat()),
            (101, "Upgradewebsocket1".into())
        );
        [client, server]
    });
    home.configure(&format!("[limits]\n{times}\n{SITE}"));
    home.ringloop("reload", &[]).unwrap();
    std::thread::sleep(Duration::from_millis(800));
    tunnels[1].reverse();
    for ([first, second], expected) in
        tunnels.iter_mut().zip([["early\nbye", "hello\nbye"], ["hello\nbye", "early\nbye"]])
    {
        let bye = |from: &mut Wire, to: &mut Wire| {
            from.send("bye").0.get_ref().shutdown(Shutdown::Write).unwrap();
            std::io::read_to_string(&mut to.0).unwrap()
        };
        assert_eq!([bye(first, second), bye(second, first)], expected);
    }
}

#[test]
fn an_upgrade_to_h2c_is_not_passed_on_and_an_unasked_one_is_refused() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let (mut client, mut server) =
        relayed(&daemon, &upstream, "GET", &["Connection: Upgrade", "Upgrade: h2c"]);
    server.send("HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n");
    assert_eq!(client.reply().status, 502);
}

#[test]
fn trailers_pass_both_ways() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&(route(&upstream.url()) + "buffer = false"));
    let (mut client, mut server) = relayed(&daemon, &upstream, "POST", &["Transfer-Encoding: chunked"]);
    let end = |wire: &mut Wire| {
        String::from_iter((&mut wire.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()))
    };
    client.send("1\r\na\r\n0\r\nSum: 1\r\nX-Forwarded-For: b\r\nContent-Length: 3\r\n\r\n");
    assert_eq!(end(&mut server), "1a0Sum: 1");
    server.send(format!("{CHUNKED}1\r\nb\r\n0\r\nGrpc-Status: 0\r\n\r\n"));
    client.head();
    assert_eq!(end(&mut client), "1b0Grpc-Status: 0");
}

#[test]
fn the_upstream_decides_whether_a_body_is_sent() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let ask = || relayed(&daemon, &upstream, "PUT", &["Expect: 100-continue", "Content-Length: 4"]);
    let (mut client, mut server) = ask();
    server.send("HTTP/1.1 413 No\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(client.head().status, 413);
    // Not every server knows the expectation.
    for invitation in ["HTTP/1.1 100 Continue\r\n\r\n", ""] {
        let ((mut client, mut server), mut body) = (ask(), [0; 4]);
        server.send(invitation);
        assert_eq!(client.head().status, 100);
        client.send("body");
        server.0.read_exact(&mut body).unwrap();
        assert_eq!(&body, b"body");
    }
}

#[test]
fn a_success_that_has_begun_invites_the_body() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let (mut client, mut server) =
        relayed(&daemon, &upstream, "PUT", &["Expect: 100-continue", "Content-Length: 4"]);
    server.send(CHUNKED);
    while client.head().status != 200 {}
    client.send("body");
    let mut body = [0; 4];
    server.0.read_exact(&mut body).unwrap();
    assert_eq!(&body, b"body");
}

#[test]
fn an_upload_goes_on_after_an_early_success() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let ((mut client, mut server), mut body) =
        (relayed(&daemon, &upstream, "PUT", &["Content-Length: 4"]), [0; 4]);
    server.send(OK);
    assert_eq!(client.reply().ok(), "ok");
    client.send("late");
    server.0.read_exact(&mut body).unwrap();
    assert_eq!(&body, b"late");
}

#[test]
fn an_upstream_can_be_a_unix_socket_or_speak_tls() {
    let (home, secure) = (Home::new(), Home::over(Protocol::Tls));
    let socket = UnixListener::bind(home.path("app.sock")).unwrap();
    std::thread::spawn(move || echo(Wire(BufReader::new(socket.accept().unwrap().0)), "unix"));
    secure.put("api", "over tls");
    let backend = secure.serve("");
    let url = format!("\"https://localhost:{}\"", backend.addresses[0].port());
    home.write("ca.pem", support::tls::AUTHORITY.pem());
    assert_eq!(home.serve(&route("\"unix:app.sock\"")).get("/api").header("Name"), "unix");
    assert_eq!(home.serve(&(route(&url) + "upstream_ca = \"ca.pem\"")).get("/api").ok(), "over tls");
    let mut untrusting = home.serve(&route(&url));
    assert_eq!(untrusting.get("/api").status, 502);
    untrusting.process.says("certificate");
}

#[test]
fn serve_takes_proxies() {
    let (home, mut command) = (Home::new(), Command::new(PROGRAM));
    home.put("index.html", "page");
    let proxy = format!("/api={}", Upstream::new().echo("a").trim_matches('"'));
    command.arg("serve").arg(home.path("www")).args(["--listen", "127.0.0.1:0", "--proxy", &proxy]);
    let mut process = Running::start(command);
    let address = process.addresses("Serving on")[0];
    assert_eq!(
        [support::get(address, "/", &[]).ok(), support::get(address, "/api/x", &[]).header("Name")],
        ["page", "a"]
    );
}
