//! The `headers` of sites and routes.

use std::net::TcpListener;

use crate::passwords::{PASSWORD, USERS};
use crate::routes::{application, basic};
use crate::support::{Reply, request};
use crate::{Home, SITE};

#[test]
fn a_routes_headers_add_to_its_sites_and_errors_are_never_cached() {
    let home = Home::new();
    home.put("a", "");
    let site = SITE.replace(
        "[site.route",
        "headers = { Site = \"s\", Both = \"site\", Cache-Control = \"max-age=60\" }\n[site.route",
    );
    let daemon = home.start(&format!("{site}headers = {{ both = \"route\", Link = [\"<a>\", \"<b>\"] }}"));
    for (target, cache_control) in [("/a", "max-age=60"), ("/missing", "no-store")] {
        let reply = daemon.get(target);
        assert_eq!(
            ["Site", "Both", "Link", "Cache-Control"].map(|name| reply.header(name)),
            ["s", "route", "<a>, <b>", cache_control]
        );
    }
}

/// A site with these headers, whose route `/` serves `www`.
fn site_with(headers: &str) -> String {
    SITE.replace("[site.route", &format!("headers = {{ {headers} }}\n[site.route"))
}

#[test]
fn configured_headers_never_make_a_private_answer_shareable() {
    let home = Home::new();
    home.put("a", "");
    home.write("users", USERS);
    home.write("tokens", "pw");
    home.write("private/a", "");
    home.write("store/a", "");
    let proxy = |prefix, lines| format!("[site.route.\"{prefix}\"]\nproxy = \"{}\"\n", application(lines));
    let routes = [
        format!("[site.route.\"/files\"]\ndir = \"private\"\n{PASSWORD}"),
        format!("[site.route.\"/assets\"]\ndir = \"private\"\nimmutable = \"/**\"\n{PASSWORD}"),
        "[site.route.\"/store\"]\nstore = \"store\"\nwrite = { tokens_file = \"tokens\" }\n".into(),
        proxy("/guarded", "Cache-Control: public, s-maxage=9\r\n") + PASSWORD,
        proxy("/cookie", "Set-Cookie: s=1\r\n"),
        proxy("/varies", "Vary: Cookie\r\n"),
        proxy("/open", ""),
    ];
    let public = "Cache-Control = \"public, max-age=60\"";
    for (headers, for_cdn) in
        [(public.to_owned(), ""), (format!("{public}, CDN-Cache-Control = \"max-age=9\""), "max-age=9")]
    {
        let daemon = home.start(&(site_with(&headers) + &routes.concat()));
        let caching = |reply: Reply| ["Cache-Control", "CDN-Cache-Control"].map(|name| reply.header(name));
        let guarded = ["/files/a", "/assets/a", "/store/a", "/guarded", "/open"];
        let guarded = guarded.map(|target| daemon.get_with(target, &[&basic("ann:pw")]));
        for reply in guarded.into_iter().chain(["/cookie", "/varies"].map(|target| daemon.get(target))) {
            assert_eq!(reply.status, 200);
            let [own, cdn] = caching(reply);
            assert!(
                own.starts_with("private") && !own.contains("public") && !own.contains("s-maxage"),
                "{own}"
            );
            assert_eq!(cdn, "");
        }
        for target in ["/a", "/open"] {
            assert_eq!(caching(daemon.get(target)), ["public, max-age=60", for_cdn]);
        }
        assert_eq!(caching(daemon.get("/missing")), ["no-store", ""]);
    }
}

#[test]
fn configured_headers_add_to_what_protects_an_application_and_replace_the_rest() {
    let home = Home::new();
    let own =
        "Vary: Cookie\r\nSet-Cookie: a=1\r\nContent-Security-Policy: sandbox\r\nX-Frame-Options: ALLOW\r\n";
    let site = site_with(
        "Vary = \"Origin\", Set-Cookie = \"b=2\", Content-Security-Policy = \"img-src *\", X-Frame-Options = \"DENY\"",
    );
    let daemon = home.start(&format!("{site}[site.route.\"/api\"]\nproxy = \"{}\"", application(own)));
    let reply = daemon.get("/api");
    assert_eq!(
        ["Vary", "Set-Cookie", "Content-Security-Policy", "X-Frame-Options"].map(|name| reply.header(name)),
        ["Cookie, Origin", "a=1, b=2", "sandbox, img-src *", "DENY"]
    );
}

#[test]
fn configured_headers_are_on_the_servers_own_errors_once() {
    let home = Home::new();
    home.put("a", "");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = site_with("Site = \"s\", X-Content-Type-Options = \"nosniff\"");
    let config = format!(
        "{site}[site.route.\"/api\"]\nproxy = \"http://{}\"\nheaders = {{ Route = \"r\" }}",
        silent.local_addr().unwrap()
    );
    let post = |length| request("POST", "/api", &[&format!("Content-Length: {length}")]);
    let get = |target| request("GET", target, &[]);
    let cases = [
        ("", get("/a"), 200, ""),
        ("", get("/%zz"), 400, ""),
        ("", request("OPTIONS", "*", &[]), 204, ""),
        ("", "GET / HTTP/1.1\r\nNo colon\r\n\r\n".into(), 400, ""),
        ("head_timeout = \"100ms\"", "GET / HTTP/1.1\r\n".into(), 408, ""),
        ("body_timeout = \"100ms\"", post(5), 408, "r"),
        ("body = 10", post(50), 413, "r"),
        ("response_timeout = \"100ms\"", get("/api"), 504, "r"),
        ("client_rate = \"1/h\"", get("/api"), 429, "r"),
    ];
    for (limit, sent, status, of_route) in cases {
        let daemon = home.start(&format!("[limits]\n{limit}\n{config}"));
        if status == 429 {
            daemon.get("/a").ok();
        }
        let reply = daemon.wire().send(&sent).reply();
        assert_eq!(reply.status, status, "{sent}");
        assert_eq!(
            ["Site", "X-Content-Type-Options", "Route"].map(|name| reply.header(name)),
            ["s", "nosniff", of_route],
            "{sent}"
        );
    }
}
