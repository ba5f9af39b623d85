//! The answer to a request for a file that was found: all of it, a part, or word that it is unchanged.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::entry::{Form, Role};
use crate::fs::Contents;
use crate::http::{Body, Method, Request, Response, StatusCode};
use crate::proto::condition::{self, Validators, Verdict};
use crate::proto::range::{self, Selection};
use crate::reactor::{Loop, Stored};
use crate::stream::{Pulled, Reader, Source};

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

    #[inline]
    fn whole(self) -> Body {
        match self {
            Self::Memory(bytes) => bytes.into(),
            Self::Disk(contents) => contents.into(),
        }
    }
}

/// Answers, or gives the response back if it takes `content` and there is none.
#[inline(always)]
pub(super) fn send(
    lp: &mut Loop,
    (form, role): (&Form, Role),
    content: Option<Content>,
    request: &Request<'_>,
    mut response: Response,
) -> Option<Response> {
    let verdict = match role {
        Role::ErrorPage(status) => {
            response = response.status(status);
            Verdict::Proceed(None)
        }
        _ => condition::evaluate(request.headers(), &Validators { tag: &form.tag, modified: form.modified }),
    };
    match (verdict, content) {
        (Verdict::Failed, _) => response.send_status(lp, StatusCode::PRECONDITION_FAILED),
        (Verdict::NotModified, _) => {
            response.status(StatusCode::NOT_MODIFIED).send_prepared(lp, &form.validators, None, Body::Empty);
        }
        _ if request.method() == Method::HEAD => {
            response.send_prepared(lp, &form.headers, Some(form.length), Body::Empty)
        }
        (_, None) => return Some(response),
        (Verdict::Proceed(None), Some(content)) => {
            response.send_prepared(lp, &form.headers, Some(form.length), content.whole())
        }
        (Verdict::Proceed(Some(ranges)), Some(content)) => send_ranges(lp, form, ranges, content, response),
    }
    None
}

fn content_range(range: &Range<u64>, form: &Form) -> String {
    format!("bytes {}-{}/{}", range.start, range.end - 1, form.length)
}

#[inline(never)]
fn send_ranges(lp: &mut Loop, form: &Form, ranges: &[u8], content: Content, response: Response) {
    match range::select(ranges, form.length) {
        Selection::Unsatisfiable => response
            .header("Content-Range", format!("bytes */{}", form.length))
            .send_status(lp, StatusCode::RANGE_NOT_SATISFIABLE),
        Selection::One(range) => response
            .status(StatusCode::PARTIAL_CONTENT)
            .header("Content-Range", content_range(&range, form))
            .send_prepared(lp, &form.headers, Some(range.end - range.start), content.slice(range)),
        // Clients would take a `Content-Encoding` to apply to the multipart body.
        Selection::Several(ranges) if form.coding.is_none() => {
            send_parts(lp, form, ranges, &content, response)
        }
        _ => response.send_prepared(lp, &form.headers, Some(form.length), content.whole()),
    }
}

fn send_parts(lp: &mut Loop, form: &Form, ranges: Vec<Range<u64>>, content: &Content, response: Response) {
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
    headers.remove("Content-Type");
    headers.push("Content-Type", format!("multipart/byteranges; boundary={boundary}"));
    let body = Reader::new(Rc::new(Chain(parts.into())), length);
    response.status(StatusCode::PARTIAL_CONTENT).send_prepared(lp, &headers, length, body.into());
}

/// One stream after another.
struct Chain(RefCell<VecDeque<Reader>>);

impl Source for Chain {
    fn pull(self: Rc<Self>, lp: &mut Loop, done: Stored<Pulled>) {
        let (parts, this) = (self.0.borrow(), Rc::clone(&self));
        let Some(part) = parts.front() else { return done.call_soon(lp, Ok(None)) };
        part.pull(lp, move |lp, pulled| match pulled {
            Ok(None) => {
                this.0.borrow_mut().pop_front();
                this.pull(lp, done);
            }
            pulled => done.call(lp, pulled),
        });
    }
}
