//! The same small programs on each library, for `../library.rs` to time: `contenders WHO TASK ARGUMENT`.
//!
//! A server prints its address. Any other program prints a line when it is ready, waits for one, and
//! prints how many operations it did.

mod load;
mod on_compio;
mod on_ringloop;
mod on_tokio;

use std::time::Duration;

/// Files, connections or requests at a time.
const WIDTH: usize = 64;
const READS_EACH: usize = 2000;
const FETCHES_EACH: usize = 2000;
const TIMERS: usize = 1_000_000;
const HELLO: &str = "Hello, world\n";
const ANY_PORT: &str = "127.0.0.1:0";

/// From 1 to 100 ms, in no order.
fn delay(timer: usize) -> Duration {
    Duration::from_millis(1 + (timer * 37 % 100) as u64)
}

fn timed(work: impl FnOnce() -> usize) {
    let wait = || std::io::stdin().read_line(&mut String::new()).unwrap();
    println!("ready");
    wait();
    println!("{}", work());
    wait();
}

fn main() {
    let [_, who, task, argument] = Vec::from_iter(std::env::args()).try_into().expect("WHO TASK ARGUMENT");
    match (&*who, &*task) {
        ("load", _) => timed(|| load::run(&task, &argument)),
        ("ringloop", "read") => timed(|| on_ringloop::read(&argument)),
        ("ringloop", "timers") => timed(on_ringloop::timers),
        ("ringloop", "fetch") => timed(|| on_ringloop::fetch(&argument)),
        ("ringloop", "hello") => on_ringloop::hello(),
        ("ringloop", "echo") => on_ringloop::echo(),
        ("ringloop" | "unguarded", "files") => on_ringloop::files(&argument, who == "ringloop"),
        ("tokio", "read") => timed(|| on_tokio::run(on_tokio::read(&argument))),
        ("tokio", "timers") => timed(|| on_tokio::run(on_tokio::timers())),
        ("tokio", "echo") => on_tokio::run(on_tokio::echo()),
        ("hyper", "fetch") => timed(|| on_tokio::run(on_tokio::fetch(&argument))),
        ("hyper" | "hyper-flush", "hello") => on_tokio::run(on_tokio::hello(who != "hyper")),
        ("compio", "read") => timed(|| on_compio::run(on_compio::read(&argument))),
        ("compio", "echo") => on_compio::run(on_compio::echo()),
        _ => panic!("{who} has no task {task}"),
    }
}
