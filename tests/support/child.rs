//! A program under test, whose output can be waited for.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{PATIENCE, eventually};

/// It is killed when dropped.
pub struct Running {
    pub child: Child,
    lines: mpsc::Receiver<String>,
    /// Standard output and standard error, as far as they have been waited for.
    pub said: Vec<String>,
}

impl Running {
    pub fn start(command: Command) -> Self {
        Self::start_with_input(command, Stdio::piped())
    }

    pub fn start_with_input(mut command: Command, input: Stdio) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command.stdin(input).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines, said: Vec::new() }
    }

    /// The next line that contains `text`.
    #[track_caller]
    pub fn says(&mut self, text: &str) -> String {
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            self.said.push(line.clone());
            if line.contains(text) {
                return line;
            }
        }
        panic!("it never said {text:?}, only {:#?}", self.said);
    }

    /// The addresses of the URLs in the next line that contains `text`.
    #[track_caller]
    pub fn addresses(&mut self, text: &str) -> Vec<SocketAddr> {
        self.says(text)
            .split("://")
            .skip(1)
            .map(|url| url.split('/').next().unwrap().parse().unwrap())
            .collect()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// Waits for its end, and takes in the rest of what it said.
    #[track_caller]
    pub fn ends(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().is_some());
        self.said.extend(self.lines.iter());
        self.child.wait().unwrap()
    }

    pub fn memory_kib(&self, name: &str) -> usize {
        memory_kib(self.child.id(), name)
    }

    pub fn descriptors(&self) -> usize {
        super::descriptors(self.child.id())
    }

    /// Of the threads that it has now.
    pub fn cpu_time(&self) -> Duration {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let stats =
            threads.filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
        stats.filter_map(|stat| stat.split(' ').next()?.parse().ok()).map(Duration::from_nanos).sum()
    }
}

/// A figure from a process's `/proc` status, such as `VmRSS`.
pub fn memory_kib(process: u32, name: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status
        .lines()
        .find(|line| line.starts_with(name))
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
