//! `store`: a route that takes uploads, and serves them.
//!
//! A store whose directory is missing answers 503, and is opened by the first request that finds it there.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use ringloop::handlers::auth::Secrets;
use ringloop::handlers::store::{self, Options, Store, Stores, Volume};
use ringloop::http::{Next, Request, Response, Route, StatusCode};
use ringloop::{Lane, Loop};
use schemars::JsonSchema;
use serde::Deserialize;

use super::auth::{self, Password};
use super::headers::Fields;
use crate::config::{At, Review, Size, Source, keys};

/// For each worker, the requests that may wait while a store is being opened.
const MAX_WAITING: usize = 256;

keys! {
    pub struct StoreKeys {
        /// Take uploads into this directory, and serve them.
        pub store: Option<At<PathBuf>>,
        /// Who may change the store: { tokens_file = "..." }, or "anyone".
        pub write: Option<At<Access>>,
        /// Who may read the store. By default whoever `auth` lets in, or without `auth` those who may write.
        pub read: Option<At<Access>>,
        /// The largest file that the store takes.
        pub max_file: Option<Size>,
        /// The most that the store's files may add up to.
        pub max_size: Option<Size>,
        /// At `max_size`, delete the files that were used least recently, instead of refusing uploads.
        pub evict: bool,
        /// Acknowledge an upload only once it is on the disk.
        #[schemars(with = "bool", extend("default" = true))]
        pub sync: Option<bool>,
    }
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Any client that `auth` lets in.
    Anyone,
    /// Those who have a token from this file, which has one on each line.
    TokensFile(PathBuf),
}

fn tokens_file(rule: &Option<At<Access>>) -> Option<&PathBuf> {
    match rule.as_deref()? {
        Access::TokensFile(file) => Some(file),
        Access::Anyone => None,
    }
}

impl StoreKeys {
    /// The files of the readers' and the writers' tokens.
    pub fn tokens_files(&self, source: &Source) -> Vec<PathBuf> {
        [&self.read, &self.write]
            .into_iter()
            .filter_map(tokens_file)
            .map(|file| source.resolve(file))
            .collect()
    }

    /// Whether reading takes a token, on a route that has a password or has none.
    pub fn reads_by_token(&self, has_password: bool) -> bool {
        tokens_file(if self.read.is_some() || has_password { &self.read } else { &self.write }).is_some()
    }

    /// Where no token is asked for, the password is.
    pub fn options(
        &self,
        review: &mut Review<'_>,
        path: &At<PathBuf>,
        password: Option<&Password>,
        fields: &mut Fields,
    ) -> io::Result<Options> {
        let Some(write) = &self.write else {
            let problem = "a store must say who may write: `write = { tokens_file = \"tokens\" }`, or `write = \"anyone\"`";
            return Err(review.error(path, problem));
        };
        if self.evict && self.max_size.is_none() {
            return Err(review.error(path, "`evict` needs a `max_size`"));
        }
        if [self.max_file, self.max_size].contains(&Some(Size(0))) {
            review.object(
                path,
                "with a `max_file` or `max_size` of 0 nothing can be stored; leave it out for no limit",
            )?;
        }
        let by_password =
            password.map_or(store::Access::Anyone, |password| store::Access::Only(password.realm.clone()));
        let all_files = self.tokens_files(review);
        let writers_file = tokens_file(&self.write).map(|file| review.resolve(file));
        let mut by_token =
            |rule, files| auth::realm(review, rule, "Store", Secrets::Tokens(files)).map(store::Access::Only);
        let mut options =
            Options::new(writers_file.map_or(Ok(by_password.clone()), |file| by_token(write, vec![file]))?);
        options.read = match &self.read {
            _ if !self.reads_by_token(password.is_some()) => by_password,
            // Whoever may write may read.
            Some(read) => by_token(read, all_files)?,
            None => options.write.clone(),
        };
        options.max_file = self.max_file.map(|size| size.0);
        options.max_size = self.max_size.map(|size| size.0);
        options.evict = self.evict;
        options.sync = self.sync.unwrap_or(options.sync);
        fields.share_with(&mut options.cache_control);
        Ok(options)
    }
}

