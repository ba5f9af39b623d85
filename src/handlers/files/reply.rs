//! The answer to a request for a file that was found: all of it, a part, or word that it is unchanged.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::condition::{self, Validators, Verdict};
use super::range::{self, Selection};
use super::representation::{Representation, Role};
use crate::fs::Contents;
use crate::http::{Body, Method, Request, Response, StatusCode};
use crate::stream::{Pulled, Reader, Source};
use crate::{Loop, Stored};

#[derive(Clone)]
pub(super) enum Content {
    Memory(Bytes),
    Disk(Contents),
}

impl Content {
    fn slice(&self, range: Range<u64>) -> Body {
        match self {
            Self::Memory(bytes) => bytes.slice(range.start as usize..range.end as usize).into(),
            Self::Disk(contents) => contents.slice(range).into(),
        }
    }

    /// Bytes that a client will join to others must be of this very version.
    fn without_growth(self) -> Self {
        match self {
            Self::Disk(contents) => Self::Disk(contents.without_growth()),
            memory => memory,
        }
    }

    #[inline]
    fn whole(self) -> Body {
        match self {
            Self::Memory(bytes) => bytes.into(),
            Self::Disk(contents) => contents.into(),
        }
    }
}

#[inline(always)]
pub(super) fn send(
    lp: &mut Loop,
    form: &Representation,
    role: Role,
    content: Content,
    request: &Request<'_>,
    mut response: Response,
) {
    let verdict = match role {
        Role::ErrorPage(status) => {
            response = response.status(status);
            Verdict::Proceed(None)
        }
        _ => {
            let current = Validators { tag: &form.tag, modified: form.modified, is_dated: form.is_dated };
            condition::evaluate(request.headers(), &current)
        }
    };
    match verdict {
        Verdict::Failed => response.send_status(lp, StatusCode::PRECONDITION_FAILED),
        Verdict::NotModified => {
            response.status(StatusCode::NOT_MODIFIED).send_prepared(lp, &form.validators, None, Body::Empty);
        }
        _ if request.method() == Method::HEAD => {
            response.send_prepared(lp, &form.headers, Some(form.length), Body::Empty);
        }
        Verdict::Proceed(None) => {
            response.send_prepared(lp, &form.headers, Some(form.length), content.whole())
        }
        Verdict::Proceed(Some(ranges)) => {
            let is_resumed = ["If-Range", "If-Match", "If-Unmodified-Since"]
                .iter()
                .any(|name| request.header(name).is_some());
            send_ranges(
                lp,
                form,
                ranges,
                if is_resumed { content.without_growth() } else { content },
                response,
            );
        }
    }
}

fn content_range(range: &Range<u64>, form: &Representation) -> String {
    format!("bytes {}-{}/{}", range.start, range.end - 1, form.length)
}

#[inline(never)]
fn send_ranges(lp: &mut Loop, form: &Representation, ranges: &[u8], content: Content, response: Response) {
    match range::select(ranges, form.length) {
        Selection::Whole => response.send_prepared(lp, &form.headers, Some(form.length), content.whole()),
        Selection::Unsatisfiable => response
            .header("Content-Range", format!("bytes */{}", form.length))
            .send_status(lp, StatusCode::RANGE_NOT_SATISFIABLE),
        Selection::One(range) => {
            // Only a file that is stored coded has a coding here, and a part of it cannot be decoded.
            let uncoded = form.coding.map(|_| {
                let mut headers = form.headers.clone();
                headers.remove("Content-Encoding");
                headers
            });
            let headers = uncoded.as_ref().unwrap_or(&form.headers);
            response
                .status(StatusCode::PARTIAL_CONTENT)
                .header("Content-Range", content_range(&range, form))
                .send_prepared(lp, headers, Some(range.end - range.start), content.slice(range));
        }
        Selection::Several(ranges) => send_parts(lp, form, ranges, &content.without_growth(), response),
    }
}

fn send_parts(
    lp: &mut Loop,
    form: &Representation,
    ranges: Vec<Range<u64>>,
    content: &Content,
    response: Response,
) {
    let boundary = format!("{:032x}", fastrand::u128(..));
    let media = String::from_utf8_lossy(form.headers.get("Content-Type").unwrap_or_default());
    let parts = ranges.into_iter().flat_map(|range| {
        let head = format!(
            "\r\n--{boundary}\r\nContent-Type: {media}\r\nContent-Range: {}\r\n\r\n",
            content_range(&range, form)
        );
        [head.into(), content.slice(range)]
    });
    let parts: VecDeque<_> =
        parts.chain([format!("\r\n--{boundary}--\r\n").into()]).map(Body::into_reader).collect();
    let length = parts.iter().map(Reader::length).sum();
    let mut headers = form.headers.clone();
    headers.remove("Content-Encoding");
    headers
        .set("Content-Type", format!("multipart/byteranges; boundary={boundary}"))
        .expect("it is plain text");
    let body = Reader::new(Rc::new(Chain(parts.into())), length);
    response.status(StatusCode::PARTIAL_CONTENT).send_prepared(lp, &headers, length, body.into());
}

/// One stream after another.
struct Chain(RefCell<VecDeque<Reader>>);

impl Source for Chain {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        let parts = self.0.borrow();
        let Some(part) = parts.front() else { return done.call_soon(lp, Ok(None)) };
        let this = Rc::clone(&self);
        part.pull(lp, move |lp, pulled| match pulled {
            Ok(None) => {
                this.0.borrow_mut().pop_front();
                this.pull(lp, done);
            }
            pulled => done.call(lp, pulled),
        });
    }

    fn set_room(&self, bytes: usize) {
        // A pull goes on to the next part when the first has ended.
        for part in self.0.borrow().iter().take(2) {
            part.set_room(bytes);
        }
    }

    fn reads_a_disk(&self) -> bool {
        self.0.borrow().iter().any(Reader::reads_a_disk)
    }

    fn abandon(self: Rc<Self>) {
        self.0.take();
    }
}
