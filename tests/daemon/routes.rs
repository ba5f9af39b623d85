//! Which site and which route a request gets.

use std::io::{BufRead, Write};
use std::net::TcpListener;
use std::process::Command;

use base64::Engine;

use crate::passwords::{PASSWORD, USERS};
use crate::support::child::Running;
use crate::support::{self, Wire};
use crate::{Home, PROGRAM, SITE};

#[test]
fn the_longest_prefix_wins_on_whole_segments_of_the_clean_path() {
    let home = Home::new();
    for name in ["www/ab", "www/x", "a/x", "a/bc", "b/x", "accent/x"] {
        home.write(name, name);
    }
    let daemon = home.serve("[site.route.\"/a/b/\"]\ndir = \"b\"\n[site.route.\"/a\"]\ndir = \"a\"\n[site.route.\"/é 1\"]\ndir = \"accent\"");
    let targets = ["/ab", "/a/x", "/a/bc", "/a/b/x", "/a//%62/./x", "/a/b/../../x", "/%C3%A9%201/x"];
    assert_eq!(
        targets.map(|target| daemon.get(target).ok()),
        ["www/ab", "a/x", "a/bc", "b/x", "b/x", "www/x", "accent/x"]
    );
    assert_eq!(["/a%2Fb/x", "/../x", "/%zz"].map(|target| daemon.get(target).status), [400; 3]);
}

#[test]
fn a_host_gets_its_exact_site_then_the_longest_wildcard() {
    let site = |hosts: &str, name: &str| {
        format!("[[site]]\nlisten = \"127.0.0.1:0\"\nhosts = {hosts}\nroute.\"/\".redirect = \"/{name}\"\n")
    };
    let home = Home::new();
    let daemon = home.start(
        &[
            site("\"*.example.com\"", "wide"),
            site("[\"*.b.example.com\"]", "narrow"),
            site("[\"A.example.com\", \"[::1]\"]", "exact"),
        ]
        .concat(),
    );
    let site_of = |host: &str| daemon.get_with("/", &[&format!("Host: {host}")]);
    let hosts = ["a.EXAMPLE.com.:80", "[::1]:80", "x.b.example.com", "x.y.example.com"];
    assert_eq!(
        hosts.map(|host| site_of(host).header("Location")),
        ["/exact/", "/exact/", "/narrow/", "/wide/"]
    );
    assert_eq!(["example.com", "notexample.com"].map(|host| site_of(host).status), [421; 2]);
}

#[test]
fn an_error_page_keeps_its_status_whatever_the_request_asks() {
    let home = Home::new();
    let page = home.put("errors/404.html", "not here");
    let daemon = home.serve("error_pages = { 404 = \"errors/404.html\" }\nimmutable = [\"/**\"]");
    for (target, header) in [("/missing", "Range: bytes=0-1"), ("/.hidden", "If-None-Match: *")] {
        let reply = daemon.get_with(target, &[header]);
        assert_eq!(
            (reply.status, reply.text(), reply.header("Cache-Control")),
            (404, "not here".into(), "no-store".into())
        );
    }
    std::fs::remove_file(page).unwrap();
    assert_eq!(daemon.get("/missing").text(), "404 Not Found\n");
}

#[test]
fn extensionless_urls_are_an_option() {
    let home = Home::new();
    for name in ["about.html", "about/team.html", "both", "both.html"] {
        home.put(name, name);
    }
    let daemon = home.serve("extensionless = true\n[site.route.\"/off\"]\ndir = \"www\"");
    assert_eq!(
        ["/about", "/about/team", "/both"].map(|target| daemon.get(target).ok()),
        ["about.html", "about/team.html", "both"]
    );
    assert_eq!(daemon.get("/about").header("Content-Type"), "text/html; charset=utf-8");
    assert_eq!(daemon.get("/off/about/team").status, 404);
}

pub fn basic(credentials: &str) -> String {
    format!("Authorization: Basic {}", base64::prelude::BASE64_STANDARD.encode(credentials))
}

#[test]
fn explain_says_what_a_url_gets_and_why() {
    let home = Home::new();
    home.put("app.js", "x".repeat(100));
    let mut compressor = brotli::CompressorWriter::new(Vec::new(), 4096, 5, 22);
    compressor.write_all(&[b'x'; 100]).unwrap();
    home.put("app.js.br", compressor.into_inner());
    home.configure(SITE);
    let explain = |arguments: &[&str], expected: &[&str]| {
        let said = home.ringloop("explain", arguments).unwrap();
        assert!(expected.iter().all(|words| said.contains(words)), "{said}");
    };
    explain(
        &["http://example.com/app.js", "-H", "Accept-Encoding: br"],
        &["site 1", "route is \"/\"", "www/app.js.br", "200 OK", "Content-Encoding: br"],
    );
    explain(&["/nothing"], &["www/nothing\" does not exist", "404 Not Found"]);
    explain(&["/.env"], &["start with a dot", "404 Not Found"]);
    assert!(
        home.ringloop("explain", &["http://localhost:1/"]).unwrap_err().contains("no site listens on port 1")
    );
}

