//! HTTP servers.

mod body;
mod server;

pub use ::http::{Method, StatusCode, Version};
pub use body::Body;
pub use server::{Handler, Limits, Request, Response, SavedRequest, Server, create_server};

pub use crate::proto::headers::{Headers, InvalidHeader};
pub use crate::proto::path::{CleanPath, InvalidPath};
