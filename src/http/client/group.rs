//! The choice among upstreams that can all take the same requests.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::health::{Condition, Health};
use super::url::Origin;

/// Servers that take turns at the same requests, for [`Client::request_to_group`](super::Client::request_to_group).
/// Clones are the same.
///
/// One that fails is logged, and rests for 1 s. It then gets one request as a trial, and each trial doubles
/// the rest, up to 8 s. So does one that answers nothing while requests to it are given up.
#[derive(Clone)]
pub struct UpstreamGroup(Rc<Rota>);

struct Rota {
    upstreams: Rc<[Upstream]>,
    turn: Cell<usize>,
    is_sticky: bool,
}

struct Upstream {
    origin: Origin,
    condition: Arc<Condition>,
}

impl UpstreamGroup {
    /// A group that keeps its account in `health`.
    ///
    /// # Panics
    /// If there are no origins.
    pub fn new(origins: &[Origin], health: &Health) -> Self {
        assert!(!origins.is_empty(), "a group needs an upstream");
        let upstream = |origin: &Origin| Upstream { origin: origin.clone(), condition: health.of(origin) };
        Self(Rc::new(Rota {
            upstreams: origins.iter().map(upstream).collect(),
            turn: Cell::new(0),
            is_sticky: false,
        }))
    }

    /// Returns a group of the same servers that stays with one of them until that fails.
    pub fn sticky(&self) -> Self {
        let upstreams = Rc::clone(&self.0.upstreams);
        let turn = self.0.turn.replace((self.0.turn.get() + 1) % upstreams.len());
        Self(Rc::new(Rota { upstreams, turn: Cell::new(turn), is_sticky: true }))
    }

    pub(super) fn first(&self) -> &Origin {
        &self.0.upstreams[0].origin
    }
}

impl Rota {
    /// Returns the indices of the upstreams in their turn, but for those in `except`.
    fn in_turn(&self, except: &[usize]) -> impl Iterator<Item = usize> {
        let turn = self.turn.get();
        (turn..self.upstreams.len()).chain(0..turn).filter(|index| !except.contains(index))
    }

    fn next_awake(&self, now: Instant, except: &[usize]) -> Option<usize> {
        let chosen = self.in_turn(except).find(|&index| self.upstreams[index].condition.admit(now))?;
        self.turn.set(if self.is_sticky { chosen } else { (chosen + 1) % self.upstreams.len() });
        Some(chosen)
    }

    /// If all are resting, the likeliest to answer is better than a certain error.
    fn next_or_likeliest(&self, now: Instant, except: &[usize]) -> Option<usize> {
        let doubt = |&index: &usize| self.upstreams[index].condition.doubt(now);
        self.next_awake(now, except).or_else(|| self.in_turn(except).min_by_key(doubt))
    }
}

/// One request's way through a group.
pub(super) struct Choice {
    group: UpstreamGroup,
    current: usize,
    failed: Vec<usize>,
}

impl Choice {
    pub fn new(group: UpstreamGroup, now: Instant) -> Self {
        let current = group.0.next_or_likeliest(now, &[]).expect("a group has an upstream");
        Self { group, current, failed: Vec::new() }
    }

    fn upstream(&self) -> &Upstream {
        &self.group.0.upstreams[self.current]
    }

    pub fn origin(&self) -> &Origin {
        &self.upstream().origin
    }

    /// Turns to an upstream that has not failed this request, and returns whether there is one. A request
    /// that was sent may itself be the cause, so it does not go to one that rests.
    pub fn move_on(&mut self, now: Instant, was_sent: bool) -> bool {
        self.failed.push(self.current);
        let rota = &self.group.0;
        let next = if was_sent {
            rota.next_awake(now, &self.failed)
        } else {
            rota.next_or_likeliest(now, &self.failed)
        };
        self.current = next.unwrap_or(self.current);
        next.is_some()
    }

    pub fn note_answer(&self, now: Instant) {
        if self.upstream().condition.note_answer(now) {
            tracing::info!("the upstream {} answers again", self.origin());
        }
    }

    /// Has the upstream rest, unless it has answered others since the failed attempt `began`.
    pub fn note_failure(&self, now: Instant, began: Instant) {
        let condition = &self.upstream().condition;
        if !condition.has_answered_since(began) {
            condition.note_failure(now);
        }
    }

    /// Notes that the request was given up when the upstream had kept it waiting for `waited`.
    pub fn note_given_up(&self, now: Instant, began: Instant, waited: Duration) {
        let condition = &self.upstream().condition;
        let has_hung = self.group.0.upstreams.len() > 1
            && !condition.has_answered_since(began)
            && condition.note_wait_in_vain(waited);
        if has_hung && condition.note_failure(now) {
            tracing::warn!(
                "the upstream {} rests, since requests were given up and it answered none",
                self.origin()
            );
        }
    }
}
