//! The file handler as a program mounts it. The daemon's tests cover what it serves.
#![cfg(feature = "handlers")]

use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::mpsc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use ringloop::handlers::files::{Cache, Directory, Files, Options};
use ringloop::http::{self, Limits};
use ringloop::{Builder, Loop};

use crate::Served;
use crate::support::{Wire, eventually, noise};

fn serve(root: &Path, cache: &Cache) -> Served {
    serve_with(root, Options::default(), cache)
}

fn serve_with(root: &Path, options: Options, cache: &Cache) -> Served {
    let directory = Directory::new(root, options).unwrap();
    let cache = cache.clone();
    Served::with(Builder::new(), Limits::default(), move |lp| Files::new(lp, &cache).into_handler(directory))
}

/// Writes a file with an old date, so that its entry does not lapse when it gains a `Last-Modified`.
fn put(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    let path = path.as_ref();
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
    std::fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
}

/// Whether a request is answered from memory.
fn is_hit(cache: &Cache, wire: &mut Wire, target: &str, headers: &[&str]) -> bool {
    let loads = cache.loads();
    assert_eq!(wire.get(target, headers).status, 200);
    cache.loads() == loads
}

/// All that a loop allocates in its life, in which it answers `rounds` rounds of requests.
fn allocations(root: &Path, rounds: usize) -> u64 {
    let (cache, directory) =
        (Cache::new(1 << 20).unwrap(), Directory::new(root, Options::default()).unwrap());
    let (sender, started) = mpsc::channel::<(_, ringloop::Remote)>();
    let client = std::thread::spawn(move || {
        let (address, remote) = started.recv().unwrap();
        let mut wire = Wire::connect(address);
        for _ in 0..rounds {
            let tag = format!("If-None-Match: {}", wire.get("/small.html", &[]).header("ETag"));
            assert_eq!(wire.get("/small.html", &[&tag]).status, 304);
            assert_eq!(wire.get("/a%20b/", &["Accept-Encoding: gzip, br"]).body.len(), 20_000);
        }
        remote.post(Loop::stop).unwrap();
    });
    let main = |lp: &mut Loop| {
        let server = http::create_server(Files::new(lp, &cache).into_handler(directory));
        sender.send((server.listen(lp, "127.0.0.1:0").unwrap().tcp().unwrap(), lp.remote())).unwrap();
    };
    let counted = allocation_counter::measure(|| ringloop::run(main).unwrap());
    client.join().unwrap();
    counted.count_total
}

#[test]
fn a_cached_get_allocates_nothing() {
    // Not under the shared temporary directory, whose events from other tests the loop would read.
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    put(root.path().join("small.html"), noise(1000, 1));
    put(root.path().join("a b/index.html"), noise(20_000, 2));
    let (few, many) = (allocations(root.path(), 10), allocations(root.path(), 1010));
    // What remains is by the clock: the date and the timeout sweep, once a second.
    assert!(many < few + 100, "3,000 more requests made {} more allocations", many - few);
}

#[test]
fn no_request_path_resolves_outside_the_root() {
    let top = tempfile::tempdir().unwrap();
    let (root, beside) = (top.path().join("root"), top.path().join("root-beside"));
    for (directory, text) in
        [(root.join("in"), "inside"), (beside.clone(), "secret"), (top.path().into(), "secret")]
    {
        std::fs::create_dir_all(&directory).unwrap();
        ["file", "index.html"].iter().for_each(|name| std::fs::write(directory.join(name), text).unwrap());
    }
    for (name, target) in [
        ("up", Path::new("..")),
        ("out", &beside),
        ("back", &root.join("in")),
        ("round", Path::new("../root/in")),
    ] {
        symlink(target, root.join(name)).unwrap();
    }
    let server = serve(&root, &Cache::new(1 << 20).unwrap());
    let (wire, served) = (std::cell::RefCell::new(server.wire()), std::cell::Cell::new(0));
    let segments = vec![
        "..",
        "%2e%2E",
        ".",
        "",
        "..%2f",
        "%5c..",
        "in",
        "up",
        "out",
        "back",
        "round",
        "root",
        "root-beside",
    ];
    let paths =
        (prop::collection::vec(prop::sample::select(segments), 0..5), prop::sample::select(vec!["file", ""]));
    let config =
        Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let check = |(segments, name): (Vec<&str>, &str)| {
        let reply = wire.borrow_mut().get(&format!("/{}/{name}", segments.join("/")), &[]);
        served.update(|count| count + usize::from(reply.status == 200));
        prop_assert!(matches!(reply.status, 400 | 404) || reply.text() == "inside", "{:?}", reply);
        Ok(())
    };
    TestRunner::new(config).run(&paths, check).unwrap();
    assert!(served.get() > 100);
}

