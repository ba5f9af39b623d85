//! Tells a navigation within a single-page app from a request for something that is missing.

use super::coding::weighted;
use super::directory::Root;
use super::locate::relative;
use super::media;
use crate::http::Request;

/// Whether a path that does not exist should be answered with the app's page.
///
/// A script that got the page in place of a 404 would fail with a syntax error, and might be cached so.
pub(super) fn wants_shell(root: &Root, path: &[u8], request: &Request<'_>) -> bool {
    let name = relative(path);
    if media::is_asset(name) || root.immutable.is_match(name) || path.starts_with(b"/.well-known/") {
        return false;
    }
    let accepts = |wanted: &str| {
        let accept = request.header("accept").unwrap_or("*/*").as_bytes();
        weighted(accept).any(|(media, weight)| weight > 0 && media.eq_ignore_ascii_case(wanted.as_bytes()))
    };
    // Crawlers and curl accept anything. So does a browser's `fetch`, but that says what it is.
    accepts("text/html")
        || (accepts("*/*") && name.extension().is_none() && request.header("sec-fetch-dest").is_none())
}
