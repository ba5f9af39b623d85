//! The following of redirects, as browsers do it.

use std::io;

use http::{Method, StatusCode};

use super::response::ClientResponse;
use super::transport::Outbound;
use crate::http::body::Body;

pub(super) struct Redirects {
    limit: u32,
    followed: u32,
}

impl Redirects {
    pub fn up_to(limit: u32) -> Self {
        Self { limit, followed: 0 }
    }

    /// Turns a request into the one that `response` asks for, and returns whether it has. A `body` of `None`
    /// is a stream that has been used up.
    pub fn follow(
        &mut self,
        response: &ClientResponse,
        request: &mut Outbound,
        body: &mut Option<Body>,
    ) -> io::Result<bool> {
        let status = response.status;
        if self.limit == 0 || !matches!(status.as_u16(), 301 | 302 | 303 | 307 | 308) {
            return Ok(false);
        }
        let becomes_get = matches!((status.as_u16(), &request.method), (301 | 302, &Method::POST))
            || (status == StatusCode::SEE_OTHER && request.method != Method::HEAD);
        let Some(location) = response.headers.get("Location").filter(|_| becomes_get || body.is_some())
        else {
            return Ok(false);
        };
        if self.followed == self.limit {
            return Err(io::Error::other(format!("more than {} redirects", self.limit)));
        }
        let url = request.url.join(location)?;
        if request.url.is_secure() && !url.is_secure() {
            return Err(io::Error::other(format!("refused a redirect to {}, which has no TLS", url.text)));
        }
        if becomes_get {
            request.method = Method::GET;
            request.headers.remove("Content-Type");
            request.headers.remove("Content-Encoding");
            *body = Some(Body::Empty);
        }
        if url.origin() != request.url.origin() {
            for name in ["Authorization", "Proxy-Authorization", "Cookie", "Host"] {
                request.headers.remove(name);
            }
        }
        request.url = url;
        self.followed += 1;
        Ok(true)
    }
}
