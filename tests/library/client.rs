use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

use ringloop::flow::Handle;
use ringloop::http::{Client, ClientRequest, Headers, Health, Method, Request, Response, UpstreamGroup};
use ringloop::stream::{self, Reader};
use ringloop::{Done, Loop, is_cancelled};
use serde_json::{Value, json};

use crate::support::{PATIENCE, noise};
use crate::{Served, outcome};

fn handle(lp: &mut Loop, request: Request<'_>, response: Response) {
    match request.path() {
        "/port" => response.send_json(lp, &request.peer_address().unwrap().tcp().unwrap().port()),
        "/loop" => response.status(302).header("Location", "loop").send(lp, "again"),
        "/bytes" => response.send(lp, vec![b'x'; request.query_string().unwrap().parse().unwrap()]),
        "/late" => {
            let body = Reader::from(vec![b'x'; request.query_string().unwrap().parse().unwrap()]);
            let writer = response.stream(lp);
            lp.set_timeout(Duration::from_millis(1), |lp| _ = body.pipe(lp, writer, |_, _| ()));
        }
        "/countdown" => match request.query_string().unwrap().parse::<u8>().unwrap() {
            0 => response.send(lp, ()),
            left => response.status(302).header("Location", format!("/countdown?{}", left - 1)).send(lp, ()),
        },
        "/redirect" => {
            let (status, to): (u16, String) = request.query::<Vec<(u16, String)>>().unwrap().remove(0);
            response.status(status).header("Location", to).send(lp, ());
        }
        "/describe" => {
            let seen = format!(
                "{} {} {}",
                request.method(),
                request.target(),
                request.header("authorization").unwrap_or("-")
            );
            request
                .body()
                .collect(lp, 100, move |lp, body| response.send(lp, format!("{seen} {:?}", body.unwrap())));
        }
        _ => crate::server::handle(lp, request, response),
    }
}

fn text(request: ClientRequest) -> io::Result<String> {
    outcome(|lp, done| request.fetch_text(lp, done))
}

/// For each connection, the replies to give, one to a request, before closing it.
fn scripted(connections: &'static [&[&str]]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for replies in connections {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            for reply in *replies {
                (&mut stream).lines().find(|line| line.as_ref().is_ok_and(String::is_empty));
                stream.get_mut().write_all(reply.as_bytes()).unwrap();
            }
        }
    });
    url
}

#[test]
fn json_goes_both_ways() {
    let (server, value) = (Served::new(handle), json!({ "é": [1, null], "large": "x".repeat(200_000) }));
    let echoed: Value =
        outcome(|lp, done| Client::new().post(server.url("/whole")).json(&value).fetch_json(lp, done))
            .unwrap();
    assert!(echoed == value);
}

#[test]
fn streams_go_both_ways_at_once() {
    let (server, content) = (Served::new(handle), noise(24_000_001, 1));
    let echoed = outcome(|lp, done| {
        let (writer, body) = stream::channel();
        Reader::from(content.clone()).pipe(lp, writer, |_, copied| _ = copied.unwrap());
        Client::new().put(server.url("/echo")).body(body).fetch(lp, done)
    });
    assert!(echoed.unwrap() == content);
}

#[test]
fn a_connection_is_used_again_and_does_not_keep_the_loop_alive() {
    let server = Served::new(handle);
    let (client, url) = (Client::new(), server.url("/port"));
    let step = move |lp: &mut Loop, _, done| client.get(&url).fetch_json::<u16>(lp, done);
    let ports = outcome(|lp, done| ringloop::flow::series(lp, 0..5, step, done)).unwrap();
    assert_eq!(ports, [ports[0]; 5]);
}

#[test]
fn only_a_safe_request_is_repeated_when_a_kept_connection_has_closed() {
    const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
    let (client, url) = (Client::new(), scripted(&[&[OK, ""], &[OK, ""], &[OK]]));
    let task = async move |handle: Handle| {
        let mut results = Vec::new();
        for request in [client.get(&url), client.get(&url), client.post(&url)] {
            results.push(handle.call(|lp, done| request.fetch(lp, done)).await.is_ok());
        }
        results
    };
    assert_eq!(outcome(|lp, done| lp.spawn(task, done)), [true, true, false]);
}

