//! `tls`: which certificate a client gets, and what the operator is told of them.

use std::path::PathBuf;
use std::time::SystemTime;
use std::{fmt, io};

use ringloop::net::tls::{Acceptor, Identity};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{At, Source};
use crate::hosts::{Hosts, SitesByHost};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "`{ cert = \"fullchain.pem\", key = \"privkey.pem\" }`")]
pub struct Tls {
    /// A PEM file with the site's certificate, and then the rest of its chain.
    cert: PathBuf,
    /// A PEM file with its private key.
    pub key: PathBuf,
}

pub fn plan(source: &Source, tls: &At<Tls>) -> io::Result<Identity> {
    Identity::load(source.resolve(&tls.cert), source.resolve(&tls.key))
        .map_err(|error| source.error(tls, error))
}

/// Makes an address's acceptor, if its sites have certificates. It goes by the name that the client asks
/// for, as requests are routed. A client that names no site of ours gets the first one's, and then a 421.
pub fn build(sites: &SitesByHost, identity_of: impl Fn(usize) -> Option<Identity>) -> Option<Acceptor> {
    let first = identity_of(*sites.values().min()?)?;
    let identities = Hosts::new(sites, identity_of);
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

impl Summary {
    /// This blocks.
    pub fn new(site: &str, identity: &Identity) -> Self {
        let certificate = identity.certificate();
        let left = certificate.expires.duration_since(SystemTime::now());
        Self {
            site: site.into(),
            names: certificate.names,
            expires: humantime::format_rfc3339_seconds(certificate.expires).to_string(),
            days_left: left.map_or(-1, |left| left.as_secs() as i64 / 86_400),
        }
    }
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
