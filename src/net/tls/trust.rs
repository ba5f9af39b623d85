//! Which servers a client believes.
//!
//! A server needs a chain to a trusted certificate, or one of those as its own. The rules for chains refuse
//! the self-signed certificates that `openssl` makes, which are marked as authorities or are in version 1.
//! So a certificate that is trusted outright is held only to its dates, its names and its key.

use std::net::IpAddr;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::public_key_to_spki;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::certificate::X509Certificate;

use super::certificate;
use super::provider::PROVIDER;

#[derive(Debug)]
pub(super) struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Self { certificates, roots, algorithms: PROVIDER.signature_verification_algorithms }
    }

    /// Returns a server's certificate, parsed, if it is itself a trusted one.
    fn pinned<'a>(&self, own: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
        self.certificates.contains(own).then(|| certificate::parse(own))?
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(pinned) = self.pinned(own) {
            check_pinned(&pinned, name, now)?;
        } else {
            let own = ParsedCertificate::try_from(own)?;
            verify_server_cert_signed_by_trust_anchor(
                &own,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            verify_server_name(&own, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(pinned) = self.pinned(own) else {
            return crypto::verify_tls12_signature(message, own, signed, &self.algorithms);
        };
        // A scheme of TLS 1.2 does not name the curve, so the key chooses among its algorithms.
        let key = pinned.public_key();
        let bits = &key.subject_public_key.data;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let algorithm = schemes
            .flat_map(|(_, algorithms)| *algorithms)
            .find(|algorithm| *public_key_to_spki(&algorithm.public_key_alg_id(), bits) == *key.raw);
        match algorithm.map(|algorithm| algorithm.verify_signature(bits, message, signed.signature())) {
            Some(Ok(())) => Ok(HandshakeSignatureValid::assertion()),
            _ => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(pinned) = self.pinned(own) else {
            return crypto::verify_tls13_signature(message, own, signed, &self.algorithms);
        };
        let key = pinned.public_key().raw.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn check_pinned(
    pinned: &X509Certificate<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), CertificateError> {
    let now = now.as_secs() as i64;
    if now < pinned.validity().not_before.timestamp() {
        return Err(CertificateError::NotValidYet);
    }
    if now > pinned.validity().not_after.timestamp() {
        return Err(CertificateError::Expired);
    }
    let presented = certificate::names(pinned);
    let wanted = match name {
        ServerName::IpAddress(address) => IpAddr::from(*address).to_string(),
        name => name.to_str().trim_suffix('.').to_owned(),
    };
    let parent = wanted.split_once('.').filter(|_| matches!(name, ServerName::DnsName(_)));
    let covers = |presented: &String| match presented.strip_prefix("*.") {
        Some(domain) => parent.is_some_and(|(_, parent)| parent.eq_ignore_ascii_case(domain)),
        None => presented.eq_ignore_ascii_case(&wanted),
    };
    if presented.iter().any(covers) {
        Ok(())
    } else {
        Err(CertificateError::NotValidForNameContext { expected: name.to_owned(), presented })
    }
}
