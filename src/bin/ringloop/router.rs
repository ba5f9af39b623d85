//! From a request to its site, its route and that route's handler.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use ringloop::Loop;
use ringloop::handlers::auth::{Auth, Realm};
use ringloop::handlers::files::{Directory, Files};
use ringloop::handlers::proxy::Proxy;
use ringloop::handlers::store::{Store, Stores};
use ringloop::http::{CleanPath, Headers, Method, Request, Response, StatusCode};

use crate::hosts::Hosts;
use crate::plan::{self, Plan, Redirect};

/// What one loop serves with. It outlives reloads.
#[derive(Clone)]
pub struct Handlers(Rc<Tools>);

struct Tools {
    files: Files,
    auth: Auth,
    stores: Stores,
    scratch: Cell<Vec<u8>>,
}

/// The sites on one address.
pub struct Router {
    handlers: Handlers,
    sites: Hosts<Rc<Site>>,
}

struct Site {
    name: String,
    headers: Option<Rc<Headers>>,
    top: Option<Rc<Route>>,
    below: HashMap<Box<[u8]>, Rc<Route>>,
    longest_prefix: usize,
    /// The prefixes below the top that need a password, in lower case.
    guarded: HashSet<Box<[u8]>>,
    /// Lowering has changed one of those.
    guards_capitals: bool,
    has_proxy: bool,
}

struct Route {
    prefix: Box<[u8]>,
    headers: Option<Rc<Headers>>,
    realm: Option<Realm>,
    action: Action,
}

enum Action {
    Files(Directory),
    Proxy(Proxy),
    Store(Store),
    Redirect(Redirect),
}

impl Handlers {
    pub fn new(files: Files) -> Self {
        let auth = Auth::default();
        Self(Rc::new(Tools {
            stores: Stores::new(files.clone(), auth.clone()),
            files,
            auth,
            scratch: Cell::default(),
        }))
    }

    /// One for each of the plan's ports.
    pub fn routers(&self, plan: &Plan) -> Vec<Router> {
        let sites = Vec::from_iter(plan.sites.iter().map(|site| Rc::new(Site::new(site))));
        let router = |port: &plan::Port| Router {
            handlers: self.clone(),
            sites: Hosts::new(port, |site| Rc::clone(&sites[site])),
        };
        plan.ports.iter().map(router).collect()
    }

