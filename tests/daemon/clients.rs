//! Real clients fetch the Rust documentation over TLS and HTTP/2, and a scanner looks at the TLS.

use std::path::PathBuf;
use std::process::Command;

use crate::browser::{REPORT, reported, visit};
use crate::support::protocols::Protocol;
use crate::{Daemon, Home, SITE, finish};

/// Small and large, and one too large to cache.
const PAGES: [&str; 5] =
    ["index.html", "book/ch01-01-installation.html", "std/vec/struct.Vec.html", "book/print.html", "large"];

/// The daemon, and where each of `PAGES` is.
fn documentation(home: &Home) -> (Daemon, [PathBuf; 5]) {
    let sysroot = finish(Command::new("rustc").args(["--print", "sysroot"])).unwrap();
    let docs = PathBuf::from(sysroot.trim()).join("share/doc/rust/html");
    for entry in docs.read_dir().expect("run `rustup component add rust-docs`").map(Result::unwrap) {
        std::os::unix::fs::symlink(entry.path(), home.path("www").join(entry.file_name())).unwrap();
    }
    home.put("large", std::fs::read(docs.join("book/print.html")).unwrap().repeat(6));
    let daemon = home.start(&format!("access_log = \"stdout\"\n{SITE}allow_links_to = [{docs:?}]"));
    (daemon, PAGES.map(|page| home.path("www").join(page)))
}

#[test]
#[ignore = "needs curl, nghttp, h2load and Node"]
fn command_line_clients_get_every_byte() {
    let node = "const url = new URL(process.argv[1]), session = require('http2').connect(url, { rejectUnauthorized: false });
                session.request({ ':path': url.pathname }).on('end', () => session.close()).pipe(process.stdout)";
    for protocol in [Protocol::H2Tls, Protocol::H2Plain] {
        let home = Home::over(protocol);
        let (daemon, files) = documentation(&home);
        let clients = [
            &["curl", "-sk", "--compressed", "--http2-prior-knowledge"][..],
            &["curl", "-sk", "--http1.1"],
            &["nghttp"],
            &["node", "-e", node],
        ];
        for (page, file) in PAGES.iter().zip(&files) {
            let (path, expected) = (format!("/{page}"), std::fs::read(file).unwrap());
            for client in clients {
                let output =
                    Command::new(client[0]).args(&client[1..]).arg(daemon.url(&path)).output().unwrap();
                assert!(
                    output.status.success() && output.stdout == expected,
                    "{protocol:?} {client:?} {page}"
                );
            }
            assert!(daemon.get(&path).body == expected, "the h2 crate, {page}");
        }
        let urls = PAGES.map(|page| daemon.url(&format!("/{page}")));
        let report = finish(Command::new("h2load").args(["-n200", "-c4", "-m16"]).args(urls)).unwrap();
        let bytes: u64 = files.iter().map(|file| 40 * file.metadata().unwrap().len()).sum();
        assert!(report.contains("200 2xx") && report.contains(&format!("({bytes}) data")), "{report}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_loads_pages_over_http2() {
    let home = Home::over(Protocol::H2Tls);
    let (mut daemon, files) = documentation(&home);
    let script = format!(
        "onload = async () => {{
            const sizes = await Promise.all({PAGES:?}.map(async page => (await (await fetch(page)).arrayBuffer()).byteLength));
            const loaded = frames[0].performance.getEntriesByType('resource').filter(entry => entry.name.startsWith(origin));
            report([loaded.length > 3 && loaded.every(entry => entry.nextHopProtocol == 'h2' && entry.responseStatus == 200), ...sizes]);
        }}"
    );
    home.put(
        "check.html",
        format!("<!doctype html><iframe src={}></iframe><script>{REPORT} {script}</script>", PAGES[2]),
    );
    let _browser = visit(&home, &daemon, "/check.html");
    assert_eq!(
        reported(&mut daemon),
        format!("true,{}", files.map(|file| file.metadata().unwrap().len().to_string()).join(","))
    );
}

#[test]
#[ignore = "needs testssl, and takes a minute"]
fn testssl_finds_nothing_above_low() {
    let home = Home::over(Protocol::Tls);
    home.put("index.html", "<!doctype html>".repeat(100));
    let (daemon, report) = (home.serve(""), home.path("report.json"));
    let target = format!("localhost:{}", daemon.addresses[0].port());
    let _ = finish(
        Command::new("testssl")
            .args(["--quiet", "--nodns", "none", "--ip", "127.0.0.1", "--jsonfile"])
            .arg(&report)
            .arg(target),
    );
    let findings: Vec<serde_json::Value> = serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    // The test's own certificate is untrusted and long-lived, and static files hold no secret for BREACH.
    let excused = |id: &str| id.starts_with("cert_") || id == "BREACH";
    let severe = |finding: &&serde_json::Value| {
        ["MEDIUM", "HIGH", "CRITICAL", "FATAL"].iter().any(|level| finding["severity"] == *level)
    };
    let found = Vec::from_iter(
        findings.iter().filter(severe).filter(|finding| !excused(finding["id"].as_str().unwrap())),
    );
    assert!(found.is_empty() && findings.len() > 100, "{found:#?}");
}
