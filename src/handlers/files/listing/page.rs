//! Cuts one page out of a directory's sorted names, and writes it. It blocks.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use askama::Template;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::Serialize;

use super::names::{OpenDirectory, in_order};
use super::view::{COLUMNS, PAGE_ENTRIES, View};

/// Escapes all but the characters that mean nothing in a URL or a page.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Serialize)]
struct Row {
    /// Bytes that are not UTF-8 are replaced here, and kept in `href`.
    name: String,
    href: String,
    #[serde(rename = "type")]
    kind: &'static str,
    size: Option<u64>,
    modified: Option<String>,
}

struct Heading {
    title: &'static str,
    href: String,
    order: &'static str,
}

#[derive(Serialize, Template)]
#[template(path = "listing.html")]
struct Page<'a> {
    path: &'a str,
    total: usize,
    previous: Option<String>,
    next: Option<String>,
    entries: Vec<Row>,
    #[serde(skip)]
    has_parent: bool,
    #[serde(skip)]
    headings: [Heading; 3],
}

/// Writes the page that `view` asks for, with the sizes and times of this moment.
pub(super) fn write(
    directory: &OpenDirectory<'_>,
    names: &[u8],
    view: View,
    title: &str,
    has_parent: bool,
) -> io::Result<Vec<u8>> {
    let total = memchr::memchr_iter(0, names).count();
    let shown = in_order(names, view.descending).skip((view.page - 1) * PAGE_ENTRIES).take(PAGE_ENTRIES);
    let heading = |(column, _, title)| {
        let is_chosen = column == view.column;
        let order = if view.descending { "descending" } else { "ascending" };
        let href = View { column, descending: is_chosen && !view.descending, page: 1, json: false }.link();
        Heading { title, href, order: if is_chosen { order } else { "none" } }
    };
    let page = Page {
        path: title,
        total,
        previous: (view.page > 1).then(|| View { page: view.page - 1, ..view }.link()),
        next: (view.page * PAGE_ENTRIES < total).then(|| View { page: view.page + 1, ..view }.link()),
        entries: shown
            .map(|(name, is_directory)| Row::new(name, is_directory, directory.details(name)))
            .collect(),
        has_parent,
        headings: COLUMNS.map(heading),
    };
    let mut text =
        if view.json { serde_json::to_string(&page)? } else { page.render().map_err(io::Error::other)? };
    text.shrink_to_fit();
    Ok(text.into_bytes())
}

impl Row {
    fn new(name: &OsStr, is_directory: bool, details: Option<(u64, SystemTime)>) -> Self {
        let (size, modified) = details.unzip();
        Self {
            name: name.to_string_lossy().into_owned(),
            href: percent_encode(name.as_bytes(), ESCAPED).chain(is_directory.then_some("/")).collect(),
            kind: if is_directory { "directory" } else { "file" },
            size: size.filter(|_| !is_directory),
            modified: modified.map(|time| humantime::format_rfc3339_seconds(time).to_string()),
        }
    }
}
