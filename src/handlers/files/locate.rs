//! From a request's path to an open file, by the directory's rules. It runs in a job.
//!
//! A path without links is opened by one operation, which the ring can do. Anything else, and anything that
//! is to be watched, takes a [`Walk`] and so a thread.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::cache::Shared;
use super::directory::{Root, is_hidden, relative};
use super::disk::{Anchor, Kind, Place, Stop, Walk};
use super::media::MediaType;
use crate::fs::{Io, Stamp, Version};

pub(super) enum Located {
    File(Target),
    Directory,
    Unindexed,
    Missing,
}

pub(super) struct Target {
    pub file: Version,
    /// The name that was looked for, which gives the type.
    pub name: PathBuf,
    /// The earlier release that it was found in, and until when that is kept.
    pub release: Option<(Place, Instant)>,
}

enum Opened {
    File(Version),
    Directory,
    Missing,
}

pub(super) struct Locator<'a> {
    pub root: &'a Root,
    pub walk: Walk<'a>,
    io: &'a Io,
    base: Arc<Anchor>,
    pub private: Option<Arc<Anchor>>,
}

/// As [`Path::join`], with one allocation.
pub(super) fn joined(base: &Path, name: &Path) -> PathBuf {
    let mut path = PathBuf::with_capacity(base.as_os_str().len() + name.as_os_str().len() + 1);
    path.extend([base, name]);
    path
}

