use std::io::{self, BufReader, Read};

use ringloop::http::Client;
use ringloop::net::tls::Connector;
use ringloop::net::{self, Listener};
use ringloop::stream::Reader;
use rustls::HandshakeKind;
use rustls::version::{TLS12, TLS13};

use crate::bodies::{acceptor, serve};
use crate::outcome;
use crate::support::protocols::Protocol;
use crate::support::{PATIENCE, Wire, noise, socket, tls};

fn trusting() -> Connector {
    Connector::with_roots(tls::AUTHORITY.pem().as_bytes()).unwrap()
}

#[test]
fn the_client_verifies_the_issuer_and_the_name() {
    let (server, content) = (serve(Protocol::Tls), noise(5_000_000, 1));
    let echo = |client: Client, host: &str| {
        let request =
            client.put(format!("https://{host}:{}/echo", server.address.port())).body(content.clone());
        outcome(|lp, done| request.fetch(lp, done))
    };
    assert!(echo(Client::with_tls(trusting()), "localhost").unwrap() == content);
    assert!(echo(Client::new(), "localhost").unwrap_err().to_string().contains("UnknownIssuer"));
    assert!(
        echo(Client::with_tls(trusting()), "127.0.0.1")
            .unwrap_err()
            .to_string()
            .contains("not valid for name")
    );
}

#[test]
fn a_stream_is_the_same_with_tls() {
    let (listener, content) = (Listener::bind(([127, 0, 0, 1], 0).into()).unwrap(), noise(3_000_001, 1));
    let (acceptor, sent) = (acceptor(), content.clone());
    let echoed = outcome(|lp, done| {
        crate::net::accept_one(lp, &listener, move |lp, stream| {
            let (reader, writer) = acceptor.accept(stream).unwrap().split();
            reader.pipe(lp, writer, |_, copied| _ = copied.unwrap());
        });
        net::connect(lp, &listener.address().to_string(), PATIENCE, |lp, stream| {
            trusting().connect(lp, stream.unwrap(), "localhost", |lp, stream| {
                let (reader, writer) = stream.unwrap().split();
                Reader::from(sent).pipe(lp, writer, |_, copied| _ = copied.unwrap());
                reader.collect(lp, usize::MAX, done);
            });
        })
    });
    assert!(echoed.unwrap() == content);
}

#[test]
fn an_end_that_tls_does_not_confirm_is_an_error() {
    let (listener, acceptor) = (Listener::bind(([127, 0, 0, 1], 0).into()).unwrap(), acceptor());
    let address = listener.address().tcp().unwrap();
    let client = std::thread::spawn(move || {
        let stream = tls::connect(&tls::client(&[&TLS13], "any"), "localhost", socket(address)).unwrap();
        stream.sock.shutdown(std::net::Shutdown::Write).unwrap();
        stream
    });
    let read = outcome(|lp, done| {
        crate::net::accept_one(lp, &listener, move |lp, stream| {
            _ = acceptor.accept(stream).unwrap().into_reader().collect(lp, 10, done)
        });
    });
    assert_eq!((read.unwrap_err().kind(), client.join().is_ok()), (io::ErrorKind::UnexpectedEof, true));
}

#[test]
fn both_versions_close_cleanly_and_resume_on_another_loop() {
    let servers = [serve(Protocol::Tls), serve(Protocol::Tls)];
    for version in [&TLS12, &TLS13] {
        let config = tls::client(&[version], "http/1.1");
        let kinds = servers.each_ref().map(|server| {
            let mut wire =
                Wire(BufReader::new(tls::connect(&config, "localhost", socket(server.address)).unwrap()));
            assert_eq!(wire.get("/a", &["Connection: close"]).ok(), "/a");
            assert_eq!(wire.0.read(&mut [0]).unwrap(), 0);
            wire.0.get_ref().conn.handshake_kind().unwrap()
        });
        assert_eq!(kinds, [HandshakeKind::Full, HandshakeKind::Resumed]);
    }
}

#[test]
fn plain_http_on_the_tls_port_is_told_so_and_not_served() {
    let server = serve(Protocol::Tls);
    let reply = server.wire().get("/a", &[]);
    assert!(reply.status == 400 && reply.text().contains("this port speaks HTTPS"));
    assert_eq!(server.wire().send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").reply().status, 400);
    assert_eq!(server.on_loop(|_, server| server.requests()), 0);
}

#[test]
fn a_client_that_leads_with_x25519_needs_no_second_hello() {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let (server, provider) =
        (serve(Protocol::Tls), rustls::crypto::CryptoProvider { kx_groups, ..default_provider() });
    let stream =
        tls::connect(&tls::client_on(provider, &[&TLS13], "h2"), "localhost", socket(server.address))
            .unwrap();
    assert_eq!(stream.conn.handshake_kind(), Some(HandshakeKind::Full));
}
