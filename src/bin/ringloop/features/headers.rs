//! `headers`: fields for every response of a site or a route.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use ringloop::http::{self, HeaderPolicy, Headers};

use crate::config::{At, List, Review, foreign_variable};

pub type HeaderTable = BTreeMap<At<String>, List<String>>;

/// These differ from response to response.
const COMPUTED: &[&str] = &[
    "Content-Type",
    "Content-Encoding",
    "Content-Range",
    "Accept-Ranges",
    "ETag",
    "Last-Modified",
    "Location",
];

/// These carry a request's credentials. In a response they would give them to every client.
const CREDENTIALS: &[&str] = &["Authorization", "Proxy-Authorization", "Cookie"];

/// These belong in a request, as do the forwarding fields.
const OF_REQUESTS: &[&str] = &["Host", "X-Api-Key", "X-Auth-Token"];

/// An application's own values of these protect it, so ours go beside them.
const ADDED: &[&str] =
    &["Vary", "Set-Cookie", "Content-Security-Policy", "Content-Security-Policy-Report-Only"];

/// These let a cache keep a response, as does any name that ends in `Cache-Control`.
const CACHING: &[&str] = &["Expires", "Surrogate-Control", "Edge-Control", "X-Accel-Expires"];

fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| name.eq_ignore_ascii_case(known))
}

fn is_caching(name: &str) -> bool {
    is_among(name, CACHING) || name.to_ascii_lowercase().ends_with("cache-control")
}

/// The configured fields of a site or a route.
#[derive(Clone, Default)]
pub struct Fields {
    headers: Headers,
    /// Reading takes credentials, so no answer may go into a shared cache.
    is_private: bool,
}

impl Fields {
    /// Returns these fields and those of `table`, which replace any of the same name.
    pub fn with(&self, review: &mut Review<'_>, table: &HeaderTable) -> io::Result<Self> {
        let mut fields = self.clone();
        for (name, values) in table {
            check_name(review, name)?;
            fields.headers.remove(name);
            for value in values.iter() {
                fields.headers.append(name, value).map_err(|error| review.error(name, error))?;
                if let Some(problem) = likely_mistake(name, value) {
                    review.object(name, problem)?;
                }
            }
        }
        Ok(fields)
    }

    pub fn keep_private(&mut self) {
        self.is_private = true;
    }

    /// Settles who sends `Cache-Control`, given a handler's setting for it. A handler encodes its own only once,
    /// so it takes the configured one, unless other fields for caches must come and go with that.
    pub fn share_with(&mut self, cache_control: &mut String) {
        const NAME: &str = "Cache-Control";
        let configured = Vec::from_iter(self.headers.values(NAME).map(String::from_utf8_lossy)).join(", ");
        self.headers.remove(NAME);
        if !configured.is_empty() {
            *cache_control = configured;
        }
        if self.headers.iter().any(|(name, _)| is_caching(name)) {
            self.headers.append(NAME, std::mem::take(cache_control)).expect("it has been checked");
        }
    }

    /// Makes the policy that sends these fields. `None` if there is nothing to do.
    pub fn build(&self) -> Option<Rc<HeaderPolicy>> {
        let mut policy = HeaderPolicy::new();
        for (name, value) in self.headers.iter() {
            let rule = match name {
                _ if is_caching(name) => policy.cache(name, value),
                _ if is_among(name, ADDED) => policy.add(name, value),
                _ => policy.set(name, value),
            };
            rule.expect("it has been checked");
        }
        if self.is_private {
            policy.keep_private();
        }
        (!policy.is_empty()).then(|| Rc::new(policy))
    }
}

fn check_name(review: &mut Review<'_>, name: &At<String>) -> io::Result<()> {
    const TO_CLIENTS: &str = "`headers` go to every client and not to an upstream";
    if name.eq_ignore_ascii_case("Content-Type") {
        Err(review.error(name, "ringloop works this header out for each response; use `types` to change it"))
    } else if is_among(name, COMPUTED) {
        Err(review.error(name, "ringloop works this header out for each response"))
    } else if is_among(name, CREDENTIALS) {
        Err(review.error(name, format!("{TO_CLIENTS}, so this would publish a secret; remove it")))
    } else if is_among(name, OF_REQUESTS) || http::is_forwarding(name) {
        let advice = "which gets Host, X-Forwarded-* and X-Real-IP by default";
        review.object(name, format!("{TO_CLIENTS}, {advice}; remove {}", **name))
    } else if name.starts_with(['-', '+']) {
        review
            .object(name, format!("the sign in {} would be sent as a part of the name; leave it out", **name))
    } else {
        Ok(())
    }
}

fn likely_mistake(name: &str, value: &str) -> Option<String> {
    if let Some(variable) = foreign_variable(value) {
        Some(format!("there are no variables, so {variable} would be sent as it stands; write the value out"))
    } else if value.trim_suffix(';').ends_with(" always") {
        Some(format!("{name} is sent with errors too, without `always`; leave that word out"))
    } else if name.eq_ignore_ascii_case("Expires")
        && (value == "max" || humantime::parse_duration(value).is_ok_and(|time| !time.is_zero()))
    {
        Some("Expires takes a date; for a length of time, write `Cache-Control = \"max-age=SECONDS\"`".into())
    } else {
        None
    }
}
