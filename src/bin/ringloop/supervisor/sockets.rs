//! The listening sockets that a plan needs: kept from the last plan, passed by systemd, or bound anew.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use ringloop::net::{Address, Listener};

use crate::plan::Plan;
use crate::process::bind_patiently;

const GROUP_MAY_CONNECT: u32 = 0o060;

#[derive(Clone, Default)]
pub struct Sockets {
    /// These are never closed, since they could not be had again.
    inherited: Vec<Listener>,
    /// By the address as the config has it, which may say port 0. `None` for an IPv6 address that this machine lacks.
    open: Vec<(Address, Option<Listener>)>,
}

impl Sockets {
    /// Takes the sockets of systemd's socket activation. Call it before there are threads.
    pub fn inherit() -> io::Result<Self> {
        let mut passed = listenfd::ListenFd::from_env();
        let count = passed.len();
        let take = |index| {
            let tcp = passed.take_tcp_listener(index).map(|socket| socket.map(OwnedFd::from));
            let socket =
                tcp.or_else(|_| passed.take_unix_listener(index).map(|socket| socket.map(OwnedFd::from)));
            Listener::adopt(
                socket
                    .ok()
                    .flatten()
                    .ok_or_else(|| io::Error::other("the socket unit may only have ListenStream= sockets"))?,
            )
        };
        Ok(Self { inherited: (0..count).map(take).collect::<io::Result<_>>()?, open: Vec::new() })
    }

    /// It blocks, and leaves `self` as it is.
    pub fn for_plan(&self, plan: &Plan) -> io::Result<Self> {
        let wanted = Vec::from_iter(plan.ports.iter().map(|port| &port.address).chain(&plan.metrics));
        let mut open = Vec::new();
        let mut lacking = Vec::new();
        for (index, &address) in wanted.iter().enumerate() {
            let earlier = wanted[..index].iter().filter(|&&other| other == address).count();
            if earlier > 0 && address.tcp().is_none_or(|tcp| tcp.port() != 0) {
                return Err(io::Error::other(format!(
                    "`metrics` needs an address of its own, and a site has {address}"
                )));
            }
            let before = self.open.iter().filter(|(known, _)| known == address).nth(earlier);
            // A reload that brings in an address is told if it cannot be had.
            let may_be_lacking = self.open.is_empty() || before.is_some();
            let listener = match before
                .and_then(|(_, kept)| kept.clone())
                .map_or_else(|| self.obtain(address, &wanted), Ok)
            {
                Ok(listener) => Some(listener),
                Err(error) if may_be_lacking && lacks_ipv6(address, &error) => {
                    lacking.push(error);
                    None
                }
                Err(error) => return Err(self.explain(address, error)),
            };
            open.push((address.clone(), listener));
        }
        if open[..plan.ports.len()].iter().all(|(_, listener)| listener.is_none()) {
            return Err(self.explain(wanted[0], lacking.swap_remove(0)));
        }
        for error in lacking {
            tracing::warn!("{error}; going on without it until a reload");
        }
        let used = Vec::from_iter(open.iter().filter_map(|(_, listener)| Some(listener.as_ref()?.address())));
        for unused in self.inherited.iter().filter(|listener| !used.contains(&listener.address())) {
            tracing::warn!("systemd listens on {} for us, but no site has that address", unused.address());
        }
        Ok(Self { inherited: self.inherited.clone(), open })
    }

    /// Takes systemd's socket for `address`, or binds one. `[::]` means all addresses, so without IPv6 it is `0.0.0.0`.
    fn obtain(&self, address: &Address, all: &[&Address]) -> io::Result<Listener> {
        if let Some(passed) = self.inherited.iter().find(|listener| listener.address() == address) {
            return Ok(passed.clone());
        }
        let tcp = match address {
            Address::Unix(path) => {
                return bind_patiently(|| {
                    Listener::bind_unix_with_mode(path, |mode| mode | GROUP_MAY_CONNECT)
                });
            }
            Address::Tcp(tcp) => *tcp,
        };
        let has_own_ipv4 = all
            .iter()
            .filter_map(|other| other.tcp())
            .any(|other| other.is_ipv4() && other.port() == tcp.port());
        match bind_patiently(|| if has_own_ipv4 { Listener::bind_v6_only(tcp) } else { Listener::bind(tcp) })
        {
            Err(error) if lacks_ipv6(address, &error) && tcp.ip().is_unspecified() && !has_own_ipv4 => {
                let ipv4 = Address::Tcp(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), tcp.port()));
                tracing::warn!("this machine has no IPv6, so {ipv4} stands in for {address}");
                self.obtain(&ipv4, all)
            }
            bound => bound,
        }
    }

    fn explain(&self, address: &Address, error: io::Error) -> io::Error {
        let port = |address: &Address| address.tcp().map(|tcp| tcp.port());
        let same_port =
            |listener: &&Listener| port(address).is_some() && port(listener.address()) == port(address);
        let (passed, ours) = (
            self.inherited.iter().find(same_port),
            self.open.iter().flat_map(|open| &open.1).find(same_port),
        );
        let fix = match (error.kind(), passed, ours) {
            (io::ErrorKind::AddrInUse, Some(passed), _) => {
                format!("; the socket unit has {}, so write just that", passed.address())
            }
            (io::ErrorKind::AddrInUse, _, Some(ours)) => {
                format!("; moving there from {} needs a restart", ours.address())
            }
            (io::ErrorKind::AddrInUse, ..) => "; stop what has that address, or choose another".into(),
            (io::ErrorKind::PermissionDenied, ..) if port(address).is_some() => {
                "; a port below 1024 needs root or CAP_NET_BIND_SERVICE".into()
            }
            (io::ErrorKind::AddrNotAvailable, ..) => "; this machine does not have that address".into(),
            _ => String::new(),
        };
        io::Error::new(error.kind(), format!("{error}{fix}"))
    }

    /// An entry for each of the plan's ports.
    pub fn sites(&self, plan: &Plan) -> Vec<Option<Listener>> {
        self.open.iter().take(plan.ports.len()).map(|(_, listener)| listener.clone()).collect()
    }

    pub fn metrics(&self, plan: &Plan) -> Option<&Listener> {
        self.open.get(plan.ports.len()).and_then(|(_, listener)| listener.as_ref())
    }
}

/// Whether binding `address` failed since the machine has no IPv6, or not that address of it.
fn lacks_ipv6(address: &Address, error: &io::Error) -> bool {
    address.tcp().is_some_and(|tcp| tcp.is_ipv6())
        && matches!(ringloop::os_error(error), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL))
}
