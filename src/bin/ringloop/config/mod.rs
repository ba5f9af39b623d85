//! The means of reading a config: its file, its kinds of value, and what is said of its mistakes.
//!
//! The keys themselves stand with their [features](crate::features). Their doc comments are the
//! descriptions in the JSON Schema.

mod hints;
mod keys;
mod review;
mod source;
mod values;

pub use hints::foreign_variable;
pub(crate) use keys::keys;
pub use review::{Occasion, Review, Warning};
pub use source::{At, Source};
pub use values::{Host, Level, List, Listen, LogTarget, Peer, Rate, Size, Time, Upstream, Workers};