pub(super) fn with_suffix(name: &Path, suffix: &str) -> PathBuf {
    let mut name = name.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn withheld(why: impl Into<String>) -> Stop {
    io::Error::new(io::ErrorKind::NotFound, why.into()).into()
}

/// Kubernetes keeps the files of a mounted ConfigMap in a directory such as `..2027_01_05_10_00_00.123`.
fn is_projected_volume(name: &OsStr) -> bool {
    name.as_bytes().strip_prefix(b"..").is_some_and(|rest| rest.first().is_some_and(u8::is_ascii_digit))
}

impl<'a> Locator<'a> {
    /// Finds the root and the private places. With `caught_up`, the loop had taken in all events, so what
    /// shows no change can be believed.
    pub fn new(
        io: &'a Io,
        cache: &Shared,
        root: &'a Root,
        mut walk: Walk<'a>,
        caught_up: bool,
    ) -> Result<Self, Stop> {
        let scope = walk.scope;
        let is_current = |anchor: &Anchor| caught_up && anchor.is_current(scope.watcher);
        // The ring opens no path with a link in it, which proves that a root still leads to itself.
        let leads_to_itself =
            |anchor: &Anchor| anchor.root.as_ref().is_some_and(|base| base.path == root.path);
        let key = (root.path_hash, None);
        let base = match cache.anchors.get(key) {
            Some(base) if is_current(&base) || (io.shares_thread() && leads_to_itself(&base)) => base,
            _ if io.shares_thread() => return Err(Stop::NeedsThread),
            _ => cache.anchors.resolve_root(scope, key, &root.path)?,
        };
        let Some(place) = &base.root else {
            cache.memory.warn_once(format_args!(
                "{:?} is not a directory; until it is, its requests get 404",
                root.path
            ));
            return Err(io::ErrorKind::NotFound.into());
        };
        if !io.shares_thread() {
            scope.reach(&place.path)?;
        }
        if !base.is_watched() {
            walk.stop_watching();
        }
        let key = (root.private_hash, Some(scope.passage.lane().id));
        let private = match cache.anchors.get(key) {
            _ if root.options.private.is_empty() => None,
            Some(private) if is_current(&private) && !private.may_predate(&base) => Some(private),
            _ if io.shares_thread() => return Err(Stop::NeedsThread),
            _ => Some(cache.anchors.resolve_private(scope, key, &root.options.private)),
        };
        Ok(Self { root, walk, io, base, private })
    }

    fn base(&self) -> &Place {
        self.base.root.as_ref().expect("it was checked at the start")
    }

    /// Returns what an entry relies on besides the walk.
    pub fn anchors(&self) -> Vec<Arc<Anchor>> {
        [&self.base].into_iter().chain(&self.private).cloned().collect()
    }

    pub async fn locate(&mut self, path: &[u8]) -> Result<Located, Stop> {
        let root = self.root;
        let keep = root.options.keep_previous;
        if keep.is_zero() {
            return self.locate_in_root(path).await;
        }
        let earlier = root.releases.observe(&root.path, &self.base().path, keep);
        let located = self.locate_in_root(path).await?;
        let is_page = path.ends_with(b"/") || MediaType::of(relative(path), &root.options.types).is_html();
        // Only what pages load is kept. A page that the new release has dropped is gone.
        if matches!(located, Located::Missing) && !is_page {
            for (release, until) in earlier {
                self.may_block()?;
                if let Some(release) = self.walk.resolve(&Place::top(), &release)?
                    && let Some(file) = self.file(Some(&release), relative(path)).await?
                {
                    let release = Some((release, until));
                    return Ok(Located::File(Target { file, name: relative(path).into(), release }));
                }
            }
        }
        Ok(located)
    }

    async fn locate_in_root(&mut self, path: &[u8]) -> Result<Located, Stop> {
        let options = &self.root.options;
        let name = relative(path);
        let found = |file, name| Located::File(Target { file, name, release: None });
        if path.ends_with(b"/") {
            let index = name.join("index.html");
            if let Some(file) = self.file(None, &index).await? {
                return Ok(found(file, index));
            }
            let listed = options.list && self.is_directory(name).await?;
            return Ok(if listed { Located::Unindexed } else { Located::Missing });
        }
        let without_file = match self.open(None, name).await? {
            Opened::File(file) => return Ok(found(file, name.into())),
            Opened::Directory => Located::Directory,
            Opened::Missing => Located::Missing,
        };
        // `.well-known.html` would be a hidden name.
        if options.extensionless && !path.ends_with(b"/.well-known") {
            let page = with_suffix(name, ".html");
            if let Some(file) = self.file(None, &page).await? {
                return Ok(found(file, page));
            }
        }
        Ok(without_file)
    }

    /// Off the ring it is not opened, which on a remote mount can take as long as listing it.
    async fn is_directory(&mut self, name: &Path) -> Result<bool, Stop> {
        Ok(match self.io.shares_thread() {
            true => matches!(self.open(None, name).await?, Opened::Directory),
            false => self.inside(None, name)?.is_some_and(|place| place.kind == Kind::Directory),
        })
    }

    /// Opens the regular file `name` in the root, or in an earlier release.
    pub async fn file(&mut self, release: Option<&Place>, name: &Path) -> Result<Option<Version>, Stop> {
        Ok(if let Opened::File(file) = self.open(release, name).await? { Some(file) } else { None })
    }

    async fn open(&mut self, release: Option<&Place>, name: &Path) -> Result<Opened, Stop> {
        if !self.walk.is_watching()
            && release.is_none()
            && let Some(opened) = self.open_directly(name).await?
        {
            return Ok(opened);
        }
        self.may_block()?;
        match self.inside(release, name)? {
            Some(Place { path, kind: Kind::File }) => {
                let file = Version::open(self.io, path).await?;
                // It may be another file by now.
                self.refuse_private(release, file.path(), Some(file.stamp()))?;
                Ok(Opened::File(file))
            }
            Some(_) => Ok(Opened::Directory),
            None => Ok(Opened::Missing),
        }
    }

    /// Returns `None` if it takes a walk to tell.
    async fn open_directly(&self, name: &Path) -> Result<Option<Opened>, Stop> {
        let name = Path::new(OsStr::from_bytes(name.as_os_str().as_bytes().trim_suffix(b"/")));
        let path = || joined(&self.base().path, name);
        let real_path = path();
        if self.walk.scope.reach(&real_path)? != self.walk.scope.passage.lane() {
            return Ok(None);
        }
        Ok(Some(match Version::open(self.io, real_path).await {
            Ok(file) => {
                self.refuse_private(None, file.path(), Some(file.stamp()))?;
                Opened::File(file)
            }
            Err(error) => match error.kind() {
                io::ErrorKind::IsADirectory => {
                    self.refuse_private(None, &path(), None)?;
                    Opened::Directory
                }
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidFilename => {
                    Opened::Missing
                }
                _ if crate::is_shortage(&error) => return Err(error.into()),
                _ => return Ok(None),
            },
        }))
    }

    fn may_block(&self) -> Result<(), Stop> {
        if self.io.shares_thread() { Err(Stop::NeedsThread) } else { Ok(()) }
    }

    /// Returns the file or the directory that `name` leads to, if it is in a place that may be served. It blocks.
    pub fn inside(&mut self, release: Option<&Place>, name: &Path) -> Result<Option<Place>, Stop> {
        let base = release.unwrap_or(self.base()).clone();
        let Some(place) = self.walk.resolve(&base, name)? else { return Ok(None) };
        if place.kind == Kind::Special {
            return Err(withheld("it is not a regular file"));
        }
        for directory in &self.walk.linked_from {
            self.refuse_private(release, directory, None)?;
        }
        // Before it is opened, so that one which cannot be read looks no different.
        let stamp = (place.kind == Kind::File && self.private.is_some()).then(|| Stamp::of_path(&place.path));
        self.refuse_private(release, &place.path, stamp.transpose()?.as_ref())?;

        let dot_names = self.root.options.dot_names;
        let is_open_in = |area: &Path| {
            let is_secret = |step: &OsStr| {
                is_hidden(step.as_bytes())
                    && !is_projected_volume(step)
                    && !name.iter().any(|asked| asked == step)
            };
            place.path.strip_prefix(area).is_ok_and(|rest| dot_names || !rest.iter().any(is_secret))
        };
        if is_open_in(&base.path) {
            return Ok(Some(place));
        }
        for allowed in &self.root.options.allow_links_to {
            if self.walk.resolve(&Place::top(), allowed)?.is_some_and(|allowed| is_open_in(&allowed.path)) {
                return Ok(Some(place));
            }
        }
        let whither = if place.path.starts_with(&base.path) { "to a hidden name" } else { "out of the root" };
        Err(withheld(format!("a link leads {whither}, to {:?}; `allow_links_to` can allow that", place.path)))
    }

    fn refuse_private(
        &self,
        release: Option<&Place>,
        real_path: &Path,
        stamp: Option<&Stamp>,
    ) -> Result<(), Stop> {
        let Some(private) = &self.private else { return Ok(()) };
        let base = &self.base().path;
        // What is private in this release was so in the earlier ones.
        let in_this_release =
            release.and_then(|release| Some(base.join(real_path.strip_prefix(&release.path).ok()?)));
        if private.covers(release.map_or(base, |release| &release.path), real_path, stamp)
            || in_this_release.is_some_and(|path| private.covers(base, &path, stamp))
        {
            return Err(withheld("it is private"));
        }
        Ok(())
    }
}
