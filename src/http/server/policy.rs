//! Rules for the header fields of responses, which hold whoever makes the response.

use super::response_head::{FieldWriter, ResponseHead};
use crate::proto::headers::{Headers, InvalidHeader, NameSet};
use crate::proto::list;

const CACHE_CONTROL: &str = "Cache-Control";

/// Fields that speak to shared caches alone, and that those obey before `Cache-Control`.
const FOR_SHARED_CACHES: [&str; 3] =
    ["CDN-Cache-Control", "Cloudflare-CDN-Cache-Control", "Surrogate-Control"];

/// Changes to the header fields of responses, for [`Response::header_policy`](super::Response::header_policy).
///
/// They are made as the head is encoded, so they also reach the errors that the server itself answers with.
///
/// ```
/// let mut policy = ringloop::http::HeaderPolicy::new();
/// policy.set("Strict-Transport-Security", "max-age=31536000")?;
/// policy.add("Vary", "Origin")?;
/// policy.cache("Cache-Control", "public, max-age=600")?;
/// policy.remove("X-Powered-By");
/// # Ok::<_, ringloop::http::InvalidHeader>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct HeaderPolicy {
    /// What is set or added.
    always: Headers,
    /// The names that are taken out of a response.
    replaced: Vec<Box<str>>,
    defaults: Headers,
    caching: Headers,
    /// What stands in for `caching` where the answer is one client's own.
    private_caching: Headers,
    keeps_private: bool,
    /// A response with none of these names passes unchanged.
    watched: NameSet,
}

