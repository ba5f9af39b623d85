//! A connected socket that pushes its events at a protocol.
//!
//! At most one receive and one send are in flight. Two sends would interleave their bytes, so output
//! that comes while one is out waits, and all of it leaves together in the next.

mod layers;
mod output;
pub(crate) mod peer;
mod progress;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use peer::Peer;
use socket2::SockRef;

use super::spread::Seat;
use super::tls::Session;
use crate::buf::Input;
use crate::reactor::{Loop, OpId, Subscriber};
use crate::stream::Feed;
use crate::sys::{Completion, Fd, Lent, Op, Outgoing, Payload, Ticket};

const MAX_RECEIVE_BYTES: usize = 128 << 10;

/// What speaks on a link. None of these is called from inside a method of the link, or after `close`.
pub(crate) trait Protocol {
    /// Some input may still come after [`Link::pause`].
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>);
    /// The peer has ended its input, some of which waits because the link is paused. Only
    /// [`Link::check_peer`] finds this out.
    fn ending(self: Rc<Self>, _: &mut Loop) {}
    /// The peer will send no more, but may still read.
    fn ended(self: Rc<Self>, lp: &mut Loop);
    /// Some output has left, or the socket has room after [`Link::await_room`].
    fn sent(self: Rc<Self>, lp: &mut Loop);
    /// The link has closed itself.
    fn failed(self: Rc<Self>, lp: &mut Loop, error: io::Error);
}

pub(crate) struct Link {
    socket: Fd,
    /// The protocol owns the link, and the loop owns the protocol, so the end of the loop frees both.
    protocol: Cell<Option<(Weak<dyn Protocol>, Ticket)>>,
    queued: RefCell<Option<Outgoing>>,
    /// Narrow, as are the other counts, since every idle connection pays for them. It saturates.
    sending_bytes: Cell<u32>,
    /// What the kernel held undelivered when it was last asked.
    undelivered_kib: Cell<u16>,
    send: Cell<Option<OpId>>,
    receive: Cell<Option<OpId>>,
    style: Cell<Style>,
    flow: Cell<Flow>,
    moved: Cell<u16>,
    refusal: Cell<Refusal>,
    corked: Cell<bool>,
    resets: Cell<bool>,
    in_background: Cell<bool>,
    /// Looked up only if somebody asks.
    peer: Cell<Option<Box<Peer>>>,
    tls: Cell<Option<Box<Session>>>,
    _seat: Option<Seat>,
}

/// How the next receive is made.
#[derive(Clone, Copy, PartialEq)]
enum Style {
    /// Once, since many connections bring one request and close, and a repeating receive costs a cancel.
    First,
    /// Repeating, into the loop's shared buffers: the cheapest, but it takes all that a peer sends.
    Repeating,
    /// One at a time, for a peer that has filled a shared buffer.
    Single,
    /// As `Single`, between inputs that were large.
    Resting,
    /// Into a buffer of its own, whose size is this power of two. `is_due` if bytes are there for it already.
    Bulk { power: u8, is_due: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Paused,
    Open,
    Ended,
    Closed,
}

/// What a failed send means.
#[derive(Clone, Copy, PartialEq)]
enum Refusal {
    Fatal,
    Tolerated,
    Met,
}

impl Link {
    pub fn new(socket: Fd, seat: Option<Seat>) -> Rc<Self> {
        Rc::new(Self {
            socket,
            protocol: Cell::new(None),
            queued: RefCell::new(None),
            sending_bytes: Cell::new(0),
            undelivered_kib: Cell::new(0),
            send: Cell::new(None),
            receive: Cell::new(None),
            style: Cell::new(Style::First),
            flow: Cell::new(Flow::Paused),
            moved: Cell::new(0),
            refusal: Cell::new(Refusal::Fatal),
            corked: Cell::new(false),
            resets: Cell::new(false),
            in_background: Cell::new(false),
            peer: Cell::new(None),
            tls: Cell::new(None),
            _seat: seat,
        })
    }

