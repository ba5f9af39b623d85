//! A directory as a page, or as JSON.
//!
//! It is read, sorted and written in one offloaded job. Long directories come in pages, so what a slow
//! client makes us hold is bounded.

mod handler;
mod job;
mod names;
mod page;
mod view;

pub(super) use handler::Listings;
