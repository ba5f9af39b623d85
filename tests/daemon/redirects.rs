//! Routes that redirect.

use crate::Home;
use crate::support::request;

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
fn a_redirect_keeps_the_path_as_it_came() {
    let home = Home::new();
    let daemon = home.start(
        "[[site]]\nlisten = \"127.0.0.1:0\"\nroute.\"/\".redirect = \"https://example.com\"\n\
         route.\"/a/b\".redirect = \"https://example.com/new\"",
    );
    let location = |target| daemon.get(target).header("Location").replace("https://example.com", "");
    for target in ["/group%2Fname", "/wiki/C%2B%2B", "/web/https://x.test/", "/%7e%41;x=[1]?q=%zz|", "//x"] {
        assert_eq!(location(target), target);
    }
    for (target, expected) in [
        ("/%61//b/x%2Fy//z", "/new/x%2Fy//z"),
        ("/a/b/../../a/b/x%2B", "/new/x%2B"),
        ("/x//%2e%2E/a/./b/c/..", "/new/"),
        ("/a/b/..\\..\\x", "/new/..%5C..%5Cx"),
    ] {
        assert_eq!(location(target), expected);
    }
}

#[test]
fn no_path_makes_a_redirect_name_another_host() {
    let home = Home::new();
    let daemon = home.serve("[site.route.\"/old\"]\nredirect = \"/\"");
    let mut wire = daemon.wire();
    let pieces = ["", "/", "\\", "/.", "/x/..", "%2F", "%5C", "%09", "@"];
    for (first, second) in pieces.iter().flat_map(|first| pieces.map(|second| (first, second))) {
        let target = format!("/old/{first}{second}/evil.example");
        let location = wire.get(&target, &[]).header("Location");
        assert!(location.starts_with('/') && !location[1..].starts_with(['/', '\\']), "{target}: {location}");
    }
    assert_eq!(["/old//", "/old/"].map(|target| wire.get(target, &[]).header("Location")), ["/"; 2]);
}
