//! Errors that say what failed.

use std::error::Error;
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
