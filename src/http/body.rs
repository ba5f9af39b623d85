//! What a message carries.

use bytes::Bytes;

use crate::fs::Contents;
use crate::stream::Reader;

/// The body of a message to send. Text, bytes, file [`Contents`] and a [`Reader`] all convert to one.
#[derive(Default)]
pub enum Body {
    /// No bytes.
    #[default]
    Empty,
    /// Bytes in memory.
    Bytes(Bytes),
    /// Bytes in a file.
    File(Contents),
    /// Bytes that are read as fast as the other side takes them.
    Stream(Reader),
}

impl Body {
    /// The number of bytes, if that is known.
    pub fn length(&self) -> Option<u64> {
        match self {
            Self::Empty => Some(0),
            Self::Bytes(bytes) => Some(bytes.len() as u64),
            Self::File(contents) => Some(contents.len()),
            Self::Stream(reader) => reader.length(),
        }
    }

    /// The bytes as a stream.
    pub fn into_reader(self) -> Reader {
        match self {
            Self::Empty => Bytes::new().into(),
            Self::Bytes(bytes) => bytes.into(),
            Self::File(contents) => contents.into_reader(),
            Self::Stream(reader) => reader,
        }
    }
}

macro_rules! convert {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Body {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

convert!(Bytes => Bytes, Vec<u8> => Bytes, String => Bytes, &'static str => Bytes, &'static [u8] => Bytes);
convert!(Contents => File, Reader => Stream);

impl From<()> for Body {
    fn from((): ()) -> Self {
        Self::Empty
    }
}
