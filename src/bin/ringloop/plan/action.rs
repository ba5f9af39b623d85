//! What a route does: one of four things, each with keys of its own.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use nix::unistd::{AccessFlags, eaccess};
use ringloop::handlers::auth::Realm;
use ringloop::handlers::files::{Directory, Options};
use ringloop::handlers::proxy;
use ringloop::handlers::store::{self, Store, Volume};
use ringloop::http::{Headers, Origin};
use ringloop::net::tls::Connector;

use super::Planner;
use crate::config::{self, At, List, Upstream};

pub enum Action {
    Files(Directory),
    Proxy(proxy::Options),
    Store(Store),
    Redirect(Redirect),
}

#[derive(Clone)]
pub struct Redirect {
    pub target: String,
    pub temporary: bool,
    pub cache_control: String,
}

fn cache_control(headers: &Headers) -> Option<String> {
    let values = headers.iter().filter(|(name, _)| name.eq_ignore_ascii_case("Cache-Control"));
    Some(Vec::from_iter(values.map(|(_, value)| String::from_utf8_lossy(value))).join(", "))
        .filter(|all| !all.is_empty())
}

impl Planner<'_> {
    /// `depth` counts the segments of the prefix. A store checks credentials itself, so it takes `realm`.
    pub(super) fn action(
        &mut self,
        (prefix, depth): (&At<String>, usize),
        route: &config::Route,
        headers: &Headers,
        realm: &mut Option<Realm>,
    ) -> io::Result<Action> {
        let (source, cache_control) = (self.source, cache_control(headers));
        let only = |kind| match route.stray_key(kind) {
            Some((key, owner)) => Err(source
                .error(prefix, format!("`{key}` applies only to a `{owner}`, and this route is a `{kind}`"))),
            None => Ok(()),
        };
        Ok(match (&route.dir, &route.proxy, &route.store, &route.redirect) {
            (Some(dir), None, None, None) => {
                only("dir")?;
                Action::Files(self.directory(dir, self.file_options(route)?, cache_control)?)
            }
            (None, Some(upstreams), None, None) => {
                only("proxy")?;
                let mut options = self.proxy(upstreams, route)?;
                options.strip_segments = if route.strip_prefix { depth } else { 0 };
                Action::Proxy(options)
            }
            (None, None, Some(store), None) => {
                only("store")?;
                Action::Store(self.store(store, route, realm.take(), cache_control)?)
            }
            (None, None, None, Some(target)) => {
                only("redirect")?;
                let cache_control = cache_control.unwrap_or(Options::default().cache_control);
                Action::Redirect(Redirect {
                    target: self.redirect_target(target)?,
                    temporary: route.temporary,
                    cache_control,
                })
            }
            _ => {
                return Err(source
                    .error(prefix, "a route needs exactly one of `dir`, `proxy`, `store` and `redirect`"));
            }
        })
    }

    #[expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]
    fn proxy(&self, upstreams: &At<List<Upstream>>, route: &config::Route) -> io::Result<proxy::Options> {
        let source = self.source;
        let resolve = |Upstream(origin): &Upstream| match origin.to_string().strip_prefix("unix:") {
            Some(path) => format!("unix:{}", source.resolve(path.as_ref()).display()).parse::<Origin>(),
            None => Ok(origin.clone()),
        };
        let origins = upstreams.iter().map(resolve).collect::<io::Result<_>>();
        let mut options = proxy::Options::new(origins.map_err(|error| source.error(upstreams, error))?);
        options.pass_host = route.pass_host.unwrap_or(options.pass_host);
        options.timeout = route.upstream_timeout.map_or(options.timeout, |timeout| timeout.0);
        if options.upstreams.is_empty() {
            return Err(source.error(upstreams, "a proxy needs at least one server"));
        } else if options.timeout.is_zero() {
            return Err(source.error(upstreams, "`upstream_timeout` cannot be zero"));
        } else if route.upstream_timeout.is_some()
            && options.timeout > source.config.limits.response_timeout.0
        {
            return Err(source.error(
                upstreams,
                "`upstream_timeout` is longer than `response_timeout`; raise that too, under [limits]",
            ));
        }
        if let Some(file) = &route.upstream_ca {
            let (path, too_large) = (source.resolve(file), io::Error::other("it is over 1 MiB"));
            let roots = std::fs::metadata(&path)
                .and_then(|found| if found.len() > 1 << 20 { Err(too_large) } else { std::fs::read(&path) })
                .and_then(|pem| Connector::with_roots(&pem));
            options.tls = roots.map_err(|error| source.error(file, error))?;
        }
        Ok(options)
    }

    /// Where no token is asked for, the password of `realm` is.
    fn store(
        &mut self,
        path: &At<PathBuf>,
        route: &config::Route,
        realm: Option<Realm>,
        cache_control: Option<String>,
    ) -> io::Result<Store> {
        let source = self.source;
        let Some(write) = &route.write else {
            return Err(source.error(path, "a store must say who may write: `write = { tokens_file = \"tokens\" }`, or `write = \"anyone\"`"));
        };
        if route.evict && route.max_size.is_none() {
            return Err(source.error(path, "`evict` needs a `max_size`"));
        }
        let file = |access: &At<config::Access>| match &**access {
            config::Access::TokensFile(file) => Some(source.resolve(file)),
            config::Access::Anyone => None,
        };
        let access = |rule: Option<&At<config::Access>>| match rule.and_then(|rule| Some((rule, file(rule)?)))
        {
            // Whoever may write may read.
            Some((rule, tokens)) => {
                Realm::with_tokens("Store", [tokens].into_iter().chain(file(write)).collect())
                    .map(store::Access::Only)
                    .map_err(|error| source.error(rule, error))
            }
            None => Ok(realm.clone().map_or(store::Access::Anyone, store::Access::Only)),
        };
        let mut options = store::Options::new(access(Some(write))?);
        options.read = access(route.read.as_ref())?;
        (options.max_file, options.max_size) =
            (route.max_file.map(|size| size.0), route.max_size.map(|size| size.0));
        (options.evict, options.sync) = (route.evict, route.sync.unwrap_or(options.sync));
        options.cache_control = cache_control.unwrap_or(options.cache_control);
        self.volume(path)
            .and_then(|volume| Store::new(volume, options))
            .map_err(|error| source.error(path, error))
    }

    /// One for each directory, also across a reload, since it is what makes racing changes take turns.
    fn volume(&mut self, path: &At<PathBuf>) -> io::Result<Volume> {
        let path = self.source.resolve(path);
        // By its real path, so that repointing a link does not move a store from under its uploads.
        let real = path.canonicalize().unwrap_or(path);
        let new = Volume::new(&real)?;
        if let Some(other) = self
            .volumes
            .keys()
            .find(|&other| *other != real && (other.starts_with(&real) || real.starts_with(other)))
        {
            return Err(io::Error::other(format!(
                "one store cannot be inside another, and {} is one too",
                other.display()
            )));
        }
        let earlier = self.previous.and_then(|previous| previous.volumes.get(&real)).cloned();
        Ok(self.volumes.entry(real).or_insert(earlier.unwrap_or(new)).clone())
    }

    fn redirect_target(&self, target: &At<String>) -> io::Result<String> {
        let is_url = ["/", "http://", "https://"].iter().any(|start| target.starts_with(start));
        if !is_url || target.contains(|c: char| c.is_control() || c == ' ') {
            return Err(self
                .source
                .error(target, "a redirect starts with `https://`, `http://` or `/`, and has no blanks"));
        }
        Ok(String::clone(target))
    }

    fn file_options(&self, route: &config::Route) -> io::Result<Options> {
        let mut options = Options::default();
        (options.list, options.spa, options.extensionless) = (route.list, route.spa, route.extensionless);
        options.compress = route.compress.unwrap_or(options.compress);
        options.immutable = route.immutable.to_vec();
        options.keep_previous = route.keep_previous.0;
        options.allow_links_to =
            route.allow_links_to.iter().map(|place| self.source.resolve(place)).collect();
        options.types = route
            .types
            .iter()
            .map(|(extension, media)| (extension.trim_start_matches('.').to_lowercase(), media.clone()))
            .collect();
        for (status, page) in &route.error_pages {
            let status =
                status.parse().map_err(|_| self.source.error(status, "this is not a status, such as 404"))?;
            options.error_pages.insert(status, format!("/{}", page.trim_start_matches('/')));
        }
        Ok(options)
    }

    fn directory(
        &mut self,
        dir: &At<PathBuf>,
        mut options: Options,
        cache_control: Option<String>,
    ) -> io::Result<Directory> {
        let path = self.source.resolve(dir);
        options.cache_control = cache_control.unwrap_or(options.cache_control);
        let needed = if options.list { AccessFlags::X_OK | AccessFlags::R_OK } else { AccessFlags::X_OK };
        let problem = |problem| self.source.error(dir, format!("cannot serve {}: {problem}", path.display()));
        let same = |known: &HashMap<PathBuf, Vec<(Options, Directory)>>| {
            Some(known.get(&path)?.iter().find(|known| known.0 == options)?.1.clone())
        };
        if let Some(directory) = same(&self.directories) {
            return Ok(directory);
        }
        eaccess(&path.join("."), needed).map_err(|errno| problem(errno.desc().into()))?;
        let directory = match self.previous.and_then(|previous| same(&previous.directories)) {
            Some(directory) => directory,
            None => Directory::new(&path, options.clone()).map_err(|error| problem(error.to_string()))?,
        };
        self.directories.entry(path).or_default().push((options, directory.clone()));
        Ok(directory)
    }
}
