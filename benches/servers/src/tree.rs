//! The files that are served, made from a fixed seed, and a certificate.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;

pub const PAGES: usize = 20_000;
pub const CHANGING: usize = 1000;
pub const LISTINGS: usize = 16;
const LISTED: usize = 1000;
/// `user:secret`, with `htpasswd`'s default hash.
const USERS: &str = "user:$apr1$w9M1/ihH$9xSJLxCT3UGNHWhkh9jYM0\n";
pub const CREDENTIALS: &str = "Basic dXNlcjpzZWNyZXQ=";

pub struct Tree {
    home: tempfile::TempDir,
    pub certificate: rcgen::Certificate,
    pub page_bytes: usize,
}

impl Tree {
    pub fn new() -> Self {
        // Not in a tmpfs, where reading takes another path through the kernel.
        let home = tempfile::tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(&home, PermissionsExt::from_mode(0o755)).unwrap();
        // Not the default P-384, for which the peers' OpenSSL has only generic arithmetic.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let certificate =
            rcgen::CertificateParams::new(["localhost".into()]).unwrap().self_signed(&key).unwrap();
        let (mut tree, mut dice) = (Self { home, certificate, page_bytes: 0 }, Rng::with_seed(1));
        tree.write("cert.pem", tree.certificate.pem().as_bytes());
        tree.write("key.pem", key.serialize_pem().as_bytes());
        tree.write("users", USERS.as_bytes());
        tree.write("next/1024.bin", b"the next release");
        fs::create_dir_all(tree.root().join("slow")).unwrap();
        // Spread evenly over the logarithm, from 256 bytes to 128 KiB.
        let pages = Vec::from_iter(
            (0..PAGES).map(|number| (Self::page(number), (8.0 + 9.0 * dice.f64()).exp2() as usize)),
        );
        tree.page_bytes = pages.iter().map(|(_, size)| size).sum();
        let sized = [1 << 10, 16 << 10, 1 << 20, 64 << 20].map(|size| (format!("/{size}.bin"), size));
        let listed =
            (0..LISTINGS * LISTED).map(|number| (format!("/listed/{}/{number}.bin", number % LISTINGS), 0));
        let small = (0..CHANGING).map(|number| (format!("/changing/{number}.bin"), 1024)).chain(listed);
        for (name, size) in pages.into_iter().chain(sized).chain(small).chain([("/index.html".into(), 1500)])
        {
            let mut bytes = vec![0; size];
            dice.fill(&mut bytes);
            tree.write(&format!("www{name}"), &bytes);
        }
        // So that writing back does not fall into a measurement.
        fs::File::open(tree.root()).map(nix::unistd::syncfs).unwrap().unwrap();
        tree
    }

    pub fn page(number: usize) -> String {
        format!("/pages/{}/{}/{number}.bin", number % 20, number % 400)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn root(&self) -> PathBuf {
        self.path("www")
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Replaces a file with a new one of its size, about 500 times a second.
    pub fn keep_changing(&self, cores: &[usize], over: &AtomicBool) -> std::io::Result<()> {
        crate::server::pin(cores);
        let (next, mut bytes) = (self.root().join("changing/next"), [0; 1024]);
        while !over.load(Relaxed) {
            fastrand::fill(&mut bytes);
            fs::write(&next, bytes)?;
            fs::rename(&next, next.with_file_name(format!("{}.bin", fastrand::usize(..CHANGING))))?;
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}
