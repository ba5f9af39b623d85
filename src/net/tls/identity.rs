//! A certificate and its key, which follow their files.
//!
//! The files are looked at when a handshake needs them, at most once a second. That is off the loop
//! already, costs an idle server nothing, and sees through any arrangement of links.
#![expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

const RECHECK_PERIOD: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What a server presents. When its files are renewed, it takes them up once both halves match, and
/// until then keeps the old pair. Clones are the same.
#[derive(Clone)]
pub struct Identity(Arc<Shared>);

struct Shared {
    paths: [PathBuf; 2],
    current: Mutex<(Arc<CertifiedKey>, Certificate)>,
    /// When the files were last read, and what they held or why they could not be.
    seen: Mutex<(Instant, Result<Pems, String>)>,
}

type Pems = [Vec<u8>; 2];

/// What a certificate says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Certificate {
    /// The hosts and addresses that it is for.
    pub names: Vec<String>,
    /// The end of its validity.
    pub expires: SystemTime,
}

impl Identity {
    /// Reads a chain, the server's own certificate first, and its key. Both are PEM. This blocks.
    pub fn load(certificates: impl Into<PathBuf>, key: impl Into<PathBuf>) -> io::Result<Self> {
        let (paths, invalid) = ([certificates.into(), key.into()], |problem| {
            io::Error::new(io::ErrorKind::InvalidData, problem)
        });
        let pems = read(&paths).map_err(invalid)?;
        let current = Mutex::new(parse(&paths, &pems).map_err(invalid)?);
        Ok(Self(Arc::new(Shared { paths, current, seen: Mutex::new((Instant::now(), Ok(pems))) })))
    }

    /// The certificate that the next client gets. This blocks.
    pub fn certificate(&self) -> Certificate {
        self.current().1
    }

    pub(super) fn key(&self) -> Arc<CertifiedKey> {
        self.current().0
    }

    fn current(&self) -> (Arc<CertifiedKey>, Certificate) {
        let Shared { paths, current, seen } = &*self.0;
        // One thread looks, so a hung disk under the files does not stop the others.
        if let Some(mut seen) = seen.try_lock().ok().filter(|seen| seen.0.elapsed() >= RECHECK_PERIOD) {
            let pems = read(paths);
            match (pems != seen.1).then(|| pems.clone().and_then(|pems| parse(paths, &pems))) {
                Some(Ok(renewed)) => {
                    tracing::info!("took up the new certificate in {}", paths[0].display());
                    *current.lock().expect("nothing panics under it") = renewed;
                }
                Some(Err(problem)) => tracing::warn!("{problem}; the old certificate goes on serving"),
                None => {}
            }
            *seen = (Instant::now(), pems);
        }
        current.lock().expect("nothing panics under it").clone()
    }
}

fn read([certificates, key]: &[PathBuf; 2]) -> Result<Pems, String> {
    let read = |path: &Path| {
        let mut pem = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, MAX_FILE_BYTES + 1), &mut pem));
        if read.map_err(|error| format!("cannot read {}: {error}", path.display()))? as u64 > MAX_FILE_BYTES {
            return Err(format!("{} is over 1 MiB", path.display()));
        }
        Ok::<_, String>(pem.trim_prefix("\u{feff}".as_bytes()).to_vec())
    };
    Ok([read(certificates)?, read(key)?])
}

fn parse(paths: &[PathBuf; 2], [chain, key]: &Pems) -> Result<(Arc<CertifiedKey>, Certificate), String> {
    let [chain_path, key_path] = paths.each_ref().map(|path| path.display());
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>();
    let chain = chain.map_err(|error| format!("{chain_path} is malformed PEM: {error}"))?;
    let own = chain.first().ok_or_else(|| format!("{chain_path} has no certificate in PEM form"))?;
    let certificate =
        describe(own).ok_or_else(|| format!("the first certificate in {chain_path} is malformed"))?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|error| match error {
        pem::Error::NoItemsFound => {
            format!("{key_path} has no private key in PEM form, or one that needs a passphrase")
        }
        error => format!("{key_path} is malformed PEM: {error}"),
    })?;
    let certified = CertifiedKey::from_der(chain, key, &super::PROVIDER).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            format!("the key in {key_path} does not match the first certificate in {chain_path}")
        }
        error => format!("cannot use {key_path} with {chain_path}: {error}"),
    })?;
    Ok((Arc::new(certified), certificate))
}

fn describe(der: &[u8]) -> Option<Certificate> {
    let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
    let name = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(host) => Some(host.escape_debug().to_string()),
        GeneralName::IPAddress(bytes) => {
            let ip = <[u8; 4]>::try_from(bytes)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            ip.ok().map(|ip| ip.to_string())
        }
        _ => None,
    };
    let names = parsed
        .subject_alternative_name()
        .ok()?
        .into_iter()
        .flat_map(|names| &names.value.general_names)
        .filter_map(name)
        .collect();
    let seconds = parsed.validity().not_after.timestamp().try_into().unwrap_or(0);
    Some(Certificate { names, expires: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) })
}
