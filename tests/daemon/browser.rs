//! In headless Chromium. Each page does its own checking, and reports by asking for `/report`.

use std::process::Command;

use crate::support::child::Running;
use crate::{Daemon, Home, SITE, finish};

pub const REPORT: &str = "const report = text => fetch('/report?' + text); \
                      onerror = text => report('failed:' + text); onunhandledrejection = event => report('failed:' + event.reason);";

pub fn visit(home: &Home, daemon: &Daemon, path: &str) -> Running {
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--ignore-certificate-errors",
        "--remote-debugging-port=0",
    ]);
    chromium.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
    chromium.args(nix::unistd::Uid::effective().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", home.path("profile").display())).arg(daemon.url(path));
    Running::start(chromium)
}

#[track_caller]
pub fn reported(daemon: &mut Daemon) -> String {
    daemon.process.says("GET /report?").split(['?', ' ']).nth(7).unwrap().into()
}

#[test]
#[ignore = "needs Chromium"]
fn an_app_loads_by_a_deep_link_and_survives_a_swap_before_its_script() {
    let home = Home::new();
    for number in [1, 2] {
        let app = format!(
            "{REPORT} report('loaded:' + location.pathname);
             while (await (await fetch('/version.txt')).text() == '{number}') await new Promise(go => setTimeout(go, 20));
             report('lazy:' + (await import('./lazy-{number}.js')).default);"
        );
        home.write(
            format!("{number}/index.html"),
            format!("<!doctype html><script type=module src=/assets/app-{number}.js></script>"),
        );
        home.write(format!("{number}/assets/app-{number}.js"), app);
        home.write(format!("{number}/assets/lazy-{number}.js"), format!("export default {number}"));
        home.write(format!("{number}/version.txt"), number.to_string());
    }
    home.link("current", "1");
    let mut daemon = crate::deploys::serve_app(&home, "1h");
    let _browser = visit(&home, &daemon, "/users/jane.doe");
    assert_eq!(reported(&mut daemon), "loaded:/users/jane.doe");
    home.link("current", "2");
    assert_eq!(reported(&mut daemon), "lazy:1");
}

/// A minute of noise, which is too large for the cache.
pub fn put_video(home: &Home) {
    let source = ["-f", "lavfi", "-i", "testsrc=duration=60:size=320x240:rate=10,noise=alls=60:allf=t"];
    finish(
        Command::new("ffmpeg")
            .args(source)
            .args(["-c:v", "libvpx", "-b:v", "4M", "-deadline", "realtime"])
            .arg(home.path("www/video.webm")),
    )
    .unwrap();
    assert!(home.path("www/video.webm").metadata().unwrap().len() > 10 << 20);
}

#[test]
#[ignore = "needs Chromium and ffmpeg"]
fn a_video_seeks() {
    let home = Home::new();
    put_video(&home);
    let script = "v.onloadedmetadata = () => v.currentTime = 55; v.onseeked = () => report('at:' + v.currentTime); v.onerror = () => report('failed')";
    home.put("index.html", format!("<!doctype html><video id=v src=video.webm preload=metadata></video><script>{REPORT} {script}</script>"));
    let mut daemon = home.start(&format!("access_log = \"stdout\"\n{SITE}"));
    let _browser = visit(&home, &daemon, "/");
    assert_eq!(reported(&mut daemon), "at:55");
    assert!(daemon.process.said.iter().any(|line| line.contains("/video.webm HTTP/1.1\" 206")));
}

#[test]
#[ignore = "needs Chromium"]
fn every_link_of_a_listing_opens() {
    let home = Home::new();
    let names = crate::listing::put_awkward_names(&home);
    let script = "onload = async () => {
        const replies = await Promise.all([...frames[0].document.links].map(link => fetch(link.href)));
        report(replies.filter(reply => reply.ok).length + '/' + replies.length);
    }";
    home.write(
        "check/index.html",
        format!("<!doctype html><iframe src=/></iframe><script>{REPORT} {script}</script>"),
    );
    let mut daemon = home.start(&format!(
        "access_log = \"stdout\"\n{SITE}list = true\n[site.route.\"/check\"]\ndir = \"check\""
    ));
    let _browser = visit(&home, &daemon, "/check/");
    assert_eq!(reported(&mut daemon), format!("{0}/{0}", names + 3));
}
