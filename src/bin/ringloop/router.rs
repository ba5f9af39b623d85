//! From a request to its site, its route and that route's handler.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::HashMap;
use ringloop::Loop;
use ringloop::handlers::auth::{Auth, Realm};
use ringloop::handlers::files::Files;
use ringloop::http::{CleanPath, Headers, Method, Request, Response, StatusCode};

use crate::hosts::Hosts;
use crate::plan::{self, Action, Plan};

/// What one loop serves with. It outlives reloads.
#[derive(Clone)]
pub struct Handlers(Rc<Tools>);

struct Tools {
    files: Files,
    auth: Auth,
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
    guarded: Vec<String>,
}

struct Route {
    prefix: Box<[u8]>,
    headers: Option<Rc<Headers>>,
    realm: Option<Realm>,
    action: Action,
}

impl Handlers {
    pub fn new(files: Files) -> Self {
        Self(Rc::new(Tools { files, auth: Auth::default(), scratch: Cell::default() }))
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

    #[inline]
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

    fn guard(
        &self,
        lp: &mut Loop,
        realm: &Realm,
        route: &Rc<Route>,
        request: Request<'_>,
        response: Response,
    ) {
        let (this, route) = (self.clone(), Rc::clone(route));
        self.0.auth.guard(lp, realm, request, response, move |lp, request, response| {
            this.with_clean_path(lp, request.path(), response, |lp, path, response| {
                this.run(lp, &route, path, request, response)
            });
        });
    }

    #[inline]
    fn run(
        &self,
        lp: &mut Loop,
        route: &Route,
        path: CleanPath<'_>,
        request: Request<'_>,
        response: Response,
    ) {
        let rest = path.strip_prefix(&route.prefix).expect("the route was chosen by this prefix");
        match &route.action {
            Action::Files(directory) => self.0.files.serve(lp, directory, rest, request, response),
            Action::Redirect { target, temporary, cache_control } => {
                // Clients repeat a POST as a GET after 301 and 302.
                let status = match (matches!(*request.method(), Method::GET | Method::HEAD), temporary) {
                    (true, false) => StatusCode::MOVED_PERMANENTLY,
                    (true, true) => StatusCode::FOUND,
                    (false, false) => StatusCode::PERMANENT_REDIRECT,
                    (false, true) => StatusCode::TEMPORARY_REDIRECT,
                };
                let response = response.status(status).header("Cache-Control", cache_control);
                response.header("Location", location(target, rest, request.query_string())).send(lp, ());
            }
        }
    }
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
        self.handlers.with_clean_path(lp, request.path(), response, |lp, path, response| {
            let Some(route) = site.route(path.as_bytes()) else {
                tracing::debug!("none of the site's routes is a prefix of {path}");
                return response.send_status(lp, StatusCode::NOT_FOUND);
            };
            tracing::debug!(
                "the route is {:?}",
                String::from_utf8_lossy(if route.prefix.is_empty() { b"/" } else { &route.prefix })
            );
            let response = response.common_headers(route.headers.clone());
            match &route.realm {
                Some(realm) => self.handlers.guard(lp, realm, route, request, response),
                None => self.handlers.run(lp, route, path, request, response),
            }
        });
    }
}

impl Site {
    fn new(site: &plan::Site) -> Self {
        let shared = |headers: &Headers| headers.iter().next().map(|_| Rc::new(headers.clone()));
        let route = |route: &plan::Route| {
            let (prefix, realm, action) =
                (Box::<[u8]>::from(&route.prefix[..]), route.realm.clone(), route.action.clone());
            (prefix.clone(), Rc::new(Route { prefix, headers: shared(&route.headers), realm, action }))
        };
        let mut below: HashMap<_, _> = site.routes.iter().map(route).collect();
        let guarded = site.routes.iter().filter(|route| route.realm.is_some() && !route.prefix.is_empty());
        let guarded = guarded.map(|route| folded(&route.prefix)).collect();
        let longest_prefix = below.keys().map(|prefix| prefix.len()).max().unwrap_or(0);
        Self {
            name: site.name.clone(),
            headers: shared(&site.headers),
            top: below.remove(&[][..]),
            below,
            longest_prefix,
            guarded,
        }
    }

    #[inline]
    fn route(&self, path: &[u8]) -> Option<&Rc<Route>> {
        let mut ends = (1..=path.len().min(self.longest_prefix))
            .rev()
            .filter(|&end| path.get(end).is_none_or(|&next| next == b'/'));
        let route = ends.find_map(|end| self.below.get(&path[..end])).or(self.top.as_ref())?;
        (self.guarded.is_empty() || !self.evades_password(route, path)).then_some(route)
    }

    /// On a filesystem that ignores case, an open `/` would serve `/PRIVATE` from the guarded `/private`.
    fn evades_password(&self, chosen: &Route, path: &[u8]) -> bool {
        let (path, chosen) = (folded(path), folded(&chosen.prefix));
        let is_below = |prefix: &String| {
            path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.guarded.iter().any(|prefix| prefix.len() > chosen.len() && is_below(prefix))
    }
}

fn folded(path: &[u8]) -> String {
    String::from_utf8_lossy(path).to_lowercase()
}
