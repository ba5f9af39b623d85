//! Puts messages into their framing.

use std::io::{self, Write};

use bytes::Bytes;
use http::StatusCode;

use super::Framing;
use crate::buf::SendQueue;
use crate::proto::headers::write_field;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

#[inline]
pub fn status_line(out: &mut Vec<u8>, status: StatusCode) {
    if status == StatusCode::OK {
        return out.extend_from_slice(b"HTTP/1.1 200 OK\r\n");
    }
    for part in ["HTTP/1.1 ", status.as_str(), " ", status.canonical_reason().unwrap_or_default(), "\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
}

#[inline]
pub fn framing_field(out: &mut Vec<u8>, framing: Framing) {
    match framing {
        Framing::Length(length) => {
            write_field(out, "Content-Length", itoa::Buffer::new().format(length).as_bytes())
        }
        Framing::Chunked => write_field(out, "Transfer-Encoding", b"chunked"),
        Framing::UntilClose => {}
    }
}

/// Frames a streamed body, and holds it to the length that was announced.
pub struct Encoder(pub Framing);

impl Encoder {
    pub fn data(&mut self, out: &mut SendQueue, data: &Bytes) -> io::Result<()> {
        match &mut self.0 {
            Framing::Chunked if data.is_empty() => {}
            Framing::Chunked => {
                write!(out.tail(), "{:x}\r\n", data.len())?;
                out.push(data);
                out.tail().extend_from_slice(b"\r\n");
            }
            Framing::Length(remaining) => {
                let rest = remaining.checked_sub(data.len() as u64);
                *remaining =
                    rest.ok_or_else(|| io::Error::other("the body is longer than its declared length"))?;
                out.push(data);
            }
            Framing::UntilClose => out.push(data),
        }
        Ok(())
    }

    pub fn end(&self, out: &mut SendQueue) -> io::Result<()> {
        match self.0 {
            Framing::Chunked => out.tail().extend_from_slice(b"0\r\n\r\n"),
            Framing::Length(1..) => {
                return Err(io::Error::other("the body is shorter than its declared length"));
            }
            Framing::Length(0) | Framing::UntilClose => {}
        }
        Ok(())
    }
}
