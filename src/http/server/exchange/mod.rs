//! One request's life, for every protocol and without I/O.
//!
//! A connection embeds an [`Exchange`] for each request that it has. Events go in by the `on_*` methods,
//! [`Step`]s come out of [`Exchange::poll`], and [`Exchange::waits_for`] names the deadline. The
//! connection only frames.

mod download;
mod life;
mod upload;

pub(super) use download::{Room, Step};
pub(super) use life::{Abilities, Exchange, Opening, Payload};
pub(super) use upload::Content;
