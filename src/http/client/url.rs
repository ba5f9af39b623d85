//! The URLs that the client can reach.

use std::borrow::Cow;
use std::rc::Rc;
use std::str::FromStr;
use std::{fmt, io};

use fluent_uri::{Uri, UriRef};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

/// What people and servers leave in URLs, and browsers escape for them.
const STRAY: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');

/// A scheme, an authority, a path and perhaps a query.
#[derive(Clone)]
pub(super) struct Url {
    pub text: Rc<str>,
    path_start: usize,
    has_port: bool,
    scheme: Scheme,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Scheme {
    Http,
    Https,
    Unix,
}

/// A server to send requests to: `http://host:port`, `https://host:port` or `unix:/path`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    text: Box<str>,
    has_port: bool,
    scheme: Scheme,
}

impl FromStr for Origin {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        if let Some(path) = text.strip_prefix("unix:") {
            socket2::SockAddr::unix(path)
                .ok()
                .filter(|_| !path.is_empty())
                .ok_or_else(|| invalid(text, "a socket's path has 1 to 107 bytes"))?;
            return Ok(Self { text: text.into(), has_port: false, scheme: Scheme::Unix });
        }
        match Url::parse(text)? {
            url if url.target() == "/" => Ok(url.to_origin()),
            _ => Err(invalid(text, "it has a path or a query, where only a server is wanted")),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Origin {
    /// Whether it speaks TLS.
    pub fn is_secure(&self) -> bool {
        self.scheme == Scheme::Https
    }

    pub(super) fn is_that_of(&self, url: &Url) -> bool {
        *self.text == *url.origin()
    }

    pub(super) fn with_target(&self, target: &str) -> Url {
        let Self { text, has_port, scheme } = self;
        Url {
            text: [text, target].concat().into(),
            path_start: text.len(),
            has_port: *has_port,
            scheme: *scheme,
        }
    }
}

fn invalid(url: &str, cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("cannot request {url:?}: {cause}"))
}

fn escaped(text: &[u8]) -> Cow<'_, str> {
    let text = Cow::from(percent_encode(text, STRAY));
    // Brackets belong around an IPv6 address, but are common in queries.
    match text.split_once('?').filter(|(_, query)| query.contains(['[', ']'])) {
        Some((path, query)) => format!("{path}?{}", query.replace('[', "%5B").replace(']', "%5D")).into(),
        None => text,
    }
}

impl Url {
    pub fn parse(text: &str) -> io::Result<Self> {
        let escaped = escaped(text.as_bytes());
        let uri = Uri::parse(&*escaped).map_err(|error| invalid(text, error))?;
        let scheme = ["http://", "https://"]
            .into_iter()
            .find(|known| known[..known.len() - 3].eq_ignore_ascii_case(uri.scheme().as_str()));
        let scheme = scheme.ok_or_else(|| invalid(text, "it does not start with http:// or https://"))?;
        let authority = uri.authority().filter(|authority| !authority.host().is_empty());
        let authority = authority.ok_or_else(|| invalid(text, "it has no host"))?;
        if authority.has_userinfo() {
            return Err(invalid(
                authority.host(),
                "send credentials in an Authorization header, not in the URL",
            ));
        }
        let has_port =
            authority.port_to_u16().map_err(|_| invalid(text, "the port is out of range"))?.is_some();
        let (authority, path) = (authority.as_str().trim_end_matches(':'), uri.path().as_str());
        let (mark, query) = uri.query().map_or(("", ""), |query| ("?", query.as_str()));
        let parts = [scheme, authority, if path.is_empty() { "/" } else { path }, mark, query];
        let rest = parts.iter().try_fold(&*escaped, |rest, part| {
            if part.is_empty() { Some(rest) } else { rest.strip_prefix(part) }
        });
        let text = if rest.is_some_and(str::is_empty) { (*escaped).into() } else { parts.concat().into() };
        let path_start = scheme.len() + authority.len();
        Ok(Self {
            text,
            path_start,
            has_port,
            scheme: if scheme == "https://" { Scheme::Https } else { Scheme::Http },
        })
    }

    fn to_origin(&self) -> Origin {
        Origin { text: self.origin().into(), has_port: self.has_port, scheme: self.scheme }
    }

    pub fn is_secure(&self) -> bool {
        self.scheme == Scheme::Https
    }

    /// Whether its host is a name, which may come to mean another address.
    pub fn is_named(&self) -> bool {
        self.scheme != Scheme::Unix && self.endpoint().parse::<std::net::SocketAddr>().is_err()
    }

    /// Where a `Location` leads from here.
    pub fn join(&self, location: &[u8]) -> io::Result<Self> {
        let location = escaped(location);
        let base = Uri::parse(&*self.text).map_err(|error| invalid(&self.text, error))?;
        let reference = UriRef::parse(&*location).map_err(|error| invalid(&location, error))?;
        Self::parse(reference.resolve_against(&base).map_err(|error| invalid(&location, error))?.as_str())
    }

    pub fn authority(&self) -> &str {
        match self.scheme {
            Scheme::Http => &self.origin()["http://".len()..],
            Scheme::Https => &self.origin()["https://".len()..],
            Scheme::Unix => "localhost",
        }
    }

    /// The scheme and the authority: what a connection can be shared by.
    pub fn origin(&self) -> &str {
        &self.text[..self.path_start]
    }

    pub fn host(&self) -> &str {
        self.authority().rsplit_once(':').filter(|_| self.has_port).map_or(self.authority(), |(host, _)| host)
    }

    /// The path and the query.
    pub fn target(&self) -> &str {
        &self.text[self.path_start..]
    }

    /// What to give to [`connect`](crate::net::connect).
    pub fn endpoint(&self) -> Cow<'_, str> {
        match self.scheme {
            Scheme::Unix => self.origin().into(),
            _ if self.has_port => self.authority().into(),
            Scheme::Http => format!("{}:80", self.authority()).into(),
            Scheme::Https => format!("{}:443", self.authority()).into(),
        }
    }
}
