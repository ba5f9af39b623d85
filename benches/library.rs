//! The library beside Node, tokio, hyper and compio, in CPU time per operation.
//!
//! `cargo bench [-- NAME...]`. The programs are in `contenders/`, a package of its own, so that the
//! peers' crates are no dependency of ringloop. Rounds are interleaved, and the median counts. All traffic
//! stays on loopback. It needs two CPUs and an otherwise idle machine, and skips Node if that is missing.
#![expect(clippy::disallowed_methods, reason = "no loop runs here")]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const CONTENDERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/contenders");
const ROUNDS: usize = 5;

enum Shape {
    /// The program does the work and prints how many operations that was.
    Alone,
    /// The program serves, and this load is sent to it.
    Server(&'static str),
    /// The program asks ringloop's hello server.
    Client,
}

/// A name, the contenders' task, how it is run, and who runs it. The first is the one compared.
const WORKLOADS: [(&str, &str, Shape, &[&str]); 7] = [
    ("read_file", "read", Shape::Alone, &["ringloop", "node", "tokio", "compio"]),
    ("timers", "timers", Shape::Alone, &["ringloop", "node", "tokio"]),
    ("hello", "hello", Shape::Server("get"), &["ringloop", "node", "hyper"]),
    ("hello-pipelined", "hello", Shape::Server("get-16"), &["ringloop", "node", "hyper", "hyper-flush"]),
    ("client", "fetch", Shape::Client, &["ringloop", "hyper"]),
    ("echo", "echo", Shape::Server("echo"), &["ringloop", "tokio", "compio"]),
    ("guard", "files", Shape::Server("get-16"), &["ringloop", "unguarded"]),
];

struct Program(Child);

impl Program {
    /// On the first CPU that we may use, on the second, or on any.
    fn start(who: &str, arguments: &[&str], cpu: Option<usize>) -> Self {
        let (this_thread, mut one) = (Pid::from_raw(0), CpuSet::new());
        let all = sched_getaffinity(this_thread).unwrap();
        let allowed = Vec::from_iter((0..CpuSet::count()).filter(|&cpu| all.is_set(cpu).unwrap()));
        one.set(*allowed.get(cpu.unwrap_or(0)).expect("two CPUs")).unwrap();
        sched_setaffinity(this_thread, if cpu.is_some() { &one } else { &all }).unwrap();
        let mut command = Command::new(if who == "node" {
            "node".into()
        } else {
            format!("{CONTENDERS}/target/release/contenders")
        });
        command.arg(if who == "node" { format!("{CONTENDERS}/node.js") } else { who.into() });
        let child = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        sched_setaffinity(this_thread, &all).unwrap();
        Self(child)
    }

    fn line(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().expect("the program failed").unwrap()
    }

    /// Of all its threads, the kernel's workers too.
    fn cpu_micros(&self) -> f64 {
        let clock = nix::time::ClockId::pid_cpu_clock_id(Pid::from_raw(self.0.id() as i32)).unwrap();
        std::time::Duration::from(clock.now().unwrap()).as_secs_f64() * 1e6
    }

    /// It says when it is ready, so that its start-up does not count, and then waits for a line.
    fn work(mut self) -> (Self, f64, f64) {
        self.line();
        let before = self.cpu_micros();
        std::io::Write::write_all(self.0.stdin.as_mut().unwrap(), b"go\n").unwrap();
        let operations: f64 = self.line().parse().unwrap();
        let spent = self.cpu_micros() - before;
        (self, spent, operations)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn measure(who: &str, task: &str, shape: &Shape, directory: &str) -> f64 {
    let own_cost = |program: Program| {
        let (_, spent, operations) = program.work();
        spent / operations
    };
    match shape {
        Shape::Alone => own_cost(Program::start(who, &[task, directory], None)),
        Shape::Client => {
            let mut server = Program::start("ringloop", &["hello", directory], Some(1));
            own_cost(Program::start(who, &[task, &server.line()], Some(0)))
        }
        Shape::Server(load) => {
            let mut server = Program::start(who, &[task, directory], Some(0));
            let address = server.line();
            let send_load = || Program::start("load", &[load, &address], Some(1)).work().2;
            send_load();
            let (before, operations) = (server.cpu_micros(), send_load());
            (server.cpu_micros() - before) / operations
        }
    }
}

fn main() {
    let built = Command::new(env!("CARGO"))
        .args(["build", "--release", "--target-dir", "target"])
        .current_dir(CONTENDERS)
        .status();
    assert!(built.unwrap().success());
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    (0..64)
        .for_each(|number| std::fs::write(directory.path().join(number.to_string()), [b'x'; 1024]).unwrap());
    let has_node = Command::new("node").arg("--version").output().is_ok();
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));

    println!("{:16} {:12} {:>8} {:>12}", "workload", "program", "CPU, us", "to ringloop");
    for (name, task, shape, field) in
        WORKLOADS.iter().filter(|workload| chosen.is_empty() || chosen.contains(&workload.0.into()))
    {
        let mut costs = Vec::from_iter(
            field.iter().filter(|&&who| has_node || who != "node").map(|who| (who, Vec::new())),
        );
        for _ in 0..ROUNDS {
            costs.iter_mut().for_each(|(who, costs)| {
                costs.push(measure(who, task, shape, directory.path().to_str().unwrap()))
            });
        }
        costs.iter_mut().for_each(|(_, costs)| costs.sort_by(f64::total_cmp));
        for (who, rounds) in &costs {
            println!(
                "{name:16} {who:12} {:8.3} {:11.2}x",
                rounds[ROUNDS / 2],
                rounds[ROUNDS / 2] / costs[0].1[ROUNDS / 2]
            );
        }
    }
}
