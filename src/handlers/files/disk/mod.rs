//! The filesystem as a look-up sees it. All that is here blocks, and runs in offloaded jobs, but for
//! [`Watcher::doorbell`], [`Watcher::catch_up`] and the reading of a [`Basis`] or of [`Mounts`].
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

mod anchors;
mod mounts;
mod releases;
mod walk;
mod watch;

pub(super) use anchors::{Anchor, Anchors};
pub(super) use mounts::{Mount, MountId, MountTable, Mounts, Passage, Storage};
pub(super) use releases::Releases;
pub(super) use walk::{Kind, Place, Scope, Stop, Walk};
pub(super) use watch::{Basis, Doorbell, Epoch, Watcher, Watches};
