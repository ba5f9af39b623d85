//! What an upstream learns of its clients, and what it must not take one for.

use std::io::{BufRead, BufReader};

use super::{Upstream, head, route};
use crate::support::protocols::Protocol;
use crate::support::{Reply, Wire};
use crate::{Home, SITE};

const TRUSTING: &str = "trusted_proxies = \"127.0.0.0/8\"\n";

/// The forwarding fields that an echo has seen.
fn forwarding(reply: &Reply) -> Vec<String> {
    let seen = reply.headers.iter().filter_map(|(name, value)| Some((name.strip_prefix("Seen-")?, value)));
    seen.filter(|(name, _)| ringloop::http::is_forwarding(name))
        .map(|(name, value)| format!("{name}: {value}"))
        .collect()
}

#[test]
fn forwarding_fields_agree_and_cannot_be_forged_through_a_balancer() {
    let home = Home::new();
    let sent = [
        "X-Forwarded-For: 192.0.2.66, [2001:db8::7]:80",
        "X-Forwarded-For: 127.0.0.9",
        "X-Forwarded-Proto: http, HTTPS",
        "X-Forwarded-User: ann",
        "X_Forwarded_For: 192.0.2.66",
        "X_Forwarded_User: bob",
        "X-Real-IP: 192.0.2.66",
        "Forwarded: for=192.0.2.66",
        "X-Forwarded-Host: other.example",
        "X-Forwarded-Port: 1",
        "X-Forwarded-Prefix: //other.example",
        "X-Forwarded-Ssl: off",
    ];
    let seen = |top: &str| {
        forwarding(
            &home.start(&format!("{top}{SITE}{}", route(&Upstream::new().echo("a")))).get_with("/api", &sent),
        )
    };
    assert_eq!(
        seen(""),
        [
            "X-Forwarded-For: 127.0.0.1",
            "X-Real-IP: 127.0.0.1",
            "X-Forwarded-Proto: http",
            "X-Forwarded-Host: localhost",
            "Forwarded: for=127.0.0.1;proto=http;host=\"localhost\"",
        ]
    );
    assert_eq!(
        seen(TRUSTING),
        [
            "X-Forwarded-User: ann",
            "X-Forwarded-For: 2001:db8::7, 127.0.0.9, 127.0.0.1",
            "X-Real-IP: 2001:db8::7",
            "X-Forwarded-Proto: https",
            "X-Forwarded-Host: localhost",
            "Forwarded: for=\"[2001:db8::7]\";proto=https;host=\"localhost\", for=127.0.0.9, for=127.0.0.1",
        ]
    );
}

#[test]
fn a_proxy_header_says_who_the_client_is_and_whether_it_used_tls() {
    let home = Home::new();
    let site = SITE.replace("[site.route", "proxy_protocol = true\n[site.route");
    let daemon = home.start(&format!("{TRUSTING}{site}{}", route(&Upstream::new().echo("a"))));
    for (tls_bit, forged, scheme) in [(1, "http", "https"), (0, "https", "http")] {
        let mut client = daemon.wire();
        client.send(b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x14").send([192, 0, 2, 7, 127, 0, 0, 1, 0, 1, 0, 2]);
        client.send([0x20, 0, 5, tls_bit, 0, 0, 0, 0]);
        let reply =
            client.get("/api", &["X-Forwarded-For: 192.0.2.66", &format!("X-Forwarded-Proto: {forged}")]);
        let seen = ["X-Forwarded-For", "X-Real-IP", "X-Forwarded-Proto"]
            .map(|name| reply.header(&format!("Seen-{name}")));
        assert_eq!(seen, ["192.0.2.7", "192.0.2.7", scheme]);
    }
}

/// A server that logs in a connection in two steps, as NTLM does, and then asks it for nothing more.
fn intranet() -> String {
    fn serve(mut wire: Wire) {
        let mut step = 0;
        while wire.0.fill_buf().is_ok_and(|input| !input.is_empty()) {
            step = match head(&mut wire).1.header("Authorization").split_once(' ') {
                Some((_, "hello")) => 1,
                Some((_, "proof")) if step == 1 => 2,
                _ if step == 2 => 2,
                _ => 0,
            };
            wire.send(format!(
                "HTTP/1.1 {} X\r\nContent-Length: 0\r\n\r\n",
                if step == 2 { 200 } else { 401 }
            ));
        }
    }
    let upstream = Upstream::new();
    let url = upstream.url();
    std::thread::spawn(move || {
        for stream in upstream.0.incoming() {
            std::thread::spawn(|| serve(Wire(BufReader::new(stream.unwrap()))));
        }
    });
    url
}

#[test]
fn a_login_by_ntlm_or_negotiate_holds_for_its_own_connection_alone() {
    let home = Home::new();
    let daemon =
        home.start_capped(1, &format!("{SITE}{}", route(&format!("[{}, {}]", intranet(), intranet()))));
    for (protocol, scheme) in [(Protocol::Plain, "NTLM"), (Protocol::H2Plain, "negotiate")] {
        let user = protocol.connect(daemon.addresses[0]);
        let step = |token| {
            user.send("GET", "/api", &[&format!("Authorization: {scheme} {token}")], &[]).unwrap().status
        };
        let stranger = || [(); 4].map(|()| daemon.get("/api").status);
        assert_eq!((step("hello"), stranger()), (401, [401; 4]));
        assert_eq!((step("proof"), stranger()), (200, [401; 4]));
        assert_eq!(user.get("/api").status, 200);
        drop(user);
        assert_eq!(stranger(), [401; 4]);
    }
}

#[test]
fn an_answer_on_a_logged_in_connection_is_not_made_shareable() {
    let home = Home::new();
    let daemon = home.serve(&(route(&intranet()) + "headers = { Cache-Control = \"public, max-age=9\" }"));
    let mut user = daemon.wire();
    user.get("/api", &["Authorization: NTLM hello"]);
    user.get("/api", &["Authorization: NTLM proof"]).ok();
    let reply = user.get("/api", &[]);
    assert_eq!((reply.status, reply.header("Cache-Control")), (200, "private, max-age=9".into()));
}

#[test]
fn a_login_is_not_lent_to_those_who_share_a_balancers_connection() {
    let home = Home::new();
    let daemon = home.start(&format!("{TRUSTING}{SITE}{}", route(&intranet())));
    let mut balancer = daemon.wire();
    let statuses = ["Authorization: NTLM hello", "Authorization: NTLM proof", "Accept: */*"]
        .map(|field| balancer.get("/api", &["X-Forwarded-For: 192.0.2.1", field]).status);
    assert_eq!(statuses, [401, 200, 401]);
}
