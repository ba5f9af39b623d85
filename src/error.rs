//! Errors that say what failed.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;
use std::{fmt, io};

#[derive(Debug)]
struct Context {
    what: String,
    cause: io::Error,
}

impl fmt::Display for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.what, self.cause)
    }
}

impl Error for Context {}

/// Puts `what` before the message, and keeps the kind and the error number.
pub(crate) fn context(cause: io::Error, what: impl fmt::Display) -> io::Error {
    io::Error::new(cause.kind(), Context { what: what.to_string(), cause })
}

/// The system's error number behind `error`.
///
/// [`io::Error::raw_os_error`] does not see it once the message names a path or an address.
pub fn os_error(error: &io::Error) -> Option<i32> {
    error.raw_os_error().or_else(|| os_error(&error.get_ref()?.downcast_ref::<Context>()?.cause))
}

/// Whether `error` is the result of [`Loop::cancel`](crate::Loop::cancel).
pub fn is_cancelled(error: &io::Error) -> bool {
    os_error(error) == Some(libc::ECANCELED)
}

pub(crate) fn cancelled() -> io::Error {
    io::Error::from_raw_os_error(libc::ECANCELED)
}

/// For a failure that more than one party must hear of.
pub(crate) fn duplicate(error: &io::Error) -> io::Error {
    match (error.raw_os_error(), error.get_ref().and_then(|inner| inner.downcast_ref::<Context>())) {
        (Some(number), _) => io::Error::from_raw_os_error(number),
        (_, Some(Context { what, cause })) => context(duplicate(cause), what),
        _ => io::Error::new(error.kind(), error.to_string()),
    }
}

pub(crate) fn timed_out(limit: std::time::Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("timed out after {limit:?}"))
}

/// Whether we ran out of something, which passes by itself.
#[cfg(feature = "handlers")]
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy
        || matches!(os_error(error), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// Keeps a trouble that lasts to one line in the log, for the whole process.
pub(crate) struct Notice(AtomicU64);

impl Notice {
    /// After so long without it, the trouble is news again.
    const QUIET_SECONDS: u64 = 60;

    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Notes that the trouble has occurred, and says whether to report it.
    pub fn is_due(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.0.swap(now, Ordering::Relaxed).abs_diff(now) > Self::QUIET_SECONDS
    }
}
