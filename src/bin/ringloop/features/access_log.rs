//! `access_log`: where requests are logged, and in what form. The writing is in [`crate::log`].

use std::io;
use std::path::Path;

use nix::unistd::{AccessFlags, eaccess};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{At, LogTarget, Source};

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Combined,
    Json,
    Short,
}

/// Resolves the target, and checks that it can be written.
pub fn plan(source: &Source, target: &At<LogTarget>) -> io::Result<LogTarget> {
    let LogTarget::File(path) = &**target else { return Ok(LogTarget::Stdout) };
    let path = source.resolve(path);
    let writable = eaccess(&path, AccessFlags::W_OK).or_else(|errno| match errno {
        nix::Error::ENOENT => eaccess(path.parent().unwrap_or(Path::new("/")), AccessFlags::W_OK),
        errno => Err(errno),
    });
    match writable {
        Ok(()) => Ok(LogTarget::File(path)),
        Err(errno) => Err(source.error(target, format!("cannot write {}: {}", path.display(), errno.desc()))),
    }
}
