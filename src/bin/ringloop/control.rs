//! Where the control socket is, and the commands that speak HTTP to it.
//!
//! Its name comes from the config file's path, so a command finds the server that runs that file even
//! when the file no longer parses. Only the server's user, and root, can connect to it.
#![expect(clippy::disallowed_methods, reason = "runs before the loops, or without any")]

use std::fs::DirBuilder;
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, Uid, eaccess};
use ringloop::net::Listener;

const SERVICE_DIRECTORY: &str = "/run/ringloop";
const PATIENCE: Duration = Duration::from_secs(60);

/// The places for the socket, the best first.
fn candidates(config: &Path) -> io::Result<Vec<PathBuf>> {
    let config = std::path::absolute(config)?;
    // The file itself may be a link that is repointed.
    let directory = config.parent().and_then(|parent| parent.canonicalize().ok());
    let identity =
        directory.zip(config.file_name()).map_or(config.clone(), |(directory, name)| directory.join(name));
    let name = format!("{}.sock", &blake3::hash(identity.as_os_str().as_encoded_bytes()).to_hex()[..16]);
    let named = std::env::var_os("RUNTIME_DIRECTORY").map(PathBuf::from);
    let session = std::env::var_os("XDG_RUNTIME_DIR").map(|directory| Path::new(&directory).join("ringloop"));
    let places = [
        named,
        Some(SERVICE_DIRECTORY.into()),
        session,
        Some(format!("/tmp/ringloop-{}", Uid::effective()).into()),
    ];
    Ok(places.into_iter().flatten().map(|place| place.join(&name)).collect())
}

/// Whether nobody else could have put a socket there. The group may enter, to reach a site's socket. Only
/// root can make a directory in `/run`, so whoever owns the service's was meant to.
fn is_private(directory: &Path) -> bool {
    let owned = |owner| owner == Uid::effective().as_raw() || directory == Path::new(SERVICE_DIRECTORY);
    std::fs::symlink_metadata(directory)
        .is_ok_and(|found| found.is_dir() && found.mode() & 0o027 == 0 && owned(found.uid()))
}

pub fn listen(config: &Path) -> io::Result<Listener> {
    let usable = |directory: &Path| {
        let _ = DirBuilder::new().mode(0o700).create(directory);
        is_private(directory) && eaccess(directory, AccessFlags::W_OK).is_ok()
    };
    let socket = candidates(config)?.into_iter().find(|socket| socket.parent().is_some_and(usable));
    let socket = socket.ok_or_else(|| io::Error::other("there is no private directory to put it in"))?;
    crate::process::bind_patiently(|| Listener::bind_unix_with_mode(&socket, |_| 0o600))
}

/// Sends `request`, a method and a path, and prints the answer.
pub fn ask(config: &Path, request: &str) -> io::Result<()> {
    let mut sockets =
        candidates(config)?.into_iter().filter(|socket| socket.parent().is_some_and(is_private));
    let Some(mut stream) = sockets.find_map(|socket| UnixStream::connect(socket).ok()) else {
        let hint = if Uid::effective().is_root() { "" } else { ", or it belongs to another user: try sudo" };
        return Err(io::Error::other(format!("no server is running with {}{hint}", config.display())));
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    write!(stream, "{request} HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream
        .read_to_string(&mut answer)
        .map_err(|error| io::Error::other(format!("the server does not answer: {error}")))?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.starts_with("HTTP/1.1 200") => io::stdout().write_all(body.as_bytes()),
        Some((_, body)) => Err(io::Error::other(body)),
        None => Err(io::Error::other("the server stopped before it answered")),
    }
}
