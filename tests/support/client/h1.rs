//! Calls over HTTP/1.1.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::rc::Rc;

use super::{Exchange, UNSIZED};
use crate::support::protocols::Duplex;
use crate::support::{Reply, Wire, request};

pub struct Session(RefCell<Wire<Box<dyn Duplex>>>);

impl Session {
    pub fn open(stream: Box<dyn Duplex>) -> Self {
        Self(RefCell::new(Wire(BufReader::with_capacity(64 << 10, stream))))
    }

    pub fn begin(self: &Rc<Self>, method: &str, target: &str, headers: &[&str]) -> io::Result<Call> {
        self.write(request(method, target, headers).as_bytes())?;
        Ok(Call {
            session: Rc::clone(self),
            is_head: method == "HEAD",
            is_chunked: headers.contains(&UNSIZED),
            unread: Unread::Bytes(0),
            trailers: Vec::new(),
        })
    }

    pub fn ends(&self) -> bool {
        match self.0.borrow_mut().0.fill_buf() {
            Ok(input) => input.is_empty(),
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        }
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let mut wire = self.0.borrow_mut();
        wire.0.get_mut().write_all(bytes)?;
        wire.0.get_mut().flush()
    }

    /// Up to `limit` bytes, and none at the end of the connection.
    fn take(&self, limit: usize) -> io::Result<Vec<u8>> {
        let mut wire = self.0.borrow_mut();
        let input = wire.0.fill_buf().map_err(refuse_silence)?;
        let piece = input[..input.len().min(limit)].to_vec();
        wire.0.consume(piece.len());
        Ok(piece)
    }
}

/// A test that expects a cut must not pass because the server stayed silent.
fn refuse_silence(error: io::Error) -> io::Error {
    assert_ne!(error.kind(), ErrorKind::WouldBlock, "the server stayed silent");
    error
}

/// What remains of a response's body.
enum Unread {
    Bytes(usize),
    Chunks,
    UntilClose,
}

pub struct Call {
    session: Rc<Session>,
    is_head: bool,
    is_chunked: bool,
    unread: Unread,
    trailers: Vec<(String, String)>,
}

impl Exchange for Call {
    fn send(&mut self, piece: &[u8]) -> io::Result<()> {
        match self.is_chunked {
            true => {
                self.session.write(&[format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat())
            }
            false => self.session.write(piece),
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        self.send(&[])
    }

    fn head(&mut self) -> io::Result<Reply> {
        let mut wire = self.session.0.borrow_mut();
        if wire.0.fill_buf().map_err(refuse_silence)?.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let head = wire.head();
        self.unread = match head.header("Content-Length").parse() {
            _ if self.is_head || matches!(head.status, 204 | 304) => Unread::Bytes(0),
            Ok(length) => Unread::Bytes(length),
            Err(_) if head.header("Transfer-Encoding") == "chunked" => Unread::Chunks,
            Err(_) => Unread::UntilClose,
        };
        Ok(head)
    }

    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        match &mut self.unread {
            Unread::Bytes(0) => Ok(None),
            Unread::Bytes(count) => {
                let piece = self.session.take(*count)?;
                *count -= piece.len();
                if piece.is_empty() { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(Some(piece)) }
            }
            Unread::Chunks => self.next_chunk().map_err(refuse_silence),
            Unread::UntilClose => Ok(Some(self.session.take(usize::MAX)?).filter(|piece| !piece.is_empty())),
        }
    }

    fn trailers(&mut self) -> Vec<(String, String)> {
        std::mem::take(&mut self.trailers)
    }

    fn cancel(&mut self) -> bool {
        false
    }
}

impl Call {
    fn next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut wire = self.session.0.borrow_mut();
        let mut chunk = vec![0; usize::from_str_radix(&wire.line()?, 16).unwrap()];
        if chunk.is_empty() {
            while let Some((name, value)) = wire.line()?.split_once(": ") {
                self.trailers.push((name.to_lowercase(), value.into()));
            }
            self.unread = Unread::Bytes(0);
            return Ok(None);
        }
        io::Read::read_exact(&mut wire.0, &mut chunk)?;
        assert_eq!(wire.line()?, "");
        Ok(Some(chunk))
    }
}
