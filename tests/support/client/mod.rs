//! A blocking client that takes a request step by step, in the same way over every protocol.

mod h1;
mod h2;
mod transport;

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use super::Reply;
use super::protocols::Protocol;
use transport::Socket;

/// Announces a body of unknown length. HTTP/2 leaves the field out.
pub const UNSIZED: &str = "Transfer-Encoding: chunked";

/// What holds back a download that is not being read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Windows {
    /// HTTP/2's windows are 64 KiB, and open as a body is read.
    Default,
    /// Only the socket does, whose buffer is small.
    Open,
    /// Only HTTP/2's window for the connection does, until [`Connection::widen`].
    Shared,
}

/// How a client gives up its request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    /// It closes the socket.
    Close,
    /// It resets the socket.
    Reset,
    /// It resets the HTTP/2 stream and keeps the connection. HTTP/1.1 can only close.
    Cancel,
}

impl Departure {
    pub const ALL: [Self; 3] = [Self::Close, Self::Reset, Self::Cancel];
}

/// The socket closes when this and all of its calls are dropped.
pub struct Connection {
    socket: Socket,
    session: Session,
}

enum Session {
    H1(Rc<h1::Session>),
    H2(Rc<h2::Session>),
}

impl Connection {
    pub fn open(protocol: Protocol, address: SocketAddr, windows: Windows) -> io::Result<Self> {
        let (socket, stream) = transport::connect(protocol, address, windows == Windows::Open)?;
        let session = match protocol.is_h2() {
            true => Session::H2(h2::Session::open(socket.clone(), stream, windows)?.into()),
            false => Session::H1(h1::Session::open(stream).into()),
        };
        Ok(Self { socket, session })
    }

    /// How long a wait may take before it fails the test, in place of [`PATIENCE`](super::PATIENCE).
    pub fn set_patience(&self, patience: Duration) {
        self.socket.set_patience(patience);
    }

    /// Sends a request's head. A body is to follow if `headers` has a `Content-Length` or [`UNSIZED`].
    #[track_caller]
    pub fn begin(&self, method: &str, target: &str, headers: &[&str]) -> Call {
        self.try_begin(method, target, headers).unwrap()
    }

    fn try_begin(&self, method: &str, target: &str, headers: &[&str]) -> io::Result<Call> {
        Ok(Call(match &self.session {
            Session::H1(session) => Box::new(session.begin(method, target, headers)?),
            Session::H2(session) => Box::new(session.begin(method, target, headers)?),
        }))
    }

    /// A whole request and its response. An error is a response that was cut short.
    pub fn send(&self, method: &str, target: &str, headers: &[&str], body: &[u8]) -> io::Result<Reply> {
        let length = format!("Content-Length: {}", body.len());
        let mut headers = headers.to_vec();
        if !body.is_empty() && !headers.contains(&UNSIZED) {
            headers.push(&length);
        }
        let mut call = self.try_begin(method, target, &headers)?;
        if !body.is_empty() {
            // A server may answer without waiting for the body, so the response decides.
            let _refused = call.0.send(body).and_then(|()| call.0.finish());
        }
        call.reply()
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Reply {
        self.send("GET", target, &[], &[]).unwrap()
    }

    /// Sends `call`'s body, or the bytes of its tunnel, until the server takes no more. After that the
    /// client can only [leave](Self::leave).
    pub fn flood(&self, call: &mut Call) {
        let piece = vec![0; 64 << 10];
        match self.session {
            Session::H1(_) => {
                self.socket.give_up_on_stalled_writes();
                let taken = (0..4096).take_while(|_| call.0.send(&piece).is_ok()).count();
                assert!(taken < 4096, "the server took 256 MiB that nobody read");
            }
            // More than any window, so the rest stays queued here.
            Session::H2(_) => _ = call.send(piece.repeat(256)),
        }
    }

    /// Takes up to `count` bytes off the socket, as a slow network would. They are decoded by later reads.
    pub fn sip(&self, count: usize) -> io::Result<()> {
        self.socket.sip(count)
    }

    /// Opens HTTP/2's window for the connection by `count` bytes.
    pub fn widen(&self, count: u32) {
        let Session::H2(session) = &self.session else { panic!("only HTTP/2 has windows") };
        session.widen(count);
    }

    /// Waits for the server to end the connection, and says whether it did.
    pub fn ends(&self) -> bool {
        match &self.session {
            Session::H1(session) => session.ends(),
            Session::H2(session) => session.ends(),
        }
    }

    /// Gives up `call`, the only one. It returns the connection if that is still open.
    pub fn leave(self, mut call: Call, departure: Departure) -> Option<Self> {
        match departure {
            Departure::Cancel if call.0.cancel() => return Some(self),
            Departure::Reset => self.socket.reset_on_close(),
            Departure::Close | Departure::Cancel => {}
        }
        None
    }
}

/// What a protocol does for a [`Call`].
trait Exchange {
    fn send(&mut self, piece: &[u8]) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;
    fn head(&mut self) -> io::Result<Reply>;
    fn read(&mut self) -> io::Result<Option<Vec<u8>>>;
    fn trailers(&mut self) -> Vec<(String, String)>;
    /// `false` if the protocol cannot end one request alone.
    fn cancel(&mut self) -> bool;
}

/// A request in flight. Nothing of its response is taken until it is asked for.
pub struct Call(Box<dyn Exchange>);

impl Call {
    /// Sends a piece of the body.
    #[track_caller]
    pub fn send(&mut self, piece: impl AsRef<[u8]>) -> &mut Self {
        self.0.send(piece.as_ref()).unwrap();
        self
    }

    /// Ends the body.
    #[track_caller]
    pub fn finish(&mut self) -> &mut Self {
        self.0.finish().unwrap();
        self
    }

    /// The next head, which may be an interim one.
    pub fn head(&mut self) -> io::Result<Reply> {
        self.0.head()
    }

    /// The next piece of the body, or `None` at its end.
    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.0.read()
    }

    /// What remains of the body.
    pub fn rest(&mut self) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(piece) = self.read()? {
            body.extend(piece);
        }
        Ok(body)
    }

    /// The fields that followed the body, with their names in lower case.
    pub fn trailers(&mut self) -> Vec<(String, String)> {
        self.0.trailers()
    }

    /// The final head and the body.
    pub fn reply(&mut self) -> io::Result<Reply> {
        loop {
            let head = self.head()?;
            if head.status >= 200 {
                return Ok(Reply { body: self.rest()?, ..head });
            }
        }
    }
}
