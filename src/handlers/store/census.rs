//! Counts the files of a volume, some at a time. It blocks, and holds no lock.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::fs::{DirEntry, ReadDir};
use std::io;
use std::path::{Path, PathBuf};

use super::ledger::{Count, Size};
use super::name::{DRAFTS, is_action_result};

pub(super) struct Census {
    root: PathBuf,
    /// The directory that is being read, by its name in the volume.
    reading: Option<(PathBuf, ReadDir)>,
    unread: Vec<PathBuf>,
    count: Count,
}

impl Census {
    pub fn new(root: &Path, keeps_order: bool) -> Self {
        Self {
            root: root.into(),
            reading: None,
            unread: vec![PathBuf::new()],
            count: Count::new(keeps_order),
        }
    }

    /// Counts up to `names` more, and says whether that was all.
    pub fn advance(&mut self, names: u64) -> io::Result<bool> {
        for _ in 0..names {
            let Some((name, entry)) = self.next_entry()? else { return Ok(true) };
            // It may have gone meanwhile.
            let Ok(found) = entry.metadata() else { continue };
            if found.is_dir() && name != Path::new(DRAFTS) {
                self.count.tally.directories += 1;
                self.unread.push(name);
            } else if found.is_file() {
                let written = found.modified()?;
                let used = if is_action_result(&name) { written } else { written.max(found.accessed()?) };
                self.count.set(&name, Some((used, Size::of(&found))));
            }
        }
        Ok(false)
    }

    fn next_entry(&mut self) -> io::Result<Option<(PathBuf, DirEntry)>> {
        loop {
            if let Some((directory, entries)) = &mut self.reading
                && let Some(Ok(entry)) = entries.next()
            {
                return Ok(Some((directory.join(entry.file_name()), entry)));
            }
            let Some(directory) = self.unread.pop() else { return Ok(None) };
            self.reading = match std::fs::read_dir(self.root.join(&directory)) {
                // Such as `lost+found`.
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) =>
                {
                    None
                }
                entries => Some((directory, entries?)),
            };
        }
    }

    pub fn finish(self) -> Count {
        self.count
    }
}
