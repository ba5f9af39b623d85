//! From a host's name to what its site has on one address.

use foldhash::HashMap;

use crate::config::Host;

const MAX_NAME_BYTES: usize = 255;

/// The number of each host's site. `None` stands for any other host.
pub type SitesByHost = HashMap<Option<Host>, usize>;

pub struct Hosts<T> {
    /// A wildcard's key starts with its dot.
    named: HashMap<Box<str>, T>,
    other: Option<T>,
}

impl<T> Hosts<T> {
    pub fn new(sites: &SitesByHost, of_site: impl Fn(usize) -> T) -> Self {
        let named =
            sites.iter().filter_map(|(host, &site)| Some((host.as_ref()?.0[..].into(), of_site(site))));
        Self { named: named.collect(), other: sites.get(&None).map(|&site| of_site(site)) }
    }

    /// The exact name first, then the longest wildcard. The name is not asked for if no site has any.
    #[inline]
    pub fn find<'a>(&self, name: impl FnOnce() -> &'a str) -> Option<&T> {
        let named = || {
            let (host, mut lower) = (name().trim_end_matches('.'), [0; MAX_NAME_BYTES]);
            let lower = lower.get_mut(..host.len())?;
            lower.copy_from_slice(host.as_bytes());
            lower.make_ascii_lowercase();
            let host = str::from_utf8(lower).ok()?;
            self.named
                .get(host)
                .or_else(|| host.match_indices('.').find_map(|(dot, _)| self.named.get(&host[dot..])))
        };
        (!self.named.is_empty()).then(named).flatten().or(self.other.as_ref())
    }
}
