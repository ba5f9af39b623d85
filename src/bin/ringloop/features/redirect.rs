//! `redirect`: a route that sends clients elsewhere.

use std::io;

use ringloop::handlers::redirect::Redirect;

use super::headers::Fields;
use crate::config::{At, Review, foreign_variable, keys};

/// About as many as a browser follows.
const MAX_HOPS: usize = 20;

keys! {
    pub struct RedirectKeys {
        /// Redirect to this URL or path, with the rest of the path and the query added.
        pub redirect: Option<At<String>>,
        /// Redirect with 302 or 307 instead of 301 or 308.
        pub temporary: bool,
    }
}

impl RedirectKeys {
    /// `depth` counts the segments of the route's prefix.
    pub fn plan(
        &self,
        review: &mut Review<'_>,
        target: &At<String>,
        depth: usize,
        fields: &mut Fields,
    ) -> io::Result<Redirect> {
        if let Some(variable) = foreign_variable(target) {
            let fix = "the rest of the path and the query are added anyway, so write only the start, as in \"https://example.com\"";
            review.object(target, format!("there are no variables such as {variable}; {fix}"))?;
        }
        let mut redirect = Redirect::new(target).map_err(|error| review.error(target, error))?;
        redirect.strip_segments = depth;
        redirect.temporary = self.temporary;
        fields.share_with(&mut redirect.cache_control);
        Ok(redirect)
    }
}

/// Follows the redirects from `start`, and describes them if they never end. `origins` are the site's own, such
/// as `https://example.com`, and `redirect_at` gives the redirect that answers for a path.
pub fn endless_chain<'a>(
    start: &str,
    origins: &[String],
    redirect_at: impl Fn(&str) -> Option<&'a Redirect>,
) -> Option<String> {
    let mut chain = vec![start.to_owned()];
    while chain.len() <= MAX_HOPS {
        let path = chain.last()?;
        let location = redirect_at(path)?.location(path);
        let url = location.split(['?', '#']).next()?;
        chain.push(local_path(url, origins)?.into());
    }
    let fix = "send it to a path that has a route of its own";
    Some(format!("this redirect never ends: {} and so on; {fix}", chain[..3].join(" leads to ")))
}

/// The path of `url`, if that is on this site.
fn local_path<'a>(url: &'a str, origins: &[String]) -> Option<&'a str> {
    if url.starts_with('/') {
        return Some(url).filter(|url| !url.starts_with("//"));
    }
    origins.iter().find_map(|origin| match url.split_at_checked(origin.len())? {
        (start, _) if !start.eq_ignore_ascii_case(origin) => None,
        (_, "") => Some("/"),
        (_, path) => Some(path).filter(|path| path.starts_with('/')),
    })
}
