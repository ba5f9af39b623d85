//! Programs under injected faults. This counts the process's descriptors, so it is a program of its own.
//!
//! `FAULT_SEEDS=0..10000` chooses the seeds; the first 60 are the default.

#![expect(clippy::disallowed_methods, reason = "tests block")]

mod support;

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use ringloop::faults::{self, Faults};
use ringloop::handlers::proxy::{Options, Proxy};
use ringloop::http::{self, Client, Server};
use ringloop::net::tls::{Acceptor, Connector};
use ringloop::net::{self, Listener};
use ringloop::stream::Reader;
use ringloop::{Backend, Builder, Bytes, Done, Loop, OpId, fs};
use support::client::{Connection, Windows};
use support::protocols::Protocol;
use support::{PATIENCE, eventually, site};

static NOISE: LazyLock<Bytes> = LazyLock::new(|| support::noise(400_000, 1).into());

/// What a run's transfers have in common.
struct Stage {
    plain: SocketAddr,
    secure: SocketAddr,
    proxied: SocketAddr,
    site: SocketAddr,
    secure_site: SocketAddr,
    echo: String,
    client: Client,
    directory: PathBuf,
    /// What each file of the site must hold. Its name is its index.
    contents: Rc<RefCell<Vec<Bytes>>>,
}

impl Stage {
    /// The path of a URL for a new file of the site.
    fn name(&self, bytes: &Bytes) -> String {
        let mut contents = self.contents.borrow_mut();
        contents.push(bytes.clone());
        format!("/{}", contents.len() - 1)
    }

    /// As [`Self::name`], and writes the file.
    fn publish(&self, bytes: &Bytes) -> String {
        let name = self.name(bytes);
        std::fs::write(self.directory.join(format!("site{name}")), bytes).unwrap();
        name
    }
}

