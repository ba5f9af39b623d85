//! Chooses and makes the representation of a file that a client gets. It blocks.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::cache::Entry;
use super::coding::Coding;
use super::disk::{Opened, Stamp, Stop};
use super::entry::{Digest, Form, Origin, Role};
use super::load::{Effort, Order};
use super::locate::{Locator, Target, with_suffix};
use super::media::MediaType;
use crate::http::Headers;

/// Larger files are neither held in memory, hashed nor compressed. It does not depend on the cache's
/// size, so that replicas agree on their tags.
pub(super) const MAX_CACHED_BYTES: u64 = 8 << 20;

/// Smaller files gain less than the header costs.
const MIN_COMPRESSED_BYTES: usize = 128;

/// A request waits for its own file to be compressed only up to here, which takes milliseconds.
const MAX_AWAITED_BYTES: usize = 256 << 10;

/// A checkout writes a file and its sibling in either order, moments apart.
const SIBLING_SLACK: Duration = Duration::from_secs(2);

/// Reproducible builds date every version 1970 or, for zip's sake, 1 January 1980. That says nothing.
const PLACEHOLDER_TIMES: Duration = Duration::from_secs(315_619_200);

pub(super) struct Maker<'a, 'b> {
    pub order: &'a Order,
    pub locator: &'a mut Locator<'b>,
    pub previous: Option<&'a Entry>,
}

pub(super) struct Made {
    pub form: Form,
    pub file: Opened,
    /// The form's bytes, if they had to be read.
    pub bytes: Option<Vec<u8>>,
}

enum Compression {
    Done(Coding, Vec<u8>),
    Later,
    Never,
}

impl Maker<'_, '_> {
    /// `None` if the file changed while it was read.
    pub fn make(mut self, target: &Target) -> Result<Option<Made>, Stop> {
        let options = &self.order.root.options;
        let media = MediaType::of(&target.name, &options.types);
        let media = if options.code_as_text { media.inert() } else { media };
        let plain = Opened::new(&target.real_path)?;
        let plain_stamp = plain.stamp;
        let varies = options.compress && media.may_have_siblings();
        let sibling = if varies { self.best_sibling(target, &plain_stamp)? } else { None };
        let (mut coding, path, file) = match sibling {
            Some((coding, path, file)) => (Some(coding), path, file),
            None => (None, target.real_path.clone(), plain),
        };
        tracing::debug!("the file is {path:?}");
        let (stamp, settled) = (file.stamp, !file.stamp.is_unsettled());
        let mut origin = Origin {
            path,
            stamp,
            plain: coding.map(|_| plain_stamp),
            digest: None,
            compressed: None,
            settled,
        };
        if let Some(form) = self.unchanged(&origin) {
            return Ok(Some(Made { form, file, bytes: None }));
        }

        let (mut bytes, mut provisional) = (None, false);
        let tag = if stamp.size <= MAX_CACHED_BYTES {
            let Some(mut content) = file.read()? else { return Ok(None) };
            let mut digest = Digest::of(&content);
            origin.digest = Some(digest);
            if varies && coding.is_none() && media.gains_by_compression() {
                match self.compress(&content, digest)? {
                    Compression::Done(used, packed) => {
                        (coding, origin.compressed, digest, content) =
                            (Some(used), Some(used), Digest::of(&packed), packed);
                    }
                    Compression::Later => provisional = true,
                    Compression::Never => {}
                }
            }
            bytes = Some(content);
            digest.tag()
        } else if settled {
            Digest::of(&stamp.to_bytes()).tag()
        } else {
            // The next write may leave the stamp as it is, so this tag is never given out again.
            self.locator.walk.stop_watching();
            Digest::of(&fastrand::u128(..).to_le_bytes()).tag()
        };

        let dated = plain_stamp.modified > SystemTime::UNIX_EPOCH + PLACEHOLDER_TIMES;
        let modified = dated.then(|| httpdate::HttpDate::from(plain_stamp.modified.min(SystemTime::now())));
        let validators = self.validators(target, &tag, varies);
        let mut headers = validators.clone();
        headers.push("Content-Type", media.header_value().as_bytes());
        headers.push("X-Content-Type-Options", "nosniff");
        if let Some(coding) = coding {
            headers.push("Content-Encoding", coding.name());
        }
        if !matches!(self.order.key.variant.role, Role::ErrorPage(_)) {
            modified.inspect(|modified| headers.push("Last-Modified", modified.to_string()));
            headers.push("Accept-Ranges", "bytes");
        }
        let length = bytes.as_ref().map_or(stamp.size, |bytes| bytes.len() as u64);
        let modified = modified.map(Into::into);
        Ok(Some(Made {
            form: Form { headers, validators, tag, modified, length, coding, origin, provisional },
            file,
            bytes,
        }))
    }

