//! What layers and proxies are made of: filters, replies, interim responses and requests that change.

use std::io;
use std::rc::Rc;

use ringloop::http::{Body, Headers, Method, Next, Reply, Request, Response, StatusCode};
use ringloop::stream::{Pulled, Reader, Source, Transform};
use ringloop::{Builder, Bytes, Loop, Stored};

use crate::Served;
use crate::observed::speak;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::request;

over_each_protocol!(
    filters_see_the_reply_from_the_inside_out,
    a_transform_keeps_trailers,
    a_source_that_drops_a_pull_cuts_its_response,
    a_layer_can_change_the_request,
    interim_responses_come_before_the_answer,
    a_reply_cannot_bring_framing_of_its_own,
);

fn serve(protocol: Protocol, build: fn() -> Next) -> Served {
    let served = Served::with(Builder::new(), Default::default(), move |_| build().into_handler());
    speak(&served, protocol);
    served
}

/// A layer that adds its name to a field, a turn of the loop after the reply has come.
fn signing(name: &'static str, next: Next) -> Next {
    Next::new(move |lp, request, response| {
        let filter = move |lp: &mut Loop, mut reply: Reply, response: Response| {
            reply.headers.append("Signed", name).unwrap();
            lp.defer(|lp| response.reply(lp, reply));
        };
        next.call(lp, request, response.header(name, "before").intercept(filter));
    })
}

fn filters_see_the_reply_from_the_inside_out(protocol: Protocol) {
    let server = serve(protocol, || {
        let handler =
            Next::new(|lp, _, response| response.status(201).header("Signed", "handler").send(lp, "made"));
        signing("outer", signing("inner", handler))
    });
    for (method, body) in [("GET", "made"), ("HEAD", "")] {
        let reply = protocol.send(server.address, method, "/", &[], &[]).unwrap();
        assert_eq!((reply.status, reply.text()), (201, body.into()));
        let fields = ["Signed", "inner", "outer", "Content-Length"].map(|name| reply.header(name));
        assert_eq!(fields, ["handler, inner, outer", "before", "before", "4"]);
    }
}

/// Holds everything back, and then gives it in capitals.
struct Shout(Vec<u8>);

impl Transform for Shout {
    fn push(&mut self, chunk: Bytes) -> io::Result<Bytes> {
        self.0.extend(chunk);
        Ok(Bytes::new())
    }

    fn finish(&mut self) -> io::Result<Bytes> {
        Ok(self.0.to_ascii_uppercase().into())
    }
}

fn a_transform_keeps_trailers(protocol: Protocol) {
    let server = serve(protocol, || {
        Next::new(|lp, _, response| {
            let response = response.intercept(|lp, reply, response| {
                let body = reply.body.into_reader().transform(Shout(Vec::new())).into();
                response.reply(lp, Reply { body, length: None, ..reply });
            });
            response.stream(lp).write(lp, "quiet", |lp, writer| {
                let mut trailers = Headers::new();
                trailers.append("sum", "5").unwrap();
                writer.unwrap().finish_with(lp, trailers, |_, _| ());
            });
        })
    });
    let connection = protocol.connect(server.address);
    let mut call = connection.begin("GET", "/", &[]);
    call.head().unwrap();
    assert_eq!(call.rest().unwrap(), b"QUIET");
    assert_eq!(call.trailers(), [("sum".into(), "5".into())]);
}

fn a_source_that_drops_a_pull_cuts_its_response(protocol: Protocol) {
    struct Forgetful;
    impl Source for Forgetful {
        fn pull(self: Rc<Self>, _: &mut Loop, _: Stored<Pulled>) {}
    }
    let server = serve(protocol, || {
        Next::new(|lp, _, response| response.send(lp, Reader::new(Rc::new(Forgetful), None)))
    });
    let failure = protocol.connect(server.address).begin("GET", "/", &[]).reply().unwrap_err();
    assert!(!matches!(failure.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock), "{failure}");
}

#[test]
fn a_switch_of_protocols_keeps_the_fields_from_outside_a_filter() {
    let server = serve(Protocol::Plain, || {
        signing("outer", Next::new(|lp, _, response| drop(response.switch_protocols(lp, "test", "".into()))))
    });
    let head = server.wire().send(request("GET", "/", &["Connection: upgrade", "Upgrade: test"])).head();
    assert_eq!((head.status, head.header("outer")), (101, "before".into()));
}

