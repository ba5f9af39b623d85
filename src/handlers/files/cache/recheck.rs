//! Looks for the change that raises no event: a write through `mmap`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use twox_hash::XxHash3_128;

use super::shared::Shared;
use crate::fs::{Io, Stamp, Version};
use crate::handlers::files::entry::{Entry, Input, may_be_mapped};
use crate::handlers::files::tag::Fingerprint;

/// Whether the files of `entry` are as they were. If not, it is removed. This blocks.
pub async fn recheck(io: &Io, cache: &Shared, entry: &Arc<Entry>) -> bool {
    let Some(origin) = &entry.origin else { return true };
    let began = Instant::now();
    let stays_mapped = origin.inputs.iter().any(|input| may_be_mapped(&input.stamp, origin.is_in_memory));
    for input in &origin.inputs {
        let has_same_stamp = || Stamp::of_path(&input.path).is_ok_and(|stamp| stamp == input.stamp);
        let mut is_same = has_same_stamp();
        if is_same && origin.may_be_mapped.load(Relaxed) {
            let present = fingerprint(io, input).await;
            is_same = present == Some(input.fingerprint);
            if !is_same && present.is_some() && has_same_stamp() {
                cache.memory.note_false_stamp(input.stamp);
            }
        }
        if !is_same {
            cache.store.remove(entry);
            return false;
        }
    }
    origin.may_be_mapped.fetch_and(stays_mapped, Relaxed);
    origin.verified_after.fetch_max((began - origin.read_at).as_millis() as u64, Relaxed);
    true
}

async fn fingerprint(io: &Io, input: &Input) -> Option<Fingerprint> {
    let file = Version::open(io, input.path.clone()).await.ok()?;
    let mut hasher = XxHash3_128::new();
    file.scan(io, 0..input.stamp.size, |piece| hasher.write(piece)).await.ok()?;
    Some(Fingerprint::finish(&hasher))
}
