//! A config's top level, and the plan: a config that has been checked against itself and the disk, in the
//! form that workers run.
//!
//! Making a plan blocks and changes nothing, so a reload can fail here with no harm done.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use ringloop::handlers::proxy::Spool;
use ringloop::http::{self, ClientLimits};
use ringloop::net::Address;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{
    At, Level, List, Listen, LogTarget, Occasion, Peer, Review, Size, Source, Warning, Workers,
};
use crate::features::access_log::{self, LogFormat};
use crate::features::limits::Limits;
use crate::features::memory::Memory;
use crate::features::private::ServerSecrets;
use crate::features::{proxy, tls};
use crate::ports::{self, Port};
use crate::route::{Action, Planner, Resources};
use crate::site::{Site, SiteKeys};

/// The configuration of ringloop.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How many event loops to run. By default, one for each CPU that the process may use.
    pub workers: Option<Workers>,
    /// Memory for hot files, for the whole process. By default 256 MiB, or a quarter of the cgroup's limit if that is less.
    pub cache_size: Option<Size>,
    /// The directory for request bodies that outgrow memory. By default, one in the state directory.
    pub spool_dir: Option<At<PathBuf>>,
    /// The most that those bodies may add up to.
    pub spool_size: Size,
    /// How to talk to the kernel. "auto" takes io_uring, or epoll where that is refused.
    pub backend: Backend,
    /// A file to log requests to, or "stdout".
    pub access_log: Option<At<LogTarget>>,
    /// The form of the access log's lines.
    pub access_log_format: LogFormat,
    /// The least severe events to log: "error", "warn", "info", "debug" or "off".
    pub log_level: Level,
    /// An address at which to serve /metrics and /healthz.
    pub metrics: Option<At<Listen>>,
    /// The proxies whose X-Forwarded-For and PROXY headers are believed, as addresses, networks or "unix".
    pub trusted_proxies: List<Peer>,
    /// Sizes, counts and times.
    pub limits: At<Limits>,
    /// What is served, and where.
    pub site: Vec<At<SiteKeys>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            workers: None,
            cache_size: None,
            spool_dir: None,
            spool_size: Size(Spool::DEFAULT_SIZE_BYTES),
            backend: Backend::Auto,
            access_log: None,
            access_log_format: LogFormat::Combined,
            log_level: Level(tracing::Level::INFO.into()),
            metrics: None,
            trusted_proxies: List::default(),
            limits: At::nowhere(Limits::default()),
            site: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    Auto,
    IoUring,
    Epoll,
}

impl From<Backend> for ringloop::Backend {
    fn from(backend: Backend) -> Self {
        match backend {
            Backend::Auto => Self::Auto,
            Backend::IoUring => Self::IoUring,
            Backend::Epoll => Self::Epoll,
        }
    }
}

pub struct Plan {
    /// The config file. `None` under `serve`.
    pub path: Option<PathBuf>,
    pub workers: NonZeroUsize,
    pub memory: Memory,
    pub backend: ringloop::Backend,
    pub limits: Limits,
    pub http_limits: http::Limits,
    pub client_limits: Option<ClientLimits>,
    pub access_log: Option<(LogTarget, LogFormat)>,
    pub log_level: Level,
    pub metrics: Option<Address>,
    pub trusted_proxies: Vec<Peer>,
    pub sites: Vec<Site>,
    pub ports: Vec<Port>,
    pub warnings: Vec<Warning>,
    /// `workers` and `cache_size` as they are written, since their defaults follow the machine.
    written: (Option<Workers>, Option<Size>),
    resources: Resources,
}

impl Plan {
    /// Makes a process's first plan, from a file.
    pub fn read(path: &Path, occasion: Occasion<'_>) -> io::Result<Self> {
        let source = Source::read(path)?;
        Self::new(Review::new(&source, occasion), &source.parse()?, None)
    }

    /// Makes the plan for a config that was built from the command line.
    pub fn of(config: &Config) -> io::Result<Self> {
        Self::new(Review::new(&Source::default(), Occasion::Check), config, None)
    }

