//! The listening sockets that a plan needs: kept from the last plan, passed by systemd, or bound anew.

use std::io;
use std::os::fd::OwnedFd;

use ringloop::net::{Address, Listener};

use crate::plan::Plan;
use crate::process::bind_patiently;

#[derive(Clone, Default)]
pub struct Sockets {
    /// These are never closed, since they could not be had again.
    inherited: Vec<Listener>,
    /// By the address as the config has it, which may say port 0.
    open: Vec<(Address, Listener)>,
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
        let obtain = |(index, &address): (usize, &&Address)| {
            if wanted[..index].contains(&address) && address.tcp().is_none_or(|tcp| tcp.port() != 0) {
                return Err(io::Error::other(format!(
                    "`metrics` needs an address of its own, and a site has {address}"
                )));
            }
            let earlier = wanted[..index].iter().filter(|&&other| other == address).count();
            let kept = self
                .open
                .iter()
                .filter(|(known, _)| known == address)
                .nth(earlier)
                .map(|(_, listener)| listener);
            let passed = self.inherited.iter().find(|listener| listener.address() == address);
            Ok((
                address.clone(),
                kept.or(passed).cloned().map_or_else(
                    || {
                        bind_patiently(|| bind(address, &wanted))
                            .map_err(|error| self.explain(address, error))
                    },
                    Ok,
                )?,
            ))
        };
        let open = wanted.iter().enumerate().map(obtain).collect::<io::Result<_>>()?;
        for unused in self.inherited.iter().filter(|listener| !wanted.contains(&listener.address())) {
            tracing::warn!("systemd listens on {} for us, but no site has that address", unused.address());
        }
        Ok(Self { inherited: self.inherited.clone(), open })
    }

    fn explain(&self, address: &Address, error: io::Error) -> io::Error {
        let port = |address: &Address| address.tcp().map(|tcp| tcp.port());
        let same_port =
            |listener: &&Listener| port(address).is_some() && port(listener.address()) == port(address);
        let (passed, ours) =
            (self.inherited.iter().find(same_port), self.open.iter().map(|open| &open.1).find(same_port));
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

    /// One for each of the plan's ports.
    pub fn sites(&self, plan: &Plan) -> Vec<Listener> {
        self.open.iter().take(plan.ports.len()).map(|(_, listener)| listener.clone()).collect()
    }

    pub fn metrics(&self, plan: &Plan) -> Option<&Listener> {
        self.open.get(plan.ports.len()).map(|(_, listener)| listener)
    }
}

fn bind(address: &Address, all: &[&Address]) -> io::Result<Listener> {
    match address {
        Address::Unix(path) => Listener::bind_unix_blocking(path),
        Address::Tcp(tcp)
            if all
                .iter()
                .filter_map(|other| other.tcp())
                .any(|other| other.is_ipv4() && other.port() == tcp.port()) =>
        {
            Listener::bind_v6_only(*tcp)
        }
        Address::Tcp(tcp) => Listener::bind(*tcp),
    }
}
