//! JSON in a client's requests and responses.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::request::ClientRequest;
use crate::http::decode;
use crate::reactor::{Callback, Loop, OpId, Stored};

impl ClientRequest {
    /// Sets the body to `value` as JSON.
    pub fn json(self, value: &impl Serialize) -> Self {
        self.header("Content-Type", "application/json").try_set(|plan| {
            plan.body = serde_json::to_vec(value)?.into();
            Ok(())
        })
    }

    /// As [`fetch`](Self::fetch), for a body that is JSON.
    #[track_caller]
    pub fn fetch_json<T: DeserializeOwned + Send + 'static>(
        self,
        lp: &mut Loop,
        done: impl Callback<io::Result<T>>,
    ) -> OpId {
        self.fetch_with(lp, Stored::new(done), |lp, body, limit, done| {
            decode::read(lp, body, limit, decode::json, done)
        })
    }
}
