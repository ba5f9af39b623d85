//! Look-ups and bytes in memory: one store for the process, and an index of it for each loop.
//!
//! Only offloaded jobs lock the store. A hit reads the loop's own index, and takes no lock.

mod index;
mod memory;
mod recheck;
mod shared;
mod sketch;
mod store;

pub(super) use index::Index;
pub(super) use memory::SiblingVerdict;
pub(super) use recheck::recheck;
pub use shared::Cache;
pub(super) use shared::Shared;
pub(super) use store::Load;
