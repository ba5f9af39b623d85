//! Which page of a listing is wanted, and in what order.

use crate::handlers::files::coding::weighted;
use crate::http::Request;

pub(super) const PAGE_ENTRIES: usize = 2000;
pub(super) const MAX_ENTRIES: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Column {
    Name,
    Size,
    Modified,
}

/// Each with its name in a query, and its heading.
pub(super) const COLUMNS: [(Column, &str, &str); 3] = [
    (Column::Name, "name", "Name"),
    (Column::Size, "size", "Size"),
    (Column::Modified, "modified", "Modified"),
];

/// What the query and the `Accept` header ask for.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub column: Column,
    pub descending: bool,
    pub page: usize,
    pub json: bool,
}

impl View {
    pub fn of(request: &Request<'_>) -> Self {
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
