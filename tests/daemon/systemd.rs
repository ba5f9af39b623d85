//! The notify, watchdog and activation protocols, with the test in systemd's place.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::operations::under_load;
use crate::support::child::Running;
use crate::support::{self, PATIENCE};
use crate::{Daemon, Home, PROGRAM, SITE};

/// The protocols name the process, whose id only a shell that becomes it can know beforehand.
fn through_shell(home: &Home, prelude: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{prelude} exec \"$0\" \"$@\""), PROGRAM]);
    home.prepare(shell, "run")
}

struct Manager(UnixDatagram);

impl Manager {
    fn start(home: &Home, prelude: &str) -> (Self, Daemon) {
        let (socket, mut command) =
            (UnixDatagram::bind(home.path("notify")).unwrap(), through_shell(home, prelude));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        command.env("NOTIFY_SOCKET", home.path("notify"));
        home.configure(&format!("metrics = \"127.0.0.1:0\"\n{SITE}"));
        (Self(socket), Daemon::new(Running::start(command)))
    }

    fn next(&self) -> std::io::Result<String> {
        let mut message = [0; 4096];
        self.0.recv(&mut message).map(|length| String::from_utf8_lossy(&message[..length]).into())
    }

    #[track_caller]
    fn hears(&self, start: &str) -> String {
        self.next().inspect(|message| assert!(message.starts_with(start), "{message}")).unwrap()
    }
}

#[test]
fn readiness_reloads_and_the_stop_are_announced() {
    let home = Home::new();
    let (manager, daemon) = Manager::start(&home, "");
    manager.hears("READY=1\nSTATUS=Serving 1 site");
    for (config, succeeds) in [(SITE, true), ("broken", false)] {
        home.configure(config);
        assert_eq!(home.ringloop("reload", &[]).is_ok(), succeeds);
        manager.hears("RELOADING=1\nMONOTONIC_USEC=");
        assert_eq!(manager.hears("READY=1").contains("the last reload failed"), !succeeds);
    }
    daemon.stop();
    manager.hears("STOPPING=1");
}

#[test]
#[ignore = "needs root, to freeze a thread"]
fn the_watchdog_is_fed_only_while_every_loop_turns() {
    let home = Home::new();
    let (manager, mut daemon) = Manager::start(&home, "WATCHDOG_PID=$$ WATCHDOG_USEC=600000");
    manager.hears("READY=1");
    manager.hears("WATCHDOG=1");
    let threads =
        std::fs::read_dir(format!("/proc/{}/task", daemon.process.child.id())).unwrap().map(Result::unwrap);
    let worker = threads
        .into_iter()
        .find(|thread| std::fs::read(thread.path().join("comm")).unwrap() == b"loop-1\n")
        .unwrap();
    let worker = Pid::from_raw(worker.file_name().to_str().unwrap().parse().unwrap());
    ptrace::seize(worker, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(worker)).unwrap();
    waitpid(worker, Some(WaitPidFlag::__WALL)).unwrap();

    daemon.process.says("not feeding the watchdog");
    manager.0.set_nonblocking(true).unwrap();
    while manager.next().is_ok() {}
    let (health, fed) =
        (support::get(daemon.metrics_address(), "/healthz", &[]).status, manager.next().is_ok());
    ptrace::detach(worker, None).unwrap();
    assert_eq!((health, fed), (503, false));
    manager.0.set_nonblocking(false).unwrap();
    manager.hears("WATCHDOG=1");
}

#[test]
fn ten_restarts_on_a_held_socket_refuse_no_connection() {
    let (home, socket) = (Home::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = socket.local_addr().unwrap();
    home.put("a", "");
    home.configure(&format!(
        "metrics = \"127.0.0.1:0\"\n{}",
        SITE.replace("127.0.0.1:0", &address.to_string())
    ));
    let start = || {
        let command = through_shell(&home, "exec 3<&0 </dev/null; LISTEN_PID=$$ LISTEN_FDS=1");
        Daemon::new(Running::start_with_input(command, OwnedFd::from(socket.try_clone().unwrap()).into()))
    };
    let mut daemon = Some(start());
    under_load(address, 0, || {
        for _ in 0..10 {
            (0..10).for_each(|_| _ = home.ringloop("reload", &[]).unwrap());
            daemon.take().unwrap().stop();
            daemon = Some(start());
        }
    });

    let daemon = daemon.unwrap();
    let _open = [(); 20].map(|()| (daemon.wire(), daemon.get("/a")));
    let metrics = support::get(daemon.metrics_address(), "/metrics", &[]).ok();
    let by_worker = metrics.lines().filter(|line| line.starts_with("ringloop_connections{"));
    let by_worker =
        Vec::from_iter(by_worker.map(|line| line.split(' ').nth(1).unwrap().parse::<u32>().unwrap()));
    assert!(by_worker.len() == 2 && by_worker.iter().all(|&open| open >= 7), "{by_worker:?}");
}

#[test]
#[ignore = "needs root, for a mount namespace"]
fn events_reach_the_journal_as_fields() {
    let home = Home::new();
    let journal = Manager(UnixDatagram::bind(home.path("socket")).unwrap());
    journal.0.set_read_timeout(Some(PATIENCE)).unwrap();
    // Chosen, so that no warning comes first where the ring is refused.
    home.configure(&format!("backend = 'epoll'\n{SITE}"));
    let prelude = format!(
        "mount -t tmpfs none /run && mkdir /run/systemd && ln -s {} /run/systemd/journal && JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2)",
        home.path("").display()
    );
    let (shell, mut command) = (through_shell(&home, &prelude), Command::new("unshare"));
    command.args(["--mount", "sh"]).args(shell.get_args()).env("RUNTIME_DIRECTORY", home.path("run"));
    let _daemon = Running::start(command);
    let entry = journal.hears("PRIORITY\n\x01\0\0\0\0\0\0\x006\nSYSLOG_IDENTIFIER\n");
    assert!(entry.contains("\nMESSAGE\n") && entry.contains("\0listening on http://"), "{entry:?}");
}
