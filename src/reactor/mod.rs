//! The event loop: one thread, one ring, and callbacks that run to completion.
//!
//! [`turn`] is the whole of it. [`event_loop`] has the state, in tables that know nothing of the loop:
//! [`schedule`], [`jobs`] and [`mailbox`]. The other files each add the calls for one source of events.

mod attempt;
mod builder;
mod event_loop;
mod guard;
mod jobs;
mod mailbox;
mod offload;
mod ops;
mod remote;
mod schedule;
mod signal;
mod store;
mod task;
mod timers;
mod turn;

pub(crate) use attempt::Attempt;
pub use builder::{Builder, per_core, run};
pub use event_loop::{Callback, Done, Loop, Stats, Stored};
pub(crate) use event_loop::{Subscriber, later};
pub(crate) use guard::Site;
pub use guard::Stall;
pub use jobs::Lane;
pub use ops::OpId;
pub(crate) use ops::Steps;
pub use remote::Remote;
pub use schedule::TimerId;
pub use signal::Signal;
pub use store::Key;
