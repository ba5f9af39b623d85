//! Where configured paths really lead: a directory's root, and its private places.
//!
//! They are resolved once and watched, so a look-up pays nothing for the links in them or for their number.

use std::ffi::{OsStr, OsString};
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::mounts::MountId;
use super::walk::{Kind, Place, Scope, Stop, Walk};
use super::watch::{Basis, Watcher, Watches};
use crate::fs::Stamp;
use crate::handlers::files::coding::Coding;

/// How long it is believed that a private place which cannot be watched has not moved.
const UNWATCHED_TIME: Duration = Duration::from_secs(1);

/// Reloads leave anchors behind. With so many, all are forgotten.
const MAX_ANCHORS: usize = 16_384;

/// The places that some paths led to.
#[derive(Default)]
pub struct Anchor {
    /// For a root, the directory.
    pub root: Option<Place>,
    paths: HashSet<OsString>,
    /// Devices and inodes, which tell a hard link, a bind mount or another case of the letters.
    identities: HashSet<(u64, u64)>,
    has_directories: bool,
    /// It is the same for the same places.
    pub fingerprint: u64,
    /// `None` if it is good only for the look-up that made it.
    basis: Option<Basis>,
    /// When to resolve again what the basis does not cover.
    refresh_at: Option<Instant>,
    /// For a root, since when it has led to this place. For private places, when they were resolved.
    since: Option<Instant>,
    /// One more than the last epoch in which the basis was found to hold.
    held_in: AtomicU64,
}

impl Anchor {
    /// Whether no event has touched it.
    pub fn holds(&self, watcher: &Watcher) -> bool {
        let epoch = watcher.epoch_number() + 1;
        if self.held_in.load(SeqCst) == epoch {
            return true;
        }
        let holds = self.basis.as_ref().is_some_and(|basis| watcher.still_holds(basis));
        if holds {
            self.held_in.store(epoch, SeqCst);
        }
        holds
    }

    pub fn is_watched(&self) -> bool {
        self.basis.is_some()
    }

    pub fn is_current(&self, watcher: &Watcher) -> bool {
        self.holds(watcher) && self.refresh_at.is_none_or(|time| Instant::now() < time)
    }

    /// Whether these private places may have moved with `root`, without an event to say so.
    pub fn may_predate(&self, root: &Self) -> bool {
        self.refresh_at.is_some() && self.since <= root.since
    }

    /// A precompressed sibling has the bytes of its file, and so counts as that.
    pub fn has_path(&self, real_path: &Path) -> bool {
        let path = real_path.as_os_str().as_bytes();
        let mut plain = Coding::ALL.iter().filter_map(|coding| path.strip_suffix(coding.suffix().as_bytes()));
        self.paths.contains(real_path.as_os_str())
            || plain.any(|plain| self.paths.contains(OsStr::from_bytes(plain)))
    }

    pub fn has_identity(&self, device: u64, inode: u64) -> bool {
        self.identities.contains(&(device, inode))
    }

    /// Whether `real_path` is one of the places or lies in one. Those that hold `root` do not count for
    /// what is inside `root`.
    /// `stamp` is that of a regular file.
    pub fn covers(&self, root: &Path, real_path: &Path, stamp: Option<&Stamp>) -> bool {
        let below_root = || real_path.ancestors().take_while(|ancestor| *ancestor != root);
        let is_one = |stamp: &Stamp| self.has_identity(stamp.device, stamp.inode);
        let mut directories = below_root().skip(usize::from(stamp.is_some()));
        stamp.is_some_and(is_one)
            || below_root().any(|path| self.has_path(path))
            || (self.has_directories
                && directories.any(|path| Stamp::of_path(path).is_ok_and(|stamp| is_one(&stamp))))
    }

    fn add(&mut self, path: PathBuf, stamp: Option<Stamp>) {
        let identity = stamp.map(|stamp| (stamp.device, stamp.inode));
        self.fingerprint =
            foldhash::quality::FixedState::default().hash_one((self.fingerprint, &path, identity));
        self.has_directories |= stamp.is_some_and(|stamp| stamp.is_directory());
        self.identities.extend(identity);
        self.paths.insert(path.into());
    }
}

