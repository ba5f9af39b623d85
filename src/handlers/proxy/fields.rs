//! Which header fields pass a proxy, and what it adds (RFC 9110, 7.6; RFC 7239).

use std::io::{Cursor, Write};
use std::net::IpAddr;

use foldhash::HashSet;

use crate::http::{Headers, Method, Request, Version};
use crate::proto::headers::{is_forwarding, is_transports};
use crate::proto::{decimal, list};

/// The names that a message's `Connection` fields make hop-by-hop, in lower case.
fn options<'a>(values: impl Iterator<Item = &'a [u8]>) -> HashSet<Vec<u8>> {
    let is_usual =
        |option: &[u8]| option.eq_ignore_ascii_case(b"keep-alive") || option.eq_ignore_ascii_case(b"close");
    values.flat_map(list).filter(|option| !is_usual(option)).map(<[u8]>::to_ascii_lowercase).collect()
}

fn is_hop_by_hop(name: &str, options: &HashSet<Vec<u8>>) -> bool {
    is_transports(name)
        // A field named `Proxy` becomes `HTTP_PROXY` for a CGI program.
        || ["proxy-authorization", "proxy-authenticate", "proxy"].iter().any(|own| name.eq_ignore_ascii_case(own))
        || (!options.is_empty() && options.contains(&name.as_bytes().to_ascii_lowercase()))
}

/// HTTP/2 through a tunnel would pass by all routes and passwords.
pub(super) fn offers_h2c(protocols: &str) -> bool {
    list(protocols.as_bytes())
        .any(|protocol| protocol.get(..2).is_some_and(|start| start.eq_ignore_ascii_case(b"h2")))
}

/// How often a request has been through ringloop.
pub(super) fn passes(request: &Request<'_>) -> usize {
    request.values("Via").flat_map(list).filter(|hop| hop.ends_with(b" ringloop")).count()
}

pub(super) fn forwards_left(request: &Request<'_>) -> Option<u64> {
    matches!(*request.method(), Method::OPTIONS | Method::TRACE)
        .then(|| decimal(request.values("Max-Forwards").next()?))?
}

/// The fields for the upstream. `prefix` is what was taken off the path.
pub(super) fn onward(request: &Request<'_>, prefix: &str, pass_host: bool) -> Headers {
    let size = request.headers().map(|(name, value)| name.len() + value.len() + 4).sum::<usize>();
    let (mut out, options) = (Headers::with_capacity(size + 256), options(request.values("Connection")));
    let (trusted, forwards_left) = (request.is_from_trusted_proxy(), forwards_left(request));
    if pass_host && !request.authority().is_empty() {
        out.push("Host", request.authority());
    }
    for (name, value) in request.headers() {
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        let is_rewritten = is("host") || is("cookie") || (is("max-forwards") && forwards_left.is_some());
        // A trusted proxy may not have replaced a spelling with `_`, and this one's lists go on below.
        let is_unfounded = is_forwarding(name)
            && (!trusted || name.contains('_') || is("x-forwarded-for") || is("forwarded"));
        // Only a response's `Date` is ours to write, and signatures cover a request's.
        if is("date") || !(is_rewritten || is_unfounded || is_hop_by_hop(name, &options)) {
            out.push(name, value);
        }
    }
    // HTTP/2 sends them one by one.
    if request.values("Cookie").next().is_some() && !is_hop_by_hop("cookie", &options) {
        out.push_parts("Cookie", request.values("Cookie").flat_map(|cookie| [b"; ", cookie]).skip(1));
    }
    if let Some(left) = forwards_left {
        out.push("Max-Forwards", left.saturating_sub(1).to_string());
    }
    if request.values("TE").flat_map(list).any(|coding| coding.eq_ignore_ascii_case(b"trailers")) {
        out.push("Connection", "TE");
        out.push("TE", "trailers");
    }
    add_forwarding(&mut out, request, prefix, trusted);
    out
}

fn add_forwarding(out: &mut Headers, request: &Request<'_>, prefix: &str, trusted: bool) {
    let (peer, mut text) = (request.peer_address().ok().and_then(|peer| peer.ip()), Cursor::new([0; 48]));
    let _fits = peer.map_or(Ok(()), |peer| write!(text, "{peer}"));
    let address = &text.get_ref()[..text.position() as usize];
    let (scheme, host) = (if request.is_secure() { "https" } else { "http" }, request.authority());
    let earlier = |name| request.values(name).filter(move |_| trusted).flat_map(|value| [value, b", "]);

    if peer.is_some() {
        out.push_parts("X-Forwarded-For", earlier("X-Forwarded-For").chain([address]));
    } else {
        request
            .values("X-Forwarded-For")
            .filter(|_| trusted)
            .for_each(|value| out.push("X-Forwarded-For", value));
    }
    for (name, value) in
        [("X-Forwarded-Proto", scheme), ("X-Forwarded-Host", host), ("X-Forwarded-Prefix", prefix)]
    {
        if !value.is_empty() && earlier(name).next().is_none() {
            out.push(name, value);
        }
    }
    let [open, close]: [&[u8]; 2] = match peer {
        Some(IpAddr::V4(_)) => [b"for=", b""],
        Some(IpAddr::V6(_)) => [b"for=\"[", b"]\""],
        None => [b"for=unknown", b""],
    };
    let ours = [open, address, close, b";proto=", scheme.as_bytes(), b";host=\"", host.as_bytes(), b"\""];
    out.push_parts("Forwarded", earlier("Forwarded").chain(ours));
    out.push(
        "Via",
        match request.version() {
            Version::HTTP_10 => "1.0 ringloop",
            Version::HTTP_2 => "2 ringloop",
            _ => "1.1 ringloop",
        },
    );
}

/// The fields for the client. A field that `common` has too gives way to that, unless it is a cookie.
pub(super) fn back(answer: &Headers, common: Option<&Headers>) -> Headers {
    let connection = answer.iter().filter(|(name, _)| name.eq_ignore_ascii_case("connection"));
    let (mut out, options) =
        (Headers::with_capacity(answer.as_lines().len()), options(connection.map(|field| field.1)));
    for (name, value) in answer.iter() {
        let is_replaced = common.is_some_and(|common| common.get(name).is_some())
            && !name.eq_ignore_ascii_case("set-cookie");
        if !is_replaced && !is_hop_by_hop(name, &options) {
            out.push(name, value);
        }
    }
    out
}
