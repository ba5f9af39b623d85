//! What other programs make of ringloop.

use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;

use crate::operations::under_load;
use crate::support::child::Running;
use crate::support::{self, eventually};
use crate::{Home, PROGRAM, SITE, finish};

#[test]
#[ignore = "needs REDbot and ffmpeg"]
fn redbot_finds_nothing_bad() {
    let home = Home::new();
    home.put("index.html", "<!doctype html><title>A page</title>");
    home.put("app.js", String::from_iter((0..500).map(|line| format!("console.log({line});\n"))));
    crate::browser::put_video(&home);
    let daemon = home.serve("");
    for (path, expected) in
        [("/", "INM_304"), ("/app.js", "CONNEG_GZIP_GOOD"), ("/video.webm", "RANGE_CORRECT")]
    {
        let har: Value = serde_json::from_str(
            &finish(Command::new("redbot").args(["-o", "har", &daemon.url(path)])).unwrap(),
        )
        .unwrap();
        let notes = har["log"]["entries"][0]["_red_messages"].as_array().unwrap();
        let bad = Vec::from_iter(
            notes.iter().filter(|note| note["level"].as_str().unwrap().eq_ignore_ascii_case("bad")),
        );
        assert!(bad.is_empty() && notes.iter().any(|note| note["note_id"] == expected), "{path}: {notes:#?}");
    }
}

#[test]
#[ignore = "needs python-requests"]
fn python_requests_reads_ranges_of_a_csv() {
    let home = Home::new();
    let table = home.put("table.csv", String::from_iter((0..5000).map(|row| format!("{row:06},row\n"))));
    let daemon = home.serve("");
    let script = "import requests, sys\n\
                  url, table = sys.argv[1], open(sys.argv[2], 'rb').read()\n\
                  whole = requests.get(url)\n\
                  assert whole.headers['Content-Encoding'] and whole.content == table\n\
                  parts = [requests.get(url, headers={'Range': f'bytes={n}-{n + 999}'}) for n in range(0, len(table), 1000)]\n\
                  assert {part.status_code for part in parts} == {206}\n\
                  assert b''.join(part.content for part in parts) == table";
    finish(
        Command::new("python3")
            .args(["-c", script, &daemon.url("/table.csv")])
            .arg(table)
            .env("NO_PROXY", "*"),
    )
    .unwrap();
}

#[test]
#[ignore = "needs rclone"]
fn rclone_copies_a_file_to_a_store_and_back() {
    let home = Home::new();
    let daemon = crate::store::serve(&home, crate::store::OPEN);
    let copy = |from: &str, to: &str| {
        let mut rclone = Command::new("rclone");
        rclone.args([
            "--config=/dev/null",
            "--retries=1",
            "--webdav-url",
            &daemon.url("/s"),
            "copyto",
            from,
            to,
        ]);
        finish(rclone.current_dir(home.path("")).env("NO_PROXY", "*")).unwrap();
    };
    for content in ["first", "the second"] {
        home.write("local", content);
        copy("local", ":webdav:builds/1/app");
        copy(":webdav:builds/1/app", "fetched");
        assert_eq!(std::fs::read_to_string(home.path("fetched")).unwrap(), content);
    }
}

#[test]
#[ignore = "needs GoAccess and promtool"]
fn goaccess_reads_the_log_and_promtool_the_metrics() {
    let home = Home::new();
    home.put("a", "four");
    let daemon = home.start(&format!("access_log = \"log\"\nmetrics = \"127.0.0.1:0\"\n{SITE}"));
    for target in ["/a", "/a?\"quoted\"", "/missing"] {
        daemon.get_with(target, &["User-Agent: Mozilla/5.0 \"é\"", "Referer: http://example.com/"]);
    }
    let metrics = home.write("metrics", support::get(daemon.metrics_address(), "/metrics", &[]).ok());
    finish(Command::new("promtool").args(["check", "metrics"]).stdin(std::fs::File::open(metrics).unwrap()))
        .unwrap();
    daemon.stop();
    finish(
        Command::new("goaccess")
            .args(["log", "--log-format=COMBINED", "-o", "report.json"])
            .current_dir(home.path("")),
    )
    .unwrap();
    let report: Value = serde_json::from_slice(&std::fs::read(home.path("report.json")).unwrap()).unwrap();
    assert_eq!(
        ["valid_requests", "failed_requests", "bandwidth"].map(|key| &report["general"][key]),
        [3, 0, 22]
    );
}

#[test]
#[ignore = "needs HAProxy"]
fn two_replicas_behind_haproxy_take_a_rolling_restart() {
    // On addresses of their own, so that no other test's connection takes a port while it is free.
    let free = |host: u8| {
        TcpListener::bind((std::net::Ipv4Addr::new(127, 0, 5, host), 0)).unwrap().local_addr().unwrap()
    };
    let (front, replicas) = (free(1), [2, 4].map(|host| (Home::new(), free(host), free(host + 1))));
    let start = |(home, site, metrics): &(Home, std::net::SocketAddr, _)| {
        home.put("a", "");
        let site = SITE.replace("\"127.0.0.1:0\"]", &format!("\"{site}\"]\nproxy_protocol = true"));
        home.start(&format!(
            "metrics = \"{metrics}\"\ntrusted_proxies = \"127.0.0.0/8\"\nlimits.stop_notice = \"1s\"\n{site}"
        ))
    };
    let mut daemons = Vec::from_iter(replicas.iter().map(start));
    let mut config = format!(
        "defaults\n mode http\n retries 0\n timeout client 20s\n timeout server 20s\n timeout connect 5s\n\
         listen site\n bind {front}\n option httpchk GET /healthz\n"
    );
    for (_, site, metrics) in &replicas {
        let check = format!("check addr {} port {} inter 200ms fall 1 rise 1", metrics.ip(), metrics.port());
        config += &format!(" server replica-{} {site} send-proxy-v2 {check}\n", site.port());
    }
    let mut command = Command::new("haproxy");
    command.arg("-db").arg("-f").arg(replicas[0].0.write("haproxy.cfg", config));
    let mut haproxy = Running::start(command);
    eventually(|| std::net::TcpStream::connect(front).is_ok());
    replicas.iter().for_each(|(_, _, metrics)| _ = support::get(*metrics, "/healthz", &[]).ok());
    under_load(front, 4, || {
        for replica in replicas.iter().cycle().take(4) {
            daemons.remove(0).stop();
            haproxy.says("is DOWN, reason: Layer7 wrong status, code: 503");
            daemons.push(start(replica));
            haproxy.says("is UP");
        }
    });
}

#[test]
#[ignore = "needs systemd-analyze"]
fn the_units_are_valid_and_hardened() {
    let home = Home::new();
    let service = include_str!("../../systemd/ringloop.service").replace("/usr/bin/ringloop", PROGRAM);
    let units = [
        home.write("ringloop.service", service),
        home.write("ringloop.socket", include_str!("../../systemd/ringloop.socket")),
    ];
    assert_eq!(
        finish(Command::new("systemd-analyze").args(["verify", "--man=no"]).args(&units)).unwrap(),
        ""
    );
    finish(
        Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=20"]).arg(&units[0]),
    )
    .unwrap();
}
