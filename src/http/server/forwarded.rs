//! The client's address, where proxies stand between it and us.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

/// The proxies whose word on a client's address is taken.
#[derive(Default)]
pub(super) struct Trusted {
    pub networks: Vec<IpNet>,
    pub unix_peers: bool,
}

impl Trusted {
    /// A peer without an IP address is on a Unix socket.
    pub fn includes(&self, peer: Option<IpAddr>) -> bool {
        peer.map_or(self.unix_peers, |peer| self.networks.iter().any(|network| network.contains(&peer)))
    }

    /// Follows `X-Forwarded-For` back from the peer for as long as each hop is trusted. What comes
    /// before the first that is not, the client may have made up.
    pub fn client<'a>(
        &self,
        peer: Option<IpAddr>,
        forwarded_for: impl DoubleEndedIterator<Item = &'a [u8]>,
    ) -> Option<IpAddr> {
        let mut hops = forwarded_for.rev().flat_map(|value| value.rsplit(|&byte| byte == b','));
        let mut client = peer;
        while self.includes(client)
            && let Some(earlier) = hops.next().and_then(address)
        {
            client = Some(earlier);
        }
        client
    }
}

fn address(hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop).ok()?.trim();
    hop.parse()
        .or_else(|_| hop.parse().map(|with_port: SocketAddr| with_port.ip()))
        .ok()
        .map(|ip: IpAddr| ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_trusted_hops_are_believed() {
        let trusted = Trusted { networks: vec!["127.0.0.0/8".parse().unwrap()], unix_peers: false };
        let cases: [(&str, &[&str], &str); 5] = [
            ("192.0.2.1", &["192.0.2.9"], "192.0.2.1"),
            ("127.0.0.1", &[], "127.0.0.1"),
            ("127.0.0.1", &["192.0.2.9, 192.0.2.1"], "192.0.2.1"),
            ("127.0.0.1", &["192.0.2.9", "192.0.2.1:80, 127.0.0.2"], "192.0.2.1"),
            ("127.0.0.1", &["192.0.2.9, unknown"], "127.0.0.1"),
        ];
        for (peer, values, client) in cases {
            assert_eq!(
                trusted.client(peer.parse().ok(), values.iter().map(|value| value.as_bytes())),
                client.parse().ok()
            );
        }
    }
}
