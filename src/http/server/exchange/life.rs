//! The state of an exchange, and each event that moves it on.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use http::{Method, StatusCode};

use super::download::{Download, Room, Step};
use super::upload::{Content, Upload};
use crate::error::RequestError;
use crate::fs::Contents;
use crate::http::body::Body;
use crate::http::server::connection_info::ConnectionInfo;
use crate::http::server::context::Context;
use crate::http::server::deadlines::Wait;
use crate::http::server::policy::HeaderPolicy;
use crate::http::server::record::Trace;
use crate::http::server::request::RequestParts;
use crate::http::server::response_head::{FieldWriter, ResponseHead};
use crate::proto::h1::allows_body;
use crate::proto::headers::Headers;
use crate::reactor::{Loop, OpId};
use crate::stream::{Gauge, Pulled, Reader, Source};

/// A request and its answer. The default is one that is over, and it holds no memory then.
#[derive(Default)]
pub(in crate::http::server) struct Exchange {
    /// `None` once all of the body has come, or none of it can.
    upload: Option<Box<Upload>>,
    /// The request's method while its answer has not begun.
    asked: Option<Asked>,
    /// `None` before the answer, and once all of it is with the connection.
    download: Option<Box<Download>>,
    policy: Option<Rc<HeaderPolicy>>,
    /// To cancel if the exchange ends before its answer does.
    work: Option<OpId>,
    trace: Option<Box<Trace>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Asked {
    Get,
    Head,
    Other,
}

/// How a connection can send a body.
#[derive(Clone, Copy)]
pub(in crate::http::server) struct Abilities {
    /// The most that it takes together with the head.
    pub inline_bytes: usize,
    /// It can send a file without a copy, for [`Step::File`].
    pub sends_files: bool,
}

/// What a connection is to send when an answer begins.
pub(in crate::http::server) struct Opening {
    /// A `100 Continue` goes first.
    pub invites: bool,
    /// The length to announce, if there is one.
    pub length: Option<u64>,
    pub payload: Payload,
}

pub(in crate::http::server) enum Payload {
    None,
    Whole(Bytes),
    /// It comes from [`Exchange::poll`].
    Later,
}

impl Exchange {
    /// Begins the exchange, and gives `request` its body. That is `None` if the head could not be read.
    #[inline]
    pub fn begin(
        &mut self,
        lp: &mut Loop,
        server: &Context,
        connection: &dyn ConnectionInfo,
        request: Option<&RequestParts<'_>>,
        content: Option<Content>,
    ) {
        self.report(lp, server, 0);
        self.policy = None;
        self.work = None;
        self.asked = Some(match request.map(|request| request.method) {
            Some(&Method::GET) => Asked::Get,
            Some(&Method::HEAD) => Asked::Head,
            _ => Asked::Other,
        });
        self.trace = server.reporter.trace(lp, connection, request.map(RequestParts::request).as_ref());
        if let Some(content) = content {
            let (upload, reader) = Upload::new(content, server.limits.get().body_bytes);
            self.upload = Some(upload);
            if let Some(request) = request {
                request.body.set(Some(reader));
            }
        }
    }

    /// Whether the answer has not begun.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.asked.is_some()
    }

    /// Whether all of the answer is with the connection.
    #[inline]
    pub fn is_answered(&self) -> bool {
        self.asked.is_none() && self.download.is_none()
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.is_answered() && self.upload.is_none()
    }

    #[inline]
    pub fn is_uploading(&self) -> bool {
        self.upload.is_some()
    }

    pub fn is_downloading(&self) -> bool {
        self.download.is_some()
    }

    pub fn is_sending_file(&self) -> bool {
        self.download.as_ref().is_some_and(|download| download.is_file())
    }