#[test]
fn the_cache_keeps_to_its_size_and_a_scan_does_not_flush_what_is_hot() {
    let root = tempfile::tempdir().unwrap();
    let cache = Cache::new(2 << 20).unwrap();
    (0..200).for_each(|number| put(root.path().join(number.to_string()), noise(100_000, number)));
    let server = serve(root.path(), &cache);
    let mut wire = server.wire();
    for number in [0; 20].into_iter().chain(0..200).chain(0..200) {
        assert!(wire.get(&format!("/{number}"), &[]).body == noise(100_000, number));
        assert!(cache.size() <= 2 << 20);
    }
    // A file that has become popular gets in, and the one that was popular is still there.
    (0..70).for_each(|_| _ = wire.get("/150", &[]));
    eventually(|| is_hit(&cache, &mut wire, "/0", &[]) && is_hit(&cache, &mut wire, "/150", &[]));
}

#[test]
fn a_hot_script_gets_into_a_cache_full_of_small_files_and_a_crawl_leaves_it_there() {
    const GZIP: &[&str] = &["Accept-Encoding: gzip"];
    let root = tempfile::tempdir().unwrap();
    let cache = Cache::new(1 << 20).unwrap();
    (0..3000).for_each(|number| put(root.path().join(format!("{number}.png")), noise(200, number)));
    put(root.path().join("app.js"), String::from_iter((0..4000).map(|line| format!("call({line});\n"))));
    let server = serve(root.path(), &cache);
    let mut wire = server.wire();
    let crawl = |wire: &mut Wire, numbers: std::ops::Range<u32>| {
        for number in numbers.clone().chain(numbers) {
            wire.get(&format!("/{number}.png"), &[]).ok();
        }
    };
    crawl(&mut wire, 0..1000);
    assert!(cache.size() > 1_000_000);
    // It gets in by a job in the background, which a busy machine may be slow to run.
    let misses_at_rest = |_: &u32| {
        eventually(|| server.on_loop(|lp, _| lp.stats().jobs) == 0);
        !is_hit(&cache, &mut wire, "/app.js", GZIP)
    };
    let misses = (0..200).filter(misses_at_rest).count();
    assert!(misses < 50, "{misses} misses");
    crawl(&mut wire, 1000..3000);
    assert_eq!(wire.get("/app.js", GZIP).header("Content-Encoding"), "gzip");
    assert!(is_hit(&cache, &mut wire, "/app.js", GZIP));
}

#[test]
fn loops_and_names_share_one_copy_of_the_bytes() {
    let root = tempfile::tempdir().unwrap();
    let cache = Cache::new(64 << 20).unwrap();
    ["a", "b"].iter().for_each(|name| put(root.path().join(name), noise(1 << 20, 1)));
    for server in [serve(root.path(), &cache), serve(root.path(), &cache)] {
        for target in ["/a", "/b"] {
            eventually(|| is_hit(&cache, &mut server.wire(), target, &[]));
        }
    }
    assert_eq!(cache.size() >> 20, 1);
}

#[test]
fn a_root_that_is_missing_is_served_once_it_appears() {
    let top = tempfile::tempdir().unwrap();
    let server = serve(&top.path().join("late/root"), &Cache::new(1 << 20).unwrap());
    (0..4).for_each(|_| assert_eq!(server.wire().get("/a", &[]).status, 404));
    put(top.path().join("late/root/a"), "here");
    assert_eq!(server.wire().get("/a", &[]).ok(), "here");
}

/// Asks often enough for the answer to come by each way, from the first look-up to the cache.
#[track_caller]
fn assert_withheld(wire: &mut Wire, targets: &[&str]) {
    for target in targets {
        for _ in 0..4 {
            let reply = wire.get(target, &[]);
            assert!(reply.status == 404 && !reply.text().contains("secret"), "{target}: {reply:?}");
        }
    }
}

