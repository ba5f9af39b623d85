//! What a client and a programmer are told when a request fails.

use std::io;
use std::process::Command;

use ringloop::http::{Client, RequestError, StatusCode};
use ringloop::stream::Reader;

use crate::Served;

fn failing_server() -> Served {
    Served::new(|lp, request, response| match request.path() {
        "/body" => {
            _ = request.body().collect(lp, 2, |lp, body| response.send_failure(lp, &body.unwrap_err()))
        }
        "/wrapped" => {
            let error = RequestError::new(StatusCode::UNPROCESSABLE_ENTITY, "the year is missing");
            response.send_failure(lp, &ringloop::error_context(error.into(), "cannot write /srv/secret"));
        }
        "/other-stream" => {
            Reader::from("secret").collect(lp, 2, |lp, all| response.send_failure(lp, &all.unwrap_err()));
        }
        "/upstream" => {
            let url = format!("http://{}/not-json?key=secret", request.listener_address());
            Client::new()
                .get(url)
                .fetch_json(lp, |lp, value: io::Result<u8>| response.send_failure(lp, &value.unwrap_err()));
        }
        "/not-json" => response.send(lp, "secret"),
        "/kind" => {
            response.send_failure(lp, &io::Error::new(io::ErrorKind::InvalidData, "/srv/secret is damaged"))
        }
        "/bad-header" => response.header("a", "b\nc").send(lp, ()),
        _ => drop(response),
    })
}

#[test]
fn only_a_fault_of_the_request_is_shown_to_its_client() {
    let server = failing_server();
    let told = |path| server.wire().post(path, "text/plain", "abc").text();
    assert_eq!(told("/body"), "413 Payload Too Large: the body is over 2 bytes\n");
    assert_eq!(told("/wrapped"), "422 Unprocessable Entity: the year is missing\n");
    for path in ["/other-stream", "/upstream", "/kind"] {
        assert_eq!(told(path), "500 Internal Server Error\n", "{path}");
    }
}

/// Runs itself as a program that has no `tracing` subscriber, and reads its standard error.
#[test]
fn no_500_is_silent() {
    const IN_CHILD: &str = "RINGLOOP_TEST_CHILD";
    if std::env::var_os(IN_CHILD).is_some() {
        let server = failing_server();
        for path in ["/kind", "/bad-header", "/dropped"] {
            assert_eq!(server.wire().get(path, &[]).status, 500);
        }
        return crate::support::eventually(|| server.on_loop(|lp, _| lp.stats().jobs) == 0);
    }
    let mut command = Command::new("/proc/self/exe");
    let output = command.args(["no_500_is_silent", "--nocapture"]).env(IN_CHILD, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    for cause in
        ["/srv/secret is damaged", "the header \"a\" has a line break", "its handler dropped it unsent"]
    {
        assert!(said.contains(cause), "{said}");
    }
}
