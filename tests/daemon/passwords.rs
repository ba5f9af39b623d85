//! What a password or a token covers, and what no route gives away.

use crate::routes::{application, basic};
use crate::support::eventually;
use crate::{Home, SITE};

/// A password file that lets in ann, with the password pw.
pub const USERS: &str = "ann:$apr1$abcdefgh$5VEbMkemELfbhC5ck.U.z1\n";
pub const PASSWORD: &str = "auth = { htpasswd = \"users\" }\n";

#[test]
fn a_password_guards_a_route_and_edits_need_no_reload() {
    let home = Home::new();
    home.write("private/a", "secret");
    // Each is `htpasswd`'s hash of "pass: é", with -B, -m, -2 and -5.
    let users = "bcrypt:$2y$05$PBJ1vzhxBJDwAsy4pHlgl.3za3etlqqdCC7zmniq6je/EnNFhChAe\r\n\
                 apr1:$apr1$NNhsJacj$75Jpe3TK6ObLiyl/yA3GE.\r\n\
                 sha256:$5$7F4C9GtrPniWeb4p$/KfXmUqK4LrI3fsXU3AkLJO76oJ5eFIzgoNEl827UeB\r\n\
                 sha512:$6$5N8v3cFT1xHlOKO9$EGoZO9u81YUKnSt7v5whfm96GUJuY.ggOsEPHuM03AaviUGdl3GV9rzUBjrp.bKYR9KVu7p9asRdl1e7BUAQa0\r\n";
    home.write("users", format!("\u{feff}# Users\r\n\r\n{users}"));
    let daemon = home.serve("[site.route.\"/private\"]\ndir = \"private\"\nauth = { htpasswd = \"users\", realm = \"Our \\\"team\\\"\" }");
    let status = |credentials: &str| daemon.get_with("/private/a", &[&basic(credentials)]).status;
    for user in ["bcrypt", "apr1", "sha256", "sha512"] {
        assert_eq!(
            [format!("{user}:pass: é"), format!("{user}:pass"), format!("{user}:")]
                .map(|given| status(&given)),
            [200, 401, 401],
            "{user}"
        );
    }
    assert_eq!(["nobody:pass: é", "no colon"].map(status), [401; 2]);
    for target in ["/private/a", "/x/../%70rivate//a", "/private/missing"] {
        assert_eq!(
            daemon.get(target).header("WWW-Authenticate"),
            r#"Basic realm="Our \"team\"", charset="UTF-8""#
        );
    }
    home.put("PRIVATE/a", "the same file, if case is ignored");
    assert_eq!(daemon.get("/PRIVATE/a").status, 404);
    home.write("users", users.replace("apr1:", "renamed:").replace('\n', ""));
    eventually(|| status("apr1:pass: é") == 401);
    assert_eq!(status("renamed:pass: é"), 200);
}

#[test]
fn a_password_covers_the_routes_below_it_until_one_says_otherwise() {
    let home = Home::new();
    home.write("users", USERS);
    home.write("others", USERS.replace("ann", "bob"));
    let proxy = format!("proxy = \"{}\"", application(""));
    let route = |prefix: &str, auth: &str| format!("[site.route.\"{prefix}\"]\n{proxy}\n{auth}\n");
    let routes = [
        route("/admin/export/csv", ""),
        route("/admin", PASSWORD),
        route("/admin-tools", ""),
        route("/admin/hook", "auth = false"),
        route("/admin/hook/v2", ""),
        route("/admin/hook/log", PASSWORD),
        route("/admin/bob", "auth = { htpasswd = \"others\" }"),
        route("/admin/bob/x", ""),
    ];
    let daemon = home.serve(&routes.concat());
    for (target, expected) in [
        ("/admin/export/csv/users", [401, 200, 401]),
        ("/admin/EXPORT/csv", [401, 200, 401]),
        ("/admin-tools", [200; 3]),
        ("/admin/hook", [200; 3]),
        ("/admin/hook/v2", [200; 3]),
        ("/admin/hook/log", [401, 200, 401]),
        ("/admin/hook/LOG", [404; 3]),
        ("/admin/hook/../export", [400; 3]),
        ("/admin/bob/x", [401, 401, 200]),
    ] {
        let statuses = ["", "ann:pw", "bob:pw"].map(|user| daemon.get_with(target, &[&basic(user)]).status);
        assert_eq!(statuses, expected, "{target}");
    }

    let daemon = home.start(
        &(SITE.replace("[site.route", &format!("{PASSWORD}[site.route")) + &route("/hook", "auth = false")),
    );
    assert_eq!(["/", "/hook"].map(|target| daemon.get(target).status), [401, 200]);
}

