//! Names, types, ranges, conditions, and what is not served.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crate::support::child::Running;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{self, noise};
use crate::{Home, PROGRAM, set_mode, set_time};

over_each_protocol!(
    the_dot_rule_applies_only_below_the_root,
    a_directory_gains_its_slash_by_a_relative_redirect,
    what_is_not_a_file_is_a_404,
    links_are_followed_inside_the_root_and_where_allowed,
    types_are_those_that_browsers_and_players_need,
    ranges_are_right_from_memory_and_from_disk,
    a_range_of_an_empty_file_is_the_file_and_one_past_a_small_page_is_clamped,
    tags_follow_content_so_replicas_agree_and_fixed_times_fool_nobody,
);

#[test]
fn serve_prints_its_url_and_shows_requests() {
    let home = Home::new();
    home.put("index.html", "home");
    let mut command = Command::new(PROGRAM);
    command.args(["serve", "--listen", "127.0.0.1:0", "--spa"]).current_dir(home.path("www"));
    let mut server = Running::start(command);
    let address = server.addresses("Serving on")[0];
    assert_eq!(support::get(address, "/deep/link", &[]).ok(), "home");
    assert!(server.says("GET /deep/link").starts_with("200"));
}

fn the_dot_rule_applies_only_below_the_root(protocol: Protocol) {
    let home = Home::over(protocol);
    for name in ["a.txt", ".env", ".git/config", ".well-known/x", ".well-known/.x", "sub/.hidden"] {
        home.write(format!(".cache/img/{name}"), name);
    }
    let daemon = home.serve("[site.route.\"/img\"]\ndir = \".cache/img\"");
    let status = |name: &str| daemon.get(&format!("/img/{name}")).status;
    assert_eq!(["a.txt", ".well-known/x"].map(status), [200; 2]);
    assert_eq!([".env", "%2Eenv", ".git/config", ".well-known/.x", "sub/.hidden"].map(status), [404; 5]);
}

fn a_directory_gains_its_slash_by_a_relative_redirect(protocol: Protocol) {
    let home = Home::over(protocol);
    home.put("dir/index.html", "");
    home.put("hello/index.html", "");
    let daemon = home.serve("[site.route.\"/src\"]\ndir = \"www\"");
    for (target, location) in
        [("/dir?x=1", "./dir/?x=1"), ("/src/hello", "./hello/"), ("/src?a", "./src/?a"), ("//dir", "./dir/")]
    {
        let reply = daemon.get(target);
        assert_eq!((reply.status, reply.header("Location")), (301, location.into()), "{target}");
    }
}

