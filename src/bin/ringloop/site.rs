//! A site: the routes that answer for some hosts on some addresses.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use ringloop::http::Router;
use ringloop::net::tls::Identity;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{At, Host, List, Listen, Review, Source};
use crate::features::auth::{self, Password};
use crate::features::headers::{Fields, HeaderTable};
use crate::features::local::LocalHosts;
use crate::features::private::{ServerSecrets, SiteSecrets};
use crate::features::redirect;
use crate::features::tls::{self, Tls};
use crate::prefix::Prefix;
use crate::route::{Action, Handlers, Planner, Position, Route, RouteKeys};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "Site", default, deny_unknown_fields)]
pub struct SiteKeys {
    /// Addresses such as "[::]:80", "127.0.0.1:8080" or "unix:/run/site.sock".
    pub listen: List<Listen>,
    /// Names such as "example.com" and "*.example.com". By default, any that no other site has.
    pub hosts: List<Host>,
    /// Speak HTTPS, with this certificate.
    pub tls: Option<At<Tls>>,
    /// Connections start with a PROXY header, and come only from `trusted_proxies`.
    pub proxy_protocol: bool,
    /// Headers for every response.
    #[schemars(with = "BTreeMap<String, List<String>>")]
    pub headers: HeaderTable,
    /// Ask for a password on every route.
    pub auth: Option<At<auth::Setting>>,
    /// What to do for each prefix of the path. The longest wins.
    // Boxed, since the map has room for eleven from the start.
    #[schemars(with = "BTreeMap<String, RouteKeys>")]
    pub route: BTreeMap<At<String>, Box<RouteKeys>>,
    /// Only `ringloop serve` sets it.
    #[serde(skip)]
    pub local_hosts: Option<LocalHosts>,
}

impl SiteKeys {
    /// Its key, password and tokens files.
    pub fn secret_files(&self, source: &Source) -> Vec<PathBuf> {
        let key = self.tls.as_ref().map(|tls| tls.key.as_path());
        let own = key.into_iter().chain(self.auth.as_ref().and_then(|auth| auth.file()));
        let of_routes = self.route.values().flat_map(|route| route.secret_files(source));
        own.map(|file| source.resolve(file)).chain(of_routes).collect()
    }

    fn tcp_addresses(&self) -> Vec<SocketAddr> {
        self.listen.iter().filter_map(|listen| listen.0.tcp()).collect()
    }

    /// The starts of the URLs that are sure to lead to this site, such as `https://example.com`.
    fn origins(&self) -> Vec<String> {
        let (scheme, usual_port) = if self.tls.is_some() { ("https", 443) } else { ("http", 80) };
        let mut origins = Vec::new();
        for address in self.tcp_addresses() {
            for host in self.hosts.iter() {
                origins.push(format!("{scheme}://{host}:{}", address.port()));
                origins.extend((address.port() == usual_port).then(|| format!("{scheme}://{host}")));
            }
        }
        origins
    }
}

/// A route as it is written, with the password that is in force for it.
struct Outline<'a> {
    key: &'a At<String>,
    keys: &'a RouteKeys,
    password: Option<Password>,
}

pub struct Site {
    pub name: String,
    pub identity: Option<Identity>,
    pub routes: BTreeMap<Prefix, Route>,
    fields: Fields,
    local_hosts: Option<LocalHosts>,
}

