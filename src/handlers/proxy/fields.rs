//! Which header fields pass a proxy (RFC 9110, 7.6).

use foldhash::HashSet;

use super::forwarding::{self, add};
use crate::http::{Headers, Method, Request, Version, decimal, is_hop_by_hop, members};

/// The fields of one message that end at this hop.
struct HopFields {
    /// Those that its `Connection` fields name, in lower case.
    named: HashSet<Vec<u8>>,
}

impl HopFields {
    fn new<'a>(connection: impl Iterator<Item = &'a [u8]>) -> Self {
        let is_usual = |option: &[u8]| {
            option.eq_ignore_ascii_case(b"keep-alive") || option.eq_ignore_ascii_case(b"close")
        };
        let unusual = connection.flat_map(members).filter(|option| !is_usual(option));
        Self { named: unusual.map(<[u8]>::to_ascii_lowercase).collect() }
    }

    fn contains(&self, name: &str) -> bool {
        is_hop_by_hop(name)
            // A field named `Proxy` becomes `HTTP_PROXY` for a CGI program.
            || ["proxy-authorization", "proxy-authenticate", "proxy"].iter().any(|own| name.eq_ignore_ascii_case(own))
            || (!self.named.is_empty() && self.named.contains(&name.as_bytes().to_ascii_lowercase()))
    }
}

/// Returns the protocols that the upstream is offered. HTTP/2 through a tunnel would pass by all routes and
/// passwords.
pub(super) fn upgrade<'a>(request: &Request<'a>) -> Option<&'a str> {
    let is_h2 = |protocol: &[u8]| protocol.get(..2).is_some_and(|start| start.eq_ignore_ascii_case(b"h2"));
    request.upgrade().filter(|offer| !members(offer.as_bytes()).any(is_h2))
}

/// Returns how often a request has been through ringloop.
pub(super) fn passes(request: &Request<'_>) -> usize {
    request.values("Via").flat_map(members).filter(|hop| hop.ends_with(b" ringloop")).count()
}

pub(super) fn forwards_left(request: &Request<'_>) -> Option<u64> {
    matches!(*request.method(), Method::OPTIONS | Method::TRACE)
        .then(|| decimal(request.values("Max-Forwards").next()?))?
}

pub(super) fn accepts_trailers(request: &Request<'_>) -> bool {
    request.values("TE").flat_map(members).any(|coding| coding.eq_ignore_ascii_case(b"trailers"))
}

pub(super) fn is_grpc(request: &Request<'_>) -> bool {
    let essence = request.header("Content-Type").and_then(|declared| declared.split(['+', ';']).next());
    essence.is_some_and(|essence| essence.trim().eq_ignore_ascii_case("application/grpc"))
}

/// Returns the client's fields that the upstream gets, with room for those that we add.
pub(super) fn onward(request: &Request<'_>, pass_host: bool, is_trusted: bool) -> Headers {
    let size = request.headers().map(|(name, value)| name.len() + value.len() + 4).sum::<usize>();
    let mut out = Headers::with_capacity(size + 320);
    let hop_fields = HopFields::new(request.values("Connection"));
    let forwards_left = forwards_left(request);
    let mut has_cookie = false;
    if pass_host && !request.authority().is_empty() {
        add(&mut out, "Host", [request.authority().as_bytes()]);
    }
    for (name, value) in request.headers() {
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        has_cookie |= is("cookie");
        let is_rewritten = is("host") || is("cookie") || (is("max-forwards") && forwards_left.is_some());
        if !is_rewritten && !hop_fields.contains(name) && !forwarding::is_withheld(name, is_trusted) {
            add(&mut out, name, [value]);
        }
    }
    // HTTP/2 sends them one by one.
    if has_cookie && !hop_fields.contains("cookie") {
        add(&mut out, "Cookie", request.values("Cookie").flat_map(|cookie| [b"; ", cookie]).skip(1));
    }
    if let Some(left) = forwards_left {
        add(&mut out, "Max-Forwards", [left.saturating_sub(1).to_string().as_bytes()]);
    }
    let via = match request.version() {
        Version::HTTP_10 => "1.0 ringloop",
        Version::HTTP_2 => "2 ringloop",
        _ => "1.1 ringloop",
    };
    add(&mut out, "Via", [via.as_bytes()]);
    out
}

/// Returns those of a request's trailers that may stand in its head instead (RFC 9530).
pub(super) fn digests(mut trailers: Headers) -> Headers {
    trailers.retain(|name, _| {
        ["content-digest", "repr-digest"].iter().any(|digest| name.eq_ignore_ascii_case(digest))
    });
    trailers
}

/// Removes the fields of a response that end at this hop.
pub(super) fn strip_hop_fields(headers: &mut Headers) {
    let hop_fields = HopFields::new(headers.values("Connection"));
    headers.retain(|name, _| !hop_fields.contains(name));
}

/// Returns the name of a field by which a response asks the server in front to send something in its place.
pub(super) fn internal_redirect(headers: &Headers) -> Option<&'static str> {
    ["X-Accel-Redirect", "X-Sendfile", "X-Lighttpd-Send-File"]
        .into_iter()
        .find(|name| headers.get(name).is_some())
}
