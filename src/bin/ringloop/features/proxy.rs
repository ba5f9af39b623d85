//! `proxy`: a route that passes requests on to other servers. Also the spool, which all such routes share.
#![expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]

use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, eaccess};
use ringloop::handlers::proxy::{Health, Options, Proxy, Spool};
use ringloop::http::{Next, Origin, Route};
use ringloop::net::tls::Connector;

use crate::config::{At, List, Review, Size, Source, Time, Upstream, keys};

const MAX_CA_BYTES: u64 = 1 << 20;

keys! {
    pub struct ProxyKeys {
        /// Pass requests on to these servers: "http://127.0.0.1:3000", "https://..." or "unix:/run/app.sock".
        #[schemars(with = "Option<List<Upstream>>")]
        pub proxy: Option<At<List<Upstream>>>,
        /// Take the route's prefix off the path that the upstream gets.
        #[schemars(with = "bool", extend("default" = false))]
        pub strip_prefix: Option<bool>,
        /// Send the upstream the Host that the client asked for. By default, unless it speaks HTTPS.
        pub pass_host: Option<bool>,
        /// Gather a request's body of unknown length, and send it with a length. Without, it is streamed.
        #[schemars(with = "bool", extend("default" = true))]
        pub buffer: Option<bool>,
        /// For how long the upstream may be silent, other than in a tunnel or a stream.
        #[schemars(with = "Time", extend("default" = "60s"))]
        pub upstream_timeout: Option<Time>,
        /// A PEM file with the authorities to trust for the upstream, in place of the system's.
        pub upstream_ca: Option<At<PathBuf>>,
    }
}

/// What the proxy routes of a process have in common. It outlasts a reload.
#[derive(Clone)]
pub struct Common {
    spool_dir: PathBuf,
    spool_size: Size,
    spool: Spool,
    health: Health,
}

impl Common {
    pub fn plan(
        review: &mut Review<'_>,
        spool_dir: Option<&At<PathBuf>>,
        spool_size: Size,
        running: Option<&Self>,
    ) -> io::Result<Self> {
        let directory = spool_dir.map_or_else(default_spool_dir, |directory| review.resolve(directory));
        if let Some(spool_dir) = spool_dir
            && let Err(errno) = can_make(&directory)
        {
            review.object(spool_dir, format!("cannot spool in {}: {}", directory.display(), errno.desc()))?;
        }
        let unchanged =
            running.filter(|running| running.spool_dir == directory && running.spool_size == spool_size);
        Ok(Self {
            spool: unchanged
                .map_or_else(|| Spool::new(&directory, spool_size.0), |running| running.spool.clone()),
            health: running.map_or_default(|running| running.health.clone()),
            spool_dir: directory,
            spool_size,
        })
    }
}

/// A place on a disk, since `/tmp` may be memory. The last resort is for a user without a home.
fn default_spool_dir() -> PathBuf {
    let variable =
        |name| std::env::split_paths(&std::env::var_os(name)?).next().filter(|path| path.is_absolute());
    let places = [
        variable("STATE_DIRECTORY").map(|state| state.join("spool")),
        variable("XDG_STATE_HOME").map(|state| state.join("ringloop/spool")),
        variable("HOME").map(|home| home.join(".local/state/ringloop/spool")),
    ];
    let usable = places.into_iter().flatten().find(|place| can_make(place).is_ok());
    usable.unwrap_or_else(|| "/var/tmp".into())
}

/// Whether `directory` can be written to, or else be made.
fn can_make(directory: &Path) -> nix::Result<()> {
    let mut verdicts =
        directory.ancestors().map(|place| eaccess(&place.join("."), AccessFlags::W_OK | AccessFlags::X_OK));
    verdicts.find(|verdict| *verdict != Err(nix::Error::ENOENT)).unwrap_or(Err(nix::Error::ENOENT))
}

/// Where a proxy route stands.
pub struct Setting<'a> {
    /// The segments of its prefix.
    pub depth: usize,
    /// The TCP addresses of its site.
    pub listening: &'a [SocketAddr],
    pub response_timeout: Duration,
    pub common: &'a Common,
}

