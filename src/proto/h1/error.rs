//! What can be wrong with a message.

use std::{fmt, io};

use http::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    Malformed(&'static str),
    LineTooLong,
    HeadTooLarge,
    TooManyFields,
    BodyTooLarge,
    UnknownVersion,
    UnknownCoding,
    UnknownExpectation,
}

impl Error {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::LineTooLong => StatusCode::URI_TOO_LONG,
            Self::HeadTooLarge | Self::TooManyFields => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::UnknownVersion => StatusCode::HTTP_VERSION_NOT_SUPPORTED,
            Self::UnknownCoding => StatusCode::NOT_IMPLEMENTED,
            Self::UnknownExpectation => StatusCode::EXPECTATION_FAILED,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Malformed(problem) => problem,
            Self::LineTooLong => "the first line is too long",
            Self::HeadTooLarge => "the header fields are too large",
            Self::TooManyFields => "there are too many header fields",
            Self::BodyTooLarge => "the body is too large",
            Self::UnknownVersion => "the version is not HTTP/1",
            Self::UnknownCoding => "the only transfer coding known here is chunked",
            Self::UnknownExpectation => "the only expectation known here is 100-continue",
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = if error == Error::BodyTooLarge {
            io::ErrorKind::FileTooLarge
        } else {
            io::ErrorKind::InvalidData
        };
        Self::new(kind, error.to_string())
    }
}
