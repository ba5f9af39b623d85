//! The config file, as it is written. The doc comments here are the descriptions in its JSON Schema.

mod source;
mod values;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use ringloop::http;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use source::{At, Source};
pub use values::{
    Access, Host, Level, List, Listen, LogTarget, Network, Rate, Size, Time, Upstream, Workers,
};

/// The configuration of ringloop.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How many event loops to run. By default, one for each CPU that the process may use.
    pub workers: Option<Workers>,
    /// Memory for hot files, for the whole process.
    pub cache_size: Size,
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
    /// The proxies whose X-Forwarded-For and PROXY headers are believed, as addresses or networks.
    pub trusted_proxies: List<Network>,
    /// Sizes, counts and times.
    pub limits: At<Limits>,
    /// What is served, and where.
    pub site: Vec<At<Site>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            workers: None,
            cache_size: Size(256 << 20),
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

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Combined,
    Json,
    Short,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Open connections, for the whole process.
    pub connections: u32,
    /// Open connections of one client. By default there is no limit.
    pub client_connections: Option<NonZeroU32>,
    /// Requests of one client, such as "100/s" or "600/min". By default there is no limit.
    pub client_rate: Option<Rate>,
    /// A request's first line.
    pub request_line: Size,
    /// A request's first line and header fields.
    pub head: Size,
    /// The number of header fields in a request.
    pub header_fields: u16,
    /// A request's body.
    pub body: Size,
    /// For the whole head of a request to arrive.
    pub head_timeout: Time,
    /// Between two pieces of a request's body.
    pub body_timeout: Time,
    /// For an answer to begin, as from a slow disk.
    pub response_timeout: Time,
    /// For the client to take more of a response.
    pub send_timeout: Time,
    /// Between two requests on a connection.
    pub idle_timeout: Time,
    /// For the client to close after the last response.
    pub linger_timeout: Time,
    /// On a stop, for how long to go on accepting while /healthz fails, if something is polling it.
    pub stop_notice: Time,
    /// On a stop, for the requests in flight to finish.
    pub stop_timeout: Time,
}

impl Default for Limits {
    fn default() -> Self {
        let http = http::Limits::default();
        Self {
            connections: http.connections as u32,
            client_connections: None,
            client_rate: None,
            request_line: Size(http.request_line_bytes as u64),
            head: Size(http.head_bytes as u64),
            header_fields: http.header_fields as u16,
            body: Size(http.body_bytes),
            head_timeout: Time(http.head_timeout),
            body_timeout: Time(http.body_timeout),
            response_timeout: Time(http.response_timeout),
            send_timeout: Time(http.send_timeout),
            idle_timeout: Time(http.idle_timeout),
            linger_timeout: Time(http.linger_timeout),
            stop_notice: Time(Duration::from_secs(5)),
            stop_timeout: Time(Duration::from_secs(30)),
        }
    }
}

impl Limits {
    pub fn for_server(&self) -> Result<http::Limits, String> {
        let mut http = http::Limits::default();
        let within = |name: &str, value: u64, least: u64, most: u64| match (least..=most).contains(&value) {
            true => Ok(value as usize),
            false => Err(format!("`{name}` must be between {least} and {most}")),
        };
        let time = |name: &str, time: Time| {
            Some(time.0).filter(|time| !time.is_zero()).ok_or(format!("`{name}` cannot be zero"))
        };
        http.connections = within("connections", self.connections.into(), 1, u32::MAX.into())?;
        http.request_line_bytes = within("request_line", self.request_line.0, 64, 16 << 20)?;
        http.head_bytes = within("head", self.head.0, 256, 16 << 20)?;
        http.header_fields = within("header_fields", self.header_fields.into(), 1, u16::MAX.into())?;
        http.body_bytes = self.body.0;
        http.head_timeout = time("head_timeout", self.head_timeout)?;
        http.body_timeout = time("body_timeout", self.body_timeout)?;
        http.response_timeout = time("response_timeout", self.response_timeout)?;
        http.send_timeout = time("send_timeout", self.send_timeout)?;
        http.idle_timeout = time("idle_timeout", self.idle_timeout)?;
        http.linger_timeout = time("linger_timeout", self.linger_timeout)?;
        Ok(http)
    }
}

