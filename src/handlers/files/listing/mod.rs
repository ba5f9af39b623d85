//! A directory as a page, or as JSON.
//!
//! It is read, sorted and written in one offloaded job. Long directories come in pages, so what a slow
//! client makes us hold is bounded.

mod order;
mod page;

use std::sync::Arc;

use bytes::Bytes;
use order::Order;
use page::View;

use super::directory::Root;
use super::entry::{Key, Role, Variant};
use super::lanes::Work;
use super::locate::relative;
use super::{Call, Files, fail};
use crate::error::{context, is_shortage};
use crate::http::Response;
use crate::reactor::Loop;

pub(super) fn send(lp: &mut Loop, files: &Files, path: &[u8], Call { root, request, response }: Call<'_>) {
    let (title, view) =
        (percent_encoding::percent_decode_str(request.path()).decode_utf8_lossy(), View::of(&request));
    // All that the page depends on, besides the disk.
    let subject = [path, view.link().as_bytes(), title.as_bytes()].join(&0);
    let (index, variant) =
        (&files.0.index, Variant { root: root.id, role: Role::Listing, accepted: Default::default() });
    let hash = index.cache.hash(variant, &subject);
    if let Some(page) =
        index.hit(lp, hash, variant, &subject).and_then(|local| local.entry.found.listing().cloned())
    {
        return answer(lp, root, view, page, response);
    }
    let key = Key { hash, variant, path: subject.into() };
    if let Some(waiting) = files.0.listers.join(lp, &key, ((), response)) {
        let (cache, root) = (Arc::clone(&index.cache), Arc::clone(root));
        let order = Order { cache, root, key, name: relative(path).into(), title: title.into(), view };
        list(lp, files.clone(), Arc::new(order), vec![waiting]);
    }
}

fn list(lp: &mut Loop, files: Files, order: Arc<Order>, waiting: Vec<((), Response)>) {
    files.0.listers.job_begins(order.key.clone());
    let (place, same, caught_up) =
        (order.root.path.join(&order.name), Arc::clone(&order), files.0.index.catch_up(lp).is_some());
    let job = move |mounts: &_, passage: &_| same.load(mounts, passage, caught_up);
    files.0.lanes.clone().run(lp, Work::Listings, &place.clone(), job, move |lp, loaded| {
        let page = loaded.map(|(entry, _)| {
            files.0.index.add(lp, entry).entry.found.listing().cloned().expect("it was asked for")
        });
        let page = page.map_err(|error| context(error, format_args!("cannot list {place:?}")));
        page.as_ref().err().filter(|error| !is_shortage(error)).inspect(|error| tracing::warn!("{error}"));
        for ((), response) in waiting {
            match &page {
                Ok(page) => answer(lp, &order.root, order.view, page.clone(), response),
                Err(error) => fail(lp, response, error),
            }
        }
        // They may have been sent after a change that this job came too early to see.
        let latecomers = files.0.listers.job_ends(&order.key);
        if !latecomers.is_empty() {
            list(lp, files, order, latecomers);
        }
    });
}

fn answer(lp: &mut Loop, root: &Root, view: View, page: Bytes, response: Response) {
    response
        .header("Content-Type", if view.json { "application/json" } else { "text/html; charset=utf-8" })
        .header("Cache-Control", &root.options.cache_control)
        .header("Vary", "Accept")
        .header("X-Content-Type-Options", "nosniff")
        .send(lp, page);
}