    fn validators(&self, target: &Target, tag: &str, varies: bool) -> Headers {
        let (root, role, mut headers) = (&self.order.root, self.order.key.variant.role, Headers::new());
        let cache_control = match role {
            Role::Asked if root.immutable.is_match(&target.name) => "max-age=31536000, immutable",
            Role::Asked | Role::Listing => &root.options.cache_control,
            Role::Shell => "no-cache",
            Role::ErrorPage(_) => "no-store",
        };
        if !matches!(role, Role::ErrorPage(_)) {
            headers.push("ETag", tag);
        }
        headers.push("Cache-Control", cache_control);
        if varies {
            headers.push("Vary", "Accept-Encoding");
        }
        if role == Role::Shell {
            headers.push("Vary", "Accept, Sec-Fetch-Dest");
        }
        headers
    }

    /// The earlier form, where no event says whether the file has changed and its stamp says not.
    fn unchanged(&self, origin: &Origin) -> Option<Form> {
        let previous = self
            .previous
            .filter(|previous| previous.basis.is_none() && self.order.effort == Effort::Quick)?;
        let form = previous.found.form()?;
        let old = &form.origin;
        let same =
            old.settled && (&old.path, old.stamp, old.plain) == (&origin.path, origin.stamp, origin.plain);
        let may_be_mapped =
            previous.quiet_seconds.load(Relaxed) < Entry::DIRTY_PAGE_SECONDS && old.digest.is_some();
        let to_be_read = previous.blob.is_none()
            && old.digest.is_some()
            && self.order.cache.store.would_admit(form.length as usize, self.uses());
        (same && !may_be_mapped && !to_be_read).then(|| form.clone())
    }

    fn uses(&self) -> u32 {
        self.previous.map_or(1, |previous| previous.uses.load(Relaxed))
    }

    /// The smallest sibling that the client takes, unless the plain file is smaller still.
    fn best_sibling(
        &mut self,
        target: &Target,
        plain: &Stamp,
    ) -> Result<Option<(Coding, PathBuf, Opened)>, Stop> {
        let accepted = self.order.key.variant.accepted;
        let mut best: Option<(Coding, PathBuf, Opened)> = None;
        for coding in accepted.codings() {
            let name = with_suffix(&target.name, coding.suffix());
            let opened = self.locator.file(&target.base, name.clone()).and_then(|sibling| {
                sibling.map(|sibling| Ok((Opened::new(&sibling.real_path)?, sibling.real_path))).transpose()
            });
            match opened {
                Ok(Some((file, path))) if file.stamp.modified + SIBLING_SLACK < plain.modified => {
                    self.order
                        .cache
                        .warn_once(format_args!("ignoring {path:?}: it is older than the file beside it"));
                }
                Ok(Some((file, path))) => {
                    let unbeaten = if accepted.refuses_plain() { u64::MAX } else { plain.size };
                    if file.stamp.size < best.as_ref().map_or(unbeaten, |best| best.2.stamp.size) {
                        best = Some((coding, path, file));
                    }
                }
                Ok(None) => {}
                Err(Stop::Failed(error)) => {
                    self.order
                        .cache
                        .warn_once(format_args!("ignoring {:?}: {error}", target.base.path.join(name)));
                }
                Err(enter) => return Err(enter),
            }
        }
        Ok(best)
    }

    fn compress(&self, plain: &[u8], digest: Digest) -> std::io::Result<Compression> {
        let Order { cache, key, effort, .. } = self.order;
        let patient = *effort == Effort::Patient;
        let forced = key.variant.accepted.refuses_plain();
        let Some(coding) =
            key.variant.accepted.codings().next().filter(|_| forced || plain.len() >= MIN_COMPRESSED_BYTES)
        else {
            return Ok(Compression::Never);
        };
        if *effort == Effort::None {
            return Ok(Compression::Later);
        } else if let Some(packed) = cache.store.compressed(digest, coding) {
            return Ok(Compression::Done(coding, packed));
        }
        let same_bytes =
            |form: &&Form| form.origin.digest == Some(digest) && form.coding.is_none() && !form.provisional;
        if self.previous.and_then(|previous| previous.found.form()).filter(same_bytes).is_some() {
            return Ok(Compression::Never);
        }
        // What cannot be kept would have to be compressed for every request.
        let worthwhile = cache.store.would_admit(plain.len() / 3, self.uses())
            && (patient || plain.len() <= MAX_AWAITED_BYTES);
        let Some(_permit) = worthwhile.then(|| cache.compressors.take(patient)).flatten() else {
            return Ok(Compression::Later);
        };
        let packed = coding.compress(plain)?;
        Ok(if forced || packed.len() < plain.len() / 20 * 19 {
            Compression::Done(coding, packed)
        } else {
            Compression::Never
        })
    }
}
