//! The shapes of the functions that answer requests.

use std::rc::Rc;

use super::request::Request;
use super::response::Response;
use crate::reactor::Loop;

/// A function that answers requests.
///
/// This is only a name for that kind of closure, which lets the compiler infer its argument types.
pub trait Handler: FnMut(&mut Loop, Request<'_>, Response) + 'static {}

impl<F: FnMut(&mut Loop, Request<'_>, Response) + 'static> Handler for F {}

/// A [`Handler`] that can be shared, so that routers and layers can call it from a later callback too.
pub trait Service: Fn(&mut Loop, Request<'_>, Response) + 'static {}

impl<F: Fn(&mut Loop, Request<'_>, Response) + 'static> Service for F {}

/// A [`Service`] with a type that can be named. Clones are the same.
///
/// A layer is a function from one of these to another. It may answer by itself, change the request, or
/// [see the response](Response::intercept):
///
/// ```
/// use ringloop::http::{self, Next, StatusCode};
///
/// fn read_only(next: Next) -> Next {
///     Next::new(move |lp, request, response| match request.method().is_safe() {
///         true => next.call(lp, request, response),
///         false => response.send_status(lp, StatusCode::FORBIDDEN),
///     })
/// }
///
/// let hello = Next::new(|lp, _, response| response.send(lp, "Hello\n"));
/// let server = http::create_server(read_only(hello).into_handler());
/// ```
#[derive(Clone)]
pub struct Next(Rc<dyn Service>);

impl Next {
    /// Wraps `service`.
    pub fn new(service: impl Service) -> Self {
        Self(Rc::new(service))
    }

    /// Has the service answer a request.
    #[inline]
    pub fn call(&self, lp: &mut Loop, request: Request<'_>, response: Response) {
        (self.0)(lp, request, response);
    }

    /// Returns the service as a function, for [`create_server`](super::create_server).
    pub fn into_handler(self) -> impl Service {
        move |lp: &mut Loop, request: Request<'_>, response: Response| self.call(lp, request, response)
    }
}
