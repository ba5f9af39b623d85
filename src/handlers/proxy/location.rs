//! The rewriting of URLs that name an upstream, so that they lead back through the route.
//!
//! Such a URL becomes a path, which the client resolves against the scheme and the host that it used.

use super::options::Options;
use crate::http::Headers;

/// The names by which a route's upstreams know themselves.
pub(super) struct UpstreamNames(Box<[Name]>);

struct Name {
    is_secure: bool,
    /// In lower case, and without the scheme's default port.
    authority: Vec<u8>,
}

/// The route, as the client of one request sees it.
pub(super) struct PublicView {
    /// What was taken off the path.
    pub prefix: Box<str>,
    pub is_secure: bool,
    /// The client used an upstream's own name, so a URL with the other scheme asks it to change scheme.
    pub shares_name: bool,
}

impl Name {
    /// Splits an absolute URL into its server and what follows. One that starts with `//` is secure if its
    /// base is.
    fn split(url: &[u8], is_base_secure: bool) -> Option<(Self, &[u8])> {
        let (scheme, rest) = url.split_at(url.iter().position(|&byte| byte == b'/')?);
        let is_secure = match &*scheme.to_ascii_lowercase() {
            b"https:" => true,
            b"http:" => false,
            b"" => is_base_secure,
            _ => return None,
        };
        let rest = rest.strip_prefix(b"//")?;
        let (authority, rest) =
            rest.split_at(rest.iter().position(|byte| b"/?#".contains(byte)).unwrap_or(rest.len()));
        Some((
            Self { is_secure, authority: without_default_port(authority, is_secure).to_ascii_lowercase() },
            rest,
        ))
    }
}

fn without_default_port(authority: &[u8], is_secure: bool) -> &[u8] {
    authority.trim_suffix(if is_secure { &b":443"[..] } else { b":80" })
}

impl UpstreamNames {
    pub fn new(options: &Options) -> Self {
        let name = |origin: String| match Name::split(origin.as_bytes(), false) {
            Some((name, _)) => Some(name),
            // That is the `Host` which an upstream on a Unix socket gets.
            None => (!options.pass_host).then(|| Name { is_secure: false, authority: b"localhost".into() }),
        };
        Self(options.upstreams.iter().map(ToString::to_string).filter_map(name).collect())
    }

    pub fn includes(&self, authority: &str, is_secure: bool) -> bool {
        let authority = without_default_port(authority.as_bytes(), is_secure);
        self.0.iter().any(|name| name.authority.eq_ignore_ascii_case(authority))
    }

    /// Rewrites the fields of a response that hold a URL.
    pub fn rewrite(&self, headers: &mut Headers, view: &PublicView) {
        for name in ["Location", "Content-Location", "Refresh"] {
            let Some(value) = headers.get(name) else { continue };
            let (before, url) =
                value.split_at(if name == "Refresh" { start_of_refresh_url(value) } else { 0 });
            if let Some(path) = self.public_path(url, view) {
                headers.set(name, [before, &path].concat()).expect("its parts stood in fields");
            }
        }
    }

    fn public_path(&self, url: &[u8], view: &PublicView) -> Option<Vec<u8>> {
        let (named, rest) = Name::split(url, view.is_secure)?;
        // An application that reads `X-Forwarded-Proto` puts the client's scheme before its own name.
        let is_meant = |own: &Name| {
            own.authority == named.authority
                && (named.is_secure == view.is_secure
                    || (named.is_secure == own.is_secure && !view.shares_name))
        };
        if !self.0.iter().any(is_meant) {
            return None;
        }
        let slash: &[u8] = if rest.starts_with(b"/") { b"" } else { b"/" };
        let path = [view.prefix.as_bytes(), slash, rest].concat();
        // A browser skips tabs and reads `\` as `/`, and after two slashes comes a host.
        Some(if let [_, b'/' | b'\\' | b'\t', ..] = *path { [b"/.", &path[..]].concat() } else { path })
    }
}

/// Returns where the URL starts in a value such as `5; url='/next'`.
fn start_of_refresh_url(value: &[u8]) -> usize {
    let after = |from: usize, skipped: &[u8]| {
        from + value[from..].iter().take_while(|byte| skipped.contains(byte)).count()
    };
    let start = after(0, b"0123456789.;, \t");
    let is_labelled = value[start..].get(..3).is_some_and(|label| label.eq_ignore_ascii_case(b"url"));
    after(if is_labelled { start + 3 } else { start }, b"= \t'\"")
}
