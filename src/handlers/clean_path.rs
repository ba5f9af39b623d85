//! Handlers that work on a request's clean path.

use crate::Loop;
use crate::http::{CleanPath, Handler, Request, Response, StatusCode};

/// A handler that gives `handle` each request's path in its clean form, or the part of it below a route.
/// A path that has no such form gets a 400.
pub fn with_clean_path(
    mut handle: impl FnMut(&mut Loop, CleanPath<'_>, Request<'_>, Response) + 'static,
) -> impl Handler {
    let mut scratch = Vec::new();
    move |lp: &mut Loop, request: Request<'_>, response: Response| match request
        .rest()
        .map_or_else(|| CleanPath::new(request.path(), &mut scratch), Ok)
    {
        Ok(path) => handle(lp, path, request, response),
        Err(error) => response.send_error(lp, StatusCode::BAD_REQUEST, error),
    }
}
