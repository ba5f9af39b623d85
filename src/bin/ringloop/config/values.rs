//! The values in a config that are written as text, and lists that may be written as one value.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ringloop::http::{self, IpNet, Origin};
use ringloop::net::Address;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use tracing::level_filters::LevelFilter;

/// Reads a type by its `FromStr`, from a string or a number.
struct Parse<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = String>> Visitor<'_> for Parse<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.trim().parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! from_text {
    ($name:ident, $json:expr, $expected:literal, $parse:expr) => {
        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Option<Self> = $parse;
                parse(text).ok_or_else(|| format!("{text:?} is not {}", $expected))
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Parse($expected, PhantomData))
            }
        }

        impl JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "type": ($json) })
            }
        }
    };
}

#[derive(Clone, Copy, PartialEq)]
pub struct Size(pub u64);

from_text!(Size, ["string", "integer"], "a size, such as \"64 MiB\" or \"1.5GB\"", |text| {
    text.parse::<bytesize::ByteSize>().ok().map(|size| Size(size.0))
});

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:.0}", bytesize::ByteSize(self.0)))
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Time(pub Duration);

from_text!(Time, "string", "a time of up to a year, with its unit, such as \"90s\" or \"1h\"", |text| {
    // `1M` would be a month, which nobody who types it here means.
    let time = humantime::parse_duration(&text.to_lowercase()).ok()?;
    (time <= Duration::from_hours(366 * 24)).then_some(Time(time))
});

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}s", self.0.as_secs_f64()))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Workers(pub NonZeroUsize);

from_text!(
    Workers,
    "integer",
    "a number of workers from 1 to 1024; leave it out for one on each CPU",
    |text| { text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= 1024).map(Workers) }
);

#[derive(Clone, Copy)]
pub struct Level(pub LevelFilter);

from_text!(Level, "string", "one of \"error\", \"warn\", \"info\", \"debug\" and \"off\"", |text| text
    .parse()
    .ok()
    .map(Level));

impl Serialize for Level {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

#[derive(Clone)]
pub struct Listen(pub Address);

from_text!(
    Listen,
    "string",
    "an address with a port, such as \"127.0.0.1:8080\", or \"[::]:80\" for all",
    |text| {
        match (text.strip_prefix("unix:"), text.strip_prefix("localhost:")) {
            (Some(path), _) => (!path.is_empty()).then(|| Address::Unix(path.into())),
            (_, Some(port)) => {
                port.parse().ok().map(|port| Address::Tcp(SocketAddr::from(([127, 0, 0, 1], port))))
            }
            _ => text.parse().ok().map(Address::Tcp),
        }
        .map(Listen)
    }
);

#[derive(Clone, PartialEq)]
pub enum LogTarget {
    Stdout,
    File(PathBuf),
}

from_text!(LogTarget, "string", "a path or \"stdout\"; leave it out for no log", |text| match text {
    "" | "off" | "none" => None,
    // Under systemd, standard output is a socket, which cannot be opened by this name.
    "stdout" | "-" | "/dev/stdout" => Some(LogTarget::Stdout),
    path => Some(LogTarget::File(path.into())),
});

impl LogTarget {
    pub fn into_file(self) -> Option<PathBuf> {
        match self {
            Self::Stdout => None,
            Self::File(path) => Some(path),
        }
    }
}

/// Those at the other end of some connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    Network(IpNet),
    /// Any on a Unix socket.
    Unix,
}

from_text!(
    Peer,
    "string",
    "an IP address, a network such as \"10.0.0.0/8\", or \"unix\"",
    |text| match text {
        "unix" | "unix:" => Some(Peer::Unix),
        _ => text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok().map(Peer::Network),
    }
);

#[derive(Clone, PartialEq)]
pub struct Upstream {
    pub origin: Origin,
    /// It was written with a final slash, which in nginx takes the prefix off the path.
    pub has_slash: bool,
}

from_text!(
    Upstream,
    "string",
    "a server such as \"http://127.0.0.1:3000\", \"https://example.com\" or \"unix:/run/app.sock\", without a path",
    |text| Some(Upstream { origin: text.parse().ok()?, has_slash: text.ends_with('/') })
);

#[derive(Clone, Copy, PartialEq)]
pub struct Rate(pub http::Rate);

from_text!(Rate, "string", "a rate, such as \"100/s\", \"600/min\" or \"1000/10s\"", |text| {
    let (requests, period) =
        text.split_once('/').map(|(requests, period)| (requests.trim(), period.trim()))?;
    let one = if period.starts_with(|first: char| first.is_ascii_digit()) { "" } else { "1" };
    let period = format!("{one}{period}").parse::<Time>().ok().filter(|time| !time.0.is_zero())?.0;
    Some(Rate(http::Rate { requests: requests.parse().ok()?, period }))
});

/// In lower case. A wildcard is kept as the dot and what follows it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Host(pub String);

from_text!(
    Host,
    "string",
    "a host such as \"example.com\" or \"*.example.com\": ASCII, with no scheme or port",
    |text| {
        let host = text.trim_end_matches('.').to_ascii_lowercase();
        let is_name = |name: &str| {
            name.split('.').all(|label| {
                !label.is_empty()
                    && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            })
        };
        let is_v6 = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .is_some_and(|ip| ip.parse::<std::net::Ipv6Addr>().is_ok());
        (is_v6 || is_name(host.trim_prefix("*."))).then(|| Host(host.trim_start_matches('*').into()))
    }
);

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if self.0.starts_with('.') { "*" } else { "" }, self.0)
    }
}

/// A list. One of one item may be written without its brackets.
#[derive(Clone, PartialEq, Serialize)]
pub struct List<T>(Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<T> std::ops::Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(List::<T>::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string, or a list of them")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        T::deserialize(text.into_deserializer()).map(|item| Self(vec![item]))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Self)
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("List_of_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["array", "string"], "items": generator.subschema_for::<T>() })
    }
}
