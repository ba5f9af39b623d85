//! What must not take the server down, or keep it down.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::support::child::Running;
use crate::support::protocols::Protocol;
use crate::support::{self, Wire, request};
use crate::{Daemon, Home, SITE, finish, store, wrapped};

const OPEN_STORE: &str = "[site.route.\"/s\"]\nstore = \"store\"\nwrite = \"anyone\"\n";

/// With an hour for requests in flight, only a stop that does not wait for these ends within the test's patience.
#[test]
fn idle_tunnels_event_streams_and_clients_do_not_hold_up_a_stop() {
    for protocol in [Protocol::Plain, Protocol::H2Tls] {
        let home = Home::over(protocol);
        let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = upstream.local_addr().unwrap();
        let daemon = home.start(&format!(
            "limits.stop_timeout = \"1h\"\n{SITE}[site.route.\"/api\"]\nproxy = \"http://{address}\""
        ));
        let answer = |head: &str| {
            let mut server = Wire(BufReader::new(upstream.accept().unwrap().0));
            (&mut server.0).lines().find(|line| line.as_ref().unwrap().is_empty());
            server.send(head);
            server
        };
        let idle = protocol.connect(daemon.addresses[0]);
        assert_eq!(idle.get("/").status, 404);
        let listening = protocol.connect(daemon.addresses[0]);
        let mut events = listening.begin("GET", "/api", &[]);
        let _stream = answer(
            "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n",
        );
        assert_eq!(events.head().unwrap().status, 200);
        let _tunnel = (!protocol.is_secure()).then(|| {
            let mut client = daemon.wire();
            client.send(request("GET", "/api", &["Connection: Upgrade", "Upgrade: websocket"]));
            let server = answer("HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
            assert_eq!(client.head().status, 101);
            (client, server)
        });
        daemon.stop();
    }
}

#[test]
#[ignore = "needs to set affinities, which the shipped seccomp profile does not allow"]
fn a_reload_survives_a_change_of_cpus() {
    let home = Home::new();
    home.write("ringloop.toml", SITE);
    let daemon = Daemon::new(Running::start(home.command("run")));
    let workers = home.status()["workers"].clone();
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut one = CpuSet::new();
    one.set((0..).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap()).unwrap();
    for thread in fs::read_dir(format!("/proc/{}/task", daemon.process.child.id())).unwrap() {
        let thread = Pid::from_raw(thread.unwrap().file_name().to_str().unwrap().parse().unwrap());
        sched_setaffinity(thread, &one).unwrap();
    }
    home.ringloop("reload", &[]).unwrap();
    assert_eq!(home.status()["workers"], workers);
    home.write("ringloop.toml", format!("workers = 1000\n{SITE}"));
    assert!(home.ringloop("reload", &[]).unwrap_err().contains("`workers` has changed"));
}

#[test]
fn a_limit_on_file_sizes_fails_only_the_upload() {
    let home = Home::new();
    fs::create_dir(home.path("store")).unwrap();
    let daemon = home
        .start_under(&["sh", "-c", "ulimit -f 100 && exec \"$0\" \"$@\""], &format!("{SITE}{OPEN_STORE}"));
    assert!(matches!(store::put(&daemon, "large", &[], vec![0; 200_000]).status, 413 | 507));
    assert_eq!(store::put(&daemon, "small", &[], "x").status, 201);
}

#[test]
fn missing_directories_spoil_only_their_routes_and_only_until_they_are_there() {
    let home = Home::new();
    home.put("a", "text");
    let settings = format!("[site.route.\"/late\"]\ndir = \"late\"\n{OPEN_STORE}");
    let daemon = home.serve(&settings);
    let said = daemon.process.said.join("\n");
    assert!(said.contains("ringloop.toml:7: cannot serve") && said.contains("cannot store in"), "{said}");
    assert_eq!(["/a", "/late/a", "/s/a"].map(|target| daemon.get(target).status), [200, 404, 503]);
    assert!(home.ringloop("check", &[]).unwrap_err().contains("cannot serve"));
    assert!(home.ringloop("reload", &[]).unwrap().contains("warning: "));
    assert_eq!(home.status()["warnings"].as_array().unwrap().len(), 2);

    home.configure(&format!("{SITE}{}", settings.replace("\"late\"", "\"mistyped\"")));
    assert!(home.ringloop("reload", &[]).unwrap_err().contains("Nothing was applied"));

    home.write("late/a", "late");
    fs::create_dir(home.path("store")).unwrap();
    assert_eq!(store::put(&daemon, "a", &[], "stored").status, 201);
    assert_eq!(["/late/a", "/s/a"].map(|target| daemon.get(target).ok()), ["late", "stored"]);
}

#[test]
fn a_likely_mistake_is_a_warning_at_the_start_and_fails_a_reload_that_brings_it() {
    let home = Home::new();
    let endless = |prefix| format!("[site.route.\"{prefix}\"]\nredirect = \"{prefix}/intro\"\n");
    let daemon = home.serve(&endless("/v1"));
    assert!(daemon.process.said.join("\n").contains("this redirect never ends"));
    home.ringloop("reload", &[]).unwrap();
    home.configure(&[SITE, &endless("/v1"), &endless("/v2")].concat());
    assert!(home.ringloop("reload", &[]).unwrap_err().contains("/v2 leads to /v2/intro"));
}

/// It is reserved for documentation, so no machine has it.
const ABSENT_IPV6: &str = "[2001:db8::1]:0";

#[test]
fn an_ipv6_address_that_the_machine_lacks_leaves_the_others_serving() {
    let home = Home::new();
    home.put("a", "text");
    let absent = SITE.replace("127.0.0.1:0", ABSENT_IPV6);
    let daemon = home.start(&format!("{absent}{SITE}"));
    assert!(daemon.process.said.join("\n").contains("going on without it"));
    home.ringloop("reload", &[]).unwrap();
    assert_eq!(daemon.get("/a").ok(), "text");
    daemon.stop();
    home.configure(&absent);
    assert!(home.ringloop("run", &[]).unwrap_err().contains("does not have that address"));
}

#[test]
#[ignore = "needs python3-seccomp"]
fn all_addresses_are_those_of_ipv4_on_a_kernel_without_ipv6() {
    let script = "import errno, os, seccomp, socket, sys\n\
                  calls = seccomp.SyscallFilter(seccomp.ALLOW)\n\
                  calls.add_rule(seccomp.ERRNO(errno.EAFNOSUPPORT), 'socket', seccomp.Arg(0, seccomp.EQ, socket.AF_INET6))\n\
                  calls.load()\n\
                  os.execv(sys.argv[1], sys.argv[1:])";
    let home = Home::new();
    home.put("a", "text");
    let daemon = home.start_under(&["/usr/bin/python3", "-c", script], &SITE.replace("127.0.0.1", "[::]"));
    assert_eq!(daemon.addresses[0].ip().to_string(), "0.0.0.0");
    home.ringloop("reload", &[]).unwrap();
    assert_eq!(
        support::get(SocketAddr::from(([127, 0, 0, 1], daemon.addresses[0].port())), "/a", &[]).ok(),
        "text"
    );
}

#[test]
#[ignore = "needs root, for a mount namespace"]
fn the_default_cache_follows_the_cgroups_memory_limit() {
    for (file, limit, cache_mib) in
        [("memory.max", "134217728", 32), ("memory.high", "67108864", 16), ("memory.max", "max", 256)]
    {
        let home = Home::new();
        let limited = format!(
            "mount -t tmpfs none /sys/fs/cgroup && echo {limit} >/sys/fs/cgroup/{file} && exec \"$0\" \"$@\""
        );
        let daemon = home.start_under(&["unshare", "--mount", "sh", "-c", &limited], SITE);
        assert_eq!(home.status()["cache_limit_bytes"], cache_mib << 20);
        fs::write(format!("/proc/{}/root/sys/fs/cgroup/{file}", daemon.process.child.id()), "50000000")
            .unwrap();
        home.ringloop("reload", &[]).unwrap();
    }
}

#[test]
fn a_unix_listener_is_open_to_its_group_and_trusted_only_by_name() {
    let home = Home::new();
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    let on_unix = SITE.replace("127.0.0.1:0", "unix:site.sock");
    for (trusted, client) in [("127.0.0.1", "-"), ("unix", "192.0.2.7")] {
        let config = format!("access_log = \"stdout\"\ntrusted_proxies = \"{trusted}\"\n{SITE}{on_unix}");
        let mut daemon = home.start_under(&["sh", "-c", "umask 027 && exec \"$0\" \"$@\""], &config);
        assert_eq!(mode(&home.path("site.sock")), 0o770);
        assert_eq!(mode(&home.path("run").read_dir().unwrap().next().unwrap().unwrap().path()), 0o600);
        let mut wire = Wire(BufReader::new(UnixStream::connect(home.path("site.sock")).unwrap()));
        wire.get("/asked", &["X-Forwarded-For: 192.0.2.7"]);
        assert_eq!(daemon.process.says("/asked").split(' ').next(), Some(client));
        daemon.stop();
    }
}

#[test]
#[ignore = "needs python3-seccomp"]
fn the_shipped_profile_lets_a_runtime_take_on_the_containers_user() {
    let top = Path::new(env!("CARGO_MANIFEST_DIR"));
    let script = "import os, sys; os.setresgid(*os.getresgid()); os.setresuid(*os.getresuid()); os.execv(sys.argv[1], sys.argv[1:])";
    let [confine, profile] =
        [".ci/confine", "config/seccomp.json"].map(|name| top.join(name).display().to_string());
    finish(wrapped(&[&confine, &profile, "/usr/bin/python3", "-c", script]).arg("--version")).unwrap();
}
