//! The addresses to listen on, and which site each host gets there.

use std::io;

use ringloop::net::Address;
use ringloop::net::tls::Acceptor;

use crate::config::{At, Listen, Peer, Review, Source};
use crate::features::tls;
use crate::hosts::SitesByHost;
use crate::site::{Site, SiteKeys};

pub struct Port {
    pub address: Address,
    pub proxy_protocol: bool,
    pub tls: Option<Acceptor>,
    pub sites: SitesByHost,
}

/// Starts a socket's relative path from the config's directory.
pub fn address(source: &Source, listen: &Listen) -> Address {
    match &listen.0 {
        Address::Unix(path) => Address::Unix(source.resolve(path)),
        tcp => tcp.clone(),
    }
}

/// `sites` has the plan of each of `written`.
pub fn plan(
    review: &mut Review<'_>,
    written: &[At<SiteKeys>],
    sites: &[Site],
    trusted: &[Peer],
) -> io::Result<Vec<Port>> {
    let mut ports = Vec::<Port>::new();
    for (index, site) in written.iter().enumerate() {
        for listen in site.listen.iter() {
            let address = address(review, listen);
            check_address(review, site, &address, trusted)?;
            if let Some(other) = ports.iter().find(|port| overlap(&port.address, &address)) {
                let fix = "use one of them, and tell the sites apart by `hosts`";
                return Err(review.error(site, format!("{address} overlaps {}; {fix}", other.address)));
            }
            let port = match ports.iter().position(|port| port.address == address) {
                Some(known) => &mut ports[known],
                None => ports.push_mut(Port {
                    address,
                    proxy_protocol: site.proxy_protocol,
                    tls: None,
                    sites: SitesByHost::default(),
                }),
            };
            port.add(written, index).map_err(|problem| review.error(site, problem))?;
        }
    }
    for port in &mut ports {
        port.tls = tls::build(&port.sites, |site| sites[site].identity.clone());
    }
    Ok(ports)
}

impl Port {
    /// Gives the site at `index` its hosts here.
    fn add(&mut self, written: &[At<SiteKeys>], index: usize) -> Result<(), String> {
        let Self { address, sites, .. } = self;
        let site = &written[index];
        if self.proxy_protocol != site.proxy_protocol {
            return Err(format!("all sites on {address} must agree on `proxy_protocol`"));
        }
        if sites.values().next().is_some_and(|&other| written[other].tls.is_some() != site.tls.is_some()) {
            return Err(format!("either all sites on {address} have `tls`, or none"));
        }
        for host in site.hosts.iter().cloned().map(Some).chain(site.hosts.is_empty().then_some(None)) {
            if let Some(other) = sites.insert(host.clone(), index).filter(|&other| other != index) {
                let taken =
                    host.map_or("every host; give one of them `hosts`".into(), |host| host.to_string());
                return Err(format!("on {address}, site {} already answers for {taken}", other + 1));
            }
        }
        Ok(())
    }
}

/// Checks that the clients that an address suggests can talk to the site.
fn check_address(
    review: &mut Review<'_>,
    site: &At<SiteKeys>,
    address: &Address,
    trusted: &[Peer],
) -> io::Result<()> {
    let port = address.tcp().map(|tcp| tcp.port());
    let is_trusted = trusted.iter().any(|&peer| (peer == Peer::Unix) == port.is_none());
    let has_https_port = site.listen.iter().filter_map(|listen| listen.0.tcp()).any(|tcp| tcp.port() == 443);
    if site.proxy_protocol && !is_trusted {
        let who = if port.is_some() { "the balancer's address" } else { "\"unix\"" };
        let problem = format!(
            "`proxy_protocol` needs `trusted_proxies`, to say who may send the header; add {who} to it"
        );
        Err(review.error(site, problem))
    } else if port == Some(80) && site.tls.is_some() && has_https_port {
        let fix = "give that port a site of its own, with a `redirect`";
        review.object(
            site,
            format!("a site with `tls` speaks only HTTPS, which no browser does to {address}; {fix}"),
        )
    } else if port == Some(443) && site.tls.is_none() && !is_trusted && review.path.is_some() {
        let fix = "add `tls = { cert = \"...\", key = \"...\" }`";
        review.object(
            site,
            format!("browsers speak HTTPS to {address}, and this site has no certificate; {fix}"),
        )
    } else {
        Ok(())
    }
}

/// Whether one of two different addresses takes in the other, so that they cannot both be bound.
fn overlap(a: &Address, b: &Address) -> bool {
    a.tcp().zip(b.tcp()).is_some_and(|(a, b)| {
        let same_port = a.port() == b.port() && a.port() != 0 && a.is_ipv4() == b.is_ipv4();
        same_port && a.ip().is_unspecified() != b.ip().is_unspecified()
    })
}
