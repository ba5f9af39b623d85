//! The directories that a root which is a link has pointed to.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Each is searched for a missing asset.
const MAX_KEPT: usize = 16;

#[derive(Default)]
pub struct Releases(Mutex<History>);

#[derive(Default)]
struct History {
    current: Option<PathBuf>,
    /// The latest first, each with when it was replaced.
    replaced: Vec<(PathBuf, Instant)>,
}

impl Releases {
    /// Notes that `root` leads to `current`, and returns what it led to within `keep`, and until when.
    pub fn observe(&self, root: &Path, current: &Path, keep: Duration) -> Vec<(PathBuf, Instant)> {
        let lock = || self.0.lock().expect("nothing panics under it");
        if lock().current.as_deref() != Some(current) {
            // A link is made anew to repoint it, so its age tells when, however late this is noticed.
            let link = std::fs::symlink_metadata(root).ok().filter(|metadata| metadata.is_symlink());
            let age = link.and_then(|link| link.modified().ok()?.elapsed().ok()).unwrap_or_default();
            let mut history = lock();
            if let Some((old, when)) =
                history.current.replace(current.into()).zip(Instant::now().checked_sub(age))
            {
                history.replaced.retain(|(path, _)| *path != old);
                history.replaced.insert(0, (old, when));
            }
            history.replaced.retain(|(path, _)| path != current);
            history.replaced.truncate(MAX_KEPT);
        }
        let kept =
            |(path, when): &(PathBuf, Instant)| (when.elapsed() < keep).then(|| (path.clone(), *when + keep));
        lock().replaced.iter().filter_map(kept).collect()
    }
}
