//! Finds where a head ends, looking at each byte once however slowly they come.

use super::error::Error;
use crate::proto::text::TOKEN;

#[derive(Clone, Copy)]
pub struct HeadLimits {
    pub line_bytes: usize,
    pub head_bytes: usize,
    pub fields: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Scan {
    /// Call again with the same input and more.
    Partial,
    /// An empty line before the message: drop two bytes.
    EmptyLine,
    Head {
        length: usize,
        first_line: usize,
        fields: usize,
    },
}

#[derive(Default)]
pub struct Scanner {
    scanned: u32,
    /// With its line end; zero until that is seen.
    first_line: u32,
    fields: u32,
}

impl Scanner {
    #[inline]
    pub fn scan(&mut self, input: &[u8], limits: &HeadLimits) -> Result<Scan, Error> {
        match input {
            [] | [b'\r'] => return Ok(Scan::Partial),
            [b'\r', b'\n', ..] => return Ok(Scan::EmptyLine),
            [0x16, ..] => {
                return Err(Error::Malformed("this looks like TLS, but the port speaks plain HTTP"));
            }
            [first, ..] if !TOKEN.contains(*first) => return Err(Error::Malformed("this is not HTTP")),
            _ => {}
        }
        loop {
            let in_first_line = self.first_line == 0;
            let limit =
                if in_first_line { limits.line_bytes.min(limits.head_bytes) } else { limits.head_bytes };
            let allowed = &input[..input.len().min(limit).min(u32::MAX as usize)];
            let unseen = allowed.get(self.scanned as usize..).unwrap_or_default();
            let Some(offset) = memchr::memchr(b'\n', unseen) else {
                self.scanned = allowed.len() as u32;
                return match (allowed.len() < input.len(), in_first_line) {
                    (false, _) => Ok(Scan::Partial),
                    (true, true) => Err(Error::LineTooLong),
                    (true, false) => Err(Error::HeadTooLarge),
                };
            };
            self.scanned += offset as u32 + 1;
            match input[..self.scanned as usize] {
                [.., b'\n', b'\r', b'\n'] => {
                    let Self { scanned, first_line, fields } = std::mem::take(self);
                    return Ok(Scan::Head {
                        length: scanned as _,
                        first_line: first_line as _,
                        fields: fields as _,
                    });
                }
                [.., b'\r', b'\n'] if in_first_line => self.first_line = self.scanned,
                [.., b'\r', b'\n'] if (self.fields as usize) < limits.fields => self.fields += 1,
                [.., b'\r', b'\n'] => return Err(Error::TooManyFields),
                _ => return Err(Error::Malformed("a line ends in LF without CR")),
            }
        }
    }
}
