//! Reads a config file, and points into it when something is wrong.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::Display;
use std::io::{self, Read};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::Config;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A value, and where in the file it stands.
#[derive(Clone)]
pub struct At<T> {
    value: T,
    span: Option<Range<usize>>,
}

impl<T> At<T> {
    pub fn nowhere(value: T) -> Self {
        Self { value, span: None }
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Spanned::deserialize(deserializer)
            .map(|spanned| Self { span: Some(spanned.span()), value: spanned.into_inner() })
    }
}

impl<T: JsonSchema> JsonSchema for At<T> {
    fn inline_schema() -> bool {
        T::inline_schema()
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

impl PartialEq for At<String> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Eq for At<String> {}

impl PartialOrd for At<String> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for At<String> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.value.cmp(&other.value)
    }
}

/// A config, with the file that it came from.
pub struct Source {
    pub config: Config,
    /// Absolute. `None` for a config that was built from the command line.
    pub path: Option<PathBuf>,
    text: String,
}

impl Source {
    pub fn built(config: Config) -> Self {
        Self { config, path: None, text: String::new() }
    }

    #[expect(clippy::disallowed_methods, reason = "runs before the loops, or off them")]
    pub fn read(path: &Path) -> io::Result<Self> {
        let (path, mut text) = (std::path::absolute(path)?, String::new());
        let read = std::fs::File::open(&path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
        let problem = match read {
            Ok(length) if length as u64 > MAX_FILE_BYTES => "it is over 16 MiB".into(),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                "it is not UTF-8; save it in that encoding".into()
            }
            Err(error) => error.to_string(),
            Ok(_) => return Self { config: Config::default(), path: Some(path), text }.parse(),
        };
        Err(io::Error::other(format!("cannot read {}: {problem}", path.display())))
    }

    fn parse(mut self) -> io::Result<Self> {
        self.config = toml::from_str(&self.text)
            .map_err(|error| self.report(error.span(), &suggest(error.message())))?;
        Ok(self)
    }

    pub fn name(&self) -> Cow<'_, str> {
        self.path.as_deref().map_or("the command line".into(), Path::to_string_lossy)
    }

    /// A relative path starts from the config file's directory.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path
            .as_deref()
            .and_then(Path::parent)
            .map_or_else(|| path.into(), |directory| directory.join(path))
    }

    pub fn error<T>(&self, at: &At<T>, problem: impl Display) -> io::Error {
        self.report(at.span.clone(), &problem.to_string())
    }

    fn report(&self, span: Option<Range<usize>>, problem: &str) -> io::Error {
        let Some(span) = span else { return io::Error::other(problem) };
        let snippet =
            Snippet::source(&self.text).path(self.name()).annotation(AnnotationKind::Primary.span(span));
        io::Error::other(Renderer::plain().render(&[Level::ERROR.primary_title(problem).element(snippet)]))
    }
}

/// Serde names the unknown word and then all the known ones, each in backticks.
fn suggest(message: &str) -> String {
    if message == "invalid type: map, expected a sequence" {
        return "a site begins with [[site]], in double brackets".into();
    }
    let mut words = message.split('`').skip(1).step_by(2);
    let Some(typed) = words.next().filter(|_| message.starts_with("unknown ")) else { return message.into() };
    let kind = if message.starts_with("unknown field") { "key" } else { "value" };
    if kind == "key"
        && toml::from_str::<Config>(&format!("{typed} = [[]]"))
            .is_err_and(|error| !error.message().contains("unknown"))
    {
        return format!("`{typed}` belongs at the top of the file, before the first [table]");
    }
    let likeness = |known: &str| strsim::jaro_winkler(&typed.to_lowercase(), known);
    match words.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|nearest| likeness(nearest) > 0.75)
    {
        Some(nearest) => format!("unknown {kind} `{typed}`; did you mean `{nearest}`?"),
        None => message.replacen("field", kind, 1).replacen("variant", kind, 1),
    }
}
