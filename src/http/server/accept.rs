//! What a connection must pass to get in, and the choice of its protocol.

use std::cell::Cell;
use std::io;
use std::rc::{Rc, Weak};

use http::StatusCode;

use super::clients::ClientLimits;
use super::connections::{Deadline, Member, inspect_link};
use super::context::Endpoint;
use super::deadlines::{Place, Signs, Wait};
use super::{h1, h2};
use crate::buf::Input;
use crate::error::RequestError;
use crate::net::{Link, Protocol, Stream};
use crate::proto::h2::PREFACE;
use crate::reactor::{Loop, later};

/// The start of HTTP/2's preface, which no request of HTTP/1 has.
const H2_FIRST_LINE: &[u8] = PREFACE.split_at(16).0;

/// A listener's way in. It lives for as long as an accept can still bring a connection, which is a little
/// past its cancel.
pub(super) struct Entrance(Rc<Endpoint>);

impl Entrance {
    pub fn new(endpoint: Rc<Endpoint>) -> Self {
        endpoint.server.connections.open_entrance();
        Self(endpoint)
    }

    pub fn admit(&self, lp: &mut Loop, stream: Stream) {
        let Endpoint { server, listener, tls, expects_proxy_header, .. } = &*self.0;
        let stream = match &*tls.borrow() {
            Some(acceptor) => acceptor.accept(stream),
            None => Ok(stream),
        };
        let link = match stream {
            Ok(stream) => stream.into_link(),
            Err(error) => return tracing::error!("{error}"),
        };
        link.let_plain_through();
        if expects_proxy_header.get() {
            if !link.peer_address().is_ok_and(|peer| server.trusted.borrow().includes(peer.ip())) {
                return tracing::debug!(
                    "closed a connection to {}: it is not from a trusted proxy",
                    listener.address
                );
            }
            link.expect_proxy_header();
        }
        let has_place = |limits: &ClientLimits| limits.place(&*link, &server.trusted.borrow()).is_some();
        if server.client_limits.borrow().as_ref().is_none_or(has_place) && server.connections.make_room(lp) {
            Newcomer::open(lp, Rc::clone(&self.0), link);
        }
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        let connections = Rc::clone(&self.0.server.connections);
        later(move |lp| connections.close_entrance(lp));
    }
}

/// A connection until its first bytes, or ALPN, have said which protocol it speaks.
struct Newcomer {
    endpoint: Rc<Endpoint>,
    link: Rc<Link>,
    deadline: Deadline,
    /// The link began with TLS, and drops it for a client that sends plain text.
    needs_tls: bool,
    /// So much of HTTP/2's first line has come.
    matched: Cell<usize>,
}

impl Newcomer {
    fn open(lp: &mut Loop, endpoint: Rc<Endpoint>, link: Rc<Link>) {
        let newcomer = Rc::new_cyclic(|this: &Weak<Self>| Self {
            deadline: endpoint.server.connections.join(lp, this.clone()),
            needs_tls: link.is_secure(),
            matched: Cell::new(0),
            endpoint,
            link,
        });
        newcomer.link.attach(lp, &newcomer);
        newcomer.link.resume(lp);
    }

    fn choose(&self, lp: &mut Loop, input: Input<'_>) {
        let endpoint = Rc::clone(&self.endpoint);
        let link = Rc::clone(&self.link);
        if self.needs_tls && !link.is_secure() {
            let cause = "this port speaks HTTPS, and the request was plain HTTP";
            let connection = h1::Connection::open(lp, endpoint, link, self.deadline);
            return connection.refuse(lp, RequestError::new(StatusCode::BAD_REQUEST, cause));
        }
        let is_h2 = match self.needs_tls {
            true => link.tls_protocol().as_deref() == Some(b"h2"),
            false if input.bytes.len() < H2_FIRST_LINE.len() && H2_FIRST_LINE.starts_with(input.bytes) => {
                return self.matched.set(input.bytes.len());
            }
            false => input.bytes.starts_with(H2_FIRST_LINE),
        };
        if is_h2 {
            h2::Connection::open(lp, endpoint, link, self.deadline).received(lp, input);
        } else {
            h1::Connection::open(lp, endpoint, link, self.deadline).received(lp, input);
        }
    }

    fn close(&self, lp: &mut Loop) {
        if !self.link.is_closed() {
            self.link.close(lp);
            self.endpoint.server.connections.leave(lp, self.deadline);
        }
    }
}

impl Protocol for Newcomer {
    fn received(self: Rc<Self>, lp: &mut Loop, input: Input<'_>) {
        match self.matched.get() {
            0 => self.choose(lp, input),
            matched => self.choose(lp, Input::borrowed(&[&H2_FIRST_LINE[..matched], input.bytes].concat())),
        }
    }

    fn ended(self: Rc<Self>, lp: &mut Loop) {
        self.close(lp);
    }

    fn sent(self: Rc<Self>, _: &mut Loop) {}

    fn failed(self: Rc<Self>, lp: &mut Loop, _: io::Error) {
        self.endpoint.server.connections.leave(lp, self.deadline);
    }
}

impl Member for Newcomer {
    fn time_out(self: Rc<Self>, lp: &mut Loop, _: Place, _: Wait) {
        self.close(lp);
    }

    fn inspect(&self, lp: &mut Loop, wait: Wait) -> Signs {
        inspect_link(&self.link, lp, wait)
    }

    fn abort(self: Rc<Self>, lp: &mut Loop) {
        self.close(lp);
    }
}
