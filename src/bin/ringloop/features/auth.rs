//! `auth`: a password for a site, or for a route and those below it.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

use ringloop::handlers::auth::{Realm, Secrets};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use crate::config::{At, Review};

/// The value of `auth`: a table, or `false` for no password.
#[derive(PartialEq, JsonSchema)]
#[schemars(untagged, inline)]
pub enum Setting {
    Password(Auth),
    Off(#[schemars(extend("const" = false))] bool),
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Auth {
    /// A file of users and hashes, as `htpasswd` writes it.
    htpasswd: PathBuf,
    /// The name that browsers show.
    #[serde(default = "default_realm")]
    realm: String,
}

fn default_realm() -> String {
    "Restricted".into()
}

impl<'de> Deserialize<'de> for Setting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SettingVisitor)
    }
}

struct SettingVisitor;

impl<'de> Visitor<'de> for SettingVisitor {
    type Value = Setting;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("`{ htpasswd = \"FILE\" }`, or `false` for no password")
    }

    fn visit_bool<E: de::Error>(self, is_on: bool) -> Result<Setting, E> {
        if is_on { Err(E::invalid_value(de::Unexpected::Bool(true), &self)) } else { Ok(Setting::Off(false)) }
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Setting, A::Error> {
        Auth::deserialize(de::value::MapAccessDeserializer::new(table)).map(Setting::Password)
    }
}

impl Setting {
    /// The password file, as it is written.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Password(auth) => Some(&auth.htpasswd),
            Self::Off(_) => None,
        }
    }
}

/// A password that is in force.
#[derive(Clone)]
pub struct Password {
    pub realm: Realm,
    pub file: PathBuf,
}

/// Returns the password in force where `setting` stands, given the one that is in force around it.
pub fn plan(
    review: &mut Review<'_>,
    setting: Option<&At<Setting>>,
    around: Option<&Password>,
) -> io::Result<Option<Password>> {
    let Some(setting) = setting else { return Ok(around.cloned()) };
    let Setting::Password(auth) = &**setting else { return Ok(None) };
    let file = review.resolve(&auth.htpasswd);
    let realm = realm(review, setting, &auth.realm, Secrets::Passwords(file.clone()))?;
    Ok(Some(Password { realm, file }))
}

/// Makes a realm, and reports what is wrong with its files. They are read anew for each login, so a fault in
/// them shuts only its own users out, and only until it is mended.
pub fn realm<T>(review: &mut Review<'_>, at: &At<T>, name: &str, secrets: Secrets) -> io::Result<Realm> {
    let realm = Realm::unread(name, secrets).map_err(|error| review.error(at, error))?;
    match realm.bad_line() {
        Ok(None) => {}
        Ok(Some(problem)) => review.remark(at, problem)?,
        Err(error) => review.object(at, error)?,
    }
    Ok(realm)
}
