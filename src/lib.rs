//! An event loop on Linux io_uring, in Node's model: start an operation, hand over a function, never wait.
//!
//! ```
//! ringloop::run(|lp| {
//!     ringloop::fs::metadata(lp, ".", |_, found| println!("then: {:?}", found.map(|it| it.is_dir())));
//!     println!("first");
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! # The contract
//!
//! - The loop thread never blocks in this library, on any filesystem.
//! - A callback runs to completion, and never inside the call that was given it.
//! - A result comes exactly once, also after [`Loop::cancel`], unless the loop is stopped first.
//! - [`run`] returns when nothing is pending.
//!
//! [`Loop`] has timers, stored state, offloading and signals. [`fs`], [`net`] and [`http`] do I/O,
//! [`stream`] carries bytes between them, and [`flow`] puts operations together. A loop stays on its
//! thread, which other threads reach through a [`Remote`]:
//!
//! ```compile_fail,E0277
//! ringloop::run(|lp| {
//!     std::thread::scope(|scope| _ = scope.spawn(|| lp.stop()));
//! });
//! ```

mod buf;
mod error;
pub mod flow;
pub mod fs;
pub mod handlers;
pub mod http;
pub mod net;
mod proto;
mod reactor;
pub mod stream;
mod sys;

pub use bytes::Bytes;
pub use error::{Notice, context as error_context, is_cancelled, is_shortage, os_error};
pub use reactor::{
    Builder, Callback, Done, Key, Lane, Loop, OpId, Remote, Signal, Stall, Stats, Stored, TimerId, per_core,
    run,
};
#[cfg(feature = "faults")]
pub use sys::faults;
pub use sys::{Backend, trim_allocator, tune_allocator};

/// Runs the examples in the guide.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Guide;

/// Settings for property tests that try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
