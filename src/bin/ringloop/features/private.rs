//! The files and directories that no `dir` or `store` may give away. The spool needs no place here, since
//! its files have no names.
#![expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

/// A place that only those may read who pass a route's guard.
pub struct GuardedPlace {
    pub path: PathBuf,
    /// The password file that lets in, unless it takes a token.
    pub password_file: Option<PathBuf>,
}

/// Who may read a store.
pub enum Readers<'a> {
    Anyone,
    WithPassword(&'a Path),
    /// They deploy what the site serves, so its guarded directories may lie in their store.
    WithToken,
}

/// What is private in the whole server.
pub struct ServerSecrets {
    config: Option<PathBuf>,
    log: Option<PathBuf>,
    /// The keys, passwords and tokens of every site, by their paths with and without links resolved.
    of_sites: BTreeMap<PathBuf, PathBuf>,
}

impl ServerSecrets {
    pub fn new(
        config: Option<PathBuf>,
        log: Option<PathBuf>,
        of_sites: impl Iterator<Item = PathBuf>,
    ) -> Self {
        let by_each_name = |file: PathBuf| spellings(&file).map(move |name| (name, file.clone()));
        Self { config, log, of_sites: of_sites.flat_map(by_each_name).collect() }
    }
}

/// What is private in one site.
pub struct SiteSecrets<'a> {
    pub server: &'a ServerSecrets,
    /// Its keys, passwords and tokens.
    pub files: Vec<PathBuf>,
    pub guarded: Vec<GuardedPlace>,
}

impl SiteSecrets<'_> {
    /// Returns what a `dir` must not serve. It reaches the directories in `roots`, and asks for a password
    /// from `password_file`, if that is given.
    pub fn hidden_from(&self, roots: &[PathBuf], password_file: Option<&Path>) -> Vec<PathBuf> {
        let mut hidden = self.secret_files(roots);
        // Behind a password, showing the log is a fair thing to do.
        hidden.extend(self.server.log.as_ref().filter(|_| password_file.is_none()));
        let is_shared =
            |place: &GuardedPlace| password_file.is_some() && place.password_file.as_deref() == password_file;
        hidden.extend(self.guarded.iter().filter(|place| !is_shared(place)).map(|place| &place.path));
        hidden.into_iter().cloned().collect()
    }

    /// Returns something in the directory of a store that its clients must not have. A store cannot hide it,
    /// since it also replaces and evicts files. What lies in `unreached` is safe from it.
    pub fn held_by(&self, store: &Path, readers: Readers<'_>, unreached: &[PathBuf]) -> Option<PathBuf> {
        let roots = Vec::from_iter(spellings(store));
        let unreached = Vec::from_iter(unreached.iter().flat_map(|place| spellings(place)));
        let private = match readers {
            Readers::WithToken => self.secret_files(&roots).into_iter().cloned().collect(),
            Readers::WithPassword(file) => self.hidden_from(&roots, Some(file)),
            Readers::Anyone => self.hidden_from(&roots, None),
        };
        let is_below = |name: &Path, places: &[PathBuf]| places.iter().any(|place| name.starts_with(place));
        let is_held =
            |name: PathBuf| !roots.contains(&name) && is_below(&name, &roots) && !is_below(&name, &unreached);
        private.into_iter().find(|place| spellings(place).any(is_held))
    }

    /// The config, and this site's keys, passwords and tokens. Of other sites' only those below `roots`, or
    /// many sites would take the square of their number.
    fn secret_files(&self, roots: &[PathBuf]) -> BTreeSet<&PathBuf> {
        let mut files = BTreeSet::from_iter(self.server.config.iter().chain(&self.files));
        for root in roots.iter().flat_map(|root| spellings(root)) {
            let inside =
                self.server.of_sites.range(root.clone()..).take_while(|(name, _)| name.starts_with(&root));
            files.extend(inside.map(|(_, file)| file));
        }
        files
    }
}

/// A path without links, and as it is written unless a `..` makes that misleading.
fn spellings(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let written =
        Some(path.to_owned()).filter(|path| path.components().all(|part| part != Component::ParentDir));
    [written, std::fs::canonicalize(path).ok()].into_iter().flatten()
}
