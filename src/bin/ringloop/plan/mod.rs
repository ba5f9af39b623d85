//! A config that has been checked against itself and the disk, in the form that workers run.
//!
//! Making one blocks and changes nothing, so a reload can fail here with no harm done.

mod action;

use std::collections::HashMap;
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

pub use action::{Action, Redirect};
use nix::unistd::{AccessFlags, eaccess};
use ringloop::handlers::auth::Realm;
use ringloop::handlers::files::{Directory, Options};
use ringloop::handlers::store::Volume;
use ringloop::http::{self, CleanPath, ClientLimits, Headers, IpNet};
use ringloop::net::Address;
use ringloop::net::tls::{Acceptor, Identity};

use crate::config::{self, At, Host, LogFormat, LogTarget, Source};

pub struct Plan {
    pub workers: NonZeroUsize,
    pub cache_bytes: usize,
    pub backend: ringloop::Backend,
    pub limits: config::Limits,
    pub http_limits: http::Limits,
    pub client_limits: Option<ClientLimits>,
    pub access_log: Option<(LogTarget, LogFormat)>,
    pub log_level: config::Level,
    pub metrics: Option<Address>,
    pub trusted_proxies: Vec<IpNet>,
    pub sites: Vec<Site>,
    pub ports: Vec<Port>,
    /// For the next plan to take over, with what is cached of them.
    directories: HashMap<PathBuf, Vec<(Options, Directory)>>,
    volumes: HashMap<PathBuf, Volume>,
}

/// An address to listen on, and which site each host gets there.
pub struct Port {
    pub address: Address,
    pub proxy_protocol: bool,
    pub tls: Option<Acceptor>,
    /// `None` stands for any other host.
    pub sites: HashMap<Option<Host>, usize>,
}

pub struct Site {
    pub name: String,
    pub identity: Option<Identity>,
    pub headers: Headers,
    pub routes: Vec<Route>,
}

pub struct Route {
    /// Decoded, and without a final slash.
    pub prefix: Vec<u8>,
    pub headers: Headers,
    /// To check before the action.
    pub realm: Option<Realm>,
    /// Reading it needs credentials, whoever checks them.
    pub is_guarded: bool,
    pub action: Action,
}

/// Headers that differ from file to file.
const COMPUTED: [&str; 7] = [
    "Content-Type",
    "Content-Encoding",
    "Content-Range",
    "Accept-Ranges",
    "ETag",
    "Last-Modified",
    "Location",
];

impl Plan {
    pub fn new(source: &Source, previous: Option<&Self>) -> io::Result<Self> {
        let config = &source.config;
        if config.site.is_empty() {
            return Err(io::Error::other(format!(
                "{} has no [[site]], so there is nothing to serve",
                source.name()
            )));
        }
        let mut planner = Planner { source, previous, directories: HashMap::new(), volumes: HashMap::new() };
        let sites = config
            .site
            .iter()
            .zip(1..)
            .map(|(site, number)| planner.site(site, number))
            .collect::<io::Result<Vec<_>>>()?;
        let access_log = config.access_log.as_ref().map(|target| planner.log_target(target)).transpose()?;
        Ok(Self {
            workers: config
                .workers
                .map_or_else(std::thread::available_parallelism, |workers| Ok(workers.0))?,
            backend: config.backend.into(),
            cache_bytes: config.cache_size.0.min(1 << 46) as usize,
            http_limits: config
                .limits
                .for_server()
                .map_err(|problem| source.error(&config.limits, problem))?,
            limits: config::Limits::clone(&config.limits),
            access_log: access_log.map(|target| (target, config.access_log_format)),
            log_level: config.log_level,
            metrics: config.metrics.as_ref().map(|listen| planner.address(listen)),
            trusted_proxies: config.trusted_proxies.iter().map(|network| network.0).collect(),
            ports: planner.ports(&sites)?,
            sites,
            client_limits: planner.client_limits(),
            directories: planner.directories,
            volumes: planner.volumes,
        })
    }

    /// Does to the stores what is due before they are served. It blocks.
    pub fn prepare_stores(&self) -> io::Result<()> {
        self.sites.iter().flat_map(|site| &site.routes).try_for_each(|route| match &route.action {
            Action::Store(store) => store.prepare(),
            _ => Ok(()),
        })
    }

