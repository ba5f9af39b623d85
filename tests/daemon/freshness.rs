//! A change is seen by the very next request, on every worker.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Wire, eventually, noise, request};
use crate::{Daemon, Home};

/// Connections go to the workers in turn, so these reach both.
struct Readers([Wire; 4]);

impl Readers {
    fn of(daemon: &Daemon) -> Self {
        Self([(); 4].map(|()| daemon.wire()))
    }

    /// `None` is a 404.
    #[track_caller]
    fn see(&mut self, target: &str, expected: Option<&str>) {
        for wire in &mut self.0 {
            let reply = wire.get(target, &[]);
            assert_eq!((reply.status != 404).then(|| reply.ok()).as_deref(), expected);
        }
    }
}

#[test]
fn every_kind_of_change_is_seen_at_once() {
    let home = Home::new();
    let (daemon, path) = (home.serve(""), |name: &str| home.path(name));
    let mut readers = Readers::of(&daemon);
    let mut expect = |expected| readers.see("/a/b/file", expected);
    expect(None);
    let file = home.put("a/b/file", "created");
    expect(Some("created"));
    let mut open = fs::File::options().write(true).open(&file).unwrap();
    open.write_all(b"written").unwrap();
    expect(Some("written"));
    open.set_len(5).unwrap();
    expect(Some("writt"));
    fs::hard_link(&file, path("other-name")).unwrap();
    expect(Some("writt"));
    home.write("other-name", "by another name");
    expect(Some("by another name"));
    fs::rename(home.write("draft", "renamed over"), &file).unwrap();
    expect(Some("renamed over"));
    fs::rename(path("www/a"), path("www/old")).unwrap();
    expect(None);
    home.link("www/a", "old");
    expect(Some("renamed over"));
    home.put("new/b/file", "relinked");
    home.link("www/a", "new");
    expect(Some("relinked"));
    fs::remove_file(path("www/new/b/file")).unwrap();
    expect(None);

    // A directory that a shell is in is removed without an event of its own.
    let _held = fs::File::open(path("www/new/b")).unwrap();
    fs::remove_dir(path("www/new/b")).unwrap();
    home.put("new/b/file", "rebuilt");
    expect(Some("rebuilt"));
    fs::rename(path("www"), path("www-before")).unwrap();
    home.put("a/b/file", "another root");
    expect(Some("another root"));
}

#[test]
fn no_answer_is_older_than_its_request_while_others_ask_too() {
    let home = Home::new();
    let file = fs::File::options().write(true).open(home.put("counter", "00000000")).unwrap();
    let (daemon, finished) = (home.serve(""), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        for mut wire in Readers::of(&daemon).0 {
            let finished = &finished;
            scope.spawn(move || {
                (0..200_000)
                    .take_while(|_| !finished.load(std::sync::atomic::Ordering::Relaxed))
                    .for_each(|_| _ = wire.get("/counter", &[]))
            });
        }
        let mut readers = Readers::of(&daemon);
        for round in (1..300).map(|round| format!("{round:08}")) {
            file.write_all_at(round.as_bytes(), 0).unwrap();
            readers.see("/counter", Some(&round));
        }
        finished.store(true, std::sync::atomic::Ordering::Relaxed);
    });
}

#[test]
fn a_change_is_seen_even_if_its_event_was_lost() {
    let home = Home::new();
    let [noisy, other] =
        ["noisy", "other"].map(|name| fs::File::options().write(true).open(home.put(name, "old")).unwrap());
    home.put("quiet", "old");
    let daemon = home.serve("");
    ["/noisy", "/other", "/quiet"].iter().for_each(|target| _ = daemon.get(target));
    let queue: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    // In turns, since the kernel merges equal events.
    [&noisy, &other].iter().cycle().take(queue + 2).for_each(|file| file.write_all_at(b"x", 0).unwrap());
    home.put("quiet", "new");
    (0..20).for_each(|_| Readers::of(&daemon).see("/quiet", Some("new")));
}

const LARGE: usize = 24 << 20;

