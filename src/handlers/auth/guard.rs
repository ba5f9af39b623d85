//! Checking a request's credentials without holding up the loop.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::realm::Realm;
use crate::handlers::failure::fail;
use crate::handlers::latecomers::Latecomers;
use crate::http::{Next, Request, Response, SavedRequest, StatusCode};
use crate::{Lane, Loop, error_context, is_shortage};

const TRUSTED_FOR: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 10_000;
const MAX_CREDENTIALS_BYTES: usize = 1024;

/// One loop's gatekeeper, for any number of realms. Clones are the same.
#[derive(Clone)]
pub struct Auth(Rc<Inner>);

type Fingerprint = blake3::Hash;

type Guarded = (SavedRequest, Box<dyn FnOnce(&mut Loop, Request<'_>, Response)>);

struct Inner {
    /// The hash that the credentials matched, and until when that is not looked at again.
    known: RefCell<HashMap<Fingerprint, (String, Instant)>>,
    waiting: Latecomers<Fingerprint, Guarded>,
    /// Apart, so that a flood of guesses does not hold up those who are logged in.
    strangers: Lane,
    regulars: Lane,
}

impl Default for Auth {
    fn default() -> Self {
        Self(Rc::new(Inner {
            known: RefCell::default(),
            waiting: Latecomers::default(),
            strangers: Lane::new(1, 256),
            regulars: Lane::new(2, MAX_REMEMBERED),
        }))
    }
}

impl Auth {
    /// Makes a layer that [guards](Self::guard) a service with `realm`.
    ///
    /// ```no_run
    /// use ringloop::handlers::auth::{Auth, Realm};
    /// use ringloop::http::{Next, Route, Router};
    ///
    /// let password = Auth::default().layer(Realm::new("Staff", "users.htpasswd")?);
    /// let report = Next::new(|lp, _, response| response.send(lp, "For staff only"));
    /// let router = Router::new().mount("/report", Route::new(report).layer(password).guarded());
    /// # std::io::Result::Ok(())
    /// ```
    pub fn layer(&self, realm: Realm) -> impl Fn(Next) -> Next + use<> {
        let auth = self.clone();
        move |next| {
            let auth = auth.clone();
            let realm = realm.clone();
            Next::new(move |lp, request, response| {
                let next = next.clone();
                auth.guard(lp, &realm, request, response, move |lp, request, response| {
                    next.call(lp, request, response)
                });
            })
        }
    }

    /// Passes the request on to `next` if it has a password or a token of the realm. Otherwise it
    /// is answered: with 401, or with 503 while 256 other passwords wait to be checked.
    pub fn guard(
        &self,
        lp: &mut Loop,
        realm: &Realm,
        request: Request<'_>,
        response: Response,
        next: impl FnOnce(&mut Loop, Request<'_>, Response) + 'static,
    ) {
        let given = request.header("Authorization").filter(|value| value.len() <= MAX_CREDENTIALS_BYTES);
        let Some(credentials) = given else { return realm.challenge(lp, response) };
        let response = response.personal();
        let print = realm.fingerprint(credentials);
        if self.0.known.borrow().get(&print).is_some_and(|(_, until)| lp.now() < *until) {
            return next(lp, request, response);
        }
        if let Some(first) = self.0.waiting.join(lp, &print, ((request.save(), Box::new(next)), response)) {
            self.0.waiting.job_begins(print);
            let matched = self.0.known.borrow_mut().remove(&print).map(|(hash, _)| hash);
            let lane = if matched.is_some() { &self.0.regulars } else { &self.0.strangers };
            let asked = realm.clone();
            let credentials = credentials.to_owned();
            let check = move || asked.check(&credentials, matched.as_deref());
            let this = self.clone();
            let realm = realm.clone();
            lp.offload_in(lane, check, move |lp, verdict| {
                let verdict = verdict.map_err(|error| error_context(error, "cannot check credentials"));
                this.checked(lp, &realm, print, first, verdict.flatten())
            });
        }
    }

    fn checked(
        &self,
        lp: &mut Loop,
        realm: &Realm,
        print: Fingerprint,
        first: (Guarded, Response),
        verdict: io::Result<Option<String>>,
    ) {
        if let Ok(Some(hash)) = &verdict {
            let mut known = self.0.known.borrow_mut();
            if known.len() >= MAX_REMEMBERED {
                known.clear();
            }
            known.insert(print, (hash.clone(), lp.now() + TRUSTED_FOR));
        }
        for ((request, next), response) in [first].into_iter().chain(self.0.waiting.job_ends(&print)) {
            match &verdict {
                Ok(Some(_)) => request.resume(|request| next(lp, request, response)),
                Ok(None) => realm.challenge(lp, response),
                Err(error) if is_shortage(error) => fail(lp, response, error),
                Err(error) => {
                    tracing::error!("{error}");
                    response.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR);
                }
            }
        }
    }
}