fn what_is_not_a_file_is_a_404(protocol: Protocol) {
    let home = Home::over(protocol);
    home.put("file.txt", "");
    home.put("unindexed/a", "");
    home.link("www/loop", "loop");
    nix::unistd::mkfifo(&home.path("www/fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let _socket = std::os::unix::net::UnixListener::bind(home.path("www/socket")).unwrap();
    let daemon = home.serve("");
    let (long, deep) = (format!("/{}", "n".repeat(300)), "/deep".repeat(1500));
    for target in ["/file.txt/x", "/file.txt/", &long, &deep, "/unindexed/", "/loop", "/fifo", "/socket"] {
        let reply = daemon.get(target);
        assert_eq!((reply.status, reply.header("Cache-Control")), (404, "no-store".into()), "{target}");
    }
    assert_eq!(daemon.send("DELETE", "/file.txt", &[]).header("Allow"), "GET, HEAD, OPTIONS");
    let options = daemon.send("OPTIONS", "/file.txt", &[]);
    assert_eq!((options.status, options.header("Allow")), (204, "GET, HEAD, OPTIONS".into()));
}

fn links_are_followed_inside_the_root_and_where_allowed(protocol: Protocol) {
    let home = Home::over(protocol);
    home.link("www/absolute.txt", home.put("real.bin", "inside"));
    home.link("www/shared", home.write("shared/a", "allowed").parent().unwrap());
    home.link("www/secret", home.write("shared-not/a", "secret"));
    let mut daemon = home.serve("allow_links_to = [\"shared\"]");
    assert_eq!(daemon.get("/absolute.txt").header("Content-Type"), "text/plain; charset=utf-8");
    assert_eq!((daemon.get("/shared/a").ok(), daemon.get("/secret").status), ("allowed".into(), 404));
    daemon.process.says("a link leads out of the root");
}

#[test]
fn a_file_that_cannot_be_read_is_a_403_and_the_log_says_why() {
    let home = Home::new();
    let private = home.put(OsStr::from_bytes(b"pri\nvate"), "text");
    set_mode(&private, 0);
    let mut daemon = home.serve_unprivileged("");
    assert_eq!(daemon.get("/pri%0Avate").status, 403);
    assert!(daemon.process.says("Permission denied").contains("pri\\nvate"));
    set_mode(&private, 0o644);
    assert_eq!(daemon.get("/pri%0Avate").ok(), "text");
    set_mode(&private, 0);
    assert_eq!(daemon.get("/pri%0Avate").status, 403);
}

fn types_are_those_that_browsers_and_players_need(protocol: Protocol) {
    let types = [
        ("a.mjs", "text/javascript; charset=utf-8"),
        ("a.wasm", "application/wasm"),
        ("a.webmanifest", "application/manifest+json"),
        ("a.avif", "image/avif"),
        ("a.ts", "video/mp2t"),
        ("a.m4s", "video/iso.segment"),
        ("a.mpd", "application/dash+xml"),
        ("a.vtt", "text/vtt; charset=utf-8"),
        ("a.mkv", "video/x-matroska"),
        ("a.rpm", "application/x-rpm"),
        ("a.yaml", "application/yaml"),
        ("a.aab", "application/octet-stream"),
        (".well-known/apple-app-site-association", "application/json"),
        ("A.HTML", "text/html; charset=utf-8"),
        ("a.zzqx", "application/octet-stream"),
        ("a.own", "text/x-own; charset=latin1"),
    ];
    let home = Home::over(protocol);
    let daemon = home.serve("types = { \".OWN\" = \"text/x-own; charset=latin1\" }");
    for (name, media_type) in types {
        home.put(name, "");
        assert_eq!(daemon.get(&format!("/{name}")).header("Content-Type"), media_type);
    }
}

fn ranges_are_right_from_memory_and_from_disk(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = home.serve("");
    for size in [1000, 9_000_000] {
        let content = noise(size, 1);
        home.put("file", &content);
        let range = |spec: &str| daemon.get_with("/file", &[&format!("Range: bytes={spec}")]);
        for (spec, span) in
            [("0-0", 0..1), ("-10", size - 10..size), ("500-", 500..size), ("7-99999999", 7..size)]
        {
            let reply = range(spec);
            assert_eq!(
                (reply.status, reply.header("Content-Range")),
                (206, format!("bytes {}-{}/{size}", span.start, span.end - 1))
            );
            assert!(reply.body == content[span]);
        }
        assert_eq!(range(&format!("{size}-")).header("Content-Range"), format!("bytes */{size}"));

        let parts = range("500-509,-1");
        let boundary =
            parts.header("Content-Type").strip_prefix("multipart/byteranges; boundary=").unwrap().to_owned();
        let head = |span: &str| {
            format!(
                "\r\n--{boundary}\r\nContent-Type: application/octet-stream\r\nContent-Range: bytes {span}/{size}\r\n\r\n"
            )
        };
        let (first, second, end) =
            (head("500-509"), head(&format!("{0}-{0}", size - 1)), format!("\r\n--{boundary}--\r\n"));
        assert_eq!(
            parts.body,
            [first.as_bytes(), &content[500..510], second.as_bytes(), &content[size - 1..], end.as_bytes()]
                .concat()
        );
    }
}

fn a_range_of_an_empty_file_is_the_file_and_one_past_a_small_page_is_clamped(protocol: Protocol) {
    let home = Home::over(protocol);
    home.put("empty", "");
    home.put("page.html", "small");
    let daemon = home.serve("");
    for range in ["Range: bytes=0-", "Range: bytes=-1"] {
        assert_eq!(daemon.get_with("/empty", &[range]).ok(), "");
    }
    let reply = daemon.get_with("/page.html", &["Range: bytes=0-3145727"]);
    assert_eq!(
        (reply.status, reply.header("Content-Range"), reply.text()),
        (206, "bytes 0-4/5".into(), "small".into())
    );
}

fn tags_follow_content_so_replicas_agree_and_fixed_times_fool_nobody(protocol: Protocol) {
    let homes = [Home::over(protocol), Home::over(protocol)];
    let [first, second] = homes.each_ref().map(|home| home.serve(""));
    let build = |home: &Home, content: &[u8]| set_time(&home.put("app.js", content), 0);
    homes.iter().for_each(|home| build(home, b"version 1"));
    let condition = format!("If-None-Match: {}", first.get("/app.js").header("ETag"));
    assert_eq!(second.get_with("/app.js", &[&condition]).status, 304);
    build(&homes[1], b"version 2");
    assert_eq!(second.get_with("/app.js", &[&condition]).ok(), "version 2");

    assert_eq!(
        second.get_with("/app.js", &["If-Modified-Since: Thu, 01 Jan 1970 00:00:00 GMT"]).ok(),
        "version 2"
    );

    let tags = [1, 2].map(|seed| {
        build(&homes[0], &noise(9_000_000, seed));
        first.send("HEAD", "/app.js", &[]).header("ETag")
    });
    assert_ne!(tags[0], tags[1]);
}

#[test]
fn a_text_is_called_utf8_only_if_it_begins_so() {
    let home = Home::new();
    let daemon = home.serve("");
    let across_the_sample = "a".repeat(4095) + "é";
    let cases: [(&[u8], bool); 4] = [
        (b"\x93\xfa\x96\x7b", false),
        (b"caf\xe9", false),
        ("café".as_bytes(), true),
        (across_the_sample.as_bytes(), true),
    ];
    for (number, (start, is_utf8)) in cases.into_iter().enumerate() {
        for padding in [0, 300_000] {
            home.put(format!("{number}-{padding}.html"), [start, &vec![b' '; padding]].concat());
            for codings in ["identity", "gzip", "identity"] {
                let reply = daemon.get_with(
                    &format!("/{number}-{padding}.html"),
                    &[&format!("Accept-Encoding: {codings}")],
                );
                assert_eq!(
                    reply.header("Content-Type"),
                    if is_utf8 { "text/html; charset=utf-8" } else { "text/html" }
                );
            }
        }
    }
}

#[test]
fn a_compressed_image_says_its_coding_but_a_range_of_it_does_not() {
    let home = Home::new();
    home.put("a.svgz", b"\x1f\x8b and so on");
    let daemon = home.serve("");
    let whole = daemon.get_with("/a.svgz", &["Accept-Encoding: gzip, br"]);
    assert_eq!([whole.header("Content-Type"), whole.header("Content-Encoding")], ["image/svg+xml", "gzip"]);
    let part = daemon.get_with("/a.svgz", &["Range: bytes=3-5"]);
    assert_eq!((part.text(), part.header("Content-Encoding")), ("and".into(), String::new()));
}

#[test]
fn only_its_own_date_gives_a_304_or_a_range() {
    let home = Home::new();
    let file = home.put("file", "newer");
    set_time(&file, 1_500_000_000);
    let daemon = home.serve("");
    let date = daemon.get("/file").header("Last-Modified");
    let statuses = || {
        ["If-Modified-Since", "If-Range", "If-Unmodified-Since"]
            .map(|name| daemon.get_with("/file", &[&format!("{name}: {date}"), "Range: bytes=1-"]).status)
    };
    assert_eq!(statuses(), [304, 206, 206]);
    set_time(&home.put("file", "older"), 1_400_000_000);
    assert_eq!(statuses(), [206, 200, 200]);
    home.put("file", "today");
    assert_eq!(statuses(), [206, 200, 412]);
}

#[test]
fn a_date_is_sent_only_once_no_other_version_can_have_it() {
    let home = Home::new();
    let daemon = home.serve("");
    let date = |target| daemon.get(target).header("Last-Modified");
    set_time(&home.put("npm", ""), 499_162_500);
    let soon = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 2;
    set_time(&home.put("new", ""), soon);
    support::eventually(|| {
        let is_dated = !date("/new").is_empty();
        assert!(!is_dated || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() > soon);
        is_dated
    });
    assert_eq!(date("/npm"), "");
}

#[test]
#[ignore = "needs fincore"]
fn the_first_byte_of_a_large_file_costs_no_read_of_the_rest() {
    let home = Home::new();
    for number in 0..20 {
        std::fs::File::create(home.path(format!("www/{number}.mp4"))).unwrap().set_len(8_000_000).unwrap();
    }
    let daemon = home.start(&format!("cache_size = \"16 MiB\"\n{}", crate::SITE));
    for number in 0..20 {
        assert_eq!(daemon.get_with(&format!("/{number}.mp4"), &["Range: bytes=0-0"]).body, [0]);
    }
    // A sparse file has pages only where it has been read.
    for number in 0..20 {
        let mut fincore = Command::new("fincore");
        fincore.args(["--bytes", "--noheadings", "--output=RES"]).arg(home.path(format!("www/{number}.mp4")));
        assert!(crate::finish(&mut fincore).unwrap().trim().parse::<u64>().unwrap() < 4_000_000);
    }
}

/// The memory that the daemon gains for each connection that `connect` leaves open.
fn bytes_per_connection<C>(daemon: &crate::Daemon, most: u64, connect: impl Fn() -> C) -> usize {
    let allowed = support::allow_all_descriptors();
    // The first requests touch the receive buffers, which all the connections of a worker share.
    (0..30).for_each(|_| drop([(); 40].map(|()| connect())));
    let before = daemon.process.memory_kib("RssAnon");
    let idle = Vec::from_iter((0..most.min(allowed / 2)).map(|_| connect()));
    let each = (daemon.process.memory_kib("RssAnon") - before) * 1024 / idle.len();
    println!("{each} bytes for each of {} idle connections", idle.len());
    each
}

#[test]
fn an_idle_connection_costs_under_512_bytes() {
    let home = Home::new();
    home.put("a", noise(1000, 1));
    let daemon = home.serve("");
    let connect = || {
        let mut wire = daemon.wire();
        wire.get("/a", &[]).ok();
        wire.0.into_inner()
    };
    assert!(bytes_per_connection(&daemon, 5000, connect) < 512);
}

#[test]
fn an_idle_http2_connection_with_tls_costs_under_12_kib() {
    use std::io::{Read, Write};
    let home = Home::over(Protocol::H2Tls);
    home.put("index.html", noise(1000, 1));
    let (daemon, config) = (home.serve(""), support::tls::client(rustls::ALL_VERSIONS, "h2"));
    let connect = || {
        let mut stream =
            support::tls::connect(&config, "localhost", support::socket(daemon.addresses[0])).unwrap();
        // The preface, no settings, and a request for `/`.
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x06\x01\x05\0\0\0\x01\x82\x87\x84\x41\x01a").unwrap();
        stream.read_exact(&mut [0; 1100]).unwrap();
        stream.sock
    };
    assert!(bytes_per_connection(&daemon, 1000, connect) < 12 << 10);
}
