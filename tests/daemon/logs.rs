use std::fs;

use nix::sys::signal::SIGUSR1;
use serde_json::Value;

use crate::support::client::Departure;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{eventually, request};
use crate::{Daemon, Home, SITE};

over_each_protocol!(
    a_line_tells_what_was_asked_and_answered,
    a_download_that_is_given_up_logs_what_was_sent,
    the_servers_own_answers_are_logged,
);

fn logging(home: &Home, target: &str, settings: &str) -> Daemon {
    home.put("a", "four");
    home.start(&format!("access_log = \"{target}\"\n{settings}\n{SITE}"))
}

fn lines(home: &Home, name: &str) -> Vec<String> {
    fs::read_to_string(home.path(name)).unwrap_or_default().lines().map(Into::into).collect()
}

/// Waits for the JSON line with this index.
fn json_line(home: &Home, index: usize) -> Value {
    eventually(|| fs::read_to_string(home.path("log")).is_ok_and(|log| log.matches('\n').count() > index));
    serde_json::from_str(&lines(home, "log")[index]).unwrap()
}

fn dropped_lines(home: &Home) -> usize {
    serde_json::from_str::<Value>(&home.ringloop("status", &["--json"]).unwrap()).unwrap()["access_log_dropped_lines"].as_u64().unwrap() as usize
}

fn send_awkward_requests(daemon: &Daemon) {
    let mut wire = daemon.wire();
    wire.send(b"GET /a?\"q\\ HTTP/1.1\r\nHost: h\r\nReferer: /from\r\nUser-Agent: x\" \"y\t\xff\r\n\r\n")
        .reply()
        .ok();
    assert_eq!(wire.send("GET /\x1b[2J HTTP/1.1\r\n\r\n").reply().status, 400);
}

