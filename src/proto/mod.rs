//! HTTP as pure functions and state machines: no I/O, no clock, no loop.

#[cfg(feature = "handlers")]
pub mod condition;
pub mod h1;
pub mod h2;
pub mod headers;
pub mod path;
#[cfg(feature = "handlers")]
pub mod range;
mod text;

pub use text::{ByteSet, TOKEN, decimal, is_field_value, list};
