//! A directory as a page, or as JSON.
//!
//! It is read, sorted and written in one offloaded job. Long directories come in pages, so what a slow
//! client makes us hold is bounded.

mod page;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use askama::Template;
use bytes::Bytes;
use page::View;

use super::directory::Root;
use super::disk::Walk;
use super::lanes::Work;
use super::locate::{Locator, relative};
use super::{Call, Files, fail};
use crate::error::{context, is_shortage};
use crate::http::Response;
use crate::reactor::Loop;

/// All that a listing depends on, besides the disk.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    root: u64,
    name: PathBuf,
    title: String,
    view: View,
}

pub(super) fn send(lp: &mut Loop, files: &Files, path: &[u8], Call { root, request, response }: Call<'_>) {
    let title = percent_encoding::percent_decode_str(request.path()).decode_utf8_lossy().into_owned();
    let wanted = Wanted { root: root.id, name: relative(path).into(), title, view: View::of(&request) };
    if let Some(waiting) = files.0.listers.join(lp, &wanted, ((), response)) {
        list(lp, files.clone(), Arc::clone(root), wanted, vec![waiting]);
    }
}

fn list(lp: &mut Loop, files: Files, root: Arc<Root>, wanted: Wanted, waiting: Vec<((), Response)>) {
    files.0.listers.job_begins(wanted.clone());
    let (place, cache, same_root) =
        (root.path.join(&wanted.name), Arc::clone(&files.0.index.cache), Arc::clone(&root));
    let Wanted { name, title, view, .. } = wanted.clone();
    let job = move |mounts: &_, passage: &_| {
        let mut locator = Locator { root: &same_root, walk: Walk::new(&cache.watcher, mounts, passage) };
        locator.walk.stop_watching();
        let page = page::read(locator, mounts, &name, &view, &title)?;
        Ok(Bytes::from(if view.json {
            serde_json::to_string(&page)?
        } else {
            page.render().map_err(io::Error::other)?
        }))
    };
    files.0.lanes.clone().run(lp, Work::Listings, &place.clone(), job, move |lp, page| {
        let page = page.map_err(|error| context(error, format_args!("cannot list {place:?}")));
        page.as_ref().err().filter(|error| !is_shortage(error)).inspect(|error| tracing::warn!("{error}"));
        let media = if wanted.view.json { "application/json" } else { "text/html; charset=utf-8" };
        for ((), response) in waiting {
            match &page {
                Ok((page, _)) => response
                    .header("Content-Type", media)
                    .header("Cache-Control", &root.options.cache_control)
                    .header("Vary", "Accept")
                    .header("X-Content-Type-Options", "nosniff")
                    .send(lp, page.clone()),
                Err(error) => fail(lp, response, error),
            }
        }
        // They may have been sent after a change that this job came too early to see.
        let latecomers = files.0.listers.job_ends(&wanted);
        if !latecomers.is_empty() {
            list(lp, files, root, wanted, latecomers);
        }
    });
}
