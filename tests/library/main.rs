//! The library, through its public API, real sockets, real files and the real ring.
#![expect(clippy::disallowed_methods, reason = "tests block")]

mod bodies;
mod client;
mod deadlines;
mod examples;
mod exchanges;
mod files;
mod flow;
mod fs;
mod guard;
mod h2;
mod limits;
mod net;
mod observed;
mod reactor;
mod ring;
mod router;
mod seam;
mod server;
#[path = "../support/mod.rs"]
mod support;
mod tls;

use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread::JoinHandle;

use ringloop::http::{self, Handler, Limits, Server};
use ringloop::{Builder, Done, Key, Loop, Remote};

/// Runs a loop to its end, and returns what `start`'s callback was given, which must not be at once.
#[track_caller]
fn outcome<T: 'static, X>(start: impl FnOnce(&mut Loop, Done<T>) -> X) -> T {
    let (sender, results) = mpsc::channel();
    ringloop::run(|lp| {
        start(lp, Box::new(move |_, result| sender.send(result).unwrap()));
        assert!(results.try_recv().is_err(), "the callback ran inside the call that was given it");
    })
    .unwrap();
    results.try_recv().expect("the loop ended, and the callback had not run")
}

/// A server on a thread of its own, until it is dropped.
struct Served {
    address: SocketAddr,
    remote: Remote,
    server: Key<Server>,
    thread: Option<JoinHandle<()>>,
}

impl Served {
    fn new(handler: impl Handler + Send) -> Self {
        Self::with(Builder::new(), Limits::default(), |_| handler)
    }

    fn with<H: Handler>(
        builder: Builder,
        limits: Limits,
        handler: impl FnOnce(&mut Loop) -> H + Send + 'static,
    ) -> Self {
        let (sender, started) = mpsc::channel();
        let serve = move |lp: &mut Loop| {
            let server = http::create_server(handler(lp));
            server.set_limits(limits);
            let address = server.listen(lp, "127.0.0.1:0").unwrap().tcp().unwrap();
            sender.send((address, lp.remote(), lp.insert(server))).unwrap();
        };
        let thread = Some(std::thread::spawn(move || builder.run(serve).unwrap()));
        let (address, remote, server) = started.recv().unwrap();
        Self { address, remote, server, thread }
    }

    fn on_loop<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Loop, &mut Server) -> T + Send + 'static,
    ) -> T {
        let ((sender, answer), server) = (mpsc::channel(), self.server);
        self.remote.post(move |lp| sender.send(lp.with(server, ask).unwrap()).unwrap()).unwrap();
        answer.recv().unwrap()
    }

    fn wire(&self) -> support::Wire {
        support::Wire::connect(self.address)
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.remote.post(Loop::stop);
        assert!(
            self.thread.take().unwrap().join().is_ok() || std::thread::panicking(),
            "the server panicked"
        );
    }
}
