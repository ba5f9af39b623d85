//! The upload store.

use std::io::{BufRead, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Reply, Wire, eventually, noise, request};
use crate::{Daemon, Home, finish};

pub const OPEN: &str = "write = \"anyone\"\n";
/// Of `hello`.
const DIGEST: &str = "Content-Digest: sha-256=:LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=:";

/// Has the directory `store` at `/s`.
pub fn serve(home: &Home, settings: &str) -> Daemon {
    std::fs::create_dir_all(home.path("store")).unwrap();
    home.serve(&format!("[site.route.\"/s\"]\nstore = \"store\"\n{settings}"))
}

pub fn put(daemon: &Daemon, name: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Reply {
    daemon.protocol.send(daemon.addresses[0], "PUT", &format!("/s/{name}"), headers, body.as_ref()).unwrap()
}

/// Has sent the head of an upload, and has the first answer to it.
fn offer(daemon: &Daemon, name: &str, length: usize) -> (Wire, u16) {
    let mut wire = daemon.wire();
    wire.send(request(
        "PUT",
        &format!("/s/{name}"),
        &["Expect: 100-continue", &format!("Content-Length: {length}")],
    ));
    let status = wire.head().status;
    (wire, status)
}

/// Every file in the store, drafts too.
pub fn files(home: &Home) -> Vec<String> {
    fn below(directory: &Path) -> Vec<String> {
        let entries = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
        entries
            .flat_map(|path| if path.is_dir() { below(&path) } else { vec![path.display().to_string()] })
            .collect()
    }
    let mut names = Vec::from_iter(
        below(&home.path("store")).iter().map(|path| path.split_once("/store/").unwrap().1.to_owned()),
    );
    names.sort();
    names
}

over_each_protocol!(files_are_put_read_replaced_and_deleted);

fn files_are_put_read_replaced_and_deleted(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = serve(&home, OPEN);
    assert_eq!(daemon.get("/s/ac/%C3%A9%20b").status, 404);
    for (round, size) in [5, 0, 70_000, 9 << 20].into_iter().enumerate() {
        let body = noise(size, 1);
        let stored = put(&daemon, "ac/%C3%A9%20b", &[], &body);
        assert_eq!(stored.status, if round == 0 { 201 } else { 204 });
        assert!(
            daemon.get("/s/ac/%C3%A9%20b").body == body
                && std::fs::read(home.path("store/ac/é b")).unwrap() == body
        );
        eventually(|| daemon.send("HEAD", "/s/ac/%C3%A9%20b", &[]).header("ETag") == stored.header("ETag"));
    }
    let statuses = ["/s/ac", "/s/ac/%C3%A9%20b/", "/s/ac/%C3%A9%20b", "/s/ac/%C3%A9%20b", "/s/ac/", "/s"]
        .map(|target| daemon.send("DELETE", target, &[]).status);
    assert_eq!((statuses, files(&home).len()), ([409, 404, 204, 404, 204, 403], 0));
}

#[test]
fn what_sccache_asks_for_is_there() {
    let home = Home::new();
    let daemon = serve(&home, OPEN);
    assert_eq!(
        ["/s/a/b/", "/s/a/b", "/s"].map(|target| daemon.send("MKCOL", target, &[]).status),
        [201, 405, 405]
    );
    assert_eq!(
        [put(&daemon, ".sccache_check", &[], "hello").status, put(&daemon, "a/<&>", &[], "").status],
        [201, 201]
    );
    assert_eq!(daemon.get("/s/.sccache_check").ok(), "hello");
    let find = |target| daemon.send("PROPFIND", target, &["Depth: 0"]);
    let (directory, file) = (find("/s/a/"), find("/s/a/<&>").text());
    assert!(
        directory.status == 207
            && directory.text().contains("<D:href>/s/a/</D:href>")
            && directory.text().contains("<D:collection/>")
    );
    assert!(
        file.contains("<D:getlastmodified>")
            && file.contains("/s/a/&#60;&#38;&#62;")
            && !file.contains("collection"),
        "{file}"
    );
    assert_eq!(
        [find("/s").status, find("/s/none").status, daemon.send("PROPFIND", "/s/", &[]).status],
        [207, 404, 403]
    );
    let deep = |target| daemon.send("PROPFIND", target, &["Depth: 1"]).status;
    assert_eq!(["/s/.sccache_check", "/s/none", "/s/a"].map(deep), [207, 404, 403]);
}

#[test]
fn writers_need_a_token_and_readers_can() {
    let home = Home::new();
    home.write("writers", "\u{feff}# CI\r\nsecret \r\n");
    home.write("readers", "reader");
    let daemon = serve(&home, "write = { tokens_file = \"writers\" }\nread = { tokens_file = \"readers\" }");
    let credentials =
        ["Bearer secret", "Basic dXNlcjpzZWNyZXQ=", "Bearer reader", "Bearer secre", "Bearer # CI", "Bearer"];
    let statuses = credentials.map(|given| {
        let header = format!("Authorization: {given}");
        (put(&daemon, "a", &[&header], "a").status, daemon.get_with("/s/a", &[&header]).status)
    });
    assert_eq!(statuses, [(201, 200), (204, 200), (401, 200), (401, 401), (401, 401), (401, 401)]);
    assert_eq!(
        [
            offer(&daemon, "a", 1).1,
            daemon.send("DELETE", "/s/a", &[]).status,
            daemon.send("PROPFIND", "/s/a", &["Depth: 0"]).status
        ],
        [401; 3]
    );
    home.write("writers", "another");
    eventually(|| put(&daemon, "a", &["Authorization: Bearer secret"], "a").status == 401);
}

#[test]
fn of_racing_conditional_writers_exactly_one_wins() {
    let home = Home::new();
    let daemon = serve(&home, OPEN);
    let (address, mut condition) = (daemon.addresses[0], "If-None-Match: *".to_owned());
    assert_eq!(put(&daemon, "a", &["If-Match: *"], "a").status, 412);
    for round in 0..20 {
        let race = |racer: usize| {
            Protocol::Plain
                .send(address, "PUT", "/s/a", &[&condition], format!("{round} {racer}").as_bytes())
                .unwrap()
        };
        let replies = std::thread::scope(|scope| {
            [0, 1, 2, 3, 4, 5]
                .map(|racer| scope.spawn(move || race(racer)))
                .map(|racer| racer.join().unwrap())
        });
        let winners = Vec::from_iter((0..6).filter(|&racer| replies[racer].status != 412));
        let current = daemon.get("/s/a");
        assert_eq!((winners.len(), current.ok()), (1, format!("{round} {}", winners[0])));
        condition = format!("If-Match: {}", current.header("ETag"));
    }
    assert_eq!(
        ["If-Match: \"other\"", &condition]
            .map(|condition| daemon.send("DELETE", "/s/a", &[condition]).status),
        [412, 204]
    );
    assert!(files(&home).is_empty());
}

#[test]
fn a_digest_is_checked_in_the_head_or_the_trailers() {
    let home = Home::new();
    let daemon = serve(&home, OPEN);
    for (header, body) in [
        (DIGEST, "hullo"),
        ("Content-Digest: md5=:AAAA:", "hello"),
        ("Content-Digest: sha-256=AAAA", "hello"),
    ] {
        assert_eq!(put(&daemon, "a", &[header], body).status, 400, "{header}");
    }
    let trailed = |body: &str| {
        let head = request("PUT", "/s/a", &["Transfer-Encoding: chunked", "Trailer: Content-Digest"]);
        daemon.wire().send(format!("{head}5\r\n{body}\r\n0\r\n{DIGEST}\r\n\r\n")).reply().status
    };
    assert_eq!(put(&daemon, "a", &["Trailer: Content-Digest"], "hello").status, 400);
    assert_eq!((trailed("hullo"), files(&home).len()), (400, 0));
    assert_eq!([trailed("hello"), put(&daemon, "a", &[DIGEST], "hello").status], [201, 204]);
}

#[test]
fn sizes_are_refused_before_the_body_and_nothing_is_deleted_unasked() {
    let home = Home::new();
    home.write("store/old", [0; 50]);
    let daemon = serve(&home, &format!("{OPEN}max_file = 100\nmax_size = 250"));
    assert_eq!([offer(&daemon, "a", 101).1, put(&daemon, "a", &[], [0; 100]).status], [413, 201]);
    let chunked =
        request("PUT", "/s/b", &["Transfer-Encoding: chunked"]) + "65\r\n" + &"x".repeat(101) + "\r\n";
    assert_eq!(daemon.wire().send(chunked).reply().status, 413);
    let (mut pending, invited) = offer(&daemon, "b", 100);
    assert_eq!([invited, offer(&daemon, "c", 1).1], [100, 507]);
    assert_eq!([pending.send([0; 100]).reply().status, put(&daemon, "c", &[], "c").status], [201, 507]);
    assert_eq!(
        (put(&daemon, "a", &[], [1; 100]).status, files(&home)),
        (204, vec!["a".into(), "b".into(), "old".into()])
    );
    std::fs::remove_file(home.path("store/old")).unwrap();
    eventually(|| put(&daemon, "c", &[], [0; 50]).status == 201);
}

#[test]
fn eviction_takes_the_least_recently_used_and_only_for_a_whole_upload() {
    const UNIT: usize = 16 << 10;
    let home = Home::new();
    let daemon = serve(&home, &format!("{OPEN}max_size = {}\nevict = true", 13 * UNIT));
    let put = |name, units| put(&daemon, name, &[], noise(units * UNIT, 1)).status;
    assert_eq!(["a", "b", "c"].map(|name| put(name, 4)), [201; 3]);
    daemon.get("/s/a").ok();
    offer(&daemon, "dropped", 12 * UNIT).0.send("some");
    eventually(|| files(&home) == ["a", "b", "c"]);
    assert_eq!([put("d", 6), offer(&daemon, "e", 14 * UNIT).1], [201, 413]);
    assert_eq!(files(&home), ["a", "d"]);
    // One that has been deleted by hand costs no other its place.
    std::fs::remove_file(home.path("store/a")).unwrap();
    assert_eq!((put("e/f/g", 6), files(&home)), (201, vec!["d".into(), "e/f/g".into()]));
    assert!(put("h", 12) == 201 && !home.path("store/e").exists());
}

#[test]
fn an_evicting_store_counts_the_blocks_of_small_files() {
    let home = Home::new();
    let daemon = serve(&home, &format!("{OPEN}max_size = \"64 KiB\"\nevict = true\nsync = false"));
    (0..200).for_each(|name| assert_eq!(put(&daemon, &name.to_string(), &[], noise(140, name)).status, 201));
    let blocks = |name: &String| home.path("store").join(name).metadata().unwrap().blocks();
    assert!(
        files(&home).iter().map(blocks).sum::<u64>() * 512 <= 64 << 10
            && files(&home).contains(&"199".into())
    );
}

#[test]
fn a_much_read_bazel_action_does_not_outlive_its_blobs() {
    let home = Home::new();
    let daemon = serve(&home, &format!("{OPEN}max_size = \"200 KiB\"\nevict = true"));
    for name in ["cas/blob", "ac/action", "cas/read", "cas/1", "cas/2", "cas/3", "cas/4"] {
        assert_eq!(put(&daemon, name, &[], noise(40 << 10, 1)).status, 201);
        daemon.get("/s/ac/action");
        daemon.get("/s/cas/read");
    }
    assert_eq!(files(&home), ["cas/2", "cas/3", "cas/4", "cas/read"]);
}

#[test]
fn empty_files_and_directories_count_too() {
    for (evict, status) in [(false, 507), (true, 201)] {
        let home = Home::new();
        (0..4094).for_each(|name| _ = home.write(format!("store/{name}"), ""));
        let daemon = serve(&home, &format!("{OPEN}max_size = \"1 MiB\"\nevict = {evict}"));
        assert_eq!([put(&daemon, "a/b", &[], "").status, put(&daemon, "c", &[], "").status], [201, status]);
        assert_eq!(
            (daemon.send("MKCOL", "/s/d", &[]).status, files(&home).len()),
            (status, 4095 - usize::from(evict))
        );
    }
}

#[test]
fn changes_that_are_made_while_a_large_store_is_counted_count_once() {
    const FILES: usize = 30_000;
    let home = Home::new();
    let seed = home.write("store/0", [0; 1000]);
    (1..FILES).for_each(|name| std::fs::hard_link(&seed, home.path(format!("store/{name}"))).unwrap());
    let daemon = serve(&home, &format!("{OPEN}max_size = {}\nsync = false", 1000 * FILES + 500));
    for name in 0..50 {
        assert_eq!(daemon.send("DELETE", &format!("/s/{name}"), &[]).status, 204);
        assert_eq!(put(&daemon, &format!("new-{name}"), &[], [0; 1000]).status, 201);
    }
    eventually(|| offer(&daemon, "probe", 1000).1 == 507);
    eventually(|| offer(&daemon, "probe", 500).1 == 100);
    assert_eq!(offer(&daemon, "probe", 501).1, 507);
}

#[test]
fn what_is_cached_of_a_store_lasts_through_a_reload() {
    let home = Home::new();
    crate::set_time(&home.write("store/a", "stored"), 1000);
    let daemon = serve(&home, OPEN);
    (0..8).for_each(|_| _ = daemon.get("/s/a").ok());
    let bytes = home.status()["cache_bytes"].clone();
    home.ringloop("reload", &[]).unwrap();
    (0..8).for_each(|_| _ = daemon.get("/s/a").ok());
    assert!(bytes != 0 && home.status()["cache_bytes"] == bytes);
}

#[test]
fn an_upload_past_the_limit_on_file_sizes_is_a_413_and_the_next_is_stored() {
    let home = Home::new();
    std::fs::create_dir(home.path("store")).unwrap();
    let config = format!("{}[site.route.'/s']\nstore = 'store'\n{OPEN}", crate::SITE);
    let daemon =
        home.start_under(&["sh", "-c", "trap '' XFSZ && ulimit -f 40 && exec \"$0\" \"$@\""], &config);
    assert_eq!(
        [put(&daemon, "a", &[], noise(60_000, 1)).status, put(&daemon, "b", &[], "b").status],
        [413, 201]
    );
    assert!(files(&home) == ["b"] && daemon.stop().contains("RLIMIT_FSIZE"));
}

#[test]
fn a_dropped_upload_is_never_seen_and_leaves_nothing() {
    let home = Home::new();
    home.write("store/a", "old");
    let daemon = serve(&home, OPEN);
    let uploads = ["a", "new/b"].map(|name| {
        let (mut wire, _) = offer(&daemon, name, 2_000_000);
        wire.send(noise(1_000_000, 1));
        wire
    });
    let drafts = Vec::from_iter(files(&home).into_iter().filter(|name| name != "a"));
    assert_eq!(
        (drafts.len(), daemon.get("/s/a").ok(), daemon.get("/s/new/b").status),
        (2, "old".into(), 404)
    );
    assert_eq!(
        [daemon.get(&format!("/s/{}", drafts[0])).status, put(&daemon, &drafts[0], &[], "x").status],
        [404, 403]
    );
    // Neither a check nor a second server may take them for leftovers.
    home.ringloop("check", &[]).unwrap();
    let mut second = home.command("run");
    second.env("RUNTIME_DIRECTORY", home.path("second"));
    drop(Daemon::new(crate::Running::start(second)));
    assert_eq!(files(&home).len(), 3);
    drop(uploads);
    eventually(|| files(&home) == ["a"]);
    assert!(daemon.get("/s/a").ok() == "old" && !home.path("store/new").exists());
}

#[test]
fn no_path_leads_out_of_the_store_or_through_a_file() {
    let home = Home::new();
    let outside = home.write("outside/kept", "kept");
    home.write("store/file", "file");
    symlink(home.path("outside"), home.path("store/out")).unwrap();
    symlink(&outside, home.path("store/link")).unwrap();
    let daemon = serve(&home, OPEN);
    let (long, longest, deep) = ("x".repeat(256), "x".repeat(255), "d/".repeat(64) + "x");
    let cases = [
        ("out/kept", 409),
        ("out/new/a", 409),
        ("link", 409),
        ("file/a", 409),
        ("a/", 409),
        ("", 409),
        ("..%2Foutside/a", 400),
        ("../../a", 400),
        ("../a", 405),
        (&long, 414),
        (&deep, 414),
        (&longest, 201),
        (&deep[2..], 201),
    ];
    cases
        .iter()
        .for_each(|(name, status)| assert_eq!(put(&daemon, name, &[], "x").status, *status, "{name}"));
    assert_eq!([daemon.send("DELETE", "/s/out/kept", &[]).status, daemon.get("/s/link").status], [404, 404]);
    assert_eq!(
        [
            put(&daemon, "a", &["Content-Range: bytes 0-0/2"], "x").status,
            put(&daemon, "a", &["Content-Encoding: gzip"], "x").status
        ],
        [400, 415]
    );
    assert_eq!(
        (std::fs::read_to_string(outside).unwrap(), home.path("outside").read_dir().unwrap().count()),
        ("kept".into(), 1)
    );
}

#[test]
fn an_upload_cannot_act_as_a_page_or_as_another_file() {
    let home = Home::new();
    let daemon = serve(&home, OPEN);
    for (name, media_type) in [
        ("a.HTML", "text/plain"),
        ("a.js", "text/plain"),
        ("a.jsm", "text/plain"),
        ("a.xht", "text/plain"),
        ("a.svg", "image/svg"),
    ] {
        put(&daemon, name, &[], "<script>".repeat(100));
        put(&daemon, &format!("{name}.gz"), &[], "other");
        let reply = daemon.get_with(&format!("/s/{name}"), &["Accept-Encoding: gzip"]);
        assert!(reply.header("Content-Type").starts_with(media_type) && reply.body.len() == 800);
        assert_eq!(
            [reply.header("Content-Security-Policy"), reply.header("X-Content-Type-Options")],
            ["sandbox", "nosniff"]
        );
    }
}

#[test]
#[ignore = "needs its temporary directory on a disk"]
fn a_large_upload_is_not_left_in_the_page_cache() {
    let read_from_disk = || {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")).unwrap().parse::<usize>().unwrap()
    };
    let (home, body) = (Home::new(), noise(1 << 20, 1).repeat(256));
    assert_eq!(put(&serve(&home, OPEN), "a", &[], &body).status, 201);
    let before = read_from_disk();
    assert!(std::fs::read(home.path("store/a")).unwrap() == body);
    assert!(read_from_disk() - before > body.len() / 2);
}

/// A filesystem of 1 MiB at `store`.
struct SmallDisk(std::path::PathBuf);

impl SmallDisk {
    fn new(home: &Home) -> Self {
        let disk = Self(home.path("store"));
        std::fs::create_dir(&disk.0).unwrap();
        finish(Command::new("mount").args(["-t", "tmpfs", "-o", "size=1m", "none"]).arg(&disk.0)).unwrap();
        disk
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root, for a small filesystem"]
fn an_evicting_store_makes_room_on_a_full_disk_for_what_can_fit() {
    let home = Home::new();
    let _disk = SmallDisk::new(&home);
    let daemon = serve(&home, &format!("{OPEN}max_size = \"1 GiB\"\nevict = true"));
    (0..9)
        .for_each(|name| assert_eq!(put(&daemon, &name.to_string(), &[], noise(300_000, name)).status, 201));
    assert!(files(&home) == ["6", "7", "8"] && daemon.get("/s/8").body == noise(300_000, 8));
    assert_eq!(put(&daemon, "huge", &[], noise(1_200_000, 1)).status, 507);
    assert_eq!(files(&home), ["6", "7", "8"]);
}

#[test]
#[ignore = "needs root, for a small filesystem"]
fn a_full_disk_is_a_507_that_harms_nothing_and_passes() {
    let home = Home::new();
    let _disk = SmallDisk::new(&home);
    let daemon = serve(&home, OPEN);
    assert_eq!(put(&daemon, "a", &[], noise(600_000, 1)).status, 201);
    (0..3).for_each(|_| assert_eq!(put(&daemon, "a", &[], noise(600_000, 2)).status, 507));
    assert!(files(&home) == ["a"] && daemon.get("/s/a").body == noise(600_000, 1));
    assert_eq!(put(&daemon, "b", &[], noise(300_000, 3)).status, 201);
    assert_eq!(daemon.stop().matches("No space left").count(), 1);
}

fn survives_kills(rounds: u64) {
    let content = |version: u64| {
        [&version.to_le_bytes()[..], &noise([900, 80_000, 3_000_000][version as usize % 3], version)].concat()
    };
    let (home, mut acknowledged, mut left_over) = (Home::new(), [0; 4], 0);
    for round in 0..=rounds {
        let daemon = serve(&home, OPEN);
        assert!(files(&home).iter().all(|name| name.len() == 1), "{:?}", files(&home));
        for (name, &acknowledged) in acknowledged.iter().enumerate() {
            let stored = std::fs::read(home.path(format!("store/{name}"))).unwrap_or(content(0));
            let version = u64::from_le_bytes(*stored.first_chunk().unwrap());
            assert!(stored == content(version) && version >= acknowledged, "round {round}, file {name}");
        }
        std::thread::scope(|scope| {
            for (name, acknowledged) in acknowledged.iter_mut().enumerate() {
                let mut wire = daemon.wire();
                scope.spawn(move || {
                    for version in (round + 1) * 1000 + name as u64.. {
                        let (body, mut answer) = (content(version), String::new());
                        let head = request(
                            "PUT",
                            &format!("/s/{name}"),
                            &[&format!("Content-Length: {}", body.len())],
                        );
                        let sent = wire.0.get_mut().write_all(&[head.as_bytes(), &body].concat());
                        while sent.is_ok()
                            && !answer.ends_with("\r\n\r\n")
                            && wire.0.read_line(&mut answer).is_ok_and(|count| count > 0)
                        {
                        }
                        if answer.starts_with("HTTP/1.1 20") { *acknowledged = version } else { return }
                    }
                });
            }
            std::thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(round).u64(5..150)));
            drop(daemon);
        });
        left_over += files(&home).iter().filter(|name| name.len() > 1).count();
    }
    println!("{left_over} drafts were left by {rounds} kills, and cleared");
    assert!(left_over > 0 && acknowledged.iter().any(|&version| version > 0), "the kills missed the uploads");
}

#[test]
fn a_kill_loses_no_acknowledged_file_and_its_leftovers_are_cleared() {
    survives_kills(15);
}

#[test]
#[ignore = "takes half a minute"]
fn nor_do_two_hundred() {
    survives_kills(200);
}
