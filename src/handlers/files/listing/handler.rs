//! The loop's side of a request for a listing.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::job::Listing;
use super::view::View;
use crate::handlers::failure::fail;
use crate::handlers::files::cache::Index;
use crate::handlers::files::directory::{Root, relative};
use crate::handlers::files::disks::{Disks, Ended, Queue, Waiter};
use crate::handlers::files::entry::{Key, Variant};
use crate::handlers::files::representation::Role;
use crate::handlers::latecomers::Latecomers;
use crate::http::{Request, Response, StatusCode};
use crate::{Loop, OpId, error_context, is_cancelled, is_shortage};

pub(in crate::handlers::files) struct Listings {
    index: Rc<Index>,
    disks: Rc<Disks>,
    latecomers: Latecomers<Key, ()>,
}

/// The requests that wait for one page.
struct Audience {
    listings: Rc<Listings>,
    root: Arc<Root>,
    key: Key,
    path: Box<[u8]>,
    title: String,
    view: View,
    waiting: Rc<RefCell<Vec<((), Response)>>>,
}

impl Listings {
    pub fn new(index: &Rc<Index>, disks: &Rc<Disks>) -> Rc<Self> {
        Rc::new(Self { index: Rc::clone(index), disks: Rc::clone(disks), latecomers: Latecomers::default() })
    }

    pub fn send(
        self: &Rc<Self>,
        lp: &mut Loop,
        root: &Arc<Root>,
        path: &[u8],
        request: &Request<'_>,
        response: Response,
    ) {
        let title = percent_encoding::percent_decode_str(request.path()).decode_utf8_lossy();
        let view = View::of(request);
        // All that the page depends on, besides the disk.
        let subject = [path, view.link().as_bytes(), title.as_bytes()].join(&0);
        let variant = Variant { root: root.id, role: Role::Listing, accepted: Default::default() };
        let hash = self.index.cache.memory.hash((variant, &subject));
        if let Some(page) = self.index.hit(lp, hash, variant, &subject).and_then(|local| local.bytes.clone())
        {
            return answer(lp, root, view, page, response);
        }
        let key = Key { hash, variant, path: subject.into() };
        if let Some(waiting) = self.latecomers.join(lp, &key, ((), response)) {
            let audience = Audience {
                listings: Rc::clone(self),
                root: Arc::clone(root),
                key,
                path: path.into(),
                title: title.into(),
                view,
                waiting: Rc::new(vec![waiting].into()),
            };
            audience.list(lp);
        }
    }
}

impl Audience {
    fn list(self, lp: &mut Loop) {
        let listings = Rc::clone(&self.listings);
        listings.latecomers.job_begins(self.key.clone());
        let job = Listing {
            cache: Arc::clone(&listings.index.cache),
            root: Arc::clone(&self.root),
            key: self.key.clone(),
            name: relative(&self.path).into(),
            title: self.title.clone(),
            view: self.view,
            caught_up: listings.index.catch_up(lp).is_some(),
            is_large: false,
        };
        listings.disks.run(lp, Queue::Listings, &self.root.path.join(&job.name), job, self);
    }
}

impl Waiter<Listing> for Audience {
    fn watch_queue(&self) -> impl FnOnce(&mut Loop, OpId) + use<> {
        let waiting = Rc::clone(&self.waiting);
        move |lp, job| {
            if let Some(((), first)) = waiting.borrow().first() {
                first.cancel_if_abandoned(lp, job);
            }
        }
    }

    fn ended(self, lp: &mut Loop, ended: io::Result<Ended<Listing>>) {
        let mut waiting = self.waiting.take();
        match ended {
            Ok(Ended { output, .. }) => {
                if let Some(entry) = &output.entry {
                    self.listings.index.add(lp, entry);
                }
                for ((), response) in waiting {
                    answer(lp, &self.root, self.view, output.page.clone(), response);
                }
            }
            Err(error) if is_cancelled(&error) => {
                let ((), first) = waiting.remove(0);
                first.send_status(lp, StatusCode::SERVICE_UNAVAILABLE);
                self.waiting.replace(waiting);
            }
            Err(error) => {
                let place = self.root.path.join(relative(&self.path));
                let error = error_context(error, format_args!("cannot list {place:?}"));
                if !is_shortage(&error) {
                    tracing::warn!("{error}");
                }
                for ((), response) in waiting {
                    fail(lp, response, &error);
                }
            }
        }
        // They may have been sent after a change that this job came too early to see.
        let mut waiting = self.waiting.take();
        waiting.append(&mut self.listings.latecomers.job_ends(&self.key));
        waiting.retain(|((), response)| !response.is_closed());
        if !waiting.is_empty() {
            self.waiting.replace(waiting);
            self.list(lp);
        }
    }
}

fn answer(lp: &mut Loop, root: &Root, view: View, page: Bytes, mut response: Response) {
    if !root.options.cache_control.is_empty() {
        response = response.header("Cache-Control", &root.options.cache_control);
    }
    response
        .header("Content-Type", if view.json { "application/json" } else { "text/html; charset=utf-8" })
        .header("Vary", "Accept")
        .header("X-Content-Type-Options", "nosniff")
        .send(lp, page);
}
