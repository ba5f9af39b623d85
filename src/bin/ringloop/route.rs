//! A route: one action, with the password and the headers around it.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::LazyLock;

use ringloop::handlers::auth::{Auth, Realm};
use ringloop::handlers::files::Files;
use ringloop::handlers::redirect::Redirect;
use ringloop::handlers::store::Stores;
use ringloop::{handlers, http};
use schemars::JsonSchema;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};

use crate::config::{At, List, Review, Source};
use crate::features::auth::{self, Password};
use crate::features::dir::{Dir, DirKeys, Directories};
use crate::features::headers::{Fields, HeaderTable};
use crate::features::limits::Limits;
use crate::features::private::{GuardedPlace, Readers, SiteSecrets};
use crate::features::proxy::{self, ProxyKeys};
use crate::features::redirect::RedirectKeys;
use crate::features::store::{StoreKeys, StorePlan, Volumes};

#[derive(Default, JsonSchema)]
#[schemars(rename = "Route", default, deny_unknown_fields)]
pub struct RouteKeys {
    /// Headers for every response, besides the site's.
    #[schemars(with = "BTreeMap<String, List<String>>")]
    pub headers: HeaderTable,
    /// Ask for a password here and on the routes below, or with `false` for none.
    pub auth: Option<At<auth::Setting>>,
    #[schemars(flatten)]
    pub dir: DirKeys,
    #[schemars(flatten)]
    pub proxy: ProxyKeys,
    #[schemars(flatten)]
    pub store: StoreKeys,
    #[schemars(flatten)]
    pub redirect: RedirectKeys,
}

/// A key that a route can have.
struct Key(String);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| {
            [DirKeys::NAMES, ProxyKeys::NAMES, StoreKeys::NAMES, RedirectKeys::NAMES, &["headers", "auth"]]
                .concat()
        });
        let name = String::deserialize(deserializer)?;
        if NAMES.contains(&&*name) { Ok(Self(name)) } else { Err(de::Error::unknown_field(&name, &NAMES)) }
    }
}

impl<'de> Deserialize<'de> for RouteKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for RouteKeys {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a route, which begins as in [site.route.\"/\"]")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        while let Some(Key(key)) = table.next_key()? {
            match &*key {
                "headers" => self.headers = table.next_value()?,
                "auth" => self.auth = table.next_value()?,
                key => {
                    self.dir.read(key, &mut table)?;
                    self.proxy.read(key, &mut table)?;
                    self.store.read(key, &mut table)?;
                    self.redirect.read(key, &mut table)?;
                }
            }
        }
        Ok(self)
    }
}

impl RouteKeys {
    /// Its password and tokens files.
    pub fn secret_files(&self, source: &Source) -> Vec<PathBuf> {
        let mut files = self.store.tokens_files(source);
        files.extend(self.auth.as_ref().and_then(|auth| auth.file()).map(|file| source.resolve(file)));
        files
    }

    /// The directory of a `dir` or a `store`.
    pub fn directory(&self, source: &Source) -> Option<PathBuf> {
        Some(source.resolve(self.dir.dir.as_ref().or(self.store.store.as_ref())?))
    }

    /// The route's directory, if it has one that not everybody may read.
    pub fn guarded_place(&self, source: &Source, password: Option<&Password>) -> Option<GuardedPlace> {
        let path = self.directory(source)?;
        match self.store.reads_by_token(password.is_some()) {
            true => Some(GuardedPlace { path, password_file: None }),
            false => Some(GuardedPlace { path, password_file: Some(password?.file.clone()) }),
        }
    }

    /// Checks that there is one action, and no key of another.
    fn check_action(&self) -> Result<(), String> {
        let groups = [
            ("dir", self.dir.first_set()),
            ("proxy", self.proxy.first_set()),
            ("store", self.store.first_set()),
            ("redirect", self.redirect.first_set()),
        ];
        // Each group begins with its action's own key.
        let actions = Vec::from_iter(groups.iter().filter(|(action, key)| *key == Some(action)));
        let [(action, _)] = actions[..] else {
            return Err("a route needs exactly one of `dir`, `proxy`, `store` and `redirect`".into());
        };
        match groups.iter().find_map(|&(owner, key)| (owner != *action).then_some((owner, key?))) {
            Some((owner, key)) => {
                Err(format!("`{key}` applies only to a `{owner}`, and this route is a `{action}`"))
            }
            None => Ok(()),
        }
    }
}

/// What routes share, and hand on to the next plan.
pub struct Resources {
    pub directories: Directories,
    pub volumes: Volumes,
    pub proxy: proxy::Common,
}

/// The making of one plan.
pub struct Planner<'a> {
    pub review: Review<'a>,
    pub limits: &'a At<Limits>,
    pub resources: Resources,
    pub running: Option<&'a Resources>,
}

