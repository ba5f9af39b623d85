//! The client's side of TLS.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection};

use super::engine::Engine;
use super::provider::{PROVIDER, failure};
use super::session::Session;
use super::trust::Trust;
use crate::net::stream::Stream;
use crate::reactor::{Callback, Loop, OpId};

/// The system's roots. Reading them blocks.
static SYSTEM: LazyLock<Arc<ClientConfig>> =
    LazyLock::new(|| trusting(rustls_native_certs::load_native_certs().certs));

/// The client's side, which always verifies the server's certificate and name. Clones are the same.
#[derive(Clone, Default)]
pub struct Connector(Option<Arc<ClientConfig>>);

impl Connector {
    /// Trusts the system's roots, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`. They are read off the
    /// loop, when first needed.
    pub fn new() -> Self {
        Self(None)
    }

    /// Trusts only the certificates in `pem`: as roots, and as a server's own, which may be self-signed.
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
        let config = self.0.clone();
        let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned());
        let begin = move || {
            let config = config.unwrap_or_else(|| Arc::clone(&SYSTEM));
            ClientConnection::new(config, name.map_err(failure)?).map(Engine::running).map_err(failure)
        };
        lp.offload(begin, |lp, begun| {
            done(lp, begun.flatten().map(|engine| stream.secured(Session::new(engine))))
        })
    }
}

fn trusting(certificates: Vec<CertificateDer<'static>>) -> Arc<ClientConfig> {
    let config = ClientConfig::builder_with_provider(Arc::clone(&PROVIDER))
        .with_safe_default_protocol_versions()
        .expect("the provider has both")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Trust::new(certificates)))
        .with_no_client_auth();
    Arc::new(config)
}
