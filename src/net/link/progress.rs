//! Signs of a peer's progress, or of its leaving, that no completion brings.

use std::os::fd::AsFd;
use std::rc::Rc;

use nix::poll::{PollFd, PollFlags, PollTimeout};
use socket2::SockRef;

use super::{Flow, Link};
use crate::reactor::Loop;

/// A peer that has moved this much has made real progress.
const STRIDE_BYTES: u16 = 16 << 10;

impl Link {
    /// Counts bytes that have gone to the peer or come from it.
    #[inline]
    pub fn note_moved(&self, bytes: usize) {
        self.moved.update(|moved| moved.saturating_add(bytes.try_into().unwrap_or(u16::MAX)));
    }

    /// Whether the peer has made real progress since this last said so.
    pub fn has_made_a_stride(&self) -> bool {
        (self.moved.get() >= STRIDE_BYTES).then(|| self.moved.set(0)).is_some()
    }

    /// Whether the kernel holds output, and that has changed since this last said so.
    ///
    /// The kernel takes megabytes, and asks for more only when a third of them has gone. So a slow reader
    /// can go for minutes without a completion.
    pub fn is_draining(&self) -> bool {
        // In whole KiB, so that the answer to a ping is no change.
        let now = self.socket.unsent_bytes().map_or(0, |bytes| (bytes >> 10).try_into().unwrap_or(u16::MAX));
        let before = self.undelivered_kib.replace(now);
        self.note_moved(usize::from(before.saturating_sub(now)) << 10);
        now > 0 && now != before
    }

    /// Looks for the reset or the end that a paused link would not receive, and tells the protocol later.
    pub fn check_peer(self: &Rc<Self>, lp: &mut Loop) {
        let mut polled = [PollFd::new(self.socket.as_fd(), PollFlags::from_bits_retain(libc::POLLRDHUP))];
        if self.flow.get() != Flow::Paused || nix::poll::poll(&mut polled, PollTimeout::ZERO) != Ok(1) {
            return;
        }
        let this = Rc::clone(self);
        lp.defer(move |lp| match (SockRef::from(&this.socket).take_error(), this.protocol()) {
            (Ok(Some(error)), Some(_)) => this.fail(lp, error),
            (_, Some(protocol)) if this.flow.get() == Flow::Paused => protocol.ending(lp),
            _ => {}
        });
    }
}
