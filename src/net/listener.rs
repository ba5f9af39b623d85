//! Listening sockets, and accepting from them.

use std::cell::{Cell, RefCell};
use std::fs::Permissions;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::panic::Location;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockAddr, SockRef, Socket, Type};

use super::spread::{Admit, Group, Membership, Seat};
use super::{Address, Link, Stream};
use crate::error::{Notice, context};
use crate::reactor::{Callback, Loop, OpId, Site, Subscriber};
use crate::sys::{Completion, Fd, Op, Payload, Readiness};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// With no descriptor to be had, an accept fails at once, even if nobody waits.
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// A listening socket. Clones share it, across threads too, and it closes with the last.
///
/// When several loops accept from one listener, its connections are spread evenly over them.
#[derive(Clone)]
pub struct Listener {
    socket: Fd,
    address: Address,
    group: Arc<Group>,
}

impl Listener {
    /// Listens on a TCP address. Port 0 picks a free one, and `[::]` takes IPv4 too.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::bind_with(&address.into(), false, || Ok(()))
    }

    /// As [`bind`](Self::bind), but `[::]` leaves IPv4 to another listener.
    pub fn bind_v6_only(address: SocketAddr) -> io::Result<Self> {
        Self::bind_with(&address.into(), true, || Ok(()))
    }

    /// Listens on a Unix socket, which it makes. A socket at `path` that nobody listens on is replaced.
    #[track_caller]
    pub fn bind_unix(lp: &mut Loop, path: impl AsRef<Path>, done: impl Callback<io::Result<Self>>) -> OpId {
        let path = path.as_ref().to_owned();
        lp.offload(move || Self::bind_unix_blocking(&path), |lp, listener| done(lp, listener.flatten()))
    }

    /// As [`bind_unix`](Self::bind_unix), for start-up: it waits for the filesystem.
    pub fn bind_unix_blocking(path: &Path) -> io::Result<Self> {
        Self::bind_unix_with_mode(path, |mode| mode)
    }

    /// As [`bind_unix_blocking`](Self::bind_unix_blocking). Before any client can connect, the socket gets the
    /// mode that `choose` makes of the one from the umask. Connecting takes permission to write.
    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    pub fn bind_unix_with_mode(path: &Path, choose: fn(u32) -> u32) -> io::Result<Self> {
        let is_socket = std::fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            let _ = std::fs::remove_file(path);
        }
        let address = SockAddr::unix(path)
            .map_err(|error| context(error, format_args!("cannot listen on {}", path.display())))?;
        Self::bind_with(&address, false, || {
            let mode = std::fs::symlink_metadata(path)?.mode() & 0o777;
            match choose(mode) {
                chosen if chosen == mode => Ok(()),
                chosen => std::fs::set_permissions(path, Permissions::from_mode(chosen)),
            }
        })
    }

    fn bind_with(
        address: &SockAddr,
        only_v6: bool,
        before_listening: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Self> {
        let bind = || {
            let socket = Socket::new(address.domain(), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(only_v6)?;
            }
            socket.bind(address)?;
            before_listening()?;
            socket.listen(BACKLOG)?;
            Self::adopt(socket.into())
        };
        bind().map_err(|error| {
            context(error, format_args!("cannot listen on {}", Address::from_socket(address)))
        })
    }

    /// Takes over a socket that already listens, such as one passed by a service manager.
    pub fn adopt(socket: OwnedFd) -> io::Result<Self> {
        let options = SockRef::from(&socket);
        let address = Address::from_socket(&options.local_addr()?);
        options.set_nonblocking(true)?;
        if address.tcp().is_some() {
            // Connections inherit these. Output is already gathered, and a lingering close would block.
            options.set_tcp_nodelay(true)?;
            options.set_linger(None)?;
            options.set_tcp_keepalive(&super::keepalive::PROBES)?;
        }
        Ok(Self { socket: Fd::socket(socket), address, group: Arc::default() })
    }

    /// Where it listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Calls `on_connection` with each connection that falls to this loop, until cancelled.
    ///
    /// When the process is out of descriptors, clients wait in the backlog until it has some again.
    #[track_caller]
    pub fn accept(
        &self,
        lp: &mut Loop,
        on_connection: impl FnMut(&mut Loop, Stream) + 'static,
    ) -> io::Result<OpId> {
        self.accept_or(lp, on_connection, |_| ())
    }

    /// As [`accept`](Self::accept), and calls `on_shortage` whenever a client waits for a descriptor.
    #[track_caller]
    pub(crate) fn accept_or(
        &self,
        lp: &mut Loop,
        on_connection: impl FnMut(&mut Loop, Stream) + 'static,
        on_shortage: impl Fn(&mut Loop) + 'static,
    ) -> io::Result<OpId> {
        let door = Rc::new(Door { on_connection: RefCell::new(on_connection), site: Location::caller() });
        let acceptor = Rc::new(Acceptor {
            membership: Membership::join(lp, &self.group, door)?,
            listener: self.clone(),
            accept: Cell::new(None),
            on_shortage: Box::new(on_shortage),
        });
        acceptor.start(lp);
        Ok(lp.cancellable(move |lp| {
            acceptor.accept.take().map(|accept| lp.cancel(accept));
            acceptor.membership.leave(lp);
        }))
    }
}

struct Door<F> {
    on_connection: RefCell<F>,
    site: Site,
}

impl<F: FnMut(&mut Loop, Stream)> Admit for Door<F> {
    fn admit(&self, lp: &mut Loop, socket: Fd, seat: Seat) {
        lp.blame(self.site);
        lp.shield(|lp| self.on_connection.borrow_mut()(lp, Stream::new(Link::new(socket, Some(seat)))));
    }
}

struct Acceptor {
    listener: Listener,
    membership: Membership,
    /// The latest accept; `None` once cancelled.
    accept: Cell<Option<OpId>>,
    on_shortage: Box<dyn Fn(&mut Loop)>,
}

impl Acceptor {
    fn start(self: &Rc<Self>, lp: &mut Loop) {
        self.accept
            .set(Some(lp.subscribe(Op::Accept { listener: self.listener.socket.clone() }, self.clone())));
    }
}

impl Subscriber for Acceptor {
    fn complete(self: Rc<Self>, lp: &mut Loop, completion: Completion) {
        if let Payload::Fd(socket) = completion.payload {
            self.membership.place(lp, socket);
        }
        if completion.last && self.accept.get().is_some() {
            match completion.result {
                Err(error) if error.raw_os_error() != Some(libc::ECONNABORTED) => {
                    static FAILING: Notice = Notice::new();
                    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
                        && self.listener.socket.is_ready(Readiness::Readable)
                    {
                        (self.on_shortage)(lp);
                    }
                    if FAILING.is_due() {
                        tracing::warn!("cannot accept on {}: {error}; clients wait", self.listener.address);
                    }
                    lp.set_timeout(RETRY_AFTER, move |lp| _ = self.accept.get().map(|_| self.start(lp)));
                }
                _ => self.start(lp),
            }
        }
    }
}
