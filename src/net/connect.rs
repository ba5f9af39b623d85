//! Name look-up, and outgoing connections.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket, Type};

use super::link::Link;
use super::stream::Stream;
use crate::error::{context, is_cancelled};
use crate::reactor::{Attempt, Callback, Loop, OpId, Stored};
use crate::sys::{Fd, Op};

/// How long an address that does not answer is given, if there are others to try.
const PATIENCE: Duration = Duration::from_secs(2);

/// Looks up `host:port` with the system's resolver, off the loop.
#[track_caller]
#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
pub fn resolve(lp: &mut Loop, name: &str, done: impl Callback<io::Result<Vec<SocketAddr>>>) -> OpId {
    let name = name.to_owned();
    let look_up = move || {
        name.to_socket_addrs()
            .map(Vec::from_iter)
            .map_err(|error| context(error, format_args!("cannot find {name}")))
    };
    lp.offload_in(&lp.resolving_lane(), look_up, |lp, found| done(lp, found.flatten()))
}

/// Connects to `host:port` or to `unix:PATH`. A name's addresses are tried in turn, and `timeout` is for
/// all of that.
#[track_caller]
pub fn connect(
    lp: &mut Loop,
    target: &str,
    timeout: Duration,
    done: impl Callback<io::Result<Stream>>,
) -> OpId {
    let name = target.to_owned();
    let done = move |lp: &mut Loop, stream: io::Result<Stream>| {
        done(lp, stream.map_err(|error| context(error, format_args!("cannot connect to {name}"))));
    };
    let literal = match target.strip_prefix("unix:") {
        Some(path) => Some(SockAddr::unix(path)),
        None => target.parse::<SocketAddr>().ok().map(|address| Ok(address.into())),
    };
    let (attempt, id) = Attempt::begin(lp, timeout, Stored::new(done));
    let (this, deadline) = (Rc::clone(&attempt), Instant::now().checked_add(timeout));
    let dial = move |lp: &mut Loop, addresses: io::Result<Vec<SockAddr>>| match addresses {
        Ok(addresses) => Dial { attempt, addresses: addresses.into_iter(), deadline }
            .next(lp, io::ErrorKind::NotFound.into()),
        Err(error) => attempt.end(lp, Err(error)),
    };
    match literal {
        Some(address) => lp.defer(|lp| dial(lp, address.map(|address| vec![address]))),
        None => this.await_step(resolve(lp, target, |lp, found| {
            dial(lp, found.map(|found| found.into_iter().map(SockAddr::from).collect()));
        })),
    }
    id
}

struct Dial {
    attempt: Rc<Attempt<Stream>>,
    addresses: std::vec::IntoIter<SockAddr>,
    deadline: Option<Instant>,
}

impl Dial {
    fn next(mut self, lp: &mut Loop, last_error: io::Error) {
        let Some(address) = self.addresses.next().filter(|_| !self.attempt.has_ended()) else {
            return self.attempt.end(lp, Err(last_error));
        };
        let socket = match socket_for(&address) {
            Ok(socket) => socket,
            Err(error) => return self.next(lp, error),
        };
        let (attempt, others) = (Rc::clone(&self.attempt), self.addresses.len() as u32);
        let share = self.deadline.map(|deadline| deadline.saturating_duration_since(lp.now()) / (others + 1));
        let step =
            lp.start(Op::Connect { socket: socket.clone(), address: Box::new(address) }, |lp, completion| {
                match completion.result {
                    Ok(_) => self.attempt.end(lp, Ok(Stream::new(Link::new(socket, None)))),
                    Err(error) if is_cancelled(&error) => self.next(lp, io::ErrorKind::TimedOut.into()),
                    Err(error) => self.next(lp, error),
                }
            });
        attempt.await_step(step);
        if others > 0 {
            let give_up =
                lp.set_timeout(share.unwrap_or(PATIENCE).min(PATIENCE), move |lp| _ = lp.cancel(step));
            lp.unref_timer(give_up);
        }
    }
}

fn socket_for(address: &SockAddr) -> io::Result<Fd> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    if !address.is_unix() {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&super::keepalive::PROBES)?;
    }
    Ok(Fd::socket(socket))
}