    /// Keeps `protocol` until the link closes. The link starts paused.
    pub fn attach<P: Protocol + 'static>(&self, lp: &mut Loop, protocol: &Rc<P>) {
        self.detach(lp);
        self.protocol.set(Some((Rc::<P>::downgrade(protocol), lp.keep(protocol.clone()))));
    }

    fn detach(&self, lp: &mut Loop) {
        if let Some((_, kept)) = self.protocol.take() {
            lp.release(kept);
        }
    }

    fn protocol(&self) -> Option<Rc<dyn Protocol>> {
        let attached = self.protocol.take()?;
        let protocol = attached.0.upgrade();
        self.protocol.set(Some(attached));
        protocol
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    /// Keeps the kernel from taking more than `bytes` that it cannot send yet.
    pub fn limit_unsent(&self, bytes: u32) {
        let _ = SockRef::from(&self.socket).set_tcp_notsent_lowat(bytes);
    }

    /// For a client, whose server may answer and close in the middle of a request. After a send has failed, what
    /// has arrived is still delivered, and only then does the link fail.
    pub fn read_on_when_refused(&self, tolerant: bool) {
        if self.refusal.get() != Refusal::Met {
            self.refusal.set(if tolerant { Refusal::Tolerated } else { Refusal::Fatal });
        }
    }

    #[inline]
    pub fn resume(self: &Rc<Self>, lp: &mut Loop) {
        if self.flow.get() == Flow::Paused {
            self.flow.set(Flow::Open);
            self.keep_receiving(lp);
        }
    }

    pub fn pause(&self, lp: &mut Loop) {
        if self.flow.get() == Flow::Open {
            self.flow.set(Flow::Paused);
            if self.style.get() == Style::Repeating {
                self.receive.get().map(|receive| lp.cancel(receive));
            }
        }
    }

    /// Receives while `feed` has room. `wake` is called when that should be looked at again.
    pub fn fill(self: &Rc<Self>, lp: &mut Loop, feed: &Feed, wake: impl FnOnce(&mut Loop) + 'static) {
        if feed.is_full() {
            self.pause(lp);
            feed.on_demand(wake);
        } else {
            self.receive_at_most(feed.capacity());
            self.resume(lp);
            feed.on_abandon(wake);
        }
    }

    /// Keeps the next receive to about `bytes`, or to one shared buffer.
    fn receive_at_most(&self, bytes: usize) {
        if let Style::Bulk { power, is_due } = self.style.get() {
            let power = power.min(bytes.max(1).ilog2() as u8);
            self.style.set(if 1 << power > Lent::CAPACITY {
                Style::Bulk { power, is_due }
            } else {
                Style::Single
            });
        }
    }

    /// Says that no large input is under way, so that the link does not wait with a buffer of its own.
    #[inline]
    pub fn expect_little(&self, lp: &mut Loop) {
        if let Style::Bulk { is_due: false, .. } = self.style.get() {
            self.restyle(lp, Style::Resting);
        }
    }

    /// Undoes [`Self::expect_little`], since a peer that has sent much will mostly do so again.
    #[inline]
    pub fn expect_as_before(&self, lp: &mut Loop) {
        if self.style.get() == Style::Resting {
            self.restyle(lp, Style::Bulk { power: MAX_RECEIVE_BYTES.ilog2() as u8, is_due: false });
        }
    }

    /// A receive that is pending is made anew.
    fn restyle(&self, lp: &mut Loop, style: Style) {
        self.style.set(style);
        if let Some(receive) = self.receive.get() {
            lp.cancel(receive);
        }
    }

    /// Makes one receive at a time from now on, since a repeating one takes all that a peer sends.
    pub fn stop_repeating(&self, lp: &mut Loop) {
        if self.style.get() == Style::Repeating {
            self.restyle(lp, Style::Single);
        }
    }

    /// Says whether waiting for input lets the loop end.
    pub fn set_in_background(&self, lp: &mut Loop, in_background: bool) {
        self.in_background.set(in_background);
        self.receive.get().inspect(|&receive| lp.set_awaited(receive, !in_background));
    }

    fn keep_receiving(self: &Rc<Self>, lp: &mut Loop) {
        if self.flow.get() == Flow::Open
            && self.receive.get().is_none()
            && self.with_tls(|tls| tls.is_away()) != Some(true)
        {
            let socket = self.socket.clone();
            let op = match self.style.get() {
                Style::Bulk { power, .. } => {
                    Op::ReceiveInto { socket, buffer: Vec::with_capacity(1 << power) }
                }
                style => Op::Receive { socket, repeat: style == Style::Repeating },
            };
            let receive = lp.subscribe(op, self.clone());
            self.receive.set(Some(receive));
            if self.in_background.get() {
                lp.set_awaited(receive, false);
            }
        }
    }

    fn adapt(&self, lp: &mut Loop, count: usize, more_waiting: bool) {
        let filled = count >= Lent::CAPACITY;
        let bulk = |bytes: usize| Style::Bulk { power: bytes.ilog2() as u8, is_due: more_waiting };
        self.style.set(match self.style.get() {
            // Nothing may come while a step of the handshake is being computed.
            _ if self.is_handshaking() => Style::First,
            Style::First | Style::Repeating if !filled => Style::Repeating,
            Style::Repeating => {
                self.receive.get().map(|receive| lp.cancel(receive));
                Style::Single
            }
            Style::Bulk { .. } if filled => bulk((count * 2).next_power_of_two().min(MAX_RECEIVE_BYTES)),
            _ if filled && more_waiting => bulk(MAX_RECEIVE_BYTES / 2),
            _ => Style::Single,
        });
    }

    pub fn is_closed(&self) -> bool {
        self.flow.get() == Flow::Closed
    }

    /// Lets go of the protocol and the backlog. The socket closes when its operations have ended.
    pub fn close(&self, lp: &mut Loop) {
        if !self.is_closed() {
            if self.is_secure() && self.is_drained() && !self.resets.get() {
                self.end_output();
                self.say_goodbye();
            }
            for op in [self.receive.get(), self.send.get(), self.with_tls(|tls| tls.job).flatten()]
                .into_iter()
                .flatten()
            {
                lp.cancel(op);
            }
            self.flow.set(Flow::Closed);
            self.queued.take();
            self.detach(lp);
        }
    }

    /// Makes the close a reset, so that the peer cannot take what it has for complete.
    pub fn reset_on_close(&self) {
        self.resets.set(true);
        let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
    }

    fn fail(&self, lp: &mut Loop, error: io::Error) {
        let protocol = self.protocol();
        self.resets.set(true);
        self.close(lp);
        if let Some(protocol) = protocol {
            protocol.failed(lp, error);
        }
    }
}

impl Subscriber for Link {
    fn complete(self: Rc<Self>, lp: &mut Loop, completion: Completion) {
        if completion.last {
            self.receive.set(None);
        }
        let Some(protocol) = self.protocol().filter(|_| self.flow.get() != Flow::Ended) else { return };
        match (completion.result, completion.payload) {
            (Ok(0), _) if self.refusal.get() == Refusal::Met => {
                self.fail(lp, io::ErrorKind::ConnectionReset.into())
            }
            (Ok(0), _) if self.is_handshaking() => {
                self.fail(
                    lp,
                    io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the connection ended during its TLS handshake",
                    ),
                );
            }
            (Ok(0), _) => {
                self.flow.set(Flow::Ended);
                protocol.ended(lp);
            }
            (Ok(count), payload) => {
                self.note_moved(count);
                self.adapt(lp, count, completion.more_waiting);
                match payload {
                    Payload::Lent(bytes) => self.deliver(lp, protocol, Input::borrowed(&bytes)),
                    Payload::Buffer(bytes) if count * 4 < bytes.capacity() => {
                        self.deliver(lp, protocol, Input::borrowed(&bytes))
                    }
                    Payload::Buffer(bytes) => self.deliver(lp, protocol, Input::shared(&Bytes::from(bytes))),
                    _ => unreachable!("a receive brings bytes"),
                }
            }
            (Err(error), _) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                return lp.await_buffers(move |lp| self.keep_receiving(lp));
            }
            (Err(error), _) if error.raw_os_error() == Some(libc::ECANCELED) => {}
            (Err(error), _) => self.fail(lp, error),
        }
        self.keep_receiving(lp);
    }
}
