//! One request over any of the protocols. HTTP/2 is spoken by the h2 crate, without a runtime.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{PATIENCE, Reply, Wire, request, socket, tls};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Plain,
    Tls,
    H2Plain,
    H2Tls,
}

/// Makes a test of each function for each protocol.
#[allow(unused_macros, reason = "each test program uses a part")]
macro_rules! over_each_protocol {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            $crate::support::protocols::over_each_protocol!(@ $case: plain Plain, tls Tls, h2_plain H2Plain, h2_tls H2Tls);
        }
    )*};
    (@ $case:ident: $($name:ident $protocol:ident),*) => {$(
        #[test]
        fn $name() {
            super::$case($crate::support::protocols::Protocol::$protocol);
        }
    )*};
}

#[allow(unused_imports, reason = "each test program uses a part")]
pub(crate) use over_each_protocol;

pub trait Duplex: Read + Write {}

impl<T: Read + Write> Duplex for T {}

impl Protocol {
    pub fn is_secure(self) -> bool {
        matches!(self, Self::Tls | Self::H2Tls)
    }

    /// An error is a response that was cut short.
    pub fn send(
        self,
        address: SocketAddr,
        method: &str,
        target: &str,
        headers: &[&str],
        body: &[u8],
    ) -> io::Result<Reply> {
        let (socket, is_h2) = (socket(address), matches!(self, Self::H2Plain | Self::H2Tls));
        let same = socket.try_clone()?;
        let stream: Box<dyn Duplex> = match self.is_secure() {
            true => Box::new(tls::connect(
                &tls::client(rustls::ALL_VERSIONS, if is_h2 { "h2" } else { "http/1.1" }),
                "localhost",
                socket,
            )?),
            false => Box::new(socket),
        };
        let length = format!("Content-Length: {}", body.len());
        let headers = Vec::from_iter(headers.iter().copied().chain((!body.is_empty()).then_some(&*length)));
        if is_h2 {
            same.set_nonblocking(true)?;
            return over_h2(Eager(stream), method, target, &headers, body).map_err(io::Error::other);
        }
        let mut wire = Wire(io::BufReader::new(stream));
        if io::BufRead::fill_buf(&mut wire.send(request(method, target, &headers)).send(body).0)?.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let head = wire.head();
        Ok(Reply { body: if method == "HEAD" { Vec::new() } else { wire.body(&head)? }, ..head })
    }
}

fn over_h2(
    stream: Eager,
    method: &str,
    target: &str,
    headers: &[&str],
    body: &[u8],
) -> Result<Reply, h2::Error> {
    let (mut client, mut connection) = spin(h2::client::handshake(stream), |_| ())?;
    let request = http::Request::builder().method(method).uri(format!("http://localhost{target}"));
    let request = headers
        .iter()
        .filter_map(|header| header.split_once(": "))
        .fold(request, |request, (name, value)| request.header(name, value));
    let exchange = async {
        let (response, mut upload) = client.send_request(request.body(()).unwrap(), body.is_empty())?;
        if !body.is_empty() {
            upload.send_data(body.to_vec().into(), true)?;
        }
        let (head, mut chunks) = response.await?.into_parts();
        let headers = head
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
        let mut reply = Reply { status: head.status.as_u16(), headers: headers.collect(), body: Vec::new() };
        while let Some(chunk) = chunks.data().await.transpose()? {
            chunks.flow_control().release_capacity(chunk.len())?;
            reply.body.extend(chunk);
        }
        Ok(reply)
    };
    spin(exchange, |context| _ = Pin::new(&mut connection).poll(context))
}

fn spin<T>(future: impl Future<Output = T>, mut beside: impl FnMut(&mut Context<'_>)) -> T {
    let (mut future, context, began) =
        (pin!(future), &mut Context::from_waker(Waker::noop()), Instant::now());
    while began.elapsed() < PATIENCE {
        beside(context);
        if let Poll::Ready(value) = future.as_mut().poll(context) {
            return value;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    panic!("the exchange did not end");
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
