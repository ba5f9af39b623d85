//! Certificates for tests, from an authority that is made for each run.

use std::net::TcpStream;
use std::sync::{Arc, LazyLock};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ringloop::net::tls::{Acceptor, Connector, Identity};
use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion};

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

pub static AUTHORITY: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, "Test authority");
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
});

pub struct Pair {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
}

pub fn pair(names: &[&str]) -> Pair {
    let mut parameters =
        CertificateParams::new(Vec::from_iter(names.iter().map(|&name| name.into()))).unwrap();
    parameters.not_after = rcgen::date_time_ymd(2999, 1, 2);
    let key = KeyPair::generate().unwrap();
    Pair { certificate: parameters.signed_by(&key, &AUTHORITY).unwrap(), key }
}

/// A server's side, with a certificate for `localhost` and its address.
pub fn acceptor() -> Acceptor {
    let directory = tempfile::tempdir().unwrap();
    let pem = directory.path().join("both.pem");
    let pair = pair(&["localhost", "127.0.0.1"]);
    std::fs::write(&pem, pair.certificate.pem() + &pair.key.serialize_pem()).unwrap();
    Acceptor::new(Identity::load(&pem, &pem).unwrap())
}

/// A client's side, which trusts the authority.
pub fn connector() -> Connector {
    Connector::with_roots(AUTHORITY.pem().as_bytes()).unwrap()
}

pub fn client(versions: &[&'static SupportedProtocolVersion], protocol: &str) -> Arc<ClientConfig> {
    client_on(rustls::crypto::aws_lc_rs::default_provider(), versions, protocol)
}

pub fn client_on(
    provider: CryptoProvider,
    versions: &[&'static SupportedProtocolVersion],
    protocol: &str,
) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(AUTHORITY.der().clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(provider.into());
    let mut config =
        builder.with_protocol_versions(versions).unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    config.into()
}

/// With the handshake done.
pub fn connect(config: &Arc<ClientConfig>, name: &str, mut socket: TcpStream) -> std::io::Result<TlsStream> {
    let mut connection =
        ClientConnection::new(Arc::clone(config), name.to_owned().try_into().unwrap()).unwrap();
    connection.complete_io(&mut socket)?;
    Ok(StreamOwned::new(connection, socket))
}
