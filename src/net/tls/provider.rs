//! The cryptography that both sides use.

use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use rustls::crypto::{CryptoProvider, aws_lc_rs};

pub(super) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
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

pub(super) fn failure(cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("TLS failed: {cause}"))
}
