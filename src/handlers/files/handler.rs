//! The loop's side of a request for a file.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::{Cache, Index};
use super::coding::Accepted;
use super::directory::{Directory, Root, has_hidden_name, relative};
use super::disks::{Disks, Ended, Queue};
use super::entry::{Entry, Found, Key, Source, Variant};
use super::listing::Listings;
use super::lookup::{Loaded, Lookup};
use super::reply::{self, Content};
use super::representation::Role;
use super::spa;
use crate::fs::Contents;
use crate::handlers::failure::fail;
use crate::handlers::latecomers::Latecomers;
use crate::http::{CleanPath, Handler, Method, Next, Request, Response, SavedRequest, StatusCode, Version};
use crate::{Loop, error_context, is_shortage};

const ALLOWED: &str = "GET, HEAD, OPTIONS";
const SHELL: &[u8] = b"/index.html";

/// One loop's means of serving files. Clones are the same, and it can serve any number of directories.
#[derive(Clone)]
pub struct Files(Rc<Inner>);

struct Inner {
    index: Rc<Index>,
    disks: Rc<Disks>,
    listings: Rc<Listings>,
    latecomers: Latecomers<Key, SavedRequest>,
    /// How the latest look-up ended, which says where the next is cheapest to begin.
    trend: Cell<Trend>,
    /// For cleaning a path without an allocation.
    scratch: Cell<Vec<u8>>,
}

type Waiting = (SavedRequest, Response);

#[derive(Clone, Copy, PartialEq)]
enum Trend {
    Passing,
    /// It found nothing, as those of a scan do. The ring passes a name that the kernel has never seen to a
    /// worker, which costs more than a plain call.
    Missing,
    /// Its file was kept, as most are while the cache fills. That takes a thread in any case.
    Kept,
}

/// How a file is asked for, which decides whether it is kept.
struct Demand {
    requests: u32,
    is_zero_copy: bool,
}

/// A request on its way through the handler.
struct Call<'a> {
    root: &'a Arc<Root>,
    request: Request<'a>,
    response: Response,
}

impl Files {
    /// Joins this loop to `cache`.
    pub fn new(lp: &mut Loop, cache: &Cache) -> Self {
        let index = Index::new(lp, &cache.0);
        let disks = Disks::new(&cache.0);
        let listings = Listings::new(&index, &disks);
        Self(Rc::new(Inner {
            index,
            disks,
            listings,
            latecomers: Latecomers::default(),
            trend: Cell::new(Trend::Passing),
            scratch: Cell::default(),
        }))
    }

    /// Returns a service for `directory`. Below a router it serves the [rest](Request::rest) of the path.
    pub fn service(&self, directory: Directory) -> Next {
        let this = self.clone();
        Next::new(move |lp, request, response| match request.rest() {
            Some(path) => this.serve(lp, &directory, path, request, response),
            None => this.serve_whole_path(lp, &directory, request, response),
        })
    }

    /// A handler that serves `directory` at `/`.
    pub fn into_handler(self, directory: Directory) -> impl Handler {
        self.service(directory).into_handler()
    }

    #[inline(never)]
    fn serve_whole_path(
        &self,
        lp: &mut Loop,
        directory: &Directory,
        request: Request<'_>,
        response: Response,
    ) {
        let root = &directory.0;
        let mut scratch = self.0.scratch.take();
        match CleanPath::new(request.path(), &mut scratch) {
            Ok(path) => self.serve(lp, directory, path, request, response),
            // No file can have such a name, but a page of an app can.
            Err(error)
                if error.is_escaped_slash()
                    && root.options.spa
                    && reads(&request)
                    && spa::is_navigation(&request) =>
            {
                self.find(lp, Role::Shell, SHELL, Call { root, request, response });
            }
            Err(error) => response.send_error(lp, StatusCode::BAD_REQUEST, error),
        }
        self.0.scratch.set(scratch);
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
        let path = path.as_bytes();
        let call = Call { root: &directory.0, request, response };
        if !reads(&call.request) {
            call.tell_methods(lp);
        } else if path.is_empty() {
            call.add_slash(lp);
        } else if !call.root.options.dot_names && has_hidden_name(path) {
            tracing::debug!("names that start with a dot are hidden");
            self.answer_missing(lp, path, call);
        } else {
            self.find(lp, Role::Asked, path, call);
        }
    }