#[test]
fn a_private_place_has_no_spelling() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for name in
        ["members/a.txt", "members/index.html", "key.html", "key.html.gz", "404.html", "sub/index.html"]
    {
        put(path(name), "secret");
    }
    put(path("open.txt"), "open");
    symlink("members", path("latest")).unwrap();
    symlink("../open.txt", path("members/link")).unwrap();
    symlink("key.html", path("by-link")).unwrap();
    std::fs::hard_link(path("key.html"), path("by-inode")).unwrap();
    let mut options = Options::default();
    options.private = ["latest", "sub/../key.html", "404.html", "sub/index.html", "later"].map(path).into();
    options.list = true;
    options.extensionless = true;
    options.error_pages.insert(http::StatusCode::NOT_FOUND, "/404.html".into());
    let cache = Cache::new(1 << 20).unwrap();
    let server = serve_with(root.path(), options.clone(), &cache);
    let mut wire = server.wire();
    assert_withheld(
        &mut wire,
        &[
            "/members",
            "/members/",
            "/members/a.txt",
            "/latest/a.txt",
            "/key.html",
            "/key",
            "/by-link",
            "/by-inode",
            "/key.html.gz",
            "/members/link",
            "/sub/",
        ],
    );
    for _ in 0..4 {
        let listing: serde_json::Value = serde_json::from_str(&wire.get("/?format=json", &[]).ok()).unwrap();
        assert_eq!((&listing["total"], &listing["entries"][1]["name"]), (&2.into(), &"open.txt".into()));
        assert_eq!(wire.get("/open.txt", &[]).ok(), "open");
    }

    put(path("next"), "new secret");
    std::fs::rename(path("next"), path("key.html")).unwrap();
    std::fs::hard_link(path("key.html"), path("by-new-inode")).unwrap();
    put(path("later/a"), "secret");
    assert_withheld(&mut wire, &["/key.html", "/by-link", "/by-new-inode", "/later/a"]);

    // What is in the cache becomes private when the guarded link is repointed to it.
    put(path("next/a"), "open so far");
    eventually(|| is_hit(&cache, &mut wire, "/next/a", &[]));
    symlink("next", path("new-link")).unwrap();
    std::fs::rename(path("new-link"), path("latest")).unwrap();
    assert_withheld(&mut wire, &["/next/a"]);

    // To name it as the root is deliberate.
    assert_eq!(serve_with(&path("later"), options, &cache).wire().get("/a", &[]).ok(), "secret");
}

#[test]
fn a_root_inside_a_private_directory_opens_only_itself() {
    let top = tempfile::tempdir().unwrap();
    put(top.path().join("www/a"), "secret");
    put(top.path().join("www/pub/a"), "open");
    symlink("../a", top.path().join("www/pub/link")).unwrap();
    let mut options = Options::default();
    options.private = vec![top.path().join("www")];
    options.allow_links_to = vec![top.path().into()];
    let server = serve_with(&top.path().join("www/pub"), options, &Cache::new(1 << 20).unwrap());
    assert_eq!(server.wire().get("/a", &[]).ok(), "open");
    assert_withheld(&mut server.wire(), &["/link"]);
}

#[test]
fn a_private_directory_is_private_in_earlier_releases_too() {
    let top = tempfile::tempdir().unwrap();
    let path = |name: &str| top.path().join(name);
    put(path("1/members/a.pdf"), "secret");
    put(path("1/a.js"), "open");
    put(path("2/index.html"), "");
    symlink("1", path("current")).unwrap();
    let mut options = Options::default();
    options.private = vec![path("current/members")];
    options.keep_previous = std::time::Duration::from_secs(3600);
    let server = serve_with(&path("current"), options, &Cache::new(1 << 20).unwrap());
    let mut wire = server.wire();
    wire.get("/a.js", &[]).ok();
    symlink("2", path("next")).unwrap();
    std::fs::rename(path("next"), path("current")).unwrap();
    assert_eq!(wire.get("/a.js", &[]).ok(), "open");
    assert_withheld(&mut wire, &["/members/a.pdf"]);
}

#[test]
fn no_link_leads_to_a_hidden_name_unless_it_is_allowed_or_kubernetes_made_it() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    for name in [".env", ".git/config", ".well-known.html", ".pnpm/.npmrc"] {
        put(path(name), "secret");
    }
    put(path(".pnpm/a.js"), "allowed");
    put(path("..2027_01_05_10_00_00.1/page"), "projected");
    let links = [("env", ".env"), ("git", ".git"), ("modules", ".pnpm"), ("npmrc", ".pnpm/.npmrc")];
    for (name, target) in
        links.into_iter().chain([("..data", "..2027_01_05_10_00_00.1"), ("page", "..data/page")])
    {
        symlink(target, path(name)).unwrap();
    }
    let mut options = Options::default();
    options.allow_links_to = vec![path(".pnpm")];
    options.extensionless = true;
    options.list = true;
    let server = serve_with(root.path(), options, &Cache::new(1 << 20).unwrap());
    let mut wire = server.wire();
    assert_withheld(
        &mut wire,
        &["/env", "/git", "/git/", "/git/config", "/.well-known", "/npmrc", "/..data/page"],
    );
    assert_eq!([wire.get("/modules/a.js", &[]).ok(), wire.get("/page", &[]).ok()], ["allowed", "projected"]);
    assert!(wire.get("/?format=json", &[]).ok().contains("\"total\":2"));
}

#[test]
fn a_navigation_to_a_path_with_an_escaped_slash_gets_the_shell() {
    let root = tempfile::tempdir().unwrap();
    put(root.path().join("index.html"), "shell");
    put(root.path().join("a/b"), "file");
    let mut options = Options::default();
    options.spa = true;
    let server = serve_with(root.path(), options, &Cache::new(1 << 20).unwrap());
    assert_eq!(server.wire().get("/a%2Fb", &["Sec-Fetch-Dest: document"]).ok(), "shell");
    assert_eq!(server.wire().get("/a%2Fb", &[]).status, 400);
}