    pub fn summary(&self) -> String {
        let count = |number: usize, noun| format!("{number} {noun}{}", if number == 1 { "" } else { "s" });
        let routes = self.sites.iter().map(|site| site.routes.len()).sum();
        let addresses = Vec::from_iter(self.ports.iter().map(|port| port.address.to_string())).join(", ");
        format!(
            "{} with {} on {addresses}, {}",
            count(self.sites.len(), "site"),
            count(routes, "route"),
            count(self.workers.get(), "worker")
        )
    }
}

struct Planner<'a> {
    source: &'a Source,
    previous: Option<&'a Plan>,
    directories: HashMap<PathBuf, Vec<(Options, Directory)>>,
    volumes: HashMap<PathBuf, Volume>,
}

impl Planner<'_> {
    fn address(&self, listen: &config::Listen) -> Address {
        match &listen.0 {
            Address::Unix(path) => Address::Unix(self.source.resolve(path)),
            tcp => tcp.clone(),
        }
    }

    /// What has been counted stands through a reload that leaves these limits as they are.
    fn client_limits(&self) -> Option<ClientLimits> {
        let of = |limits: &config::Limits| (limits.client_connections, limits.client_rate.map(|rate| rate.0));
        match (of(&self.source.config.limits), self.previous) {
            ((None, None), _) => None,
            (wanted, Some(previous)) if wanted == of(&previous.limits) => previous.client_limits.clone(),
            ((connections, rate), _) => Some(ClientLimits::new(connections, rate)),
        }
    }

    fn ports(&self, sites: &[Site]) -> io::Result<Vec<Port>> {
        let (source, mut ports) = (self.source, Vec::<Port>::new());
        for (index, site) in source.config.site.iter().enumerate() {
            for address in site.listen.iter().map(|listen| self.address(listen)) {
                if let Some(wider) = ports.iter().find(|port| overlap(&port.address, &address)) {
                    let problem = format!(
                        "{address} overlaps {}; use one of them, and tell the sites apart by `hosts`",
                        wider.address
                    );
                    return Err(source.error(site, problem));
                }
                let position = ports.iter().position(|port| port.address == address).unwrap_or_else(|| {
                    ports.push(Port {
                        address: address.clone(),
                        proxy_protocol: site.proxy_protocol,
                        tls: None,
                        sites: HashMap::new(),
                    });
                    ports.len() - 1
                });
                let port = &mut ports[position];
                if port.proxy_protocol != site.proxy_protocol {
                    return Err(
                        source.error(site, format!("all sites on {address} must agree on `proxy_protocol`"))
                    );
                }
                if port
                    .sites
                    .values()
                    .next()
                    .is_some_and(|&other| sites[other].identity.is_some() != site.tls.is_some())
                {
                    return Err(
                        source.error(site, format!("either all sites on {address} have `tls`, or none"))
                    );
                }
                for host in site.hosts.iter().cloned().map(Some).chain(site.hosts.is_empty().then_some(None))
                {
                    if let Some(other) =
                        port.sites.insert(host.clone(), index).filter(|&other| other != index)
                    {
                        let taken = host.map_or("every host; give one of them `hosts`".into(), |host| host.0);
                        return Err(source.error(
                            site,
                            format!("on {address}, site {} already answers for {taken}", other + 1),
                        ));
                    }
                }
            }
        }
        ports.iter_mut().for_each(|port| port.tls = crate::certificates::acceptor(port, sites));
        Ok(ports)
    }

    fn site(&mut self, site: &At<config::Site>, number: usize) -> io::Result<Site> {
        let source = self.source;
        if site.listen.is_empty() {
            return Err(source.error(site, "a site needs an address, such as `listen = [\"[::]:80\"]`"));
        } else if site.route.is_empty() {
            return Err(source
                .error(site, "a site needs a route, such as `[site.route.\"/\"]` with `dir = \"public\"`"));
        } else if site.proxy_protocol && source.config.trusted_proxies.is_empty() {
            return Err(source
                .error(site, "`proxy_protocol` needs `trusted_proxies`, to say who may send the header"));
        }
        let (headers, realm) =
            (self.headers(Headers::new(), &site.headers)?, self.realm(site.auth.as_ref())?);
        let mut routes = HashMap::new();
        for (prefix, route) in &site.route {
            let route = self.route(prefix, route, &headers, realm.as_ref())?;
            if routes.insert(route.prefix.clone(), route).is_some() {
                return Err(source.error(prefix, "this site has another route for the same path"));
            }
        }
        let load = |tls: &At<config::Tls>| {
            Identity::load(source.resolve(&tls.cert), source.resolve(&tls.key))
                .map_err(|error| source.error(tls, error))
        };
        let identity = site.tls.as_ref().map(load).transpose()?;
        let hosts = site
            .hosts
            .iter()
            .map(|host| format!("{}{}", if host.0.starts_with('.') { "*" } else { "" }, host.0));
        let hosts = if site.hosts.is_empty() { "any host".into() } else { Vec::from_iter(hosts).join(", ") };
        Ok(Site {
            name: format!("site {number} ({hosts})"),
            identity,
            headers: without_cache_control(headers),
            routes: routes.into_values().collect(),
        })
    }

    /// A name that `inherited` has too is replaced.
    fn headers(&self, mut inherited: Headers, table: &config::HeaderTable) -> io::Result<Headers> {
        for (name, values) in table {
            if COMPUTED.iter().any(|computed| name.eq_ignore_ascii_case(computed)) {
                let hint =
                    if name.eq_ignore_ascii_case("Content-Type") { "; use `types` to change it" } else { "" };
                return Err(self
                    .source
                    .error(name, format!("ringloop works this header out for each response{hint}")));
            }
            inherited.remove(name);
            values
                .iter()
                .try_for_each(|value| inherited.append(name, value))
                .map_err(|error| self.source.error(name, error))?;
        }
        Ok(inherited)
    }

    fn realm(&self, auth: Option<&At<config::Auth>>) -> io::Result<Option<Realm>> {
        let realm = |auth: &At<config::Auth>| {
            Realm::new(&auth.realm, self.source.resolve(&auth.htpasswd))
                .map_err(|error| self.source.error(auth, error))
        };
        auth.map(realm).transpose()
    }

    fn route(
        &mut self,
        prefix: &At<String>,
        route: &At<config::Route>,
        headers: &Headers,
        realm: Option<&Realm>,
    ) -> io::Result<Route> {
        let (source, mut scratch) = (self.source, Vec::new());
        if prefix.contains(['*', '?']) {
            return Err(source.error(
                prefix,
                "a route is a plain prefix, and takes all that is below it; leave out `*` and `?`",
            ));
        }
        let clean =
            CleanPath::new(prefix, &mut scratch).map_err(|error| source.error(prefix, error))?.as_bytes();
        let headers = self.headers(headers.clone(), &route.headers)?;
        let clean = clean.trim_suffix(b"/");
        let mut realm = self.realm(route.auth.as_ref())?.or(realm.cloned());
        let is_guarded = realm.is_some() || route.read.is_some();
        let depth = memchr::memchr_iter(b'/', clean).count();
        let action = self.action((prefix, depth), route, &headers, &mut realm)?;
        Ok(Route { prefix: clean.into(), is_guarded, headers: without_cache_control(headers), realm, action })
    }

    fn log_target(&self, target: &At<LogTarget>) -> io::Result<LogTarget> {
        let LogTarget::File(path) = &**target else { return Ok(LogTarget::Stdout) };
        let path = self.source.resolve(path);
        let writable = eaccess(&path, AccessFlags::W_OK).or_else(|errno| match errno {
            nix::Error::ENOENT => eaccess(path.parent().unwrap_or(Path::new("/")), AccessFlags::W_OK),
            errno => Err(errno),
        });
        writable.map_err(|errno| {
            self.source.error(target, format!("cannot write {}: {}", path.display(), errno.desc()))
        })?;
        Ok(LogTarget::File(path))
    }
}

/// It goes to the route's action instead, so that an error is never cached by it.
fn without_cache_control(mut headers: Headers) -> Headers {
    headers.remove("Cache-Control");
    headers
}

/// Whether one of two different addresses takes in the other, so that they cannot both be bound.
fn overlap(a: &Address, b: &Address) -> bool {
    a.tcp().zip(b.tcp()).is_some_and(|(a, b)| {
        let same_port = a.port() == b.port() && a.port() != 0 && a.is_ipv4() == b.is_ipv4();
        same_port && a.ip().is_unspecified() != b.ip().is_unspecified()
    })
}