/// Names an anchor: a hash of its paths and, for private places, the mount that they were seen from.
type AnchorKey = (u64, Option<MountId>);

/// An anchor with its watches, which entries must not own, since a loop may drop those.
type Watched = (Arc<Anchor>, Vec<Watches>);

/// The anchors of a process.
#[derive(Default)]
pub struct Anchors(RwLock<HashMap<AnchorKey, Watched>>);

impl Anchors {
    /// Returns the latest anchor, which may be out of date.
    pub fn get(&self, key: AnchorKey) -> Option<Arc<Anchor>> {
        Some(Arc::clone(&self.0.read().expect("nothing panics under it").get(&key)?.0))
    }

    pub fn resolve_root(&self, scope: Scope<'_>, key: AnchorKey, path: &Path) -> Result<Arc<Anchor>, Stop> {
        let mut walk = Walk::for_anchor(scope);
        let root = walk.resolve(&Place::top(), path)?.filter(|root| root.kind == Kind::Directory);
        let (basis, watches) = walk.finish().unzip();
        let path_of = |root: &Option<Place>| root.as_ref().map(|root| root.path.clone());
        let earlier = self.get(key).filter(|earlier| path_of(&earlier.root) == path_of(&root));
        let since = earlier.map_or(Some(Instant::now()), |earlier| earlier.since);
        Ok(self.insert(
            scope,
            key,
            Anchor { root, basis, since, ..Anchor::default() },
            Vec::from_iter(watches),
        ))
    }

    /// A place on a network or FUSE mount that the look-up does not touch is taken by its text, since that
    /// mount may hang, and nothing on it is served by this look-up.
    pub fn resolve_private(&self, scope: Scope<'_>, key: AnchorKey, paths: &[PathBuf]) -> Arc<Anchor> {
        let passage = scope.passage.with_local(scope.mounts);
        let scope = Scope { passage: &passage, ..scope };
        let mut anchor = Anchor { since: Some(Instant::now()), ..Anchor::default() };
        let mut basis = scope.watcher.empty_basis();
        let mut all_watches = Vec::new();
        for path in paths {
            let mut walk = Walk::for_anchor(scope);
            // What does not exist gets the real path that it would have.
            for (climbed, ancestor) in path.ancestors().enumerate() {
                let Ok(Some(place)) = walk.resolve(&Place::top(), ancestor) else { continue };
                if climbed == 0 {
                    let stamp = Stamp::of_path(&place.path).ok();
                    anchor.add(place.path, stamp);
                } else {
                    anchor
                        .add(place.path.join(path.strip_prefix(ancestor).expect("it is an ancestor")), None);
                }
                break;
            }
            match walk.finish() {
                Some((own_basis, watches)) => {
                    basis.include(&own_basis);
                    all_watches.push(watches);
                }
                None => anchor.refresh_at = Some(Instant::now() + UNWATCHED_TIME),
            }
        }
        anchor.basis = Some(basis.compacted());
        let earlier = self.get(key).filter(|earlier| earlier.refresh_at.is_some());
        if earlier.is_some_and(|earlier| earlier.fingerprint != anchor.fingerprint) {
            scope.watcher.forget_everything();
        }
        self.insert(scope, key, anchor, all_watches)
    }

    fn insert(&self, scope: Scope<'_>, key: AnchorKey, anchor: Anchor, watches: Vec<Watches>) -> Arc<Anchor> {
        let anchor = Arc::new(anchor);
        let mut anchors = self.0.write().expect("nothing panics under it");
        let forgotten = (anchors.len() >= MAX_ANCHORS).then(|| {
            scope.watcher.forget_everything();
            std::mem::take(&mut *anchors)
        });
        let replaced = anchors.insert(key, (Arc::clone(&anchor), watches));
        // Removing a watch can block, so it comes after the lock.
        drop(anchors);
        drop((forgotten, replaced));
        anchor
    }
}
