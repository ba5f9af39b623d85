use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::time::Duration;

use ringloop::net::{self, Listener, Stream, UdpSocket};
use ringloop::stream::Reader;
use ringloop::{Bytes, Done, Loop, is_cancelled};

use crate::outcome;
use crate::support::{PATIENCE, noise};

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub fn accept_one(lp: &mut Loop, listener: &Listener, serve: impl FnOnce(&mut Loop, Stream) + 'static) {
    let pending = lp.insert(None);
    let take = move |lp: &mut Loop, stream| {
        let (accepting, serve): (_, Done<Stream>) = lp.remove(pending).flatten().unwrap();
        lp.cancel(accepting);
        serve(lp, stream);
    };
    let accepting = listener.accept(lp, take).unwrap();
    lp.with(pending, |_, pending| *pending = Some((accepting, Box::new(serve))));
}

fn echoed(listener: &Listener, target: &str, content: Vec<u8>) -> io::Result<Bytes> {
    outcome(|lp, done| {
        accept_one(lp, listener, |lp, stream| {
            let (reader, writer) = stream.split();
            reader.pipe(lp, writer, |_, copied| _ = copied.unwrap());
        });
        net::connect(lp, target, PATIENCE, |lp, stream| {
            let (reader, writer) = stream.unwrap().split();
            Reader::from(content).pipe(lp, writer, |_, copied| _ = copied.unwrap());
            reader.collect(lp, usize::MAX, done);
        })
    })
}

#[test]
fn more_than_the_buffers_hold_is_echoed_over_tcp_by_name() {
    let (listener, content) = (Listener::bind(any_port()).unwrap(), noise(20_000_003, 1));
    let name = format!("localhost:{}", listener.address().tcp().unwrap().port());
    assert!(echoed(&listener, &name, content.clone()).unwrap() == content);
}

#[test]
fn a_unix_socket_is_served_and_replaced_only_when_it_is_dead() {
    let top = tempfile::tempdir().unwrap();
    let bind = || outcome(|lp, done| Listener::bind_unix(lp, top.path().join("socket"), done));
    let first = bind().unwrap();
    assert_eq!(echoed(&first, &first.address().to_string(), b"hello".into()).unwrap(), "hello");
    assert_eq!(bind().err().unwrap().kind(), io::ErrorKind::AddrInUse);
    drop(first);
    crate::support::eventually(|| bind().is_ok());
}

#[test]
fn a_connection_that_fails_says_where_it_was_to() {
    let unheard = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    unheard.bind(&any_port().into()).unwrap();
    let address = unheard.local_addr().unwrap().as_socket().unwrap();
    let connect =
        |target: &str, timeout| outcome(|lp, done| net::connect(lp, target, timeout, done)).err().unwrap();
    let refused = connect(&address.to_string(), PATIENCE);
    assert!(
        refused.kind() == io::ErrorKind::ConnectionRefused
            && refused.to_string().contains(&address.to_string())
    );
    assert!(connect("no-port", PATIENCE).to_string().contains("no-port"));

    // With its backlog full, a listener ignores further connections.
    unheard.listen(0).unwrap();
    let _queued = TcpStream::connect(address).unwrap();
    assert_eq!(connect(&address.to_string(), Duration::from_millis(30)).kind(), io::ErrorKind::TimedOut);
    let cancelled = outcome(|lp, done| {
        let connecting = net::connect(lp, &address.to_string(), PATIENCE, done);
        lp.set_timeout(Duration::from_millis(5), move |lp| assert!(lp.cancel(connecting)));
    });
    assert!(is_cancelled(&cancelled.err().unwrap()));
}

