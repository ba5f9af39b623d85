//! Under seccomp filters, as containers have them.

use crate::support::noise;
use crate::{Home, SITE, finish, store, wrapped};

const CONFINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/confine");
const PROFILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/seccomp.json");

#[test]
#[ignore = "needs python3-seccomp"]
fn a_refused_ring_is_explained_everywhere_and_serving_goes_on() {
    // The second is as gVisor is.
    for (refusal, fix) in [
        ("EPERM", "seccomp.json"),
        ("ENOSYS:openat2", "seccomp.json"),
        ("ENOMEM", "ulimit -l"),
        ("EINVAL", "Linux 6.1"),
    ] {
        let (home, wrapper) = (Home::new(), [CONFINE, refusal]);
        home.put("a/b", "file");
        let daemon = home.start_under(&wrapper, SITE);
        assert_eq!([daemon.get("/a/b").ok(), home.status()["backend"].to_string()], ["file", "\"epoll\""]);
        let said = [
            home.ringloop("status", &[]).unwrap(),
            finish(wrapped(&wrapper).arg("doctor")).unwrap(),
            daemon.stop(),
        ];
        assert!(
            said.iter().all(|said| said.contains("epoll") && said.matches(fix).count() == 1),
            "{said:#?}"
        );

        home.configure(&format!("backend = \"io_uring\"\n{SITE}"));
        let refused = finish(&mut home.prepare(wrapped(&wrapper), "run")).unwrap_err();
        assert!(refused.starts_with("error: cannot set up io_uring") && refused.contains(fix), "{refused}");
    }
}

#[test]
fn epoll_can_be_chosen() {
    let home = Home::new();
    let daemon = home.start(&format!("backend = \"epoll\"\n{SITE}"));
    assert!(
        daemon.get("/").status == 404
            && home.status()["backend"] == "epoll"
            && !daemon.stop().contains("WARN")
    );
}

/// `.ci/run` also runs the whole suite under it.
#[test]
#[ignore = "needs python3-seccomp"]
fn the_shipped_profile_allows_the_ring() {
    let home = Home::new();
    let config =
        format!("backend = \"io_uring\"\n{SITE}[site.route.\"/s\"]\nstore = \"www\"\n{}", store::OPEN);
    let daemon = home.start_under(&[CONFINE, PROFILE], &config);
    assert_eq!(store::put(&daemon, "a", &[], noise(9 << 20, 1)).status, 201);
    assert!(daemon.get("/a").body == noise(9 << 20, 1) && !daemon.stop().contains("ERROR"));
    assert!(
        finish(std::process::Command::new(CONFINE).args([PROFILE, "unshare", "--user", "true"])).is_err()
    );
}