    #[inline(always)]
    fn with_clean_path(
        &self,
        lp: &mut Loop,
        raw: &str,
        response: Response,
        then: impl FnOnce(&mut Loop, CleanPath<'_>, Response),
    ) {
        let mut scratch = self.0.scratch.take();
        match CleanPath::new(raw, &mut scratch) {
            Ok(path) => then(lp, path, response),
            Err(error) => response.send_error(lp, StatusCode::BAD_REQUEST, error),
        }
        self.0.scratch.set(scratch);
    }

    /// `path` is `None` if it has not been cleaned yet, or cannot be.
    #[inline(always)]
    fn enter(
        &self,
        lp: &mut Loop,
        route: &Rc<Route>,
        path: Option<CleanPath<'_>>,
        request: Request<'_>,
        response: Response,
    ) {
        tracing::debug!(
            "the route is {:?}",
            String::from_utf8_lossy(if route.prefix.is_empty() { b"/" } else { &route.prefix })
        );
        let response = response.common_headers(route.headers.clone());
        let Some(realm) = &route.realm else { return self.run(lp, route, path, request, response) };
        let (this, route) = (self.clone(), Rc::clone(route));
        self.0.auth.guard(lp, realm, request, response, move |lp, request, response| {
            this.run(lp, &route, None, request, response)
        });
    }

    #[inline(always)]
    fn run(
        &self,
        lp: &mut Loop,
        route: &Route,
        path: Option<CleanPath<'_>>,
        request: Request<'_>,
        response: Response,
    ) {
        let rest =
            path.map(|path| path.strip_prefix(&route.prefix).expect("the route was chosen by this prefix"));
        match (&route.action, rest) {
            (Action::Files(directory), Some(rest)) => {
                self.0.files.serve(lp, directory, rest, request, response)
            }
            (Action::Store(store), Some(rest)) => self.0.stores.serve(lp, store, rest, request, response),
            (Action::Redirect(redirect), Some(rest)) => send_redirect(lp, redirect, rest, &request, response),
            (Action::Proxy(proxy), _) => proxy.forward(lp, request, response),
            (_, None) => self.clean_and_run(lp, route, request, response),
        }
    }

    #[inline(never)]
    fn clean_and_run(&self, lp: &mut Loop, route: &Route, request: Request<'_>, response: Response) {
        self.with_clean_path(lp, request.path(), response, |lp, path, response| {
            self.run(lp, route, Some(path), request, response)
        });
    }
}

#[inline(never)]
fn send_redirect(
    lp: &mut Loop,
    redirect: &Redirect,
    rest: CleanPath<'_>,
    request: &Request<'_>,
    response: Response,
) {
    // Clients repeat a POST as a GET after 301 and 302.
    let status = match (matches!(*request.method(), Method::GET | Method::HEAD), redirect.temporary) {
        (true, false) => StatusCode::MOVED_PERMANENTLY,
        (true, true) => StatusCode::FOUND,
        (false, false) => StatusCode::PERMANENT_REDIRECT,
        (false, true) => StatusCode::TEMPORARY_REDIRECT,
    };
    let response = response.status(status).header("Cache-Control", &redirect.cache_control);
    response.header("Location", location(&redirect.target, rest, request.query_string())).send(lp, ());
}

fn location(target: &str, rest: CleanPath<'_>, query: Option<&str>) -> String {
    let (target, fragment) = target.split_at(target.find('#').unwrap_or(target.len()));
    let (base, own_query) =
        target.split_once('?').map_or((target, None), |(base, query)| (base, Some(query)));
    let base = if rest.as_bytes().is_empty() { base } else { base.trim_end_matches('/') };
    let query = Vec::from_iter(own_query.into_iter().chain(query)).join("&");
    format!("{base}{rest}{}{query}{fragment}", if query.is_empty() { "" } else { "?" })
}

impl Router {
    #[inline]
    pub fn handle(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        let Some(site) = self.sites.find(|| request.host()) else {
            return response.send_error(lp, StatusCode::MISDIRECTED_REQUEST, "no site here has that host");
        };
        tracing::debug!("the request is for {}", site.name);
        if request.target() == "*" {
            return response.status(StatusCode::NO_CONTENT).send(lp, ());
        }
        let response = response.common_headers(site.headers.clone());
        match site.has_proxy.then(|| site.proxy_for_unclear(request.path())) {
            Some(Ok(Some(route))) => return self.handlers.enter(lp, route, None, request, response),
            Some(Err(problem)) => return response.send_error(lp, StatusCode::BAD_REQUEST, problem),
            _ => {}
        }
        self.handlers.with_clean_path(lp, request.path(), response, |lp, path, response| {
            match site.route(path.as_bytes()) {
                Some(route) => self.handlers.enter(lp, route, Some(path), request, response),
                None => {
                    tracing::debug!("none of the site's routes is a prefix of {path}");
                    response.send_status(lp, StatusCode::NOT_FOUND);
                }
            }
        });
    }
}

impl Site {
    fn new(site: &plan::Site) -> Self {
        let shared = |headers: &Headers| headers.iter().next().map(|_| Rc::new(headers.clone()));
        let route = |route: &plan::Route| {
            let (prefix, realm) = (Box::<[u8]>::from(&route.prefix[..]), route.realm.clone());
            let action = match &route.action {
                plan::Action::Files(directory) => Action::Files(directory.clone()),
                plan::Action::Proxy(options) => Action::Proxy(Proxy::new(options.clone())),
                plan::Action::Store(store) => Action::Store(store.clone()),
                plan::Action::Redirect(redirect) => Action::Redirect(redirect.clone()),
            };
            (prefix.clone(), Rc::new(Route { prefix, headers: shared(&route.headers), realm, action }))
        };
        let mut below: HashMap<_, _> = site.routes.iter().map(route).collect();
        let guarded = site.routes.iter().filter(|route| route.is_guarded && !route.prefix.is_empty());
        let guards_capitals = guarded.clone().any(|route| *folded(&route.prefix) != route.prefix);
        let guarded = guarded.map(|route| folded(&route.prefix)).collect();
        let longest_prefix = below.keys().map(|prefix| prefix.len()).max().unwrap_or(0);
        Self {
            name: site.name.clone(),
            headers: shared(&site.headers),
            top: below.remove(&[][..]),
            below,
            longest_prefix,
            guarded,
            guards_capitals,
            has_proxy: site.routes.iter().any(|route| matches!(route.action, plan::Action::Proxy(_))),
        }
    }

    /// An upstream gets a path as it came, and may read it otherwise than we do. So one that can be read in
    /// several ways goes to a proxy only if it does in all of them. `None` if there is one way, or no proxy.
    fn proxy_for_unclear(&self, raw: &str) -> Result<Option<&Rc<Route>>, String> {
        let readings = CleanPath::readings(raw).map_err(|error| error.to_string())?;
        let routes = || readings.iter().map(|reading| self.route(reading));
        match routes().flatten().find(|route| matches!(route.action, Action::Proxy(_))) {
            Some(proxy) if !routes().all(|route| route.is_some_and(|route| Rc::ptr_eq(route, proxy))) => {
                Err("the path leads to different routes, depending on how it is read".into())
            }
            proxy => Ok(proxy),
        }
    }

    #[inline]
    fn route(&self, path: &[u8]) -> Option<&Rc<Route>> {
        let route = prefixes(path, self.longest_prefix)
            .find_map(|prefix| self.below.get(prefix))
            .or(self.top.as_ref())?;
        (self.guarded.is_empty() || !self.evades_password(route, path)).then_some(route)
    }

    /// On a filesystem that ignores case, an open `/` would serve `/PRIVATE` from the guarded `/private`.
    fn evades_password(&self, chosen: &Route, path: &[u8]) -> bool {
        if !self.guards_capitals && path.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
            return false;
        }
        // Lowering makes a text at most three times as long.
        let (path, chosen) = (folded(path), folded(&chosen.prefix));
        prefixes(&path, 3 * self.longest_prefix)
            .any(|prefix| prefix.len() > chosen.len() && self.guarded.contains(prefix))
    }
}

/// Those of whole segments, the longest first.
#[inline]
fn prefixes(path: &[u8], max_bytes: usize) -> impl Iterator<Item = &[u8]> {
    let ends =
        (1..=path.len().min(max_bytes)).rev().filter(|&end| path.get(end).is_none_or(|&next| next == b'/'));
    ends.map(|end| &path[..end])
}

fn folded(path: &[u8]) -> Box<[u8]> {
    String::from_utf8_lossy(path).to_lowercase().into_bytes().into()
}
