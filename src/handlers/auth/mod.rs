//! Basic authentication against an htpasswd file.
//!
//! Hashes are slow on purpose, so they are checked off the loop and a success is remembered. Once a
//! second the file is asked whether the user still has that hash, so an edit needs no reload.

mod htpasswd;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;

use crate::http::{Headers, Request, Response, SavedRequest, StatusCode};
use crate::reactor::{Lane, Loop};

const TRUSTED_FOR: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 10_000;
const MAX_CREDENTIALS_BYTES: usize = 1024;

/// A password file and the name that browsers show for it. Clones are the same realm.
#[derive(Clone)]
pub struct Realm(Arc<RealmInner>);

struct RealmInner {
    file: PathBuf,
    challenge: String,
}

impl Realm {
    /// Checks that the file can be used: it may have bcrypt, apr1 and SHA-2 hashes. This blocks.
    pub fn new(name: &str, htpasswd: impl Into<PathBuf>) -> io::Result<Self> {
        let (file, quoted) = (htpasswd.into(), name.replace('\\', "\\\\").replace('"', "\\\""));
        let challenge = format!("Basic realm=\"{quoted}\", charset=\"UTF-8\"");
        Headers::new().append("WWW-Authenticate", &challenge).map_err(io::Error::other)?;
        htpasswd::read(&file)?;
        Ok(Self(Arc::new(RealmInner { file, challenge })))
    }
}

/// One loop's gatekeeper, for any number of realms. Clones are the same.
#[derive(Clone)]
pub struct Auth(Rc<Inner>);

/// Of the file's name and the credentials. So no password is kept, and no comparison leaks one.
type Fingerprint = blake3::Hash;

type Waiting = (SavedRequest, Response, Box<dyn FnOnce(&mut Loop, Request<'_>, Response)>);

struct Inner {
    /// The hash that the credentials matched, and until when that is not looked at again.
    known: RefCell<HashMap<Fingerprint, (String, Instant)>>,
    waiting: RefCell<HashMap<Fingerprint, Vec<Waiting>>>,
    /// Apart, so that a flood of guesses does not hold up those who are logged in.
    strangers: Lane,
    regulars: Lane,
}

impl Default for Auth {
    fn default() -> Self {
        let (known, waiting) = Default::default();
        Self(Rc::new(Inner {
            known,
            waiting,
            strangers: Lane::new(1, 256),
            regulars: Lane::new(2, MAX_REMEMBERED),
        }))
    }
}

impl Auth {
    /// Passes the request on to `next` if it has the password of one of the realm's users. Otherwise it
    /// is answered: with 401, or with 503 while 256 other passwords wait to be checked.
    pub fn guard(
        &self,
        lp: &mut Loop,
        realm: &Realm,
        request: Request<'_>,
        response: Response,
        next: impl FnOnce(&mut Loop, Request<'_>, Response) + 'static,
    ) {
        let basic = request.header("Authorization").and_then(|value| value.split_once(' '));
        let basic = basic.filter(|(scheme, text)| {
            scheme.eq_ignore_ascii_case("Basic") && text.len() <= MAX_CREDENTIALS_BYTES
        });
        let Some(credentials) = basic.map(|(_, text)| text.trim()) else {
            return challenge(lp, realm, response);
        };
        let mut hasher = blake3::Hasher::new();
        let print = hasher
            .update(realm.0.file.as_os_str().as_encoded_bytes())
            .update(&[0])
            .update(credentials.as_bytes())
            .finalize();
        if self.0.known.borrow().get(&print).is_some_and(|(_, until)| lp.now() < *until) {
            return next(lp, request, response);
        }
        let mut waiting = self.0.waiting.borrow_mut();
        let queue = waiting.entry(print).or_default();
        queue.push((request.save(), response, Box::new(next)));
        if queue.len() == 1 {
            let matched = self.0.known.borrow_mut().remove(&print).map(|(hash, _)| hash);
            let lane = if matched.is_some() { &self.0.regulars } else { &self.0.strangers };
            let (this, realm, asked, credentials) =
                (self.clone(), realm.clone(), realm.clone(), credentials.to_owned());
            let check = move || check(&asked, &credentials, matched);
            lp.offload_in(lane, check, move |lp, verdict| this.checked(lp, &realm, print, verdict.flatten()));
        }
    }

    fn checked(&self, lp: &mut Loop, realm: &Realm, print: Fingerprint, verdict: io::Result<Option<String>>) {
        if let Ok(Some(hash)) = &verdict {
            let mut known = self.0.known.borrow_mut();
            if known.len() >= MAX_REMEMBERED {
                known.clear();
            }
            known.insert(print, (hash.clone(), lp.now() + TRUSTED_FOR));
        }
        let waiting = self.0.waiting.borrow_mut().remove(&print);
        for (request, response, next) in waiting.into_iter().flatten() {
            match &verdict {
                Ok(Some(_)) => request.resume(|request| next(lp, request, response)),
                Ok(None) => challenge(lp, realm, response),
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    response.header("Retry-After", "1").send_status(lp, StatusCode::SERVICE_UNAVAILABLE);
                }
                Err(error) => {
                    tracing::error!("{error}");
                    response.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR);
                }
            }
        }
    }
}

fn challenge(lp: &mut Loop, realm: &Realm, response: Response) {
    tracing::debug!("this needs the password of a user in {:?}", realm.0.file);
    response.header("WWW-Authenticate", &realm.0.challenge).send_status(lp, StatusCode::UNAUTHORIZED);
}

/// The hash that the credentials match. It blocks.
fn check(realm: &Realm, credentials: &str, matched: Option<String>) -> io::Result<Option<String>> {
    let users = htpasswd::read(&realm.0.file)?;
    let decoded = base64::prelude::BASE64_STANDARD.decode(credentials).unwrap_or_default();
    let Some(colon) = memchr::memchr(b':', &decoded) else { return Ok(None) };
    let (hash, password) =
        (str::from_utf8(&decoded[..colon]).ok().and_then(|user| users.get(user)), &decoded[colon + 1..]);
    // A name that does not exist takes as long to refuse as one that does.
    let verify = || hash.or(users.values().next()).is_some_and(|hash| htpasswd::verify(password, hash));
    let accepted = (hash.is_some() && hash == matched.as_ref()) || verify();
    Ok(hash.filter(|_| accepted).cloned())
}