#[derive(Clone)]
struct User(&'static str);

fn a_layer_can_change_the_request(protocol: Protocol) {
    fn describe(lp: &mut Loop, request: Request<'_>, response: Response) {
        let fields = ["A", "B", "Content-Length"].map(|name| request.header(name).unwrap_or("-")).join(" ");
        let user = request.extension::<User>().unwrap().0;
        let head = format!("{} {} {fields} {user} ", request.method(), request.target());
        request
            .body()
            .collect(lp, 100, move |lp, body| response.send(lp, [head.as_bytes(), &body.unwrap()].concat()));
    }
    let server = serve(protocol, || {
        Next::new(|lp, request, response| {
            let mut saved = request.save();
            assert!(saved.set_target("no-slash").is_err() && saved.set_target("/a b").is_err());
            saved.set_target("/new?query").unwrap();
            saved.set_method(Method::PUT);
            saved.headers_mut().remove("a");
            saved.headers_mut().set("B", "ours").unwrap();
            saved.set_body("other".into());
            saved.extensions_mut().insert(User("ann"));
            lp.defer(|lp| saved.resume(|request| describe(lp, request, response)));
        })
    });
    let reply = protocol.send(server.address, "POST", "/old", &["a: 1", "b: 2"], b"a longer body").unwrap();
    assert_eq!(reply.ok(), "PUT /new?query - ours 5 ann other");
}

fn hinting() -> Next {
    Next::new(|lp, _, response| {
        let mut hints = Headers::new();
        hints.append("link", "</a.css>; rel=preload").unwrap();
        let statuses = [100, 101, 103, 200].map(|status| StatusCode::from_u16(status).unwrap());
        let sent = statuses.map(|status| response.send_interim(lp, status, &hints));
        let reason = Some(b"Fine by me"[..].into());
        response.reply(lp, Reply { reason, ..Reply::new(StatusCode::OK, format!("{sent:?}")) });
    })
}

fn interim_responses_come_before_the_answer(protocol: Protocol) {
    let server = serve(protocol, hinting);
    let connection = protocol.connect(server.address);
    let mut call = connection.begin("GET", "/", &[]);
    let hints = call.head().unwrap();
    assert_eq!((hints.status, hints.header("Link")), (103, "</a.css>; rel=preload".into()));
    assert_eq!(call.reply().unwrap().ok(), "[false, false, true, false]");
}

#[test]
fn an_old_client_gets_the_reason_and_no_interim_response() {
    let server = serve(Protocol::Plain, hinting);
    let all = io::read_to_string(&mut server.wire().send("GET / HTTP/1.0\r\n\r\n").0).unwrap();
    assert!(
        all.starts_with("HTTP/1.1 200 Fine by me\r\n") && all.ends_with("[false, false, false, false]"),
        "{all}"
    );
}

fn a_reply_cannot_bring_framing_of_its_own(protocol: Protocol) {
    let server = serve(protocol, || {
        Next::new(|lp, request, response| {
            let received = request.save().headers().clone();
            response.send_prepared(lp, &received, Some(99), Body::from("abc"));
        })
    });
    let reply = protocol.send(server.address, "POST", "/", &["kept: 1"], b"seven..").unwrap();
    assert_eq!([reply.ok(), reply.header("Content-Length"), reply.header("Kept")], ["abc", "3", "1"]);
}

#[test]
fn bytes_of_another_encoding_in_a_target_are_escaped() {
    let server = Served::new(|lp, request, response| response.send(lp, request.target().to_owned()));
    let head = request("GET", "/é?q=caf_", &[]).into_bytes();
    let latin = Vec::from_iter(head.into_iter().map(|byte| if byte == b'_' { 0xe9 } else { byte }));
    assert_eq!(server.wire().send(latin).reply().ok(), "/é?q=caf%E9");
}

#[test]
fn a_proxy_header_can_say_that_the_client_used_tls() {
    let server = Served::new(|lp, request, response| response.send(lp, request.is_secure().to_string()));
    let address = ringloop::net::Address::Tcp(server.address);
    server.on_loop(move |_, server| {
        server.set_trusted_proxies(["127.0.0.0/8".parse().unwrap()]);
        server.expect_proxy_header(&address, true);
    });
    let no_op = [4, 0, 1, 0];
    for (tls, expected) in
        [(&[0x20, 0, 5, 1, 0, 0, 0, 0][..], "true"), (&[0x20, 0, 5, 0, 0, 0, 0, 0], "false"), (&[], "false")]
    {
        let rest = [&[192, 0, 2, 1, 192, 0, 2, 2, 1, 0, 1, 187][..], &no_op, tls].concat();
        let header = [&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0"[..], &[rest.len() as u8], &rest].concat();
        assert_eq!(server.wire().send(header).get("/", &[]).ok(), expected);
    }
}

#[test]
fn a_proxy_header_that_names_nobody_vouches_for_no_field() {
    let server = Served::new(|lp, request, response| {
        response.send(lp, format!("{} {}", request.client_ip().unwrap(), request.is_from_trusted_proxy()));
    });
    let address = ringloop::net::Address::Tcp(server.address);
    server.on_loop(move |_, server| {
        server.set_trusted_proxies(["127.0.0.0/8".parse().unwrap()]);
        server.expect_proxy_header(&address, true);
    });
    let reply = server.wire().send("PROXY UNKNOWN\r\n").get("/", &["X-Forwarded-For: 192.0.2.66"]);
    assert_eq!(reply.ok(), "127.0.0.1 false");
}
