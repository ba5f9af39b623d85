//! The protocols that a server speaks, and ways to run one test over each of them.

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use super::Reply;
use super::client::{Connection, Windows};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Plain,
    Tls,
    H2Plain,
    H2Tls,
}

/// Makes a test of each function for each protocol.
#[allow(unused_macros, reason = "each test program uses a part")]
macro_rules! over_each_protocol {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            $crate::support::protocols::over_each_protocol!(@ $case: plain Plain, tls Tls, h2_plain H2Plain, h2_tls H2Tls);
        }
    )*};
    (@ $case:ident: $($name:ident $protocol:ident),*) => {$(
        #[test]
        fn $name() {
            super::$case($crate::support::protocols::Protocol::$protocol);
        }
    )*};
}

#[allow(unused_imports, reason = "each test program uses a part")]
pub(crate) use over_each_protocol;

pub trait Duplex: Read + Write {}

impl<T: Read + Write> Duplex for T {}

/// Runs `case` over all protocols side by side, for a test that spends its time waiting.
pub fn over_all_at_once(case: impl Fn(Protocol) + Sync) {
    std::thread::scope(|scope| {
        for protocol in Protocol::ALL {
            let case = &case;
            let thread = std::thread::Builder::new().name(format!("{protocol:?}"));
            thread.spawn_scoped(scope, move || case(protocol)).unwrap();
        }
    });
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Plain, Self::Tls, Self::H2Plain, Self::H2Tls];

    pub fn is_h2(self) -> bool {
        matches!(self, Self::H2Plain | Self::H2Tls)
    }

    pub fn is_secure(self) -> bool {
        matches!(self, Self::Tls | Self::H2Tls)
    }

    #[track_caller]
    pub fn connect(self, address: SocketAddr) -> Connection {
        Connection::open(self, address, Windows::Default).unwrap()
    }

    /// One request on a connection of its own. An error is a response that was cut short.
    pub fn send(
        self,
        address: SocketAddr,
        method: &str,
        target: &str,
        headers: &[&str],
        body: &[u8],
    ) -> io::Result<Reply> {
        Connection::open(self, address, Windows::Default)?.send(method, target, headers, body)
    }
}