#[test]
fn a_bad_line_shuts_out_only_its_own_user_and_check_points_at_it() {
    let home = Home::new();
    home.put("a", "");
    home.write("store/a", "");
    let locked = USERS.replace("ann:", "gone:!");
    let twice = [USERS.replace("ann", "gone"), USERS.replace("abcdefgh", "changed")].concat();
    let users = [locked.as_bytes(), b"caf\xe9:x\nno colon\n", USERS.as_bytes(), twice.as_bytes()].concat();
    home.write("users", &users);
    home.write("tokens", "two words\npw\n");
    let mut daemon = home.serve(&format!("{PASSWORD}[site.route.\"/s\"]\nstore = \"store\"\nauth = false\nwrite = {{ tokens_file = \"tokens\" }}"));
    let said = daemon.process.said.join("\n");
    assert!(said.contains("line 1 is not USER:HASH") && said.contains("line 1 is not one token"), "{said}");
    for (target, user, status) in
        [("/a", "ann:pw", 200), ("/a", "gone:pw", 401), ("/s/a", ":pw", 200), ("/s/a", ":two words", 401)]
    {
        assert_eq!(daemon.get_with(target, &[&basic(user)]).status, status, "{user}");
    }
    assert!(home.ringloop("check", &[]).unwrap_err().contains("users, line 1 is not USER:HASH"));

    home.write("users", format!("{}broken\n", USERS.replace("ann", "bob")));
    assert_eq!(daemon.get_with("/a", &[&basic("bob:pw")]).status, 200);
    daemon.process.says("line 2 is not USER:HASH");
    assert!(home.ringloop("reload", &[]).unwrap().contains("line 2 is not USER:HASH"));
}

#[test]
fn a_store_is_read_by_its_writers_unless_the_config_says_otherwise() {
    let home = Home::new();
    home.put("a", "");
    home.write("users", USERS);
    home.write("tokens", "token");
    for (settings, expected) in [
        ("", [401, 401, 200]),
        ("read = \"anyone\"", [200; 3]),
        (PASSWORD, [401, 200, 401]),
        (&format!("{PASSWORD}read = \"anyone\""), [401, 200, 401]),
    ] {
        let daemon = home.start(&format!(
            "{}write = {{ tokens_file = \"tokens\" }}\n{settings}",
            SITE.replace("dir", "store")
        ));
        let statuses = ["", "ann:pw", ":token"].map(|user| daemon.get_with("/a", &[&basic(user)]).status);
        assert_eq!(statuses, expected, "{settings}");
    }
}

#[test]
fn guarded_directories_and_stores_have_no_url_through_an_open_one() {
    let home = Home::new();
    home.write("users", USERS);
    home.write("tokens", "token");
    for name in
        ["open", "private/a", "private/sub/a", "private/shown/a", "uploads/a", "public/a", "report.html"]
    {
        home.put(name, "");
    }
    home.link("www/latest", "private");
    let daemon = home.serve(&format!(
        "list = true\nextensionless = true\n\
         [site.route.\"/members\"]\ndir = \"www/private\"\nlist = true\n{PASSWORD}\
         [site.route.\"/members/below\"]\ndir = \"www/private/sub\"\n\
         [site.route.\"/shown\"]\ndir = \"www/private/shown\"\n\
         [site.route.\"/report.html\"]\nproxy = \"{}\"\n{PASSWORD}\
         [site.route.\"/up\"]\nstore = \"www/uploads\"\nwrite = {{ tokens_file = \"tokens\" }}\n\
         [site.route.\"/pub\"]\nstore = \"www/public\"\nwrite = {{ tokens_file = \"tokens\" }}\nread = \"anyone\"",
        application("")
    ));
    for target in ["/private/a", "/private/", "/latest/a", "/private/sub/a", "/uploads/a", "/report"] {
        assert_eq!(daemon.get(target).status, 404, "{target}");
    }
    let listing = daemon.get("/").ok();
    assert!(
        listing.contains("public")
            && !["private", "uploads", "latest"].iter().any(|name| listing.contains(name))
    );
    for target in ["/open", "/shown/a", "/public/a", "/members/a", "/members/sub/a", "/members/below/a"] {
        assert_eq!(daemon.get_with(target, &[&basic("ann:pw")]).status, 200, "{target}");
    }
}

#[test]
fn the_servers_own_files_are_never_served() {
    let home = Home::new();
    home.write("users", USERS);
    home.write("tokens", "token");
    home.write("notes", "");
    let daemon = home.start(&format!(
        "access_log = \"log\"\n{}[site.route.\"/staff\"]\ndir = \".\"\n{PASSWORD}\
         [[site]]\nlisten = \"127.0.0.2:0\"\ntls = {{ cert = \"site.cert\", key = \"site.key\" }}\n\
         [site.route.\"/\"]\nstore = \"www\"\nwrite = {{ tokens_file = \"tokens\" }}",
        SITE.replace("www", ".")
    ));
    home.link("alias", "site.key");
    let status = |target: &str| daemon.get_with(target, &[&basic("ann:pw")]).status;
    for name in ["ringloop.toml", "users", "tokens", "site.key", "alias"] {
        assert_eq!([status(&format!("/{name}")), status(&format!("/staff/{name}"))], [404; 2], "{name}");
    }
    assert_eq!(["/notes", "/log", "/staff/log"].map(status), [200, 404, 200]);
}
