//! A loop's jobs, at each of their limits and just past it.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use ringloop::{Done, Lane, Loop, OpId, net};

use crate::support::eventually;

/// Starts one job more than `limit` in one turn, in which none can end. Only the last may be refused.
fn are_taken_up_to<T: 'static>(limit: usize, start: impl Fn(&mut Loop, Done<io::Result<T>>) -> OpId) {
    let refused = Rc::new(RefCell::new(Vec::new()));
    ringloop::run(|lp| {
        for number in 0..=limit {
            let refused = Rc::clone(&refused);
            let note = move |error: io::Error| refused.borrow_mut().push((number, error.kind()));
            start(lp, Box::new(|_, result| _ = result.map_err(note)));
        }
        lp.defer(Loop::stop);
    })
    .unwrap();
    assert_eq!(refused.take(), [(limit, ErrorKind::ResourceBusy)]);
}

#[test]
fn a_loop_takes_jobs_up_to_its_limit() {
    are_taken_up_to(1 << 20, |lp, done| lp.offload(|| (), done));
}

#[test]
fn a_loop_takes_name_look_ups_up_to_their_limit() {
    are_taken_up_to(32 + 16_384, |lp, done| net::resolve(lp, "127.0.0.1:1", done));
}

/// Starts one job more than `limit`, all of which block. The last must wait for one of the others.
fn run_at_once_up_to(limit: usize, lane: fn() -> Option<Lane>) {
    let shared = Arc::new((AtomicUsize::new(0), RwLock::new(())));
    let main = |lp: &mut Loop| {
        let lane = lane();
        for shared in std::iter::repeat_n(Arc::clone(&shared), limit + 1) {
            let work = move || {
                shared.0.fetch_add(1, SeqCst);
                drop(shared.1.read());
            };
            match &lane {
                Some(lane) => lp.offload_in(lane, work, |_, done| done.unwrap()),
                None => lp.offload(work, |_, done| done.unwrap()),
            };
        }
    };
    let (begun, gate) = &*shared;
    thread::scope(|scope| {
        let _closed = gate.write();
        scope.spawn(|| ringloop::run(main).unwrap());
        eventually(|| begun.load(SeqCst) >= limit);
        thread::sleep(Duration::from_millis(100));
        assert_eq!(begun.load(SeqCst), limit);
    });
    assert_eq!(begun.load(SeqCst), limit + 1);
}

#[test]
fn jobs_without_a_lane_share_a_limited_number_of_threads() {
    run_at_once_up_to(256, || None);
}

#[test]
#[ignore = "starts 2,048 threads"]
fn no_lane_gets_more_threads_than_a_loop_may_have() {
    run_at_once_up_to(2048, || Some(Lane::new(usize::MAX, 0)));
}
