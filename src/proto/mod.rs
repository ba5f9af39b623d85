//! HTTP as pure functions and state machines: no I/O, no clock, no loop.

pub mod h1;
pub mod h2;
pub mod headers;
pub mod path;
mod text;

pub use text::{ByteSet, TOKEN, decimal, is_field_value, list};
