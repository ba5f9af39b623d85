//! Each server's command and configuration. A peer gets its best tuning, and ringloop its defaults.

use std::num::NonZeroUsize;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use ringloop::handlers::files::{Cache, Directory, Files, Options};

use crate::scenarios::{MANY, Site};
use crate::server::Launch;

pub struct Peer {
    /// Those that start with `ringloop` are ours.
    pub name: &'static str,
    /// Writes the configuration. `None` if the server has no such feature.
    pub command: fn(&Launch<'_>) -> Option<Command>,
    pub reload: Option<Signal>,
}

const fn peer(name: &'static str, command: fn(&Launch<'_>) -> Option<Command>) -> Peer {
    Peer { name, command, reload: None }
}

pub const ALL: [Peer; 9] = [
    Peer { reload: Some(Signal::SIGHUP), ..peer("ringloop", ringloop) },
    peer("ringloop-serve", serve),
    peer("ringloop-library", |launch| {
        let workers = launch.workers.to_string();
        let arguments = ["--library", &launch.port.to_string(), &launch.root, &workers];
        (launch.site == Site::Files && !launch.tls)
            .then(|| command(std::env::current_exe().unwrap(), arguments))
    }),
    Peer {
        reload: Some(Signal::SIGHUP),
        ..peer("nginx", |launch| nginx(launch, "sendfile on; tcp_nopush on;"))
    },
    peer("nginx-copying", |launch| {
        nginx(launch, "output_buffers 2 256k;").filter(|_| !matches!(launch.site, Site::Proxy | Site::Store))
    }),
    peer("h2o", h2o),
    Peer { reload: Some(Signal::SIGUSR1), ..peer("lighttpd", lighttpd) },
    peer("caddy", caddy),
    peer("haproxy", haproxy),
];

/// `NGINX_BIN` and the like name another build.
fn command<'a>(program: impl AsRef<Path>, arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let chosen = std::env::var_os(format!("{}_BIN", program.as_ref().display()).to_uppercase());
    let mut command = Command::new(chosen.as_deref().unwrap_or(program.as_ref().as_os_str()));
    command.args(arguments);
    command
}

fn when(condition: bool, text: impl Into<String>) -> String {
    if condition { text.into() } else { String::new() }
}

fn many(site: Site, wanted: Site, each: impl Fn(usize) -> String) -> String {
    (0..MANY).filter(|_| site == wanted).map(each).collect()
}

fn ringloop(launch: &Launch<'_>) -> Option<Command> {
    let Launch { site, port, root, work, home, upstream, workers, .. } = launch;
    let tls = when(launch.tls, format!("tls = {{ cert = '{home}/cert.pem', key = '{home}/key.pem' }}"));
    let start = format!("[[site]]\nlisten = '127.0.0.1:{port}'\n{tls}\n");
    let action = match site {
        Site::Proxy => format!("proxy = 'http://127.0.0.1:{upstream}'"),
        Site::Store => format!("store = '{work}/store'\nwrite = 'anyone'\nsync = false"),
        Site::Password => format!("dir = '{root}'\nauth.htpasswd = '{home}/users'"),
        _ => format!(
            "dir = '{root}'\nspa = {}\nlist = {}",
            *site == Site::Spa,
            matches!(site, Site::Listing { .. })
        ),
    };
    let config = launch.write(&[
        format!("workers = {workers}\n"),
        when(*site == Site::Logged, format!("access_log = '{work}/log'\n")),
        when(*site == Site::SmallCache, format!("cache_size = {}\n", launch.page_bytes / 10)),
        format!("{start}[site.route.'/']\n{action}\n"),
        many(*site, Site::ManyRoutes, |number| format!("[site.route.'/route{number}']\n{action}\n")),
        many(*site, Site::ManySites, |number| {
            format!("{start}hosts = 'site{number}.test'\n[site.route.'/']\n{action}\n")
        }),
    ]);
    Some(command(launch.program, ["run", "--config", &config]))
}

/// It always logs.
fn serve(launch: &Launch<'_>) -> Option<Command> {
    let option = match launch.site {
        _ if launch.tls => return None,
        Site::Logged => None,
        Site::Spa => Some("--spa".into()),
        Site::Listing { .. } => Some("--list".into()),
        Site::Proxy => Some(format!("--proxy=/=http://127.0.0.1:{}", launch.upstream)),
        _ => return None,
    };
    let (listen, workers) =
        (format!("--listen=127.0.0.1:{}", launch.port), format!("--workers={}", launch.workers));
    Some(command(
        launch.program,
        ["serve", &launch.root, &listen, &workers].into_iter().chain(option.as_deref()),
    ))
}

