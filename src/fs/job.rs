//! Errors that name their path, and jobs that give such errors.

use std::io;
use std::path::Path;

use crate::reactor::{Callback, Loop, OpId};

pub(super) fn failed(verb: &str, path: &Path, error: io::Error) -> io::Error {
    crate::error::context(error, format_args!("cannot {verb} {}", path.display()))
}

#[track_caller]
pub(super) fn offload<T: Send + 'static>(
    lp: &mut Loop,
    verb: &'static str,
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    done: impl Callback<io::Result<T>>,
) -> OpId {
    let path = path.to_owned();
    lp.offload(
        move || work(&path).map_err(|error| failed(verb, &path, error)),
        |lp, result| done(lp, result.flatten()),
    )
}
