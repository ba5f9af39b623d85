//! The seam between a call and the protocol that carries one attempt of it.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use http::{Method, StatusCode};

use super::response::ClientResponse;
use super::url::Url;
use crate::http::body::Body;
use crate::proto::headers::Headers;
use crate::reactor::{Loop, OpId};

/// A connection that carries requests, in whichever protocol.
pub(super) trait Transport {
    /// Returns how many more requests it can take now.
    fn capacity(&self) -> usize;

    /// Makes one attempt, which can be cancelled until its answer has ended.
    fn send(
        self: Rc<Self>,
        lp: &mut Loop,
        request: &Outbound,
        body: Body,
        observer: Rc<dyn Observer>,
    ) -> OpId;

    /// Closes it, since it will get no more requests.
    fn retire(&self, lp: &mut Loop);
}

/// What a transport calls when it has capacity again, with the time for which its server keeps it idle.
pub(super) type OnVacancy = Box<dyn Fn(&mut Loop, Rc<dyn Transport>, Option<Duration>)>;

/// The receiver of an attempt's events: any number of `interim`, and then either `failed`, or `answered` and
/// later `ended`. None comes inside [`Transport::send`].
pub(super) trait Observer {
    fn interim(&self, lp: &mut Loop, status: StatusCode, headers: Headers);

    fn failed(self: Rc<Self>, lp: &mut Loop, failed: Failed);

    fn answered(self: Rc<Self>, lp: &mut Loop, response: ClientResponse);

    /// Returns the error that the reader of a broken body is to get.
    fn explain(&self, error: io::Error) -> io::Error;

    fn ended(&self, lp: &mut Loop);
}

/// The head of a request, in no protocol's form.
pub(super) struct Outbound {
    pub method: Method,
    pub url: Url,
    /// They say nothing about framing or the connection.
    pub headers: Headers,
    pub upgrade: Option<Box<str>>,
    pub accepts_trailers: bool,
    pub patience: Patience,
}

impl Outbound {
    /// Returns the method and the URL, less its query, which may be a secret.
    pub fn name(&self) -> String {
        format!("{} {}", self.method, self.url.text.split('?').next().unwrap_or_default())
    }
}

/// How long a server may keep an attempt waiting.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub connect: Option<Duration>,
    pub silence: Duration,
    pub streams_may_pause: bool,
}

/// An attempt that ended without an answer.
pub(super) struct Failed {
    pub error: io::Error,
    pub reached: Reached,
    /// How long the server had kept it waiting by then.
    pub waited: Duration,
    /// The request's stream, if nothing has been read from it.
    pub unread: Option<Body>,
}

/// How far a failed attempt had come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reached {
    /// The server cannot have seen the request.
    Nothing,
    /// It went to a connection that had been idle, which the server may just have closed for that.
    KeptConnection,
    NewConnection,
    /// Some bytes of an answer came.
    Answer,
    /// The request's own body broke off, through no fault of the server's.
    BrokenBody,
}
