//! Files, with no call that waits on the loop thread.

mod contents;

pub use contents::Contents;
pub(crate) use contents::{Progress, Version};
