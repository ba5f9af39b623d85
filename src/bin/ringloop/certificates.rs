//! Which certificate a client gets, and what the operator is told of them.

use std::fmt;
use std::time::SystemTime;

use ringloop::net::tls::{Acceptor, Identity};
use serde::Serialize;

use crate::hosts::Hosts;
use crate::plan::{Plan, Port, Site};

/// By the name that the client asks for, as requests are routed. A client that names no site of ours gets
/// the first one's, and then a 421.
pub fn acceptor(port: &Port, sites: &[Site]) -> Option<Acceptor> {
    let first = sites[*port.sites.values().min()?].identity.clone()?;
    let identities = Hosts::new(port, |site| sites[site].identity.clone());
    let choose = move |name: Option<&str>| {
        identities.find(|| name.unwrap_or_default()).cloned().flatten().or_else(|| Some(first.clone()))
    };
    Some(Acceptor::choosing(choose))
}

#[derive(Serialize)]
pub struct Summary {
    site: String,
    names: Vec<String>,
    expires: String,
    days_left: i64,
}

/// Blocks.
pub fn summaries(plan: &Plan) -> Vec<Summary> {
    let summary = |site: &Site| {
        let certificate = site.identity.as_ref().map(Identity::certificate)?;
        let days_left = certificate
            .expires
            .duration_since(SystemTime::now())
            .map_or(-1, |left| left.as_secs() as i64 / 86_400);
        let expires = humantime::format_rfc3339_seconds(certificate.expires).to_string();
        Some(Summary { site: site.name.clone(), names: certificate.names, expires, days_left })
    };
    plan.sites.iter().filter_map(summary).collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "certificate  of {} is for {}; it ", self.site, self.names.join(", "))?;
        match self.days_left {
            ..0 => write!(out, "EXPIRED on {}", &self.expires[..10]),
            days => write!(out, "expires on {}, in {days} days", &self.expires[..10]),
        }
    }
}
