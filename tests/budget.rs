//! The budget for buffered bytes. It is the process's, so this is one test in a program of its own.
#![expect(clippy::disallowed_methods, reason = "tests block")]

mod support;

use std::sync::mpsc;

use ringloop::stream::{self, Reservation};
use ringloop::{Loop, http};
use support::client::UNSIZED;
use support::eventually;
use support::protocols::Protocol;

const BUDGET_BYTES: usize = 8 << 20;

/// How far the count may be off: a batch for each of two threads.
const SLACK_BYTES: usize = 1 << 20;

#[test]
fn what_streams_hold_is_bounded_in_sum() {
    stream::set_budget(BUDGET_BYTES);
    choices_stop_at_half_of_the_budget();
    uploads_that_nobody_reads_are_refused_once_it_is_spent();
}

fn choices_stop_at_half_of_the_budget() {
    let (feed, _reader) = stream::feed(None);
    feed.push("one chunk".into());
    let mut reservation = Reservation::default();
    assert!(!feed.is_full());
    assert!(reservation.try_grow(BUDGET_BYTES / 2 - 9));
    reservation.resize(BUDGET_BYTES / 2 + SLACK_BYTES);
    assert!(!reservation.try_grow(1));
    assert!(feed.is_full());
    drop(reservation);
    assert!(!feed.is_full());
}

fn uploads_that_nobody_reads_are_refused_once_it_is_spent() {
    let (tell, started) = mpsc::channel();
    let serve = move |lp: &mut Loop| {
        let server = http::create_server(|lp, request, response| match request.path() {
            "/hoard" => _ = lp.insert((request.body(), response)),
            _ => _ = request.body().collect(lp, 100, |lp, body| response.send(lp, body.unwrap())),
        });
        tell.send((server.listen(lp, "127.0.0.1:0").unwrap().tcp().unwrap(), lp.remote())).unwrap();
    };
    let thread = std::thread::spawn(|| ringloop::run(serve).unwrap());
    let (address, remote) = started.recv().unwrap();
    // Within their windows, these come to three times the budget.
    let mut hoarders = [(); 4].map(|()| {
        let connection = Protocol::H2Plain.connect(address);
        let mut calls = Vec::from_fn(100, |_| connection.begin("PUT", "/hoard", &[UNSIZED]));
        calls.iter_mut().for_each(|call| _ = call.send([0; 60_000]).finish());
        assert_eq!(connection.send("PUT", "/", &[], b"small").unwrap().ok(), "small");
        (connection, calls)
    });
    let held = stream::buffered_bytes();
    assert!((BUDGET_BYTES - SLACK_BYTES..BUDGET_BYTES + 4 * SLACK_BYTES).contains(&held), "{held}");
    assert_eq!(hoarders[3].1[99].head().unwrap().status, 503);
    remote.post(Loop::stop).unwrap();
    thread.join().unwrap();
    eventually(|| stream::buffered_bytes() < SLACK_BYTES);
}
