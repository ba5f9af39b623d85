//! Serves directories.
//!
//! ```no_run
//! use ringloop::handlers::files::{Cache, Directory, Files, Options};
//!
//! let cache = Cache::new(64 << 20)?;
//! let site = Directory::new("public", Options::default())?;
//! ringloop::run(|lp| {
//!     let handler = Files::new(lp, &cache).into_handler(site);
//!     ringloop::http::create_server(handler).listen(lp, "127.0.0.1:8080").expect("a free port");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! A request is answered at once if the loop's index has a current entry for it. Otherwise it waits for
//! one offloaded look-up, which it shares with other requests for the same file.

mod cache;
mod coding;
mod directory;
mod disk;
mod entry;
mod form;
mod lanes;
mod listing;
mod load;
mod locate;
mod media;
mod reply;
mod spa;
mod tagger;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

pub use cache::Cache;
use cache::{Entry, Index, Local};
use coding::Accepted;
use directory::Root;
pub use directory::{Directory, Options};
use entry::{Found, Key, Role, Source, Variant};
use lanes::{Lanes, Work};
use load::{Effort, Loaded, Order};
use reply::Content;

pub(super) use tagger::Tagger;

use super::fail;
use super::latecomers::Latecomers;
use crate::error::{context, is_shortage};
use crate::fs::Contents;
use crate::http::{CleanPath, Handler, Method, Request, Response, SavedRequest, StatusCode};
use crate::reactor::{Lane, Loop};

/// One loop's means of serving files. Clones are the same, and it can serve any number of directories.
#[derive(Clone)]
pub struct Files(Rc<Inner>);

struct Inner {
    index: Rc<Index>,
    lanes: Rc<Lanes>,
    latecomers: Latecomers<Key, SavedRequest>,
    listers: Latecomers<Key, ()>,
}

type Waiting = (SavedRequest, Response);

/// A request on its way through the handler.
struct Call<'a> {
    root: &'a Arc<Root>,
    request: Request<'a>,
    response: Response,
}

impl Files {
    /// Joins this loop to `cache`.
    pub fn new(lp: &mut Loop, cache: &Cache) -> Self {
        Self(Rc::new(Inner {
            index: Index::new(lp, cache),
            lanes: Lanes::new(&cache.0),
            latecomers: Latecomers::default(),
            listers: Latecomers::default(),
        }))
    }

    /// A handler that serves `directory` at `/`.
    pub fn into_handler(self, directory: Directory) -> impl Handler {
        super::with_clean_path(move |lp, path, request, response| {
            self.serve(lp, &directory, path, request, response)
        })
    }

    /// Answers a request for `path` below `directory`: the request's path, less any prefix of a route.
    #[inline]
    pub fn serve(
        &self,
        lp: &mut Loop,
        directory: &Directory,
        path: CleanPath<'_>,
        request: Request<'_>,
        response: Response,
    ) {
        let (path, call) = (path.as_bytes(), Call { root: &directory.0, request, response });
        if !matches!(*call.request.method(), Method::GET | Method::HEAD) {
            call.response.header("Allow", "GET, HEAD").send_status(lp, StatusCode::METHOD_NOT_ALLOWED);
        } else if path.is_empty() {
            call.add_slash(lp);
        } else if !call.root.options.dot_names && directory::has_hidden_name(path) {
            tracing::debug!("names that start with a dot are hidden");
            self.refuse(lp, StatusCode::NOT_FOUND, call);
        } else {
            self.find(lp, Role::Asked, path, call);
        }
    }

    #[inline]
    fn find(&self, lp: &mut Loop, role: Role, path: &[u8], call: Call<'_>) {
        let accepted = if call.root.options.compress {
            Accepted::parse(call.request.values("Accept-Encoding"))
        } else {
            Accepted::default()
        };
        let variant = Variant { root: call.root.id, role, accepted };
        let hash = self.0.index.cache.hash(variant, path);
        let unanswered = match self.0.index.hit(lp, hash, variant, path) {
            Some(local) => self.answer(lp, &local, local.bytes.clone().map(Content::Memory), call),
            None => Some(call),
        };
        if let Some(call) = unanswered {
            self.await_look_up(lp, Key { hash, variant, path: path.into() }, call);
        }
    }

    #[cold]
    fn await_look_up(&self, lp: &mut Loop, key: Key, Call { root, request, response }: Call<'_>) {
        if let Some(waiting) = self.0.latecomers.join(lp, &key, (request.save(), response)) {
            self.look_up(lp, root, key, vec![waiting]);
        }
    }

