//! The URLs that the client can reach.

use std::borrow::Cow;
use std::io;
use std::rc::Rc;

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
    pub secure: bool,
}

fn invalid(url: &str, cause: impl std::fmt::Display) -> io::Error {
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
        Ok(Self { text, path_start: scheme.len() + authority.len(), has_port, secure: scheme == "https://" })
    }

    /// Where a `Location` leads from here.
    pub fn join(&self, location: &[u8]) -> io::Result<Self> {
        let location = escaped(location);
        let base = Uri::parse(&*self.text).map_err(|error| invalid(&self.text, error))?;
        let reference = UriRef::parse(&*location).map_err(|error| invalid(&location, error))?;
        Self::parse(reference.resolve_against(&base).map_err(|error| invalid(&location, error))?.as_str())
    }

    pub fn authority(&self) -> &str {
        &self.origin()[if self.secure { "https://".len() } else { "http://".len() }..]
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

    /// The host and the port to connect to.
    pub fn endpoint(&self) -> Cow<'_, str> {
        if self.has_port {
            self.authority().into()
        } else {
            format!("{}:{}", self.authority(), if self.secure { 443 } else { 80 }).into()
        }
    }
}
