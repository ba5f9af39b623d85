//! The command line, and the files that are generated from its definition.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, ValueHint};
use clap_complete::Shell;

use crate::config::{At, Host, Listen, LogTarget, Upstream, Workers};
use crate::features::access_log::LogFormat;
use crate::features::dir::DirKeys;
use crate::features::local::LocalHosts;
use crate::features::proxy::ProxyKeys;
use crate::plan::Config;
use crate::route::RouteKeys;
use crate::site::SiteKeys;

/// A web server on io_uring whose event loops never block
#[derive(Parser)]
#[command(name = "ringloop", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a directory, and show its requests
    Serve(Serve),
    /// Run with a config file, in the foreground
    Run(ConfigFile),
    /// Check a config file, and the directories and files that it names
    Check(ConfigFile),
    /// Have the running server take up its config file again, and wait for the result
    Reload(ConfigFile),
    /// Show what the running server is doing
    Status {
        #[command(flatten)]
        file: ConfigFile,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show which site, route, file and headers a URL gets, or why it gets none
    Explain {
        #[command(flatten)]
        file: ConfigFile,
        /// A URL, or only a path
        url: String,
        /// A request header, such as "Accept-Encoding: br"
        #[arg(short = 'H', long = "header", value_name = "HEADER")]
        headers: Vec<String>,
    },
    /// Check this machine's kernel and limits, and say how to fix what is wrong
    Doctor,
    /// Print the manual page, shell completions, or the JSON Schema of the config
    Generate {
        /// What to print
        what: Generated,
    },
}

#[derive(Args)]
pub struct ConfigFile {
    /// The config file
    #[arg(short, long, value_name = "FILE", default_value = "/etc/ringloop/ringloop.toml", value_hint = ValueHint::FilePath)]
    pub config: PathBuf,
}

#[derive(Args)]
pub struct Serve {
    /// The directory
    #[arg(default_value = ".", value_hint = ValueHint::DirPath)]
    dir: PathBuf,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: Listen,
    /// A name to answer to, besides localhost and IP addresses; may be repeated. On a loopback address, or
    /// once one is given, other names are refused
    #[arg(long, value_name = "NAME")]
    host: Vec<Host>,
    /// How many event loops to run [default: one for each CPU]
    #[arg(long, value_name = "N")]
    workers: Option<Workers>,
    /// Answer page requests for paths that do not exist with /index.html
    #[arg(long)]
    spa: bool,
    /// List directories that have no index.html
    #[arg(long)]
    list: bool,
    /// Pass the requests below PREFIX on to a server, as in /api=http://127.0.0.1:3000; may be repeated
    #[arg(long, value_name = "PREFIX=URL", value_parser = proxy_route)]
    proxy: Vec<(String, Upstream)>,
}

fn proxy_route(text: &str) -> Result<(String, Upstream), String> {
    let (prefix, url) = text.split_once('=').ok_or("write it as in /api=http://127.0.0.1:3000")?;
    Ok((prefix.into(), url.parse()?))
}

impl Serve {
    pub fn into_config(self) -> Config {
        let dir = DirKeys {
            dir: Some(At::nowhere(self.dir)),
            spa: self.spa,
            list: self.list,
            ..DirKeys::default()
        };
        let mut route =
            BTreeMap::from([(At::nowhere("/".into()), Box::new(RouteKeys { dir, ..RouteKeys::default() }))]);
        for (prefix, _) in &self.proxy {
            let upstreams = self.proxy.iter().filter(|other| other.0 == *prefix).map(|other| other.1.clone());
            let proxy = ProxyKeys {
                proxy: Some(At::nowhere(upstreams.collect())),
                strip_prefix: Some(false),
                ..ProxyKeys::default()
            };
            route.insert(At::nowhere(prefix.clone()), Box::new(RouteKeys { proxy, ..RouteKeys::default() }));
        }
        let is_loopback = self.listen.0.ip().is_some_and(|ip| ip.is_loopback());
        let site = SiteKeys {
            listen: [self.listen].into_iter().collect(),
            local_hosts: (is_loopback || !self.host.is_empty()).then_some(LocalHosts(self.host)),
            route,
            ..SiteKeys::default()
        };
        Config {
            workers: self.workers,
            access_log: Some(At::nowhere(LogTarget::Stdout)),
            access_log_format: LogFormat::Short,
            site: vec![At::nowhere(site)],
            ..Config::default()
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Generated {
    Man,
    Bash,
    Fish,
    Zsh,
    Schema,
}

impl Generated {
    pub fn write(self, out: &mut dyn Write) -> io::Result<()> {
        let completions = |shell| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ringloop", &mut script);
            script
        };
        match self {
            Self::Man => write_manual(out),
            Self::Bash => out.write_all(&completions(Shell::Bash)),
            Self::Fish => out.write_all(&completions(Shell::Fish)),
            Self::Zsh => out.write_all(&completions(Shell::Zsh)),
            Self::Schema => writeln!(out, "{:#}", schemars::schema_for!(Config).as_value()),
        }
    }
}

/// One page for all the commands.
fn write_manual(out: &mut dyn Write) -> io::Result<()> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let page = clap_mangen::Man::new(cli.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    for command in cli.get_subcommands_mut() {
        let help = command.render_long_help().to_string().replace('\\', "\\e").replace('-', "\\-");
        writeln!(out, ".SS {}\n.nf\n{help}.fi", command.get_name())?;
    }
    writeln!(
        out,
        ".SH SIGNALS\nSIGHUP reloads, SIGUSR1 reopens the access log, and SIGTERM or SIGINT stops."
    )?;
    writeln!(
        out,
        ".SH FILES\n/etc/ringloop/ringloop.toml, described in /usr/share/doc/ringloop/configuration.md"
    )
}
