//! A server that tells a test what its handler sees, over any protocol.

use std::io::ErrorKind;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use ringloop::http::{Limits, Record, Request, Response, Version};
use ringloop::net::Address;
use ringloop::stream::{self, Writer};
use ringloop::{Builder, Bytes, Loop};

use crate::Served;
use crate::support::client::{Connection, Windows};
use crate::support::protocols::Protocol;
use crate::support::{PATIENCE, noise, tls};

/// More than the sockets' buffers hold.
pub static LARGE: LazyLock<Bytes> = LazyLock::new(|| noise(12 << 20, 1).into());

/// The length of the body of `/part`.
pub const PART_BYTES: usize = 128 << 10;

/// What a handler has seen.
#[derive(Debug, PartialEq)]
pub enum Seen {
    /// It has the request, and is waiting.
    Began,
    /// The work that it bound to the response was cancelled.
    Cancelled,
    /// `is_abandoned` has come to hold.
    Abandoned,
    ReadFailed(ErrorKind),
    WriteFailed,
}

/// A [`Record`] that outlives its call.
#[derive(Debug, PartialEq)]
pub struct Logged {
    pub line: String,
    pub version: Version,
    pub status: u16,
    pub body_bytes: u64,
}

pub struct Observed {
    pub served: Served,
    protocol: Protocol,
    seen: mpsc::Receiver<Seen>,
    logged: mpsc::Receiver<Logged>,
}

impl Observed {
    pub fn new(protocol: Protocol) -> Self {
        Self::limited(protocol, |_| ())
    }

    pub fn limited(protocol: Protocol, change: impl FnOnce(&mut Limits)) -> Self {
        let mut limits = Limits::default();
        change(&mut limits);
        let (tell, seen) = mpsc::channel();
        let tell: Tell = Arc::new(move |event| _ = tell.send(event));
        let served = Served::with(Builder::new().stall_threshold(None), limits, |_| {
            move |lp: &mut Loop, request: Request<'_>, response| handle(lp, request, response, tell.clone())
        });
        speak(&served, protocol);
        let (log, logged) = mpsc::channel();
        served.on_loop(|_, server| server.on_exchange(move |_, record| _ = log.send(copy(record))));
        Self { served, protocol, seen, logged }
    }

    #[track_caller]
    pub fn connect(&self) -> Connection {
        self.connect_with(Windows::Default)
    }

    #[track_caller]
    pub fn connect_with(&self, windows: Windows) -> Connection {
        Connection::open(self.protocol, self.served.address, windows).unwrap()
    }

    #[track_caller]
    pub fn seen(&self) -> Seen {
        self.seen.recv_timeout(PATIENCE).expect("the handler saw nothing")
    }

    #[track_caller]
    pub fn logged(&self) -> Logged {
        self.logged.recv_timeout(PATIENCE).expect("no exchange ended")
    }

    pub fn connections(&self) -> usize {
        self.served.on_loop(|_, server| server.connections())
    }

    pub fn set_limits(&self, limits: Limits) {
        self.served.on_loop(move |_, server| server.set_limits(limits));
    }
}

/// Gives `served` TLS, if `protocol` has it.
pub fn speak(served: &Served, protocol: Protocol) {
    if protocol.is_secure() {
        let address = Address::Tcp(served.address);
        served.on_loop(move |_, server| server.set_tls(&address, Some(tls::acceptor())));
    }
}

fn copy(record: &Record<'_>) -> Logged {
    let texts = [record.method, record.authority, record.target, record.referer, record.user_agent];
    Logged {
        line: String::from_utf8(texts.join(&b' ')).unwrap().trim_end().into(),
        version: record.version,
        status: record.status,
        body_bytes: record.body_bytes,
    }
}

type Tell = Arc<dyn Fn(Seen) + Send + Sync>;

fn handle(lp: &mut Loop, request: Request<'_>, response: Response, tell: Tell) {
    match request.path() {
        "/large" => response.send(lp, LARGE.clone()),
        "/part" => response.send(lp, LARGE.slice(..PART_BYTES)),
        "/echo" => response.send(lp, request.body()),
        "/collect" => collect(lp, request, response, tell),
        "/work" => work(lp, request, response, tell),
        "/poll" => poll(lp, request, response, tell),
        "/endless" => {
            let writer = response.stream(lp);
            write_endlessly(lp, writer, tell);
        }
        "/tunnel" => {
            let (writer, output) = stream::channel();
            let unread = response.switch_protocols(lp, "test", output);
            lp.insert((writer, unread));
        }
        "/pause" => pause(lp, request, response),
        path => response.send(lp, path.to_owned()),
    }
}

fn collect(lp: &mut Loop, request: Request<'_>, response: Response, tell: Tell) {
    tell(Seen::Began);
    request.body().collect(lp, 1 << 20, move |lp, body| match body {
        Ok(body) => response.send(lp, body),
        Err(error) => {
            tell(Seen::ReadFailed(error.kind()));
            response.send_failure(lp, &error);
        }
    });
}

/// Holds the body unread, and waits for something that only a cancel ends.
fn work(lp: &mut Loop, request: Request<'_>, response: Response, tell: Tell) {
    tell(Seen::Began);
    let (writer, silent) = stream::channel();
    let work = silent.collect(lp, 1, move |_, result| {
        assert!(result.is_err_and(|error| ringloop::is_cancelled(&error)));
        tell(Seen::Cancelled);
    });
    response.cancel_if_abandoned(lp, work);
    lp.insert((writer, request.body(), response));
}

/// Holds the body unread, and asks `is_abandoned` again and again.
fn poll(lp: &mut Loop, request: Request<'_>, response: Response, tell: Tell) {
    tell(Seen::Began);
    lp.insert(request.body());
    lp.set_interval(Duration::from_millis(5), move |lp, timer| {
        if response.is_abandoned() {
            tell(Seen::Abandoned);
            lp.clear_timer(timer);
        }
    });
}

fn write_endlessly(lp: &mut Loop, writer: Writer, tell: Tell) {
    writer.write(lp, LARGE.slice(..PART_BYTES), move |lp, writer| match writer {
        Ok(writer) => write_endlessly(lp, writer, tell),
        Err(_) => tell(Seen::WriteFailed),
    });
}

/// Sends a body with a pause in it, of as many milliseconds as the query says.
fn pause(lp: &mut Loop, request: Request<'_>, response: Response) {
    let pause = Duration::from_millis(request.query_string().unwrap().parse().unwrap());
    response.stream(lp).write(lp, "before, ", move |lp, writer| {
        lp.set_timeout(pause, |lp| {
            stream::Reader::from("after").pipe(lp, writer.unwrap(), |_, _| ());
        });
    });
}
