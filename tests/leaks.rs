//! Nothing is left behind. This counts the process's descriptors, so it is one test in a program of its own.
#![expect(clippy::disallowed_methods, reason = "tests block")]

mod support;

use std::time::Duration;

use ringloop::fs::{self, Mode};
use ringloop::http::{self, Client};
use ringloop::net::{self, Listener, UdpSocket};
use ringloop::{Loop, Signal, stream};
use support::{PATIENCE, eventually};

fn descriptors() -> usize {
    support::descriptors(std::process::id())
}

fn resident_kib() -> usize {
    support::child::memory_kib(std::process::id(), "RssAnon")
}

/// Starts one of everything, none of which ends by itself.
fn start_everything(lp: &mut Loop) {
    let server = http::create_server(|lp, request, response| match request.path() {
        "/upload" => _ = request.body().collect(lp, 100, |lp, _| response.send(lp, ())),
        "/download" => response.stream(lp).write(lp, vec![0; 16 << 20], |lp, writer| _ = lp.insert(writer)),
        _ => response.send(lp, ()),
    });
    let (address, client, (writer, body)) =
        (server.listen(lp, "127.0.0.1:0").unwrap(), Client::new(), stream::channel());
    lp.insert(writer);
    client.put(format!("http://{address}/upload")).body(body).fetch(lp, |_, _| ());
    client.get(format!("http://{address}/download")).send(lp, |lp, response| _ = lp.insert(response));
    client.get(format!("http://{address}/idle")).fetch(lp, |_, _| ());
    net::connect(lp, &address.to_string(), PATIENCE, |lp, stream| {
        let (reader, writer) = stream.unwrap().split();
        reader.pipe(lp, writer, |_, _| ());
    });
    let (silent, feeder) = std::io::pipe().unwrap();
    lp.insert(feeder);
    fs::File::adopt(silent, "pipe").into_reader().collect(lp, 1, |_, _| ());
    fs::watch(lp, "src", |_, _| ());
    UdpSocket::bind(([127, 0, 0, 1], 0).into()).unwrap().on_message(lp, |_, _, _| ());
    lp.on_signal(Signal::User1, |_| ()).unwrap();
    lp.spawn(async |handle: ringloop::flow::Handle| handle.sleep(PATIENCE).await, |_, ()| ());
}

fn cancel_opens_and_accepts(lp: &mut Loop) {
    let listener = Listener::bind(([127, 0, 0, 1], 0).into()).unwrap();
    for round in 0..100 {
        let open = fs::open(lp, "Cargo.toml", Mode::Read, |_, _| ());
        let (accept, _client) = (
            listener.accept(lp, |_, _| ()).unwrap(),
            support::Wire::connect(listener.address().tcp().unwrap()),
        );
        lp.set_timeout(Duration::from_micros(round * 20), move |lp| _ = (lp.cancel(open), lp.cancel(accept)));
    }
}

#[test]
fn no_descriptor_or_memory_outlives_its_loop() {
    let baseline = descriptors();
    let ends = |end: fn(&mut Loop), millis| {
        let main = |lp: &mut Loop| {
            start_everything(lp);
            lp.set_timeout(Duration::from_millis(millis), end);
        };
        let ended = std::panic::catch_unwind(|| ringloop::run(main).unwrap());
        assert!(ended.err().is_none_or(|panic| panic.is::<()>()), "the loop's own drop panicked");
        // The pool's threads let go of theirs a moment later.
        eventually(|| descriptors() == baseline);
    };
    for millis in [0, 1, 2, 50] {
        ends(Loop::stop, millis);
        ends(|_| std::panic::resume_unwind(Box::new(())), millis);
    }

    ringloop::run(cancel_opens_and_accepts).unwrap();
    eventually(|| descriptors() == baseline);

    // The count is by thread, so what the pool's threads free shows as kept: a few KiB a loop.
    let kept = allocation_counter::measure(|| (0..10).for_each(|_| ends(Loop::stop, 20))).bytes_current;
    assert!(kept < 10 * (32 << 10), "{kept} bytes were kept");

    let before = resident_kib();
    (0..1000).for_each(|_| ringloop::run(|lp| _ = lp.set_timeout(Duration::ZERO, |_| ())).unwrap());
    eventually(|| descriptors() == baseline);
    assert!(resident_kib() < before + 1000, "a thousand loops kept {} KiB", resident_kib() - before);
}