#[test]
fn request_text_cannot_forge_a_combined_line() {
    let home = Home::new();
    let daemon = logging(&home, "log", "");
    send_awkward_requests(&daemon);
    daemon.stop();
    let [served, refused] = &lines(&home, "log")[..] else { panic!("not two lines") };
    assert!(
        served.starts_with("127.0.0.1 - - [")
            && served.ends_with(r#" +0000] "GET /a?\x22q\x5C HTTP/1.1" 200 4 "/from" "x\x22 \x22y\x09\xFF""#),
        "{served}"
    );
    assert!(refused.contains("] \"-\" 400 "), "{refused}");
}

#[test]
fn json_lines_parse_whatever_was_sent() {
    let home = Home::new();
    let daemon = logging(&home, "log", "access_log_format = \"json\"");
    send_awkward_requests(&daemon);
    daemon.stop();
    let lines =
        Vec::from_iter(lines(&home, "log").iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(
        ["client", "host", "target", "user_agent"].map(|key| &lines[0][key]),
        ["127.0.0.1", "h", "/a?\"q\\", "x\" \"y\t\u{fffd}"]
    );
    assert_eq!([&lines[0]["bytes"], &lines[1]["status"]], [4, 400]);
}

fn a_line_tells_what_was_asked_and_answered(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = logging(&home, "log", "");
    daemon.get_with("/a?q", &["Referer: /from", "User-Agent: x\" \"y"]).ok();
    daemon.stop();
    let version = if protocol.is_h2() { "2.0" } else { "1.1" };
    let [line] = &lines(&home, "log")[..] else { panic!("not one line") };
    assert!(line.starts_with("127.0.0.1 - - ["), "{line}");
    assert!(line.ends_with(&format!(r#"] "GET /a?q HTTP/{version}" 200 4 "/from" "x\x22 \x22y""#)), "{line}");
}

fn a_download_that_is_given_up_logs_what_was_sent(protocol: Protocol) {
    let home = Home::over(protocol);
    let daemon = logging(&home, "log", "access_log_format = \"json\"");
    fs::File::create(home.path("www/large")).unwrap().set_len(1 << 30).unwrap();
    for (index, departure) in Departure::ALL.into_iter().enumerate() {
        let connection = protocol.connect(daemon.addresses[0]);
        let mut call = connection.begin("GET", "/large", &[]);
        call.head().unwrap();
        let _kept = connection.leave(call, departure);
        let line = json_line(&home, index);
        assert!(line["status"] == 200 && line["bytes"].as_u64().unwrap() < 1 << 28, "{departure:?}: {line}");
    }
}

fn the_servers_own_answers_are_logged(protocol: Protocol) {
    let home = Home::over(protocol);
    let settings = "access_log = 'log'\naccess_log_format = 'json'\nlimits.body_timeout = '100ms'";
    let daemon = home.start(&format!("{settings}\n{}write = 'anyone'", SITE.replace("dir", "store")));
    for (index, (length, status)) in [(1_u64, 408), (1 << 40, 413)].into_iter().enumerate() {
        let connection = protocol.connect(daemon.addresses[0]);
        let mut call = connection.begin("PUT", "/a", &[&format!("Content-Length: {length}")]);
        assert_eq!(call.reply().unwrap().status, status);
        let line = json_line(&home, index);
        assert!(line["status"] == status && line["target"] == "/a", "{line}");
    }
}

#[test]
fn rotation_loses_no_line() {
    let home = Home::new();
    let daemon = logging(&home, "log", "");
    let mut wire = daemon.wire();
    for round in 0..5 {
        (0..2000).for_each(|_| _ = wire.get("/a", &[]));
        fs::rename(home.path("log"), home.path(format!("log.{round}"))).unwrap();
        daemon.process.signal(SIGUSR1);
        eventually(|| home.path("log").exists());
    }
    drop(wire);
    daemon.stop();
    assert_eq!(
        ["log", "log.0", "log.1", "log.2", "log.3", "log.4"]
            .iter()
            .map(|name| lines(&home, name).len())
            .sum::<usize>(),
        10_000
    );
}

#[test]
fn a_full_disk_costs_lines_that_are_counted_and_no_requests() {
    let home = Home::new();
    let mut daemon = logging(&home, "/dev/full", "");
    (0..10).for_each(|_| _ = daemon.get("/a").ok());
    daemon.process.says("No space left on device");
    eventually(|| dropped_lines(&home) == 10);
}

#[test]
fn a_stalled_pipe_costs_lines_that_are_counted_and_no_requests() {
    const REQUESTS: usize = 2000;
    let home = Home::new();
    nix::unistd::mkfifo(&home.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let unread = fs::File::options().read(true).write(true).open(home.path("pipe")).unwrap();
    let (mut daemon, target) = (logging(&home, "pipe", ""), format!("/a?{}", "q".repeat(15_000)));
    let mut wire = daemon.wire();
    (0..REQUESTS).for_each(|_| _ = wire.get(&target, &[]).ok());
    daemon.process.says("the access log is losing lines");

    let reader = fs::File::open(home.path("pipe")).unwrap();
    drop((unread, wire));
    let reading = std::thread::spawn(|| std::io::read_to_string(reader).unwrap());
    // By now the last batch has been handed over too.
    std::thread::sleep(std::time::Duration::from_millis(500));
    let dropped = dropped_lines(&home);
    daemon.stop();
    let written = reading.join().unwrap();
    assert!(written.lines().all(|line| line.starts_with("127.0.0.1") && line.ends_with("\"-\" \"-\"")));
    assert_eq!(written.lines().count() + dropped, REQUESTS);
}

#[test]
fn the_level_filter_follows_a_reload() {
    let home = Home::new();
    let daemon = home.serve("");
    daemon.get("/before");
    home.configure(&format!("log_level = \"debug\"\n{SITE}"));
    home.ringloop("reload", &[]).unwrap();
    daemon.get("/after");
    let said = daemon.stop();
    assert!(!said.contains("www/before") && said.contains("www/after"), "{said}");
}

#[test]
fn only_a_trusted_proxy_can_name_the_client() {
    let forwarded = request("GET", "/a", &["X-Forwarded-For: 192.0.2.9, 192.0.2.1"]);
    let announced = format!("PROXY TCP4 192.0.2.2 127.0.0.1 5000 80\r\n{forwarded}");
    let cases = [
        ("[]", false, &forwarded, Some("127.0.0.1")),
        ("\"127.0.0.0/8\"", false, &forwarded, Some("192.0.2.1")),
        ("\"127.0.0.1\"", true, &announced, Some("192.0.2.2")),
        ("\"127.0.0.1\"", true, &forwarded, None),
        ("\"127.0.0.9\"", true, &announced, None),
    ];
    for (trusted, proxy_protocol, sent, client) in cases {
        let (home, site) = (
            Home::new(),
            SITE.replace("[site.route", &format!("proxy_protocol = {proxy_protocol}\n[site.route")),
        );
        let daemon = home.start(&format!("access_log = \"log\"\ntrusted_proxies = {trusted}\n{site}"));
        let answered =
            std::io::BufRead::fill_buf(&mut daemon.wire().send(sent).0).is_ok_and(|bytes| !bytes.is_empty());
        daemon.stop();
        let logged = lines(&home, "log").first().map(|line| line.split(' ').next().unwrap().to_owned());
        assert_eq!((answered, logged.as_deref()), (client.is_some(), client), "{trusted} {sent}");
    }
}
