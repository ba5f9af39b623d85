//! A proxy and a compressing layer, as another crate would write them: on the public API, without the
//! built-in handlers.

use std::io::{self, Read, Write};
use std::sync::mpsc;

use flate2::Compression;
use flate2::write::GzEncoder;
use ringloop::http::{self, Client, Headers, Limits, Next, Origin, Reply, Request, Response, StatusCode};
use ringloop::stream::{Transform, Writer};
use ringloop::{Builder, Bytes, Loop};

use crate::Served;
use crate::observed::speak;
use crate::support::client::{Departure, UNSIZED};
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{PATIENCE, noise};

fn proxy(upstream: Origin) -> Next {
    let client = Client::new();
    Next::new(move |lp, request, response| {
        let mut request = request.save();
        let mut outbound = client
            .request_to(&upstream, request.method().clone(), request.target())
            .headers(request.headers().clone())
            .redirects(0);
        if let Some(body) = request.take_body() {
            outbound = outbound.body(body);
        }
        let waiting = lp.insert(response);
        let call = outbound.send(lp, move |lp, answer| {
            let response = lp.remove(waiting).expect("a result comes once");
            match answer {
                Ok(answer) => {
                    let mut reply = Reply::new(answer.status, answer.body);
                    reply.headers = answer.headers;
                    response.reply(lp, reply);
                }
                Err(_) => response.send_status(lp, StatusCode::BAD_GATEWAY),
            }
        });
        lp.with(waiting, |lp, response| response.cancel_if_abandoned(lp, call));
    })
}

struct Gzip(GzEncoder<Vec<u8>>);

impl Transform for Gzip {
    fn push(&mut self, chunk: Bytes) -> io::Result<Bytes> {
        self.0.write_all(&chunk)?;
        self.0.flush()?;
        Ok(std::mem::take(self.0.get_mut()).into())
    }

    fn finish(&mut self) -> io::Result<Bytes> {
        self.0.try_finish()?;
        Ok(std::mem::take(self.0.get_mut()).into())
    }
}

fn compressing(next: Next) -> Next {
    Next::new(move |lp, request, response| {
        let takes_gzip = request.values("Accept-Encoding").flat_map(http::members).any(|it| it == b"gzip");
        let response = response.header("Vary", "Accept-Encoding");
        next.call(lp, request, if takes_gzip { response.intercept(compress) } else { response });
    })
}

fn compress(lp: &mut Loop, mut reply: Reply, response: Response) {
    let codec = Gzip(GzEncoder::new(Vec::new(), Compression::fast()));
    reply.body = reply.body.into_reader().transform(codec).into();
    reply.length = None;
    response.header("Content-Encoding", "gzip").reply(lp, reply);
}

/// An upstream whose responses the test writes, and the proxy before it.
struct Chain {
    front: Served,
    upstream: Served,
    /// The writers of the bodies of `/stream`.
    writers: mpsc::Receiver<ringloop::Key<Writer>>,
}

impl Chain {
    fn new(protocol: Protocol) -> Self {
        let (tell, writers) = mpsc::channel();
        let upstream = Served::new(move |lp: &mut Loop, request: Request<'_>, response: Response| {
            if request.path() == "/stream" {
                // With work bound to it, a response ends when its client closes, even while it is quiet.
                let (unused, silent) = ringloop::stream::channel();
                let work = silent.collect(lp, 0, |_, _| ());
                lp.insert(unused);
                response.cancel_if_abandoned(lp, work);
                let writer = response.stream(lp);
                return tell.send(lp.insert(writer)).unwrap();
            }
            let seen = format!("{} {} {:?}", request.method(), request.target(), request.header("Asked"));
            response.status(201).header("Seen", seen).send(lp, request.body());
        });
        let origin = upstream.url("").parse().unwrap();
        let front =
            Served::with(Builder::new(), Limits::default(), |_| compressing(proxy(origin)).into_handler());
        speak(&front, protocol);
        Self { front, upstream, writers }
    }

    /// Has the upstream write `text` to the next `/stream`. The function that it returns goes on from there.
    fn begin_stream(&self, text: &'static str) -> impl FnOnce(fn(&mut Loop, Writer)) {
        let waiting = self.writers.recv_timeout(PATIENCE).unwrap();
        let (tell, written) = mpsc::channel();
        self.upstream.on_loop(move |lp, _| {
            let writer = lp.remove(waiting).unwrap();
            writer.write(lp, text, move |lp, writer| tell.send(lp.insert(writer.unwrap())).unwrap());
        });
        let waiting = written.recv_timeout(PATIENCE).unwrap();
        move |go_on| {
            self.upstream.on_loop(move |lp, _| {
                let writer = lp.remove(waiting).unwrap();
                go_on(lp, writer);
            })
        }
    }
}

