//! Tells a navigation within a single-page app from a request for something that is missing.

use super::coding::weighted;
use super::directory::{Root, has_hidden_name, relative};
use super::media;
use crate::http::Request;

/// Whether a browser is about to show the answer as a page.
pub(super) fn is_navigation(request: &Request<'_>) -> bool {
    match (request.header("sec-fetch-dest"), request.header("sec-fetch-mode")) {
        (Some("document" | "iframe" | "frame"), _) => true,
        // A service worker passes a navigation on with an empty destination.
        (None | Some("empty"), Some("navigate")) => true,
        // Browsers send those fields only to secure origins, and this one with every navigation.
        (None, None) => {
            request.header("upgrade-insecure-requests").is_some() && accepts(request, "text/html")
        }
        _ => false,
    }
}

/// Whether a path that has no file should be answered with the app's page.
///
/// A script that got the page in place of a 404 would fail with a syntax error, and might be cached so.
pub(super) fn wants_shell(root: &Root, path: &[u8], request: &Request<'_>) -> bool {
    let name = relative(path);
    let could_be_page = || {
        !(media::is_asset(name)
            || root.is_immutable(name)
            || path.starts_with(b"/.well-known/")
            || has_hidden_name(path))
    };
    // Crawlers and curl accept anything. So does a browser's `fetch`, but that says what it is.
    let wants_page = || {
        accepts(request, "text/html")
            || (accepts(request, "*/*")
                && name.extension().is_none()
                && request.header("sec-fetch-dest").is_none())
    };
    (could_be_page() && wants_page()) || is_navigation(request)
}

fn accepts(request: &Request<'_>, wanted: &str) -> bool {
    let accept = request.header("accept").unwrap_or("*/*").as_bytes();
    weighted(accept).any(|(media, weight)| weight > 0 && media.eq_ignore_ascii_case(wanted.as_bytes()))
}