/// Sends `steps`, each a method, a target and a body, over HTTP/2 from another thread. The result is the
/// body of the last response.
fn over_h2<const STEPS: usize>(
    lp: &mut Loop,
    protocol: Protocol,
    address: SocketAddr,
    steps: [(&'static str, String, Bytes); STEPS],
    done: Done<io::Result<Bytes>>,
) -> Option<OpId> {
    let visit = move || {
        let connection = Connection::open(protocol, address, Windows::Default)?;
        steps.iter().try_fold(Bytes::new(), |_, (method, target, body)| {
            let reply = connection.send(method, target, &[], body)?;
            (reply.status < 300).ok_or_else(|| io::Error::other(format!("status {}", reply.status)))?;
            Ok(reply.body.into())
        })
    };
    lp.offload(visit, |lp, result| done(lp, result.expect("the client found the server at fault")));
    None
}

/// Each sends `bytes` somewhere and gets them back.
type Transfer = fn(&mut Loop, &Stage, Bytes, Done<io::Result<Bytes>>) -> Option<OpId>;

const TRANSFERS: [Transfer; 16] = [
    |lp, stage, bytes, done| {
        Some(stage.client.put(format!("http://{}/", stage.plain)).body(bytes).fetch(lp, done))
    },
    |lp, stage, bytes, done| {
        Some(
            stage.client.post(format!("https://{}/", stage.secure)).body(Reader::from(bytes)).fetch(lp, done),
        )
    },
    |lp, stage, bytes, done| {
        Some(stage.client.put(format!("http://{}/", stage.proxied)).body(bytes).fetch(lp, done))
    },
    |lp, stage, bytes, done| {
        let request = stage.client.get(format!("http://{}/", stage.proxied)).upgrade("echo");
        Some(request.send(
            lp,
            |lp, response| match response.map(|response| (response.body, response.tunnel)) {
                Ok((reader, Some(writer))) => round_trip(lp, bytes, (reader, writer), done),
                other => done(lp, Err(other.err().unwrap_or(io::Error::other("it did not switch")))),
            },
        ))
    },
    |lp, stage, bytes, done| {
        Some(net::connect(lp, &stage.echo, PATIENCE, |lp, stream| match stream {
            Ok(stream) => round_trip(lp, bytes, stream.split(), done),
            Err(error) => done(lp, Err(error)),
        }))
    },
    |lp, stage, bytes, done| {
        let path = stage.directory.join(format!("{:p}", bytes.as_ptr()));
        let read = |lp: &mut Loop, file: io::Result<fs::File>| match file {
            Ok(file) => _ = file.into_reader().collect(lp, usize::MAX, done),
            Err(error) => done(lp, Err(error)),
        };
        fs::save(lp, path.clone(), bytes, |lp, saved| match saved {
            Ok(_) => _ = fs::open(lp, path, fs::Mode::Read, read),
            Err(error) => read(lp, Err(error)),
        });
        None
    },
    |lp, stage, bytes, done| over_h2(lp, Protocol::H2Plain, stage.plain, [("PUT", "/".into(), bytes)], done),
    |lp, stage, bytes, done| over_h2(lp, Protocol::H2Tls, stage.secure, [("PUT", "/".into(), bytes)], done),
    |lp, stage, bytes, done| {
        over_h2(lp, Protocol::H2Plain, stage.proxied, [("PUT", "/".into(), bytes)], done)
    },
    // A body of unknown length, which the proxy gathers.
    |lp, stage, bytes, done| {
        let (writer, body) = ringloop::stream::channel();
        Reader::from(bytes).pipe(lp, writer, |_, _| ());
        Some(stage.client.put(format!("http://{}/", stage.proxied)).body(body).fetch(lp, done))
    },
    |lp, stage, bytes, done| {
        Some(stage.client.get(format!("http://{}{}", stage.site, stage.publish(&bytes))).fetch(lp, done))
    },
    |lp, stage, bytes, done| {
        let url = format!("https://{}{}", stage.secure_site, stage.publish(&bytes));
        Some(stage.client.get(url).fetch(lp, done))
    },
    |lp, stage, bytes, done| {
        over_h2(lp, Protocol::H2Plain, stage.site, [("GET", stage.publish(&bytes), Bytes::new())], done)
    },
    |lp, stage, bytes, done| {
        let get = ("GET", stage.publish(&bytes), Bytes::new());
        over_h2(lp, Protocol::H2Tls, stage.secure_site, [get.clone(), get], done)
    },
    |lp, stage, bytes, done| {
        let url = format!("http://{}{}?store", stage.site, stage.name(&bytes));
        let download = stage.client.get(&url);
        Some(stage.client.put(&url).body(bytes).fetch(lp, |lp, stored| match stored {
            Ok(_) => _ = download.fetch(lp, done),
            Err(error) => done(lp, Err(error)),
        }))
    },
    |lp, stage, bytes, done| {
        let target = stage.name(&bytes) + "?store";
        let steps = [("PUT", target.clone(), bytes), ("GET", target, Bytes::new())];
        over_h2(lp, Protocol::H2Tls, stage.secure_site, steps, done)
    },
];

/// In each run.
const TRANSFER_COUNT: usize = TRANSFERS.len() * 3 / 2;

/// A bare stream has no framing, so a peer's failure can look like an early end.
fn round_trip(
    lp: &mut Loop,
    bytes: Bytes,
    (reader, writer): (Reader, ringloop::stream::Writer),
    done: Done<io::Result<Bytes>>,
) {
    Reader::from(bytes.clone()).pipe(lp, writer, |_, _| ());
    reader.collect(lp, usize::MAX, move |lp, echoed| match echoed {
        Ok(echoed) if echoed.len() < bytes.len() && bytes.starts_with(&echoed) => {
            done(lp, Err(io::ErrorKind::UnexpectedEof.into()))
        }
        echoed => done(lp, echoed),
    });
}

fn echo_server() -> Server {
    http::create_server(|lp, request, response| {
        if request.upgrade().is_none() {
            return response.send(lp, request.body());
        }
        let (writer, output) = ringloop::stream::channel();
        response.switch_protocols(lp, "echo", output).map(|input| input.pipe(lp, writer, |_, _| ()));
    })
}

/// Runs the transfers, and gives how many succeeded. The loop must then end by itself.
fn run(seed: u64, directory: &Path, (acceptor, connector): &(Acceptor, Connector)) -> usize {
    let mut dice = Rng::with_seed(seed);
    let [short, late, slow_cancel, failed_submit] = [(); 4].map(|()| dice.f64() * 0.6);
    // Without errors and cancels, the other faults must go unnoticed.
    let (is_harsh, tiny) = (dice.bool(), dice.bool());
    faults::inject(Faults {
        seed,
        short,
        late,
        slow_cancel,
        failed_submit,
        tiny,
        error: if is_harsh { dice.f64() * 0.03 } else { 0.0 },
    });
    let (pending, successes) = (Rc::new(Cell::new(TRANSFER_COUNT)), Rc::new(Cell::new(0)));
    let root = directory.join("site");
    std::fs::create_dir(&root).unwrap();
    let contents = Rc::default();
    let main = |lp: &mut Loop| {
        let listen = |lp: &mut Loop, server: &Server, acceptor: Option<&Acceptor>| {
            let address = server.listen(lp, "127.0.0.1:0").unwrap();
            server.set_tls(&address, acceptor.cloned());
            address.tcp().unwrap()
        };
        // Without a cache, every file is streamed from the disk.
        let site = site::files_and_store(lp, &root, if dice.bool() { 64 << 20 } else { 0 });
        let (origin, echo) = (echo_server(), Listener::bind(([127, 0, 0, 1], 0).into()).unwrap());
        let plain = listen(lp, &origin, None);
        let proxy = Proxy::new(Options::new(vec![format!("http://{plain}").parse().unwrap()]));
        let front = http::create_server(move |lp, request, response| proxy.forward(lp, request, response));
        let stage = Stage {
            plain,
            secure: listen(lp, &origin, Some(acceptor)),
            proxied: listen(lp, &front, None),
            site: listen(lp, &site, None),
            secure_site: listen(lp, &site, Some(acceptor)),
            contents: Rc::clone(&contents),
            echo: echo.address().to_string(),
            client: Client::with_tls(connector.clone()),
            directory: directory.into(),
        };
        let echoing = echo.accept(lp, |lp, stream| {
            let (reader, writer) = stream.split();
            reader.pipe(lp, writer, |_, _| ());
        });
        let (echoing, servers, stage) =
            (echoing.unwrap(), Rc::new(RefCell::new(vec![origin, front, site])), Rc::new(stage));
        let watchdog = lp.set_timeout(PATIENCE, move |lp| panic!("seed {seed} hangs, with {:?}", lp.stats()));
        lp.unref_timer(watchdog);
        for (number, transfer) in
            TRANSFERS.iter().cycle().skip(seed as usize % TRANSFERS.len()).take(TRANSFER_COUNT).enumerate()
        {
            let bytes = NOISE.slice(number..number + (dice.usize(..399_000) >> dice.u8(..16)));
            let (pending, successes, servers, expected) =
                (Rc::clone(&pending), Rc::clone(&successes), Rc::clone(&servers), bytes.clone());
            let done = move |lp: &mut Loop, result: io::Result<Bytes>| {
                match &result {
                    Ok(bytes) => {
                        assert!(*bytes == expected, "seed {seed}: transfer {number} gave other bytes")
                    }
                    Err(error) => assert!(is_harsh, "seed {seed}: transfer {number} failed: {error}"),
                }
                successes.update(|count| count + usize::from(result.is_ok()));
                pending.update(|count| count - 1);
                if pending.get() == 0 {
                    servers.take().iter().for_each(|server| server.close(lp, Duration::ZERO, |_| ()));
                    lp.cancel(echoing);
                }
            };
            let (stage, delay) =
                (Rc::clone(&stage), Duration::from_millis(dice.u64(..3) * number as u64 / 2));
            let cancel_after = (is_harsh && dice.u8(..4) == 0).then(|| Duration::from_millis(dice.u64(..3)));
            lp.set_timeout(delay, move |lp| {
                if let Some((op, delay)) = transfer(lp, &stage, bytes, Box::new(done)).zip(cancel_after) {
                    lp.set_timeout(delay, move |lp| _ = lp.cancel(op));
                }
            });
        }
    };
    Builder::new()
        .backend(if seed % 4 == 3 { Backend::Epoll } else { Backend::Auto })
        .stall_threshold(None)
        .run(main)
        .unwrap();
    assert_eq!(pending.get(), 0, "seed {seed}: a callback never ran");
    for (name, bytes) in contents.borrow().iter().enumerate() {
        let stored = std::fs::read(root.join(name.to_string()));
        assert!(stored.ok().is_none_or(|stored| stored == *bytes), "seed {seed}: file {name} is damaged");
    }
    eventually(|| site::drafts(&root) == 0);
    successes.get()
}

#[test]
fn each_callback_runs_once_with_the_right_bytes_or_an_error_and_nothing_is_left() {
    let seeds = std::env::var("FAULT_SEEDS").unwrap_or("0..60".into());
    let (first, end) =
        seeds.split_once("..").map(|(first, end)| (first.parse().unwrap(), end.parse().unwrap())).unwrap();
    let tls = (support::tls::acceptor(), support::tls::connector());
    let (baseline, mut successes) = (support::descriptors(std::process::id()), 0);
    for seed in first..end {
        let directory = tempfile::tempdir().unwrap();
        successes += run(seed, directory.path(), &tls);
        assert!(
            directory.path().read_dir().unwrap().all(|entry| !entry
                .unwrap()
                .file_name()
                .as_encoded_bytes()
                .starts_with(b"."))
        );
        eventually(|| support::descriptors(std::process::id()) == baseline);
    }
    let total = TRANSFER_COUNT * (first..end).count();
    println!("{successes} of {total} transfers succeeded");
    assert!(end - first < 20 || successes < total, "no fault struck");
}
