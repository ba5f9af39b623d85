//! Nothing is left behind. This counts the process's descriptors, so it is one test in a program of its own.
#![expect(clippy::disallowed_methods, reason = "tests block")]

mod support;

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use ringloop::fs::{self, Mode};
use ringloop::http::{self, Client};
use ringloop::net::{self, Address, Listener, UdpSocket};
use ringloop::{Loop, Signal, stream};
use support::client::{Departure, UNSIZED};
use support::protocols::Protocol;
use support::{PATIENCE, eventually, site, tls};

fn descriptors() -> usize {
    support::descriptors(std::process::id())
}

fn resident_kib() -> usize {
    support::child::memory_kib(std::process::id(), "RssAnon")
}

/// Starts one of everything, none of which ends by itself.
fn start_everything(lp: &mut Loop, root: &Path) {
    start_transfers(lp, root);
    start_on_the_loop(lp, root);
}

/// Starts all that hands no large buffer to another thread.
fn start_on_the_loop(lp: &mut Loop, _: &Path) {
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
    let multiplexed = Protocol::H2Plain.connect(address.tcp().unwrap());
    lp.insert(["/upload", "/download", "/idle"].map(|path| multiplexed.begin("PUT", path, &[UNSIZED])));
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

/// Starts downloads of a file that nobody reads, and uploads to a store that never end.
fn start_transfers(lp: &mut Loop, root: &Path) {
    let server = site::files_and_store(lp, root, 1 << 20);
    let [plain, secure] = [(); 2].map(|()| server.listen(lp, "127.0.0.1:0").unwrap());
    server.set_tls(&secure, Some(tls::acceptor()));
    let client = Client::with_tls(tls::connector());
    for base in [format!("http://{plain}"), format!("https://{secure}")] {
        let (writer, body) = stream::channel();
        writer.write(lp, vec![0; 1 << 20], |lp, writer| _ = lp.insert(writer));
        client.put(format!("{base}/new?store")).body(body).fetch(lp, |_, _| ());
        client.get(format!("{base}/large")).send(lp, |lp, response| _ = lp.insert(response));
    }
    let multiplexed = Protocol::H2Plain.connect(plain.tcp().unwrap());
    let mut upload = multiplexed.begin("PUT", "/new?store", &[UNSIZED]);
    upload.send("begun");
    lp.insert([upload, multiplexed.begin("GET", "/large", &[])]);
}

/// Begins a download and an upload on each protocol, and gives them up in each way.
fn give_up_transfers(plain: &Address, secure: &Address) {
    for protocol in Protocol::ALL {
        let address = if protocol.is_secure() { secure } else { plain }.tcp().unwrap();
        for departure in Departure::ALL {
            let connection = protocol.connect(address);
            let mut download = connection.begin("GET", "/large", &[]);
            assert_eq!(download.head().unwrap().status, 200);
            connection.leave(download, departure);

            let connection = protocol.connect(address);
            let mut upload = connection.begin("PUT", "/new?store", &[UNSIZED, "Expect: 100-continue"]);
            assert_eq!(upload.head().unwrap().status, 100);
            upload.send([0; 50_000]);
            connection.leave(upload, departure);
        }
    }
}

/// A server that goes on running keeps nothing of the transfers that its clients gave up.
fn transfers_that_are_given_up_leave_nothing(root: &Path) {
    let (tell, started) = mpsc::channel();
    let serve = move |lp: &mut Loop| {
        let server = site::files_and_store(lp, root, 1 << 20);
        let [plain, secure] = [(); 2].map(|()| server.listen(lp, "127.0.0.1:0").unwrap());
        server.set_tls(&secure, Some(tls::acceptor()));
        tell.send((plain, secure, lp.remote(), lp.insert(server))).unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| ringloop::run(serve).unwrap());
        let (plain, secure, remote, server) = started.recv().unwrap();
        let remote = std::mem::DropGuard::new(remote, |remote| _ = remote.post(Loop::stop));
        // Its descriptors, stored values and operations, once it has no connection and no job.
        let held_at_rest = || {
            let (tell, told) = mpsc::channel();
            let ask =
                move |lp: &mut Loop| _ = tell.send((lp.with(server, |_, it| it.connections()), lp.stats()));
            remote.post(ask).unwrap();
            let (connections, stats) = told.recv().unwrap();
            let is_resting = connections == Some(0) && stats.jobs == 0 && site::drafts(root) == 0;
            is_resting.then(|| [descriptors(), stats.stored, stats.operations])
        };
        // The first round opens what is kept for good, such as the cache's watches.
        give_up_transfers(&plain, &secure);
        let mut before = None;
        eventually(|| {
            before = held_at_rest();
            before.is_some()
        });
        (0..3).for_each(|_| give_up_transfers(&plain, &secure));
        eventually(|| {
            held_at_rest().zip(before).is_some_and(|(now, before)| (0..3).all(|at| now[at] <= before[at]))
        });
    });
    assert!(!root.join("new").exists(), "an unfinished upload was stored");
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
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path();
    std::fs::File::create(root.join("large")).unwrap().set_len(1 << 30).unwrap();
    let baseline = descriptors();
    let ends = |start: fn(&mut Loop, &Path), end: fn(&mut Loop), millis| {
        let main = |lp: &mut Loop| {
            start(lp, root);
            lp.set_timeout(Duration::from_millis(millis), end);
        };
        let ended = std::panic::catch_unwind(|| ringloop::run(main).unwrap());
        assert!(ended.err().is_none_or(|panic| panic.is::<()>()), "the loop's own drop panicked");
        // The pool's threads let go of theirs a moment later.
        eventually(|| descriptors() == baseline);
    };
    for millis in [0, 1, 2, 50, 200] {
        ends(start_everything, Loop::stop, millis);
        ends(start_everything, |_| std::panic::resume_unwind(Box::new(())), millis);
    }

    transfers_that_are_given_up_leave_nothing(root);
    eventually(|| descriptors() == baseline);

    ringloop::run(cancel_opens_and_accepts).unwrap();
    eventually(|| descriptors() == baseline);

    // The count is by thread, so what the pool's threads free shows as kept: a few KiB a loop.
    let kept = allocation_counter::measure(|| (0..10).for_each(|_| ends(start_on_the_loop, Loop::stop, 20)))
        .bytes_current;
    assert!(kept < 10 * (32 << 10), "{kept} bytes were kept");

    // The buffers of transfers pass between threads, so they are judged by the process's size. These loops
    // upload 80 MiB.
    let trimmed_kib = || {
        ringloop::trim_allocator();
        resident_kib()
    };
    let before = trimmed_kib();
    (0..40).for_each(|_| ends(start_transfers, Loop::stop, 20));
    eventually(|| trimmed_kib() < before + (24 << 10));

    let before = resident_kib();
    (0..1000).for_each(|_| ringloop::run(|lp| _ = lp.set_timeout(Duration::ZERO, |_| ())).unwrap());
    eventually(|| descriptors() == baseline);
    assert!(resident_kib() < before + 1000, "a thousand loops kept {} KiB", resident_kib() - before);
}
