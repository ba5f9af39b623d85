//! TCP keep-alive, for every stream.

use std::time::Duration;

use socket2::TcpKeepalive;

/// A tunnel or a stream may be quiet for any time, so the kernel finds out, in about 2.5 min, if its peer has vanished.
pub(super) const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
