//! A certificate and its key, as a snapshot in memory.
//!
//! A handshake only reads the snapshot. If that came from files which were last read over a second ago, it
//! also starts a thread that reads them again. So an idle server does nothing, any arrangement of links is
//! seen through, and a file that hangs holds up only its own renewal.
#![expect(clippy::disallowed_methods, reason = "files are read off the loops, and locks are held for a copy")]

use std::fmt::Display;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::certificate::{self, Certificate};
use super::provider::PROVIDER;

const REFRESH_PERIOD: Duration = Duration::from_secs(1);
/// How long [`Identity::certificate`] waits for a refresh.
const PATIENCE: Duration = Duration::from_millis(200);
const MAX_FILE_BYTES: u64 = 1 << 20;
/// The threads that may be reading at once, in the whole process.
const MAX_REFRESHES: usize = 256;

static REFRESHES: AtomicUsize = AtomicUsize::new(0);

/// What a server presents: a chain of certificates, and the key of the first. Clones are the same, and can
/// go to other loops.
#[derive(Clone)]
pub struct Identity(Arc<Mutex<State>>);

struct State {
    snapshot: Arc<Snapshot>,
    /// `None` if there are no files to follow, and while a refresh has them.
    files: Option<Files>,
}

struct Snapshot {
    key: Arc<CertifiedKey>,
    certificate: Certificate,
}

struct Files {
    chain: PathBuf,
    key: PathBuf,
    read_at: Instant,
    /// What they held then, or why they could not be read.
    seen: Result<[Vec<u8>; 2], String>,
}

impl Identity {
    /// An identity from a chain, the server's own certificate first, and its key. Both are PEM.
    pub fn from_pem(certificates: &[u8], key: &[u8]) -> io::Result<Self> {
        let snapshot = Snapshot::parse(certificates, key, &"the chain", &"the key's text");
        Ok(Self::new(snapshot.map_err(invalid)?, None))
    }

    /// As [`from_pem`](Self::from_pem), from two files. This blocks.
    ///
    /// The identity follows the files. It takes up a renewal once both halves match, and until then keeps
    /// the old pair. A handshake never waits for that, so the one that prompts the look gets the old pair.
    pub fn load(certificates: impl Into<PathBuf>, key: impl Into<PathBuf>) -> io::Result<Self> {
        let files = Files::read(certificates.into(), key.into());
        Ok(Self::new(files.parse().map_err(invalid)?, Some(files)))
    }

    fn new(snapshot: Arc<Snapshot>, files: Option<Files>) -> Self {
        Self(Arc::new(Mutex::new(State { snapshot, files })))
    }

    /// Presents what `other` has now, from the next handshake on. An identity that follows files does so
    /// until they change.
    pub fn replace(&self, other: &Self) {
        let snapshot = other.snapshot();
        self.state().snapshot = snapshot;
    }

    /// The certificate that the next client gets. If it follows files, this blocks for up to 200 ms.
    pub fn certificate(&self) -> Certificate {
        if let Some(ended) = self.refresh_if_stale() {
            let _either_way = ended.recv_timeout(PATIENCE);
        }
        self.snapshot().certificate.clone()
    }

    pub(super) fn key(&self) -> Arc<CertifiedKey> {
        self.refresh_if_stale();
        Arc::clone(&self.snapshot().key)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under it")
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.state().snapshot)
    }

    /// Starts a refresh if one is due, and returns a channel that closes at its end.
    fn refresh_if_stale(&self) -> Option<mpsc::Receiver<()>> {
        if !self.state().files.as_ref().is_some_and(Files::is_stale) {
            return None;
        }
        let below_limit = |count| (count < MAX_REFRESHES).then_some(count + 1);
        REFRESHES.try_update(Ordering::Relaxed, Ordering::Relaxed, below_limit).ok()?;
        let (running, ended) = mpsc::channel();
        let running = std::mem::DropGuard::new(running, |_| _ = REFRESHES.fetch_sub(1, Ordering::Relaxed));
        let this = self.clone();
        let refresh = move || {
            this.refresh();
            drop(running);
        };
        std::thread::Builder::new().name("certificate".into()).spawn(refresh).ok()?;
        Some(ended)
    }

    fn refresh(&self) {
        let Some(old) = self.state().files.take_if(|files| files.is_stale()) else { return };
        let files = Files::read(old.chain, old.key);
        if files.seen != old.seen {
            match files.parse() {
                Ok(renewed) => {
                    self.state().snapshot = renewed;
                    tracing::info!("took up the new certificate in {}", files.chain.display());
                }
                Err(problem) => tracing::warn!("{problem}; the old certificate goes on serving"),
            }
        }
        self.state().files = Some(files);
    }
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

impl Files {
    fn read(chain: PathBuf, key: PathBuf) -> Self {
        let seen = read(&chain).and_then(|chain| Ok([chain, read(&key)?]));
        Self { chain, key, read_at: Instant::now(), seen }
    }

    fn is_stale(&self) -> bool {
        self.read_at.elapsed() >= REFRESH_PERIOD
    }

    fn parse(&self) -> Result<Arc<Snapshot>, String> {
        let [chain, key] = self.seen.as_ref()?;
        Snapshot::parse(chain, key, &self.chain.display(), &self.key.display())
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut pem = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut pem))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if pem.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{} is over 1 MiB", path.display()));
    }
    Ok(pem)
}

impl Snapshot {
    /// Reads two PEM texts. The names are for error messages.
    fn parse(
        chain: &[u8],
        key: &[u8],
        chain_name: &dyn Display,
        key_name: &dyn Display,
    ) -> Result<Arc<Self>, String> {
        const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
        let chain = CertificateDer::pem_slice_iter(chain.trim_prefix(BYTE_ORDER_MARK))
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| format!("{chain_name} is malformed PEM: {error}"))?;
        let own = chain.first().ok_or_else(|| format!("{chain_name} has no certificate in PEM form"))?;
        let own = certificate::parse(own)
            .ok_or_else(|| format!("the first certificate in {chain_name} is malformed"))?;
        let key =
            PrivateKeyDer::from_pem_slice(key.trim_prefix(BYTE_ORDER_MARK)).map_err(|error| match error {
                pem::Error::NoItemsFound => {
                    format!("{key_name} has no private key in PEM form, or one that needs a passphrase")
                }
                error => format!("{key_name} is malformed PEM: {error}"),
            })?;
        let key = PROVIDER
            .key_provider
            .load_private_key(key)
            .map_err(|error| format!("cannot use {key_name} with {chain_name}: {error}"))?;
        // rustls's own comparison also judges the certificate, which is for the clients to do.
        if key.public_key().is_some_and(|public| *public != *own.public_key().raw) {
            return Err(format!(
                "the key in {key_name} does not match the first certificate in {chain_name}"
            ));
        }
        let certificate = Certificate::new(&own);
        Ok(Arc::new(Self { key: Arc::new(CertifiedKey::new(chain, key)), certificate }))
    }
}
