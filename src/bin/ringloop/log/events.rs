//! Events from `tracing`, for standard error or for the journal.

use std::io::{self, Write};
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use super::journal::{self, Journal};
use super::queue::{self, Queue};
use crate::config::Level;

static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();

pub fn start(level: Level) -> io::Result<()> {
    let socket = journal::connect();
    let (filter, handle) = reload::Layer::new(level.0);
    let text = socket
        .is_none()
        .then(|| tracing_subscriber::fmt::layer().with_ansi(false).with_target(false).with_writer(|| Queue));
    tracing_subscriber::registry().with(filter).with(text).with(socket.as_ref().map(|_| Journal)).init();
    LEVEL.get_or_init(|| handle);
    queue::start_writer(move |event| match &socket {
        Some(socket) => socket.send(event).map(drop),
        None => io::stderr().write_all(event),
    })?;
    // The default hook writes to standard error on the thread that panicked.
    std::panic::set_hook(Box::new(|panic| tracing::error!("{}", panic.to_string().replace('\n', " "))));
    Ok(())
}

pub fn set_level(level: Level) {
    LEVEL.get().map(|handle| handle.reload(level.0));
}
