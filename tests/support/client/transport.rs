//! The socket, and TLS on it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use socket2::{Domain, SockRef, Type};

use crate::support::protocols::{Duplex, Protocol};
use crate::support::{PATIENCE, tls};

/// Clones are the same socket.
#[derive(Clone)]
pub struct Socket {
    stream: Rc<TcpStream>,
    /// What has been received and is still to be read.
    sipped: Rc<RefCell<VecDeque<u8>>>,
}

pub fn connect(
    protocol: Protocol,
    address: SocketAddr,
    has_small_buffer: bool,
) -> io::Result<(Socket, Box<dyn Duplex>)> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if has_small_buffer {
        socket.set_recv_buffer_size(64 << 10)?;
    }
    // Before it has timeouts, with which a connect that is interrupted would not be restarted.
    socket.connect(&address.into())?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_tcp_nodelay(true)?;
    let share = |stream| Socket { stream: Rc::new(stream), sipped: Rc::default() };
    if !protocol.is_secure() {
        let socket = share(socket.into());
        return Ok((socket.clone(), Box::new(socket)));
    }
    let config = tls::client(rustls::ALL_VERSIONS, if protocol.is_h2() { "h2" } else { "http/1.1" });
    let (session, stream) = tls::connect(&config, "localhost", socket.into())?.into_parts();
    let socket = share(stream);
    Ok((socket.clone(), Box::new(rustls::StreamOwned::new(session, socket))))
}

impl Socket {
    pub fn sip(&self, count: usize) -> io::Result<()> {
        let mut bytes = vec![0; count];
        self.await_input(PATIENCE);
        let received = uninterrupted(|| (&*self.stream).read(&mut bytes))?;
        self.sipped.borrow_mut().extend(&bytes[..received]);
        (received > 0).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    pub fn await_input(&self, limit: Duration) {
        let watched = PollFd::new(self.stream.as_fd(), PollFlags::POLLIN);
        let _interrupted = nix::poll::poll(&mut [watched], limit.as_millis() as u16);
    }

    pub fn patience(&self) -> Duration {
        self.stream.read_timeout().unwrap().expect("every socket has one")
    }

    pub fn set_patience(&self, patience: Duration) {
        self.stream.set_read_timeout(Some(patience)).unwrap();
    }

    pub fn set_nonblocking(&self) {
        self.stream.set_nonblocking(true).unwrap();
    }

    /// Reads give up too, since rustls turns to reading when it cannot write.
    pub fn give_up_on_stalled_writes(&self) {
        let patience = Duration::from_millis(100);
        self.stream.set_write_timeout(Some(patience)).unwrap();
        self.set_patience(patience);
    }

    pub fn reset_on_close(&self) {
        SockRef::from(&*self.stream).set_linger(Some(Duration::ZERO)).unwrap();
    }
}

/// A socket with a timeout is interrupted even by the work that a closed ring leaves for its thread.
fn uninterrupted(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut sipped = self.sipped.borrow_mut();
        if sipped.is_empty() { uninterrupted(|| (&*self.stream).read(buffer)) } else { sipped.read(buffer) }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        uninterrupted(|| (&*self.stream).write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
