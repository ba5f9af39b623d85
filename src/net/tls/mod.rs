//! TLS 1.2 and 1.3 for streams, on rustls.
//!
//! An [`Acceptor`] or a [`Connector`] turns a [`Stream`] into one that is encrypted, and is otherwise the
//! same. Handshakes are computed off the loop, and one that fails is the stream's first error.

mod identity;
mod session;

use std::sync::{Arc, LazyLock};
use std::{fmt, io};

pub use identity::{Certificate, Identity};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::{ClientHello, ProducesTickets, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};
pub(super) use session::{Opened, Session};

use super::Stream;
use crate::reactor::{Callback, Loop, OpId};

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = aws_lc_rs::default_provider();
    // aws-lc uses VAES only together with AVX-512. The `ring` crate does with AVX2, which is all that Zen 3 has.
    #[cfg(all(feature = "vaes", target_arch = "x86_64"))]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        provider.cipher_suites = rustls::crypto::ring::DEFAULT_CIPHER_SUITES.into();
    }
    // AES-128 is the quickest, and what browsers put first.
    let is_quickest = |suite: &rustls::SupportedCipherSuite| {
        suite.suite().as_str().is_some_and(|name| name.contains("AES_128"))
    };
    provider.cipher_suites.sort_by_key(|suite| !is_quickest(suite));
    Arc::new(provider)
});

/// One for the process, so that a session can be resumed on any loop and after any reload.
static TICKETS: LazyLock<Option<Arc<dyn ProducesTickets>>> =
    LazyLock::new(|| aws_lc_rs::Ticketer::new().ok());

fn failure(cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("TLS failed: {cause}"))
}

/// The server's side. Clones are the same, and can go to other loops.
#[derive(Clone)]
pub struct Acceptor(Arc<ServerConfig>);

struct Chooser<F>(F);

impl<F> fmt::Debug for Chooser<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Chooser")
    }
}

impl<F: Fn(Option<&str>) -> Option<Identity> + Send + Sync> ResolvesServerCert for Chooser<F> {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0(hello.server_name()).map(|identity| identity.key())
    }
}

impl Acceptor {
    /// Presents one identity to every client.
    pub fn new(identity: Identity) -> Self {
        Self::choosing(move |_| Some(identity.clone()))
    }

    /// Presents what `choose` returns for the name that the client asks for, in lower case. It is called
    /// off the loop, and `None` refuses the client.
    pub fn choosing(choose: impl Fn(Option<&str>) -> Option<Identity> + Send + Sync + 'static) -> Self {
        // rustls prefers P-384 to the X25519 that clients lead with, at the price of a further round trip.
        let mut provider = CryptoProvider::clone(&PROVIDER);
        provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        let builder =
            ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
        let mut config = builder
            .expect("the provider has both")
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(Chooser(choose)));
        config.ticketer = TICKETS.clone().unwrap_or(config.ticketer);
        config.send_tls13_tickets = 1;
        config.ignore_client_order = true;
        Self(Arc::new(config))
    }

    /// Offers these protocols by ALPN, the best first.
    pub fn with_protocols(mut self, protocols: &[&str]) -> Self {
        Arc::make_mut(&mut self.0).alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
        self
    }

    /// Encrypts a connection that was accepted.
    pub fn accept(&self, stream: Stream) -> io::Result<Stream> {
        Ok(stream.secured(Session::new(ServerConnection::new(Arc::clone(&self.0)).map_err(failure)?.into())))
    }
}

/// The client's side, which always verifies the server's certificate and name. Clones are the same.
#[derive(Clone, Default)]
pub struct Connector(Option<Arc<ClientConfig>>);

/// Reading it blocks.
static SYSTEM: LazyLock<Arc<ClientConfig>> =
    LazyLock::new(|| trusting(rustls_native_certs::load_native_certs().certs));

fn trusting(certificates: Vec<CertificateDer<'static>>) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let builder =
        ClientConfig::builder_with_provider(Arc::clone(&PROVIDER)).with_safe_default_protocol_versions();
    Arc::new(builder.expect("the provider has both").with_root_certificates(roots).with_no_client_auth())
}

impl Connector {
    /// Trusts the system's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`. They are read off the
    /// loop, when first needed.
    pub fn new() -> Self {
        Self(None)
    }

    /// Trusts only the roots in `pem`.
    pub fn with_roots(pem: &[u8]) -> io::Result<Self> {
        match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
            Ok(roots) if !roots.is_empty() => Ok(Self(Some(trusting(roots)))),
            _ => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "the roots are not certificates in PEM form"))
            }
        }
    }

    /// Encrypts a connection to the server `name`, a host or an IP address.
    #[track_caller]
    pub fn connect(
        &self,
        lp: &mut Loop,
        stream: Stream,
        name: &str,
        done: impl Callback<io::Result<Stream>>,
    ) -> OpId {
        let (config, name) = (self.0.clone(), ServerName::try_from(name.trim_matches(['[', ']']).to_owned()));
        let begin = move || {
            ClientConnection::new(config.unwrap_or_else(|| Arc::clone(&SYSTEM)), name.map_err(failure)?)
                .map_err(failure)
        };
        lp.offload(begin, |lp, begun| {
            done(lp, begun.flatten().map(|connection| stream.secured(Session::new(connection.into()))))
        })
    }
}
