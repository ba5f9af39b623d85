//! Puts messages into their framing.

use core::fmt::NumBuffer;
use std::io::{self, Write};

use bytes::Bytes;
use http::StatusCode;

use super::Framing;
use crate::buf::SendQueue;
use crate::proto::headers::{Headers, write_field};

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

#[inline]
pub fn status_line(out: &mut Vec<u8>, status: StatusCode, reason: Option<&[u8]>) {
    if status == StatusCode::OK && reason.is_none() {
        return out.extend_from_slice(b"HTTP/1.1 200 OK\r\n");
    }
    let reason = reason.unwrap_or(status.canonical_reason().unwrap_or_default().as_bytes());
    for part in [b"HTTP/1.1 ", status.as_str().as_bytes(), b" ", reason, b"\r\n"] {
        out.extend_from_slice(part);
    }
}

#[inline]
pub fn framing_field(out: &mut Vec<u8>, framing: Framing) {
    match framing {
        Framing::Length(length) => {
            write_field(out, "Content-Length", length.format_into(&mut NumBuffer::new()).as_bytes())
        }
        Framing::Chunked => write_field(out, "Transfer-Encoding", b"chunked"),
        Framing::UntilClose => {}
    }
}

/// Frames a streamed body, and holds it to the length that was announced.
pub struct Encoder(pub Framing);

impl Encoder {
    pub fn count(&mut self, data: &[u8]) -> io::Result<()> {
        if let Framing::Length(remaining) = &mut self.0 {
            let rest = remaining.checked_sub(data.len() as u64);
            *remaining =
                rest.ok_or_else(|| io::Error::other("the body is longer than its declared length"))?;
        }
        Ok(())
    }

    pub fn check_complete(&self) -> io::Result<()> {
        match self.0 {
            Framing::Length(1..) => Err(io::Error::other("the body is shorter than its declared length")),
            _ => Ok(()),
        }
    }

    pub fn data(&mut self, out: &mut SendQueue, data: &Bytes) -> io::Result<()> {
        self.count(data)?;
        if self.0 != Framing::Chunked {
            out.push(data);
        } else if !data.is_empty() {
            write!(out.tail(), "{:x}\r\n", data.len())?;
            out.push(data);
            out.tail().extend_from_slice(b"\r\n");
        }
        Ok(())
    }

    pub fn end(&self, out: &mut SendQueue, trailers: Option<&Headers>) -> io::Result<()> {
        if self.0 == Framing::Chunked {
            for part in [&b"0\r\n"[..], trailers.map_or(&[], Headers::as_lines), b"\r\n"] {
                out.tail().extend_from_slice(part);
            }
        }
        self.check_complete()
    }
}
