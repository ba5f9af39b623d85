//! Ways in which programs on io_uring are known to have gone wrong. More are in `tests/leaks.rs`,
//! `tests/daemon/slow_disk.rs` and `tests/daemon/containers.rs`, and `.ci/run` runs everything on a tiny ring.

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use ringloop::faults::{self, Faults};
use ringloop::fs::{self, File, Mode};
use ringloop::{Bytes, Loop, flow, net};

use crate::outcome;
use crate::support::PATIENCE;

/// Bytes that turn to zeros when they are let go, so that a kernel which still reads them gives itself away.
struct Canary(Vec<u8>);

impl AsRef<[u8]> for Canary {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        std::hint::black_box(&mut self.0).fill(0);
        std::hint::black_box(&self.0);
    }
}

fn canary(size: usize) -> Bytes {
    Bytes::from_owner(Canary(vec![1; size]))
}

/// Writes 200 blocks at once, each through a handle that is dropped straight away.
fn write_blocks(faults: Faults) {
    faults::inject(faults);
    let file = tempfile::NamedTempFile::new().unwrap();
    let original = file.reopen().unwrap();
    let write = move |lp: &mut Loop, block: u64, done| {
        File::adopt(original.try_clone().unwrap(), "").write_at(lp, block * 5000, canary(5000), done);
    };
    assert_eq!(outcome(|lp, done| flow::parallel(lp, 0..200, usize::MAX, write, done)).unwrap().len(), 200);
    assert!(std::fs::read(file.path()).unwrap() == [1; 200 * 5000]);
}

#[test]
fn an_operation_keeps_its_buffer_and_descriptor_when_every_handle_is_dropped() {
    write_blocks(Faults::default());
}

#[test]
fn after_failed_submits_each_operation_still_completes_once() {
    write_blocks(Faults { failed_submit: 0.9, ..Faults::default() });
}

#[test]
fn more_operations_than_both_queues_hold_all_complete() {
    write_blocks(Faults { tiny: true, ..Faults::default() });
}

#[test]
fn after_the_completions_have_overflowed_another_thread_can_still_wake_the_loop() {
    faults::inject(Faults { tiny: true, ..Faults::default() });
    let (served, wires) = (std::sync::Arc::new(std::sync::Barrier::new(2)), 50);
    let (sender, started) = std::sync::mpsc::channel();
    let met = served.clone();
    std::thread::spawn(move || {
        let (address, remote): (_, ringloop::Remote) = started.recv().unwrap();
        let mut wires = Vec::from_iter((0..wires).map(|_| crate::support::Wire::connect(address)));
        for _ in 0..20 {
            // While the loop is held, a request arrives on each connection, and then a message.
            let held = met.clone();
            remote.post(move |_| _ = [held.wait(), held.wait()]).unwrap();
            met.wait();
            wires.iter_mut().for_each(|wire| _ = wire.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n"));
            met.wait();
            remote.post(|_| ()).unwrap();
            wires.iter_mut().for_each(|wire| _ = wire.reply().ok());
        }
        remote.post(Loop::stop).unwrap();
    });
    ringloop::run(|lp| {
        let server = ringloop::http::create_server(|lp, _, response| response.send(lp, ()));
        sender.send((server.listen(lp, "127.0.0.1:0").unwrap().tcp().unwrap(), lp.remote())).unwrap();
        lp.set_timeout(PATIENCE, |_| panic!("the loop slept through a message"));
    })
    .unwrap();
}

#[test]
fn a_close_in_mid_send_gives_the_peer_only_true_bytes() {
    faults::inject(Faults { slow_cancel: 1.0, late: 0.5, ..Faults::default() });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let peer = std::thread::spawn(move || {
        let mut received = Vec::new();
        let ended = listener.accept().unwrap().0.read_to_end(&mut received);
        assert!(ended.is_err() && !received.is_empty() && !received.contains(&0));
    });
    let bytes = canary(256 << 20);
    let cut = outcome(|lp, done| {
        net::connect(lp, &address, PATIENCE, |lp, stream| {
            let pipe = ringloop::stream::Reader::from(bytes).pipe(lp, stream.unwrap().split().1, done);
            lp.set_timeout(Duration::from_millis(2), move |lp| {
                _ = lp.set_timeout(Duration::from_millis(2), move |lp| _ = lp.cancel(pipe))
            });
        })
    });
    assert!(cut.is_err() && peer.join().is_ok());
}

/// It changes its user, so it runs itself again in a process of its own.
#[test]
#[ignore = "needs root"]
fn a_ring_does_not_keep_the_privileges_that_its_process_has_dropped() {
    let Some(path) = std::env::var_os("PRIVATE_FILE") else {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let said = again
            .env("PRIVATE_FILE", file.path())
            .args(["--ignored", "ring::a_ring_does_not_keep"])
            .output()
            .unwrap()
            .stdout;
        return assert!(String::from_utf8_lossy(&said).contains("ok. 1 passed"));
    };
    let second = outcome(|lp, done| {
        fs::open(lp, path.clone(), Mode::Read, |lp, first| {
            first.unwrap();
            nix::unistd::setuid(65534.into()).unwrap();
            fs::open(lp, path, Mode::Read, done);
        })
    });
    assert_eq!(second.err().map(|error| error.kind()), Some(std::io::ErrorKind::PermissionDenied));
}