const GZIP: &str = "Accept-Encoding: br, gzip";

fn gunzip(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(bytes).read_to_end(&mut plain).unwrap();
    plain
}

over_each_protocol!(
    a_request_and_its_response_pass_through,
    a_compressed_stream_flows_and_keeps_its_trailers,
    a_stream_that_breaks_never_looks_complete,
    leaving_reaches_the_upstream_through_the_layer,
);

fn a_request_and_its_response_pass_through(protocol: Protocol) {
    let chain = Chain::new(protocol);
    let connection = protocol.connect(chain.front.address);
    let content = noise(60_000, 1);
    for more in [&[][..], &[GZIP], &[GZIP, UNSIZED]] {
        let reply = connection.send("PUT", "/a%2Fb?c", &[&["Asked: yes"], more].concat(), &content).unwrap();
        assert_eq!(reply.status, 201);
        assert_eq!(reply.header("Seen"), "PUT /a%2Fb?c Some(\"yes\")");
        assert_eq!(reply.header("Vary"), "Accept-Encoding");
        if more.is_empty() {
            assert_eq!(reply.header("Content-Length"), "60000");
            assert!(reply.body == content);
        } else {
            assert_eq!(reply.header("Content-Encoding"), "gzip");
            assert!(gunzip(&reply.body) == content);
        }
    }
}

fn a_compressed_stream_flows_and_keeps_its_trailers(protocol: Protocol) {
    let chain = Chain::new(protocol);
    let mut call = protocol.connect(chain.front.address).begin("GET", "/stream", &[GZIP, "TE: trailers"]);
    let go_on = chain.begin_stream("early");
    assert_eq!(call.head().unwrap().header("Content-Encoding"), "gzip");
    let mut body = call.read().unwrap().expect("it flows before it ends");
    go_on(|lp, writer| {
        let mut trailers = Headers::new();
        trailers.append("Outcome", "good").unwrap();
        writer.write(lp, ", late", |lp, writer| writer.unwrap().finish_with(lp, trailers, |_, _| ()));
    });
    body.extend(call.rest().unwrap());
    assert_eq!(gunzip(&body), b"early, late");
    assert_eq!(call.trailers(), [("outcome".into(), "good".into())]);
}

fn a_stream_that_breaks_never_looks_complete(protocol: Protocol) {
    let chain = Chain::new(protocol);
    let mut call = protocol.connect(chain.front.address).begin("GET", "/stream", &[GZIP]);
    let go_on = chain.begin_stream("early");
    assert_eq!(call.head().unwrap().status, 200);
    go_on(|_, writer| drop(writer));
    assert!(call.rest().is_err());
}

fn leaving_reaches_the_upstream_through_the_layer(protocol: Protocol) {
    let chain = Chain::new(protocol);
    for departure in Departure::ALL {
        let connection = protocol.connect(chain.front.address);
        let mut call = connection.begin("GET", "/stream", &[GZIP]);
        let _silent = chain.begin_stream("early");
        call.head().unwrap();
        call.read().unwrap();
        let _kept = connection.leave(call, departure);
        crate::support::eventually(|| chain.upstream.on_loop(|_, server| server.connections()) == 0);
    }
}