    #[inline]
    fn find(&self, lp: &mut Loop, role: Role, path: &[u8], call: Call<'_>) {
        let variant = Variant { root: call.root.id, role, accepted: call.accepted() };
        let hash = self.0.index.cache.memory.hash((variant, path));
        match self.0.index.hit(lp, hash, variant, path) {
            Some(local) => self.answer(lp, &local.entry, local.bytes.clone().map(Content::Memory), call),
            None => self.await_look_up(lp, Key { hash, variant, path: path.into() }, call),
        }
    }

    #[inline(always)]
    fn answer(&self, lp: &mut Loop, entry: &Entry, content: Option<Content>, call: Call<'_>) {
        match (&entry.found, content) {
            (Found::File(form), Some(content)) => {
                reply::send(lp, form, entry.key.variant.role, content, &call.request, call.response);
            }
            _ => self.answer_without_file(lp, entry, call),
        }
    }

    #[inline(never)]
    fn answer_without_file(&self, lp: &mut Loop, Entry { key, found, .. }: &Entry, call: Call<'_>) {
        match (found, key.variant.role) {
            (_, Role::ErrorPage(status)) => call.response.send_status(lp, status),
            (Found::Forbidden, _) => self.refuse(lp, StatusCode::FORBIDDEN, call),
            (Found::Directory, Role::Asked) => call.add_slash(lp),
            (Found::Unindexed, Role::Asked) => {
                self.0.listings.send(lp, call.root, &key.path, &call.request, call.response);
            }
            (Found::Missing, Role::Asked) => self.answer_missing(lp, &key.path, call),
            _ => self.refuse(lp, StatusCode::NOT_FOUND, call),
        }
    }

    #[inline(never)]
    fn answer_missing(&self, lp: &mut Loop, path: &[u8], call: Call<'_>) {
        if call.root.options.spa && spa::wants_shell(call.root, path, &call.request) {
            tracing::debug!("this is a page of a single-page app, so it gets /index.html");
            self.find(lp, Role::Shell, SHELL, call);
        } else {
            self.refuse(lp, StatusCode::NOT_FOUND, call);
        }
    }

    fn refuse(&self, lp: &mut Loop, status: StatusCode, call: Call<'_>) {
        let mut scratch = Vec::new();
        let page = call.root.options.error_pages.get(&status);
        match page.and_then(|page| CleanPath::new(page, &mut scratch).ok()) {
            Some(page) => self.find(lp, Role::ErrorPage(status), page.as_bytes(), call),
            None => call.response.send_status(lp, status),
        }
    }

    #[inline(never)]
    fn await_look_up(&self, lp: &mut Loop, key: Key, Call { root, request, response }: Call<'_>) {
        let requests = self.0.index.cache.demand.add(key.hash, lp.now());
        let demand =
            Demand { requests, is_zero_copy: request.version() <= Version::HTTP_11 && !request.is_secure() };
        if let Some(waiting) = self.0.latecomers.join(lp, &key, (request.save(), response)) {
            self.look_up(lp, root, key, demand, vec![waiting]);
        }
    }

    fn look_up(&self, lp: &mut Loop, root: &Arc<Root>, key: Key, demand: Demand, waiting: Vec<Waiting>) {
        let index = &self.0.index;
        self.0.latecomers.job_begins(key.clone());
        let trend = self.0.trend.get();
        let may_keep = trend == Trend::Kept;
        let lookup = Lookup {
            cache: Arc::clone(&index.cache),
            root: Arc::clone(root),
            key: key.clone(),
            caught_up: index.catch_up(lp).is_some(),
            requests: demand.requests,
            is_zero_copy: demand.is_zero_copy,
            is_background: false,
            may_keep,
        };
        let queue = if may_keep || trend == Trend::Missing { Queue::Threads } else { Queue::Files };
        let this = self.clone();
        let root = Arc::clone(root);
        self.start(lp, queue, lookup, move |lp, ended| this.looked_up(lp, &root, key, waiting, ended));
    }