    /// Gives the call back if it takes `content` and there is none.
    #[inline(always)]
    fn answer<'a>(
        &self,
        lp: &mut Loop,
        local: &Local,
        content: Option<Content>,
        call: Call<'a>,
    ) -> Option<Call<'a>> {
        let Entry { key, found, .. } = &*local.entry;
        let Found::File(form) = found else {
            self.answer_without_file(lp, key, found, call);
            return None;
        };
        if form.provisional && !local.ordered.replace(true) {
            self.order_compression(lp, call.root, key);
        }
        let response = reply::send(lp, (form, key.variant.role), content, &call.request, call.response)?;
        Some(Call { response, ..call })
    }

    #[inline(never)]
    fn answer_without_file(
        &self,
        lp: &mut Loop,
        Key { variant, path, .. }: &Key,
        found: &Found,
        call: Call<'_>,
    ) {
        match (found, variant.role) {
            (_, Role::ErrorPage(status)) => call.response.send_status(lp, status),
            (Found::Forbidden, _) => self.refuse(lp, StatusCode::FORBIDDEN, call),
            (Found::Directory, Role::Asked) => call.add_slash(lp),
            (Found::Unindexed, Role::Asked) => listing::send(lp, self, path, call),
            (Found::Missing, Role::Asked)
                if call.root.options.spa && spa::wants_shell(call.root, path, &call.request) =>
            {
                tracing::debug!("this is a page of a single-page app, so it gets /index.html");
                self.find(lp, Role::Shell, b"/index.html", call);
            }
            _ => self.refuse(lp, StatusCode::NOT_FOUND, call),
        }
    }

    fn refuse(&self, lp: &mut Loop, status: StatusCode, call: Call<'_>) {
        let mut scratch = Vec::new();
        match call
            .root
            .options
            .error_pages
            .get(&status)
            .and_then(|page| CleanPath::new(page, &mut scratch).ok())
        {
            Some(page) => self.find(lp, Role::ErrorPage(status), page.as_bytes(), call),
            None => call.response.send_status(lp, status),
        }
    }

    fn look_up(&self, lp: &mut Loop, root: &Arc<Root>, key: Key, waiting: Vec<Waiting>) {
        self.0.latecomers.job_begins(key.clone());
        let (this, root) = (self.clone(), Arc::clone(root));
        self.load(lp, &root.clone(), key.clone(), Work::Files, move |lp, loaded| {
            this.looked_up(lp, &root, key, waiting, loaded)
        });
    }

    #[cold]
    fn order_compression(&self, lp: &mut Loop, root: &Arc<Root>, key: &Key) {
        self.load(lp, root, key.clone(), Work::Compression, |_, _| ());
    }

    fn load(
        &self,
        lp: &mut Loop,
        root: &Arc<Root>,
        key: Key,
        work: Work,
        done: impl crate::Callback<io::Result<(Loaded, Lane)>>,
    ) {
        let Inner { index, lanes, .. } = &*self.0;
        let path = root.path.join(locate::relative(&key.path));
        let (cache, root, caught_up) =
            (Arc::clone(&index.cache), Arc::clone(root), index.catch_up(lp).is_some());
        let effort = if work == Work::Compression { Effort::Patient } else { Effort::Quick };
        let order = Order { cache, root, key, caught_up, effort };
        lanes.run(lp, work, &path, move |mounts, passage| order.load(mounts, passage), done);
    }

    fn looked_up(
        &self,
        lp: &mut Loop,
        root: &Arc<Root>,
        key: Key,
        mut waiting: Vec<Waiting>,
        loaded: io::Result<(Loaded, Lane)>,
    ) {
        let (index, mut latecomers) = (&self.0.index, self.0.latecomers.job_ends(&key));
        let (Loaded { entry, source }, lane) = match loaded {
            Ok(loaded) => loaded,
            Err(error) => {
                let error = context(
                    error,
                    format_args!("cannot read {:?}", root.path.join(locate::relative(&key.path))),
                );
                if !is_shortage(&error) {
                    tracing::error!("{error}");
                }
                return waiting
                    .into_iter()
                    .chain(latecomers)
                    .for_each(|(_, response)| fail(lp, response, &error));
            }
        };
        // A latecomer may have been sent after a change that the look-up came too early to see.
        if latecomers.is_empty() || (index.catch_up(lp).is_some() && index.cache.is_current(&entry)) {
            waiting.append(&mut latecomers);
        } else {
            self.look_up(lp, root, key, latecomers);
        }
        let local = index.add(lp, entry);
        for (request, response) in waiting {
            let content = match local.bytes.clone().map(Source::Memory).or_else(|| source.clone()) {
                Some(Source::Memory(bytes)) => Some(Content::Memory(bytes)),
                Some(Source::Disk(version)) => {
                    Some(Content::Disk(Contents::new(version, Some(lane.clone()))))
                }
                None => None,
            };
            let answer = |request: Request<'_>| {
                drop(self.answer(lp, &local, content, Call { root, request, response }))
            };
            request.resume(answer);
        }
    }
}

impl Call<'_> {
    /// A relative redirect, which is right behind any prefix or proxy and cannot name another host.
    #[cold]
    fn add_slash(self, lp: &mut Loop) {
        let name = self.request.path().rsplit('/').next().unwrap_or_default();
        let query = &self.request.target()[self.request.path().len()..];
        let response = self.response.header("Location", format!("./{name}/{query}"));
        response.send_status(lp, StatusCode::MOVED_PERMANENTLY);
    }
}
