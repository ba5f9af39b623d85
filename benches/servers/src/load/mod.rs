//! Closed-loop load: each connection asks again as soon as it has been answered.
//!
//! The status and the length of every reply are checked, and the bytes of each connection's first, up to 1 MiB.

mod h1;
mod h2;
mod transport;

use std::error::Error;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use transport::Transport;

use crate::scenarios::{Ask, Manner, Scenario};
use crate::server::{Setting, pin};

pub type Fault = Box<dyn Error + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Plain,
    Tls,
    /// With TLS, and an eighth of the connections, each with 8 streams.
    H2,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        ["h1", "tls", "h2"][self as usize]
    }

    pub fn is_secure(self) -> bool {
        self != Self::Plain
    }
}

pub struct Outcome {
    pub time: Duration,
    pub latencies: Vec<Duration>,
}

/// A request that waits for its answer.
struct Flight<'a> {
    ask: &'a Ask,
    began: Instant,
    status: u16,
    length: usize,
    /// Only where the bytes are to be compared.
    body: Option<Vec<u8>>,
}

impl Flight<'_> {
    fn take(&mut self, bytes: &[u8]) {
        self.length += bytes.len();
        self.body.iter_mut().for_each(|body| body.extend(bytes));
    }
}

/// One connection's side of a protocol.
trait Codec<'a>: Send {
    fn send(&mut self, flight: Flight<'a>, out: &mut Vec<u8>);
    /// Adds the requests that `input` completes to `landed`.
    fn receive(&mut self, input: &[u8], out: &mut Vec<u8>, landed: &mut Vec<Flight<'a>>)
    -> Result<(), Fault>;
    /// The server has said that it will close.
    fn is_spent(&self) -> bool;
}

struct Connection<'a> {
    transport: Transport,
    codec: Box<dyn Codec<'a> + 'a>,
    in_flight: usize,
    is_new: bool,
}

/// What one server is asked.
pub struct Job<'a> {
    port: u16,
    scenario: &'a Scenario,
    protocol: Protocol,
    setting: &'a Setting<'a>,
    headers: Vec<(&'a str, String)>,
    /// Rounds go on through the list, so that no server is asked only for its beginning.
    position: AtomicUsize,
}

/// Open connections, with a group for each core of the load.
pub struct Load<'a>(Vec<Group<'a>>);

struct Group<'a> {
    job: &'a Job<'a>,
    core: usize,
    poll: Poll,
    connections: Vec<Connection<'a>>,
    /// Requests at a time on each.
    depth: usize,
}

impl Load<'_> {
    /// Goes on for `time` and for at least `least` requests, and then waits for the answers.
    pub fn run(&mut self, time: Duration, least: usize) -> Result<Outcome, Fault> {
        let began = Instant::now();
        let latencies = std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                self.0.iter_mut().map(|group| scope.spawn(move || group.drive(began + time, least))),
            );
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>, _>>()
        });
        Ok(Outcome { latencies: latencies?.concat(), time: began.elapsed() })
    }
}

impl<'a> Job<'a> {
    pub fn new(
        port: u16,
        scenario: &'a Scenario,
        protocol: Protocol,
        setting: &'a Setting<'a>,
    ) -> Result<Self, Fault> {
        let mut job =
            Self { port, scenario, protocol, setting, headers: scenario.headers.clone(), position: 0.into() };
        if scenario.manner == Manner::Conditional {
            job.headers.push((
                "if-none-match",
                h1::tag_of(Transport::open(&job, Protocol::Tls)?, &scenario.asks[0])?,
            ));
        }
        Ok(job)
    }

