//! From a request's path to the service that answers it.
//!
//! A route is chosen by the [`CleanPath`], so no spelling of a path reaches a service past the layers of
//! the route that the path means.

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::StatusCode;
use super::server::{HeaderPolicy, Next, Request, Response};
use crate::proto::path::{CleanPath, InvalidPath};
use crate::reactor::Loop;

/// Services, each at a prefix of the path. The longest prefix wins, on whole segments.
///
/// A service finds the path below its prefix in [`Request::rest`]. A path that has no clean form gets 400,
/// and one that has no route 404.
///
/// ```
/// use ringloop::http::{self, Next, Route, Router};
///
/// let hello = Next::new(|lp, request, response| match request.rest() {
///     Some(rest) => response.send(lp, format!("Hello, {rest}")),
///     None => response.send(lp, "Hello"),
/// });
/// let signed = |next: Next| Next::new(move |lp, request, response| next.call(lp, request, response.header("By", "us")));
/// let router = Router::new().mount("/", hello.clone()).mount("/signed", Route::new(hello).layer(signed));
/// let server = http::create_server(router.into_service().into_handler());
/// ```
#[derive(Default)]
pub struct Router {
    top: Option<Route>,
    below: HashMap<Box<[u8]>, Route>,
    longest_prefix_bytes: usize,
    /// The guarded prefixes below the top, in lower case.
    guarded: HashSet<Box<[u8]>>,
    /// Whether one of those is not all in lower case as it was given.
    guards_capitals: bool,
    /// Whether any route is [forwarding](Route::forwarding).
    forwards: bool,
    header_policy: Option<Rc<HeaderPolicy>>,
    scratch: Cell<Vec<u8>>,
}

/// A service, with what a [`Router`] must know of it.
pub struct Route {
    /// Decoded, and without a final slash.
    prefix: Box<[u8]>,
    service: Next,
    header_policy: Option<Rc<HeaderPolicy>>,
    is_guarded: bool,
    forwards: bool,
    takes_escaped_slashes: bool,
}

impl Route {
    /// A route to `service`, with no layers.
    pub fn new(service: Next) -> Self {
        Self {
            prefix: Box::default(),
            service,
            header_policy: None,
            is_guarded: false,
            forwards: false,
            takes_escaped_slashes: false,
        }
    }

    /// Puts a layer around the service, and around the layers that were added before. It is this route's
    /// alone: a route at a longer prefix needs its own.
    pub fn layer(mut self, layer: impl FnOnce(Next) -> Next) -> Self {
        self.service = layer(self.service);
        self
    }

    /// Sets the policy for this route's responses, in place of the router's.
    pub fn header_policy(mut self, policy: impl Into<Option<Rc<HeaderPolicy>>>) -> Self {
        self.header_policy = policy.into();
        self
    }

    /// Marks the route as one that not everybody may enter. A path that has its prefix only when case is
    /// ignored then gets 404, since a filesystem or an application behind an open route may ignore case.
    pub fn guarded(mut self) -> Self {
        self.is_guarded = true;
        self
    }

    /// Marks the service as one that passes the path on as it came, to a server that may read it otherwise.
    ///
    /// A path gets 400 if some of its [`readings`](CleanPath::readings) lead here and others do not, unless
    /// merging the doubled slashes up to the end of its prefix settles that. It then goes on with them merged.
    pub fn forwarding(mut self) -> Self {
        self.forwards = true;
        self.with_escaped_slashes()
    }

    /// Lets the service have paths with a `%2F`, which get 400 otherwise. Such a request has no
    /// [`rest`](Request::rest), and the service must not take its `%2F` for a slash.
    pub fn with_escaped_slashes(mut self) -> Self {
        self.takes_escaped_slashes = true;
        self
    }

    #[inline(always)]
    fn enter(&self, lp: &mut Loop, request: Request<'_>, mut response: Response) {
        tracing::debug!(
            "the route is {:?}",
            String::from_utf8_lossy(if self.prefix.is_empty() { b"/" } else { &self.prefix })
        );
        if let Some(policy) = &self.header_policy {
            response = response.header_policy(Rc::clone(policy));
        }
        self.service.call(lp, request, response);
    }
}

