//! The `ringloop` program, run as its users run it.
//!
//! Tests that are marked `ignore` need root or another program, and `.ci/run` runs them.
#![cfg(feature = "daemon")]
#![expect(clippy::disallowed_methods, reason = "tests block")]

mod block_device;
mod browser;
mod certificates;
mod clients;
mod compression;
mod config;
mod containers;
mod deploys;
mod files;
mod freshness;
mod headers;
mod limits;
mod listing;
mod logs;
mod operations;
mod outside;
mod passwords;
mod peers;
mod pressure;
mod proxy;
mod redirects;
mod routes;
mod slow_disk;
mod soak;
mod store;
#[path = "../support/mod.rs"]
mod support;
mod systemd;
mod timeouts;
mod uptime;

use std::fs;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use support::child::Running;
use support::protocols::Protocol;
use support::{Reply, Wire};

const PROGRAM: &str = env!("CARGO_BIN_EXE_ringloop");

/// A config's start: one site, whose route `/` serves `www`. What follows it belongs to that route.
const SITE: &str = "[[site]]\nlisten = [\"127.0.0.1:0\"]\n[site.route.\"/\"]\ndir = \"www\"\n";

/// A directory with `www` and a config in it.
struct Home(tempfile::TempDir, Protocol);

impl Home {
    fn new() -> Self {
        Self::over(Protocol::Plain)
    }

    /// Its sites speak `protocol`, and so do the `get` methods of its daemons.
    fn over(protocol: Protocol) -> Self {
        let home = Self(tempfile::tempdir().unwrap(), protocol);
        certificates::install(&home, "site", &support::tls::pair(&["localhost"]));
        fs::create_dir(home.path("www")).unwrap();
        home
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Writes a file below `www`.
    fn put(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        self.write(Path::new("www").join(name), content)
    }

    /// Makes a link, or repoints it in one step.
    fn link(&self, name: &str, target: impl AsRef<Path>) {
        std::os::unix::fs::symlink(target, self.path("new-link")).unwrap();
        fs::rename(self.path("new-link"), self.path(name)).unwrap();
    }

    fn configure(&self, config: &str) {
        let config = if self.1.is_secure() { certificates::secured(config, "site") } else { config.into() };
        self.write("ringloop.toml", format!("workers = 2\n{config}"));
    }

    fn prepare(&self, mut command: Command, action: &str) -> Command {
        command
            .arg(action)
            .arg("--config")
            .arg(self.path("ringloop.toml"))
            .env("RUNTIME_DIRECTORY", self.path("run"));
        command
    }

    fn command(&self, action: &str) -> Command {
        self.prepare(Command::new(PROGRAM), action)
    }

    /// What a command printed: `Ok` if it succeeded.
    fn ringloop(&self, action: &str, arguments: &[&str]) -> Result<String, String> {
        finish(self.command(action).args(arguments))
    }

    fn start(&self, config: &str) -> Daemon {
        self.configure(config);
        Daemon { protocol: self.1, ..Daemon::new(Running::start(self.command("run"))) }
    }

    /// As [`Self::start`], by way of a command that ends in running its arguments.
    fn start_under(&self, wrapper: &[&str], config: &str) -> Daemon {
        self.configure(config);
        Daemon::new(Running::start(self.prepare(wrapped(wrapper), "run")))
    }

    /// With its data capped at 1 GiB and its CPU at a minute, so that a runaway fails the test.
    fn start_capped(&self, workers: usize, config: &str) -> Daemon {
        self.write("ringloop.toml", format!("workers = {workers}\n{config}"));
        let caps = wrapped(&["sh", "-c", "ulimit -d 1048576 && ulimit -t 60 && exec \"$0\" \"$@\""]);
        Daemon::new(Running::start(self.prepare(caps, "run")))
    }

    fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.ringloop("status", &["--json"]).unwrap()).unwrap()
    }

    /// Serves `www`, with these settings for its route.
    fn serve(&self, settings: &str) -> Daemon {
        self.start(&format!("{SITE}{settings}"))
    }

    /// As [`Self::serve`], but never as root, who can read anything.
    fn serve_unprivileged(&self, settings: &str) -> Daemon {
        self.configure(&format!("{SITE}{settings}"));
        set_mode(self.0.path(), 0o777);
        // By its descriptor, since that user may not be able to reach the program's directory.
        let program = fs::File::open(PROGRAM).unwrap();
        let mut command = self.prepare(Command::new(format!("/proc/self/fd/{}", program.as_raw_fd())), "run");
        if nix::unistd::Uid::effective().is_root() {
            command.uid(65534).gid(65534);
        }
        Daemon::new(Running::start(command))
    }
}

fn wrapped(wrapper: &[&str]) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(PROGRAM);
    command
}

fn finish(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!said.contains("panicked"), "{said}");
    if output.status.success() { Ok(said) } else { Err(said) }
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

fn set_time(path: &Path, seconds: u64) {
    fs::File::open(path)
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
        .unwrap();
}

struct Daemon {
    process: Running,
    addresses: Vec<SocketAddr>,
    protocol: Protocol,
}

impl Daemon {
    #[track_caller]
    fn new(mut process: Running) -> Self {
        Self { addresses: process.addresses("listening on"), process, protocol: Protocol::Plain }
    }

    fn wire(&self) -> Wire {
        Wire::connect(self.addresses[0])
    }

    #[track_caller]
    fn get(&self, target: &str) -> Reply {
        self.get_with(target, &[])
    }

    #[track_caller]
    fn get_with(&self, target: &str, headers: &[&str]) -> Reply {
        self.send("GET", target, headers)
    }

    #[track_caller]
    fn send(&self, method: &str, target: &str, headers: &[&str]) -> Reply {
        self.protocol.send(self.addresses[0], method, target, headers, &[]).unwrap()
    }

    fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", if self.protocol.is_secure() { "https" } else { "http" }, self.addresses[0])
    }

    fn metrics_address(&self) -> SocketAddr {
        let line = self.process.said.iter().find(|line| line.contains("metrics are at")).unwrap();
        line.split('/').nth(2).unwrap().parse().unwrap()
    }

    /// Stops it in good order, and returns all that it said.
    #[track_caller]
    fn stop(mut self) -> String {
        self.process.signal(nix::sys::signal::SIGTERM);
        assert!(self.process.ends().success(), "{:#?}", self.process.said);
        self.process.said.join("\n")
    }
}
