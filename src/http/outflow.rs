//! A streamed body on its way out over HTTP/1.1, in either direction.

use std::io;
use std::rc::{Rc, Weak};

use crate::net::Link;
use crate::proto::h1::Framing;
use crate::proto::h1::write::Encoder;
use crate::reactor::Loop;
use crate::stream::{Pulled, Reader};

/// With this much output unsent, no more is made.
pub(super) const MAX_BACKLOG_BYTES: usize = 128 << 10;

pub(super) struct Outflow {
    reader: Reader,
    encoder: Encoder,
    pulling: bool,
}

impl Outflow {
    pub fn new(reader: Reader, framing: Framing) -> Box<Self> {
        Box::new(Self { reader, encoder: Encoder(framing), pulling: false })
    }

    pub fn into_reader(self) -> Reader {
        self.reader
    }

    /// Asks for the next chunk if the link has room. `pulled` is to pass it to [`Self::write`].
    pub fn pull<C: 'static>(
        &mut self,
        lp: &mut Loop,
        link: &Link,
        owner: Weak<C>,
        pulled: fn(Rc<C>, &mut Loop, Pulled),
    ) {
        if !self.pulling && link.backlog() < MAX_BACKLOG_BYTES {
            self.pulling = true;
            self.reader.pull(lp, move |lp, chunk| _ = owner.upgrade().map(|owner| pulled(owner, lp, chunk)));
        }
    }

    /// How many bytes of the body that was; `None` at its end.
    pub fn write(&mut self, link: &Link, pulled: Pulled) -> io::Result<Option<usize>> {
        self.pulling = false;
        match pulled? {
            Some(chunk) => self.encoder.data(&mut link.output(), &chunk).map(|()| Some(chunk.len())),
            None => {
                self.encoder.end(&mut link.output(), self.reader.trailers().take().as_ref()).map(|()| None)
            }
        }
    }
}