/// The volumes of a plan, by their real paths. A directory has one, also across a reload, since that is what
/// makes racing changes take turns.
#[derive(Clone, Default)]
pub struct Volumes(Arc<Mutex<HashMap<PathBuf, Volume>>>);

#[expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]
impl Volumes {
    fn get(&self, real: &Path) -> Option<Volume> {
        self.0.lock().expect("nothing panics under it").get(real).cloned()
    }

    /// Goes by the real path, so that repointing a link does not move a store from under its uploads. The
    /// error for one store inside another is `InvalidInput`.
    fn obtain(&self, running: Option<&Self>, path: &Path) -> io::Result<Volume> {
        let real = path.canonicalize().unwrap_or_else(|_| path.into());
        let new = Volume::new(&real)?;
        let earlier = running.and_then(|running| running.get(&real));
        let mut volumes = self.0.lock().expect("nothing panics under it");
        let nests =
            |other: &&PathBuf| **other != real && (other.starts_with(&real) || real.starts_with(other));
        if let Some(other) = volumes.keys().find(nests) {
            let problem = format!("one store cannot be inside another, and {} is one too", other.display());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        Ok(volumes.entry(real).or_insert(earlier.unwrap_or(new)).clone())
    }
}

#[derive(Clone)]
pub enum StorePlan {
    Open(Store),
    Missing(Arc<MissingStore>),
}

/// A store whose directory could not be used when the plan was made.
pub struct MissingStore {
    path: PathBuf,
    options: Options,
    volumes: Volumes,
    opened: OnceLock<Store>,
}

impl StorePlan {
    pub fn new(
        review: &mut Review<'_>,
        at: &At<PathBuf>,
        options: Options,
        volumes: &Volumes,
        running: Option<&Volumes>,
    ) -> io::Result<Self> {
        let path = review.resolve(at);
        match volumes.obtain(running, &path).and_then(|volume| Store::new(volume, options.clone())) {
            Ok(store) => Ok(Self::Open(store)),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Err(review.error(at, error)),
            Err(error) => {
                review.object(at, error)?;
                Ok(Self::Missing(Arc::new(MissingStore {
                    path,
                    options,
                    volumes: volumes.clone(),
                    opened: OnceLock::new(),
                })))
            }
        }
    }

    /// Does what is due before the store is served. This blocks.
    pub fn prepare(&self) -> io::Result<()> {
        match self {
            Self::Open(store) => store.prepare(),
            Self::Missing(_) => Ok(()),
        }
    }

    pub fn build(&self, stores: &Stores) -> Route {
        Route::new(match self {
            Self::Open(store) => stores.service(store.clone()),
            Self::Missing(missing) => Arc::clone(missing).service(stores.clone()),
        })
    }
}

impl MissingStore {
    /// Opens the store if it can now. This blocks.
    fn open(&self) -> io::Result<Store> {
        if let Some(store) = self.opened.get() {
            return Ok(store.clone());
        }
        let store = Store::new(self.volumes.obtain(None, &self.path)?, self.options.clone())?;
        store.prepare()?;
        if self.opened.set(store.clone()).is_ok() {
            tracing::info!("the store in {} is open now", self.path.display());
        }
        Ok(self.opened.get().cloned().unwrap_or(store))
    }

    fn service(self: Arc<Self>, stores: Stores) -> Next {
        let lane = Lane::new(1, MAX_WAITING);
        Next::new(move |lp: &mut Loop, request: Request<'_>, response: Response| {
            if let Some(store) = self.opened.get() {
                return stores.service(store.clone()).call(lp, request, response);
            }
            let this = Arc::clone(&self);
            let stores = stores.clone();
            let request = request.save();
            lp.offload_in(
                &lane,
                move || this.open(),
                move |lp, opened| match opened.flatten() {
                    Ok(store) => request.resume(|request| stores.service(store).call(lp, request, response)),
                    Err(error) => {
                        tracing::debug!("{error}");
                        response.header("Retry-After", "5").send_status(lp, StatusCode::SERVICE_UNAVAILABLE);
                    }
                },
            );
        })
    }
}
