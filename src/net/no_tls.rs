//! What stands for `tls` in a build without that feature, so that links, servers and clients are written once.
//!
//! No session or acceptor can exist, and a connector only fails.

use std::convert::Infallible;
use std::io;

use crate::reactor::{Callback, Loop, OpId};
use crate::sys::Outgoing;

pub(crate) enum Acceptor {}

impl Acceptor {
    pub fn accept<S>(&self, _: S) -> io::Result<S> {
        match *self {}
    }
}

#[derive(Clone, Default)]
pub(crate) struct Connector(());

impl Connector {
    pub fn connect<S: 'static>(
        &self,
        lp: &mut Loop,
        _: S,
        _: &str,
        done: impl Callback<io::Result<S>>,
    ) -> OpId {
        let cause = "https:// needs ringloop's Cargo feature `tls`, which this program was built without";
        lp.fail(io::Error::new(io::ErrorKind::Unsupported, cause), done)
    }
}

pub(super) struct Engine;

pub(super) struct Opened;

impl Opened {
    pub fn new(_: Engine, _: &[u8]) -> Self {
        Self
    }
}

pub(super) struct Session {
    absent: Infallible,
    pub job: Option<OpId>,
    pub peer_closed: bool,
    pub lets_plain_through: bool,
}

impl Session {
    pub fn is_handshaking(&self) -> bool {
        match self.absent {}
    }

    pub fn is_away(&self) -> bool {
        match self.absent {}
    }

    pub fn is_within_record(&self) -> bool {
        match self.absent {}
    }

    pub fn protocol(&self) -> Option<&[u8]> {
        match self.absent {}
    }

    pub fn lend(&mut self) -> Engine {
        match self.absent {}
    }

    pub fn restore(&mut self, _: Opened) -> io::Result<Vec<u8>> {
        match self.absent {}
    }

    pub fn unsealed_bytes(&self) -> usize {
        match self.absent {}
    }

    pub fn end_output(&mut self) {
        match self.absent {}
    }

    pub fn seal(&mut self, _: &mut Option<Outgoing>) -> Option<Outgoing> {
        match self.absent {}
    }
}
