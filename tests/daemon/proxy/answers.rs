//! Upstreams' answers, which are less tidy than the standards.

use std::io::{BufRead, Read};

use super::{Upstream, head, relayed, route};
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Reply, request};
use crate::{Daemon, Home};

/// What the client gets if the upstream says `answer` and closes.
fn passed(daemon: &Daemon, upstream: &Upstream, target: &str, answer: &str) -> Reply {
    let mut client = daemon.wire();
    client.send(request("GET", target, &[]));
    let mut server = upstream.accept();
    head(&mut server);
    server.send(answer.replacen('\n', "\nConnection: close\r\n", 1));
    drop(server);
    client.reply()
}

#[test]
fn untidy_heads_and_chunks_are_mended() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    for answer in [
        "HTTP/1.0 200 OK\nX: a b\n\nhi",
        "HTTP/1.1  200\r\nX: a\r\n\t b\r\nContent-Length: 2\r\n\r\nhi",
        "HTTP/1.1 200 OK\r\nX : a b\r\nContent-Length : 2\r\n\r\nhi",
        "HTTP/1.1 200.1 OK\r\ncharset=utf-8\r\nA name: 1\r\n: 1\r\nX:a\x01b\r\r\n\r\nhi",
        "HTTP/1.1 200 OK\r\nX: a b\r\nTransfer-Encoding: chunked\r\n\r\n1  \r\nh\r\n01\ni\n0\t\r\n\n",
    ] {
        let reply = passed(&daemon, &upstream, "/api", answer);
        assert_eq!([reply.ok(), reply.header("X")], ["hi", "a b"], "{answer:?}");
    }
    for fields in [
        "Content-Length: 2\r\nTransfer-Encoding: chunked",
        "Content-Length: 2\r\nTransfer-Encoding : chunked",
        "Content-Length: 2\nContent-Length : 3",
        "Content-Length 2",
        "X: a\rContent-Length: 2",
    ] {
        let answer = format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n2\r\nhi\r\n0\r\n\r\n");
        assert_eq!(passed(&daemon, &upstream, "/api", &answer).status, 502, "{fields:?}");
    }
}

#[test]
fn a_body_that_should_not_come_cannot_become_the_next_answer() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    for (method, answer, is_kept) in [
        ("HEAD", "200 OK\r\nContent-Length: 9", false),
        ("HEAD", "200 OK", false),
        ("GET", "304 Same\r\nTransfer-Encoding: chunked", false),
        ("GET", "204 None\r\nContent-Length: 9", false),
        ("GET", "304 Same", true),
        ("HEAD", "401 Go on\r\nWWW-Authenticate: NTLM abc\r\nContent-Length: 9", true),
    ] {
        let (mut client, mut server) = relayed(&daemon, &upstream, method, &[]);
        server.send(format!("HTTP/1.1 {answer}\r\n\r\n"));
        client.head();
        client.send(request("GET", "/api", &[]));
        assert_eq!(!server.ends_cleanly(), is_kept, "{answer}");
        let mut next = if is_kept { server } else { upstream.accept() };
        head(&mut next);
        next.send("HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\nnext");
        assert_eq!(client.reply().ok(), "next");
    }
}

#[test]
fn a_reason_phrase_passes() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
    server.send("HTTP/1.1 400 That version exists\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(client.0.by_ref().lines().next().unwrap().unwrap(), "HTTP/1.1 400 That version exists");
}

over_each_protocol!(interim_responses_pass_as_they_come);

fn interim_responses_pass_as_they_come(protocol: Protocol) {
    let (home, upstream) = (Home::over(protocol), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let address = daemon.addresses[0];
    let (heard, hearing) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let connection = protocol.connect(address);
        let mut call = connection.begin("GET", "/api", &[]);
        while call.head().is_ok_and(|head| heard.send(head).is_ok()) {}
    });
    let mut server = upstream.accept();
    head(&mut server);
    for status in [103, 102, 204] {
        server.send(format!("HTTP/1.1 {status} X\r\nLink: </a.css>\r\nConnection: Hop\r\nHop: 1\r\n\r\n"));
        let head = hearing.recv().unwrap();
        assert_eq!(
            (head.status, head.header("Link"), head.header("Hop")),
            (status, "</a.css>".into(), "".into())
        );
    }
}

#[test]
fn a_url_that_names_the_upstream_leads_back_through_the_route_and_to_no_other_host() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let url = upstream.url();
    let daemon =
        home.serve(&format!("{}[site.route.\"/app\"]\nproxy = {url}\nstrip_prefix = true", route(&url)));
    for (target, name, said, passes_as) in [
        ("/app/docs", "Location", "http://OWN/docs/?a=%2F#b", "/app/docs/?a=%2F#b"),
        ("/app", "Location", "HTTP://OWN?a", "/app/?a"),
        ("/app", "Content-Location", "//OWN/a", "/app/a"),
        ("/app", "Refresh", "5; URL='http://OWN/a'", "5; URL='/app/a'"),
        ("/api", "Location", "http://OWN/api/a", "/api/a"),
        ("/api", "Location", "http://OWN//other.example", "/.//other.example"),
        ("/api", "Location", "http://OWN/\\other.example", "/./\\other.example"),
        ("/api", "Location", "http://OWN/\t/other.example", "/./\t/other.example"),
        ("/app", "Location", "http://OWN@other.example/", "http://OWN@other.example/"),
        ("/app", "Location", "http://OWN0/", "http://OWN0/"),
        (
            "/app",
            "Location",
            "https://other.example/?to=http://OWN/",
            "https://other.example/?to=http://OWN/",
        ),
        ("/app", "Location", "/app/login", "/app/login"),
    ] {
        let [said, passes_as] =
            [said, passes_as].map(|text| text.replace("OWN", &upstream.address().to_string()));
        let reply =
            passed(&daemon, &upstream, target, &format!("HTTP/1.1 302 Found\r\n{name}: {said}\r\n\r\n"));
        assert_eq!(reply.header(name), passes_as);
    }
}

#[test]
fn an_internal_redirect_is_a_502_and_its_path_stays_private() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let mut daemon = home.serve(&route(&upstream.url()));
    for name in ["X-Accel-Redirect", "X-Sendfile"] {
        let reply = passed(
            &daemon,
            &upstream,
            "/api",
            &format!("HTTP/1.1 200 OK\r\n{}: /private/a\r\n\r\n", name.to_lowercase()),
        );
        assert_eq!((reply.status, reply.header(name)), (502, "".into()));
        daemon.process.says(name);
    }
}

#[test]
fn an_answer_to_credentials_or_cookies_is_not_made_shareable() {
    let home = Home::new();
    let daemon = home
        .serve(&(route(&Upstream::new().echo("a")) + "headers = { Cache-Control = \"public, max-age=9\" }"));
    assert_eq!(daemon.get("/api").header("Cache-Control"), "public, max-age=9");
    for personal in ["Authorization: Bearer a", "Cookie: a=1"] {
        let said = daemon.get_with("/api", &[personal]).header("Cache-Control");
        assert!(said.contains("private") && !said.contains("public"), "{said}");
    }
}
