//! Ready-made handlers. The daemon's routes are these, and any program can mount them too.

pub mod auth;
pub mod files;
mod latecomers;
pub mod proxy;
pub mod store;

use std::io;

use crate::error::{Notice, is_shortage};
use crate::http::{CleanPath, Handler, Request, Response, StatusCode};
use crate::reactor::Loop;

/// A handler that gives `handle` each request's path in its clean form. A path that has none gets a 400.
pub fn with_clean_path(
    mut handle: impl FnMut(&mut Loop, CleanPath<'_>, Request<'_>, Response) + 'static,
) -> impl Handler {
    let mut scratch = Vec::new();
    move |lp: &mut Loop, request: Request<'_>, response: Response| match CleanPath::new(
        request.path(),
        &mut scratch,
    ) {
        Ok(path) => handle(lp, path, request, response),
        Err(error) => response.send_error(lp, StatusCode::BAD_REQUEST, error),
    }
}

/// Answers for a failure of the server's own. A shortage is logged here, and any other by the caller.
fn fail(lp: &mut Loop, response: Response, error: &io::Error) {
    static DESCRIPTORS: Notice = Notice::new();
    static MEMORY: Notice = Notice::new();
    static QUEUES: Notice = Notice::new();
    match error.kind() {
        _ if is_shortage(error) => {
            let notice = match crate::os_error(error) {
                Some(libc::EMFILE | libc::ENFILE) => {
                    response.report_shortage(lp);
                    &DESCRIPTORS
                }
                Some(_) => &MEMORY,
                None => &QUEUES,
            };
            if notice.is_due() {
                tracing::warn!("answering 503 while this lasts: {error}");
            }
            response.header("Retry-After", "1").send_status(lp, StatusCode::SERVICE_UNAVAILABLE);
        }
        io::ErrorKind::PermissionDenied => response.send_status(lp, StatusCode::FORBIDDEN),
        io::ErrorKind::NotFound => response.send_status(lp, StatusCode::NOT_FOUND),
        _ => response.send_status(lp, StatusCode::INTERNAL_SERVER_ERROR),
    }
}
