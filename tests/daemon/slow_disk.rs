//! The promise, on a FUSE mount that answers only when the test lets it.

use std::ffi::OsStr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use fuser::{
    FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner, OpenFlags,
    ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, Request,
};

use crate::support::client::{Connection, Windows};
use crate::support::protocols::{Protocol, over_all_at_once};
use crate::support::{eventually, request};
use crate::{Home, SITE};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    LookUp,
    Open,
    Read,
    Close,
}

#[derive(Default)]
struct State {
    hangs_at: Option<Step>,
    held: Vec<Box<dyn FnOnce() + Send>>,
    /// The kernel is told not to ask again, so that this process can end with files open on it.
    refuses_flush: bool,
    /// Every byte of every file, and its time.
    version: u8,
}

/// Each name that is a number is a file of that many bytes.
#[derive(Clone, Default)]
struct Disk(Arc<Mutex<State>>);

impl Disk {
    fn answer(&self, step: Step, reply: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock().unwrap();
        if state.hangs_at == Some(step) { state.held.push(Box::new(reply)) } else { reply() }
    }

    fn hang_at(&self, step: Option<Step>) {
        let mut state = self.0.lock().unwrap();
        state.hangs_at = step;
        state.held.drain(..).for_each(|reply| reply());
    }

    fn await_victim(&self) {
        eventually(|| !self.0.lock().unwrap().held.is_empty());
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(self.0.lock().unwrap().version.into());
        let kind = if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile };
        let (uid, gid, rdev, blksize, flags, blocks) = Default::default();
        let (atime, mtime, ctime, crtime) = (time, time, time, time);
        FileAttr {
            ino,
            size: ino.0,
            blocks,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm: 0o755,
            nlink: 1,
            uid,
            gid,
            rdev,
            blksize,
            flags,
        }
    }
}

impl Filesystem for Disk {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let Ok(size) = name.to_string_lossy().parse() else { return reply.error(fuser::Errno::ENOENT) };
        let attributes = self.attributes(INodeNo(size));
        self.answer(Step::LookUp, move || reply.entry(&Duration::ZERO, &attributes, Generation(0)));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&Duration::ZERO, &self.attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.answer(Step::Open, || reply.opened(FileHandle(0), FopenFlags::empty()));
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let bytes =
            vec![self.0.lock().unwrap().version; ino.0.saturating_sub(offset).min(size.into()) as usize];
        self.answer(Step::Read, move || reply.data(&bytes));
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.answer(Step::Open, || reply.opened(FileHandle(0), FopenFlags::empty()));
    }

    fn readdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: u64, reply: fuser::ReplyDirectory) {
        reply.ok();
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        let refuses = self.0.lock().unwrap().refuses_flush;
        self.answer(
            Step::Close,
            move || if refuses { reply.error(fuser::Errno::ENOSYS) } else { reply.ok() },
        );
    }
}

