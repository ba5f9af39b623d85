//! The process's limits, and getting its listeners.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ringloop::net::Listener;

/// The soft limit, raised to the hard one when it is first asked for.
pub static OPEN_FILES: LazyLock<usize> = LazyLock::new(|| {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard) as usize
});

/// How many connections leave descriptors over for the files that they ask for.
pub fn connection_room() -> usize {
    OPEN_FILES.saturating_sub((*OPEN_FILES / 16).max(128)).max(*OPEN_FILES / 4)
}

/// Makes the descriptor table large enough now. Once there are threads, each doubling of it waits for
/// the kernel's RCU grace period, for milliseconds, inside an accept on a loop thread.
pub fn reserve_descriptors(connections: usize) {
    let highest = (connections + connections / 8).min(*OPEN_FILES - 1);
    if let Ok(copy) =
        nix::fcntl::fcntl(std::io::stderr().as_fd(), nix::fcntl::FcntlArg::F_DUPFD_CLOEXEC(highest as i32))
    {
        let _ = nix::unistd::close(copy);
    }
}

/// Has a write past the limit on a file's size fail, instead of ending the process.
pub fn survive_file_size_limit() -> io::Result<()> {
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::new(AtomicBool::new(false))).map(drop)
}

/// Tries for a moment while the address is in use. The kernel takes a killed process's rings apart after
/// that process has gone, and its listeners stay open until then. This blocks.
#[expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]
pub fn bind_patiently(bind: impl Fn() -> io::Result<Listener>) -> io::Result<Listener> {
    for _ in 0..25 {
        match bind() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(20))
            }
            bound => return bound,
        }
    }
    bind()
}
