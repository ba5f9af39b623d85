//! Errors that say what failed.

use std::borrow::Cow;
use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;
use std::{fmt, io};

use http::StatusCode;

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

/// A fault of a request, with a text that its client may be shown.
///
/// It converts to an [`io::Error`], and is the only kind that
/// [`Response::send_failure`](crate::http::Response::send_failure) tells the client of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestError {
    status: StatusCode,
    text: Cow<'static, str>,
}

impl RequestError {
    /// Makes an error that is answered with `status` and `text`.
    pub fn new(status: StatusCode, text: impl Into<Cow<'static, str>>) -> Self {
        Self { status, text: text.into() }
    }

    /// Finds the one behind `error`, whatever has been put before its message.
    pub fn behind(error: &io::Error) -> Option<&Self> {
        let inner = error.get_ref()?;
        inner.downcast_ref().or_else(|| Self::behind(&inner.downcast_ref::<Context>()?.cause))
    }

    /// Returns the status to answer with.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// Returns it as an I/O error of another kind than its status implies.
    pub(crate) fn with_kind(self, kind: io::ErrorKind) -> io::Error {
        io::Error::new(kind, self)
    }
}

impl fmt::Display for RequestError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Error for RequestError {}

impl From<RequestError> for io::Error {
    fn from(error: RequestError) -> Self {
        let kind = match error.status {
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => io::ErrorKind::TimedOut,
            StatusCode::PAYLOAD_TOO_LARGE => io::ErrorKind::FileTooLarge,
            StatusCode::UNSUPPORTED_MEDIA_TYPE => io::ErrorKind::Unsupported,
            StatusCode::SERVICE_UNAVAILABLE => io::ErrorKind::ResourceBusy,
            _ => io::ErrorKind::InvalidData,
        };
        error.with_kind(kind)
    }
}

/// Puts `what` before the message of `cause`, and keeps its kind and its [error number](os_error).
pub fn context(cause: io::Error, what: impl fmt::Display) -> io::Error {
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
        _ if let Some(fault) = RequestError::behind(error) => fault.clone().with_kind(error.kind()),
        _ => io::Error::new(error.kind(), error.to_string()),
    }
}

pub(crate) fn timed_out(limit: std::time::Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("timed out after {limit:?}"))
}

/// Whether `error` says that descriptors, memory or the room in a queue have run out, which passes by itself.
pub fn is_shortage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ResourceBusy
        || matches!(os_error(error), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// A latch that keeps a trouble which lasts to one line in the log, for the whole process.
#[derive(Debug, Default)]
pub struct Notice(AtomicU64);

impl Notice {
    /// After so long without it, the trouble is news again.
    const QUIET_SECONDS: u64 = 60;

    /// Makes one for a trouble that has not occurred yet, to be kept in a `static`.
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Notes that the trouble has occurred, and says whether to report it.
    pub fn is_due(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.0.swap(now, Ordering::Relaxed).abs_diff(now) > Self::QUIET_SECONDS
    }
}