/// Where a route stands in its site.
pub struct Position<'a> {
    pub key: &'a At<String>,
    /// The segments of its prefix.
    pub depth: usize,
    pub password: Option<&'a Password>,
    /// The places in its directory that a guarded route below it has the URLs of.
    pub shadowed: Vec<PathBuf>,
    pub fields: &'a Fields,
    pub secrets: &'a SiteSecrets<'a>,
    pub listening: &'a [SocketAddr],
}

pub struct Route {
    /// As it is written.
    pub prefix: String,
    fields: Fields,
    /// To check before the action.
    realm: Option<Realm>,
    /// It asks for other credentials than the route around it.
    has_own_guard: bool,
    pub action: Action,
}

pub enum Action {
    Dir(Dir),
    Proxy(handlers::proxy::Options),
    Store(StorePlan),
    Redirect(Redirect),
}

impl Route {
    pub fn plan(planner: &mut Planner<'_>, keys: &RouteKeys, position: Position<'_>) -> io::Result<Self> {
        keys.check_action().map_err(|problem| planner.review.error(position.key, problem))?;
        let mut fields = position.fields.with(&mut planner.review, &keys.headers)?;
        let password = position.password;
        let reads_by_token = keys.store.reads_by_token(password.is_some());
        if password.is_some() || reads_by_token {
            fields.keep_private();
        }
        let prefix = String::clone(position.key);
        let action = Action::plan(planner, keys, position, &mut fields)?;
        // A store checks credentials itself, since they depend on the method.
        let realm =
            password.filter(|_| !matches!(action, Action::Store(_))).map(|password| password.realm.clone());
        let has_own_guard = reads_by_token || (password.is_some() && keys.auth.is_some());
        Ok(Self { prefix, fields, realm, has_own_guard, action })
    }

    pub fn build(&self, handlers: &Handlers) -> http::Route {
        let mut route = match &self.action {
            Action::Dir(dir) => dir.build(&handlers.files),
            Action::Proxy(options) => proxy::build(options),
            Action::Store(store) => store.build(&handlers.stores),
            Action::Redirect(redirect) => redirect.clone().into_route(),
        };
        if let Some(realm) = &self.realm {
            route = route.layer(handlers.auth.layer(realm.clone()));
        }
        if self.has_own_guard {
            route = route.guarded();
        }
        route.header_policy(self.fields.build())
    }
}

impl Action {
    fn plan(
        planner: &mut Planner<'_>,
        keys: &RouteKeys,
        position: Position<'_>,
        fields: &mut Fields,
    ) -> io::Result<Self> {
        let Planner { review, limits, resources, running } = planner;
        let Position { depth, password, shadowed, secrets, listening, .. } = position;
        let password_file = password.map(|password| password.file.as_path());
        if limits.body.0 == 0 && (keys.proxy.proxy.is_some() || keys.store.store.is_some()) {
            review.object(
                limits,
                "`body = 0` refuses every upload, and does not lift the limit; write a size",
            )?;
        }
        if let Some(dir) = &keys.dir.dir {
            let private = [secrets.hidden_from(&keys.dir.roots(review), password_file), shadowed].concat();
            let options = keys.dir.options(review, fields, private)?;
            let running = running.map(|running| &running.directories);
            Dir::plan(review, dir, options, &mut resources.directories, running).map(Self::Dir)
        } else if let Some(upstreams) = &keys.proxy.proxy {
            let response_timeout = limits.response_timeout.0;
            let setting = proxy::Setting { depth, listening, response_timeout, common: &resources.proxy };
            keys.proxy.plan(review, upstreams, &setting).map(Self::Proxy)
        } else if let Some(store) = &keys.store.store {
            let options = keys.store.options(review, store, password, fields)?;
            let readers = match keys.store.reads_by_token(password.is_some()) {
                true => Readers::WithToken,
                false => password_file.map_or(Readers::Anyone, Readers::WithPassword),
            };
            // Eviction goes by the disk and not by URLs.
            let unreached = if options.evict { &[][..] } else { &shadowed };
            if let Some(held) = secrets.held_by(&review.resolve(store), readers, unreached) {
                let problem =
                    format!("this store would give {} to its clients; keep the two apart", held.display());
                return Err(review.error(store, problem));
            }
            let running = running.map(|running| &running.volumes);
            StorePlan::new(review, store, options, &resources.volumes, running).map(Self::Store)
        } else {
            let target = keys.redirect.redirect.as_ref().expect("a route has an action");
            keys.redirect.plan(review, target, depth, fields).map(Self::Redirect)
        }
    }
}

/// What one loop serves with. It outlives reloads.
pub struct Handlers {
    files: Files,
    auth: Auth,
    stores: Stores,
}

impl Handlers {
    pub fn new(files: Files) -> Self {
        let auth = Auth::default();
        Self { stores: Stores::new(files.clone(), auth.clone()), files, auth }
    }
}
