//! Calls over HTTP/2, which the h2 crate speaks. There is no runtime: the connection moves only while a
//! test waits for something.

use std::cell::{Cell, RefCell};
use std::io::{self, Read, Write};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use h2::client::{self, ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use ringloop::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::transport::Socket;
use super::{Exchange, UNSIZED, Windows};
use crate::support::Reply;
use crate::support::protocols::Duplex;

const DEFAULT_WINDOW: u32 = 65_535;
const OPEN_WINDOW: u32 = 1 << 30;

pub struct Session {
    socket: Socket,
    requests: RefCell<SendRequest<Bytes>>,
    /// `None` once it has ended.
    connection: RefCell<Option<client::Connection<Eager>>>,
    window: Cell<u32>,
}

impl Session {
    pub fn open(socket: Socket, stream: Box<dyn Duplex>, windows: Windows) -> io::Result<Self> {
        let (stream_window, window) = match windows {
            Windows::Default => (DEFAULT_WINDOW, DEFAULT_WINDOW),
            Windows::Open => (OPEN_WINDOW, OPEN_WINDOW),
            Windows::Shared => (OPEN_WINDOW, DEFAULT_WINDOW),
        };
        let mut builder = client::Builder::new();
        builder.initial_window_size(stream_window).initial_connection_window_size(window);
        socket.set_nonblocking();
        let mut handshake = pin!(builder.handshake(Eager(stream)));
        let (requests, connection) =
            repeat(&socket, |context| handshake.as_mut().poll(context)).map_err(io::Error::other)?;
        let session = Self {
            socket,
            requests: requests.into(),
            connection: Some(connection).into(),
            window: window.into(),
        };
        session.advance();
        Ok(session)
    }

    pub fn begin(self: &Rc<Self>, method: &str, target: &str, headers: &[&str]) -> io::Result<Call> {
        let mut request = http::Request::builder().method(method).uri(format!("http://localhost{target}"));
        let mut has_body = headers.contains(&UNSIZED);
        for (name, value) in headers.iter().filter(|&&it| it != UNSIZED).filter_map(|it| it.split_once(": "))
        {
            has_body |= name.eq_ignore_ascii_case("Content-Length") && value != "0";
            request = request.header(name, value);
        }
        self.wait(|context| self.requests.borrow_mut().poll_ready(context)).map_err(io::Error::other)?;
        let sent = self.requests.borrow_mut().send_request(request.body(()).unwrap(), !has_body);
        let (response, upload) = sent.map_err(io::Error::other)?;
        self.advance();
        Ok(Call { session: Rc::clone(self), upload, response, download: None })
    }

    pub fn widen(&self, count: u32) {
        self.window.update(|window| window + count);
        self.connection.borrow_mut().as_mut().unwrap().set_target_window_size(self.window.get());
        self.advance();
    }

    pub fn ends(&self) -> bool {
        self.wait(|_| if self.connection.borrow().is_none() { Poll::Ready(true) } else { Poll::Pending })
    }

    /// Sends and receives all that can be without waiting.
    fn advance(&self) {
        let context = &mut Context::from_waker(Waker::noop());
        self.connection.borrow_mut().take_if(|connection| Pin::new(connection).poll(context).is_ready());
    }

    fn wait<T>(&self, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
        repeat(&self.socket, |context| match poll(context) {
            Poll::Pending => {
                self.advance();
                poll(context)
            }
            ready => ready,
        })
    }
}

fn repeat<T>(socket: &Socket, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    let began = Instant::now();
    let patience = socket.patience();
    while began.elapsed() < patience {
        if let Poll::Ready(value) = poll(&mut Context::from_waker(Waker::noop())) {
            return value;
        }
        // It may be a write that waits, which no input announces.
        socket
            .await_input((began.elapsed() / 100).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    panic!("the server stayed silent");
}

pub struct Call {
    session: Rc<Session>,
    upload: SendStream<Bytes>,
    response: ResponseFuture,
    download: Option<RecvStream>,
}

impl Call {
    fn send_data(&mut self, piece: &[u8], is_last: bool) -> io::Result<()> {
        self.upload.send_data(piece.to_vec().into(), is_last).map_err(io::Error::other)?;
        self.session.advance();
        Ok(())
    }
}

impl Exchange for Call {
    fn send(&mut self, piece: &[u8]) -> io::Result<()> {
        self.send_data(piece, false)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.send_data(&[], true)
    }

    fn head(&mut self) -> io::Result<Reply> {
        let head = match self.session.wait(|context| self.response.poll_informational(context)) {
            Some(interim) => interim.map_err(io::Error::other)?.into_parts().0,
            None => {
                let response = self.session.wait(|context| Pin::new(&mut self.response).poll(context));
                let (head, download) = response.map_err(io::Error::other)?.into_parts();
                self.download = Some(download);
                head
            }
        };
        Ok(Reply { status: head.status.as_u16(), headers: fields(&head.headers), body: Vec::new() })
    }

    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let download = self.download.as_mut().expect("the head comes first");
        loop {
            let Some(piece) = self.session.wait(|context| download.poll_data(context)) else {
                return Ok(None);
            };
            let piece = piece.map_err(io::Error::other)?;
            download.flow_control().release_capacity(piece.len()).map_err(io::Error::other)?;
            if !piece.is_empty() {
                return Ok(Some(piece.into()));
            }
        }
    }

    fn trailers(&mut self) -> Vec<(String, String)> {
        let download = self.download.as_mut().expect("the head comes first");
        self.session.wait(|context| download.poll_trailers(context)).unwrap().as_ref().map_or_default(fields)
    }

    fn cancel(&mut self) -> bool {
        self.upload.send_reset(Reason::CANCEL);
        self.session.advance();
        true
    }
}

fn fields(map: &http::HeaderMap) -> Vec<(String, String)> {
    let text = |value: &http::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    map.iter().map(|(name, value)| (name.to_string(), text(value))).collect()
}

/// A non-blocking stream that is polled again and again, and so needs no waker.
struct Eager(Box<dyn Duplex>);

fn polled<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        Poll::Pending
    } else {
        Poll::Ready(result)
    }
}

impl AsyncRead for Eager {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        polled(self.0.read(buffer.initialize_unfilled()).map(|count| buffer.advance(count)))
    }
}

impl AsyncWrite for Eager {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        polled(self.0.write(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        polled(self.0.flush())
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
