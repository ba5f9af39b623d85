//! One loop, four sources of events: a timer, standard input, a signal and a socket.
//!
//! Type lines, send `SIGUSR1`, connect to the printed address, and end it with Ctrl-D.

use std::io;
use std::time::Duration;

use ringloop::net::Listener;
use ringloop::stream::Reader;
use ringloop::{Key, Loop, Signal, fs};

fn report(lp: &mut Loop, events: Key<u32>, what: &str) {
    lp.with(events, |_, events| *events += 1);
    println!("{}", what.trim_end());
}

fn show(events: Key<u32>, source: &'static str, reader: Reader) -> ringloop::stream::Flowing<()> {
    reader.on_data((), move |lp, (), chunk| {
        report(lp, events, &format!("{source}: {}", String::from_utf8_lossy(&chunk)))
    })
}

fn start(lp: &mut Loop) -> io::Result<()> {
    let events = lp.insert(0);
    let timer = lp.set_interval(Duration::from_millis(500), move |lp, _| report(lp, events, "timer"));
    lp.on_signal(Signal::User1, move |lp| report(lp, events, "signal"))?;

    let listener = Listener::bind(([127, 0, 0, 1], 0).into())?;
    let accepting = listener.accept(lp, move |lp, stream| {
        _ = show(events, "socket", stream.into_reader()).on_end(lp, |_, _| ())
    })?;
    println!("{}", listener.address());

    show(events, "input", fs::stdin()?).on_end(lp, move |lp, _| {
        lp.clear_timer(timer);
        lp.cancel(accepting);
        println!("{} events", lp.remove(events).unwrap_or(0));
    });
    Ok(())
}

fn main() -> io::Result<()> {
    ringloop::run(|lp| start(lp).unwrap_or_else(|error| eprintln!("{error}")))
}
