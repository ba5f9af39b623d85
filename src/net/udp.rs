//! Datagrams.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::panic::Location;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::context;
use crate::reactor::{Callback, Loop, OpId, Site, Steps, Stored};
use crate::sys::{Fd, Op, Readiness};

const MAX_DATAGRAM_BYTES: usize = 64 << 10;

/// So that a flood cannot keep a turn from ending.
const DATAGRAMS_PER_TURN: usize = 64;

/// A UDP socket. Clones share it.
#[derive(Clone)]
pub struct UdpSocket {
    socket: Arc<std::net::UdpSocket>,
    /// The same socket, to poll.
    fd: Fd,
}

impl UdpSocket {
    /// Binds a socket. Port 0 picks a free one.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let bind = || {
            let socket = std::net::UdpSocket::bind(address)?;
            socket.set_nonblocking(true)?;
            Ok(Self { fd: Fd::socket(socket.as_fd().try_clone_to_owned()?), socket: Arc::new(socket) })
        };
        bind().map_err(|error| context(error, format_args!("cannot bind UDP {address}")))
    }

    /// Where it is bound.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Sends one datagram.
    #[track_caller]
    pub fn send_to(
        &self,
        lp: &mut Loop,
        bytes: impl Into<Bytes>,
        to: SocketAddr,
        done: impl Callback<io::Result<()>>,
    ) {
        self.clone().send(lp, bytes.into(), to, Stored::new(done));
    }

    fn send(self, lp: &mut Loop, bytes: Bytes, to: SocketAddr, done: Stored<io::Result<()>>) {
        match self.socket.send_to(&bytes, to) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                lp.start(self.poll(Readiness::Writable), move |lp, _| self.send(lp, bytes, to, done));
            }
            sent => done.call_soon(
                lp,
                sent.map(drop).map_err(|error| context(error, format_args!("cannot send to {to}"))),
            ),
        }
    }

    fn poll(&self, until: Readiness) -> Op {
        Op::Poll { fd: self.fd.clone(), until, repeat: false }
    }

    /// Calls `on_message` with each datagram and its sender, until cancelled.
    #[track_caller]
    pub fn on_message(
        &self,
        lp: &mut Loop,
        on_message: impl FnMut(&mut Loop, &[u8], SocketAddr) + 'static,
    ) -> OpId {
        let (steps, buffer, site) = (Steps::new(lp), vec![0; MAX_DATAGRAM_BYTES], Location::caller());
        Box::new(Receiver { socket: self.clone(), buffer, on_message, site, steps: steps.clone() }).wait(lp);
        steps.id
    }
}

struct Receiver<F> {
    socket: UdpSocket,
    buffer: Vec<u8>,
    on_message: F,
    site: Site,
    steps: Steps,
}

impl<F: FnMut(&mut Loop, &[u8], SocketAddr) + 'static> Receiver<F> {
    fn wait(self: Box<Self>, lp: &mut Loop) {
        if lp.is_pending(self.steps.id) {
            self.steps
                .clone()
                .await_step(lp.start(self.socket.poll(Readiness::Readable), |lp, _| self.receive(lp)));
        }
    }

    fn receive(mut self: Box<Self>, lp: &mut Loop) {
        for _ in 0..DATAGRAMS_PER_TURN {
            if !lp.is_pending(self.steps.id) {
                return;
            }
            let Ok((length, from)) = self.socket.socket.recv_from(&mut self.buffer) else { break };
            lp.blame(self.site);
            lp.shield(|lp| (self.on_message)(lp, &self.buffer[..length], from));
        }
        self.wait(lp);
    }
}
