//! The process's limit on open files.

use std::os::fd::AsFd;
use std::sync::LazyLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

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
