//! Putting operations together without nesting: combinators, promises, tasks and events.
//!
//! All of them take any function that ends in a callback, by handing it a [`Done`](crate::Done).

mod combine;
mod emitter;
mod promise;
mod task;

pub use combine::{join, parallel, series};
pub use emitter::{Emitter, ListenerId};
pub use promise::{Promise, Thenable};
pub use task::Handle;