/// Starts an application that answers each request with its target, and with these header lines. Returns its URL.
pub fn application(header_lines: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut wire = Wire(std::io::BufReader::new(socket.unwrap()));
            let head = Vec::from_iter(
                (&mut wire.0).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            if let Some(target) = head.first().and_then(|line| line.split(' ').nth(1)) {
                let length = target.len();
                wire.send(format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n{header_lines}\r\n{target}"));
            }
        }
    });
    url
}

#[test]
fn doubled_slashes_reach_the_application_and_open_no_guard() {
    let home = Home::new();
    home.write("users", USERS);
    let proxy = format!("proxy = \"{}\"", application(""));
    let daemon = home.serve(&format!(
        "[site.route.\"/api\"]\n{proxy}\n[site.route.\"/api/v1/admin\"]\n{proxy}\n{PASSWORD}\
         [site.route.\"/app\"]\n{proxy}\nstrip_prefix = true"
    ));
    for (target, onward) in [
        ("//api/users?a=//", "/api/users?a=//"),
        ("///api", "/api"),
        ("/api//users", "/api//users"),
        ("//api/fetch/https://example.com/", "/api/fetch/https://example.com/"),
        ("//api/a%2Fb", "/api/a%2Fb"),
        ("//app//users", "/users"),
    ] {
        assert_eq!(daemon.get(target).ok(), onward, "{target}");
    }
    for target in ["//api/v1/admin", "/api//v1/admin/x", "/api/v1///admin", "//api//v1//%61dmin"] {
        assert_eq!(daemon.get(target).status, 401, "{target}");
        assert!(daemon.get_with(target, &[&basic("ann:pw")]).ok().starts_with("/api/v1/"), "{target}");
    }
    for (target, status) in [
        ("//host/api", 404),
        ("/api//v1/ADMIN", 400),
        ("//api/v1/admin;x", 400),
        ("/api/v1/x//../admin", 400),
        ("//api/v1%2Fadmin", 400),
        ("/\\api/v1/admin", 400),
    ] {
        assert_eq!(daemon.get(target).status, status, "{target}");
    }
}

#[test]
fn the_end_of_a_long_path_can_still_change_its_route() {
    let home = Home::new();
    let daemon = home.serve(&format!("[site.route.\"/api\"]\nproxy = \"{}\"", application("")));
    let long = "a".repeat(4000);
    for end in ["%20", "%2F", ";x", "\\x", "//", "/.x"] {
        let target = format!("/api/{long}{end}");
        assert_eq!(daemon.get(&target).ok(), target);
    }
    for target in
        [format!("/api/{long}/../../x"), format!("/api;{long}/x"), format!("/{}api", "./".repeat(2000))]
    {
        assert_eq!(daemon.get(&target).status, 400);
    }
}

#[test]
fn a_navigation_with_an_escaped_slash_gets_the_app_behind_its_password() {
    let home = Home::new();
    home.write("users", USERS);
    home.put("index.html", "shell");
    home.write("admin/index.html", "admin");
    let daemon =
        home.serve(&format!("spa = true\n[site.route.\"/admin\"]\ndir = \"admin\"\nspa = true\n{PASSWORD}"));
    let navigate = |target, more: &str| {
        daemon.get_with(target, &["Accept: text/html", "Sec-Fetch-Mode: navigate", more])
    };
    assert_eq!(
        ["/branch/a%2Fb", "/admin%2Findex.html"].map(|target| navigate(target, "A: b").ok()),
        ["shell"; 2]
    );
    assert_eq!(navigate("/admin/a%2Fb", "A: b").status, 401);
    assert_eq!(navigate("/admin/a%2Fb", &basic("ann:pw")).ok(), "admin");
}

#[test]
fn serve_on_loopback_answers_only_to_local_names_and_to_those_given() {
    let home = Home::new();
    home.put("a", "");
    let mut command = Command::new(PROGRAM);
    command.arg("serve").arg(home.path("www")).args(["--listen", "127.0.0.1:0", "--host", "*.dev.example"]);
    command.args(["--proxy", &format!("/api={}/", application(""))]);
    let mut server = Running::start(command);
    let address = server.addresses("Serving on")[0];
    let get = |target, host: &str| support::get(address, target, &[&format!("Host: {host}")]);
    for target in ["/a", "/api"] {
        for host in [
            "localhost:1",
            "LOCALHOST.",
            "app.localhost",
            "127.0.0.1",
            "192.0.2.1:80",
            "[::1]:80",
            "a.dev.example",
        ] {
            assert_eq!(get(target, host).status, 200, "{host}");
        }
        for host in ["rebound.example", "localhost.example", "127.0.0.1.example", "notlocalhost"] {
            let reply = get(target, host);
            assert!(reply.status == 421 && reply.text().contains("--host"), "{host}");
        }
    }
}
