//! The rule for `ETag`s.
//!
//! A small file's tag is a hash of its bytes, so replicas agree on it. Hashing a large file would hold up
//! its first request, so that gets a hash of its stamp. The rule does not depend on the cache's size.

use std::time::SystemTime;
#[cfg(feature = "store")]
use std::{io, os::fd::AsFd};

use base64::Engine;
use twox_hash::XxHash3_128;

use crate::fs::Stamp;

pub(in crate::handlers) const MAX_HASHED_BYTES: u64 = 256 << 10;

/// A hash of bytes, which tells whether they have changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Fingerprint(u128);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes))
    }

    pub fn finish(hasher: &XxHash3_128) -> Self {
        Self(hasher.finish_128())
    }

    /// Leaves out the device, whose number can differ from one boot to the next.
    pub fn of_stamp(stamp: &Stamp) -> Self {
        let nanos =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
        let fields = [stamp.inode.into(), stamp.size.into(), nanos(stamp.modified), nanos(stamp.changed)];
        Self::of(fields.map(u128::to_le_bytes).as_flattened())
    }

    /// Makes one that will never be given out again, for a file that could change under the same stamp.
    pub fn unique() -> Self {
        Self(fastrand::u128(..))
    }

    pub fn tag(self) -> Box<str> {
        let mut tag = String::with_capacity(22);
        tag.push('"');
        base64::prelude::BASE64_URL_SAFE_NO_PAD.encode_string(&self.0.to_le_bytes()[..15], &mut tag);
        tag.push('"');
        tag.into()
    }
}

/// Works out the tag that a file is served with when it is not compressed, for those who write it. It blocks.
#[cfg(feature = "store")]
#[derive(Default)]
pub(in crate::handlers) struct Tagger(XxHash3_128);

#[cfg(feature = "store")]
impl Tagger {
    pub fn of_file(file: &std::fs::File) -> io::Result<Box<str>> {
        let mut tagger = Self::default();
        if file.metadata()?.len() <= MAX_HASHED_BYTES {
            let mut bytes = Vec::new();
            io::Read::read_to_end(&mut io::Read::take(file, MAX_HASHED_BYTES), &mut bytes)?;
            tagger.0.write(&bytes);
        }
        tagger.finish(file)
    }

    /// Takes the next bytes of a file that will have at least `size`.
    pub fn update(&mut self, bytes: &[u8], size: u64) {
        if size <= MAX_HASHED_BYTES {
            self.0.write(bytes);
        }
    }

    pub fn finish(&self, file: impl AsFd) -> io::Result<Box<str>> {
        let stamp = Stamp::of_file(file)?;
        let is_hashed = stamp.size <= MAX_HASHED_BYTES;
        Ok(if is_hashed { Fingerprint::finish(&self.0) } else { Fingerprint::of_stamp(&stamp) }.tag())
    }
}
