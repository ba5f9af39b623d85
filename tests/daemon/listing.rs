use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::Value;

use crate::support::eventually;
use crate::{Daemon, Home, set_time};

fn json(daemon: &Daemon, target: &str) -> Value {
    serde_json::from_str(&daemon.get_with(target, &["Accept: application/json"]).ok()).unwrap()
}

fn column(listing: &Value, name: &str) -> Vec<String> {
    listing["entries"].as_array().unwrap().iter().map(|entry| entry[name].as_str().unwrap().into()).collect()
}

/// Files, and directories that hold an index. Each holds its own name.
pub fn put_awkward_names(home: &Home) -> usize {
    let names: [&[u8]; 9] = [
        b"a_1%3a9.deb",
        b"50% off/",
        b"a {B}/",
        b"d ir#x/",
        b"new\nline",
        b"caf\xe9",
        b"<script>\"&'",
        b"javascript:x",
        b"back\\slash?",
    ];
    for name in names {
        home.put(
            OsStr::from_bytes(&[name, if name.ends_with(b"/") { b"index.html" } else { b"" }].concat()),
            name,
        );
    }
    names.len()
}

#[test]
fn awkward_names_are_listed_linked_and_served() {
    let home = Home::new();
    let (count, daemon) = (put_awkward_names(&home), home.serve("list = true"));
    let (links, page) = (column(&json(&daemon, "/"), "href"), daemon.get("/").ok());
    assert_eq!(links.len(), count);
    for link in links {
        assert!(page.contains(&format!("href=\"{link}\"")) && !link.contains(':'), "{link}");
        assert_eq!(
            daemon.get(&format!("/{link}")).body,
            Vec::from_iter(percent_encoding::percent_decode_str(&link))
        );
    }
    home.put("<i>/a", "");
    assert!(!page.contains("<script") && !daemon.get("/<i>/").ok().contains("<i>"));
}

