//! `cache_size`, and how much memory the cache and buffered bodies get where a cgroup limits the process.

use std::path::{Path, PathBuf};

use crate::config::Size;

const USUAL_BYTES: u64 = 256 << 20;
const MAX_CACHE_BYTES: u64 = 1 << 46;

#[derive(Clone, Copy)]
pub struct Memory {
    pub cache_bytes: usize,
    /// For the bytes that wait between a sender and a slower receiver.
    pub buffer_bytes: usize,
}

impl Memory {
    /// Each gets a quarter of the cgroup's limit, which leaves room for reads, sockets and threads. This blocks.
    pub fn plan(cache_size: Option<Size>) -> Self {
        let share = cgroup_limit().map_or(USUAL_BYTES, |limit| USUAL_BYTES.min(limit / 4));
        let cache_bytes = cache_size.map_or(share, |size| size.0.min(MAX_CACHE_BYTES));
        Self { cache_bytes: cache_bytes as usize, buffer_bytes: share as usize }
    }
}

/// The lowest limit of the process's cgroup and those above it.
#[expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]
fn cgroup_limit() -> Option<u64> {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let read = |file| std::fs::read_to_string(file).ok()?.trim().parse().ok();
    memberships.lines().flat_map(limit_files).filter_map(read).min()
}

/// The files that may hold a limit, for one line of `/proc/self/cgroup`. A container may have its own cgroup
/// mounted at the top, so some need not exist.
fn limit_files(membership: &str) -> Vec<PathBuf> {
    let Some((controllers, group)) = membership.split_once(':').and_then(|(_, rest)| rest.split_once(":/"))
    else {
        return Vec::new();
    };
    let (mount, names): (_, &[_]) = match controllers {
        "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"]),
        "memory" => ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"]),
        _ => return Vec::new(),
    };
    let files_of = |group| names.iter().map(move |name| Path::new(mount).join(group).join(name));
    Path::new(group).ancestors().flat_map(files_of).collect()
}
