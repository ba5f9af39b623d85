//! Files of secrets, with one on each line. All of this blocks.
//!
//! A line that cannot be used lets nobody in, and leaves the other lines in force.

use std::io::{self, Read};
use std::path::Path;

use crate::error_context;

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOKEN_BYTES: usize = 512;

/// Gives `take` each line that is not blank or a comment. Returns a message about the first that it refuses.
pub(super) fn read(
    path: &Path,
    kind: &str,
    mut take: impl FnMut(&[u8]) -> Result<(), &'static str>,
) -> io::Result<Option<String>> {
    let name = format_args!("the {kind} file {}", path.display());
    let content = content(path).map_err(|error| error_context(error, format_args!("cannot use {name}")))?;
    let lines = content.trim_prefix("\u{feff}".as_bytes()).split(|&byte| byte == b'\n');
    let lines = lines.flat_map(|line| line.trim_ascii_end().split(|&byte| byte == b'\r'));
    let mut bad_lines = lines.map(<[u8]>::trim_ascii).zip(1..).filter_map(|(line, number)| {
        let is_entry = !line.is_empty() && !line.starts_with(b"#");
        is_entry.then(|| take(line))?.err().map(|problem| (number, problem))
    });
    let Some((number, problem)) = bad_lines.next() else { return Ok(None) };
    Ok(Some(match bad_lines.count() {
        0 => format!("in {name}, line {number} {problem}"),
        more => format!("in {name}, line {number} {problem} (and {more} more cannot be used)"),
    }))
}

#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
fn content(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)?;
    if content.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is over 16 MiB"));
    }
    if content.starts_with(b"\xff\xfe") || content.starts_with(b"\xfe\xff") {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is UTF-16; save it as UTF-8"));
    }
    Ok(content)
}

/// Adds the hashes of a file's tokens, which compare in constant time. Returns a message about any bad line.
pub(super) fn read_tokens(path: &Path, hashes: &mut Vec<blake3::Hash>) -> io::Result<Option<String>> {
    read(path, "tokens", |line| {
        let is_allowed = |byte: &u8| byte.is_ascii_graphic() && !b"\"',".contains(byte);
        if line.len() > MAX_TOKEN_BYTES || !line.iter().all(is_allowed) {
            return Err("is not one token of up to 512 ASCII characters, without blanks, quotes or commas");
        }
        hashes.push(blake3::hash(line));
        Ok(())
    })
}
