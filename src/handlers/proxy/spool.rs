//! The disk space for request bodies that outgrow memory.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

/// A directory for request bodies that outgrow memory, and a limit on their sum. Clones share the limit,
/// and can go to other loops.
#[derive(Clone)]
#[allow(dead_code)]
pub struct Spool(Arc<Space>);

#[allow(dead_code)]
struct Space {
    directory: PathBuf,
    size_bytes: u64,
    used_bytes: AtomicU64,
}

impl Spool {
    /// The size of the [default](Self::default) spool: 1 GiB.
    pub const DEFAULT_SIZE_BYTES: u64 = 1 << 30;

    /// A spool that holds up to `size_bytes`. The directory is made when it is first needed.
    pub fn new(directory: impl Into<PathBuf>, size_bytes: u64) -> Self {
        Self(Arc::new(Space { directory: directory.into(), size_bytes, used_bytes: AtomicU64::new(0) }))
    }
}

impl Default for Spool {
    /// The process's own spool, in `$TMPDIR`, or else in `/var/tmp`, since `/tmp` may be memory.
    fn default() -> Self {
        static OWN: LazyLock<Spool> = LazyLock::new(|| {
            let named = std::env::var_os("TMPDIR").filter(|directory| !directory.is_empty());
            Spool::new(named.unwrap_or_else(|| "/var/tmp".into()), Spool::DEFAULT_SIZE_BYTES)
        });
        OWN.clone()
    }
}
