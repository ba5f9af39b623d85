use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CustomExtension, DnType, IsCa, KeyPair, SigningKey};
use ringloop::http::Client;
use ringloop::net::tls::{Acceptor, Connector, Identity};
use ringloop::net::{self, Listener};
use ringloop::stream::Reader;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{HandshakeKind, NamedGroup, SupportedProtocolVersion};

use crate::bodies::{acceptor, serve};
use crate::support::protocols::Protocol;
use crate::support::{PATIENCE, Wire, noise, socket, tls};
use crate::{Served, outcome};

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

#[test]
fn a_client_with_only_p384_connects() {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
    let server = serve(Protocol::Tls);
    for version in [&TLS12, &TLS13] {
        let provider =
            rustls::crypto::CryptoProvider { kx_groups: vec![kx_group::SECP384R1], ..default_provider() };
        let stream =
            tls::connect(&tls::client_on(provider, &[version], "h2"), "localhost", socket(server.address))
                .unwrap();
        assert_eq!(stream.conn.negotiated_key_exchange_group().unwrap().name(), NamedGroup::secp384r1);
        assert_eq!(stream.conn.alpn_protocol(), Some(&b"h2"[..]));
    }
}

fn presenting(identity: &Identity) -> Served {
    let server = Served::new(crate::server::handle);
    let acceptor = Acceptor::new(identity.clone());
    let address = net::Address::Tcp(server.address);
    server.on_loop(move |_, server| server.set_tls(&address, Some(acceptor)));
    server
}

fn identity(pair: &tls::Pair) -> Identity {
    Identity::from_pem(pair.certificate.pem().as_bytes(), pair.key.serialize_pem().as_bytes()).unwrap()
}

#[test]
fn an_identity_from_memory_can_be_replaced() {
    let [old, new] = [(); 2].map(|()| tls::pair(&["localhost"]));
    let current = identity(&old);
    let server = presenting(&current);
    for pair in [&old, &new] {
        current.replace(&identity(pair));
        let stream =
            tls::connect(&tls::client(&[&TLS13], "h2"), "localhost", socket(server.address)).unwrap();
        assert_eq!(stream.conn.peer_certificates().unwrap()[0], *pair.certificate.der());
    }
    let mixed = Identity::from_pem(old.certificate.pem().as_bytes(), new.key.serialize_pem().as_bytes());
    assert!(mixed.is_err_and(|error| error.to_string().contains("does not match")));
}

/// A certificate that has signed itself.
struct SelfSigned {
    der: Vec<u8>,
    key: KeyPair,
}

