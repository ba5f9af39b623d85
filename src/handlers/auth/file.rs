//! Files of secrets, with one on each line. All of this blocks.

use std::io;
use std::path::Path;

use crate::error::context;

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOKEN_BYTES: usize = 512;

#[expect(clippy::disallowed_methods, reason = "runs off the loop")]
pub(super) fn read<T>(path: &Path, kind: &str, parse: fn(&str) -> io::Result<T>) -> io::Result<T> {
    let read = || {
        if std::fs::metadata(path)?.len() > MAX_FILE_BYTES {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is over 16 MiB"));
        }
        parse(&std::fs::read_to_string(path)?)
    };
    read().map_err(|error| context(error, format_args!("cannot use the {kind} file {}", path.display())))
}

/// With their numbers, and without blank lines and comments.
pub(super) fn lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let all = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).map(str::trim);
    all.zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
}

/// Their hashes, which compare in constant time.
pub(super) fn tokens(path: &Path) -> io::Result<Vec<blake3::Hash>> {
    read(path, "tokens", |text| {
        let token = |(line, number): (&str, usize)| {
            if line.len() <= MAX_TOKEN_BYTES
                && line.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"',".contains(&byte))
            {
                return Ok(blake3::hash(line.as_bytes()));
            }
            let problem = format!(
                "line {number} is not one token of up to {MAX_TOKEN_BYTES} ASCII characters, without blanks, quotes or commas"
            );
            Err(io::Error::new(io::ErrorKind::InvalidData, problem))
        };
        lines(text).map(token).collect()
    })
}
