//! Reads a config file, and points into it when something is wrong.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt::Display;
use std::io::{self, Read};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::hints;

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

impl<T: PartialEq> PartialEq for At<T> {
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

/// The file that a config came from.
#[derive(Default)]
pub struct Source {
    /// Absolute. `None` for a config that was built from the command line.
    pub path: Option<PathBuf>,
    text: String,
}

impl Source {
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
            Ok(_) => return Ok(Self { path: Some(path), text }),
        };
        Err(io::Error::other(format!("cannot read {}: {problem}", path.display())))
    }

    pub fn parse<Config: DeserializeOwned>(&self) -> io::Result<Config> {
        toml::from_str(&self.text).map_err(|error| {
            let mut problem = hints::explain::<Config>(error.message());
            let line = error.span().and_then(|span| self.text.lines().nth(self.line_number(span.start) - 1));
            if let Some(cause) = line.and_then(hints::pasted_character) {
                problem = format!("{problem} ({cause})");
            }
            self.report(error.span(), &problem)
        })
    }

    fn line_number(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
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

    /// The file and the line of a value.
    pub fn place<T>(&self, at: &At<T>) -> String {
        match &at.span {
            Some(span) => format!("{}:{}", self.name(), self.line_number(span.start)),
            None => self.name().into(),
        }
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