    /// Also gets past the handshakes, with a first request on each connection.
    pub fn open(&'a self) -> Result<Load<'a>, Fault> {
        let Scenario { manner, connections, .. } = *self.scenario;
        let (count, depth) = match (self.protocol, manner) {
            (Protocol::H2, _) => (connections.div_ceil(8), connections.min(8)),
            (_, Manner::Pipelined) => (connections, 16),
            _ => (connections, 1),
        };
        let group = |&core| {
            let poll = Poll::new()?;
            let connections = (0..count).map(|token| self.connect(&poll, token)).collect::<Result<_, _>>()?;
            Ok::<_, Fault>(Group { job: self, core, poll, connections, depth })
        };
        let mut load = Load(self.setting.cores.load.iter().map(group).collect::<Result<_, _>>()?);
        if !matches!(manner, Manner::Upload(_)) {
            load.run(Duration::ZERO, count * depth)?;
        }
        Ok(load)
    }

    fn connect(&'a self, poll: &Poll, token: usize) -> Result<Connection<'a>, Fault> {
        let mut transport = Transport::open(self, self.protocol)?;
        transport.register(poll, Token(token))?;
        let codec: Box<dyn Codec<'a>> = match self.protocol {
            Protocol::H2 => Box::new(h2::Codec::new(&self.headers, &mut transport.out)),
            _ => Box::new(h1::Codec::new(&self.headers, self.scenario.manner)),
        };
        Ok(Connection { transport, codec, in_flight: 0, is_new: true })
    }

    fn check(&self, Flight { ask, status, length, body, .. }: &Flight<'_>) -> Result<(), Fault> {
        let expected = ask.body.as_ref().map(|(_, range)| range.len()).or(self.scenario.size);
        let is_same = |((name, range), body): (&(String, std::ops::Range<usize>), &Vec<u8>)| {
            // The floor has no files.
            body.iter().all(|&byte| byte == b'x') && self.scenario.size.is_some()
                || std::fs::read(self.setting.tree.root().join(&name[1..]))
                    .is_ok_and(|file| file[range.clone()] == body[..])
        };
        match ask.statuses.contains(status)
            && expected.is_none_or(|expected| expected == *length)
            && ask.body.as_ref().zip(body.as_ref()).is_none_or(is_same)
        {
            true => Ok(()),
            false => Err(format!("{} got a wrong reply: {status}, with {length} bytes", ask.path).into()),
        }
    }
}

impl Group<'_> {
    fn drive(&mut self, deadline: Instant, least: usize) -> Result<Vec<Duration>, Fault> {
        let (Self { job, core, poll, connections, depth }, mut events) = (self, Events::with_capacity(256));
        let (Scenario { asks, manner, .. }, mut scratch) = (job.scenario, vec![0; 256 << 10]);
        let (mut due, mut latencies, mut landed, mut sent) =
            (Vec::from_iter(0..connections.len()), Vec::new(), Vec::new(), 0);
        pin(&[*core]);
        loop {
            for token in due.drain(..) {
                let Connection { transport, codec, in_flight, .. } = &mut connections[token];
                let is_open =
                    transport.exchange(&mut scratch, |input, out| codec.receive(input, out, &mut landed))?;
                let now = Instant::now();
                *in_flight -= landed.len();
                for flight in landed.drain(..) {
                    job.check(&flight)?;
                    latencies.push(now - flight.began);
                }
                if !is_open && *in_flight > 0 && !codec.is_spent() {
                    return Err("it closed a connection without an answer".into());
                } else if !is_open || (codec.is_spent() && *in_flight == 0) {
                    connections[token] = Connection { is_new: false, ..job.connect(poll, token)? };
                }
                let Connection { transport, codec, in_flight, is_new } = &mut connections[token];
                let has_room = !codec.is_spent() && (*in_flight == 0 || job.protocol == Protocol::H2);
                while has_room && *in_flight < *depth && (now < deadline || sent < least) {
                    let ask = &asks[job.position.fetch_add(1, Relaxed) % asks.len()];
                    let is_small = ask.body.as_ref().is_some_and(|(_, range)| range.len() <= 1 << 20);
                    let body = (std::mem::take(is_new) && is_small).then(Vec::new);
                    codec.send(Flight { ask, began: now, status: 0, length: 0, body }, &mut transport.out);
                    transport.filler += if let Manner::Upload(size) = manner { *size } else { 0 };
                    (*in_flight, sent) = (*in_flight + 1, sent + 1);
                }
                transport.flush()?;
            }
            if connections.iter().all(|connection| connection.in_flight == 0) {
                return Ok(latencies);
            }
            poll.poll(&mut events, Some(Duration::from_secs(30)))?;
            due.extend(events.iter().map(|event| event.token().0));
            if due.is_empty() {
                return Err("it stopped answering".into());
            }
        }
    }
}
