use std::io::Read;

use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Reply, eventually, noise};
use crate::{Daemon, Home, set_mode, set_time};

over_each_protocol!(each_form_has_its_own_length_tag_and_ranges,);

fn prose(lines: usize) -> String {
    (0..lines).map(|line| format!("<p>This is line {line} of the page.</p>\n")).collect()
}

fn accepting(daemon: &Daemon, target: &str, codings: &str) -> Reply {
    daemon.get_with(target, &[&format!("Accept-Encoding: {codings}")])
}

fn decoded(reply: &Reply) -> String {
    let (mut text, body) = (String::new(), &reply.body[..]);
    match &*reply.header("Content-Encoding") {
        "br" => brotli::Decompressor::new(body, 4096).read_to_string(&mut text),
        "zstd" => zstd::Decoder::new(body).unwrap().read_to_string(&mut text),
        "gzip" => flate2::read::GzDecoder::new(body).read_to_string(&mut text),
        _ => return reply.text(),
    }
    .unwrap();
    text
}

fn each_form_has_its_own_length_tag_and_ranges(protocol: Protocol) {
    let (home, page, mut tags) = (Home::over(protocol), prose(300), std::collections::HashSet::new());
    home.put("page.html", &page);
    let daemon = home.serve("");
    for coding in ["br", "zstd", "gzip", "identity"] {
        let (accept, reply) =
            (format!("Accept-Encoding: {coding}"), accepting(&daemon, "/page.html", coding));
        assert_eq!((decoded(&reply), reply.header("Vary")), (page.clone(), "Accept-Encoding".into()));
        assert_eq!(reply.header("Content-Encoding"), coding.replace("identity", ""));
        assert!(tags.insert(reply.header("ETag")));

        let head = daemon.send("HEAD", "/page.html", &[&accept]);
        assert_eq!(head.header("Content-Length"), reply.body.len().to_string());
        let unchanged =
            daemon.get_with("/page.html", &[&accept, &format!("If-None-Match: {}", reply.header("ETag"))]);
        assert_eq!((unchanged.status, unchanged.header("Vary")), (304, "Accept-Encoding".into()));
        // A slice is of the form, and is never compressed after the cut.
        let slice = daemon.get_with("/page.html", &[&accept, "Range: bytes=10-109"]);
        assert_eq!(
            (slice.header("Content-Range"), &slice.body[..]),
            (format!("bytes 10-109/{}", reply.body.len()), &reply.body[10..110])
        );
    }
}

#[test]
fn the_smallest_acceptable_form_wins() {
    let home = Home::new();
    for (name, size) in [
        ("tiny.js", 39),
        ("tiny.js.br", 43),
        ("a.js", 900),
        ("a.js.br", 300),
        ("a.js.zst", 200),
        ("a.js.gz", 400),
    ] {
        home.put(name, "x".repeat(size));
    }
    let daemon = home.serve("");
    let form = |target, codings| {
        let reply = accepting(&daemon, target, codings);
        (reply.header("Content-Encoding"), reply.body.len())
    };
    assert_eq!(form("/tiny.js", "br"), (String::new(), 39));
    assert_eq!(form("/tiny.js", "br, identity;q=0"), ("br".into(), 43));
    assert_eq!(form("/a.js", "gzip, br, zstd"), ("zstd".into(), 200));
    assert_eq!(form("/a.js", "gzip, br"), ("br".into(), 300));
    assert_eq!(form("/a.js", "gzip, br;q=0.5"), ("gzip".into(), 400));
    assert_eq!(accepting(&daemon, "/a.js.gz", "gzip").header("Content-Encoding"), "");
}

#[test]
fn what_does_not_gain_is_served_as_it_is() {
    let home = Home::new();
    let files = [
        ("hello", prose(100).into_bytes()),
        ("random.txt", noise(5000, 1)),
        ("image.png", prose(100).into_bytes()),
    ];
    files.iter().for_each(|(name, content)| _ = home.put(name, content));
    home.put("page.html", prose(100));
    let daemon = home.serve("[site.route.\"/off\"]\ndir = \"www\"\ncompress = false");
    for (name, content) in files.into_iter().chain([("off/page.html", prose(100).into_bytes())]) {
        assert!(accepting(&daemon, &format!("/{name}"), "gzip").body == content, "{name}");
    }
}

#[test]
fn a_sibling_that_is_clearly_older_is_ignored_and_logged_once() {
    let home = Home::new();
    for (name, age) in [("stale.js", 3600), ("checked-out.js", 1)] {
        set_time(&home.put(name, prose(100)), 10_000);
        set_time(&home.put(format!("{name}.gz"), "sibling"), 10_000 - age);
    }
    let daemon = home.serve("");
    for codings in ["gzip", "gzip, br", "gzip"] {
        assert_eq!(decoded(&accepting(&daemon, "/stale.js", codings)), prose(100));
    }
    assert_eq!(accepting(&daemon, "/checked-out.js", "gzip").text(), "sibling");
    assert_eq!(daemon.stop().matches("stale.js.gz").count(), 1);
}

#[test]
fn siblings_that_come_go_or_cannot_be_read_are_noticed() {
    let home = Home::new();
    home.put("a.js", prose(100));
    let daemon = home.serve_unprivileged("");
    assert_eq!(decoded(&accepting(&daemon, "/a.js", "br")), prose(100));
    let sibling = home.put("a.js.br", "sibling");
    assert_eq!(accepting(&daemon, "/a.js", "br").text(), "sibling");
    set_mode(&sibling, 0);
    assert_eq!(decoded(&accepting(&daemon, "/a.js", "br")), prose(100));
    std::fs::remove_file(sibling).unwrap();
    home.put("a.js", prose(101));
    assert_eq!(decoded(&accepting(&daemon, "/a.js", "br")), prose(101));
}

#[test]
fn a_large_file_goes_plain_until_it_has_been_compressed() {
    let (home, page) = (Home::new(), prose(10_000));
    home.put("large.html", &page);
    let daemon = home.serve("");
    assert_eq!(accepting(&daemon, "/large.html", "zstd").text(), page);
    eventually(|| {
        let reply = accepting(&daemon, "/large.html", "zstd");
        assert!(decoded(&reply) == page);
        reply.header("Content-Encoding") == "zstd"
    });
}

#[test]
fn a_form_that_does_not_fit_the_cache_is_not_made_again_and_again() {
    let (home, hex) =
        (Home::new(), String::from_iter(noise(180_000, 1).iter().map(|byte| format!("{byte:02x}"))));
    home.put("hex.txt", &hex);
    let daemon = home.start(&format!("cache_size = \"1MiB\"\n{}", crate::SITE));
    let mut wire = daemon.wire();
    let loads = || {
        serde_json::from_str::<serde_json::Value>(&home.ringloop("status", &["--json"]).unwrap()).unwrap()["cache_loads"].as_u64().unwrap()
    };
    // Too large to hold, it takes one look-up for each request, and no more once compression has given up.
    eventually(|| {
        let before = loads();
        (0..20).for_each(|_| assert!(decoded(&wire.get("/hex.txt", &["Accept-Encoding: gzip"])) == hex));
        std::thread::sleep(std::time::Duration::from_millis(300));
        loads() == before + 20
    });
}
