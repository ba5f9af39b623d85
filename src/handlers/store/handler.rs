//! The loop's side of a request to a store.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use super::draft::Draft;
use super::name::{Name, is_reserved};
use super::options::Access;
use super::refusal::Refusal;
use super::store::Store;
use super::upload;
use super::volume::Description;
use crate::handlers::auth::Auth;
use crate::handlers::files::Files;
use crate::http::{CleanPath, Headers, Next, Request, Response, StatusCode};
use crate::{Lane, Loop};

const ALLOWED: &str = "GET, HEAD, PUT, DELETE, MKCOL, PROPFIND, OPTIONS";
const THREADS: usize = 32;
/// With so many jobs waiting for the disk, new requests are refused. Uploads that have begun go on.
const MAX_WAITING: usize = 4096;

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

    /// Returns a service for `store`. Below a router it serves the [rest](Request::rest) of the path.
    pub fn service(&self, store: Store) -> Next {
        let this = self.clone();
        Next::new(move |lp, request, response| {
            let mut scratch = Vec::new();
            match request.rest().map_or_else(|| CleanPath::new(request.path(), &mut scratch), Ok) {
                Ok(path) => this.serve(lp, &store, path, request, response),
                Err(error) => response.send_error(lp, StatusCode::BAD_REQUEST, error),
            }
        })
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
                let this = self.clone();
                let store = store.clone();
                self.0.auth.guard(lp, realm, request.below(path), response, move |lp, request, response| {
                    let path = request.rest().expect("it was noted before the check");
                    this.admitted(lp, &store, path, request, response)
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
            "GET" | "HEAD" if is_reserved(path) => response.send_status(lp, StatusCode::NOT_FOUND),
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
        _ => {
            let href = request.path().to_owned();
            let wants_members = request.header("Depth") != Some("0");
            let answer = move |lp: &mut Loop, found: Description, response: Response| {
                // Only a directory has members, so the depth means nothing for anything else.
                if wants_members && found.length.is_none() {
                    let cause = "a store answers PROPFIND for a directory only with Depth: 0";
                    return response.send_error(lp, StatusCode::FORBIDDEN, cause);
                }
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
        for value in request.values(name) {
            conditions.append(name, value).expect("it came in a request");
        }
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
