//! A server, as a program sets it up and stops it.

use std::cell::RefCell;
use std::io;
use std::panic::Location;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::accept::Entrance;
use super::clients::ClientLimits;
use super::context::{Context, Endpoint};
use super::limits::Limits;
use super::policy::HeaderPolicy;
use super::record::Record;
use super::request::Request;
use super::service::Handler;
use crate::net::{Address, Listener};
use crate::reactor::{Loop, OpId, Stored};

/// Makes a server that calls `handler` for each request.
///
/// ```no_run
/// use ringloop::http;
///
/// ringloop::run(|lp| {
///     let server = http::create_server(|lp, _request, response| response.send(lp, "Hello\n"));
///     server.listen(lp, "127.0.0.1:8080").expect("a free port");
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[track_caller]
pub fn create_server(handler: impl Handler) -> Server {
    Server { context: Context::new(Box::new(handler), Location::caller()), accepts: Rc::default() }
}

/// An HTTP server on one loop. Clones are the same server, and it goes on serving when they are dropped.
///
/// For more cores, make a server on each loop and have them all [`serve`](Self::serve) one [`Listener`].
#[derive(Clone)]
pub struct Server {
    context: Rc<Context>,
    accepts: Rc<RefCell<Vec<Accept>>>,
}

struct Accept {
    endpoint: Weak<Endpoint>,
    op: OpId,
}

impl Server {
    /// Listens on `address`, an IP address and a port, and returns it with the port that 0 became.
    pub fn listen(&self, lp: &mut Loop, address: &str) -> io::Result<Address> {
        let invalid = |_| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is not an IP address and port"))
        };
        let listener = Listener::bind(address.parse().map_err(invalid)?)?;
        self.serve(lp, &listener)?;
        Ok(listener.address().clone())
    }

    /// Serves this loop's share of the connections of `listener`.
    pub fn serve(&self, lp: &mut Loop, listener: &Listener) -> io::Result<()> {
        let endpoint = Endpoint::new(&self.context, listener.address().clone());
        let entrance = Entrance::new(Rc::clone(&endpoint));
        let connections = Rc::clone(&self.context.connections);
        let make_room = move |lp: &mut Loop| connections.free_descriptors(lp);
        let op = listener.accept_or(lp, move |lp, stream| entrance.admit(lp, stream), make_room)?;
        self.accepts.borrow_mut().push(Accept { endpoint: Rc::downgrade(&endpoint), op });
        Ok(())
    }

    /// Stops accepting at `address`. Its open connections end after their next response.
    pub fn stop_serving(&self, lp: &mut Loop, address: &Address) {
        self.stop_accepting(lp, |endpoint| endpoint.listener.address == *address);
    }

    /// Says whether connections to `address` start with a PROXY header, of version 1 or 2. If they do,
    /// only [trusted proxies](Self::set_trusted_proxies) may connect there.
    pub fn expect_proxy_header(&self, address: &Address, expected: bool) {
        if let Some(endpoint) = self.endpoint(address) {
            endpoint.expects_proxy_header.set(expected);
        }
    }

    /// Has new connections to `address`, which is being served, speak TLS or not. HTTP/2 is offered by
    /// ALPN; without TLS it is there for clients that know beforehand.
    #[cfg(feature = "tls")]
    pub fn set_tls(&self, address: &Address, acceptor: Option<crate::net::tls::Acceptor>) {
        if let Some(endpoint) = self.endpoint(address) {
            endpoint
                .tls
                .replace(acceptor.map(|acceptor| acceptor.with_protocols(&["h2", "http/1.1", "http/1.0"])));
        }
    }

    /// Names the proxies that may say who their client is. There are none by default.
    pub fn set_trusted_proxies(&self, networks: impl IntoIterator<Item = ipnet::IpNet>) {
        self.context.trusted.borrow_mut().networks = networks.into_iter().collect();
    }

    /// Says whether peers on a Unix socket count as [trusted proxies](Self::set_trusted_proxies), which they
    /// do not by default.
    pub fn trust_unix_peers(&self, trusted: bool) {
        self.context.trusted.borrow_mut().unix_peers = trusted;
    }

    /// Limits what each client may do, which nothing does by default.
    pub fn set_client_limits(&self, limits: Option<ClientLimits>) {
        self.context.client_limits.replace(limits);
    }

    /// Has `choose` name the header policy for a refusal that comes before the handler is called, such as a
    /// 413 or a 429. It gets the listener's address, and the request unless that could not be read.
    pub fn set_refusal_policy(
        &self,
        choose: impl Fn(&Address, Option<&Request<'_>>) -> Option<Rc<HeaderPolicy>> + 'static,
    ) {
        self.context.refusal_policy.replace(Some(Box::new(choose)));
    }

    /// Calls `observer` after the end of each exchange, also one that was refused or cut short. It replaces
    /// any earlier one.
    pub fn on_exchange(&self, observer: impl FnMut(&mut Loop, &Record<'_>) + 'static) {
        self.context.reporter.set_observer(Box::new(observer));
    }

    /// Calls `listener` whenever the last connection has been closed for `length`. It replaces any earlier one.
    pub fn on_quiet(&self, length: Duration, listener: impl Fn(&mut Loop) + 'static) {
        self.context.connections.on_quiet(length, Rc::new(listener));
    }

    /// How many requests the handler has been called with.
    pub fn requests(&self) -> u64 {
        self.context.requests.get()
    }

    /// Replaces the limits, for open connections too.
    pub fn set_limits(&self, limits: Limits) {
        self.context.limits.set(limits);
        self.context.connections.set_limits(limits);
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.context.connections.count()
    }

    /// Stops accepting, finishes the requests in flight, and calls `done` when the last connection has
    /// closed. Those still open after `deadline` are cut.
    ///
    /// Idle connections, tunnels and event streams end after half a second. An event stream that answers
    /// another method than GET may be finite, and goes on until it is silent for a second.
    #[track_caller]
    pub fn close(&self, lp: &mut Loop, deadline: Duration, done: impl FnOnce(&mut Loop) + 'static) {
        self.stop_accepting(lp, |_| true);
        self.context.connections.close(lp, deadline, Stored::new(|lp, ()| done(lp)));
    }

    fn endpoint(&self, address: &Address) -> Option<Rc<Endpoint>> {
        let accepts = self.accepts.borrow();
        let mut endpoints = accepts.iter().filter_map(|accept| accept.endpoint.upgrade());
        endpoints.find(|endpoint| endpoint.listener.address == *address)
    }

    fn stop_accepting(&self, lp: &mut Loop, is_chosen: impl Fn(&Endpoint) -> bool) {
        self.accepts.borrow_mut().retain(|accept| {
            let Some(endpoint) = accept.endpoint.upgrade().filter(|endpoint| is_chosen(endpoint)) else {
                return true;
            };
            endpoint.is_retired.set(true);
            lp.cancel(accept.op);
            false
        });
    }
}
