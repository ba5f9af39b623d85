use std::io::{Read, Write};

use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Reply, eventually, noise};
use crate::{Daemon, Home, set_mode, set_time};

over_each_protocol!(each_form_has_its_own_length_and_tag_and_a_range_is_of_the_file,);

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

fn packed(coding: &str, plain: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packed = Vec::new();
    match coding {
        "br" => brotli::CompressorWriter::new(&mut packed, 4096, 4, 22).write_all(plain.as_ref()),
        "zstd" => zstd::stream::copy_encode(plain.as_ref(), &mut packed, 1),
        _ => {
            flate2::write::GzEncoder::new(&mut packed, flate2::Compression::fast()).write_all(plain.as_ref())
        }
    }
    .unwrap();
    packed
}

fn each_form_has_its_own_length_and_tag_and_a_range_is_of_the_file(protocol: Protocol) {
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
        let slice = daemon.get_with("/page.html", &[&accept, "Range: bytes=10-109"]);
        assert_eq!(
            (slice.header("Content-Range"), slice.header("Content-Encoding"), slice.text()),
            (format!("bytes 10-109/{}", page.len()), String::new(), page[10..110].into())
        );
        // A download of a coded form is not resumed with bytes of the plain one.
        let condition = format!("If-Range: {}", reply.header("ETag"));
        let resumed = daemon.get_with("/page.html", &[&accept, "Range: bytes=10-", &condition]);
        assert_eq!(resumed.status, if coding == "identity" { 206 } else { 200 });
    }
}

#[test]
fn the_smallest_acceptable_form_wins() {
    let home = Home::new();
    let tiny = noise(39, 1);
    home.put("tiny.js", &tiny);
    home.put("tiny.js.br", packed("br", &tiny));
    home.put("a.js", prose(300));
    let mut siblings = [("br", "br"), ("zstd", "zst"), ("gzip", "gz")].map(|(coding, suffix)| {
        let sibling = packed(coding, prose(300));
        home.put(format!("a.js.{suffix}"), &sibling);
        (sibling.len(), coding.to_owned())
    });
    siblings.sort();
    let daemon = home.serve("");
    let form = |target, codings: &str| {
        let reply = accepting(&daemon, target, codings);
        (reply.body.len(), reply.header("Content-Encoding"))
    };
    let [(_, small), (_, middle), (_, large)] = &siblings;
    assert_eq!(form("/tiny.js", "br"), (39, String::new()));
    assert_eq!(form("/tiny.js", "br, identity;q=0"), (packed("br", &tiny).len(), "br".into()));
    assert_eq!(form("/a.js", "gzip, br, zstd"), siblings[0]);
    assert_eq!(form("/a.js", &format!("{large}, {middle}")), siblings[1]);
    assert_eq!(form("/a.js", &format!("{large}, {small};q=0.5")), siblings[2]);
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
fn a_sibling_is_used_only_if_it_decodes_to_its_file_whatever_their_dates() {
    let home = Home::new();
    let page = prose(100);
    let mut refused = 0;
    let daemon = home.serve("");
    for (coding, suffix) in [("br", "br"), ("zstd", "zst"), ("gzip", "gz")] {
        let right = packed(coding, &page);
        let wrong = [
            packed(coding, page.replace("99", "98")),
            packed(coding, prose(99)),
            packed(coding, prose(101)),
            right[..right.len() - 5].to_vec(),
            Vec::new(),
            [&right[..], &packed(coding, "more")].concat(),
        ];
        for (number, sibling) in wrong.iter().enumerate() {
            set_time(&home.put(format!("{coding}-{number}.js"), &page), 1);
            home.put(format!("{coding}-{number}.js.{suffix}"), sibling);
            for _ in 0..3 {
                assert_eq!(decoded(&accepting(&daemon, &format!("/{coding}-{number}.js"), coding)), page);
            }
            refused += 1;
        }
        home.put(coding, &page);
        set_time(&home.put(format!("{coding}.{suffix}"), &right), 1);
        assert_eq!(accepting(&daemon, &format!("/{coding}"), coding).body, right);
    }
    assert_eq!(daemon.stop().matches("does not decode").count(), refused);
}

#[test]
fn a_large_sibling_is_used_once_it_has_been_compared_and_until_its_file_changes() {
    let home = Home::new();
    let line = prose(1);
    let page = line.repeat((9 << 20) / line.len());
    let sibling = packed("zstd", &page);
    home.put("large.txt", &page);
    home.put("large.txt.zst", &sibling);
    let daemon = home.serve("");
    assert!(accepting(&daemon, "/large.txt", "zstd").body == page.as_bytes());
    eventually(|| {
        daemon.send("HEAD", "/large.txt", &["Accept-Encoding: zstd"]).header("Content-Encoding") == "zstd"
    });
    assert!(accepting(&daemon, "/large.txt", "zstd").body == sibling);
    let edited = page.replacen("line", "LINE", 1);
    home.put("large.txt", &edited);
    for _ in 0..3 {
        assert!(decoded(&accepting(&daemon, "/large.txt", "zstd")) == edited);
    }
}

#[test]
fn a_log_that_keeps_growing_is_left_plain() {
    let home = Home::new();
    let mut log = std::fs::File::options().append(true).open(home.put("log.txt", prose(10_000))).unwrap();
    let daemon = home.serve("");
    let mut append_and_ask = |_| {
        log.write_all(b"one more line\n").unwrap();
        assert!(decoded(&accepting(&daemon, "/log.txt", "gzip")).ends_with("one more line\n"));
        std::thread::sleep(std::time::Duration::from_millis(30));
        accepting(&daemon, "/log.txt", "gzip");
    };
    let loads = || home.status()["cache_loads"].as_u64().unwrap();
    (0..5).for_each(&mut append_and_ask);
    let before = loads();
    (0..10).for_each(&mut append_and_ask);
    assert_eq!(loads() - before, 20, "only the requests themselves may cause work");
}

#[test]
fn siblings_that_come_go_or_cannot_be_read_are_noticed() {
    let home = Home::new();
    home.put("a.js", prose(100));
    let daemon = home.serve_unprivileged("");
    assert_eq!(decoded(&accepting(&daemon, "/a.js", "br")), prose(100));
    let sibling = home.put("a.js.br", packed("br", prose(100)));
    assert_eq!(accepting(&daemon, "/a.js", "br").body, packed("br", prose(100)));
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