    /// Reads the file again, for a plan that can take this one's place.
    pub fn reread(&self) -> io::Result<Self> {
        let source = Source::read(self.path.as_deref().ok_or(io::ErrorKind::Unsupported)?)?;
        let mut plan =
            Self::new(Review::new(&source, Occasion::Reload(&self.warnings)), &source.parse()?, Some(self))?;
        // The CPUs and the memory may have changed since the start, which is no change of the config.
        if plan.written.0 == self.written.0 {
            plan.workers = self.workers;
        }
        if plan.written.1 == self.written.1 {
            plan.memory.cache_bytes = self.memory.cache_bytes;
        }
        let fixed = [
            ("workers", plan.workers != self.workers),
            ("cache_size", plan.memory.cache_bytes != self.memory.cache_bytes),
            ("backend", plan.backend != self.backend),
        ];
        match fixed.into_iter().find(|(_, has_changed)| *has_changed) {
            Some((key, _)) => Err(io::Error::other(format!("`{key}` has changed, and that needs a restart"))),
            None => Ok(plan),
        }
    }

    fn new<'a>(mut review: Review<'a>, config: &'a Config, running: Option<&'a Self>) -> io::Result<Self> {
        if config.site.is_empty() {
            return Err(io::Error::other(format!(
                "{} has no [[site]], so there is nothing to serve",
                review.name()
            )));
        }
        let limits = &config.limits;
        let http_limits = limits.for_server().map_err(|problem| review.error(limits, problem))?;
        let access_log =
            config.access_log.as_ref().map(|target| access_log::plan(&review, target)).transpose()?;
        let running_resources = running.map(|running| &running.resources);
        let running_proxy = running_resources.map(|resources| &resources.proxy);
        let proxy =
            proxy::Common::plan(&mut review, config.spool_dir.as_ref(), config.spool_size, running_proxy)?;
        let secrets = ServerSecrets::new(
            review.path.clone(),
            access_log.clone().and_then(LogTarget::into_file),
            config.site.iter().flat_map(|site| site.secret_files(&review)),
        );

        let resources = Resources { directories: Default::default(), volumes: Default::default(), proxy };
        let mut planner = Planner { review, limits, resources, running: running_resources };
        let sites = config
            .site
            .iter()
            .zip(1..)
            .map(|(site, number)| Site::plan(&mut planner, site, number, &secrets));
        let sites = sites.collect::<io::Result<Vec<_>>>()?;
        let Planner { mut review, resources, .. } = planner;
        Ok(Self {
            path: review.path.clone(),
            workers: config
                .workers
                .map_or_else(std::thread::available_parallelism, |workers| Ok(workers.0))?,
            memory: Memory::plan(config.cache_size),
            backend: config.backend.into(),
            limits: Limits::clone(limits),
            http_limits,
            client_limits: limits
                .for_clients(running.map(|running| (&running.limits, &running.client_limits))),
            access_log: access_log.map(|target| (target, config.access_log_format)),
            log_level: config.log_level,
            metrics: config.metrics.as_ref().map(|listen| ports::address(&review, listen)),
            trusted_proxies: config.trusted_proxies.to_vec(),
            ports: ports::plan(&mut review, &config.site, &sites, &config.trusted_proxies)?,
            sites,
            warnings: review.warnings,
            written: (config.workers, config.cache_size),
            resources,
        })
    }

    /// Does to the stores what is due before they are served. This blocks.
    pub fn prepare_stores(&self) -> io::Result<()> {
        self.sites.iter().flat_map(|site| site.routes.values()).try_for_each(|route| match &route.action {
            Action::Store(store) => store.prepare(),
            _ => Ok(()),
        })
    }

    /// This blocks.
    pub fn certificates(&self) -> Vec<tls::Summary> {
        self.sites
            .iter()
            .filter_map(|site| Some(tls::Summary::new(&site.name, site.identity.as_ref()?)))
            .collect()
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
