//! How long a start and a reload take, with a thousand sites, until a request shows the result.
//! The CPU includes those requests, so the rate, which is one over the time, is the better figure.

use std::io::Write;
use std::time::{Duration, Instant};

use crate::load::Outcome;
use crate::peers::Peer;
use crate::report::Figures;
use crate::server::{Launch, Server, Setting};

pub type Step = fn(&Peer, &Setting<'_>) -> Option<Figures>;

pub const STEPS: [(&str, Step); 2] = [("start", start), ("reload", reload)];

pub fn measure(rounds: usize, peers: &[&Peer], setting: &Setting<'_>, step: Step) -> Vec<Figures> {
    let mut all = vec![Vec::new(); peers.len()];
    for _ in 0..rounds {
        peers.iter().zip(&mut all).for_each(|(peer, rounds)| rounds.extend(step(peer, setting)));
    }
    all.into_iter().filter(|rounds| !rounds.is_empty()).map(Figures::median).collect()
}

fn await_reply(server: &Server, began: Instant, cpu_before: Duration, text: &str) -> Option<Figures> {
    let ask = || {
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", server.port))?;
        socket.write_all(b"GET /1024.bin HTTP/1.0\r\nHost: site999.test\r\n\r\n")?;
        let mut reply = Vec::new();
        std::io::Read::read_to_end(&mut socket, &mut reply).map(|_| reply)
    };
    while !ask().is_ok_and(|reply| String::from_utf8_lossy(&reply).contains(text)) {
        if began.elapsed().as_secs() > 20 {
            eprintln!("  {} is left out: it never said {text:?}", server.name);
            return None;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let outcome = Outcome { time: began.elapsed(), latencies: vec![began.elapsed()] };
    Some(Figures::new(
        server.name,
        server.cpu_time().saturating_sub(cpu_before),
        outcome,
        server.memory_bytes(),
    ))
}

fn start(peer: &Peer, setting: &Setting<'_>) -> Option<Figures> {
    let launch = Launch::new(setting, peer.name);
    let (command, began) = ((peer.command)(&launch)?, Instant::now());
    await_reply(
        &Server::launch(peer.name, command, &launch, &setting.cores.servers)?,
        began,
        Duration::ZERO,
        "200 OK",
    )
}

fn reload(peer: &Peer, setting: &Setting<'_>) -> Option<Figures> {
    let (signal, launch) = (peer.reload?, Launch::new(setting, peer.name));
    let server = Server::launch(peer.name, (peer.command)(&launch)?, &launch, &setting.cores.servers)?;
    await_reply(&server, Instant::now(), Duration::ZERO, "200 OK")?;
    (peer.command)(&Launch { root: format!("{}/next", launch.home), ..launch });
    let (began, cpu_before) = (Instant::now(), server.cpu_time());
    nix::sys::signal::kill(server.pid(), signal).unwrap();
    await_reply(&server, began, cpu_before, "the next release")
}