    pub fn is_tunnel(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.is_tunnel)
    }

    /// Whether the end of the client's input is to be taken for its leaving.
    pub fn is_bound_to_client(&self) -> bool {
        self.work.is_some() && !self.is_answered()
    }

    /// Names the deadline. `client_may_send` is false while flow control holds the body back.
    #[inline]
    pub fn waits_for(&self, client_may_send: bool) -> Wait {
        match (&self.upload, &self.download) {
            (Some(upload), Some(download)) if upload.is_tunnel => download.waits_for(),
            (Some(upload), _) if client_may_send && upload.waits_for_client() => Wait::Body,
            (_, Some(download)) => download.waits_for(),
            (None, None) if self.asked.is_none() => Wait::Idle,
            (_, None) => Wait::Response,
        }
    }

    /// Returns what the connection is to do next, if it can with `room`.
    #[inline]
    pub fn poll(&mut self, room: Room) -> Option<Step> {
        if let Some(upload) = &mut self.upload
            && self.asked.is_some()
            && upload.is_being_read()
            && upload.invite()
        {
            return Some(Step::Continue);
        }
        let step = self.download.as_mut()?.poll(room)?;
        if let Step::Data { chunk, .. } = &step {
            self.count_sent(chunk.len() as u64);
        }
        if matches!(step, Step::Data { is_last: true, .. } | Step::End(_)) {
            self.download = None;
        }
        Some(step)
    }

    #[inline]
    fn count_sent(&mut self, bytes: u64) {
        if let Some(trace) = &mut self.trace {
            trace.body_bytes += bytes;
        }
    }

    /// Reports the exchange to the observer, unless it has been. `unsent` bytes never left the connection.
    #[inline]
    pub fn report(&mut self, lp: &mut Loop, server: &Context, unsent: usize) {
        if let Some(mut trace) = self.trace.take() {
            trace.body_bytes = trace.body_bytes.saturating_sub(unsent as u64);
            server.reporter.report(lp, trace);
        }
    }

    /// Ends the exchange, however far it has come. Returns whether a job for [`Step::File`] was cut off.
    #[inline]
    pub fn finish(mut self, lp: &mut Loop, server: &Context, cause: io::ErrorKind, unsent: usize) -> bool {
        self.report(lp, server, unsent);
        if self.is_over() {
            return false;
        }
        if let Some(work) = self.work.filter(|_| !self.is_answered()) {
            lp.cancel(work);
        }
        self.on_input_failed(&cause.into());
        self.download.and_then(|download| download.file_job()).is_some_and(|job| lp.cancel(job))
    }
}

/// The request's body.
impl Exchange {
    /// Whether the body is for [`Self::on_data`]. Otherwise it is for [`Self::on_skipped`].
    pub fn wants_data(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.is_wanted())
    }

    /// Whether the body's reader is so far behind that no more should be received.
    pub fn is_upload_full(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.is_full())
    }

    pub fn is_upload_being_read(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.is_being_read())
    }

    pub fn unread_bytes(&self) -> usize {
        self.upload.as_ref().map_or(0, |upload| upload.unread_bytes())
    }

    /// Returns a way to count the body's unread bytes that outlasts the exchange.
    pub fn gauge(&self) -> Option<Gauge> {
        self.upload.as_ref().map(|upload| upload.feed.gauge())
    }

    /// Whether a piece of the body would have to wait for its reader.
    pub fn would_hold_data(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| !upload.feed.is_awaited())
    }

    /// Whether the body's end is not worth waiting for: it will never be asked for, or is too far off to skip to.
    pub fn is_upload_futile(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| {
            (upload.owes_continue() && self.asked.is_none())
                || !(upload.is_wanted() || upload.can_be_skipped())
        })
    }

    /// Whether the connection can carry another request, even if the body is never read any further.
    #[inline]
    pub fn can_keep_in_step(&self) -> bool {
        self.upload.as_ref().is_none_or(|upload| {
            let is_in_use = upload.is_being_read() || (upload.is_wanted() && self.is_streaming());
            is_in_use || upload.can_be_skipped()
        })
    }

    fn is_streaming(&self) -> bool {
        self.download.as_ref().is_some_and(|download| download.source().is_some())
    }

    pub fn on_data(&mut self, chunk: Bytes) -> Result<(), RequestError> {
        self.upload.as_mut().map_or(Ok(()), |upload| upload.push(chunk))
    }

    pub fn on_skipped(&mut self, count: usize) {
        if let Some(upload) = &mut self.upload {
            upload.skip(count);
        }
    }

    pub fn on_end(&mut self, trailers: Option<Headers>) {
        if let Some(upload) = self.upload.take() {
            upload.end(trailers);
        }
    }

    /// Notes that the rest of the body will not come.
    pub fn on_input_failed(&mut self, cause: &io::Error) {
        if let Some(upload) = self.upload.take() {
            upload.break_off(cause);
        }
    }

    /// Has `wake` called when the body's reader next does something that the connection must act on.
    pub fn watch_upload(&self, wake: impl FnOnce(&mut Loop) + 'static) {
        if let Some(upload) = &self.upload {
            upload.watch(wake);
        }
    }

    /// Takes all further input for the client's half of a tunnel. `None` if that cannot be.
    pub fn open_tunnel(&mut self) -> Option<Reader> {
        (self.is_awaited() && self.upload.is_none()).then(|| {
            let (upload, reader) = Upload::tunnel();
            self.upload = Some(upload);
            self.work = None;
            reader
        })
    }

    /// Gives up on the request: its work is cancelled unless an answer has begun, and its reader is told why.
    pub fn reject(&mut self, lp: &mut Loop, cause: &RequestError) {
        if let Some(work) = self.work.take_if(|_| self.asked.is_some()) {
            lp.cancel(work);
        }
        if let Some(upload) = &mut self.upload {
            upload.reject(cause.clone());
        }
    }
}

