//! `dir`: a route that serves files.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, eaccess};
use ringloop::handlers::files::{Directory, Files, Options};
use ringloop::http::Route;

use super::headers::Fields;
use crate::config::{At, List, Review, Source, Time, keys};

keys! {
    pub struct DirKeys {
        /// Serve the files in this directory.
        pub dir: Option<At<PathBuf>>,
        /// List directories that have no index.html.
        pub list: bool,
        /// Answer page requests for paths that do not exist with /index.html.
        pub spa: bool,
        /// Answer /about with /about.html.
        pub extensionless: bool,
        /// Patterns, such as "/assets/**", for files that browsers may keep for a year.
        pub immutable: List<String>,
        /// After `dir`, a link, is repointed: for how long assets are still found in the old release.
        pub keep_previous: Time,
        /// Use precompressed siblings, and compress what gains by it.
        #[schemars(with = "bool", extend("default" = true))]
        pub compress: Option<bool>,
        /// Directories outside `dir` in which symbolic links may end.
        pub allow_links_to: List<PathBuf>,
        /// Media types, by extension.
        #[schemars(with = "BTreeMap<String, String>")]
        pub types: BTreeMap<At<String>, String>,
        /// Files in `dir` to send for a 403 or a 404.
        #[schemars(with = "BTreeMap<String, String>")]
        pub error_pages: BTreeMap<At<String>, String>,
    }
}

/// The directories of a plan. The next plan takes over those that are unchanged, with what is cached of them.
#[derive(Default)]
pub struct Directories(HashMap<PathBuf, Vec<(Options, Directory)>>);

impl Directories {
    fn get(&self, path: &Path, options: &Options) -> Option<Directory> {
        let (_, directory) = self.0.get(path)?.iter().find(|(known, _)| known == options)?;
        Some(directory.clone())
    }

    fn obtain(&mut self, running: Option<&Self>, path: PathBuf, options: Options) -> io::Result<Directory> {
        if let Some(directory) = self.get(&path, &options) {
            return Ok(directory);
        }
        let directory = match running.and_then(|running| running.get(&path, &options)) {
            Some(directory) => directory,
            None => Directory::new(&path, options.clone())?,
        };
        self.0.entry(path).or_default().push((options, directory.clone()));
        Ok(directory)
    }
}

impl DirKeys {
    /// The directories that the route reaches: its own, and those in which links may end.
    pub fn roots(&self, source: &Source) -> Vec<PathBuf> {
        let roots = self.dir.as_deref().into_iter().chain(self.allow_links_to.iter());
        roots.map(|root| source.resolve(root)).collect()
    }

    pub fn options(
        &self,
        review: &mut Review<'_>,
        fields: &mut Fields,
        private: Vec<PathBuf>,
    ) -> io::Result<Options> {
        let mut options = Options::default();
        options.list = self.list;
        options.spa = self.spa;
        options.extensionless = self.extensionless;
        options.compress = self.compress.unwrap_or(options.compress);
        options.immutable = self.immutable.to_vec();
        options.keep_previous = self.keep_previous.0;
        options.allow_links_to = self.allow_links_to.iter().map(|place| review.resolve(place)).collect();
        options.private = private;
        fields.share_with(&mut options.cache_control);
        for (extension, media_type) in &self.types {
            if !media_type.contains('/') {
                let example = "write the extension first, as in `types = { log = \"text/plain\" }`";
                review.object(extension, format!("{media_type:?} is not a media type; {example}"))?;
            }
            options.types.insert(extension.trim_start_matches('.').to_lowercase(), media_type.clone());
        }
        for (status, page) in &self.error_pages {
            let status =
                status.parse().map_err(|_| review.error(status, "this is not a status, such as 404"))?;
            options.error_pages.insert(status, format!("/{}", page.trim_start_matches('/')));
        }
        Ok(options)
    }
}

pub struct Dir {
    directory: Directory,
    is_spa: bool,
}

impl Dir {
    /// A directory that is missing is served from the moment that it is there.
    pub fn plan(
        review: &mut Review<'_>,
        dir: &At<PathBuf>,
        options: Options,
        directories: &mut Directories,
        running: Option<&Directories>,
    ) -> io::Result<Self> {
        if dir.as_os_str().is_empty() {
            return Err(review.error(dir, "`dir` is empty; to serve the config's own directory, write \".\""));
        }
        let path = review.resolve(dir);
        let cannot_serve = format!("cannot serve {}", path.display());
        let needed = if options.list { AccessFlags::X_OK | AccessFlags::R_OK } else { AccessFlags::X_OK };
        if let Err(errno) = eaccess(&path.join("."), needed) {
            let problem = format!("{cannot_serve}: {}", errno.desc());
            match running.is_some_and(|running| running.0.contains_key(&path)) {
                true => review.remark(dir, problem)?,
                false => review.object(dir, problem)?,
            }
        }
        let is_spa = options.spa;
        let directory = directories.obtain(running, path, options);
        Ok(Self {
            directory: directory.map_err(|error| review.error(dir, format!("{cannot_serve}: {error}")))?,
            is_spa,
        })
    }

    pub fn build(&self, files: &Files) -> Route {
        let route = Route::new(files.service(self.directory.clone()));
        // The app's own URLs may have them.
        if self.is_spa { route.with_escaped_slashes() } else { route }
    }
}
