//! The fields that tell an upstream who the client is and what it asked for (RFC 7239 and `X-Forwarded-*`).
//!
//! All are written from one account, so they agree. A balancer passes on untouched whichever of them it does
//! not set, so a trusted one is believed only in the two that all balancers set: `X-Forwarded-For` and `-Proto`.

use std::io::{Cursor, Write};
use std::net::{IpAddr, SocketAddr};

use crate::http::{Headers, Request, is_forwarding, members};

/// The ends of the `X-Forwarded-` names that state the client's address, or a part of the URL.
const RESTATED: [&str; 15] = [
    "for",
    "host",
    "method",
    "path",
    "port",
    "prefix",
    "proto",
    "proto-version",
    "protocol",
    "scheme",
    "schema",
    "server",
    "ssl",
    "uri",
    "url",
];

/// Whether a field of the request is kept from the upstream. Others, such as `X-Forwarded-User`, pass from a
/// trusted proxy, which however may not have replaced a spelling with `_`.
pub(super) fn is_withheld(name: &str, is_trusted: bool) -> bool {
    let is_restated = || {
        let end = name.get("x-forwarded-".len()..);
        end.is_none_or(|end| RESTATED.iter().any(|restated| end.eq_ignore_ascii_case(restated)))
    };
    is_forwarding(name) && (!is_trusted || name.contains('_') || is_restated())
}

/// What is known of a request's way here.
pub(super) struct Account {
    /// The client and the trusted proxies before the peer, in that order.
    earlier: Vec<Hop>,
    /// `None` on a Unix socket.
    peer: Option<Hop>,
    /// The client used TLS.
    pub is_secure: bool,
}

impl Account {
    pub fn new(request: &Request<'_>, is_trusted: bool) -> Self {
        let peer = request.peer_address().ok().and_then(|peer| peer.ip());
        let mut account =
            Self { earlier: Vec::new(), peer: peer.map(Hop::new), is_secure: request.is_secure() };
        if !is_trusted {
            return account;
        }
        // What stands before the client, the client may have made up.
        if let Some(client) = request.client_ip().filter(|&client| Some(client) != peer) {
            let hops =
                request.values("X-Forwarded-For").rev().flat_map(|hops| hops.rsplit(|&byte| byte == b','));
            account.earlier.extend(hops.map_while(address).take_while(|&hop| hop != client).map(Hop::new));
            account.earlier.push(Hop::new(client));
            account.earlier.reverse();
        }
        match request
            .values("X-Forwarded-Proto")
            .flat_map(members)
            .last()
            .map(<[u8]>::to_ascii_lowercase)
            .as_deref()
        {
            Some(b"https" | b"wss") => account.is_secure = true,
            Some(b"http" | b"ws") => account.is_secure = false,
            _ => {}
        }
        account
    }

    /// Adds the fields. `prefix` is what was taken off the path.
    pub fn write(&self, out: &mut Headers, host: &str, prefix: &str) {
        let scheme = if self.is_secure { "https" } else { "http" };
        let mut hops = self.earlier.iter().chain(&self.peer);
        let client = hops.next();
        if let Some(client) = client {
            let later = hops.clone().flat_map(|hop| [b", ", hop.text()]);
            add(out, "X-Forwarded-For", std::iter::once(client.text()).chain(later));
            add(out, "X-Real-IP", [client.text()]);
        }
        add(out, "X-Forwarded-Proto", [scheme.as_bytes()]);
        if !host.is_empty() {
            add(out, "X-Forwarded-Host", [host.as_bytes()]);
        }
        if !prefix.is_empty() {
            add(out, "X-Forwarded-Prefix", [prefix.as_bytes()]);
        }
        let node = client.map_or(&b"unknown"[..], Hop::node);
        let first = [b"for=", node, b";proto=", scheme.as_bytes(), b";host=\"", host.as_bytes(), b"\""];
        add(out, "Forwarded", first.into_iter().chain(hops.flat_map(|hop| [b", for=", hop.node()])));
    }
}

fn address(hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop).ok()?.trim();
    let address = hop.parse().or_else(|_| hop.parse().map(|with_port: SocketAddr| with_port.ip()));
    address.ok().as_ref().map(IpAddr::to_canonical)
}

/// An address as `Forwarded` writes it, which for IPv6 is in brackets and quotes.
struct Hop(Cursor<[u8; 48]>);

impl Hop {
    fn new(address: IpAddr) -> Self {
        let mut text = Cursor::new([0; 48]);
        let written =
            if address.is_ipv4() { write!(text, "{address}") } else { write!(text, "\"[{address}]\"") };
        written.expect("any address fits");
        Self(text)
    }

    fn node(&self) -> &[u8] {
        &self.0.get_ref()[..self.0.position() as usize]
    }

    fn text(&self) -> &[u8] {
        self.node().trim_prefix(b"\"[").trim_suffix(b"]\"")
    }
}

/// Adds a field that is made of a request's own parts and of addresses.
#[inline(always)]
pub(super) fn add<'a>(out: &mut Headers, name: &str, parts: impl IntoIterator<Item = &'a [u8]>) {
    out.append_parts(name, parts).expect("the parts of a request are well formed");
}
