//! What a closing server waits for, and what it does not.

use std::sync::mpsc;
use std::time::Duration;

use ringloop::Loop;
use ringloop::stream::{self, Writer};

use crate::Served;
use crate::observed::speak;
use crate::support::PATIENCE;
use crate::support::protocols::{Protocol, over_all_at_once};

fn serve(protocol: Protocol) -> Served {
    let served = Served::new(|lp, request, response| match request.path() {
        "/tunnel" => {
            let (writer, output) = stream::channel();
            let input = response.switch_protocols(lp, "test", output);
            lp.insert((writer, input));
        }
        "/quiet" => {
            let writer = response.header("Content-Type", "text/event-stream").stream(lp);
            lp.insert(writer);
        }
        "/events" => {
            let writer = response.header("Content-Type", "text/event-stream").stream(lp);
            tick(lp, writer, if request.method() == "GET" { u32::MAX } else { 40 });
        }
        "/report" => {
            let writer = response.stream(lp);
            lp.set_timeout(Duration::from_secs(2), |lp| writer.finish(lp, |_, _| ()));
        }
        _ => response.send(lp, ()),
    });
    speak(&served, protocol);
    served
}

fn tick(lp: &mut Loop, writer: Writer, left: u32) {
    if left == 0 {
        return writer.finish(lp, |_, _| ());
    }
    writer.write(lp, ".", move |lp, writer| {
        if let Ok(writer) = writer {
            lp.set_timeout(Duration::from_millis(50), move |lp| tick(lp, writer, left - 1));
        }
    });
}

/// Closes with a deadline that no test waits for.
fn close(server: &Served) -> mpsc::Receiver<()> {
    let (tell, closed) = mpsc::channel();
    server.on_loop(|lp, server| server.close(lp, 10 * PATIENCE, move |_| _ = tell.send(())));
    closed
}

#[test]
fn what_would_never_end_does_not_hold_up_a_stop() {
    over_all_at_once(|protocol| {
        let server = serve(protocol);
        let mut requests = vec![("GET", "/idle"), ("GET", "/quiet"), ("POST", "/quiet"), ("GET", "/events")];
        let mut upgrade: &[&str] = &[];
        if matches!(protocol, Protocol::Plain | Protocol::Tls) {
            requests.push(("GET", "/tunnel"));
            upgrade = &["Connection: upgrade", "Upgrade: test"];
        }
        // None of these clients reads any further, or answers a ping.
        let _open = Vec::from_iter(requests.into_iter().map(|(method, path)| {
            let connection = protocol.connect(server.address);
            let mut call = connection.begin(method, path, upgrade);
            call.head().unwrap();
            (connection, call)
        }));
        close(&server).recv_timeout(PATIENCE).expect("the stop is still waiting");
    });
}

#[test]
fn a_stop_waits_for_streams_that_will_end() {
    over_all_at_once(|protocol| {
        let server = serve(protocol);
        let calls = [("POST", "/events", 40), ("GET", "/report", 0)].map(|(method, path, length)| {
            let connection = protocol.connect(server.address);
            let mut call = connection.begin(method, path, &[]);
            call.head().unwrap();
            (connection, call, length)
        });
        close(&server);
        for (_connection, mut call, length) in calls {
            assert_eq!(call.rest().unwrap().len(), length);
        }
    });
}