pub fn library(port: &str, root: &str, workers: NonZeroUsize) {
    ringloop::tune_allocator();
    let (cache, directory) =
        (Cache::new(256 << 20).unwrap(), Directory::new(root, Options::default()).unwrap());
    let listener = ringloop::net::Listener::bind(format!("127.0.0.1:{port}").parse().unwrap()).unwrap();
    let serve = |lp: &mut ringloop::Loop, _| {
        ringloop::http::create_server(Files::new(lp, &cache).into_handler(directory.clone()))
            .serve(lp, &listener)
            .unwrap()
    };
    ringloop::per_core(workers, serve).unwrap();
}

fn nginx(launch: &Launch<'_>, tuning: &str) -> Option<Command> {
    let Launch { site, port, root, work, home, upstream, workers, .. } = launch;
    let action = match site {
        Site::Spa => "try_files $uri /index.html;".into(),
        Site::Listing { .. } => "autoindex on;".into(),
        Site::Password => format!("auth_basic r; auth_basic_user_file {home}/users;"),
        Site::Store => format!("root {work}/store; dav_methods PUT; create_full_put_path on; client_max_body_size 0; client_body_buffer_size 256k;"),
        Site::SlowDisk => "aio threads;".into(),
        Site::Proxy => "proxy_pass http://app; proxy_http_version 1.1; proxy_buffer_size 64k; proxy_buffers 8 128k; proxy_max_temp_file_size 0;\n\
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $upgrading;".into(),
        _ => String::new(),
    };
    // Where the cache may only be a burden, one of the two tunings goes without.
    let caches = match site {
        Site::Changing | Site::Store => false,
        Site::SmallCache | Site::Scanned => !tuning.contains("sendfile"),
        _ => true,
    };
    let group =
        nix::unistd::Group::from_gid(65534.into()).ok().flatten().map(|group| group.name).unwrap_or_default();
    let listen = format!("listen 127.0.0.1:{port} {}", when(launch.tls, "ssl http2"));
    let config = launch.write(&[
        when(nix::unistd::geteuid().is_root(), format!("user nobody {group};\n")),
        format!("daemon off; worker_processes {workers}; pid {work}/pid; error_log {work}/errors crit; events {{ worker_connections 4096; }}\n"),
        format!("http {{ {tuning} root {root}; keepalive_requests 100000000; types {{ text/html html; }} default_type application/octet-stream;\n"),
        String::from_iter(["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {work}/{kind};\n"))),
        format!("access_log {};\n", if *site == Site::Logged { format!("{work}/log combined buffer=64k") } else { "off".into() }),
        when(
            caches, "open_file_cache max=15000 inactive=60s; open_file_cache_errors on;\n"),
        when(launch.tls, format!("ssl_certificate {home}/cert.pem; ssl_certificate_key {home}/key.pem; ssl_protocols TLSv1.3;\n")),
        when(*site == Site::Proxy, format!("upstream app {{ server 127.0.0.1:{upstream}; keepalive 1024; keepalive_requests 100000000; }}\n")),
        when(*site == Site::Proxy, "map $http_upgrade $upgrading { default upgrade; '' ''; }\n"),
        format!("log_not_found off; server_names_hash_max_size 4096; server {{ {listen} backlog=4096 reuseport; location / {{ {action} }}\n"),
        many(*site, Site::ManyRoutes, |number| format!("location /route{number}/ {{ alias {root}/; }}\n")),
        "}\n".into(),
        many(*site, Site::ManySites, |number| format!("server {{ {listen}; server_name site{number}.test; }}\n")),
        "}\n".into(),
    ]);
    Some(command("nginx", ["-p", work, "-e", "stderr", "-c", &config]))
}

fn h2o(launch: &Launch<'_>) -> Option<Command> {
    let Launch { site, port, root, work, home, upstream, workers, .. } = launch;
    let action = match site {
        Site::Password | Site::Store => return None,
        Site::Proxy => format!("proxy.reverse.url: 'http://127.0.0.1:{upstream}/', proxy.websocket: ON"),
        Site::Spa => format!("file.dir: {root}, file.file: {root}/index.html"),
        Site::Listing { .. } => format!("file.dir: {root}, file.dirlisting: ON"),
        _ => format!("file.dir: {root}"),
    };
    let tls = when(
        launch.tls,
        format!(
            ", ssl: {{certificate-file: {home}/cert.pem, key-file: {home}/key.pem, ocsp-update-interval: 0}}"
        ),
    );
    let config = launch.write(&[
        format!(
            "num-threads: {workers}\nmax-connections: 8192\ncrash-handler: /bin/true\nlimit-request-body: 0\n"
        ),
        when(nix::unistd::geteuid().is_root(), "user: nobody\n"),
        when(*site == Site::Logged, format!("access-log: {work}/log\n")),
        format!("listen: {{host: 127.0.0.1, port: {port}{tls}}}\nhosts:\n  localhost:\n    paths:\n"),
        many(*site, Site::ManyRoutes, |number| format!("      /route{number}: {{{action}}}\n")),
        format!("      /: {{{action}}}\n"),
        many(*site, Site::ManySites, |number| {
            format!("  site{number}.test: {{paths: {{/: {{{action}}}}}}}\n")
        }),
    ]);
    Some(command("h2o", ["-c", &config]))
}