/// What a client gets of a large file that is changed once it has the head.
fn download(meddle: impl FnOnce(&Home, fs::File)) -> std::io::Result<Vec<u8>> {
    let home = Home::new();
    let file = fs::File::options().write(true).open(home.put("large", noise(LARGE, 1))).unwrap();
    crate::set_time(&home.path("www/large"), 1000);
    let daemon = home.serve("");
    let mut wire = daemon.wire();
    let head = wire.send(request("GET", "/large", &[])).head();
    meddle(&home, file);
    wire.body(&head)
}

#[test]
fn a_log_that_grows_or_a_file_that_is_replaced_is_downloaded_whole() {
    assert!(
        download(|_, file| file.write_all_at(b"more", LARGE as u64).unwrap()).unwrap() == noise(LARGE, 1)
    );
    assert!(
        download(|home, _| fs::rename(home.put("draft", "new"), home.path("www/large")).unwrap()).unwrap()
            == noise(LARGE, 1)
    );
}

#[test]
fn a_download_never_completes_as_a_mix_of_two_versions() {
    assert!(download(|_, file| file.write_all_at(b"patched", LARGE as u64 - 5000).unwrap()).is_err());
    assert!(download(|_, file| file.set_len(LARGE as u64 - 1).unwrap()).is_err());
    assert!(download(|home, _| _ = home.put("large", noise(LARGE + 1, 2))).is_err());
}

/// Whether a download completes that `meddle` disturbs, both as the first of its version, which is copied,
/// and as a later one, which is not.
fn completes(protocol: Protocol, meddle: impl Fn(&Path)) -> [bool; 2] {
    [false, true].map(|is_known| {
        let home = Home::over(protocol);
        let path = home.put("large", noise(LARGE, 1));
        crate::set_time(&path, 1000);
        let daemon = home.serve("");
        if is_known {
            daemon.send("HEAD", "/large", &[]);
        }
        let connection = protocol.connect(daemon.addresses[0]);
        let mut call = connection.begin("GET", "/large", &[]);
        call.head().unwrap();
        let start = call.read().unwrap().unwrap();
        meddle(&path);
        call.rest().map(|rest| assert!([start, rest].concat() == noise(LARGE, 1))).is_ok()
    })
}

