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
use crate::support::{Wire, noise};

fn serve(root: &Path, cache: &Cache) -> Served {
    let (directory, cache) = (Directory::new(root, Options::default()).unwrap(), cache.clone());
    Served::with(Builder::new(), Limits::default(), move |lp| Files::new(lp, &cache).into_handler(directory))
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
    std::fs::create_dir(root.path().join("a b")).unwrap();
    std::fs::write(root.path().join("small.html"), noise(1000, 1)).unwrap();
    std::fs::write(root.path().join("a b/index.html"), noise(20_000, 2)).unwrap();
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
    let (root, cache) = (tempfile::tempdir().unwrap(), Cache::new(2 << 20).unwrap());
    (0..200).for_each(|number| {
        std::fs::write(root.path().join(number.to_string()), noise(100_000, number)).unwrap()
    });
    let server = serve(root.path(), &cache);
    let mut wire = server.wire();
    for number in [0; 20].into_iter().chain(0..200).chain(0..200) {
        assert!(wire.get(&format!("/{number}"), &[]).body == noise(100_000, number));
        assert!(cache.size() <= 2 << 20);
    }
    // A file that has become popular gets in, and the one that was popular is still there.
    (0..70).for_each(|_| _ = wire.get("/150", &[]));
    let loads = cache.loads();
    ["/0", "/150"].iter().for_each(|path| _ = wire.get(path, &[]));
    assert_eq!(cache.loads(), loads);
}

#[test]
fn loops_and_names_share_one_copy_of_the_bytes() {
    let (root, cache) = (tempfile::tempdir().unwrap(), Cache::new(64 << 20).unwrap());
    ["a", "b"].iter().for_each(|name| std::fs::write(root.path().join(name), noise(1 << 20, 1)).unwrap());
    for server in [serve(root.path(), &cache), serve(root.path(), &cache)] {
        ["/a", "/b"].iter().for_each(|path| assert_eq!(server.wire().get(path, &[]).body.len(), 1 << 20));
    }
    assert_eq!(cache.size() >> 20, 1);
}