impl HeaderPolicy {
    /// Makes a policy that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        let has_fields = [&self.always, &self.defaults, &self.caching].iter().any(|list| !list.is_empty());
        !has_fields && self.replaced.is_empty() && !self.keeps_private
    }

    /// Gives every response this field, in place of its own of that name. A further call adds a value.
    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        self.add(name, value)?;
        self.replaced.push(name.into());
        Ok(())
    }

    /// Gives every response this field, beside its own of that name that say something else.
    pub fn add(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        self.always.append(name, value)?;
        self.watch(name);
        self.guard_own_fields();
        Ok(())
    }

    /// Gives this field to a response that has none of that name.
    pub fn set_default(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        self.defaults.append(name, value)?;
        self.guard_own_fields();
        Ok(())
    }

    /// Takes the fields of that name out of every response, and out of this policy.
    pub fn remove(&mut self, name: &str) {
        for fields in [&mut self.always, &mut self.defaults, &mut self.caching, &mut self.private_caching] {
            fields.remove(name);
        }
        self.replaced.push(name.into());
        self.watch(name);
    }

    /// Adds a field that lets caches keep a response, such as `Cache-Control`, `Expires` or `CDN-Cache-Control`.
    ///
    /// It goes only to a response that is no error and has no `Cache-Control` or `Expires` of its own. One
    /// that sets a cookie, varies by credentials or is [personal](super::Response::personal) gets only the
    /// `Cache-Control`, made private.
    pub fn cache(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), InvalidHeader> {
        self.caching.append(name, value)?;
        let directives = Vec::from_iter(self.caching.values(CACHE_CONTROL)).join(&b", "[..]);
        self.private_caching = Headers::new();
        self.private_caching.push(CACHE_CONTROL, made_private(&directives).unwrap_or(directives));
        Ok(())
    }

    /// Keeps every response out of shared caches, whatever it says itself: for what is behind a password.
    pub fn keep_private(&mut self) {
        self.keeps_private = true;
        self.watch(CACHE_CONTROL);
        FOR_SHARED_CACHES.into_iter().for_each(|name| self.remove(name));
        self.guard_own_fields();
    }

    /// Holds what this policy adds to the rule of [`Self::keep_private`], in whichever order they were given.
    fn guard_own_fields(&mut self) {
        if !self.keeps_private {
            return;
        }
        for fields in [&mut self.always, &mut self.defaults] {
            FOR_SHARED_CACHES.into_iter().for_each(|name| fields.remove(name));
            let directives = Vec::from_iter(fields.values(CACHE_CONTROL)).join(&b", "[..]);
            if let Some(private) = made_private(&directives).filter(|_| !directives.is_empty()) {
                fields.remove(CACHE_CONTROL);
                fields.push(CACHE_CONTROL, private);
            }
        }
    }

    fn watch(&mut self, name: &str) {
        self.watched = self.watched.union(NameSet::of(name));
    }

    /// Writes the fields of `head` as this policy has them.
    pub(super) fn write_fields(&self, head: &ResponseHead<'_>, writer: &mut impl FieldWriter) {
        if head.names().may_overlap(self.watched) {
            head.fields().for_each(|(name, value)| self.write_own(name, value, writer));
        } else {
            head.write_fields(writer);
        }
        writer.shared(&self.always);
        for (name, value) in self.defaults.iter().filter(|(name, _)| !self.survives(head, name)) {
            writer.field(name, value);
        }
        if !self.caching.is_empty() && self.may_be_cached(head) {
            let is_private = self.keeps_private || is_personal(head);
            writer.shared(if is_private { &self.private_caching } else { &self.caching });
        } else if self.keeps_private && !head.status.is_informational() && !self.has_cache_control(head) {
            // A cache may keep an answer that has only `Expires` or `Last-Modified`.
            writer.field(CACHE_CONTROL, b"private");
        }
    }

    fn write_own(&self, name: &str, value: &[u8], writer: &mut impl FieldWriter) {
        if self.replaces(name) || self.always.values(name).any(|added| added == value) {
            return;
        }
        let is_guarded = self.keeps_private && name.eq_ignore_ascii_case(CACHE_CONTROL);
        let private = is_guarded.then(|| made_private(value)).flatten();
        writer.field(name, private.as_deref().unwrap_or(value));
    }

    fn replaces(&self, name: &str) -> bool {
        self.replaced.iter().any(|replaced| replaced.eq_ignore_ascii_case(name))
    }

    /// Whether the response's own field of that name is sent.
    fn survives(&self, head: &ResponseHead<'_>, name: &str) -> bool {
        head.has(name) && !self.replaces(name)
    }

    fn has_cache_control(&self, head: &ResponseHead<'_>) -> bool {
        self.survives(head, CACHE_CONTROL)
            || self.always.get(CACHE_CONTROL).or(self.defaults.get(CACHE_CONTROL)).is_some()
    }

    fn may_be_cached(&self, head: &ResponseHead<'_>) -> bool {
        (200..400).contains(&head.status.as_u16())
            && !self.has_cache_control(head)
            && !self.survives(head, "Expires")
    }
}

fn is_personal(head: &ResponseHead<'_>) -> bool {
    let is_credential =
        |name: &[u8]| name.eq_ignore_ascii_case(b"Cookie") || name.eq_ignore_ascii_case(b"Authorization");
    head.is_personal || head.has("Set-Cookie") || head.values("Vary").flat_map(list).any(is_credential)
}

/// Returns `directives` in a form that no shared cache may store. `None` if they will do as they are.
fn made_private(directives: &[u8]) -> Option<Vec<u8>> {
    let is_named = |directive: &[u8], name: &[u8]| {
        directive.split(|&byte| byte == b'=').next().is_some_and(|own| own.eq_ignore_ascii_case(name))
    };
    let shares = |directive: &[u8]| is_named(directive, b"public") || is_named(directive, b"s-maxage");
    let forbids = |directive: &[u8]| {
        directive.eq_ignore_ascii_case(b"private") || directive.eq_ignore_ascii_case(b"no-store")
    };
    // With a bare `no-cache` a cache must ask again for each client, and so with that client's credentials.
    if directives.eq_ignore_ascii_case(b"no-cache")
        || (list(directives).any(forbids) && !list(directives).any(shares))
    {
        return None;
    }
    let kept = list(directives)
        .filter(|directive| !shares(directive) && !directive.eq_ignore_ascii_case(b"private"));
    Some(Vec::from_iter([&b"private"[..]].into_iter().chain(kept)).join(&b", "[..]))
}
