//! The server's side of TLS.

use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::{ClientHello, ProducesTickets, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{NamedGroup, ServerConfig};

use super::engine::{Engine, ServerConfigs};
use super::identity::Identity;
use super::provider::PROVIDER;
use super::session::Session;
use crate::net::stream::Stream;

/// One for the process, so that a session can be resumed on any loop and after any reload.
static TICKETS: LazyLock<Option<Arc<dyn ProducesTickets>>> =
    LazyLock::new(|| aws_lc_rs::Ticketer::new().ok());

/// The server's side. Clones are the same, and can go to other loops.
#[derive(Clone)]
pub struct Acceptor(Arc<ServerConfigs>);

impl Acceptor {
    /// Presents one identity to every client.
    pub fn new(identity: Identity) -> Self {
        Self::choosing(move |_| Some(identity.clone()))
    }

    /// Presents what `choose` returns for the name that the client asks for, in lower case. It is called
    /// off the loop, and `None` refuses the client.
    pub fn choosing(choose: impl Fn(Option<&str>) -> Option<Identity> + Send + Sync + 'static) -> Self {
        let chooser = Arc::new(Chooser(choose));
        let mut usual = CryptoProvider::clone(&PROVIDER);
        usual.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        Self(Arc::new(ServerConfigs {
            usual: config(usual.into(), chooser.clone()),
            with_p384: config(Arc::clone(&PROVIDER), chooser),
        }))
    }

    /// Offers these protocols by ALPN, the best first.
    pub fn with_protocols(mut self, protocols: &[&str]) -> Self {
        let ServerConfigs { usual, with_p384 } = Arc::make_mut(&mut self.0);
        for config in [usual, with_p384] {
            Arc::make_mut(config).alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
        }
        self
    }

    /// Encrypts a connection that was accepted.
    pub fn accept(&self, stream: Stream) -> io::Result<Stream> {
        Ok(stream.secured(Session::new(Engine::server(Arc::clone(&self.0)))))
    }
}

fn config(provider: Arc<CryptoProvider>, chooser: Arc<dyn ResolvesServerCert>) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the provider has both")
        .with_no_client_auth()
        .with_cert_resolver(chooser);
    config.ticketer = TICKETS.clone().unwrap_or(config.ticketer);
    config.send_tls13_tickets = 1;
    config.ignore_client_order = true;
    Arc::new(config)
}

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