impl From<Next> for Route {
    fn from(service: Next) -> Self {
        Self::new(service)
    }
}

impl Router {
    /// A router with no routes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a route for `prefix` and all that is below it. The prefix is written as in a URL, from the top
    /// of the path.
    ///
    /// # Panics
    /// If the prefix has no [clean form](CleanPath::new), or has a route already.
    #[track_caller]
    pub fn mount(mut self, prefix: &str, route: impl Into<Route>) -> Self {
        let mut route = route.into();
        route.prefix = match CleanPath::new(prefix, &mut Vec::new()) {
            Ok(clean) => clean.as_bytes().trim_suffix(b"/").into(),
            Err(error) => panic!("cannot mount a route at {prefix:?}: {error}"),
        };
        self.longest_prefix_bytes = self.longest_prefix_bytes.max(route.prefix.len());
        self.forwards |= route.forwards;
        route.header_policy = route.header_policy.or_else(|| self.header_policy.clone());
        if route.is_guarded && !route.prefix.is_empty() {
            let lowered = lowered(&route.prefix);
            self.guards_capitals |= lowered != route.prefix;
            self.guarded.insert(lowered);
        }
        let earlier = match route.prefix.is_empty() {
            true => self.top.replace(route),
            false => self.below.insert(route.prefix.clone(), route),
        };
        assert!(earlier.is_none(), "{prefix:?} has two routes");
        self
    }

    /// Sets the policy for the router's own answers, and for the routes that are mounted from now on
    /// without one of their own.
    pub fn header_policy(mut self, policy: impl Into<Option<Rc<HeaderPolicy>>>) -> Self {
        self.header_policy = policy.into();
        self
    }

    /// Returns the policy of the request's route, or else the router's own. It is what
    /// [`Server::set_refusal_policy`](super::Server::set_refusal_policy) asks for.
    pub fn header_policy_for(&self, request: Option<&Request<'_>>) -> Option<Rc<HeaderPolicy>> {
        match request.and_then(|request| self.find_leniently(request.path())) {
            Some(route) => route.header_policy.clone(),
            None => self.header_policy.clone(),
        }
    }

    /// Returns the router as a service, for a server or for layers that are to cover every route.
    pub fn into_service(self) -> Next {
        Next::new(move |lp, request, response| self.call(lp, request, response))
    }

    /// Passes a request to its route.
    #[inline]
    pub fn call(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        let raw = request.path();
        if self.forwards && !self.has_one_route(raw) {
            return self.call_ambiguous(lp, request, response);
        }
        let mut scratch = self.scratch.take();
        match CleanPath::new(raw, &mut scratch) {
            Ok(path) => match self.find(path.as_bytes()) {
                Some(route) => {
                    let rest = path.strip_prefix(&route.prefix).expect("the route was chosen by this prefix");
                    route.enter(lp, request.below(rest), response);
                }
                None => self.refuse_unrouted(lp, path, response),
            },
            Err(error) => self.call_unclean(lp, error, request, response),
        }
        self.scratch.set(scratch);
    }

    /// Answers a request whose path has no clean form.
    #[cold]
    fn call_unclean(&self, lp: &mut Loop, error: InvalidPath, request: Request<'_>, response: Response) {
        if request.target() == "*" {
            return self.own(response).status(StatusCode::NO_CONTENT).send(lp, ());
        }
        match self.find_leniently(request.path()).filter(|route| route.takes_escaped_slashes) {
            Some(route) => route.enter(lp, request, response),
            None => self.refuse_path(lp, error, response),
        }
    }

    /// Answers a request whose path an upstream could take for another route's.
    #[cold]
    fn call_ambiguous(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        let raw = request.path();
        let depth =
            self.find_leniently(raw).map_or(0, |route| memchr::memchr_iter(b'/', &route.prefix).count());
        let merged = merge_slashes(raw, depth);
        if merged != raw && self.has_one_route(&merged) {
            tracing::debug!("with its doubled slashes merged, the path is {merged}");
            let target = merged + &request.target()[raw.len()..];
            let mut request = request.save();
            return match request.set_target(&target) {
                Ok(()) => request.resume(|request| self.call(lp, request, response)),
                Err(error) => self.refuse_path(lp, error, response),
            };
        }
        match CleanPath::starts_of_readings(raw, 0) {
            Ok(_) => self.refuse_path(
                lp,
                "the path leads to different routes, depending on how it is read",
                response,
            ),
            Err(error) => self.refuse_path(lp, error, response),
        }
    }

