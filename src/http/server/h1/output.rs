//! Writes responses to a connection.

use std::io;
use std::rc::Rc;

use http::{StatusCode, Version};

use super::{Connection, Incoming, Member, Persistence, State, Wait};
use crate::fs::{Contents, Progress};
use crate::http::Body;
use crate::http::outflow::Outflow;
use crate::http::server::response::{Exchange, Head};
use crate::proto::h1::{self, Framing, write};

use crate::proto::headers::write_field;
use crate::reactor::{Loop, OpId};
use crate::stream::{Pulled, Reader};

/// How far the answer to the current request has come.
#[derive(Default)]
pub(super) enum Answer {
    /// All of it is with the link, or there is no request.
    #[default]
    Complete,
    Awaited(Asked),
    Stream(Box<Outflow>),
    /// What is left to send.
    File(Box<Contents>),
    /// A job is sending some of it.
    FileInFlight(OpId),
}

#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub head_only: bool,
    pub version: Version,
}

impl Answer {
    pub fn is_file(&self) -> bool {
        matches!(self, Self::File(_) | Self::FileInFlight(_))
    }
}

impl Exchange for Connection {
    #[cfg(feature = "handlers")]
    fn server(&self) -> &Rc<crate::http::server::Shared> {
        &self.endpoint.server
    }

    fn awaits(&self, id: u32) -> bool {
        self.state
            .try_borrow()
            .map_or(true, |state| state.request == id && matches!(state.answer, Answer::Awaited(_)))
    }

    fn bind(self: Rc<Self>, lp: &mut Loop, id: u32, work: OpId) {
        if !self.awaits(id) {
            lp.cancel(work);
            return;
        }
        let mut state = self.state.borrow_mut();
        state.work = Some(work);
        if state.peer_ended && !state.reading {
            drop(state);
            lp.defer(move |lp| self.proceed(lp));
        }
    }

    fn make_last(&self) {
        self.state.borrow_mut().persistence = Persistence::WeClose;
    }

    fn open_tunnel(&self, id: u32) -> Option<Reader> {
        let awaits = self.awaits(id);
        let mut state = self.state.borrow_mut();
        let (incoming, reader) = Incoming::tunnel().filter(|_| awaits && state.incoming.is_none())?;
        (state.incoming, state.persistence, state.work) = (Some(incoming), Persistence::WeClose, None);
        Some(reader)
    }

    fn respond(self: Rc<Self>, lp: &mut Loop, id: u32, head: &Head<'_>, body: Body) {
        let mut state = self.state.borrow_mut();
        let Answer::Awaited(asked) = state.answer else { return };
        if state.request != id {
            return;
        }
        let framing = match head.length {
            _ if head.status == StatusCode::SWITCHING_PROTOCOLS => Some(Framing::UntilClose),
            _ if !h1::allows_body(head.status) => None,
            Some(length) => Some(Framing::Length(length)),
            None if asked.version == Version::HTTP_11 => Some(Framing::Chunked),
            None => Some(Framing::UntilClose),
        };
        if !self.prepare(&mut state, &body) || framing == Some(Framing::UntilClose) {
            state.persistence = Persistence::WeClose;
        }
        self.write_head(lp, head, framing, asked.version, state.persistence);
        self.update_trace(|trace| trace.status = head.status.as_u16());
        state.answer = match (framing.filter(|_| !asked.head_only), body) {
            (Some(_), Body::Bytes(bytes)) => {
                self.link.output().push(&bytes);
                self.update_trace(|trace| trace.body_bytes = bytes.len() as u64);
                Answer::Complete
            }
            (Some(framing), Body::File(contents)) if self.link.is_secure() => {
                Answer::Stream(Outflow::new(contents.into_reader(), framing))
            }
            (Some(_), Body::File(contents)) if !contents.is_empty() => Answer::File(Box::new(contents)),
            (Some(framing), Body::Stream(reader)) => Answer::Stream(Outflow::new(reader, framing)),
            _ => Answer::Complete,
        };
        let (reading, unread) = (state.reading, !state.pending.is_empty());
        drop(state);
        match (reading, unread) {
            (true, _) => {}
            (false, true) => lp.defer(move |lp| self.proceed(lp)),
            (false, false) => self.settle(lp),
        }
    }
}

