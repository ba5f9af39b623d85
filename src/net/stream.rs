//! A connection, as programs see it: a reader and a writer.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};

use bytes::Bytes;

use super::{Address, Link, Protocol};
use crate::buf::Input;
use crate::error::duplicate;
use crate::reactor::{Loop, Stored, later};
use crate::stream::{self, Feed, Reader, Sink, Writer};

/// A write completes at once while less than this is unsent.
const MAX_BACKLOG_BYTES: usize = 128 << 10;

/// A TCP or Unix connection, plain or with TLS. Dropping it closes it.
pub struct Stream {
    link: Rc<Link>,
}

impl Stream {
    pub(super) fn new(link: Rc<Link>) -> Self {
        Self { link }
    }

    #[cfg(feature = "tls")]
    pub(super) fn secured(self, session: super::tls::Session) -> Self {
        self.link.secure(session);
        self
    }

    pub(crate) fn into_link(self) -> Rc<Link> {
        self.link
    }

    /// The two directions of a link that another protocol has used, and has read `early` too far.
    pub(crate) fn take_over(lp: &mut Loop, link: Rc<Link>, early: Bytes) -> (Reader, Writer) {
        let (handle, reader) = Duplex::open(link, Output::Open);
        if let Some(duplex) = handle.upgrade() {
            duplex.feed.push(early);
            duplex.settle(lp);
        }
        (reader, Writer::new(Rc::new(Outlet(handle))))
    }

    /// The address of the other end.
    pub fn peer_address(&self) -> io::Result<Address> {
        self.link.peer_address()
    }

    /// The two directions. The connection closes when the writer is finished and the reader has come to
    /// the end or is dropped. Dropping the writer unfinished resets it.
    pub fn split(self) -> (Reader, Writer) {
        let (duplex, reader) = Duplex::open(self.link, Output::Open);
        (reader, Writer::new(Rc::new(Outlet(duplex))))
    }

    /// For a connection that is only read from.
    pub fn into_reader(self) -> Reader {
        Duplex::open(self.link, Output::Finished).1
    }
}

struct Duplex {
    link: Rc<Link>,
    feed: Feed,
    /// Done by the first call that is lent the loop.
    attached: Cell<bool>,
    input_ended: Cell<bool>,
    output: Cell<Output>,
    /// A write or a finish that waits for the backlog to leave.
    waiting: RefCell<Option<Stored<io::Result<()>>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Open,
    Finishing,
    Finished,
}

impl Duplex {
    fn open(link: Rc<Link>, output: Output) -> (Weak<Self>, Reader) {
        let (feed, reader) = stream::feed(None);
        let this = Rc::new(Self {
            link,
            feed,
            attached: false.into(),
            input_ended: false.into(),
            output: output.into(),
            waiting: None.into(),
        });
        let handle = Rc::downgrade(&this);
        later(move |lp| this.settle(lp));
        (handle, reader)
    }

    fn settle(self: &Rc<Self>, lp: &mut Loop) {
        if self.link.is_closed() {
            return;
        } else if !self.attached.replace(true) {
            self.link.attach(lp, self);
        }
        if self.output.get() == Output::Finishing {
            self.link.end_output();
        }
        self.link.flush(lp);
        if self.output.get() == Output::Finishing && self.link.is_drained() {
            self.output.set(Output::Finished);
            self.link.shut_down();
        }
        let ready = self.output.get() != Output::Finishing && self.link.backlog() < MAX_BACKLOG_BYTES;
        if let Some(done) = self.waiting.borrow_mut().take_if(|_| ready) {
            done.call_soon(lp, Ok(()));
        }
        if self.output.get() == Output::Finished && (self.input_ended.get() || self.feed.is_abandoned()) {
            return self.link.close(lp);
        }
        let this = Rc::downgrade(self);
        self.link.fill(lp, &self.feed, move |lp| _ = this.upgrade().map(|this| this.settle(lp)));
    }
}

impl Drop for Duplex {
    fn drop(&mut self) {
        if self.output.get() != Output::Finished {
            self.link.reset_on_close();
        }
    }
}

impl Protocol for Duplex {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        self.feed.push(input.keep(input.bytes));
        // A bare stream may go quiet at any point, and must not hold a large buffer then.
        self.link.expect_little(lp);
        if self.feed.is_full() {
            self.settle(lp);
        }
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        self.input_ended.set(true);
        self.feed.end(self.link.confirm_end());
        self.settle(lp);
    }

    fn sent(self: Rc<Self>, lp: &mut Loop) {
        if self.waiting.borrow().is_some() {
            self.settle(lp);
        }
    }

    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error) {
        self.feed.end(Err(duplicate(&error)));
        if let Some(done) = self.waiting.take() {
            done.call_soon(lp, Err(error));
        }
    }
}

/// Weak, because a write that waits holds its writer.
struct Outlet(Weak<Duplex>);

impl Outlet {
    fn send(&self, lp: &mut Loop, chunk: &Bytes, then: Output, done: Stored<io::Result<()>>) {
        let Some(duplex) = self.0.upgrade().filter(|duplex| !duplex.link.is_closed()) else {
            return done
                .call_soon(lp, Err(io::Error::new(io::ErrorKind::BrokenPipe, "the connection has failed")));
        };
        duplex.link.output().push(chunk);
        duplex.output.set(then);
        duplex.waiting.replace(Some(done));
        duplex.settle(lp);
    }
}

impl Sink for Outlet {
    fn push(self: Rc<Self>, lp: &mut Loop, chunk: Bytes, done: Stored<io::Result<()>>) {
        self.send(lp, &chunk, Output::Open, done);
    }

    fn finish(self: Rc<Self>, lp: &mut Loop, done: Stored<io::Result<()>>) {
        self.send(lp, &Bytes::new(), Output::Finishing, done);
    }

    fn abort(self: Rc<Self>) {
        later(move |lp| {
            if let Some(duplex) = self.0.upgrade() {
                duplex.feed.end(Err(io::Error::new(
                    io::ErrorKind::ConnectionAborted,
                    "the writer was dropped unfinished",
                )));
                duplex.link.reset_on_close();
                duplex.link.close(lp);
            }
        });
    }
}