impl Site {
    pub fn plan(
        planner: &mut Planner<'_>,
        keys: &At<SiteKeys>,
        number: usize,
        server: &ServerSecrets,
    ) -> io::Result<Self> {
        let review = &mut planner.review;
        if keys.listen.is_empty() {
            return Err(review.error(keys, "a site needs an address, such as `listen = [\"[::]:80\"]`"));
        } else if keys.route.is_empty() {
            return Err(review
                .error(keys, "a site needs a route, such as `[site.route.\"/\"]` with `dir = \"public\"`"));
        } else if keys.hosts.iter().any(|host| host.0 == "_") {
            review.object(keys, "`_` is only a name; leave `hosts` out to answer for any host")?;
        }
        let fields = Fields::default().with(review, &keys.headers)?;
        let outlines = outlines(review, keys)?;
        let guarded =
            outlines.values().filter_map(|route| route.keys.guarded_place(review, route.password.as_ref()));
        let secrets = SiteSecrets { server, files: keys.secret_files(review), guarded: guarded.collect() };
        let mut shadowed = shadowed_places(review, &outlines);
        let listening = keys.tcp_addresses();
        let mut routes = BTreeMap::new();
        for (prefix, outline) in &outlines {
            let position = Position {
                key: outline.key,
                depth: prefix.depth(),
                password: outline.password.as_ref(),
                shadowed: shadowed.remove(prefix).unwrap_or_default(),
                fields: &fields,
                secrets: &secrets,
                listening: &listening,
            };
            routes.insert(prefix.clone(), Route::plan(planner, outline.keys, position)?);
        }
        check_redirects(&mut planner.review, keys, &routes)?;
        let hosts = Vec::from_iter(keys.hosts.iter().map(Host::to_string)).join(", ");
        Ok(Self {
            name: format!("site {number} ({})", if hosts.is_empty() { "any host" } else { &hosts }),
            identity: keys.tls.as_ref().map(|keys| tls::plan(&planner.review, keys)).transpose()?,
            routes,
            fields,
            local_hosts: keys.local_hosts.clone(),
        })
    }

    pub fn build(&self, handlers: &Handlers) -> Router {
        let mut router = Router::new();
        for planned in self.routes.values() {
            let mut route = planned.build(handlers);
            if let Some(local_hosts) = &self.local_hosts {
                route = route.layer(local_hosts.build());
            }
            router = router.mount(&planned.prefix, route);
        }
        // Last, since each route has what it keeps of the site's headers already.
        router.header_policy(self.fields.build())
    }
}

/// Puts the routes in order, and hands each password down to the routes below it.
fn outlines<'a>(review: &mut Review<'_>, site: &'a SiteKeys) -> io::Result<BTreeMap<Prefix, Outline<'a>>> {
    let mut written = BTreeMap::new();
    for (key, keys) in &site.route {
        if written.insert(Prefix::plan(review, key)?, (key, &**keys)).is_some() {
            return Err(review.error(key, "this site has another route for the same path"));
        }
    }
    let of_site = auth::plan(review, site.auth.as_ref(), None)?;
    let mut outlines = BTreeMap::<Prefix, Outline<'a>>::new();
    for (prefix, (key, keys)) in written {
        let around =
            prefix.and_enclosing(&outlines).next().map_or(&of_site, |(_, outline)| &outline.password);
        let password = auth::plan(review, keys.auth.as_ref(), around.as_ref())?;
        outlines.insert(prefix, Outline { key, keys, password });
    }
    Ok(outlines)
}

/// For each route with a directory, the places in it whose URLs another password guards. A link or an
/// `extensionless` URL would lead to them past that password.
fn shadowed_places<'a>(
    source: &Source,
    outlines: &'a BTreeMap<Prefix, Outline<'_>>,
) -> BTreeMap<&'a Prefix, Vec<PathBuf>> {
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for (prefix, guarded) in outlines.iter().filter(|(_, outline)| outline.keys.auth.is_some()) {
        let Some(password) = &guarded.password else { continue };
        for (around, outline) in prefix.and_enclosing(outlines).skip(1) {
            let is_same = outline.password.as_ref().is_some_and(|other| other.file == password.file);
            if let Some(dir) = outline.keys.directory(source).filter(|_| !is_same) {
                places.entry(around).or_default().push(dir.join(prefix.below(around)));
            }
        }
    }
    places
}

fn check_redirects(
    review: &mut Review<'_>,
    site: &SiteKeys,
    routes: &BTreeMap<Prefix, Route>,
) -> io::Result<()> {
    let redirect_at = |path: &str| match &Prefix::of(path).ok()?.and_enclosing(routes).next()?.1.action {
        Action::Redirect(redirect) => Some(redirect),
        _ => None,
    };
    let origins = site.origins();
    for (key, keys) in &site.route {
        if let Some(target) = &keys.redirect.redirect
            && let Some(problem) = redirect::endless_chain(key, &origins, redirect_at)
        {
            review.object(target, problem)?;
        }
    }
    Ok(())
}
