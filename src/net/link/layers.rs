//! What may stand between a link's socket and its protocol: a PROXY header, and then TLS.

use std::any::Any;
use std::io;
use std::rc::Rc;

use socket2::SockRef;

use super::peer::{Announced, Peer};
use super::{Flow, Link, Protocol};
use crate::buf::Input;
use crate::net::tls::{Opened, Session};
use crate::net::{Address, proxy_header};
use crate::reactor::Loop;
use crate::sys::Outgoing;

impl Link {
    pub fn peer_address(&self) -> io::Result<Address> {
        let ask = || io::Result::Ok(Address::from_socket(&SockRef::from(&self.socket).peer_addr()?));
        let peer = self
            .peer
            .take()
            .map_or_else(|| ask().map(|address| Peer::known(address, Announced::Nothing)), Ok)?;
        let address = if let Peer::Known { address, .. } = &*peer { Ok(address.clone()) } else { ask() };
        self.peer.set(Some(peer));
        address
    }

    /// Lends the peer's address, and a place for something that is to last as long as the link. `None` if the
    /// peer is not known yet.
    pub fn with_peer<R>(&self, borrower: impl FnOnce(&Address, &mut Option<Box<dyn Any>>) -> R) -> Option<R> {
        let _looked_up = self.peer_address();
        let mut peer = self.peer.take()?;
        let result = if let Peer::Known { address, held, .. } = &mut *peer {
            Some(borrower(address, held))
        } else {
            None
        };
        self.peer.set(Some(peer));
        result
    }

    pub fn announced(&self) -> Announced {
        let peer = self.peer.take();
        let announced = if let Some(Peer::Known { announced, .. }) = peer.as_deref() {
            *announced
        } else {
            Announced::Nothing
        };
        self.peer.set(peer);
        announced
    }

    /// The input must start with a PROXY header, whose client then counts as the peer.
    pub fn expect_proxy_header(&self) {
        self.peer.set(Some(Box::new(Peer::Announcing(Vec::new()))));
    }

    #[cfg(feature = "tls")]
    pub(in crate::net) fn secure(&self, session: Session) {
        self.tls.set(Some(Box::new(session)));
    }

    /// `None` without TLS.
    #[inline]
    pub(super) fn with_tls<R>(&self, borrower: impl FnOnce(&mut Session) -> R) -> Option<R> {
        let mut session = self.tls.take()?;
        let result = borrower(&mut session);
        self.tls.set(Some(session));
        Some(result)
    }

    #[inline]
    pub fn is_secure(&self) -> bool {
        self.with_tls(|_| ()).is_some()
    }

    pub fn is_handshaking(&self) -> bool {
        self.with_tls(|session| session.is_handshaking()) == Some(true)
    }

    /// If the first input is plain text, the link drops its TLS, for the protocol to notice and refuse.
    pub fn let_plain_through(&self) {
        self.with_tls(|session| session.lets_plain_through = true);
    }

    /// What was agreed by ALPN.
    pub fn tls_protocol(&self) -> Option<Vec<u8>> {
        self.with_tls(|session| session.protocol().map(Into::into))?
    }

    /// After the end of the input: an error if TLS did not confirm it, since anyone can forge a FIN.
    pub fn confirm_end(&self) -> io::Result<()> {
        match self.with_tls(|session| session.peer_closed) {
            Some(false) => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the connection ended without closing its TLS",
            )),
            _ => Ok(()),
        }
    }

    /// After the end of the input: whether it ended in the middle of a TLS record.
    pub fn is_cut_within_record(&self) -> bool {
        self.with_tls(|session| session.is_within_record()) == Some(true)
    }

    /// No more output will be queued. Call it before the last flush.
    pub fn end_output(&self) {
        self.with_tls(Session::end_output);
    }

    #[inline]
    pub(super) fn next_output(&self) -> Option<Outgoing> {
        let queued = &mut *self.queued.borrow_mut();
        self.with_tls(|session| session.seal(queued)).unwrap_or_else(|| queued.take())
    }

    /// Sends an alert or the end of TLS if the socket takes it at once, since the link is closing.
    pub(super) fn say_goodbye(&self) {
        if let Some(last) =
            self.with_tls(|session| session.seal(&mut None)).flatten().filter(|_| self.send.get().is_none())
        {
            let _ = SockRef::from(&self.socket).send_with_flags(
                last.contiguous().unwrap_or_default(),
                libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            );
        }
    }

    #[inline]
    pub(super) fn deliver(self: &Rc<Self>, lp: &mut Loop, protocol: Rc<dyn Protocol>, input: Input<'_>) {
        let mut peer = self.peer.take();
        let Some(Peer::Announcing(start)) = peer.as_deref_mut() else {
            self.peer.set(peer);
            return self.decrypt(lp, protocol, input);
        };
        start.extend_from_slice(input.bytes);
        match proxy_header::parse(start) {
            Ok(None) => self.peer.set(peer),
            Ok(Some(header)) => {
                let known = match header.client.map(Address::Tcp) {
                    Some(client) if header.is_secure => Ok(Peer::known(client, Announced::SecureClient)),
                    Some(client) => Ok(Peer::known(client, Announced::PlainClient)),
                    None => self.peer_address().map(|balancer| Peer::known(balancer, Announced::Nobody)),
                };
                match known {
                    Ok(known) => self.peer.set(Some(known)),
                    Err(error) => return self.reject(lp, error),
                }
                if header.length < start.len() {
                    self.decrypt(lp, protocol, Input::borrowed(&start[header.length..]));
                }
            }
            Err(error) => self.reject(lp, error),
        }
    }

    #[inline]
    fn decrypt(self: &Rc<Self>, lp: &mut Loop, protocol: Rc<dyn Protocol>, input: Input<'_>) {
        let is_plain = |session: &mut Box<Session>| {
            std::mem::take(&mut session.lets_plain_through) && input.bytes[0].is_ascii_uppercase()
        };
        let mut tls = self.tls.take();
        tls.take_if(is_plain);
        let Some(mut session) = tls else { return protocol.received(lp, input) };
        let (handshaking, connection) = (session.is_handshaking(), session.lend());
        self.tls.set(Some(session));
        if handshaking {
            let (this, input, lane) = (Rc::downgrade(self), input.bytes.to_vec(), lp.computing_lane());
            let opened = move |lp: &mut Loop, opened| _ = this.upgrade().map(|this| this.opened(lp, opened));
            let job = lp.offload_in(&lane, move || Opened::new(connection, &input), opened);
            self.with_tls(|session| session.job = Some(job));
        } else {
            self.opened(lp, Ok(Opened::new(connection, input.bytes)));
        }
    }

    fn opened(self: &Rc<Self>, lp: &mut Loop, opened: io::Result<Opened>) {
        let plain = match opened
            .and_then(|opened| self.with_tls(|session| session.restore(opened)).expect("it lent this"))
        {
            Ok(plain) => plain,
            Err(error) => return self.reject(lp, error),
        };
        if let Some(protocol) = self.protocol().filter(|_| !plain.is_empty()) {
            protocol.received(lp, Input::borrowed(&plain));
        }
        if let Some(protocol) =
            self.protocol().filter(|_| self.confirm_end().is_ok() && self.flow.get() != Flow::Ended)
        {
            self.flow.set(Flow::Ended);
            protocol.ended(lp);
        }
        self.flush(lp);
        self.keep_receiving(lp);
    }

    fn reject(&self, lp: &mut Loop, error: io::Error) {
        tracing::debug!("closed a connection: {error}");
        self.say_goodbye();
        self.fail(lp, error);
    }
}
