//! A volume with its options.

use std::io;
use std::sync::Arc;

use super::options::Options;
use super::volume::Volume;
use crate::handlers::files::Directory;

/// A [`Volume`] with its [`Options`]. Make it once, and clone it for each loop.
#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub volume: Volume,
    pub options: Options,
    pub directory: Directory,
}

impl Store {
    /// Checks the options.
    pub fn new(volume: Volume, options: Options) -> io::Result<Self> {
        let directory = volume.directory(&options.cache_control)?;
        Ok(Self(Arc::new(Shared { volume, options, directory })))
    }

    /// Clears what a crash has left of uploads, and begins to count the files if their size is limited.
    /// This blocks, but not for the count of a large store.
    pub fn prepare(&self) -> io::Result<()> {
        self.0.volume.prepare(&self.0.options)
    }
}