impl SelfSigned {
    /// It is marked as an authority, as `openssl req -x509` does.
    fn new(name: &str, change: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut parameters = CertificateParams::new([name.into()]).unwrap();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut parameters);
        let key = KeyPair::generate().unwrap();
        Self { der: parameters.self_signed(&key).unwrap().der().to_vec(), key }
    }

    /// One for `localhost`, which has only its common name to say so.
    fn version_1() -> Self {
        let Self { der, key } = Self::new("unused", |parameters| {
            *parameters = CertificateParams::default();
            parameters.distinguished_name.push(DnType::CommonName, "localhost");
        });
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).unwrap();
        let element = |tag: u8, parts: &[&[u8]]| {
            let content = parts.concat();
            let length = match u16::try_from(content.len()).unwrap().to_be_bytes() {
                [0, short @ ..128] => vec![short],
                [0, low] => vec![0x81, low],
                [high, low] => vec![0x82, high, low],
            };
            [&[tag], &length[..], &content].concat()
        };
        let ecdsa_with_sha256 = b"\x30\x0a\x06\x08\x2a\x86\x48\xce\x3d\x04\x03\x02";
        let validity =
            element(0x30, &[&element(0x17, &[b"200101000000Z"]), &element(0x18, &[b"29990101000000Z"])]);
        let name = parsed.subject().as_raw();
        let signed = element(
            0x30,
            &[b"\x02\x01\x01", ecdsa_with_sha256, name, &validity, name, parsed.public_key().raw],
        );
        let signature = element(0x03, &[b"\0", &key.sign(&signed).unwrap()]);
        Self { der: element(0x30, &[&signed, ecdsa_with_sha256, &signature]), key }
    }

    fn pem(&self) -> Vec<u8> {
        let text = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, &self.der);
        format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n").into()
    }

    /// Gets a page from `address`, trusting this certificate alone.
    fn fetch(&self, address: SocketAddr) -> io::Result<String> {
        let client = Client::with_tls(Connector::with_roots(&self.pem()).unwrap());
        outcome(|lp, done| client.get(format!("https://localhost:{}/a", address.port())).fetch_text(lp, done))
    }

    /// Presents this certificate once, signs with `key`, sends `answer` less `cut` bytes of its last record,
    /// and closes the socket without a word.
    fn answer_once(
        &self,
        key: &KeyPair,
        version: &'static SupportedProtocolVersion,
        answer: &'static str,
        cut: usize,
    ) -> SocketAddr {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let key = provider.key_provider.load_private_key(key.serialize_der().try_into().unwrap()).unwrap();
        let resolver = SingleCertAndKey::from(CertifiedKey::new(vec![self.der.clone().into()], key));
        let config =
            rustls::ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&[version]);
        let config = config.unwrap().with_no_client_auth().with_cert_resolver(Arc::new(resolver));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let connection = rustls::ServerConnection::new(config.into()).unwrap();
            let mut stream = rustls::StreamOwned::new(connection, listener.accept()?.0);
            BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
            stream.write_all(answer.as_bytes())?;
            stream.conn.writer().write_all(b"end")?;
            let mut record = Vec::new();
            stream.conn.write_tls(&mut record)?;
            stream.sock.write_all(&record[..record.len().saturating_sub(cut)])
        });
        address
    }
}

const UNTIL_CLOSE: &str = "HTTP/1.0 200 OK\r\n\r\nthe ";

#[test]
fn a_certificate_of_our_own_may_be_in_version_1_or_have_an_unknown_critical_extension() {
    let odd = SelfSigned::new("localhost", |parameters| {
        let mut extension = CustomExtension::from_oid_content(&[1, 3, 6, 1, 4, 1, 32473, 1], vec![5, 0]);
        extension.set_criticality(true);
        parameters.custom_extensions.push(extension);
    });
    for own in [odd, SelfSigned::version_1()] {
        let identity = Identity::from_pem(&own.pem(), own.key.serialize_pem().as_bytes()).unwrap();
        assert_eq!(identity.certificate().names, ["localhost"]);
        assert_eq!(own.fetch(presenting(&identity).address).unwrap(), "/a");
    }
}

#[test]
fn a_pinned_server_is_held_to_its_name_its_dates_and_its_key() {
    let good = SelfSigned::new("localhost", |_| ());
    let other = SelfSigned::new("localhost", |_| ());
    let misnamed = SelfSigned::new("other.test", |_| ());
    let expired =
        SelfSigned::new("localhost", |parameters| parameters.not_after = rcgen::date_time_ymd(2020, 1, 1));
    for version in [&TLS12, &TLS13] {
        let fetch = |trusted: &SelfSigned, shown: &SelfSigned, key| {
            trusted.fetch(shown.answer_once(key, version, UNTIL_CLOSE, 0))
        };
        assert_eq!(fetch(&good, &good, &good.key).unwrap(), "the end");
        for (trusted, shown, key, words) in [
            (&good, &other, &other.key, "invalid peer certificate"),
            (&good, &good, &other.key, "BadSignature"),
            (&misnamed, &misnamed, &misnamed.key, "not valid for name"),
            (&expired, &expired, &expired.key, "Expired"),
        ] {
            let error = fetch(trusted, shown, key).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}

#[test]
fn a_server_may_close_without_notice_but_not_within_a_record_or_a_length() {
    let own = SelfSigned::new("localhost", |_| ());
    let sized = "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n";
    let results = [(UNTIL_CLOSE, 0), (UNTIL_CLOSE, 1), (UNTIL_CLOSE, 22), (sized, 0)]
        .map(|(answer, cut)| own.fetch(own.answer_once(&own.key, &TLS13, answer, cut)).ok());
    assert_eq!(results, [Some("the end".into()), None, None, None]);
}
