//! Requests that want what a job is already fetching. They share its result, or the next job's if that
//! may be out of date, so a crowd costs little more than one request.

use std::cell::RefCell;
use std::hash::Hash;
use std::io;

use foldhash::HashMap;

use super::failure::fail;
use crate::Loop;
use crate::http::Response;

const MAX_WAITING: usize = 65_535;

/// By job in flight, the requests that came after it had begun.
pub(super) struct Latecomers<K, T>(RefCell<HashMap<K, Vec<(T, Response)>>>);

impl<K, T> Default for Latecomers<K, T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Hash + Eq, T> Latecomers<K, T> {
    /// Gives the request back if no job for `key` is in flight.
    pub fn join(&self, lp: &mut Loop, key: &K, waiting: (T, Response)) -> Option<(T, Response)> {
        let mut all = self.0.borrow_mut();
        let Some(others) = all.get_mut(key) else { return Some(waiting) };
        if others.len().is_power_of_two() {
            others.retain(|(_, response)| !response.is_closed());
        }
        if others.len() < MAX_WAITING {
            others.push(waiting);
        } else {
            drop(all);
            fail(
                lp,
                waiting.1,
                &io::Error::new(io::ErrorKind::ResourceBusy, "too many requests wait for one job"),
            );
        }
        None
    }

    pub fn job_begins(&self, key: K) {
        self.0.borrow_mut().insert(key, Vec::new());
    }

    pub fn job_ends(&self, key: &K) -> Vec<(T, Response)> {
        self.0.borrow_mut().remove(key).unwrap_or_default()
    }
}