/// The answer.
impl Exchange {
    pub fn bind(&mut self, work: OpId) {
        self.work = Some(work);
    }

    pub fn set_policy(&mut self, policy: Rc<HeaderPolicy>) {
        self.policy = Some(policy);
    }

    /// Writes the header fields of the answer, as the policy has them.
    #[inline]
    pub fn write_fields(&self, head: &ResponseHead<'_>, writer: &mut impl FieldWriter) {
        match &self.policy {
            Some(policy) => policy.write_fields(head, writer),
            None => head.write_fields(writer),
        }
    }

    /// Begins the answer. `None` if one has begun already.
    #[inline]
    pub fn on_response(
        &mut self,
        head: &ResponseHead<'_>,
        body: Body,
        abilities: Abilities,
    ) -> Option<Opening> {
        let asked = self.asked.take()?;
        let allows_body = allows_body(head.status) || head.status == StatusCode::SWITCHING_PROTOCOLS;
        let (length, payload) = match body {
            _ if !allows_body => (None, Payload::None),
            _ if asked == Asked::Head => (head.length, Payload::None),
            Body::Empty => (Some(0), Payload::None),
            Body::Bytes(bytes) if bytes.len() <= abilities.inline_bytes => {
                (Some(bytes.len() as u64), Payload::Whole(bytes))
            }
            body => self.begin_download(asked, head, body, abilities),
        };
        if let Some(trace) = &mut self.trace {
            trace.status = head.status.as_u16();
            trace.body_bytes = if let Payload::Whole(bytes) = &payload { bytes.len() as u64 } else { 0 };
        }
        Some(Opening { invites: self.upload.is_some() && self.invite_for_answer(), length, payload })
    }

    /// A streamed answer may well be made from the request's body.
    fn invite_for_answer(&mut self) -> bool {
        let is_streaming = self.is_streaming();
        self.upload.as_mut().is_some_and(|upload| {
            (upload.is_being_read() || (upload.is_wanted() && is_streaming)) && upload.invite()
        })
    }

    fn begin_download(
        &mut self,
        asked: Asked,
        head: &ResponseHead<'_>,
        body: Body,
        abilities: Abilities,
    ) -> (Option<u64>, Payload) {
        let is_tunnel = head.status == StatusCode::SWITCHING_PROTOCOLS;
        let length = body.length().or(head.length).filter(|_| !is_tunnel);
        self.download = Some(match body {
            Body::Bytes(bytes) => Download::of_bytes(bytes),
            Body::File(contents) if contents.is_empty() => return (length, Payload::None),
            Body::File(contents) if abilities.sends_files && !contents.needs_copy() => {
                Download::of_file(contents)
            }
            Body::File(contents) => Download::of_stream(contents.into_reader(), length, Wait::Disk),
            body => {
                let reader = body.into_reader();
                let pace = if reader.reads_a_disk() {
                    Wait::Disk
                } else if is_tunnel {
                    Wait::Endless
                } else if length.is_some() || !is_event_stream(head) {
                    Wait::Stream
                } else if asked == Asked::Get {
                    Wait::Endless
                } else {
                    Wait::Events
                };
                Download::of_stream(reader, length, pace)
            }
        });
        (length, Payload::Later)
    }

    /// Returns what a [`Step::Pull`] is to pull from.
    pub fn source(&self) -> Option<Rc<dyn Source>> {
        self.download.as_ref()?.source()
    }

    pub fn on_pulled(&mut self, pulled: Pulled) {
        if let Some(download) = &mut self.download {
            download.on_pulled(pulled);
        }
    }

    /// Notes the job that carries out a [`Step::File`].
    pub fn set_file_job(&mut self, job: OpId) {
        if let Some(download) = &mut self.download {
            download.set_file_job(job);
        }
    }

    pub fn on_file_sent(&mut self, sent: u64, rest: io::Result<Option<Contents>>) {
        self.count_sent(sent);
        if let Some(download) = &mut self.download {
            download.on_file_sent(rest);
        }
    }
}

fn is_event_stream(head: &ResponseHead<'_>) -> bool {
    const MEDIA_TYPE: &[u8] = b"text/event-stream";
    let mut starts = head.values("Content-Type").filter_map(|value| value.get(..MEDIA_TYPE.len()));
    starts.any(|start| start.eq_ignore_ascii_case(MEDIA_TYPE))
}
