//! Where credentials are kept, and whether a request's are among them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;

use super::file;
use super::htpasswd::Users;
use crate::Loop;
use crate::http::{Headers, Response, StatusCode};

/// Where credentials are kept, and the name that browsers show for them. Clones are the same realm.
///
/// A bad line in its files lets nobody in and is logged. The other lines stay in force.
#[derive(Clone)]
pub struct Realm(Arc<RealmInner>);

struct RealmInner {
    secrets: Secrets,
    /// The hash of `secrets`, so that what is remembered for one realm counts in no other.
    key: [u8; 32],
    /// With its quotes.
    name: String,
    /// The hash of the last message about a bad line, so that each is logged once.
    reported: AtomicU64,
}

/// The files of a [`Realm`].
#[derive(Debug)]
pub enum Secrets {
    /// A file as `htpasswd` writes it, with bcrypt, apr1 or SHA-2 hashes.
    Passwords(PathBuf),
    /// Files with a token on each line. It is taken as a Bearer token, or as the password of any Basic user.
    Tokens(Vec<PathBuf>),
}

/// What a realm's files hold.
enum Content {
    Users(Users),
    Tokens(Vec<blake3::Hash>),
}

impl Realm {
    /// A realm of [passwords](Secrets::Passwords), whose file must have no bad line. This blocks.
    pub fn new(name: &str, htpasswd: impl Into<PathBuf>) -> io::Result<Self> {
        Self::unread(name, Secrets::Passwords(htpasswd.into()))?.without_bad_lines()
    }

    /// A realm of [tokens](Secrets::Tokens), whose files must have no bad line. This blocks.
    pub fn with_tokens(name: &str, files: Vec<PathBuf>) -> io::Result<Self> {
        Self::unread(name, Secrets::Tokens(files))?.without_bad_lines()
    }

    /// A realm whose files are not looked at yet. While they cannot be read, credentials get a 500.
    ///
    /// # Errors
    /// If `name` has a control character.
    pub fn unread(name: &str, secrets: Secrets) -> io::Result<Self> {
        let name = format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""));
        Headers::new().append("WWW-Authenticate", &name).map_err(io::Error::other)?;
        let key = blake3::hash(format!("{secrets:?}").as_bytes()).into();
        Ok(Self(Arc::new(RealmInner { secrets, key, name, reported: AtomicU64::new(0) })))
    }

    /// Reads the files, and returns a message about their first bad line, if they have one. This blocks.
    pub fn bad_line(&self) -> io::Result<Option<String>> {
        let (_, bad_line) = self.read()?;
        self.is_news(bad_line.as_deref());
        Ok(bad_line)
    }

    fn without_bad_lines(self) -> io::Result<Self> {
        match self.bad_line()? {
            Some(problem) => Err(io::Error::new(io::ErrorKind::InvalidData, problem)),
            None => Ok(self),
        }
    }

    fn read(&self) -> io::Result<(Content, Option<String>)> {
        match &self.0.secrets {
            Secrets::Passwords(file) => {
                let mut users = Users::default();
                let bad_line = users.read(file)?;
                Ok((Content::Users(users), bad_line))
            }
            Secrets::Tokens(files) => {
                let mut hashes = Vec::new();
                let mut bad_line = None;
                for path in files {
                    bad_line = bad_line.or(file::read_tokens(path, &mut hashes)?);
                }
                Ok((Content::Tokens(hashes), bad_line))
            }
        }
    }

    /// Notes the state of the files, and returns whether it differs from the last.
    fn is_news(&self, bad_line: Option<&str>) -> bool {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(bad_line);
        self.0.reported.swap(hash, Relaxed) != hash
    }

    /// Stands for these credentials in this realm, so that no password is kept and no comparison leaks one.
    pub(super) fn fingerprint(&self, credentials: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.0.key, credentials.as_bytes())
    }

    /// Returns the hash that the credentials match, which is empty for a token. `matched` is the hash that
    /// they matched before. This blocks.
    pub(super) fn check(&self, credentials: &str, matched: Option<&str>) -> io::Result<Option<String>> {
        let (content, bad_line) = self.read()?;
        if self.is_news(bad_line.as_deref())
            && let Some(problem) = bad_line
        {
            tracing::warn!("{problem}; the other lines stay in force");
        }
        let (scheme, text) = credentials.split_once(' ').unwrap_or_default();
        let decoded = base64::prelude::BASE64_STANDARD.decode(text.trim()).unwrap_or_default();
        let colon =
            decoded.iter().position(|&byte| byte == b':').filter(|_| scheme.eq_ignore_ascii_case("Basic"));
        let basic = colon.map(|colon| (&decoded[..colon], &decoded[colon + 1..]));
        Ok(match content {
            Content::Users(users) => basic.and_then(|(user, password)| users.check(user, password, matched)),
            Content::Tokens(hashes) => {
                let bearer = scheme.eq_ignore_ascii_case("Bearer").then(|| text.trim().as_bytes());
                let given = bearer.or(basic.map(|(_, password)| password)).map(blake3::hash);
                given.is_some_and(|given| hashes.contains(&given)).then(String::new)
            }
        })
    }

    /// Answers 401, and says how to log in.
    pub(super) fn challenge(&self, lp: &mut Loop, mut response: Response) {
        let RealmInner { secrets, name, .. } = &*self.0;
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
}
