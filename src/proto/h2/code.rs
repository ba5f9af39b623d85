//! The names of streams, and of the reasons for which they end.

pub type StreamId = u32;

/// Why a stream or a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    NoError = 0,
    Protocol = 1,
    Internal = 2,
    FlowControl = 3,
    StreamClosed = 5,
    FrameSize = 6,
    RefusedStream = 7,
    Cancel = 8,
    Compression = 9,
    EnhanceYourCalm = 11,
}

/// A fault that ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fatal(pub Code, pub &'static str);
