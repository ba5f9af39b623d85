use std::sync::mpsc;
use std::time::Duration;

use ringloop::http::Limits;
use ringloop::{Builder, Stall};

use crate::Served;
use crate::support::PATIENCE;

const THRESHOLD: Duration = Duration::from_millis(200);

fn watched() -> (Builder, mpsc::Receiver<Stall>) {
    let (sender, reports) = mpsc::channel();
    (Builder::new().stall_threshold(Some(THRESHOLD)).on_stall(move |stall| _ = sender.send(*stall)), reports)
}

#[test]
fn a_stuck_callback_is_reported_with_its_line_while_stuck_and_after() {
    let ((builder, reports), (sender, kept), mut line) = (watched(), mpsc::channel(), 0);
    let main = |lp: &mut ringloop::Loop| {
        let stuck = move |lp: &mut ringloop::Loop| {
            sender.send((reports.recv_timeout(PATIENCE).unwrap(), reports)).unwrap();
            lp.set_timeout(Duration::ZERO, |lp| assert!(lp.lag() >= THRESHOLD / 2 && lp.stats().stalls == 1));
        };
        // Long enough for the guard to have dozed off.
        (_, line) = (lp.set_timeout(3 * THRESHOLD, stuck), line!());
    };
    builder.run(main).unwrap();
    let (during, reports) = kept.recv().unwrap();
    let after = reports.try_recv().unwrap();
    assert_eq!((during.still_running, during.site.file(), during.site.line()), (true, file!(), line));
    assert_eq!((after.still_running, after.site), (false, during.site));
    assert!(THRESHOLD <= during.duration && during.duration <= after.duration);
    assert!(reports.try_recv().is_err(), "waiting is not a stall");
}

#[test]
fn a_stuck_handler_is_blamed_on_where_its_server_was_made() {
    let (builder, reports) = watched();
    let (release, held) = mpsc::channel::<()>();
    let handler = move |lp: &mut _, _: ringloop::http::Request<'_>, response: ringloop::http::Response| {
        let _ = held.recv();
        response.send(lp, "late");
    };
    let server = Served::with(builder, Limits::default(), |_| handler);
    let mut wire = server.wire();
    wire.send(crate::support::request("GET", "/", &[]));
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap().site.file(), "tests/library/main.rs");
    drop(release);
    assert_eq!(wire.reply().ok(), "late");
}
