//! A directory that clients upload to: PUT, GET, HEAD and DELETE, and the WebDAV that build caches use.
//!
//! ```no_run
//! use ringloop::handlers::auth::Realm;
//! use ringloop::handlers::files::{Cache, Files};
//! use ringloop::handlers::store::{Access, Options, Store, Stores, Volume};
//!
//! let writers = Access::Only(Realm::with_tokens("Uploads", vec!["tokens".into()])?);
//! let (cache, store) = (Cache::new(64 << 20)?, Store::new(Volume::new("uploads")?, Options::new(writers))?);
//! store.prepare()?;
//! ringloop::run(|lp| {
//!     let stores = Stores::new(Files::new(lp, &cache), Default::default());
//!     let handler = ringloop::handlers::with_clean_path(move |lp, path, request, response| {
//!         stores.serve(lp, &store, path, request, response)
//!     });
//!     ringloop::http::create_server(handler).listen(lp, "127.0.0.1:8080").expect("a free port");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! Reading is left to [`Files`]. Everything else is a job on the [`Volume`], which alone touches the disk.

mod checksum;
mod draft;
mod found;
mod ledger;
mod refusal;
mod upload;
mod volume;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use draft::Draft;
use refusal::Refusal;
pub use volume::Volume;
use volume::{Description, Name};

use super::auth::{Auth, Realm};
use super::files::{self, Directory, Files};
use crate::http::{CleanPath, Headers, Request, Response, StatusCode};
use crate::reactor::{Lane, Loop};

const ALLOWED: &str = "GET, HEAD, PUT, DELETE, MKCOL, PROPFIND, OPTIONS";
const THREADS: usize = 32;
/// With so many jobs waiting for the disk, new requests are refused. Uploads that have begun go on.
const MAX_WAITING: usize = 4096;

/// Who may do something.
#[derive(Clone)]
pub enum Access {
    /// Any client.
    Anyone,
    /// Those who have the realm's credentials.
    Only(Realm),
}

/// Who may use a [`Store`], and how much of it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// For PUT, DELETE and MKCOL.
    pub write: Access,
    /// For the other methods: by default, those who may write.
    pub read: Access,
    /// The largest file, past which the answer is 413.
    pub max_file: Option<u64>,
    /// The sum of the files' sizes, past which the answer is 507.
    pub max_size: Option<u64>,
    /// At `max_size`, delete the files that were used least recently, instead of refusing.
    pub evict: bool,
    /// Answer a change only once it is on the disk. On by default; without, a power cut can lose files.
    pub sync: bool,
    /// The `Cache-Control` that files are served with: `no-cache` by default.
    pub cache_control: String,
}

impl Options {
    /// The defaults. Who may write has none.
    pub fn new(write: Access) -> Self {
        let cache_control = files::Options::default().cache_control;
        Self {
            read: write.clone(),
            write,
            max_file: None,
            max_size: None,
            evict: false,
            sync: true,
            cache_control,
        }
    }
}

/// A [`Volume`] with its [`Options`]. Make it once, and clone it for each loop.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    volume: Volume,
    options: Options,
    directory: Directory,
}

impl Store {
    /// Checks the options.
    pub fn new(volume: Volume, options: Options) -> io::Result<Self> {
        let cache_control = options.cache_control.clone();
        // Without compression a file has one tag, and no upload can stand in for another as its sibling.
        let serving = files::Options {
            compress: false,
            dot_names: true,
            code_as_text: true,
            cache_control,
            ..Default::default()
        };
        Ok(Self(Arc::new(Shared { directory: Directory::new(volume.path(), serving)?, volume, options })))
    }

    /// Clears what a crash has left of uploads, and counts the files if their size is limited. This blocks.
    pub fn prepare(&self) -> io::Result<()> {
        self.0.volume.prepare(&self.0.options)
    }
}

/// One loop's means of serving stores. Clones are the same, and it can serve any number of them.
#[derive(Clone)]
pub struct Stores(Rc<Inner>);

struct Inner {
    files: Files,
    auth: Auth,
    /// One for each volume, so that a slow disk holds up no other.
    lanes: RefCell<HashMap<PathBuf, Lane>>,
}

impl Stores {
    /// With the loop's handlers for reading and for checking credentials.
    pub fn new(files: Files, auth: Auth) -> Self {
        Self(Rc::new(Inner { files, auth, lanes: RefCell::default() }))
    }

    /// Answers a request for `path` in `store`: the request's path, less any prefix of a route.
    pub fn serve(
        &self,
        lp: &mut Loop,
        store: &Store,
        path: CleanPath<'_>,
        request: Request<'_>,
        response: Response,
    ) {
        let writes = matches!(request.method().as_str(), "PUT" | "DELETE" | "MKCOL");
        match if writes { &store.0.options.write } else { &store.0.options.read } {
            Access::Anyone => self.admitted(lp, store, path, request, response),
            Access::Only(realm) => {
                let (this, store, path) = (self.clone(), store.clone(), path.to_owned());
                self.0.auth.guard(lp, realm, request, response, move |lp, request, response| {
                    this.admitted(lp, &store, path.as_path(), request, response)
                });
            }
        }
    }

