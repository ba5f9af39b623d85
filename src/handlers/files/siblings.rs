//! Finds a precompressed file beside a plain one, such as `x.js.br`, and proves that it has the same bytes.

use std::io::{self, BufRead, Read};
use std::time::Instant;

use twox_hash::XxHash3_128;

use super::cache::{Shared, SiblingVerdict};
use super::coding::{Accepted, Coding};
use super::disk::Stop;
use super::entry::{TRUST_TIME, may_be_mapped};
use super::locate::{Locator, Target, with_suffix};
use super::tag::Fingerprint;
use crate::fs::{Io, Version};

const PIECE_BYTES: u64 = 64 << 10;

pub(super) struct Sibling {
    pub coding: Coding,
    pub file: Version,
}

/// Opens the siblings that the client takes and that are worth sending, the smallest first.
pub(super) async fn open(
    locator: &mut Locator<'_>,
    cache: &Shared,
    target: &Target,
    accepted: Accepted,
) -> Result<Vec<Sibling>, Stop> {
    let unbeaten = if accepted.refuses_plain() { u64::MAX } else { target.file.stamp().size };
    let mut siblings = Vec::new();
    for coding in accepted.codings() {
        let name = with_suffix(&target.name, coding.suffix());
        match locator.file(target.release.as_ref().map(|(release, _)| release), &name).await {
            Ok(Some(file)) if file.stamp().size < unbeaten => siblings.push(Sibling { coding, file }),
            Ok(_) => {}
            Err(Stop::Failed(error)) if !crate::is_shortage(&error) => {
                cache.memory.warn_once(format_args!("ignoring {:?}: {error}", locator.root.path.join(name)));
            }
            Err(stop) => return Err(stop),
        }
    }
    siblings.sort_by_key(|sibling| sibling.file.stamp().size);
    Ok(siblings)
}

impl Sibling {
    /// Decodes it and compares it with `plain`, in constant memory, and has the cache remember the verdict.
    /// `io` must have a thread of its own.
    pub async fn verify(
        &self,
        io: &Io,
        cache: &Shared,
        plain: &Version,
        is_in_memory: bool,
    ) -> SiblingVerdict {
        let stamps = [plain.stamp(), self.file.stamp()];
        let is_settled = stamps.iter().all(|stamp| stamp.is_settled());
        let is_mapped = stamps.iter().any(|stamp| may_be_mapped(stamp, is_in_memory));
        let expires = is_mapped.then(|| Instant::now() + TRUST_TIME);
        let compared = self.compare(io, plain).await;
        if let Err(error) = &compared {
            let path = self.file.path();
            cache.memory.warn_once(format_args!(
                "ignoring {path:?}: it does not decode to the file beside it: {error}"
            ));
        }
        let verdict = SiblingVerdict { plain: compared.ok(), expires };
        if is_settled {
            cache.memory.note_sibling(stamps, verdict);
        }
        verdict
    }

    async fn compare(&self, io: &Io, plain: &Version) -> io::Result<Fingerprint> {
        let mut packed = io::BufReader::with_capacity(
            PIECE_BYTES as usize,
            BlockingReader { io, file: &self.file, offset: 0 },
        );
        let mut decoder = self.coding.decoder(&mut packed)?;
        let mut decoded = Vec::new();
        let mut hasher = XxHash3_128::new();
        let size = plain.stamp().size;
        let differ = || io::Error::other("the bytes differ");
        for start in (0..size).step_by(PIECE_BYTES as usize) {
            let piece = plain.read(io, start..size.min(start + PIECE_BYTES)).await?;
            decoded.resize(piece.len(), 0);
            decoder.read_exact(&mut decoded)?;
            (decoded == piece).ok_or_else(differ)?;
            hasher.write(&piece);
        }
        // Brotli's decoder reads ahead, and reports what is left over at the read after its end.
        (decoder.read(&mut [0])? + decoder.read(&mut [0])? == 0).ok_or_else(differ)?;
        drop(decoder);
        packed.fill_buf()?.is_empty().ok_or_else(|| io::Error::other("more follows its end"))?;
        Ok(Fingerprint::finish(&hasher))
    }
}

/// A file as the decoders take it, for a job whose reads are done when they return.
struct BlockingReader<'a> {
    io: &'a Io,
    file: &'a Version,
    offset: u64,
}

impl Read for BlockingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.file.stamp().size.min(self.offset + buffer.len() as u64);
        let read = futures_util::FutureExt::now_or_never(self.file.read(self.io, self.offset..end));
        let bytes = read.ok_or(io::ErrorKind::WouldBlock)??;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.offset = end;
        Ok(bytes.len())
    }
}
