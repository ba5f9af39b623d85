//! Reads and sorts a directory, and cuts one page out of it. All but [`View`] blocks.

use std::cmp::Ordering;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use askama::Template;
use serde::Serialize;

use crate::handlers::files::coding::weighted;
use crate::handlers::files::directory::is_hidden;
use crate::handlers::files::disk::{Kind, Mounts, Pinned, Place, Stop};
use crate::handlers::files::locate::Locator;
use crate::proto::decimal;
use crate::proto::path::PLAIN;

const PAGE_ENTRIES: usize = 2000;
const MAX_ENTRIES: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Name,
    Size,
    Modified,
}

const COLUMNS: [(Column, &str, &str); 3] = [
    (Column::Name, "name", "Name"),
    (Column::Size, "size", "Size"),
    (Column::Modified, "modified", "Modified"),
];

/// What the query and the `Accept` header ask for.
#[derive(Clone, Copy)]
pub(super) struct View {
    column: Column,
    descending: bool,
    page: usize,
    pub json: bool,
}

impl View {
    pub fn of(request: &crate::http::Request<'_>) -> Self {
        let weight = |wanted: &[u8]| {
            let accept = request.header("accept").unwrap_or_default().as_bytes();
            weighted(accept)
                .find(|(media, _)| media.eq_ignore_ascii_case(wanted))
                .map_or(0, |(_, weight)| weight)
        };
        let json = weight(b"application/json") > weight(b"text/html");
        let mut view = Self { column: Column::Name, descending: false, page: 1, json };
        for (name, value) in form_urlencoded::parse(request.query_string().unwrap_or_default().as_bytes()) {
            match &*name {
                "sort" => {
                    view.column =
                        COLUMNS.iter().find(|known| known.1 == value).map_or(Column::Name, |known| known.0)
                }
                "order" => view.descending = value == "desc",
                "page" => view.page = value.parse().unwrap_or(1).clamp(1, MAX_ENTRIES),
                "format" => view.json = value == "json",
                _ => {}
            }
        }
        view
    }

    pub fn link(&self) -> String {
        let (order, format) =
            (if self.descending { "desc" } else { "asc" }, if self.json { "&format=json" } else { "" });
        format!("?sort={}&order={order}&page={}{format}", COLUMNS[self.column as usize].1, self.page)
    }
}

struct Item {
    name: OsString,
    rank: Box<[u8]>,
    is_directory: bool,
    /// The size and the time, read only where they are needed.
    details: Option<(u64, SystemTime)>,
}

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
pub(super) struct Page {
    path: String,
    total: usize,
    previous: Option<String>,
    next: Option<String>,
    entries: Vec<Row>,
    #[serde(skip)]
    has_parent: bool,
    #[serde(skip)]
    headings: [Heading; 3],
}

impl Page {
    /// How many entries it has, unless the directory has other pages.
    pub fn size_if_alone(&self) -> Option<usize> {
        (self.previous.is_none() && self.next.is_none()).then_some(self.total)
    }
}

pub(super) fn read(
    locator: &mut Locator<'_>,
    mounts: &Mounts,
    name: &Path,
    view: &View,
    title: &str,
) -> Result<Page, Stop> {
    Lister { base: locator.base()?, locator, mounts, name }.page(view, title)
}

struct Lister<'a, 'b> {
    locator: &'a mut Locator<'b>,
    mounts: &'a Mounts,
    base: Place,
    name: &'a Path,
}