    fn admitted(
        &self,
        lp: &mut Loop,
        store: &Store,
        path: CleanPath<'_>,
        request: Request<'_>,
        response: Response,
    ) {
        match request.method().as_str() {
            "GET" | "HEAD" if volume::is_reserved(path) => response.send_status(lp, StatusCode::NOT_FOUND),
            "GET" | "HEAD" => {
                store.0.volume.note_use(path);
                // Whatever its type, a browser gives it an origin of its own and runs none of its scripts.
                let response = response.header("Content-Security-Policy", "sandbox");
                self.0.files.serve(lp, &store.0.directory, path, request, response);
            }
            "PUT" | "DELETE" | "MKCOL" | "PROPFIND" => {
                match self.lane(store).and_then(|lane| Ok((lane, Name::new(path)?))) {
                    Ok((lane, name)) => start_job(lp, lane, store.clone(), name, &request, response),
                    Err(refusal) => refusal.send(lp, response),
                }
            }
            "OPTIONS" => response.status(StatusCode::NO_CONTENT).header("Allow", ALLOWED).send(lp, ()),
            _ => response.header("Allow", ALLOWED).send_status(lp, StatusCode::METHOD_NOT_ALLOWED),
        }
    }

    fn lane(&self, store: &Store) -> Result<Lane, Refusal> {
        let (mut lanes, path) = (self.0.lanes.borrow_mut(), store.0.volume.path());
        let known = lanes.get(path).cloned();
        let lane = known
            .unwrap_or_else(|| lanes.entry(path.into()).or_insert(Lane::new(THREADS, usize::MAX)).clone());
        let busy =
            || io::Error::new(io::ErrorKind::ResourceBusy, format!("too many requests wait for {path:?}"));
        Some(lane).filter(|lane| lane.waiting() < MAX_WAITING).ok_or_else(|| busy().into())
    }
}

fn start_job(lp: &mut Loop, lane: Lane, store: Store, name: Name, request: &Request<'_>, response: Response) {
    let (conditions, sync) = (conditions(request), store.0.options.sync);
    let empty = |status| move |lp: &mut Loop, (), response: Response| response.status(status).send(lp, ());
    match request.method().as_str() {
        "PUT" => match Draft::new(store, name, conditions, request) {
            Ok(draft) => upload::start(lp, lane, draft, request, response),
            Err(refusal) => refusal.send(lp, response),
        },
        "DELETE" => {
            let delete = move || store.0.volume.delete(&name, &conditions, sync);
            run(lp, &lane, response, delete, empty(StatusCode::NO_CONTENT));
        }
        "MKCOL" => run(
            lp,
            &lane,
            response,
            move || store.0.volume.make_directory(&name, &store.0.options),
            empty(StatusCode::CREATED),
        ),
        _ if request.header("Depth") != Some("0") => {
            response.send_error(lp, StatusCode::FORBIDDEN, "a store answers PROPFIND only with Depth: 0")
        }
        _ => {
            let href = request.path().to_owned();
            let answer = move |lp: &mut Loop, found, response: Response| {
                let response = response.header("Content-Type", "application/xml; charset=utf-8");
                response.status(StatusCode::MULTI_STATUS).send(lp, properties(&href, found));
            };
            run(lp, &lane, response, move || store.0.volume.describe(&name), answer);
        }
    }
}

fn run<T: Send + 'static>(
    lp: &mut Loop,
    lane: &Lane,
    response: Response,
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
    answer: impl FnOnce(&mut Loop, T, Response) + 'static,
) {
    lp.offload_in(lane, work, |lp, outcome| match outcome.map_err(Refusal::from).flatten() {
        Ok(value) => answer(lp, value, response),
        Err(refusal) => refusal.send(lp, response),
    });
}

/// The fields that make a change conditional.
fn conditions(request: &Request<'_>) -> Headers {
    let mut conditions = Headers::new();
    for name in ["If-Match", "If-None-Match", "If-Unmodified-Since"] {
        request.values(name).for_each(|value| conditions.push(name, value));
    }
    conditions
}

/// The answer to a PROPFIND (RFC 4918, 9.1).
fn properties(href: &str, Description { length, modified }: Description) -> String {
    let Ok(href) = askama::filters::escape(href, askama::filters::Html);
    let kind = length.map_or("<D:resourcetype><D:collection/></D:resourcetype>".into(), |length| {
        format!("<D:resourcetype/><D:getcontentlength>{length}</D:getcontentlength>")
    });
    format!(
        "<?xml version=\"1.0\" encoding=\"utf-8\"?>\n<D:multistatus xmlns:D=\"DAV:\"><D:response><D:href>{href}</D:href>\
         <D:propstat><D:prop>{kind}<D:getlastmodified>{}</D:getlastmodified></D:prop>\
         <D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response></D:multistatus>\n",
        httpdate::fmt_http_date(modified)
    )
}