#[test]
fn redirects_are_followed_as_browsers_do() {
    let (server, other) = (Served::new(handle), Served::new(handle));
    let post = |query: &str| {
        Client::new()
            .post(server.url(&format!("/redirect?{query}")))
            .header("Authorization", "secret")
            .body("sent")
    };
    assert_eq!(text(post("303=describe")).unwrap(), "GET /describe secret b\"\"");
    assert_eq!(text(post("307=/describe%3Fa+%C3%A9")).unwrap(), "POST /describe?a%20%C3%A9 secret b\"sent\"");
    assert_eq!(text(post(&format!("308={}", other.url("/describe")))).unwrap(), "POST /describe - b\"sent\"");
    assert_eq!(outcome(|lp, done| post("302=/x").redirects(0).send(lp, done)).unwrap().status, 302);
    assert!(
        text(Client::new().get(server.url("/loop")))
            .unwrap_err()
            .to_string()
            .contains("more than 10 redirects")
    );
}

#[test]
fn every_framing_is_read_and_a_cut_body_is_an_error() {
    let url = scripted(&[
        &["HTTP/1.0 200 OK\r\n\r\nuntil the close"],
        &[
            "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nin\r\n7\r\n chunks\r\n0\r\n\r\n",
        ],
        &["HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort"],
        &["HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nshort\r\n"],
        &["SSH-2.0\r\n\r\n"],
    ]);
    let results = [(); 5].map(|()| text(Client::new().get(&url)).map_err(|error| error.kind()));
    let (cut, garbled) = (Err(io::ErrorKind::UnexpectedEof), Err(io::ErrorKind::InvalidData));
    assert_eq!(results, [Ok("until the close".into()), Ok("in chunks".into()), cut.clone(), cut, garbled]);
}

