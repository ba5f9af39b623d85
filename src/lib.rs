//! An io_uring event loop in Node's model.

mod buf;
mod error;
pub mod flow;
pub mod fs;
#[cfg(feature = "handlers")]
pub mod handlers;
pub mod http;
pub mod net;
mod proto;
mod reactor;
pub mod stream;
mod sys;

pub use bytes::Bytes;
pub use error::{is_cancelled, os_error};
pub use reactor::{
    Builder, Callback, Done, Key, Lane, Loop, OpId, Remote, Signal, Stall, Stats, TimerId, per_core, run,
};

/// Settings for property tests that try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