#[test]
fn a_writer_that_is_dropped_unfinished_resets_the_connection() {
    let listener = Listener::bind(any_port()).unwrap();
    let mut client = TcpStream::connect(listener.address().tcp().unwrap()).unwrap();
    ringloop::run(|lp| accept_one(lp, &listener, |lp, stream| stream.split().1.write(lp, "half", |_, _| ())))
        .unwrap();
    assert_eq!(client.read_to_end(&mut Vec::new()).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_peer_cannot_send_faster_than_we_read() {
    let listener = Listener::bind(any_port()).unwrap();
    let mut client = TcpStream::connect(listener.address().tcp().unwrap()).unwrap();
    client.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let flood = move || (0..256).take_while(|_| client.write_all(&[0; 1 << 20]).is_ok()).count();
    let megabytes = outcome(|lp, done| {
        accept_one(lp, &listener, |lp, stream| {
            let unread = stream.into_reader();
            lp.offload(flood, |lp, megabytes| {
                drop(unread);
                done(lp, megabytes);
            });
        });
    });
    assert!(megabytes.unwrap() < 32);
}

#[test]
fn datagrams_arrive_with_their_sender() {
    let (ours, theirs) = (UdpSocket::bind(any_port()).unwrap(), UdpSocket::bind(any_port()).unwrap());
    let received = outcome(|lp, done| {
        let mut done = Some(done);
        ours.on_message(lp, move |lp, bytes, from| {
            done.take().unwrap()(lp, (bytes.to_vec(), from));
            lp.stop();
        });
        let unused = theirs.on_message(lp, |_, _, _| ());
        assert!(lp.cancel(unused));
        theirs.send_to(lp, noise(60_000, 1), ours.address().unwrap(), |_, sent| sent.unwrap());
    });
    assert!(received == (noise(60_000, 1), theirs.address().unwrap()));
}

#[test]
fn connections_are_spread_evenly_over_the_loops() {
    let (listener, (ready, remotes), (accepted, takers)) =
        (Listener::bind(any_port()).unwrap(), mpsc::channel(), mpsc::channel());
    let address = listener.address().tcp().unwrap();
    let serve = move |lp: &mut Loop, index: usize| {
        let accepted = accepted.clone();
        let keep = move |lp: &mut Loop, stream| {
            lp.insert(stream);
            accepted.send(index).unwrap();
        };
        listener.accept(lp, keep).unwrap();
        ready.send(lp.remote()).unwrap();
    };
    let loops = std::thread::spawn(move || ringloop::per_core(NonZeroUsize::new(4).unwrap(), serve));
    let (remotes, mut counts) = (Vec::from_iter(remotes.iter().take(4)), [0; 4]);
    let _clients = [(); 40]
        .map(|()| TcpStream::connect(address).inspect(|_| counts[takers.recv().unwrap()] += 1).unwrap());
    remotes.iter().for_each(|remote| remote.post(Loop::stop).unwrap());
    loops.join().unwrap().unwrap();
    assert_eq!(counts, [10; 4]);
}

#[test]
fn a_pipe_to_a_peer_that_does_not_read_can_be_cancelled() {
    let listener = Listener::bind(any_port()).unwrap();
    let _deaf = TcpStream::connect(listener.address().tcp().unwrap()).unwrap();
    let copied = outcome(|lp, done| {
        accept_one(lp, &listener, |lp, stream| {
            let piping = Reader::from(vec![0; 64 << 20]).pipe(lp, stream.split().1, done);
            lp.set_timeout(Duration::from_millis(20), move |lp| assert!(lp.cancel(piping)));
        });
    });
    assert!(is_cancelled(&copied.unwrap_err()));
}

#[test]
fn a_stream_that_is_finished_at_once_is_let_go() {
    let listener = Listener::bind(any_port()).unwrap();
    let _client = TcpStream::connect(listener.address().tcp().unwrap()).unwrap();
    let kept = outcome(|lp, done| {
        accept_one(lp, &listener, |lp, stream| {
            let (before, (_, writer)) = (lp.stats().stored, stream.split());
            writer.finish(lp, |_, finished| finished.unwrap());
            lp.set_timeout(Duration::from_millis(1), move |lp| {
                let kept = lp.stats().stored - before;
                done(lp, kept);
            });
        });
    });
    assert_eq!(kept, 0);
}

#[test]
fn a_loop_that_has_ended_gets_no_connections_and_one_can_pause_any_number_of_times() {
    let listener = Listener::bind(any_port()).unwrap();
    ringloop::run(|lp| listener.accept(lp, |_, _| ()).map(|_| lp.stop()).unwrap()).unwrap();
    let _clients = [(); 3].map(|()| TcpStream::connect(listener.address().tcp().unwrap()).unwrap());
    let accepted = outcome(|lp, done| {
        let (pausing, mut streams, mut done) = (listener.clone(), Vec::new(), Some(done));
        let pause = move |lp: &mut Loop, _, done: Done<io::Result<bool>>| {
            let cancelled = pausing.accept(lp, |_, _| ()).map(|accepting| lp.cancel(accepting));
            done(lp, cancelled);
        };
        let keep = move |lp: &mut Loop, stream| {
            streams.push(stream);
            if streams.len() == 3 {
                let done = done.take().unwrap();
                ringloop::flow::series(lp, 0..2000, pause.clone(), |lp, paused| {
                    done(lp, paused);
                    lp.stop();
                });
            }
        };
        listener.accept(lp, keep).unwrap();
    });
    assert_eq!(accepted.unwrap().len(), 2000);
}

#[test]
#[ignore = "needs 6,000 descriptors"]
fn a_listener_takes_loops_up_to_its_limit() {
    crate::support::allow_all_descriptors();
    let (listener, (joined, outcomes)) = (Listener::bind(any_port()).unwrap(), mpsc::channel());
    let join = move |lp: &mut Loop, _| {
        joined.send(listener.accept(lp, |_, _| ()).is_ok()).unwrap();
        lp.stop();
    };
    ringloop::Builder::new().stall_threshold(None).per_core(NonZeroUsize::new(1025).unwrap(), join).unwrap();
    assert_eq!(outcomes.iter().filter(|&joined| joined).count(), 1024);
}
