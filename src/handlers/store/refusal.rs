//! Why a store did not do what it was asked.

use std::io;

use nix::errno::Errno;

use crate::http::{Response, StatusCode};
use crate::{Loop, Notice, error_context, is_shortage};

pub(super) enum Refusal {
    /// The client is told why.
    Client(StatusCode, &'static str),
    /// The operator is.
    Disk(io::Error),
}

impl Refusal {
    pub const MISSING: Self = Self::Client(StatusCode::NOT_FOUND, "there is no such file");
    pub const IN_THE_WAY: Self =
        Self::Client(StatusCode::CONFLICT, "a file, a directory or a link is in the way of that path");
    pub const FILE_TOO_LARGE: Self =
        Self::Client(StatusCode::PAYLOAD_TOO_LARGE, "the file is larger than this store takes");
    pub const FULL: Self = Self::Client(StatusCode::INSUFFICIENT_STORAGE, "the store is full");

    pub fn send(self, lp: &mut Loop, response: Response) {
        static FULL: Notice = Notice::new();
        static TOO_LARGE: Notice = Notice::new();
        match self {
            Self::Client(status, cause) => {
                if status == StatusCode::INSUFFICIENT_STORAGE && FULL.is_due() {
                    tracing::warn!("a store is at its `max_size`; uploads get 507 until there is room");
                }
                response.send_error(lp, status, cause)
            }
            Self::Disk(error) if is_full(&error) => {
                if FULL.is_due() {
                    tracing::error!("{error}; uploads get 507 until there is room");
                }
                response.send_error(lp, StatusCode::INSUFFICIENT_STORAGE, "the disk is full");
            }
            Self::Disk(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                if TOO_LARGE.is_due() {
                    tracing::warn!(
                        "{error}; the filesystem or RLIMIT_FSIZE limits the size, so such uploads get 413"
                    );
                }
                Self::FILE_TOO_LARGE.send(lp, response)
            }
            Self::Disk(error) if is_shortage(&error) => crate::handlers::failure::fail(lp, response, &error),
            Self::Disk(error) => {
                tracing::error!("{error}");
                response.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR);
            }
        }
    }

    /// Names the file, for the log.
    pub fn about(self, path: &std::path::Path) -> Self {
        match self {
            Self::Disk(error) => Self::Disk(error_context(error, format_args!("cannot change {path:?}"))),
            client => client,
        }
    }
}

pub(super) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOTDIR | libc::EISDIR | libc::ELOOP) => Self::IN_THE_WAY,
            Some(libc::ENOTEMPTY) => Self::Client(StatusCode::CONFLICT, "the directory is not empty"),
            _ => Self::Disk(error),
        }
    }
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}