impl Connection {
    /// Settles what becomes of the request's body, and says whether the connection can go on after it.
    #[inline]
    fn prepare(&self, state: &mut State, body: &Body) -> bool {
        let in_step = state.incoming.as_mut().is_none_or(|incoming| {
            // A streamed answer may well be made from the request's body.
            let wanted =
                incoming.is_being_read() || (matches!(body, Body::Stream(_)) && !incoming.is_abandoned());
            if wanted && incoming.take_owed_continue() {
                self.link.output().tail().extend_from_slice(write::CONTINUE);
            }
            wanted || incoming.can_be_skipped()
        });
        in_step && !self.endpoint.retired.get()
    }

    #[inline]
    fn write_head(
        &self,
        lp: &Loop,
        head: &Head<'_>,
        framing: Option<Framing>,
        version: Version,
        then: Persistence,
    ) {
        let mut output = self.link.output();
        let out = output.tail();
        write::status_line(out, head.status);
        write_field(out, "Date", &self.endpoint.server.date(lp));
        for headers in
            head.headers.map(|headers| headers.as_lines()).into_iter().filter(|lines| !lines.is_empty())
        {
            out.extend_from_slice(headers);
        }
        if let Some(framing) = framing {
            write::framing_field(out, framing);
        }
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            write_field(out, "Connection", b"Upgrade");
        } else if then != Persistence::KeepAlive {
            write_field(out, "Connection", b"close");
        } else if version == Version::HTTP_10 {
            write_field(out, "Connection", b"keep-alive");
        }
        out.extend_from_slice(b"\r\n");
    }

    /// Fetches more of a body that is not in memory, if there is room for it.
    #[inline]
    pub(super) fn continue_answer(self: &Rc<Self>, lp: &mut Loop, state: &mut State) {
        // A long answer gives the client time to send more, so its end must not be an abrupt close.
        if matches!(state.answer, Answer::Stream(_) | Answer::File(_))
            && state.persistence == Persistence::ClientCloses
        {
            state.persistence = Persistence::WeClose;
        }
        match &mut state.answer {
            Answer::Stream(outflow) => outflow.pull(lp, &self.link, Rc::downgrade(self), Self::pulled),
            Answer::File(_) if self.link.is_drained() => {
                let Answer::File(contents) = std::mem::take(&mut state.answer) else { return };
                let (socket, this) = (self.link.socket().clone(), Rc::downgrade(self));
                let sent = move |lp: &mut Loop, progress| {
                    _ = this.upgrade().map(|this| this.file_sent(lp, progress))
                };
                state.answer = Answer::FileInFlight(contents.send(lp, socket, sent));
            }
            _ => {}
        }
    }

    fn pulled(self: Rc<Self>, lp: &mut Loop, pulled: Pulled) {
        let mut state = self.state.borrow_mut();
        let Answer::Stream(outflow) = &mut state.answer else { return };
        let written = outflow.write(&self.link, pulled);
        match written {
            Ok(Some(count)) => self.update_trace(|trace| trace.body_bytes += count as u64),
            Ok(None) => state.answer = Answer::Complete,
            Err(_) => {}
        }
        let is_tunnel = state.is_tunnel();
        drop(state);
        self.go_on(lp, written.map(drop), |_| is_tunnel);
    }

    fn file_sent(self: Rc<Self>, lp: &mut Loop, progress: io::Result<Progress>) {
        if self.link.is_closed() {
            return;
        }
        let outcome = progress.map(|Progress { sent, rest, socket_full }| {
            self.update_trace(|trace| trace.body_bytes += sent);
            self.link.note_moved(sent as usize);
            let mut state = self.state.borrow_mut();
            state.restart(Wait::Response);
            state.answer = rest.map_or(Answer::Complete, |rest| Answer::File(Box::new(rest)));
            if socket_full {
                self.link.await_room(lp);
            }
        });
        self.go_on(lp, outcome, |kind| {
            matches!(kind, io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        });
    }

    /// A body that cannot be completed ends in a reset, never in what looks like its end.
    fn go_on(
        self: Rc<Self>,
        lp: &mut Loop,
        outcome: io::Result<()>,
        is_routine: impl Fn(io::ErrorKind) -> bool,
    ) {
        let Err(error) = outcome else { return self.proceed(lp) };
        if !is_routine(error.kind()) {
            tracing::warn!("cut a response short: {error}");
        }
        self.abort(lp);
    }
}
