//! A proxy's settings.

use std::time::Duration;

use super::spool::Spool;
use crate::http::{Health, Origin};
#[cfg(feature = "tls")]
use crate::net::tls::Connector;

/// Where a [`Proxy`](super::Proxy) sends requests, and how.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// They take turns.
    pub upstreams: Vec<Origin>,
    /// Send the `Host` that the client asked for, and not the upstream's own. On, unless one speaks TLS.
    pub pass_host: bool,
    /// For how long an upstream may be silent, other than in a tunnel or a body of unknown length: 60 s.
    pub timeout: Duration,
    /// Whose certificates are trusted.
    #[cfg(feature = "tls")]
    pub tls: Connector,
    /// So many segments are taken off the start of the path.
    pub strip_segments: usize,
    /// Gather a request's body of unknown length, so that the upstream gets it with a length. On.
    pub buffer: bool,
    /// Where a gathered body goes once it outgrows memory.
    pub spool: Spool,
    /// Which upstreams are resting. Give all proxies the same, and they learn from each other.
    pub health: Health,
}

impl Options {
    /// The defaults for these upstreams.
    pub fn new(upstreams: Vec<Origin>) -> Self {
        Self {
            pass_host: !upstreams.iter().any(Origin::is_secure),
            upstreams,
            timeout: Duration::from_secs(60),
            #[cfg(feature = "tls")]
            tls: Connector::new(),
            strip_segments: 0,
            buffer: true,
            spool: Spool::default(),
            health: Health::default(),
        }
    }
}
