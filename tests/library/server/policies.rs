//! Header policies, on what handlers send and on what the server answers by itself.

use std::num::NonZeroU32;
use std::rc::Rc;
use std::time::Duration;

use ringloop::Builder;
use ringloop::http::{ClientLimits, HeaderPolicy, Limits, Rate, Request, Response};

use crate::Served;
use crate::observed::speak;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{Reply, Wire};

over_each_protocol!(each_rule_changes_what_it_names, the_servers_own_errors_get_the_policy);

/// Serves answers with the status in the path and the fields that the request has behind `Echo-`.
fn serve(protocol: Protocol, policy: HeaderPolicy) -> Served {
    let mut limits = Limits::default();
    limits.body_bytes = 10;
    limits.body_timeout = Duration::from_millis(100);
    limits.response_timeout = Duration::from_millis(100);
    let own = policy.clone();
    let served = Served::with(Builder::new(), limits, |_| {
        let policy = Rc::new(own);
        move |lp: &mut ringloop::Loop, request: Request<'_>, response: Response| {
            let mut response = response.header_policy(Rc::clone(&policy));
            for (name, value) in request.headers() {
                if let Some(name) = name.to_lowercase().strip_prefix("echo-") {
                    response = response.header(name, value);
                }
            }
            match request.path() {
                "/never" => _ = lp.insert((request.save(), response)),
                "/dropped" => drop(response),
                "/personal" => response.personal().send(lp, ()),
                path => response.status(path[1..].parse::<u16>().unwrap()).send(lp, ()),
            }
        }
    });
    served.on_loop(move |_, server| server.set_refusal_policy(move |_, _| Some(Rc::new(policy.clone()))));
    speak(&served, protocol);
    served
}

fn get(server: &Served, protocol: Protocol, path: &str, headers: &[&str]) -> Reply {
    protocol.connect(server.address).send("GET", path, headers, &[]).unwrap()
}

fn each_rule_changes_what_it_names(protocol: Protocol) {
    let mut policy = HeaderPolicy::new();
    policy.set("Set", "ours").unwrap();
    policy.add("Vary", "Origin").unwrap();
    policy.set_default("Default", "ours").unwrap();
    policy.remove("Gone");
    let server = serve(protocol, policy);
    let fields = |headers| {
        let reply = get(&server, protocol, "/200", headers);
        ["Set", "Vary", "Default", "Gone", "Other"].map(|name| reply.header(name))
    };
    assert_eq!(fields(&["Echo-Other: x"]), ["ours", "Origin", "ours", "", "x"]);
    let all = ["Echo-Set: x", "Echo-Vary: Cookie", "Echo-Default: x", "Echo-Gone: x", "Echo-Other: x"];
    assert_eq!(fields(&all), ["ours", "Cookie, Origin", "x", "", "x"]);
    assert_eq!(fields(&["Echo-Vary: Origin"])[1], "Origin");
}

fn the_servers_own_errors_get_the_policy(protocol: Protocol) {
    let mut policy = HeaderPolicy::new();
    policy.set("Strict-Transport-Security", "max-age=9").unwrap();
    policy.set("X-Content-Type-Options", "nosniff").unwrap();
    policy.cache("Cache-Control", "public, max-age=9").unwrap();
    let server = serve(protocol, policy);
    let post =
        |length: &str| protocol.connect(server.address).begin("POST", "/never", &[length]).reply().unwrap();
    let mut replies = vec![
        post("Content-Length: 5"),
        post("Content-Length: 11"),
        get(&server, protocol, "/never", &["Expect: a miracle"]),
        get(&server, protocol, "/dropped", &[]),
        get(&server, protocol, "/never", &[]),
    ];
    let rate = Rate { requests: NonZeroU32::MIN, period: Duration::from_hours(1) };
    server.on_loop(move |_, server| server.set_client_limits(Some(ClientLimits::new(None, Some(rate)))));
    get(&server, protocol, "/200", &[]);
    replies.push(get(&server, protocol, "/200", &[]));
    assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.status)), [408, 413, 417, 500, 504, 429]);
    for reply in replies {
        let fields = ["Strict-Transport-Security", "X-Content-Type-Options", "Cache-Control"];
        assert_eq!(fields.map(|name| reply.header(name)), ["max-age=9", "nosniff", "no-store"], "{reply:?}");
    }
}

#[test]
fn caching_fields_never_make_a_private_answer_shareable() {
    let mut policy = HeaderPolicy::new();
    policy.cache("Cache-Control", "public, s-maxage=99, max-age=9").unwrap();
    policy.cache("CDN-Cache-Control", "max-age=99").unwrap();
    let open = serve(Protocol::Plain, policy.clone());
    policy.keep_private();
    let guarded = serve(Protocol::Plain, policy);
    let private = ["private, max-age=9", ""];
    let cases: [(&Served, &str, &[&str], [&str; 2]); 13] = [
        (&open, "/200", &[], ["public, s-maxage=99, max-age=9", "max-age=99"]),
        (&open, "/404", &[], ["", ""]),
        (&open, "/200", &["Echo-Cache-Control: no-store"], ["no-store", ""]),
        (&open, "/200", &["Echo-Expires: 0"], ["", ""]),
        (&open, "/302", &["Echo-Set-Cookie: a=b"], private),
        (&open, "/200", &["Echo-Vary: Accept, cookie"], private),
        (&open, "/personal", &[], private),
        (&guarded, "/200", &[], private),
        (&guarded, "/404", &[], ["private", ""]),
        (&guarded, "/200", &["Echo-Expires: Fri, 01 Jan 2100 00:00:00 GMT"], ["private", ""]),
        (
            &guarded,
            "/200",
            &["Echo-Cache-Control: Public, max-age=9", "Echo-CDN-Cache-Control: max-age=9"],
            private,
        ),
        (&guarded, "/200", &["Echo-Cache-Control: no-store"], ["no-store", ""]),
        (&guarded, "/200", &["Echo-Cache-Control: no-cache"], ["no-cache", ""]),
    ];
    for (server, path, headers, expected) in cases {
        let reply = Wire::connect(server.address).get(path, headers);
        assert_eq!(
            ["Cache-Control", "CDN-Cache-Control"].map(|name| reply.header(name)),
            expected,
            "{path} {headers:?}"
        );
    }
}
