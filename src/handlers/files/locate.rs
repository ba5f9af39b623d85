//! From a request's path to a place on the disk, by the directory's rules. It blocks.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::directory::Root;
use super::disk::{Kind, Place, Stop, Walk};
use super::media::MediaType;

pub(super) enum Located {
    File(Target),
    Directory,
    Unindexed,
    Missing,
}

pub(super) struct Target {
    /// The root, or the earlier release, that the file was found in.
    pub base: Place,
    /// The name that was looked for below it, which gives the type.
    pub name: PathBuf,
    pub real_path: PathBuf,
    pub expires: Option<Instant>,
}

pub(super) struct Locator<'a> {
    pub root: &'a Root,
    pub walk: Walk<'a>,
}

/// `path` is clean and starts with a slash.
pub(super) fn relative(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(&path[1..]))
}

pub(super) fn with_suffix(name: &Path, suffix: &str) -> PathBuf {
    let mut name = name.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn withheld(why: String) -> Stop {
    io::Error::new(io::ErrorKind::NotFound, why).into()
}

impl Locator<'_> {
    pub fn base(&mut self) -> Result<Place, Stop> {
        let base = self.walk.resolve(&Place::top(), &self.root.path)?;
        base.filter(|base| base.kind == Kind::Directory)
            .ok_or_else(|| withheld("the root is not a directory".into()))
    }

    pub fn locate(&mut self, path: &[u8]) -> Result<Located, Stop> {
        let (root, base) = (self.root, self.base()?);
        let keep = root.options.keep_previous;
        let earlier =
            if keep.is_zero() { Vec::new() } else { root.releases.observe(&root.path, &base.path, keep) };
        let located = self.locate_in(base, path)?;
        let is_page = path.ends_with(b"/") || MediaType::of(relative(path), &root.options.types).is_html();
        // Only what pages load is kept. A page that the new release has dropped is gone.
        if matches!(located, Located::Missing) && !is_page {
            for (release, until) in earlier {
                if let Some(base) = self.walk.resolve(&Place::top(), &release)?
                    && let Some(target) = self.file(&base, relative(path).into())?
                {
                    return Ok(Located::File(Target { expires: Some(until), ..target }));
                }
            }
        }
        Ok(located)
    }

    fn locate_in(&mut self, base: Place, path: &[u8]) -> Result<Located, Stop> {
        let (name, options) = (relative(path), &self.root.options);
        if path.ends_with(b"/") {
            return Ok(match self.file(&base, name.join("index.html"))? {
                Some(index) => Located::File(index),
                None if options.list && self.directory(&base, name)?.is_some() => Located::Unindexed,
                None => Located::Missing,
            });
        }
        let place = self.inside(&base, name)?;
        if let Some(Place { path: real_path, kind: Kind::File }) = place {
            Ok(Located::File(Target { base, name: name.into(), real_path, expires: None }))
        } else if options.extensionless
            && let Some(page) = self.file(&base, with_suffix(name, ".html"))?
        {
            Ok(Located::File(page))
        } else {
            Ok(if place.is_some() { Located::Directory } else { Located::Missing })
        }
    }

    pub fn file(&mut self, base: &Place, name: PathBuf) -> Result<Option<Target>, Stop> {
        let file = self.inside(base, &name)?.filter(|place| place.kind == Kind::File);
        Ok(file.map(|file| Target { base: base.clone(), name, real_path: file.path, expires: None }))
    }

    pub fn directory(&mut self, base: &Place, name: &Path) -> Result<Option<Place>, Stop> {
        Ok(self.inside(base, name)?.filter(|place| place.kind == Kind::Directory))
    }

    /// A file or a directory, if it is in a place that may be served.
    pub fn inside(&mut self, base: &Place, name: &Path) -> Result<Option<Place>, Stop> {
        let Some(place) = self.walk.resolve(base, name)? else { return Ok(None) };
        if place.kind == Kind::Special {
            return Err(withheld("it is not a regular file".into()));
        } else if place.path.starts_with(&base.path) {
            return Ok(Some(place));
        }
        for allowed in &self.root.options.allow_links_to {
            if self
                .walk
                .resolve(&Place::top(), allowed)?
                .is_some_and(|allowed| place.path.starts_with(allowed.path))
            {
                return Ok(Some(place));
            }
        }
        Err(withheld(format!(
            "a link leads out of the root, to {:?}; `allow_links_to` can allow that",
            place.path
        )))
    }
}
