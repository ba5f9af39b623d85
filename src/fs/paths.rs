//! Operations on a path, each one offloaded job.
#![expect(clippy::disallowed_methods, reason = "runs off the loop")]

use std::ffi::OsString;
use std::fs::{FileType, Metadata};
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;

use super::job::{failed, offload};
use crate::reactor::{Callback, Loop, OpId};

const MAX_WHOLE_FILE_BYTES: u64 = 2 << 30;

fn read_whole(path: &Path) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, "it is over 2 GiB; read it as a stream");
    let file = std::fs::File::open(path)?;
    let size = file.metadata()?.len();
    if size > MAX_WHOLE_FILE_BYTES {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(MAX_WHOLE_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_WHOLE_FILE_BYTES { Err(too_large()) } else { Ok(bytes) }
}

/// Reads a whole file of up to 2 GiB.
#[track_caller]
pub fn read_file(lp: &mut Loop, path: impl AsRef<Path>, done: impl Callback<io::Result<Vec<u8>>>) -> OpId {
    offload(lp, "read", path.as_ref(), read_whole, done)
}

/// Reads a whole file of up to 2 GiB, which must be UTF-8.
#[track_caller]
pub fn read_to_string(
    lp: &mut Loop,
    path: impl AsRef<Path>,
    done: impl Callback<io::Result<String>>,
) -> OpId {
    let invalid = |error| io::Error::new(io::ErrorKind::InvalidData, error);
    offload(
        lp,
        "read",
        path.as_ref(),
        move |path| String::from_utf8(read_whole(path)?).map_err(invalid),
        done,
    )
}

/// Writes a whole file in place, making it if need be. [`save`](super::save) is safe against failure.
#[track_caller]
pub fn write_file(
    lp: &mut Loop,
    path: impl AsRef<Path>,
    bytes: impl Into<Bytes>,
    done: impl Callback<io::Result<()>>,
) -> OpId {
    let bytes = bytes.into();
    offload(lp, "write", path.as_ref(), |path| std::fs::write(path, bytes), done)
}

/// Looks up the size, the times and the kind of a file, following links.
#[track_caller]
pub fn metadata(lp: &mut Loop, path: impl AsRef<Path>, done: impl Callback<io::Result<Metadata>>) -> OpId {
    offload(lp, "look at", path.as_ref(), |path| std::fs::metadata(path), done)
}

/// A name in a directory.
#[derive(Clone, Debug)]
pub struct DirEntry {
    /// The name, without the directory.
    pub name: OsString,
    /// What it is. A link is not followed.
    pub file_type: FileType,
}

/// Lists a directory, sorted by name.
#[track_caller]
pub fn read_dir(
    lp: &mut Loop,
    path: impl AsRef<Path>,
    done: impl Callback<io::Result<Vec<DirEntry>>>,
) -> OpId {
    let list = |path: &Path| {
        let describe = |entry: std::fs::DirEntry| {
            Ok(DirEntry { file_type: entry.file_type()?, name: entry.file_name() })
        };
        let mut entries =
            std::fs::read_dir(path)?.map(|entry| describe(entry?)).collect::<io::Result<Vec<_>>>()?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    };
    offload(lp, "list", path.as_ref(), list, done)
}

/// Gives a file or a directory another name, replacing a file that has it.
#[track_caller]
pub fn rename(
    lp: &mut Loop,
    from: impl AsRef<Path>,
    to: impl AsRef<Path>,
    done: impl Callback<io::Result<()>>,
) -> OpId {
    let (from, to) = (from.as_ref().to_owned(), to.as_ref().to_owned());
    let work = move || {
        std::fs::rename(&from, &to)
            .map_err(|error| failed(&format!("rename {} to", from.display()), &to, error))
    };
    lp.offload(work, |lp, result| done(lp, result.flatten()))
}

macro_rules! as_in_std {
    ($($(#[$doc:meta])* $name:ident, $verb:literal;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(lp: &mut Loop, path: impl AsRef<Path>, done: impl Callback<io::Result<()>>) -> OpId {
            offload(lp, $verb, path.as_ref(), |path| std::fs::$name(path), done)
        }
    )*};
}

as_in_std! {
    /// Makes a directory, which must not exist.
    create_dir, "make the directory";
    /// Makes a directory and those above it, where they do not exist.
    create_dir_all, "make the directory";
    /// Removes a file or a link.
    remove_file, "remove";
    /// Removes an empty directory.
    remove_dir, "remove";
    /// Removes a directory and all that is in it, without following links.
    remove_dir_all, "remove";
}
