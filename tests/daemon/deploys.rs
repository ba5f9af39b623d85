//! Single-page apps, and releases that are swapped under traffic.

use crate::support::eventually;
use crate::{Daemon, Home};

const HTML: &str = "Accept: text/html,*/*;q=0.8";

pub fn serve_app(home: &Home, keep: &str) -> Daemon {
    let route =
        format!("dir = \"current\"\nspa = true\nimmutable = [\"/assets/**\"]\nkeep_previous = \"{keep}\"");
    home.start(&format!("access_log = \"stdout\"\n{}", crate::SITE.replace("dir = \"www\"", &route)))
}

fn release(home: &Home, number: u32) {
    for name in ["index.html".into(), format!("assets/app-{number}.js"), format!("only-in-{number}.html")] {
        home.write(format!("release-{number}/{name}"), format!("{number}"));
    }
    home.link("current", format!("release-{number}"));
}

#[test]
fn a_swap_is_seen_at_once_and_old_assets_stay() {
    let home = Home::new();
    release(&home, 1);
    let daemon = serve_app(&home, "1h");
    assert_eq!(daemon.get("/").ok(), "1");
    for number in [2, 3] {
        release(&home, number);
        assert_eq!(daemon.get("/").ok(), number.to_string());
    }
    home.ringloop("reload", &[]).unwrap();
    assert_eq!([1, 2, 3].map(|number| daemon.get(&format!("/assets/app-{number}.js")).ok()), ["1", "2", "3"]);
    assert_eq!(daemon.get("/only-in-1.html").status, 404);
    std::fs::remove_dir_all(home.path("release-1")).unwrap();
    assert_eq!(daemon.get("/assets/app-1.js").status, 404);
}

#[test]
fn old_assets_go_when_their_time_is_up() {
    let home = Home::new();
    release(&home, 1);
    let daemon = serve_app(&home, "300ms");
    daemon.get("/").ok();
    release(&home, 2);
    eventually(|| daemon.get("/assets/app-1.js").status == 404);
}

#[test]
fn pages_get_the_shell_and_missing_assets_never_do() {
    let home = Home::new();
    release(&home, 1);
    let daemon = serve_app(&home, "0s");
    for (target, headers) in
        [("/user/jane.doe", &[HTML][..]), ("/a/b/", &[HTML]), ("/by-curl", &["Accept: */*"])]
    {
        let reply = daemon.get_with(target, headers);
        assert_eq!((reply.ok(), reply.header("Cache-Control")), ("1".into(), "no-cache".into()), "{target}");
    }
    let fetched = &["Accept: */*", "Sec-Fetch-Dest: empty"][..];
    for (target, headers) in [
        ("/assets/x.js", &[HTML][..]),
        ("/assets/x", &[HTML]),
        ("/x.css", &[HTML]),
        ("/api/x", fetched),
        ("/.env", &[HTML]),
    ] {
        let reply = daemon.get_with(target, headers);
        assert_eq!((reply.status, reply.header("Cache-Control")), (404, "no-store".into()), "{target}");
    }
    assert_eq!(daemon.get("/assets/app-1.js").header("Cache-Control"), "max-age=31536000, immutable");
}

#[test]
fn a_navigation_gets_the_shell_whatever_its_path_looks_like() {
    let home = Home::new();
    release(&home, 1);
    let daemon = serve_app(&home, "0s");
    let secure = [HTML, "Sec-Fetch-Mode: navigate", "Sec-Fetch-Dest: document"];
    let insecure = [HTML, "Upgrade-Insecure-Requests: 1"];
    for target in ["/package/chart.js", "/blob/main/.gitignore", "/assets/x"] {
        assert_eq!(
            [daemon.get_with(target, &secure).ok(), daemon.get_with(target, &insecure).ok()],
            ["1"; 2]
        );
        assert!(
            daemon.get_with(target, &["Sec-Fetch-Dest: script", "Sec-Fetch-Mode: no-cors"]).status >= 400
        );
    }
}
