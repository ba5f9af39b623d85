//! Starts a server on its cores, and reads what it costs.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, killpg};
use nix::time::ClockId;
use nix::unistd::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::peers::Peer;
use crate::scenarios::Site;
use crate::tree::Tree;

pub struct Cores {
    pub servers: Vec<usize>,
    pub load: Vec<usize>,
}

impl Cores {
    fn allowed() -> Vec<usize> {
        let set = sched_getaffinity(Pid::this()).unwrap();
        (0..CpuSet::count()).filter(|&core| set.is_set(core).unwrap()).collect()
    }

    /// Up to half the cores. With only two, two workers share them with the load.
    pub fn sweep() -> Vec<usize> {
        let most = (Self::allowed().len() / 2).max(2);
        (0..).map(|power| 1 << power).take_while(|&workers| workers < most).chain([most]).collect()
    }

    pub fn for_workers(workers: usize) -> Self {
        let all = Self::allowed();
        assert!(all.len() >= 2, "this needs two cores");
        Self {
            servers: all[..workers].into(),
            load: all.iter().rev().take(workers.min(all.len() / 2)).copied().collect(),
        }
    }
}

/// Keeps this thread, and what it starts, to `cores`.
pub fn pin(cores: &[usize]) {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core).unwrap());
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
}

/// What is the same for all the servers of a row.
pub struct Setting<'a> {
    pub tree: &'a Tree,
    pub program: &'a Path,
    pub site: Site,
    pub tls: bool,
    pub cores: Cores,
}

/// What goes into one server's configuration.
pub struct Launch<'a> {
    pub site: Site,
    pub tls: bool,
    pub port: u16,
    pub upstream: u16,
    pub workers: usize,
    pub root: String,
    pub home: String,
    /// A directory of its own.
    pub work: String,
    pub program: &'a Path,
    pub page_bytes: usize,
}

impl<'a> Launch<'a> {
    pub fn new(setting: &Setting<'a>, name: &str) -> Self {
        let (&Setting { tree, program, site, tls, .. }, port) = (setting, free_port());
        let [root, home, work] =
            ["www", "", &format!("{name}-{port}")].map(|name| tree.path(name).display().to_string());
        std::fs::create_dir_all(format!("{work}/store")).unwrap();
        // A peer that is started as root goes on as nobody.
        let _not_root = std::os::unix::fs::chown(format!("{work}/store"), Some(65534), None);
        Self {
            site,
            tls,
            port,
            upstream: 0,
            workers: setting.cores.servers.len(),
            root,
            home,
            work,
            program,
            page_bytes: tree.page_bytes,
        }
    }

    /// Gives the path of the configuration.
    pub fn write(&self, parts: &[String]) -> String {
        let path = format!("{}/config", self.work);
        std::fs::write(&path, parts.concat()).unwrap();
        path
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// It is killed, with its workers, when dropped.
pub struct Server {
    pub name: &'static str,
    pub port: u16,
    child: Child,
    work: Option<String>,
}

impl Server {
    /// `None` if it is not installed, or lacks the feature.
    pub fn start(peer: &Peer, setting: &Setting<'_>, upstream: Option<&Self>) -> Option<Self> {
        let launch = Launch {
            upstream: upstream.map_or(0, |upstream| upstream.port),
            ..Launch::new(setting, peer.name)
        };
        Self::launch(peer.name, (peer.command)(&launch)?, &launch, &setting.cores.servers)
    }

    pub fn launch(
        name: &'static str,
        mut command: Command,
        launch: &Launch<'_>,
        cores: &[usize],
    ) -> Option<Self> {
        let said = format!("{}/said", launch.work);
        command.stdout(Stdio::null()).stderr(std::fs::File::create(&said).unwrap());
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default()));
        let child =
            spawn(command, cores).inspect_err(|error| eprintln!("  {name} is left out: {error}")).ok()?;
        let mut server = Self { name, port: launch.port, child, work: Some(launch.work.clone()) };
        if !server.comes_up() {
            eprintln!("  {name} is left out: {}", std::fs::read_to_string(said).unwrap().trim());
            return None;
        }
        Some(server)
    }

    pub fn floor(size: usize, cores: &[usize]) -> Self {
        let (port, mut command) = (free_port(), Command::new(std::env::current_exe().unwrap()));
        command.arg("--floor").args([port.into(), size, cores.len()].map(|number| number.to_string()));
        let mut floor = Self { name: "floor", port, child: spawn(command, cores).unwrap(), work: None };
        assert!(floor.comes_up(), "the floor responder needs io_uring");
        floor
    }

    fn comes_up(&mut self) -> bool {
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(20) && self.child.try_wait().unwrap().is_none() {
            if TcpStream::connect(("127.0.0.1", self.port)).is_ok() {
                return true;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        false
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    fn processes(&self) -> impl Iterator<Item = Pid> {
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).unwrap_or_default();
        let children =
            Vec::from_iter(children.split_whitespace().map(|child| Pid::from_raw(child.parse().unwrap())));
        children.into_iter().chain([self.pid()])
    }

    /// Of every thread, the kernel's io_uring workers too.
    pub fn cpu_time(&self) -> Duration {
        self.processes()
            .filter_map(|process| ClockId::pid_cpu_clock_id(process).ok()?.now().ok())
            .map(Duration::from)
            .sum()
    }

    /// Pages that processes share count once.
    pub fn memory_bytes(&self) -> f64 {
        let kib = |process| {
            let summary = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).ok()?;
            summary.split_whitespace().skip_while(|&word| word != "Pss:").nth(1)?.parse::<f64>().ok()
        };
        self.processes().filter_map(kib).sum::<f64>() * 1024.0
    }
}

/// The process groups of the servers that run.
static RUNNING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// On a signal to stop, ends the servers, which a terminal's does not reach, and removes `scratch`.
pub fn clean_up_on_signal(scratch: PathBuf) {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).unwrap();
    std::thread::spawn(move || {
        signals.forever().next();
        let running = RUNNING.lock().unwrap();
        running.iter().for_each(|&group| _ = killpg(group, Signal::SIGKILL));
        let _ = nix::mount::umount2(&scratch.join("www/slow"), nix::mount::MntFlags::MNT_DETACH);
        let _ = std::fs::remove_dir_all(scratch);
        std::process::exit(1);
    });
}

fn spawn(mut command: Command, cores: &[usize]) -> std::io::Result<Child> {
    let pinned = || {
        pin(cores);
        let mut running = RUNNING.lock().unwrap();
        command.process_group(0).spawn().inspect(|child| running.push(Pid::from_raw(child.id() as i32)))
    };
    std::thread::scope(|scope| scope.spawn(pinned).join().unwrap())
}

impl Drop for Server {
    fn drop(&mut self) {
        RUNNING.lock().unwrap().retain(|&group| group != self.pid());
        let _ = (
            killpg(self.pid(), Signal::SIGKILL),
            self.child.wait(),
            self.work.as_ref().map(std::fs::remove_dir_all),
        );
    }
}
