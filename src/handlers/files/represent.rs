//! Chooses the form of a file that a client gets, and whether the cache is to keep it. It runs in a job.
//!
//! A request pays only for what it asks for. It waits for a small file to be read, hashed and perhaps
//! compressed. A large one is sent from the disk, and anything more is ordered for the background.
//!
//! The futures of rare steps are boxed, so that the one of every look-up stays small.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use twox_hash::XxHash3_128;

use super::cache::{Load, Shared, recheck};
use super::coding::{Accepted, Coding};
use super::disk::Stop;
use super::entry::{Blob, BlobId, Entry, Input, Origin, Source, may_be_mapped};
use super::media::{self, CHARSET_SAMPLE_BYTES};
use super::representation::{Facts, Subject};
use super::siblings::Sibling;
use super::tag::{Fingerprint, MAX_HASHED_BYTES};
use crate::fs::{Io, Version};

/// Larger files are neither held in memory nor compressed.
const MAX_KEPT_BYTES: u64 = 8 << 20;

/// Up to here, reading a file in the look-up is cheaper than a second job that sends it.
const READ_AT_ONCE_BYTES: u64 = 64 << 10;

/// Smaller files gain less than the header costs.
const MIN_COMPRESSED_BYTES: u64 = 128;

/// How many requests it takes before a file is kept, even where there is room. Keeping costs several reads.
/// The smallest get in first, since they would displace the others later.
const SMALL_FILE_REQUESTS: u32 = 2;
const FIRST_KEPT_BYTES: usize = 32 << 10;
const LARGE_FILE_REQUESTS: u32 = 4;
/// Where a file can be sent without a copy, memory wins only for one that is hot enough to stay in the CPU's cache.
const ZERO_COPY_REQUESTS: u32 = 256;

/// A file that has had so many versions lately gets no costly work until it has been quiet for a while.
const RESTLESS_VERSIONS: u32 = 3;
const CALM_TIME: Duration = Duration::from_secs(10);

/// How the bytes of a form are to be had.
pub(super) enum Outcome {
    /// For the requests that wait, and no others.
    Passing {
        facts: Facts,
        source: Source,
        wants_background: bool,
    },
    Kept {
        origin: Box<Origin>,
        blob: Arc<Blob>,
    },
    /// The previous entry's bytes are still right.
    Unchanged,
    /// The file is worth keeping, which takes a look-up that sets watches.
    WorthWatching,
    /// The file changed while it was read.
    Changed,
}

pub(super) struct Maker<'a> {
    pub io: &'a Io,
    pub cache: &'a Shared,
    pub subject: &'a Subject<'a>,
    pub plain: &'a Version,
    pub accepted: Accepted,
    pub previous: Option<&'a Arc<Entry>>,
    pub requests: u32,
    pub is_zero_copy: bool,
    /// Names the work on this version and form, which can be postponed.
    pub work: u64,
    pub may_keep: bool,
    pub is_background: bool,
    pub is_in_memory: bool,
}

/// The file whose bytes are sent, or compressed.
struct Choice<'a> {
    file: &'a Version,
    /// For a sibling, its coding and the fingerprint of the plain file.
    sibling: Option<(Coding, Fingerprint)>,
}

/// What has lately been seen of a file.
#[derive(Default)]
struct History {
    is_new_version: bool,
    versions: u32,
}

