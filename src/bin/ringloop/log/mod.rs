//! The event log and the access log. A loop only ever queues for them, and a full queue drops.

mod access;
mod events;
mod journal;
mod queue;
mod sink;

pub use access::AccessLog;
pub use events::{set_level, start};
pub use queue::flush;
pub use sink::{Destination, Outlet, Sink, open};
