//! A change is seen by the very next request, on every worker.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;

use crate::support::{Wire, noise, request};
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

#[test]
#[ignore = "needs python3, and takes ten seconds"]
fn a_write_through_mmap_is_seen_by_the_background_check() {
    let home = Home::new();
    let script = "import mmap, sys\nf = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0)\n\
                  m[:] = b'one'; print('one', flush=True); input(); m[:] = b'two'; print('two', flush=True); input()";
    let mut command = std::process::Command::new("python3");
    command.args(["-c", script]).arg(home.put("mapped", "old"));
    let (mut writer, daemon) = (crate::support::child::Running::start(command), home.serve(""));
    writer.says("one");
    let mut wire = daemon.wire();
    assert_eq!(wire.get("/mapped", &[]).ok(), "one");
    writer.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    writer.says("two");
    crate::support::eventually(|| wire.get("/mapped", &[]).ok() == "two");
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
