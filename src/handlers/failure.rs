//! The answer to a failure of the server's own.

use std::io;

use crate::http::{Response, StatusCode};
use crate::{Loop, Notice, is_shortage};

/// Answers for a failure of the server's own. A shortage is logged here, and any other by the caller.
pub(super) fn fail(lp: &mut Loop, response: Response, error: &io::Error) {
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
