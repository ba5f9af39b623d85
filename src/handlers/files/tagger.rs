//! The `ETag` that a file is served with when it is not compressed, for those who write it. It blocks.

use std::io;
use std::os::fd::AsFd;

use super::disk::Stamp;
use super::entry::Digest;
use super::form::MAX_CACHED_BYTES;

#[derive(Default)]
pub(in crate::handlers) struct Tagger(blake3::Hasher);

#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
impl Tagger {
    pub fn of_file(mut file: std::fs::File) -> io::Result<Box<str>> {
        let mut tagger = Self::default();
        if file.metadata()?.len() <= MAX_CACHED_BYTES {
            tagger.0.update_reader(&mut file)?;
        }
        tagger.finish(&file)
    }

    /// Takes the next bytes of a file that will have at least `size`.
    pub fn update(&mut self, bytes: &[u8], size: u64) {
        if size <= MAX_CACHED_BYTES {
            self.0.update(bytes);
        }
    }

    pub fn finish(&self, file: &impl AsFd) -> io::Result<Box<str>> {
        let stamp = Stamp::new(&nix::sys::stat::fstat(file)?);
        let is_hashed = stamp.size <= MAX_CACHED_BYTES;
        Ok(if is_hashed { Digest::new(self.0.finalize()) } else { Digest::of(&stamp.to_bytes()) }.tag())
    }
}
