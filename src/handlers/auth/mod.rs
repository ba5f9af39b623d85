//! Authentication against an htpasswd file, or against files of tokens.
//!
//! Hashes are slow on purpose, so they are checked off the loop and a success is remembered. Once a
//! second the file is asked whether the user still has that hash, so an edit needs no reload.

mod file;
mod htpasswd;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;

use super::latecomers::Latecomers;
use crate::error::{context, is_shortage};
use crate::http::{Headers, Request, Response, SavedRequest, StatusCode};
use crate::reactor::{Lane, Loop};

const TRUSTED_FOR: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 10_000;
const MAX_CREDENTIALS_BYTES: usize = 1024;

/// Where credentials are kept, and the name that browsers show for them. Clones are the same realm.
#[derive(Clone)]
pub struct Realm(Arc<RealmInner>);

struct RealmInner {
    secrets: Secrets,
    /// Of `secrets`, so that what is remembered for one realm counts in no other.
    key: [u8; 32],
    /// With its quotes.
    name: String,
}

#[derive(Debug)]
enum Secrets {
    Passwords(PathBuf),
    Tokens(Vec<PathBuf>),
}

impl Realm {
    /// Checks that the file can be used: it may have bcrypt, apr1 and SHA-2 hashes. This blocks.
    pub fn new(name: &str, htpasswd: impl Into<PathBuf>) -> io::Result<Self> {
        let file = htpasswd.into();
        htpasswd::read(&file)?;
        Self::with(name, Secrets::Passwords(file))
    }

    /// Takes any token in `files`, which have one on each line: as a Bearer token, or as the password of
    /// any Basic user. This blocks.
    pub fn with_tokens(name: &str, files: Vec<PathBuf>) -> io::Result<Self> {
        files.iter().try_for_each(|path| file::tokens(path).map(drop))?;
        Self::with(name, Secrets::Tokens(files))
    }

    fn with(name: &str, secrets: Secrets) -> io::Result<Self> {
        let name = format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""));
        Headers::new().append("WWW-Authenticate", &name).map_err(io::Error::other)?;
        let key = blake3::hash(format!("{secrets:?}").as_bytes()).into();
        Ok(Self(Arc::new(RealmInner { secrets, key, name })))
    }
}

/// One loop's gatekeeper, for any number of realms. Clones are the same.
#[derive(Clone)]
pub struct Auth(Rc<Inner>);

/// Of the realm and the credentials. So no password is kept, and no comparison leaks one.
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
        let Some(credentials) = given else { return challenge(lp, realm, response) };
        let print = blake3::keyed_hash(&realm.0.key, credentials.as_bytes());
        if self.0.known.borrow().get(&print).is_some_and(|(_, until)| lp.now() < *until) {
            return next(lp, request, response);
        }
        if let Some(first) = self.0.waiting.join(lp, &print, ((request.save(), Box::new(next)), response)) {
            self.0.waiting.job_begins(print);
            let matched = self.0.known.borrow_mut().remove(&print).map(|(hash, _)| hash);
            let lane = if matched.is_some() { &self.0.regulars } else { &self.0.strangers };
            let (this, realm, asked, credentials) =
                (self.clone(), realm.clone(), realm.clone(), credentials.to_owned());
            let check = move || check(&asked, &credentials, matched);
            lp.offload_in(lane, check, move |lp, verdict| {
                let verdict = verdict.map_err(|error| context(error, "cannot check credentials"));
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
                Ok(None) => challenge(lp, realm, response),
                Err(error) if is_shortage(error) => super::fail(lp, response, error),
                Err(error) => {
                    tracing::error!("{error}");
                    response.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR);
                }
            }
        }
    }
}

fn challenge(lp: &mut Loop, realm: &Realm, mut response: Response) {
    let RealmInner { secrets, name, .. } = &*realm.0;
    response = response.header("WWW-Authenticate", format!("Basic realm={name}, charset=\"UTF-8\""));
    match secrets {
        Secrets::Passwords(file) => tracing::debug!("this needs the password of a user in {file:?}"),
        Secrets::Tokens(files) => {
            tracing::debug!("this needs a token from {files:?}");
            response = response.header("WWW-Authenticate", format!("Bearer realm={name}"));
        }
    }
    response.send_status(lp, StatusCode::UNAUTHORIZED);
}

/// The hash that the credentials match, which is empty for a token. It blocks.
fn check(realm: &Realm, credentials: &str, matched: Option<String>) -> io::Result<Option<String>> {
    let (scheme, text) = credentials.split_once(' ').unwrap_or_default();
    let decoded = base64::prelude::BASE64_STANDARD.decode(text.trim()).unwrap_or_default();
    let colon = memchr::memchr(b':', &decoded).filter(|_| scheme.eq_ignore_ascii_case("Basic"));
    let basic = colon.map(|colon| (&decoded[..colon], &decoded[colon + 1..]));
    match &realm.0.secrets {
        Secrets::Passwords(file) => {
            basic.map_or(Ok(None), |(user, password)| check_password(file, user, password, matched))
        }
        Secrets::Tokens(files) => {
            let bearer = scheme.eq_ignore_ascii_case("Bearer").then(|| text.trim().as_bytes());
            let given = bearer.or(basic.map(|(_, password)| password)).map(blake3::hash);
            let known = files.iter().map(|path| file::tokens(path)).collect::<io::Result<Vec<_>>>()?;
            Ok(given.filter(|given| known.iter().any(|tokens| tokens.contains(given))).map(|_| String::new()))
        }
    }
}

fn check_password(
    file: &Path,
    user: &[u8],
    password: &[u8],
    matched: Option<String>,
) -> io::Result<Option<String>> {
    let users = htpasswd::read(file)?;
    let hash = str::from_utf8(user).ok().and_then(|user| users.get(user));
    // A name that does not exist takes as long to refuse as one that does.
    let verify = || hash.or(users.values().next()).is_some_and(|hash| htpasswd::verify(password, hash));
    let accepted = (hash.is_some() && hash == matched.as_ref()) || verify();
    Ok(hash.filter(|_| accepted).cloned())
}
