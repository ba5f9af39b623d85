//! Checks the machine for what keeps ringloop from running, or from running well.

use std::io::{self, Write};

use crate::process;

enum Verdict {
    Good,
    /// With the fix.
    Weak(String),
    Bad,
}

#[expect(clippy::disallowed_methods, reason = "no loop runs")]
fn sysctl(name: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

fn at_least(name: &str, wanted: u64, or_else: &str) -> (String, Verdict) {
    match sysctl(name) {
        Some(value) if value >= wanted => (format!("{name} is {value}"), Verdict::Good),
        Some(value) => {
            (format!("{name} is {value}, so {or_else}"), Verdict::Weak(format!("sysctl {name}={wanted}")))
        }
        None => (format!("{name} cannot be read"), Verdict::Weak("mount /proc".into())),
    }
}

fn ring() -> (String, Verdict) {
    let kernel = nix::sys::utsname::uname()
        .map(|name| name.release().to_string_lossy().into_owned())
        .unwrap_or_default();
    let mut refusal = None;
    match (ringloop::run(|lp| refusal = lp.refusal().map(ToString::to_string)), refusal) {
        (Ok(()), None) => (format!("io_uring works on Linux {kernel}"), Verdict::Good),
        (Ok(()), Some(refusal)) => (
            format!("on Linux {kernel}, ringloop runs on epoll, which costs more CPU"),
            Verdict::Weak(refusal),
        ),
        (Err(error), _) => (format!("on Linux {kernel}, no loop starts: {error}"), Verdict::Bad),
    }
}

fn open_files() -> (String, Verdict) {
    let finding = format!(
        "{} open files are allowed, enough for {} connections",
        *process::OPEN_FILES,
        process::connection_room()
    );
    let fix = "raise the hard limit: `ulimit -Hn`, or LimitNOFILE= in the unit";
    (finding, if process::connection_room() >= 10_000 { Verdict::Good } else { Verdict::Weak(fix.into()) })
}

fn low_ports() -> (String, Verdict) {
    if nix::unistd::Uid::effective().is_root()
        || sysctl("net.ipv4.ip_unprivileged_port_start").is_some_and(|first| first <= 80)
    {
        return ("this user can listen on port 80".into(), Verdict::Good);
    }
    let fix = "use the systemd unit, or `setcap cap_net_bind_service=+ep` on the program";
    ("this user needs a capability to listen on port 80".into(), Verdict::Weak(fix.into()))
}

pub fn run() -> io::Result<()> {
    let findings = [
        ring(),
        open_files(),
        low_ports(),
        at_least(
            "fs.inotify.max_user_watches",
            131_072,
            "files beyond half of that are checked on every request",
        ),
        at_least("net.core.somaxconn", 4096, "a burst of connections may be dropped"),
    ];
    let mut out = io::stdout();
    for (finding, verdict) in &findings {
        match verdict {
            Verdict::Good => writeln!(out, "ok    {finding}")?,
            Verdict::Weak(fix) => writeln!(out, "note  {finding}\n      fix: {fix}")?,
            Verdict::Bad => writeln!(out, "FAIL  {finding}")?,
        }
    }
    match findings.iter().any(|(_, verdict)| matches!(verdict, Verdict::Bad)) {
        true => Err(io::Error::other("ringloop cannot run here")),
        false => Ok(()),
    }
}
