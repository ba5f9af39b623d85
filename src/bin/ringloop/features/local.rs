//! The host names that `ringloop serve` answers to on a loopback address.
//!
//! A web page can point a name of its own at 127.0.0.1, and then read what is served there (DNS rebinding).
//! It cannot do that with an IP address or with `localhost`.

use std::net::IpAddr;

use ringloop::Loop;
use ringloop::http::{Next, Request, Response, StatusCode};

use crate::config::Host;
use crate::hosts::{Hosts, SitesByHost};

/// The names from `--host`.
#[derive(Clone)]
pub struct LocalHosts(pub Vec<Host>);

impl LocalHosts {
    /// Makes a layer that refuses any other name.
    pub fn build(&self) -> impl FnOnce(Next) -> Next + use<> {
        let own = ["localhost", ".localhost"].map(|name| Host(name.into()));
        let names: SitesByHost = self.0.iter().cloned().chain(own).map(|name| (Some(name), 0)).collect();
        let names = Hosts::new(&names, |_| ());
        move |next| {
            Next::new(move |lp: &mut Loop, request: Request<'_>, response: Response| {
                let host = request.host();
                let is_address = host.trim_prefix('[').trim_suffix(']').parse::<IpAddr>().is_ok();
                if host.is_empty() || is_address || names.find(|| host).is_some() {
                    return next.call(lp, request, response);
                }
                let cause =
                    "this server answers only to localhost; give `ringloop serve` any other name with --host";
                response.send_error(lp, StatusCode::MISDIRECTED_REQUEST, cause);
            })
        }
    }
}
