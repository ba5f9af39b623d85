//! Bodies in and out, with the same cases on every protocol.

use ringloop::net::Address;
use ringloop::net::tls::{Acceptor, Identity};

use crate::Served;
use crate::support::protocols::{Protocol, over_each_protocol};
use crate::support::{noise, tls};

over_each_protocol!(
    uploads_arrive_whole,
    an_upload_that_is_too_large_or_unread_is_answered,
    a_broken_stream_never_looks_complete
);

pub fn acceptor() -> Acceptor {
    let (top, pair) = (tempfile::tempdir().unwrap(), tls::pair(&["localhost"]));
    let both = top.path().join("both.pem");
    std::fs::write(&both, pair.certificate.pem() + &pair.key.serialize_pem()).unwrap();
    Acceptor::new(Identity::load(&both, &both).unwrap())
}

pub fn serve(protocol: Protocol) -> Served {
    let server = Served::new(crate::server::handle);
    let address = Address::Tcp(server.address);
    server.on_loop(move |_, server| server.set_tls(&address, protocol.is_secure().then(acceptor)));
    server
}

fn uploads_arrive_whole(protocol: Protocol) {
    let server = serve(protocol);
    for size in [1, 16_384, 16_385, 300_000, 1 << 20] {
        let content = noise(size, 1);
        assert!(
            protocol.send(server.address, "PUT", "/whole", &[], &content).unwrap().body == content,
            "{size}"
        );
    }
    assert_eq!(
        protocol.send(server.address, "PUT", "/slow-sum", &[], &vec![1; 9_000_000]).unwrap().ok(),
        "9000000"
    );
    assert_eq!(protocol.send(server.address, "PUT", "/echo", &[], b"streamed").unwrap().ok(), "streamed");
}

fn an_upload_that_is_too_large_or_unread_is_answered(protocol: Protocol) {
    let server = serve(protocol);
    assert_eq!(protocol.send(server.address, "PUT", "/whole", &[], &vec![0; 2 << 20]).unwrap().status, 413);
    assert_eq!(
        protocol.send(server.address, "PUT", "/unread", &[], &vec![0; 2 << 20]).unwrap().ok(),
        "/unread"
    );
}

fn a_broken_stream_never_looks_complete(protocol: Protocol) {
    let server = serve(protocol);
    for path in ["/unfinished", "/too-short"] {
        assert!(protocol.send(server.address, "GET", path, &[], &[]).is_err(), "{path}");
    }
    assert_eq!(protocol.send(server.address, "GET", "/dropped", &[], &[]).unwrap().status, 500);
}
