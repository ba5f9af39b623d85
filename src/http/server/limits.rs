//! What a client may make a server hold, and for how long.

use std::time::Duration;

use crate::proto::h1::HeadLimits;

/// The sizes, counts and times of a [`Server`](super::Server). Times hold to within a quarter of the
/// shortest, or two seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Open connections: 100,000. Past it, one that has long been waiting for a request makes room.
    pub connections: usize,
    /// The request line: 16 KiB, then 414.
    pub request_line_bytes: usize,
    /// The request line and the header fields: 64 KiB, then 431.
    pub head_bytes: usize,
    /// The number of header fields: 128, then 431.
    pub header_fields: usize,
    /// A request's body: 64 GiB, then 413.
    pub body_bytes: u64,
    /// For the whole head of a request to arrive: 30 s, then 408.
    pub head_timeout: Duration,
    /// Between two pieces of a request's body: 60 s, then 408.
    pub body_timeout: Duration,
    /// For the handler to begin its answer once it has the request, and for each read of a file that is
    /// being sent: 120 s, then 504 or a cut.
    pub response_timeout: Duration,
    /// For the client to take more of a response: 60 s, then a reset.
    pub send_timeout: Duration,
    /// Between two requests on a connection: 75 s, then a close.
    pub idle_timeout: Duration,
    /// For the client to close after our last response, while what it still sends is discarded: 10 s.
    pub linger_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 100_000,
            request_line_bytes: 16 << 10,
            head_bytes: 64 << 10,
            header_fields: 128,
            body_bytes: 64 << 30,
            head_timeout: Duration::from_secs(30),
            body_timeout: Duration::from_secs(60),
            response_timeout: Duration::from_secs(120),
            send_timeout: Duration::from_secs(60),
            idle_timeout: Duration::from_secs(75),
            linger_timeout: Duration::from_secs(10),
        }
    }
}

impl Limits {
    pub(super) fn head(&self) -> HeadLimits {
        HeadLimits {
            line_bytes: self.request_line_bytes,
            head_bytes: self.head_bytes,
            fields: self.header_fields,
        }
    }
}
