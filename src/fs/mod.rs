//! Files, with no call that waits on the loop thread. Every error names its path.
//!
//! A [`File`] is read and written through the ring. What takes several system calls, or has no ring
//! operation, is one job on the thread pool, which costs one hand-off instead of one for each call.
//! A program that reads many files gives each filesystem a [`Disk`], which batches them on a ring of its own.
//!
//! ```
//! ringloop::run(|lp| {
//!     ringloop::fs::read_file(lp, "no-such-file", |_, bytes| {
//!         assert!(bytes.unwrap_err().to_string().starts_with("cannot read no-such-file: "));
//!     });
//! })?;
//! # std::io::Result::Ok(())
//! ```

mod budget;
mod contents;
mod disk;
mod file;
mod job;
mod paths;
mod pieces;
mod save;
mod stamp;
mod version;
mod watch;

pub use budget::{Budget, Lease};
pub use contents::Contents;
pub(crate) use contents::Progress;
pub use disk::{Disk, Io};
pub use file::{File, Mode, open, stdin, stdout};
pub use paths::{
    DirEntry, create_dir, create_dir_all, metadata, read_dir, read_file, read_to_string, remove_dir,
    remove_dir_all, remove_file, rename, write_file,
};
pub use save::save;
pub use stamp::Stamp;
pub use version::Version;
pub use watch::{Change, watch};