#[test]
fn only_what_can_be_fetched_is_listed() {
    let home = Home::new();
    home.link("www/inside", home.put("file", "four"));
    home.link("www/outside", home.write("secret", ""));
    home.link("www/dangling", "nowhere");
    home.put(".hidden", "");
    nix::unistd::mkfifo(&home.path("www/fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let listing = json(&home.serve("list = true"), "/");
    assert_eq!(
        (column(&listing, "name"), &listing["entries"][1]["size"]),
        (vec!["file".into(), "inside".into()], &4.into())
    );
}

#[test]
fn it_sorts_by_each_column_with_directories_first() {
    let home = Home::new();
    for (name, size, time) in [("b10", 1, 200), ("B2", 3, 100), ("a", 2, 300), ("z/index.html", 0, 0)] {
        set_time(&home.put(name, "x".repeat(size)), time);
    }
    let daemon = home.serve("list = true");
    let order = |query| column(&json(&daemon, &format!("/?{query}")), "name").join(" ");
    assert_eq!(
        ["", "order=desc", "sort=size", "sort=modified"].map(order),
        ["z a B2 b10", "z b10 B2 a", "z b10 a B2", "z B2 b10 a"]
    );
}

#[test]
fn a_hundred_thousand_entries_come_in_pages_without_a_stall() {
    let home = Home::new();
    // Links are quicker to make than files, and an inode can have this many.
    for number in 0..100_000 {
        match number % 50_000 {
            0 => _ = home.put(number.to_string(), ""),
            step => {
                fs::hard_link(home.path(format!("www/{}", number - step)), home.path(format!("www/{number}")))
                    .unwrap()
            }
        }
    }
    let daemon = home.serve("list = true");
    let before = daemon.process.memory_kib("VmHWM");
    let (first, last) = (json(&daemon, "/?page=49"), json(&daemon, "/?page=50"));
    assert_eq!(
        (&first["total"], &first["next"]),
        (&100_000.into(), &"?sort=name&order=asc&page=50&format=json".into())
    );
    assert_eq!(
        (column(&last, "name"), &last["next"]),
        (Vec::from_iter((98_000..100_000).map(|n| n.to_string())), &Value::Null)
    );
    assert!(daemon.process.memory_kib("VmHWM") - before < 64 << 10);
    assert!(home.ringloop("status", &[]).unwrap().contains("with 0 stalls"));
}

#[test]
fn a_listing_that_a_crowd_shares_has_what_was_there_when_each_asked() {
    let home = Home::new();
    (0..500).for_each(|number| _ = home.put(number.to_string(), ""));
    let daemon = home.serve("list = true");
    let address = daemon.addresses[0];
    std::thread::scope(|scope| {
        for (client, home) in (0..6).zip([&home; 6]) {
            scope.spawn(move || {
                for name in (0..10).map(|round| format!("new-{client}-{round}")) {
                    home.put(&name, "");
                    assert!(crate::support::get(address, "/", &[]).ok().contains(&name));
                }
            });
        }
    });
}

#[test]
fn a_listing_that_is_kept_shows_every_kind_of_change_at_once() {
    let home = Home::new();
    let www = |name: &str| home.path("www").join(name);
    for name in ["d/file", "d/gone", "d/moved", "d/sub/inner", "d/sub/other", "far/inner", "target"] {
        home.put(name, "1");
    }
    home.link("www/d/link", "../target");
    home.link("www/d/far", "../far");
    home.link("www/d/dangling", "../later");
    let daemon = home.serve("list = true");
    let mut wire = daemon.wire();
    let changes: [&dyn Fn(); 13] = [
        &|| _ = home.put("d/new", ""),
        &|| _ = home.put("d/file", "22"),
        &|| set_time(&www("d/file"), 5),
        &|| fs::remove_file(www("d/gone")).unwrap(),
        &|| fs::rename(www("d/moved"), home.path("moved")).unwrap(),
        &|| _ = (fs::hard_link(www("d/file"), home.path("alias")), home.write("alias", "333")),
        &|| _ = home.put("d/sub/new", ""),
        &|| fs::rename(www("d/sub/inner"), home.path("inner")).unwrap(),
        &|| _ = home.put("target", "22"),
        &|| _ = home.put("far/new", ""),
        &|| _ = home.put("later", ""),
        &|| home.link("www/d/link", "../later"),
        &|| _ = (fs::rename(www("d"), www("old")), home.put("d/only", "")),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        ["d/sub", "far"].into_iter().for_each(|directory| set_time(&www(directory), 1));
        let mut list = || wire.get("/d/", &[]).ok();
        eventually(|| {
            let loads = home.status()["cache_loads"].clone();
            list();
            home.status()["cache_loads"] == loads
        });
        let before = list();
        change();
        assert_ne!(list(), before, "change {number}");
    }
    assert!(wire.get("/d/?format=json", &[]).ok().starts_with('{'));
}

#[test]
fn only_a_whole_listing_is_kept_and_writes_that_it_does_not_show_leave_it_so() {
    let home = Home::new();
    (0..200).for_each(|number| _ = home.put(format!("d/{number}"), ""));
    let unshown = ["d/.hidden", "d/logs/a"].map(|name| home.put(name, ""));
    let daemon = home.serve("list = true");
    let mut wire = daemon.wire();
    let mut cost_of = |target: &str, measure: &str| {
        let before = home.status()[measure].as_u64().unwrap();
        (0..4).for_each(|_| _ = wire.get(target, &[]).ok());
        home.status()[measure].as_u64().unwrap() - before
    };
    assert!(cost_of("/d/", "cache_bytes") > 200 * 50);
    assert_eq!(cost_of("/d/?page=2", "cache_bytes"), 0);
    unshown.iter().for_each(|path| fs::write(path, "more").unwrap());
    assert_eq!(cost_of("/d/", "cache_loads"), 0);
}

#[test]
fn the_pages_of_a_large_directory_show_a_change_at_once_in_either_order() {
    let home = Home::new();
    (0..2500).for_each(|number| _ = home.put(number.to_string(), ""));
    home.put("z/index.html", "");
    home.put("y/index.html", "");
    let daemon = home.serve("list = true");
    let names = |query: &str| column(&json(&daemon, &format!("/?{query}")), "name");
    eventually(|| {
        names("order=desc")[..3] == ["z", "y", "2499"] && home.status()["cache_bytes"].as_u64() > Some(10_000)
    });
    assert_eq!(names("page=2").last().unwrap(), "2499");
    home.put("2499", "four");
    assert_eq!(json(&daemon, "/?order=desc")["entries"][2]["size"], 4);
    home.put("2500", "");
    assert_eq!([names("page=2").pop().unwrap(), names("order=desc").remove(2)], ["2500"; 2]);
}