/// It must be dropped before the daemon, which cannot die while it waits for an answer.
struct Mounted(Disk, #[expect(dead_code, reason = "it unmounts")] fuser::BackgroundSession);

impl Mounted {
    /// Under a running server, which must notice the new mount.
    fn at(home: &Home) -> Self {
        home.link("www/link", "slow");
        Self::named(home, "slow")
    }

    fn named(home: &Home, name: &str) -> Self {
        let (disk, path) = (Disk::default(), home.path("www").join(name));
        std::fs::create_dir(&path).unwrap();
        Self(disk.clone(), fuser::spawn_mount(disk, path, &fuser::Config::default()).unwrap())
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        self.0.hang_at(None);
    }
}

#[test]
#[ignore = "needs root, for FUSE"]
fn a_hung_disk_holds_up_only_the_requests_that_need_it() {
    Protocol::ALL.into_iter().for_each(holds_up_only_the_requests_that_need_it);
}

fn holds_up_only_the_requests_that_need_it(protocol: Protocol) {
    let home = Home::over(protocol);
    home.put("hot", "hot");
    let daemon = home.serve("");
    let mount = Mounted::at(&home);
    // Handshakes are slow in a debug build, and the threads are the same for every protocol.
    let victim_count = if protocol == Protocol::Plain { 600 } else { 80 };
    for (round, step) in [Step::LookUp, Step::Open, Step::Read, Step::Close].into_iter().enumerate() {
        mount.0.hang_at(Some(step));
        // More than the workers have threads, half of them by way of a link, and some too large to cache.
        let ask = |number: usize| {
            let size = 1000 * round + number + if number % 100 == 2 { 9 << 20 } else { 2 };
            let target = format!("/{}/{size}", ["slow", "link"][number / 2 % 2]);
            (size, protocol.connect(daemon.addresses[0]).begin("GET", &target, &[]))
        };
        let victims = Vec::from_iter((0..victim_count).map(ask));
        mount.0.await_victim();
        for number in 0..victim_count / 12 {
            home.put(format!("cold-{round}-{number}"), "cold");
            assert_eq!(
                [daemon.get("/hot").ok(), daemon.get(&format!("/cold-{round}-{number}")).ok()],
                ["hot", "cold"],
                "{step:?}"
            );
        }
        mount.0.hang_at(None);
        for (size, mut call) in victims {
            assert_eq!(call.reply().unwrap().body.len(), size);
        }
    }
    assert!(home.ringloop("status", &[]).unwrap().contains("with 0 stalls"));
}

#[test]
#[ignore = "needs root, for FUSE"]
fn a_request_to_a_hung_disk_times_out_and_a_stop_keeps_its_deadline() {
    over_all_at_once(|protocol| {
        let home = Home::over(protocol);
        let limits = "limits = { response_timeout = \"200ms\", stop_timeout = \"200ms\" }";
        let daemon = home.start(&format!("access_log = \"log\"\n{limits}\n{SITE}"));
        let mount = Mounted::at(&home);
        mount.0.hang_at(Some(Step::Open));
        assert_eq!(daemon.get("/slow/10").status, 504);
        daemon.process.signal(nix::sys::signal::SIGTERM);
        eventually(|| {
            std::net::TcpStream::connect(daemon.addresses[0]).is_err()
                && home.path("run").read_dir().unwrap().count() == 0
        });
        assert!(std::fs::read_to_string(home.path("log")).unwrap().contains("\" 504 "));
    });
}

#[test]
#[ignore = "needs root, for FUSE"]
fn a_download_whose_disk_hangs_is_cut() {
    over_all_at_once(|protocol| {
        let home = Home::over(protocol);
        let daemon = home.start(&format!("limits.response_timeout = '2s'\n{SITE}"));
        let mount = Mounted::at(&home);
        let mut call = protocol.connect(daemon.addresses[0]).begin("GET", "/slow/1000000000", &[]);
        assert_eq!(call.head().unwrap().status, 200);
        call.read().unwrap();
        mount.0.hang_at(Some(Step::Read));
        assert!(call.rest().is_err());
    });
}

#[test]
#[ignore = "needs root, for FUSE"]
fn a_stream_whose_disk_hangs_holds_up_no_other_on_its_connection() {
    for protocol in [Protocol::H2Plain, Protocol::H2Tls] {
        let home = Home::over(protocol);
        home.put("healthy", vec![1; 9 << 20]);
        let daemon = home.serve("");
        let mount = Mounted::at(&home);
        let connection = Connection::open(protocol, daemon.addresses[0], Windows::Open).unwrap();
        for (round, step) in [Step::LookUp, Step::Open, Step::Read].into_iter().enumerate() {
            mount.0.hang_at(Some(step));
            let sizes = [10 + round, (9 << 20) + round];
            let victims = sizes.map(|size| (size, connection.begin("GET", &format!("/slow/{size}"), &[])));
            mount.0.await_victim();
            assert_eq!(connection.get("/healthy").body.len(), 9 << 20, "{step:?}");
            mount.0.hang_at(None);
            for (size, mut call) in victims {
                assert_eq!(call.reply().unwrap().body.len(), size, "{step:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs root, for FUSE"]
fn a_change_that_raises_no_event_is_seen_at_once() {
    let home = Home::new();
    let daemon = home.serve("");
    let mount = Mounted::at(&home);
    for version in 1..5 {
        mount.0.0.lock().unwrap().version = version;
        (0..4).for_each(|_| assert_eq!(daemon.get("/slow/3").body, [version; 3]));
    }
}

#[test]
#[ignore = "needs root, for FUSE"]
fn a_dozen_hung_mounts_leave_threads_for_a_healthy_one() {
    let home = Home::new();
    // The text of this path does not show which mounts it leads to.
    let daemon = home.start(&SITE.replace("www", "www/../www"));
    let mounts = Vec::from_iter((0..12).map(|number| Mounted::named(&home, &number.to_string())));
    mounts.iter().for_each(|mount| mount.0.hang_at(Some(Step::Open)));
    let mut victims = Vec::from_iter((0..12 * 80).map(|_| daemon.wire()));
    for (number, wire) in victims.iter_mut().enumerate() {
        wire.send(request("GET", &format!("/{}/{}", number / 80, number + 2), &[]));
    }
    eventually(|| mounts.iter().all(|mount| mount.0.0.lock().unwrap().held.len() == 64));
    home.put("cold", "cold");
    assert_eq!([daemon.get("/cold").ok(), daemon.get("/cold").ok()], ["cold"; 2]);
}

/// With the mount hung at `step`, `limit` requests wait and are answered in the end, and the next gets 503.
fn queue_holds(limit: usize, step: Step, status: u16, ask: impl Fn(usize) -> String) {
    crate::support::allow_all_descriptors();
    let home = Home::new();
    let store = format!("[site.route.'/s']\nstore = 'www'\n{}", crate::store::OPEN);
    let daemon = home.start_capped(1, &format!("{SITE}list = true\n{store}"));
    let mount = Mounted::at(&home);
    let send = |number| {
        let mut wire = daemon.wire();
        wire.send(ask(number));
        wire
    };
    assert_eq!(send(2).head().status, status);
    mount.0.hang_at(Some(step));
    let mut waiting = Vec::from_iter((3..3 + limit).map(send));
    eventually(|| home.status()["requests"] == 1 + limit);
    assert_eq!(
        [send(20_000).head().status, send(20_001).head().status, daemon.get("/none").status],
        [503, 503, 404]
    );
    mount.0.hang_at(None);
    assert!(waiting.iter_mut().all(|wire| wire.head().status == status));
    assert_eq!((send(20_000).head().status, daemon.stop().matches("answering 503").count()), (status, 1));
}

#[test]
#[ignore = "needs root, for FUSE, and 17,000 descriptors"]
fn past_a_queue_of_a_hung_mount_the_answer_is_503_until_it_is_back() {
    queue_holds(32 + 16_384, Step::Open, 200, |number| request("HEAD", &format!("/slow/{number}"), &[]));
    queue_holds(2 + 1024, Step::Open, 200, |number| request("HEAD", &format!("/slow/?page={number}"), &[]));
    queue_holds(32 + 4096, Step::LookUp, 207, |number| {
        request("PROPFIND", &format!("/s/slow/{number}"), &["Depth: 0"])
    });
}

/// Closing a ring does not wait for its reads, so their buffers must outlive the loop.
#[test]
#[ignore = "needs root, for FUSE"]
fn a_read_that_outlasts_its_loop_writes_to_no_memory_of_ours() {
    use std::os::unix::fs::OpenOptionsExt;
    const SIZE: usize = 50_000;
    let home = Home::new();
    let mount = Mounted::at(&home);
    mount.0.0.lock().unwrap().refuses_flush = true;
    std::fs::read(home.path("www/slow/2")).unwrap();
    let file = std::fs::File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(home.path("www/slow/50000"))
        .unwrap();
    mount.0.hang_at(Some(Step::Read));
    let disk = mount.0.clone();
    ringloop::run(|lp| {
        (0..8).for_each(|_| {
            _ = ringloop::fs::File::adopt(file.try_clone().unwrap(), "").read_at(lp, 0, SIZE, |_, _| ())
        });
        lp.offload(move || disk.await_victim(), |lp, _| lp.stop());
    })
    .unwrap();
    let canaries = vec![vec![7u8; SIZE]; 200];
    mount.0.hang_at(None);
    assert_eq!(std::io::read_to_string(file).unwrap().len(), SIZE);
    assert!(canaries.concat().iter().all(|&byte| byte == 7));
}

#[test]
#[ignore = "needs root, for FUSE"]
fn when_every_kernel_worker_hangs_sockets_go_on_and_files_wait_their_turn() {
    let home = Home::new();
    let mount = Mounted::at(&home);
    mount.0.hang_at(Some(Step::Open));
    let (disk, (opened, results)) = (mount.0.clone(), std::sync::mpsc::channel());
    ringloop::run(|lp| {
        for opened in vec![opened; 400] {
            ringloop::fs::open(lp, home.path("www/slow/2"), ringloop::fs::Mode::Read, move |_, file| {
                _ = opened.send(file.is_ok())
            });
        }
        let server = ringloop::http::create_server(|lp, _, response| response.send(lp, "up"));
        let address = server.listen(lp, "127.0.0.1:0").unwrap().tcp().unwrap();
        let visit = move || {
            eventually(|| disk.0.lock().unwrap().held.len() == 256);
            assert_eq!(crate::support::get(address, "/", &[]).ok(), "up");
            disk.hang_at(None);
        };
        lp.offload(visit, move |lp, visited| {
            visited.map(|()| server.close(lp, Duration::ZERO, |_| ())).unwrap()
        });
    })
    .unwrap();
    assert_eq!(results.iter().filter(|&opened| opened).count(), 400);
}
