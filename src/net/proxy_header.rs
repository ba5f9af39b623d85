//! The PROXY protocol, versions 1 and 2: a balancer's note of whose connection this is.

use std::io;
use std::net::{IpAddr, SocketAddr};

const TEXT_START: &[u8] = b"PROXY ";
const BINARY_START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const MAX_TEXT_BYTES: usize = 107;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub length: usize,
    /// `None` for the balancer's own connections, such as health checks.
    pub client: Option<SocketAddr>,
    /// The client speaks TLS to the balancer, which only version 2 can say.
    pub is_secure: bool,
}

/// `None` until all of it has come.
pub(super) fn parse(input: &[u8]) -> io::Result<Option<Header>> {
    let begins = |start: &[u8]| start.iter().zip(input).all(|(expected, byte)| expected == byte);
    let parsed = if begins(TEXT_START) {
        text(input)
    } else if begins(BINARY_START) {
        binary(input)
    } else {
        Err("is missing")
    };
    parsed
        .map_err(|problem| io::Error::new(io::ErrorKind::InvalidData, format!("the PROXY header {problem}")))
}

fn text(input: &[u8]) -> Result<Option<Header>, &'static str> {
    let Some(end) = memchr::memmem::find(&input[..input.len().min(MAX_TEXT_BYTES)], b"\r\n") else {
        return if input.len() < MAX_TEXT_BYTES { Ok(None) } else { Err("is too long") };
    };
    let line = str::from_utf8(&input[..end]).map_err(|_| "is malformed")?;
    let client = match *Vec::from_iter(line.split(' ')) {
        [_, "UNKNOWN", ..] => None,
        [_, "TCP4" | "TCP6", ip, _, port, _] => {
            Some(ip.parse::<IpAddr>().ok().zip(port.parse().ok()).ok_or("has a bad address")?)
        }
        _ => return Err("is malformed"),
    };
    Ok(Some(Header { length: end + 2, client: client.map(Into::into), is_secure: false }))
}

fn binary(input: &[u8]) -> Result<Option<Header>, &'static str> {
    let Some((&[.., command, family, high, low], rest)) = input.split_first_chunk::<16>() else {
        return Ok(None);
    };
    let Some(addresses) = rest.get(..u16::from_be_bytes([high, low]).into()) else { return Ok(None) };
    let (client, extensions) = match (command, family >> 4) {
        (0x21, 1) => (Some(source::<4>(addresses)?), &addresses[12..]),
        (0x21, 2) => (Some(source::<16>(addresses)?), &addresses[36..]),
        (0x20 | 0x21, _) => (None, &[][..]),
        _ => return Err("has an unknown version or command"),
    };
    Ok(Some(Header { length: 16 + addresses.len(), client, is_secure: says_tls(extensions) }))
}

/// Each extension is a type, a length and a value. The one for TLS begins with a byte of flags.
fn says_tls(mut extensions: &[u8]) -> bool {
    const TLS: u8 = 0x20;
    const CLIENT_USED_TLS: u8 = 0x01;
    while let [kind, high, low, rest @ ..] = extensions
        && let Some((value, next)) = rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())
    {
        if *kind == TLS {
            return value.first().is_some_and(|flags| flags & CLIENT_USED_TLS != 0);
        }
        extensions = next;
    }
    false
}

/// Both addresses come first, and then both ports.
fn source<const SIZE: usize>(addresses: &[u8]) -> Result<SocketAddr, &'static str>
where
    IpAddr: From<[u8; SIZE]>,
{
    match (addresses.first_chunk::<SIZE>(), addresses.get(2 * SIZE..)) {
        (Some(&ip), Some(&[high, low, _, _, ..])) => {
            Ok(SocketAddr::new(ip.into(), u16::from_be_bytes([high, low])))
        }
        _ => Err("is too short for its addresses"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_complete_only_with_its_last_byte() {
        let cases = [
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 5000 80\r\n".to_vec(), Some("192.0.2.1:5000")),
            (b"PROXY TCP6 2001:db8::1 ::1 5000 80\r\n".to_vec(), Some("[2001:db8::1]:5000")),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (format!("{:105}\r\n", "PROXY UNKNOWN").into(), None),
            ([BINARY_START, &[0x20, 0, 0xff, 0xff], &[0; 0xffff]].concat(), None),
            (
                [BINARY_START, &[0x21, 0x11, 0, 13, 192, 0, 2, 1, 192, 0, 2, 2, 1, 0, 0, 80, 9]].concat(),
                Some("192.0.2.1:256"),
            ),
            ([BINARY_START, &[0x20, 0, 0, 0]].concat(), None),
        ];
        for (header, client) in cases {
            assert!((0..header.len()).all(|cut| parse(&header[..cut]).unwrap().is_none()));
            let client = client.map(|client| client.parse().unwrap());
            let expected = Header { length: header.len(), client, is_secure: false };
            assert_eq!(parse(&[&header, &b"GET"[..]].concat()).unwrap(), Some(expected));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        let short = [BINARY_START, &[0x21, 0x11, 0, 1, 0]].concat();
        for input in [
            &b"GET / HTTP/1.1"[..],
            b"PROXY TCP4 a b c d\r\n",
            format!("{:106}\r\n", "PROXY UNKNOWN").as_bytes(),
            &short,
        ] {
            assert!(parse(input).is_err(), "{input:?}");
        }
    }
}