fn write_at(path: &Path, offset: usize, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

over_each_protocol!(
    a_rewrite_that_keeps_the_size_and_the_date_cuts_a_download,
    growth_does_not_excuse_a_change_to_what_was_sent,
    a_download_outlives_a_new_name_or_new_rights,
);

fn a_rewrite_that_keeps_the_size_and_the_date_cuts_a_download(protocol: Protocol) {
    let rewrite = |path: &Path| {
        write_at(path, 4096, &noise(LARGE - 8192, 2));
        crate::set_time(path, 1000);
    };
    assert_eq!(completes(protocol, rewrite), [false; 2]);
}

fn growth_does_not_excuse_a_change_to_what_was_sent(protocol: Protocol) {
    let change_and_grow = |path: &Path| {
        write_at(path, LARGE, b"more");
        write_at(path, 0, b"changed");
        write_at(path, LARGE - 10_000, b"changed");
    };
    assert_eq!(completes(protocol, change_and_grow), [false; 2]);
}

fn a_download_outlives_a_new_name_or_new_rights(protocol: Protocol) {
    assert_eq!(completes(protocol, |path| fs::rename(path, path.with_extension("old")).unwrap()), [true; 2]);
    assert_eq!(completes(protocol, |path| crate::set_mode(path, 0o604)), [true; 2]);
}

#[test]
fn ranges_that_a_client_will_join_to_others_do_not_outlive_growth() {
    let home = Home::new();
    let daemon = home.serve("");
    let resumed = ["Range: bytes=100-", "If-Match: *"];
    for (number, headers) in [&["Range: bytes=0-99,200-"][..], &resumed].into_iter().enumerate() {
        let path = home.put(number.to_string(), noise(LARGE, 1));
        let mut wire = daemon.wire();
        let head = wire.send(request("GET", &format!("/{number}"), headers)).head();
        write_at(&path, LARGE, b"more");
        write_at(&path, 0, b"changed");
        write_at(&path, LARGE - 10_000, b"changed");
        assert!(head.status == 206 && wire.body(&head).is_err());
    }
}

#[test]
fn a_write_to_bytes_that_the_socket_still_holds_cuts_the_download() {
    let home = Home::new();
    let path = home.put("large", noise(LARGE, 1));
    let daemon = home.serve("");
    daemon.send("HEAD", "/large", &[]);
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    socket.connect(&daemon.addresses[0].into()).unwrap();
    let mut wire = Wire(std::io::BufReader::new(std::net::TcpStream::from(socket)));
    wire.send(request("GET", "/large", &[])).head();
    let mut body = vec![0; LARGE];
    let (most, last) = body.split_at_mut(LARGE - 200_000);
    wire.0.read_exact(most).unwrap();
    write_at(&path, LARGE - 1000, b"changed");
    assert!(wire.0.read_exact(last).is_err());
}

#[test]
#[ignore = "needs python3, and takes ten seconds"]
fn a_write_through_mmap_is_seen_within_ten_seconds_on_a_disk_and_in_memory() {
    let home = Home::new();
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    home.link("memory", memory.path());
    let script = "import mmap, sys\nmaps = [mmap.mmap(f.fileno(), 0) for f in (open(n, 'r+b') for n in sys.argv[1:])]\n\
                  for word in ('one', 'two'):\n for m in maps: m[:3] = word.encode()\n print(word, flush=True); input()";
    let names =
        ["www", "memory"].map(|root| [10, 1 << 20].map(|size| (format!("{root}/{size}"), size))).concat();
    let mut command = std::process::Command::new("python3");
    command.args(["-c", script]).args(names.iter().map(|(name, size)| home.write(name, vec![b' '; *size])));
    let mut writer = crate::support::child::Running::start(command);
    writer.says("one");
    let daemon = home.serve("[site.route.'/www']\ndir = 'www'\n[site.route.'/memory']\ndir = 'memory'");
    let mut wire = daemon.wire();
    let mut tags = Vec::new();
    for (name, _) in &names {
        eventually(|| {
            let loads = home.status()["cache_loads"].clone();
            assert!(wire.get(&format!("/{name}"), &[]).ok().starts_with("one"));
            home.status()["cache_loads"] == loads
        });
        tags.push(format!("If-None-Match: {}", wire.get(&format!("/{name}"), &[]).header("ETag")));
    }
    writer.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    writer.says("two");
    std::thread::sleep(std::time::Duration::from_secs(10));
    for ((name, _), tag) in names.iter().zip(&tags) {
        assert!(wire.get(&format!("/{name}"), &[tag]).ok().starts_with("two"), "{name}");
    }
}

#[test]
#[ignore = "needs root, to mount"]
fn a_mount_and_its_removal_are_seen_at_once() {
    let home = Home::new();
    home.put("a/file", "below");
    home.write("other/file", "mounted");
    let daemon = home.start_under(&["unshare", "--mount"], crate::SITE);
    let in_its_namespace = |command: &[&str]| {
        let mut nsenter = std::process::Command::new("nsenter");
        nsenter.args(["--mount", "--target", &daemon.process.child.id().to_string()]);
        crate::finish(nsenter.args(command)).unwrap();
    };
    let [other, point] = ["other", "www/a"].map(|name| home.path(name).display().to_string());
    let mut readers = Readers::of(&daemon);
    readers.see("/a/file", Some("below"));
    in_its_namespace(&["mount", "--bind", &other, &point]);
    readers.see("/a/file", Some("mounted"));
    in_its_namespace(&["umount", "--lazy", &point]);
    readers.see("/a/file", Some("below"));
}

#[test]
fn a_name_that_is_missed_once_takes_no_memory_and_is_found_as_soon_as_it_exists() {
    let home = Home::new();
    home.write("release/a", "a");
    home.link("current", "release");
    for (dir, name) in [("www", "www"), ("current", "release")] {
        let daemon = home.start(&crate::SITE.replace("www", dir));
        (0..200).for_each(|number| assert_eq!(daemon.get(&format!("/{number}/x")).status, 404));
        assert_eq!(home.status()["cache_bytes"], 0);
        for misses in 1..5 {
            (0..misses).for_each(|_| assert_eq!(daemon.get(&format!("/late-{misses}")).status, 404));
            home.write(format!("{name}/late-{misses}"), "here");
            assert_eq!(daemon.get(&format!("/late-{misses}")).ok(), "here");
        }
    }
}