fn lighttpd(launch: &Launch<'_>) -> Option<Command> {
    let Launch { site, port, root, work, home, upstream, workers, .. } = launch;
    let feature = match site {
        Site::Store => return None,
        Site::Proxy => format!(
            "server.modules += (\"mod_proxy\")\nproxy.server = (\"\" => ((\"host\" => \"127.0.0.1\", \"port\" => {upstream})))\n\
             proxy.header = (\"upgrade\" => \"enable\")\nserver.stream-response-body = 2\n"
        ),
        Site::Logged => {
            format!("server.modules += (\"mod_accesslog\")\naccesslog.filename = \"{work}/log\"\n")
        }
        Site::Spa => "server.error-handler-404 = \"/index.html\"\n".into(),
        Site::Listing { .. } => "dir-listing.activate = \"enable\"\nserver.max-connections = 4096\n".into(),
        Site::SmallCache => "server.stat-cache-engine = \"disable\"\n".into(),
        Site::Changing => "server.stat-cache-engine = \"inotify\"\n".into(),
        Site::Password => format!(
            "server.modules += (\"mod_auth\", \"mod_authn_file\")\nauth.backend = \"htpasswd\"\nauth.backend.htpasswd.userfile = \"{home}/users\"\n\
             auth.cache = (\"max-age\" => \"60\")\nauth.require = (\"/\" => (\"method\" => \"basic\", \"realm\" => \"r\", \"require\" => \"valid-user\"))\n"
        ),
        Site::ManySites => many(*site, *site, |number| {
            format!("$HTTP[\"host\"] == \"site{number}.test\" {{ server.document-root = \"{root}\" }}\n")
        }),
        Site::ManyRoutes => {
            let aliases = many(*site, *site, |number| format!("\"/route{number}/\" => \"{root}/\","));
            format!("server.modules += (\"mod_alias\")\nalias.url = ({aliases})\n")
        }
        _ => String::new(),
    };
    let config = launch.write(&[
        format!("server.document-root = \"{root}\"\nserver.bind = \"127.0.0.1\"\nserver.port = {port}\nserver.max-keep-alive-requests = 65535\n"),
        "server.max-fds = 16000\nmimetype.assign = (\".html\" => \"text/html\", \"\" => \"application/octet-stream\")\n".into(),
        when(*workers > 1, format!("server.max-worker = {workers}\n")),
        when(launch.tls, "server.modules += (\"mod_openssl\")\nssl.engine = \"enable\"\nssl.read-ahead = \"enable\"\n"),
        when(launch.tls, format!("ssl.pemfile = \"{home}/cert.pem\"\nssl.privkey = \"{home}/key.pem\"\n")),
        feature,
    ]);
    Some(command("lighttpd", ["-D", "-f", &config]))
}

fn caddy(launch: &Launch<'_>) -> Option<Command> {
    let Launch { site, port, root, work, .. } = launch;
    (matches!(site, Site::Files | Site::SlowDisk) && !launch.tls).then_some(())?;
    let config = launch.write(&[format!("{{\nadmin off\nauto_https off\n}}\nhttp://:{port} {{\nbind 127.0.0.1\nroot * {root}\nfile_server\n}}\n")]);
    let mut caddy = command("caddy", ["run", "--adapter", "caddyfile", "--config", &config]);
    caddy.env("XDG_DATA_HOME", work).env("XDG_CONFIG_HOME", work);
    Some(caddy)
}

fn haproxy(launch: &Launch<'_>) -> Option<Command> {
    let Launch { site, port, work, home, upstream, workers, .. } = launch;
    (*site == Site::Proxy).then_some(())?;
    let pem = ["cert", "key"].map(|half| std::fs::read(format!("{home}/{half}.pem")).unwrap()).concat();
    std::fs::write(format!("{work}/both.pem"), pem).unwrap();
    let tls = when(launch.tls, format!("ssl crt {work}/both.pem alpn h2,http/1.1"));
    let config = launch.write(&[
        format!("global\n nbthread {workers}\n maxconn 4000\n tune.bufsize 65536\ndefaults\n mode http\n http-reuse always\n"),
        " timeout client 30s\n timeout server 30s\n timeout connect 5s\n".into(),
        format!("listen app\n bind 127.0.0.1:{port} {tls}\n server one 127.0.0.1:{upstream}\n"),
    ]);
    Some(command("haproxy", ["-db", "-f", &config]))
}
