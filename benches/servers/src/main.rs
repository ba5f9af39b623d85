//! ringloop beside the web servers that are installed: `cargo compare [NAME...]`.
//!
//! Servers and load run on separate cores, rounds are interleaved, and the median counts. Every reply is checked,
//! and all traffic stays on loopback. As root, it moves to a network of its own, and includes the slow disk.

mod lifecycle;
mod load;
mod peers;
mod report;
mod scenarios;
mod server;
mod slow_disk;
mod sys;
mod tree;

use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::Parser;
use load::{Fault, Job, Protocol};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use report::{Figures, Row};
use scenarios::{Scenario, Site};
use server::{Cores, Server, Setting};
use tree::Tree;

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[derive(Parser)]
#[command(bin_name = "cargo compare")]
struct Options {
    /// Only the rows whose names start so, such as `404`, `1k/h2` or `workers`
    names: Vec<String>,
    /// How often each server is measured
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// The length of a round
    #[arg(long, default_value_t = 0.7)]
    seconds: f64,
    /// Where to write the chart
    #[arg(long, default_value = "target/compare.svg")]
    chart: PathBuf,
    /// A ringloop program to measure, in place of a fresh build
    #[arg(long)]
    program: Option<PathBuf>,
    /// Leave out the servers whose names start so
    #[arg(long)]
    without: Vec<String>,
}

impl Options {
    fn peers(&self) -> Vec<&'static peers::Peer> {
        peers::ALL
            .iter()
            .filter(|peer| !self.without.iter().any(|name| peer.name.starts_with(name)))
            .collect()
    }

    fn wants(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|wanted| name.starts_with(wanted))
    }
}

fn main() {
    match &*Vec::from_iter(std::env::args().skip(1).take(4)) {
        [role, port, size, workers] if role == "--floor" => {
            sys::floor(port.parse().unwrap(), size.parse().unwrap(), workers.parse().unwrap())
        }
        [role, port, root, workers] if role == "--library" => {
            peers::library(port, root, workers.parse().unwrap())
        }
        _ => compare(&Options::parse()),
    }
}

fn compare(options: &Options) {
    let program = options.program.clone().unwrap_or_else(|| {
        let built = Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--release", "--target-dir", "target"])
            .current_dir(PROJECT)
            .status();
        assert!(built.unwrap().success());
        format!("{PROJECT}/target/release/ringloop").into()
    });
    isolate();
    let (_, files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, files, files).unwrap();
    let (tree, mut rows) = (Tree::new(), Vec::new());
    server::clean_up_on_signal(tree.path(""));
    let setting = |site, protocol: Protocol, workers| Setting {
        tree: &tree,
        program: &program,
        site,
        tls: protocol.is_secure(),
        cores: Cores::for_workers(workers),
    };
    let mut add = |name: String, measure: &dyn Fn() -> Vec<Figures>| {
        if options.wants(&name) {
            eprintln!("{name}");
            rows.push(Row { name, figures: measure() });
        }
    };
    let all = scenarios::all(&tree);
    for scenario in
        all.iter().filter(|scenario| scenario.site != Site::SlowDisk || nix::unistd::geteuid().is_root())
    {
        for &protocol in scenario.protocols {
            add(format!("{}/{}", scenario.name, protocol.name()), &|| {
                measure(options, scenario, protocol, &setting(scenario.site, protocol, 1))
            });
        }
    }
    for workers in Cores::sweep() {
        add(format!("workers/{workers}"), &|| {
            measure(options, &all[0], Protocol::Plain, &setting(Site::Files, Protocol::Plain, workers))
        });
    }
    for (name, time) in lifecycle::STEPS {
        add(name.into(), &|| {
            lifecycle::measure(
                options.rounds.get(),
                &options.peers(),
                &setting(Site::ManySites, Protocol::Plain, 1),
                time,
            )
        });
    }
    print!("{}", report::tables(&rows));
    std::fs::write(&options.chart, report::chart(&rows)).unwrap();
    eprintln!("the chart is in {}", options.chart.display());
}

/// Some systems default to BBR, whose pacing timers cost more on loopback than serving does.
fn isolate() {
    const SET_UP: &str = "ip link set lo up && ip route replace local 127.0.0.1 dev lo table local congctl cubic && exec \"$0\" \"$@\"";
    let unshare = || {
        let mut command = Command::new("unshare");
        command.env("COMPARE_ISOLATED", "1").args(["--net", "--mount", "sh", "-c", SET_UP]);
        command
    };
    if std::env::var_os("COMPARE_ISOLATED").is_none()
        && unshare().arg("true").output().is_ok_and(|tried| tried.status.success())
    {
        panic!(
            "{}",
            unshare().arg(std::env::current_exe().unwrap()).args(std::env::args_os().skip(1)).exec()
        );
    }
}

fn measure(
    options: &Options,
    scenario: &Scenario,
    protocol: Protocol,
    setting: &Setting<'_>,
) -> Vec<Figures> {
    let _mount =
        (scenario.site == Site::SlowDisk).then(|| slow_disk::mount(&setting.tree.root().join("slow")));
    let upstream = (scenario.site == Site::Proxy)
        .then(|| Server::floor(scenario.size.unwrap_or(0), &setting.cores.load));
    let mut servers = Vec::from_iter(
        options.peers().iter().filter_map(|peer| Server::start(peer, setting, upstream.as_ref())),
    );
    let has_floor = scenario.site == Site::Files && protocol == Protocol::Plain;
    servers
        .extend(scenario.size.filter(|_| has_floor).map(|size| Server::floor(size, &setting.cores.servers)));

    let round = |server: &Server, job: &Job<'_>, time: Duration, least| {
        let (mut load, over) = (job.open()?, AtomicBool::new(false));
        std::thread::scope(|scope| {
            let disturbance = scope.spawn(|| match scenario.site {
                Site::Changing | Site::Listing { changing: true } => {
                    setting.tree.keep_changing(&setting.cores.load, &over).map_err(Fault::from)
                }
                Site::SlowDisk => Job::new(server.port, &scenarios::slow_readers(), protocol, setting)?
                    .open()?
                    .run(time, 1)
                    .map(drop),
                _ => Ok(()),
            });
            let (before, outcome) = (server.cpu_time(), load.run(time, least));
            let spent = server.cpu_time().saturating_sub(before);
            over.store(true, Relaxed);
            disturbance.join().unwrap()?;
            outcome.map(|outcome| Figures::new(server.name, spent, outcome, server.memory_bytes()))
        })
    };
    let time = Duration::from_secs_f64(options.seconds);
    // Each file is seen a few times, so that caches are as they would be.
    let warm = |server: &Server| {
        let job = Job::new(server.port, scenario, protocol, setting)?;
        round(server, &job, time / 4, 2 * scenario.asks.len() - 1).map(|_| job)
    };
    let explain = |server: &Server, fault: &Fault| eprintln!("  {} is left out: {fault}", server.name);
    let mut field = Vec::from_iter(servers.iter().filter_map(|server| {
        Some((server, warm(server).inspect_err(|fault| explain(server, fault)).ok()?, Vec::new()))
    }));
    for _ in 0..options.rounds.get() {
        field.retain_mut(|(server, job, rounds)| {
            round(server, job, time, 1)
                .map(|figures| rounds.push(figures))
                .inspect_err(|fault| explain(server, fault))
                .is_ok()
        });
    }
    field.into_iter().map(|(_, _, rounds)| Figures::median(rounds)).collect()
}