impl Lister<'_, '_> {
    fn page(mut self, view: &View, title: &str) -> Result<Page, Stop> {
        let directory = self.locator.directory(&self.base, self.name)?.ok_or(io::ErrorKind::NotFound)?;
        self.locator.walk.watch_names(&directory.path);
        // A mount is not asked about, since it may hang.
        let (pinned, mount_points) = (Pinned::new(&directory.path)?, self.mounts.names_in(&directory.path));
        let mut items = self.read(&pinned.path, &mount_points)?;
        let stamp = |name: &OsString| (!mount_points.contains(&&**name)).then(|| pinned.stamp(name).ok())?;
        let details = |item: &Item| {
            item.details.or_else(|| stamp(&item.name).map(|stamp| (stamp.size, stamp.modified)))
        };
        if view.column != Column::Name {
            items.iter_mut().for_each(|item| item.details = details(item));
        }
        items.sort_unstable_by(|a, b| b.is_directory.cmp(&a.is_directory).then_with(|| compare(view, a, b)));
        let shown = items.iter().skip((view.page - 1) * PAGE_ENTRIES).take(PAGE_ENTRIES);
        let heading = |(column, _, title)| {
            let (chosen, order) =
                (column == view.column, if view.descending { "descending" } else { "ascending" });
            let href = View { column, descending: chosen && !view.descending, page: 1, json: false }.link();
            Heading { title, href, order: if chosen { order } else { "none" } }
        };
        Ok(Page {
            path: title.into(),
            total: items.len(),
            previous: (view.page > 1).then(|| View { page: view.page - 1, ..*view }.link()),
            next: (view.page * PAGE_ENTRIES < items.len())
                .then(|| View { page: view.page + 1, ..*view }.link()),
            entries: shown.map(|item| Row::new(item, details(item))).collect(),
            has_parent: !self.name.as_os_str().is_empty(),
            headings: COLUMNS.map(heading),
        })
    }

    /// The names that a request would be answered for.
    #[expect(clippy::disallowed_methods, reason = "runs off the loop")]
    fn read(&mut self, directory: &Path, mount_points: &[&OsStr]) -> Result<Vec<Item>, Stop> {
        let mut items = Vec::new();
        for entry in std::fs::read_dir(directory)? {
            let entry = entry?;
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            let is_directory = if is_hidden(name.as_bytes()) {
                continue;
            } else if kind.is_symlink() {
                match self.locator.inside(&self.base, &self.name.join(&name)) {
                    Ok(Some(place)) => {
                        self.locator.walk.watch_details(&place);
                        place.kind == Kind::Directory
                    }
                    Ok(None) => continue,
                    Err(Stop::Failed(error)) => {
                        // Only a link that is withheld is sure to fail again.
                        if error.kind() != io::ErrorKind::NotFound {
                            self.locator.walk.stop_watching();
                        }
                        continue;
                    }
                    Err(enter) => return Err(enter),
                }
            } else if kind.is_dir() || kind.is_file() {
                if !mount_points.contains(&&*name) {
                    self.locator.walk.watch_entry(
                        directory,
                        &name,
                        if kind.is_dir() { Kind::Directory } else { Kind::File },
                    );
                }
                kind.is_dir()
            } else {
                continue;
            };
            if items.len() == MAX_ENTRIES {
                return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries")).into());
            }
            items.push(Item { rank: rank(name.as_bytes()), name, is_directory, details: None });
        }
        Ok(items)
    }
}

fn compare(view: &View, a: &Item, b: &Item) -> Ordering {
    let order = match view.column {
        Column::Size if !a.is_directory => {
            a.details.map(|details| details.0).cmp(&b.details.map(|details| details.0))
        }
        Column::Modified => a.details.map(|details| details.1).cmp(&b.details.map(|details| details.1)),
        _ => Ordering::Equal,
    };
    let order = order.then_with(|| a.rank.cmp(&b.rank)).then_with(|| a.name.cmp(&b.name));
    if view.descending { order.reverse() } else { order }
}

/// Sorts without regard to case, and with `2` before `10`.
fn rank(name: &[u8]) -> Box<[u8]> {
    let mut rank = Vec::with_capacity(name.len() + 8);
    for run in name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()) {
        match decimal(run) {
            Some(number) => rank.extend(std::iter::once(b'0').chain(number.to_be_bytes())),
            None => rank.push(run[0].to_ascii_lowercase()),
        }
    }
    rank.into()
}

impl Row {
    fn new(item: &Item, details: Option<(u64, SystemTime)>) -> Self {
        let (size, modified) = details.unzip();
        const YEAR_9999: std::time::Duration = std::time::Duration::from_secs(253_402_300_799);
        Self {
            name: item.name.to_string_lossy().into_owned(),
            href: percent_encoding::percent_encode(item.name.as_bytes(), PLAIN)
                .chain(item.is_directory.then_some("/"))
                .collect(),
            kind: if item.is_directory { "directory" } else { "file" },
            size: size.filter(|_| !item.is_directory),
            modified: modified.map(|time| {
                humantime::format_rfc3339_seconds(time.min(SystemTime::UNIX_EPOCH + YEAR_9999)).to_string()
            }),
        }
    }
}
