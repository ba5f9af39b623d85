//! Where a stream socket is.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use socket2::SockAddr;

/// The address of one end of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// An IP address and a port.
    Tcp(SocketAddr),
    /// A Unix socket. The path is empty if the socket has no name.
    Unix(PathBuf),
}

impl Address {
    /// The IP address, with an IPv4 client of an IPv6 socket shown as IPv4.
    pub fn ip(&self) -> Option<IpAddr> {
        self.tcp().map(|address| address.ip().to_canonical())
    }

    /// The IP address and port.
    pub fn tcp(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(address) => Some(*address),
            Self::Unix(_) => None,
        }
    }

    pub(super) fn from_socket(address: &SockAddr) -> Self {
        address
            .as_socket()
            .map_or_else(|| Self::Unix(address.as_pathname().map(Into::into).unwrap_or_default()), Self::Tcp)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}
