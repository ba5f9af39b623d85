use base64::Engine;

use crate::support::{eventually, request};
use crate::{Home, SITE};

#[test]
fn the_longest_prefix_wins_on_whole_segments_of_the_clean_path() {
    let home = Home::new();
    for name in ["www/ab", "www/x", "a/x", "a/bc", "b/x", "accent/x"] {
        home.write(name, name);
    }
    let daemon = home.serve("[site.route.\"/a/b/\"]\ndir = \"b\"\n[site.route.\"/a\"]\ndir = \"a\"\n[site.route.\"/é 1\"]\ndir = \"accent\"");
    let targets = ["/ab", "/a/x", "/a/bc", "/a/b/x", "/a//%62/./x", "/a/b/../../x", "/%C3%A9%201/x"];
    assert_eq!(
        targets.map(|target| daemon.get(target).ok()),
        ["www/ab", "a/x", "a/bc", "b/x", "b/x", "www/x", "accent/x"]
    );
    assert_eq!(["/a%2Fb/x", "/../x", "/%zz"].map(|target| daemon.get(target).status), [400; 3]);
}

#[test]
fn a_host_gets_its_exact_site_then_the_longest_wildcard() {
    let site = |hosts: &str, name: &str| {
        format!("[[site]]\nlisten = \"127.0.0.1:0\"\nhosts = {hosts}\nroute.\"/\".redirect = \"/{name}\"\n")
    };
    let home = Home::new();
    let daemon = home.start(
        &[
            site("\"*.example.com\"", "wide"),
            site("[\"*.b.example.com\"]", "narrow"),
            site("[\"A.example.com\", \"[::1]\"]", "exact"),
        ]
        .concat(),
    );
    let site_of = |host: &str| daemon.get_with("/", &[&format!("Host: {host}")]);
    let hosts = ["a.EXAMPLE.com.:80", "[::1]:80", "x.b.example.com", "x.y.example.com"];
    assert_eq!(
        hosts.map(|host| site_of(host).header("Location")),
        ["/exact/", "/exact/", "/narrow/", "/wide/"]
    );
    assert_eq!(["example.com", "notexample.com"].map(|host| site_of(host).status), [421; 2]);
}

#[test]
fn a_redirect_keeps_the_rest_of_the_path_and_the_query() {
    let home = Home::new();
    let daemon = home.serve(
        "[site.route.\"/old\"]\nredirect = \"https://example.com/new/\"\n\
         [site.route.\"/top\"]\nredirect = \"/\"\n\
         [site.route.\"/soon\"]\nredirect = \"/s?from=soon#end\"\ntemporary = true",
    );
    let cases = [
        ("GET", "/old", 301, "https://example.com/new/"),
        ("GET", "/old/a%20b,c%0D%0A?q=%2F", 301, "https://example.com/new/a%20b,c%0D%0A?q=%2F"),
        ("POST", "/old/x", 308, "https://example.com/new/x"),
        ("GET", "/top//example.org", 301, "/example.org"),
        ("GET", "/top/\\example.org", 301, "/%5Cexample.org"),
        ("GET", "/soon/x?a=1", 302, "/s/x?from=soon&a=1#end"),
    ];
    for (method, target, status, location) in cases {
        let reply = daemon.wire().send(request(method, target, &[])).reply();
        assert_eq!((reply.status, reply.header("Location")), (status, location.into()));
    }
}

#[test]
fn a_routes_headers_add_to_its_sites_and_errors_are_never_cached() {
    let home = Home::new();
    home.put("a", "");
    let site = SITE.replace(
        "[site.route",
        "headers = { Site = \"s\", Both = \"site\", Cache-Control = \"max-age=60\" }\n[site.route",
    );
    let daemon = home.start(&format!("{site}headers = {{ both = \"route\", Link = [\"<a>\", \"<b>\"] }}"));
    for (target, cache_control) in [("/a", "max-age=60"), ("/missing", "no-store")] {
        let reply = daemon.get(target);
        assert_eq!(
            ["Site", "Both", "Link", "Cache-Control"].map(|name| reply.header(name)),
            ["s", "route", "<a>, <b>", cache_control]
        );
    }
}

#[test]
fn an_error_page_keeps_its_status_whatever_the_request_asks() {
    let home = Home::new();
    let page = home.put("errors/404.html", "not here");
    let daemon = home.serve("error_pages = { 404 = \"errors/404.html\" }\nimmutable = [\"/**\"]");
    for (target, header) in [("/missing", "Range: bytes=0-1"), ("/.hidden", "If-None-Match: *")] {
        let reply = daemon.get_with(target, &[header]);
        assert_eq!(
            (reply.status, reply.text(), reply.header("Cache-Control")),
            (404, "not here".into(), "no-store".into())
        );
    }
    std::fs::remove_file(page).unwrap();
    assert_eq!(daemon.get("/missing").text(), "404 Not Found\n");
}

#[test]
fn extensionless_urls_are_an_option() {
    let home = Home::new();
    for name in ["about.html", "about/team.html", "both", "both.html"] {
        home.put(name, name);
    }
    let daemon = home.serve("extensionless = true\n[site.route.\"/off\"]\ndir = \"www\"");
    assert_eq!(
        ["/about", "/about/team", "/both"].map(|target| daemon.get(target).ok()),
        ["about.html", "about/team.html", "both"]
    );
    assert_eq!(daemon.get("/about").header("Content-Type"), "text/html; charset=utf-8");
    assert_eq!(daemon.get("/off/about/team").status, 404);
}

pub fn basic(credentials: &str) -> String {
    format!("Authorization: Basic {}", base64::prelude::BASE64_STANDARD.encode(credentials))
}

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
fn explain_says_what_a_url_gets_and_why() {
    let home = Home::new();
    home.put("app.js", "x".repeat(100));
    home.put("app.js.br", "small");
    home.configure(SITE);
    let explain = |arguments: &[&str], expected: &[&str]| {
        let said = home.ringloop("explain", arguments).unwrap();
        assert!(expected.iter().all(|words| said.contains(words)), "{said}");
    };
    explain(
        &["http://example.com/app.js", "-H", "Accept-Encoding: br"],
        &["site 1", "route is \"/\"", "www/app.js.br", "200 OK", "Content-Encoding: br"],
    );
    explain(&["/nothing"], &["www/nothing\" does not exist", "404 Not Found"]);
    explain(&["/.env"], &["start with a dot", "404 Not Found"]);
    assert!(
        home.ringloop("explain", &["http://localhost:1/"]).unwrap_err().contains("no site listens on port 1")
    );
}