impl ProxyKeys {
    pub fn plan(
        &self,
        review: &mut Review<'_>,
        upstreams: &At<List<Upstream>>,
        setting: &Setting<'_>,
    ) -> io::Result<Options> {
        let origins =
            upstreams.iter().map(|upstream| resolve(review, &upstream.origin)).collect::<io::Result<_>>();
        let mut options = Options::new(origins.map_err(|error| review.error(upstreams, error))?);
        options.pass_host = self.pass_host.unwrap_or(options.pass_host);
        options.buffer = self.buffer.unwrap_or(options.buffer);
        options.timeout = self.upstream_timeout.map_or(options.timeout, |timeout| timeout.0);
        options.strip_segments = if self.strip_prefix == Some(true) { setting.depth } else { 0 };
        options.spool = setting.common.spool.clone();
        options.health = setting.common.health.clone();
        if options.upstreams.is_empty() {
            return Err(review.error(upstreams, "a proxy needs at least one server"));
        } else if options.timeout.is_zero() {
            return Err(review.error(upstreams, "`upstream_timeout` cannot be zero"));
        } else if self.upstream_timeout.is_some() && options.timeout > setting.response_timeout {
            let problem =
                "`upstream_timeout` is longer than `response_timeout`; raise that too, under [limits]";
            return Err(review.error(upstreams, problem));
        }
        if let Some(file) = &self.upstream_ca {
            options.tls = authorities(&review.resolve(file)).map_err(|error| review.error(file, error))?;
        }
        for upstream in upstreams.iter() {
            if let Some(problem) = self.likely_mistake(upstream, &options, setting) {
                review.object(upstreams, problem)?;
            }
        }
        Ok(options)
    }

    fn likely_mistake(
        &self,
        Upstream { origin, has_slash }: &Upstream,
        options: &Options,
        setting: &Setting<'_>,
    ) -> Option<String> {
        if *has_slash && setting.depth > 0 && self.strip_prefix.is_none() {
            let fix = "add `strip_prefix = true` for that, or leave the slash out";
            Some(format!(
                "the final slash of {origin}/ does not take the prefix off the path, as it does in nginx; {fix}"
            ))
        } else if options.pass_host && options.strip_segments == 0 && is_among(origin, setting.listening) {
            Some(format!("{origin} is this site itself; give the application a port of its own"))
        } else if self.upstream_ca.is_some() && !options.upstreams.iter().any(Origin::is_secure) {
            Some(format!("{origin} does not speak TLS, so `upstream_ca` checks nothing; write https://"))
        } else {
            None
        }
    }
}

/// Starts a socket's relative path from the config's directory.
fn resolve(source: &Source, origin: &Origin) -> io::Result<Origin> {
    match origin.to_string().strip_prefix("unix:") {
        Some(path) => format!("unix:{}", source.resolve(path.as_ref()).display()).parse(),
        None => Ok(origin.clone()),
    }
}

/// Whether a connection to `origin` would come to one of the addresses in `listening`.
fn is_among(origin: &Origin, listening: &[SocketAddr]) -> bool {
    let url = origin.to_string().replace("://localhost:", "://127.0.0.1:");
    let Some(upstream) = url.split_once("://").and_then(|(_, server)| server.parse::<SocketAddr>().ok())
    else {
        return false;
    };
    let takes_it = |own: &SocketAddr| {
        own.ip().is_unspecified() && upstream.ip().is_loopback() && (own.is_ipv6() || upstream.is_ipv4())
    };
    listening.iter().any(|own| own.port() == upstream.port() && (own.ip() == upstream.ip() || takes_it(own)))
}

fn authorities(path: &Path) -> io::Result<Connector> {
    let mut pem = Vec::new();
    std::fs::File::open(path)?.take(MAX_CA_BYTES + 1).read_to_end(&mut pem)?;
    if pem.len() as u64 > MAX_CA_BYTES {
        return Err(io::Error::other("it is over 1 MiB"));
    }
    Connector::with_roots(&pem)
}

pub fn build(options: &Options) -> Route {
    let proxy = Proxy::new(options.clone());
    Route::new(Next::new(move |lp, request, response| proxy.forward(lp, request, response))).forwarding()
}
