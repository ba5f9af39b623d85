//! Writing a file so that it is either whole or as it was.

use std::hash::BuildHasher;
use std::io;
use std::path::{Path, PathBuf};

use super::file::File;
use super::job::offload;
use super::paths;
use crate::reactor::{Callback, Loop, Stored};
use crate::stream::Reader;

/// Writes a stream to `path` in constant memory, and reports the bytes written.
///
/// They go to a hidden file beside it, which is synced and then renamed into place. So readers see the
/// old file or the new one, a success survives a crash, and a failure leaves nothing behind.
#[track_caller]
pub fn save(
    lp: &mut Loop,
    path: impl AsRef<Path>,
    source: impl Into<Reader>,
    done: impl Callback<io::Result<u64>>,
) {
    let (target, source, done) = (path.as_ref().to_owned(), source.into(), Stored::new(done));
    let draft =
        target.with_file_name(format!(".saving-{:016x}", std::hash::RandomState::new().hash_one(&target)));
    let saving = Saving { draft: draft.clone(), target, done };
    let target = saving.target.clone();
    let fill = |lp: &mut Loop, file: io::Result<File>| match file {
        Ok(file) => saving.fill(lp, source, file),
        Err(error) => saving.done.call(lp, Err(error)),
    };
    offload(lp, "write", &target, move |target| create(&draft, target), fill);
}

/// With the permissions of the file that it will replace, which may be private.
#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
fn create(draft: &Path, target: &Path) -> io::Result<File> {
    use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
    let mode = std::fs::metadata(target).map_or(0o666, |old| old.permissions().mode() & 0o777);
    Ok(File::adopt(std::fs::File::options().write(true).create_new(true).mode(mode).open(draft)?, target))
}

struct Saving {
    draft: PathBuf,
    target: PathBuf,
    done: Stored<io::Result<u64>>,
}

impl Saving {
    fn fill(self, lp: &mut Loop, source: Reader, file: File) {
        source.pipe(lp, file.clone().into_writer(), move |lp, copied| match copied {
            Ok(length) => _ = file.sync(lp, move |lp, synced| self.synced(lp, synced.map(|()| length))),
            Err(error) => self.give_up(lp, error),
        });
    }

    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    fn synced(self, lp: &mut Loop, length: io::Result<u64>) {
        let (length, draft) = match length {
            Ok(length) => (length, self.draft.clone()),
            Err(error) => return self.give_up(lp, error),
        };
        let commit = move |target: &Path| {
            std::fs::rename(draft, target)?;
            std::fs::File::open(target.with_file_name("."))?.sync_all()
        };
        offload(lp, "write", &self.target.clone(), commit, move |lp, committed| match committed {
            Ok(()) => self.done.call(lp, Ok(length)),
            Err(error) => self.give_up(lp, error),
        });
    }

    fn give_up(self, lp: &mut Loop, error: io::Error) {
        paths::remove_file(lp, &self.draft, |lp, _| self.done.call(lp, Err(error)));
    }
}
