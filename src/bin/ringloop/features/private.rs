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
    /// since it also replaces and evicts files.
    pub fn held_by(&self, store: &Path, is_public: bool) -> Option<PathBuf> {
        let roots = Vec::from_iter(spellings(store));
        let private = match is_public {
            true => self.hidden_from(&roots, None),
            false => self.secret_files(&roots).into_iter().cloned().collect(),
        };
        let is_inside =
            |name: PathBuf| !roots.contains(&name) && roots.iter().any(|root| name.starts_with(root));
        private.into_iter().find(|place| spellings(place).any(is_inside))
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