#[test]
fn each_failure_reaches_the_callback_and_says_what_failed() {
    let (server, client, short) = (Served::new(handle), Client::new(), Duration::from_millis(30));
    let silent_body = || {
        let (writer, reader) = stream::channel();
        std::mem::forget(writer);
        reader
    };
    let cases = [
        (
            client.get(server.url("/never")).timeout(short),
            io::ErrorKind::TimedOut,
            "/never: timed out after 30ms",
        ),
        (client.get(server.url("/never")).idle_timeout(short), io::ErrorKind::TimedOut, "/never: timed out"),
        (
            client.put(server.url("/echo")).body(silent_body()).timeout(short * 10),
            io::ErrorKind::TimedOut,
            "/echo: timed out",
        ),
        (
            client.get(server.url("/large")).max_body(1000),
            io::ErrorKind::FileTooLarge,
            "/large: the body is over 1000 bytes",
        ),
        (client.get(server.url("/dropped")), io::ErrorKind::Other, "/dropped answered 500"),
        (client.get(server.url("/text")), io::ErrorKind::InvalidData, "/text: invalid JSON"),
        (
            client.get("http://127.0.0.1:0/"),
            io::ErrorKind::ConnectionRefused,
            "cannot connect to 127.0.0.1:0",
        ),
        (client.get("ftp://localhost/"), io::ErrorKind::InvalidInput, "does not start with http://"),
        (client.get(server.url("/")).header("X", "a\nb"), io::ErrorKind::InvalidInput, "line break"),
    ];
    for (request, kind, words) in cases {
        let error = outcome(|lp, done| request.fetch_json::<Value>(lp, done)).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn a_request_can_be_cancelled_while_it_connects_or_waits() {
    let server = Served::new(handle);
    for wait in [None, Some(Duration::from_millis(20))] {
        let result = outcome(|lp, done| {
            let call = Client::new().get(server.url("/never")).fetch(lp, done);
            match wait {
                None => assert!(lp.cancel(call)),
                Some(wait) => _ = lp.set_timeout(wait, move |lp| assert!(lp.cancel(call))),
            }
        });
        assert!(is_cancelled(&result.unwrap_err()));
    }
}

#[test]
fn redirects_and_bodies_are_taken_up_to_their_limits() {
    let server = Served::new(handle);
    for (path, limit) in [("/countdown", 10), ("/bytes", 64 << 20)] {
        let succeeds = |count| text(Client::new().get(server.url(&format!("{path}?{count}")))).is_ok();
        assert_eq!([limit, limit + 1].map(succeeds), [true, false], "{path}");
    }
}

#[test]
fn interim_responses_are_handed_over_up_to_their_limit() {
    for (count, succeeds) in [(10_000, true), (10_001, false)] {
        let reply = "HTTP/1.1 102 Wait\r\n\r\n".repeat(count) + "HTTP/1.1 204 Done\r\n\r\n";
        let url = scripted(vec![&*vec![&*reply.leak()].leak()].leak());
        let (heard, hearing) = std::sync::mpsc::channel();
        let request = Client::new().get(url).on_interim(move |_, status, _| heard.send(status).unwrap());
        let reason = outcome(|lp, done| request.send(lp, done)).ok().and_then(|response| response.reason);
        assert_eq!(reason.as_deref(), succeeds.then_some(&b"Done"[..]));
        assert_eq!(hearing.try_iter().filter(|&status| status == 102).count(), 10_000);
    }
}

#[test]
fn headers_that_were_received_cannot_frame_a_request() {
    let server = Served::new(handle);
    let received: Headers =
        outcome(|lp, done| Client::new().get(server.url("/bytes?1")).send(lp, done)).unwrap().headers;
    assert_eq!(received.get("Content-Length"), Some(&b"1"[..]));
    let request = Client::new().post(server.url("/describe")).headers(received).body("four");
    assert_eq!(text(request).unwrap(), "POST /describe - b\"four\"");
}

#[test]
fn a_group_gives_a_stream_to_the_server_that_can_be_reached() {
    let server = Served::new(handle);
    let origins = ["http://127.0.0.1:0", &server.url("")].map(|origin| origin.parse().unwrap());
    let group = UpstreamGroup::new(&origins, &Health::default());
    let request =
        Client::new().request_to_group(&group, Method::POST, "/describe").body(Reader::from("sent"));
    assert_eq!(text(request).unwrap(), "POST /describe - b\"sent\"");
}

#[test]
fn a_kept_connection_holds_each_request_to_its_own_timeout() {
    let server = Served::new(handle);
    let client = Client::new();
    let requests = [
        client.get(server.url("/port")),
        client.get(server.url("/never")).idle_timeout(Duration::from_millis(30)),
    ];
    let task = async move |handle: Handle| {
        let mut errors = Vec::new();
        for request in requests {
            errors.push(handle.call(|lp, done| request.timeout(PATIENCE).fetch(lp, done)).await.err());
        }
        errors
    };
    let errors = outcome(|lp, done| lp.spawn(task, done));
    assert!(
        errors[0].is_none() && errors[1].as_ref().unwrap().to_string().ends_with("after 30ms"),
        "{errors:?}"
    );
}

/// Returns by how much the loop's peak of memory is higher, for each of many clients, if `step` has them get
/// 1 MiB from `path` and not one byte. They take turns, and all that they return is kept to the end.
fn extra_bytes_for_each<T: 'static>(
    path: &str,
    step: fn(&mut Loop, ClientRequest, Done<io::Result<T>>),
) -> u64 {
    const CLIENTS: u64 = 64;
    let server = Served::new(handle);
    let [small, large] = [1, 1 << 20].map(|size| {
        let url = server.url(&format!("{path}?{size}"));
        let step = move |lp: &mut Loop, _, done| step(lp, Client::new().get(&url), done);
        let run = || _ = outcome(|lp, done| ringloop::flow::series(lp, 0..CLIENTS, step, done)).unwrap();
        allocation_counter::measure(run).bytes_max
    });
    large.saturating_sub(small) / CLIENTS
}

#[test]
fn an_idle_connection_holds_no_large_buffer() {
    let each = extra_bytes_for_each("/bytes", |lp, request, done| {
        request
            .send(lp, |lp, response| _ = response.unwrap().body.on_data((), |_, (), _| ()).on_end(lp, done));
    });
    assert!(each < 16 << 10, "{each} bytes");
}

#[test]
fn a_body_is_read_no_further_ahead_than_its_consumer_has_room() {
    for path in ["/bytes", "/late"] {
        let each = extra_bytes_for_each(path, |lp, request, done| {
            request.send(lp, |lp, response| {
                let body = response.unwrap().body;
                body.set_room(1);
                lp.set_timeout(Duration::from_millis(5), |lp| done(lp, Ok(body)));
            });
        });
        assert!(each < 16 << 10, "{each} bytes from {path}");
    }
}