    /// Whether every reading of `raw` takes the same route, or none of them a forwarding one.
    fn has_one_route(&self, raw: &str) -> bool {
        let Ok(readings) = CleanPath::starts_of_readings(raw, self.deciding_bytes()) else {
            return raw == "*";
        };
        let mut routes = readings.iter().map(|reading| self.find(reading));
        match routes.clone().flatten().find(|route| route.forwards) {
            Some(forwarding) => {
                routes.all(|route| route.is_some_and(|route| std::ptr::eq(route, forwarding)))
            }
            None => true,
        }
    }

    /// The route of a path in which an escaped slash is a part of a name.
    fn find_leniently(&self, raw: &str) -> Option<&Route> {
        self.find(CleanPath::with_escaped_slashes(raw, &mut Vec::new()).ok()?.0.as_bytes())
    }

    #[inline]
    fn find(&self, path: &[u8]) -> Option<&Route> {
        let below = prefixes(path, self.longest_prefix_bytes).find_map(|prefix| self.below.get(prefix));
        let route = below.or(self.top.as_ref())?;
        (self.guarded.is_empty() || !self.evades_guard(route, path)).then_some(route)
    }

    /// Whether `path` would have a guarded route in place of `chosen` if case were ignored.
    fn evades_guard(&self, chosen: &Route, path: &[u8]) -> bool {
        let start = &path[..path.len().min(self.deciding_bytes())];
        if !self.guards_capitals && start.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
            return false;
        }
        let chosen_bytes = lowered(&chosen.prefix).len();
        prefixes(&lowered(start), LOWERING_FACTOR * self.longest_prefix_bytes)
            .any(|prefix| prefix.len() > chosen_bytes && self.guarded.contains(prefix))
    }

    /// How much of a path can bear on its route, in either case.
    fn deciding_bytes(&self) -> usize {
        LOWERING_FACTOR * LOWERING_FACTOR * (self.longest_prefix_bytes + 1)
    }

    #[cold]
    fn refuse_unrouted(&self, lp: &mut Loop, path: CleanPath<'_>, response: Response) {
        tracing::debug!("no route is a prefix of {path}");
        self.own(response).send_status(lp, StatusCode::NOT_FOUND);
    }

    fn refuse_path(&self, lp: &mut Loop, cause: impl Display, response: Response) {
        self.own(response).send_error(lp, StatusCode::BAD_REQUEST, cause);
    }

    /// Prepares a response that the router sends itself.
    fn own(&self, response: Response) -> Response {
        match &self.header_policy {
            Some(policy) => response.header_policy(Rc::clone(policy)),
            None => response,
        }
    }
}

/// The prefixes of `path` that are whole segments, the longest first.
#[inline]
fn prefixes(path: &[u8], max_bytes: usize) -> impl Iterator<Item = &[u8]> {
    let ends =
        (1..=path.len().min(max_bytes)).rev().filter(|&end| path.get(end).is_none_or(|&next| next == b'/'));
    ends.map(|end| &path[..end])
}

/// Lowering makes a text at most so many times longer or shorter.
const LOWERING_FACTOR: usize = 3;

fn lowered(path: &[u8]) -> Box<[u8]> {
    String::from_utf8_lossy(path).to_lowercase().into_bytes().into()
}

/// Merges the doubled slashes at the start of `raw`, and before each of its first `segments`.
fn merge_slashes(raw: &str, segments: usize) -> String {
    let mut merged = String::with_capacity(raw.len());
    let mut rest = raw;
    for _ in 0..segments.max(1) {
        let Some(names) = rest.strip_prefix('/').map(|after| after.trim_start_matches('/')) else { break };
        let (name, after) = names.split_at(names.find('/').unwrap_or(names.len()));
        merged.extend(["/", name]);
        rest = after;
    }
    merged + rest
}
