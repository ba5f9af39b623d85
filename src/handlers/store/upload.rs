//! The loop's side of a PUT. It gathers the body while a job writes what came before, so that the network
//! and the disk work at the same time, and stops reading when the disk is behind.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use bytes::Bytes;

use super::draft::{Draft, Stored};
use super::refusal::Refusal;
use crate::http::{Headers, Request, Response, StatusCode};
use crate::stream::{Pulled, Reader};
use crate::{Lane, Loop};

/// A body up to this is read first, and then takes one job for everything.
const SMALL_BYTES: u64 = 64 << 10;
const MAX_GATHERED_BYTES: usize = 512 << 10;
/// As many as one `writev` takes.
const MAX_GATHERED_CHUNKS: usize = 1024;

struct Upload {
    lane: Lane,
    state: RefCell<State>,
}

struct State {
    body: Reader,
    response: Option<Response>,
    /// Away while a job has it.
    draft: Option<Box<Draft>>,
    phase: Phase,
    gathered: Vec<Bytes>,
    gathered_bytes: usize,
    pulling: bool,
    /// With the trailers.
    end: Option<io::Result<Headers>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A small body is being read.
    Gathering,
    /// Nothing is read, and so a client that expects `100 Continue` sends nothing, until the volume agrees.
    Asking,
    Writing,
}

enum Step {
    More(Box<Draft>),
    Done(Stored),
}

pub(super) fn start(lp: &mut Loop, lane: Lane, draft: Box<Draft>, request: &Request<'_>, response: Response) {
    let body = request.body();
    let is_small =
        body.length().is_some_and(|length| length <= SMALL_BYTES) && request.header("Expect").is_none();
    let state = State {
        draft: Some(draft.expecting(body.length())),
        body,
        response: Some(response),
        phase: if is_small { Phase::Gathering } else { Phase::Asking },
        gathered: Vec::new(),
        gathered_bytes: 0,
        pulling: false,
        end: None,
    };
    Rc::new(Upload { lane, state: state.into() }).advance(lp);
}

impl Upload {
    fn advance(self: Rc<Self>, lp: &mut Loop) {
        let state = &mut *self.state.borrow_mut();
        let is_full = |state: &State| {
            state.gathered_bytes >= MAX_GATHERED_BYTES || state.gathered.len() >= MAX_GATHERED_CHUNKS
        };
        let has_work = match state.phase {
            Phase::Gathering => is_full(state),
            Phase::Asking => true,
            Phase::Writing => !state.gathered.is_empty(),
        };
        if let Some(draft) = state.draft.take_if(|_| has_work || state.end.is_some()) {
            let (chunks, this) = (std::mem::take(&mut state.gathered), Rc::clone(&self));
            state.gathered_bytes = 0;
            match state.end.take() {
                Some(Err(error)) => {
                    let response = state.response.take();
                    let answer = move |lp: &mut Loop, _| {
                        _ = response.map(|response| response.send_failure(lp, &error))
                    };
                    lp.offload_in(&self.lane, || draft.discard(), answer);
                    return;
                }
                end => {
                    let trailers = end.and_then(Result::ok);
                    // Nothing is left to pull, which this stands for.
                    state.pulling |= trailers.is_some();
                    lp.offload_in(
                        &self.lane,
                        move || step(draft, &chunks, trailers),
                        |lp, step| this.stepped(lp, step),
                    );
                }
            }
        }
        if state.phase != Phase::Asking && !state.pulling && state.end.is_none() && !is_full(state) {
            state.pulling = true;
            let this = Rc::clone(&self);
            state.body.pull(lp, |lp, pulled| this.pulled(lp, pulled));
        }
    }

    fn pulled(self: Rc<Self>, lp: &mut Loop, pulled: Pulled) {
        let mut state = self.state.borrow_mut();
        if state.response.is_none() {
            return;
        }
        state.pulling = false;
        match pulled {
            Ok(Some(chunk)) => {
                state.gathered_bytes += chunk.len();
                state.gathered.push(chunk);
            }
            Ok(None) => state.end = Some(Ok(state.body.trailers().take().unwrap_or_default())),
            Err(error) => state.end = Some(Err(error)),
        }
        drop(state);
        self.advance(lp);
    }

    fn stepped(self: Rc<Self>, lp: &mut Loop, step: io::Result<Result<Step, Refusal>>) {
        let mut state = self.state.borrow_mut();
        let outcome = match step.map_err(Refusal::from).flatten() {
            Ok(Step::More(draft)) => {
                (state.draft, state.phase) = (Some(draft), Phase::Writing);
                drop(state);
                return self.advance(lp);
            }
            Ok(Step::Done(stored)) => Ok(stored),
            Err(refusal) => Err(refusal),
        };
        // The rest of the body is let go first, so that the server knows that nobody will read it.
        state.body = Bytes::new().into();
        let Some(response) = state.response.take() else { return };
        drop(state);
        match outcome {
            Ok(Stored { tag, is_new }) => {
                let status = if is_new { StatusCode::CREATED } else { StatusCode::NO_CONTENT };
                response.status(status).header("ETag", &*tag).send(lp, ());
            }
            Err(refusal) => refusal.send(lp, response),
        }
    }
}

/// Blocks. `trailers` are there once the body has ended.
fn step(mut draft: Box<Draft>, chunks: &[Bytes], trailers: Option<Headers>) -> Result<Step, Refusal> {
    let stored =
        draft.write(chunks).and_then(|()| trailers.map(|trailers| draft.commit(&trailers)).transpose());
    match stored {
        Ok(None) => Ok(Step::More(draft)),
        Ok(Some(stored)) => Ok(Step::Done(stored)),
        Err(refusal) => {
            let refusal = refusal.about(&draft.path());
            draft.discard();
            Err(refusal)
        }
    }
}