    fn start(
        &self,
        lp: &mut Loop,
        queue: Queue,
        lookup: Lookup,
        done: impl crate::Callback<io::Result<Ended<Lookup>>>,
    ) {
        lookup.cache.loads.fetch_add(1, Relaxed);
        self.0.disks.run(lp, queue, &lookup.name(), lookup, done);
    }

    fn looked_up(
        &self,
        lp: &mut Loop,
        root: &Arc<Root>,
        key: Key,
        mut waiting: Vec<Waiting>,
        ended: io::Result<Ended<Lookup>>,
    ) {
        let index = &self.0.index;
        let mut latecomers = self.0.latecomers.job_ends(&key);
        let Ended { job, output: Loaded { entry, source, wants_background }, mount } = match ended {
            Ok(ended) => ended,
            Err(error) => {
                let name = root.path.join(relative(&key.path));
                let error = error_context(error, format_args!("cannot read {name:?}"));
                if !is_shortage(&error) {
                    tracing::error!("{error}");
                }
                for (_, response) in waiting.into_iter().chain(latecomers) {
                    fail(lp, response, &error);
                }
                return;
            }
        };
        self.0.trend.set(match entry.found {
            Found::Missing => Trend::Missing,
            _ if job.may_keep && entry.basis.is_some() && !entry.retired.load(Relaxed) => Trend::Kept,
            _ => Trend::Passing,
        });
        // A latecomer may have been sent after a change that the look-up came too early to see.
        if latecomers.is_empty() || (index.catch_up(lp).is_some() && entry.is_current(&index.cache.watcher)) {
            waiting.append(&mut latecomers);
        } else {
            let requests = index.cache.demand.count(key.hash, lp.now());
            self.look_up(lp, root, key, Demand { requests, is_zero_copy: job.is_zero_copy }, latecomers);
        }
        index.add(lp, &entry);
        if wants_background {
            let index = Rc::clone(index);
            let lookup = Lookup { is_background: true, may_keep: true, ..job };
            self.start(lp, Queue::Background, lookup, move |lp, ended| {
                if let Ok(ended) = ended {
                    index.add(lp, &ended.output.entry);
                }
            });
        }
        let content = match source {
            Some(Source::Memory(bytes)) => Some(Content::Memory(bytes)),
            Some(Source::Disk(file)) => {
                Some(Content::Disk(Contents::new(file, self.0.disks.disk(mount, Queue::Files))))
            }
            None => entry.blob.as_ref().map(|blob| Content::Memory(blob.share())),
        };
        let contents = std::iter::repeat_n(content, waiting.len());
        for ((request, response), content) in waiting.into_iter().zip(contents) {
            request.resume(|request| self.answer(lp, &entry, content, Call { root, request, response }));
        }
    }
}

#[inline]
fn reads(request: &Request<'_>) -> bool {
    matches!(*request.method(), Method::GET | Method::HEAD)
}

impl Call<'_> {
    /// A range means bytes of the file, whatever codings the client accepts.
    #[inline]
    fn accepted(&self) -> Accepted {
        if !self.root.options.compress {
            return Accepted::default();
        }
        let accepted = Accepted::parse(self.request.values("Accept-Encoding"));
        if accepted.is_plain() || self.request.values("Range").next().is_some() {
            Accepted::default()
        } else {
            accepted
        }
    }

    #[cold]
    fn tell_methods(self, lp: &mut Loop) {
        let response = self.response.header("Allow", ALLOWED);
        if self.request.method() == Method::OPTIONS {
            response.status(StatusCode::NO_CONTENT).send(lp, ());
        } else {
            response.send_status(lp, StatusCode::METHOD_NOT_ALLOWED);
        }
    }

    /// A relative redirect, which is right behind any prefix or proxy and cannot name another host.
    #[cold]
    fn add_slash(self, lp: &mut Loop) {
        let name = self.request.path().rsplit('/').next().unwrap_or_default();
        let query = &self.request.target()[self.request.path().len()..];
        let response = self.response.header("Location", format!("./{name}/{query}"));
        response.send_status(lp, StatusCode::MOVED_PERMANENTLY);
    }
}