pub type HeaderTable = BTreeMap<At<String>, List<String>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    /// Addresses such as "[::]:80", "127.0.0.1:8080" or "unix:/run/site.sock".
    pub listen: List<Listen>,
    /// Names such as "example.com" and "*.example.com". By default, any that no other site has.
    pub hosts: List<Host>,
    /// Speak HTTPS, with this certificate.
    pub tls: Option<At<Tls>>,
    /// Connections start with a PROXY header, and come only from `trusted_proxies`.
    pub proxy_protocol: bool,
    /// Headers for every response.
    #[schemars(with = "BTreeMap<String, List<String>>")]
    pub headers: HeaderTable,
    /// Ask for a password on every route.
    pub auth: Option<At<Auth>>,
    /// What to do for each prefix of the path. The longest wins.
    // Boxed, since the map has room for eleven from the start.
    #[schemars(with = "BTreeMap<String, Route>")]
    pub route: BTreeMap<At<String>, Box<At<Route>>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    /// Serve the files in this directory.
    pub dir: Option<At<PathBuf>>,
    /// Pass requests on to these servers: "http://127.0.0.1:3000", "https://..." or "unix:/run/app.sock".
    #[schemars(with = "Option<List<Upstream>>")]
    pub proxy: Option<At<List<Upstream>>>,
    /// Take uploads into this directory, and serve them.
    pub store: Option<At<PathBuf>>,
    /// Redirect to this URL or path, with the rest of the path and the query added.
    pub redirect: Option<At<String>>,
    /// Redirect with 302 or 307 instead of 301 or 308.
    pub temporary: bool,
    /// Headers for every response, besides the site's.
    #[schemars(with = "BTreeMap<String, List<String>>")]
    pub headers: HeaderTable,
    /// Ask for a password, in place of the site's.
    pub auth: Option<At<Auth>>,
    /// List directories that have no index.html.
    pub list: bool,
    /// Answer page requests for paths that do not exist with /index.html.
    pub spa: bool,
    /// Answer /about with /about.html.
    pub extensionless: bool,
    /// Patterns, such as "/assets/**", for files that browsers may keep for a year.
    pub immutable: List<String>,
    /// After `dir`, a link, is repointed: for how long assets are still found in the old release.
    pub keep_previous: Time,
    /// Use precompressed siblings, and compress what gains by it.
    #[schemars(with = "bool", extend("default" = true))]
    pub compress: Option<bool>,
    /// Directories outside `dir` in which symbolic links may end.
    pub allow_links_to: List<PathBuf>,
    /// Media types, by extension.
    pub types: BTreeMap<String, String>,
    /// Files in `dir` to send for a 403 or a 404.
    #[schemars(with = "BTreeMap<String, String>")]
    pub error_pages: BTreeMap<At<String>, String>,
    /// Take the route's prefix off the path that the upstream gets.
    pub strip_prefix: bool,
    /// Send the upstream the Host that the client asked for. By default, unless it speaks HTTPS.
    pub pass_host: Option<bool>,
    /// For how long the upstream may be silent, other than in a tunnel or a stream.
    #[schemars(with = "Time", extend("default" = "60s"))]
    pub upstream_timeout: Option<Time>,
    /// A PEM file with the authorities to trust for the upstream, in place of the system's.
    pub upstream_ca: Option<At<PathBuf>>,
    /// Who may change the store: { tokens_file = "..." }, or "anyone".
    pub write: Option<At<Access>>,
    /// Who may read the store. By default, whoever `auth` lets in.
    pub read: Option<At<Access>>,
    /// The largest file that the store takes.
    pub max_file: Option<Size>,
    /// The most that the store's files may add up to.
    pub max_size: Option<Size>,
    /// At `max_size`, delete the files that were used least recently, instead of refusing uploads.
    pub evict: bool,
    /// Acknowledge an upload only once it is on the disk.
    #[schemars(with = "bool", extend("default" = true))]
    pub sync: Option<bool>,
}

impl Route {
    /// A key that is set, and belongs to another kind of route than `kind`. With that kind.
    pub fn stray_key(&self, kind: &str) -> Option<(&'static str, &'static str)> {
        let keys = [
            ("temporary", "redirect", self.temporary),
            ("list", "dir", self.list),
            ("spa", "dir", self.spa),
            ("extensionless", "dir", self.extensionless),
            ("immutable", "dir", !self.immutable.is_empty()),
            ("keep_previous", "dir", !self.keep_previous.0.is_zero()),
            ("compress", "dir", self.compress.is_some()),
            ("allow_links_to", "dir", !self.allow_links_to.is_empty()),
            ("types", "dir", !self.types.is_empty()),
            ("error_pages", "dir", !self.error_pages.is_empty()),
            ("strip_prefix", "proxy", self.strip_prefix),
            ("pass_host", "proxy", self.pass_host.is_some()),
            ("upstream_timeout", "proxy", self.upstream_timeout.is_some()),
            ("upstream_ca", "proxy", self.upstream_ca.is_some()),
            ("write", "store", self.write.is_some()),
            ("read", "store", self.read.is_some()),
            ("max_file", "store", self.max_file.is_some()),
            ("max_size", "store", self.max_size.is_some()),
            ("evict", "store", self.evict),
            ("sync", "store", self.sync.is_some()),
        ];
        keys.into_iter()
            .find(|&(_, owner, is_set)| is_set && owner != kind)
            .map(|(key, owner, _)| (key, owner))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Auth {
    /// A file of users and hashes, as `htpasswd` writes it.
    pub htpasswd: PathBuf,
    /// The name that browsers show.
    #[serde(default = "Auth::default_realm")]
    pub realm: String,
}

impl Auth {
    fn default_realm() -> String {
        "Restricted".into()
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// A PEM file with the site's certificate, and then the rest of its chain.
    pub cert: PathBuf,
    /// A PEM file with its private key.
    pub key: PathBuf,
}
