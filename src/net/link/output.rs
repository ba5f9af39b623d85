//! A link's sending half.

use std::cell::RefMut;
use std::io;
use std::net::Shutdown;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use socket2::SockRef;

use super::{Flow, Link, Refusal};
use crate::buf::SendQueue;
use crate::reactor::Loop;
use crate::sys::{Completion, Op, Outgoing, Payload, Readiness};

/// Once a peer has half-closed, the ring's poll wakes at once whatever it waits for, so a send to a full
/// socket gives up with `EAGAIN`. Room is then looked for by the clock, at doubling intervals.
const LOOKS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_millis(256);

impl Link {
    /// The output that has not been handed to the kernel. It leaves on [`Self::flush`].
    #[inline]
    pub fn output(&self) -> RefMut<'_, SendQueue> {
        RefMut::map(self.queued.borrow_mut(), |queued| &mut **queued.get_or_insert_with(Outgoing::take))
    }

    /// Bytes of output that the socket has not taken yet.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.sending_bytes.get() as usize
            + self.with_tls(|tls| tls.unsealed_bytes()).unwrap_or(0)
            + self.queued.borrow().as_ref().map_or(0, |queued| queued.len())
    }

    /// While corked, the end of the output waits to share a packet with a file or the close that follows.
    pub fn cork(&self, corked: bool) {
        self.corked.set(corked);
    }

    #[inline]
    pub fn flush(self: &Rc<Self>, lp: &mut Loop) {
        if self.send.get().is_none()
            && self.refusal.get() != Refusal::Met
            && let Some(output) = self.next_output()
        {
            self.transmit(lp, output);
        }
    }

    #[inline]
    fn transmit(self: &Rc<Self>, lp: &mut Loop, output: Outgoing) {
        if output.is_empty() || self.is_closed() {
            return output.recycle();
        }
        self.sending_bytes.set(output.len().try_into().unwrap_or(u32::MAX));
        let (op, this) =
            (Op::Send { socket: self.socket.clone(), output, more: self.corked.get() }, self.clone());
        self.send.set(Some(lp.start(op, move |lp, completion| this.transmitted(lp, completion))));
    }

    /// For output that goes around the queue: calls [`Protocol::sent`] when the socket has room.
    pub fn await_room(self: &Rc<Self>, lp: &mut Loop) {
        let this = Rc::clone(self);
        let polled = move |lp: &mut Loop, completion: Completion| match completion.result {
            Ok(events) if events as i16 & (libc::POLLOUT | libc::POLLERR | libc::POLLHUP) == 0 => {
                this.look_for_room(lp, *LOOKS.start(), |this, lp| {
                    this.protocol().into_iter().for_each(|protocol| protocol.sent(lp))
                });
            }
            _ => this.transmitted(lp, completion),
        };
        self.send.set(Some(
            lp.start(Op::Poll { fd: self.socket.clone(), until: Readiness::Writable, repeat: false }, polled),
        ));
    }

    /// Stands in for a send in flight, until there is room or the link closes.
    fn look_for_room(
        self: &Rc<Self>,
        lp: &mut Loop,
        after: Duration,
        then: impl FnOnce(Rc<Self>, &mut Loop) + 'static,
    ) {
        let (this, waiting) = (Rc::clone(self), lp.cancellable(|_| ()));
        self.send.set(Some(waiting));
        lp.set_timeout(after, move |lp| {
            lp.settle(waiting);
            if !this.socket.is_ready(Readiness::Writable) && !this.is_closed() {
                return this.look_for_room(lp, (after * 2).min(*LOOKS.end()), then);
            }
            this.send.set(None);
            then(this, lp);
        });
    }

    /// Nothing is being sent or awaited.
    pub fn is_drained(&self) -> bool {
        self.send.get().is_none() && self.backlog() == 0
    }

    fn transmitted(self: Rc<Self>, lp: &mut Loop, completion: Completion) {
        self.send.set(None);
        if let Err(error) = completion.result {
            return match completion.payload {
                Payload::Output(rest) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.look_for_room(lp, *LOOKS.start(), |this, lp| this.transmit(lp, rest));
                }
                _ if self.refusal.get() == Refusal::Tolerated && self.flow.get() == Flow::Open => {
                    // Nothing more is sent, and the receive ends once it has brought what is there.
                    self.refusal.set(Refusal::Met);
                    let _ = SockRef::from(&self.socket).shutdown(Shutdown::Read);
                }
                _ => self.fail(lp, error),
            };
        }
        self.sending_bytes.set(0);
        if let (Ok(count), Payload::Output(_)) = (completion.result, &completion.payload) {
            self.note_moved(count);
        }
        if let Payload::Output(rest) = completion.payload {
            self.transmit(lp, rest);
        }
        if let Some(protocol) = self.protocol() {
            protocol.sent(lp);
        }
        self.flush(lp);
    }

    /// Tells the peer that the output is complete. The backlog must be empty.
    pub fn shut_down(&self) {
        // Not through the ring, where it would queue behind slow file operations.
        let _ = SockRef::from(&self.socket).shutdown(Shutdown::Write);
    }
}
