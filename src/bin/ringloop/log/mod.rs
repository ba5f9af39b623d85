//! The event log and the access log. A loop only ever queues for them, and a full queue drops.

mod access;
mod events;
mod journal;
mod sink;

pub use access::AccessLog;
pub use events::{flush, set_level, start};
pub use sink::{Destination, Outlet, Sink, open};