impl Maker<'_> {
    pub async fn make(&self, siblings: &[Sibling]) -> Result<Outcome, Stop> {
        let history = self.history();
        let is_calm = history.versions < RESTLESS_VERSIONS || self.plain.stamp().quiet_time() >= CALM_TIME;
        let mut choice = Choice { file: self.plain, sibling: None };
        for sibling in siblings {
            if self.is_unchanged(&[self.plain, &sibling.file]).await {
                return Ok(Outcome::Unchanged);
            }
            let is_small = is_small(self.plain);
            let known = self.cache.memory.sibling([self.plain.stamp(), sibling.file.stamp()]);
            let verdict = match known.filter(|known| !(is_small && known.expires.is_some())) {
                Some(verdict) => verdict,
                None if !is_small && !self.is_background => {
                    return self.pass(&choice, &history, is_calm).await;
                }
                None if self.io.shares_thread() => return Err(Stop::NeedsThread),
                None => Box::pin(sibling.verify(self.io, self.cache, self.plain, self.is_in_memory)).await,
            };
            if let Some(plain) = verdict.plain {
                tracing::debug!("its precompressed sibling {:?} is sent", sibling.file.path());
                choice = Choice { file: &sibling.file, sibling: Some((sibling.coding, plain)) };
                break;
            }
        }
        if choice.sibling.is_none() && self.is_unchanged(&[self.plain]).await {
            return Ok(Outcome::Unchanged);
        }

        let coding = self.coding().filter(|_| choice.sibling.is_none());
        let is_quick = is_small(choice.file) && is_small(self.plain);
        let is_worth_keeping =
            (is_calm || (is_quick && coding.is_none())) && self.is_worth_keeping(&choice, coding);
        if !is_worth_keeping || !(is_quick || self.is_background) {
            self.pass(&choice, &history, is_worth_keeping).await
        } else if !self.may_keep {
            Ok(Outcome::WorthWatching)
        } else {
            match Box::pin(self.keep(&choice, coding)).await? {
                Some(outcome) => Ok(outcome),
                None => self.pass(&choice, &history, false).await,
            }
        }
    }

    fn history(&self) -> History {
        let stamp = self.plain.stamp();
        if !may_be_mapped(stamp, false) || self.subject.root.is_store {
            return History::default();
        }
        let (is_new_version, versions) = self.cache.memory.note_version(stamp);
        History { is_new_version, versions }
    }

    /// Returns the coding that the plain file should be compressed in.
    fn coding(&self) -> Option<Coding> {
        let size = self.plain.stamp().size;
        let gains = self.subject.varies
            && self.subject.media.gains_by_compression()
            && (size >= MIN_COMPRESSED_BYTES || self.accepted.refuses_plain());
        self.accepted.codings().next().filter(|_| gains)
    }

    fn is_worth_keeping(&self, choice: &Choice<'_>, coding: Option<Coding>) -> bool {
        let store = &self.cache.store;
        let stamp = choice.file.stamp();
        let size = stamp.size as usize;
        if stamp.size > MAX_KEPT_BYTES || !(is_small(choice.file) || stamp.is_settled()) {
            false
        } else if coding.is_some() {
            store.would_admit(Load::Computed(size / 3), self.requests)
                && (self.is_background || !self.cache.memory.is_postponed(self.work))
        } else if is_small(choice.file) {
            let needed = match size <= FIRST_KEPT_BYTES {
                // Its watches are set, which is most of the cost.
                true if self.may_keep => 1,
                true => SMALL_FILE_REQUESTS,
                false => LARGE_FILE_REQUESTS,
            };
            (self.requests >= needed || self.is_background || self.is_in_memory)
                && store.would_admit(Load::Read(size), self.requests)
        } else {
            // Only bytes that are held can show that a mapped file has changed under its stamp, and so its tag.
            let is_to_be_compared =
                may_be_mapped(stamp, self.is_in_memory) && store.has_room(Load::Read(size));
            let needed = if self.is_zero_copy { ZERO_COPY_REQUESTS } else { LARGE_FILE_REQUESTS };
            is_to_be_compared
                || (self.requests >= needed && store.would_admit(Load::Read(size), self.requests))
        }
    }

    /// Whether the previous entry was made from these files, as they are now.
    async fn is_unchanged(&self, files: &[&Version]) -> bool {
        let Some((previous, origin)) = self.previous.and_then(|entry| Some((entry, entry.origin.as_ref()?)))
        else {
            return false;
        };
        let inputs = origin.inputs.iter().map(|input| (&*input.path, &input.stamp));
        if !origin.is_settled || !inputs.eq(files.iter().map(|file| (file.path(), file.stamp()))) {
            false
        } else if !origin.may_be_mapped.load(Relaxed) || (!is_small(self.plain) && origin.is_trusted()) {
            true
        } else {
            Box::pin(recheck(self.io, self.cache, previous)).await
        }
    }

    /// Reads the file for the cache. Returns `None` if there is no memory or CPU to spare for that now.
    async fn keep(&self, choice: &Choice<'_>, coding: Option<Coding>) -> Result<Option<Outcome>, Stop> {
        let cache = self.cache;
        let file = choice.file;
        let size = file.stamp().size as usize;
        let needs_permit = coding.is_some() && !self.is_background;
        let permit = needs_permit.then(|| cache.quick_work.take(false));
        let working_bytes = if coding.is_some() { Coding::working_bytes(size) } else { size };
        let lease = cache.budget.lease(working_bytes.min(cache.budget_bytes / 2));
        if lease.is_none() || matches!(permit, Some(None)) {
            return Ok(None);
        }

        let read_at = Instant::now();
        let stamps = [self.plain.stamp(), file.stamp()];
        let is_settled = stamps.iter().all(|stamp| stamp.is_settled());
        let is_mapped = stamps.iter().any(|stamp| may_be_mapped(stamp, self.is_in_memory));
        let Some(bytes) = file.read_whole(self.io).await? else { return Ok(Some(Outcome::Changed)) };
        let fingerprint = Fingerprint::of(&bytes);
        let mut facts = self.facts(choice, &bytes, is_small(file).then_some(fingerprint)).await?;
        let id = BlobId::of(&bytes);
        let packed = coding.map(|coding| self.compress(id, &bytes, coding)).transpose()?.flatten();
        if let Some(packed) = &packed {
            facts.fingerprint = Fingerprint::of(&packed.bytes);
            facts.length = packed.bytes.len() as u64;
            facts.coding = coding;
        }
        let input = |file: &Version, fingerprint| Input {
            path: file.path().into(),
            stamp: *file.stamp(),
            fingerprint,
        };
        let plain = choice.sibling.map(|(_, fingerprint)| input(self.plain, fingerprint));
        let origin = Origin {
            inputs: plain.into_iter().chain([input(file, fingerprint)]).collect(),
            facts,
            is_settled,
            may_be_mapped: AtomicBool::new(is_mapped),
            is_in_memory: self.is_in_memory,
            read_at,
            verified_after: AtomicU64::new(0),
        };
        Ok(Some(Outcome::Kept {
            origin: Box::new(origin),
            blob: packed.unwrap_or_else(|| cache.store.new_blob(id, bytes)),
        }))
    }

    /// Returns `None` if it gains too little.
    fn compress(&self, plain_id: BlobId, plain: &[u8], coding: Coding) -> std::io::Result<Option<Arc<Blob>>> {
        // Only now, so that a mount which hangs holds up no other's work.
        let _permit = self.is_background.then(|| self.cache.background_work.take(true));
        let store = &self.cache.store;
        let id = plain_id.compressed_with(coding);
        let packed = match store.blob(id) {
            Some(packed) => packed,
            None => store.new_blob(id, coding.compress(plain)?),
        };
        Ok((self.accepted.refuses_plain() || packed.bytes.len() < plain.len() / 20 * 19).then_some(packed))
    }

    /// Prepares an answer that leaves nothing in the cache.
    async fn pass(
        &self,
        choice: &Choice<'_>,
        history: &History,
        wants_background: bool,
    ) -> Result<Outcome, Stop> {
        let file = choice.file;
        let size = file.stamp().size;
        let passing = |facts, source| Ok(Outcome::Passing { facts, source, wants_background });
        if !is_small(file) {
            // Growth can be trusted only in a download that was hashed. That is done for one of each new
            // version, and for all of a file that is seen to change.
            if choice.sibling.is_none() && (history.is_new_version || history.versions > 1) {
                file.expect_changes(self.io).await;
            }
            return passing(self.facts(choice, &[], None).await?, Source::Disk(file.clone()));
        }
        let memory = &self.cache.memory;
        let is_remembered = size > READ_AT_ONCE_BYTES && !may_be_mapped(file.stamp(), self.is_in_memory);
        if is_remembered && let Some(fingerprint) = memory.fingerprint(file.stamp()) {
            return passing(self.facts(choice, &[], Some(fingerprint)).await?, Source::Disk(file.clone()));
        }
        if let Some(lease) = self.cache.budget.lease(size as usize) {
            let Some(bytes) = file.read_whole(self.io).await? else { return Ok(Outcome::Changed) };
            let fingerprint = Fingerprint::of(&bytes);
            if is_remembered {
                memory.note_fingerprint(file.stamp(), fingerprint);
            }
            let facts = self.facts(choice, &bytes, Some(fingerprint)).await?;
            return passing(facts, Source::Memory(lease.hold(bytes)));
        }
        let mut hasher = Box::new(XxHash3_128::new());
        file.scan(self.io, 0..size, |piece| hasher.write(piece)).await?;
        if !file.is_unchanged(self.io).await? {
            return Ok(Outcome::Changed);
        }
        passing(
            self.facts(choice, &[], Some(Fingerprint::finish(&hasher))).await?,
            Source::Disk(file.clone()),
        )
    }

    /// `bytes` are those of the chosen file, if they have been read. A small file comes with its `fingerprint`.
    async fn facts(
        &self,
        choice: &Choice<'_>,
        bytes: &[u8],
        fingerprint: Option<Fingerprint>,
    ) -> Result<Facts, Stop> {
        let root = self.subject.root;
        let stamp = choice.file.stamp();
        let fingerprint = fingerprint.unwrap_or_else(|| {
            let is_believed =
                (stamp.is_settled() || root.is_store) && !self.cache.memory.is_false_stamp(stamp);
            if is_believed { Fingerprint::of_stamp(stamp) } else { Fingerprint::unique() }
        });
        let mut coding = choice.sibling.map(|(coding, _)| coding);
        let is_svgz = media::is_svgz(self.subject.name) && !root.is_store;
        let mut is_utf8 = false;
        if self.subject.media.takes_charset() || is_svgz {
            let size = self.plain.stamp().size;
            let read;
            let start = if coding.is_none() && !bytes.is_empty() {
                bytes
            } else {
                read = self.plain.read(self.io, 0..size.min(CHARSET_SAMPLE_BYTES)).await?;
                &read
            };
            is_utf8 = media::begins_as_utf8(start, size);
            if is_svgz && start.starts_with(&[0x1f, 0x8b]) {
                coding = Some(Coding::Gzip);
            }
        }
        Ok(Facts { fingerprint, length: stamp.size, coding, is_utf8 })
    }
}

fn is_small(file: &Version) -> bool {
    file.stamp().size <= MAX_HASHED_BYTES
}
