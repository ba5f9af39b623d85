//! Everything at once, for `SOAK_SECONDS` (20 by default): each protocol and handler, clients that reset,
//! reloads, and files that change. Every body names its seed, and so proves itself.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::support::protocols::Protocol;
use crate::support::{Wire, eventually, request};
use crate::{Daemon, Home, SITE, certificates, proxy};

const NAMES: u64 = 40;

fn content(seed: u64) -> Vec<u8> {
    let size =
        [100, 3000, 70_000, 400_000][seed as usize % 4] + if seed.is_multiple_of(251) { 9 << 20 } else { 0 };
    // Text, so that it is compressed.
    format!("{seed:020}{}", blake3::hash(&seed.to_le_bytes()).to_hex().repeat(size / 64)).into()
}

#[track_caller]
fn verify(body: &[u8]) {
    let seed = str::from_utf8(&body[..20]).unwrap().parse().unwrap();
    assert_eq!(blake3::hash(body), blake3::hash(&content(seed)));
}

fn config(upstream: &str, tunnel: SocketAddr, version: u64) -> String {
    let routes = format!(
        "{SITE}spa = true\nlist = true\nheaders.Version = \"{version}\"\n{}[site.route.\"/own\"]\nproxy = \"unix:own.sock\"\nstrip_prefix = true\n\
         [site.route.\"/tunnel\"]\nproxy = \"http://{tunnel}\"\n[site.route.\"/old\"]\nredirect = \"/\"\n\
         [site.route.\"/s\"]\nstore = \"store\"\nwrite.tokens_file = \"tokens\"\nmax_size = \"20 MB\"\nevict = true\n",
        proxy::route(upstream)
    );
    let secure = certificates::secured(&routes.replace("127.0.0.1:0", "127.0.0.2:0"), "site");
    let inner = SITE.replace("127.0.0.1:0", "unix:own.sock");
    format!(
        "cache_size = \"8 MiB\"\naccess_log = \"/dev/null\"\nmetrics = \"127.0.0.3:0\"\n{routes}{secure}{inner}"
    )
}

fn visit(addresses: &[SocketAddr], dice: &mut Rng) {
    let protocol = dice.choice([Protocol::Plain, Protocol::Tls, Protocol::H2Plain, Protocol::H2Tls]).unwrap();
    let (address, name, body) =
        (addresses[usize::from(protocol.is_secure())], dice.u64(..NAMES), content(dice.u64(..)));
    let send = |method, prefix, headers: &[&str], body: &[u8]| {
        protocol.send(address, method, &format!("{prefix}/{name}.txt"), headers, body).unwrap()
    };
    match dice.u8(..11) {
        0 | 1 => verify(send("GET", "", &[], &[]).ok().as_bytes()),
        2 => match send("GET", "", &["accept-encoding: zstd"], &[]) {
            reply if reply.header("Content-Encoding") == "zstd" => {
                verify(&zstd::decode_all(&reply.body[..]).unwrap())
            }
            reply => verify(&reply.body),
        },
        3 => verify(&send("GET", "/own", &[], &[]).body),
        4 => assert!(send("POST", "/api", &[], &body).body == body),
        5 => std::assert_matches!(
            send("PUT", "/s", &["authorization: Bearer token"], &body).status,
            201 | 204 | 507
        ),
        6 => Some(send("GET", "/s", &["authorization: Bearer token"], &[]))
            .filter(|reply| reply.status != 404)
            .iter()
            .for_each(|reply| verify(&reply.body)),
        7 => assert_eq!(
            [
                send("GET", "/old", &[], &[]).status,
                send("GET", "", &["range: bytes=1-9"], &[]).status,
                send("GET", "/?", &[], &[]).status
            ],
            [301, 206, 200]
        ),
        8 => {
            let (mut wire, mut echoed) = (Wire::connect(addresses[0]), vec![0; body.len().min(70_000)]);
            assert_eq!(
                wire.send(request("GET", "/tunnel", &["Connection: Upgrade", "Upgrade: echo"])).head().status,
                101
            );
            wire.send(&body[..echoed.len()]).0.read_exact(&mut echoed).unwrap();
            assert!(body.starts_with(&echoed));
        }
        _ => {
            let (method, prefix) =
                dice.choice([("GET", ""), ("GET", "/own"), ("PUT", "/s"), ("POST", "/api")]).unwrap();
            let length = format!("Content-Length: {}", if method == "GET" { 0 } else { body.len() });
            let head =
                request(method, &format!("{prefix}/{name}.txt"), &["Authorization: Bearer token", &length]);
            let mut wire = Wire::connect(address);
            let _refused = wire
                .send(head)
                .0
                .get_mut()
                .write_all(&body[..if method == "GET" { 0 } else { body.len() / 2 }]);
            std::thread::sleep(Duration::from_micros(dice.u64(..2000)));
            socket2::SockRef::from(wire.0.get_ref())
                .set_linger(dice.bool().then_some(Duration::ZERO))
                .unwrap();
        }
    }
}

fn echoing_tunnel() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, echo) = (listener.local_addr().unwrap(), |mut wire: Wire| {
        proxy::head(&mut wire);
        let mut back = wire
            .send("HTTP/1.1 101 \r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
            .0
            .get_ref()
            .try_clone()?;
        std::io::copy(&mut wire.0, &mut back)
    });
    std::thread::spawn(move || {
        listener
            .incoming()
            .for_each(|stream| _ = std::thread::spawn(move || echo(Wire(std::io::BufReader::new(stream?)))))
    });
    address
}

/// Gives the number of visits.
fn churn(home: &Home, daemon: &Daemon, time: Duration, config: &(impl Fn(u64) -> String + Sync)) -> usize {
    let (began, addresses) = (Instant::now(), &daemon.addresses);
    let rounds = move || (0u64..).take_while(move |_| began.elapsed() < time);
    std::thread::scope(|scope| {
        let clients = [1, 2, 3, 4].map(|seed| {
            scope.spawn(move || {
                let mut dice = Rng::with_seed(seed);
                rounds().map(|_| visit(addresses, &mut dice)).count()
            })
        });
        for round in rounds() {
            std::fs::rename(
                home.write("next", content(round)),
                home.path(format!("www/{}.txt", round * 7 % NAMES)),
            )
            .unwrap();
            std::thread::sleep(Duration::from_millis(10));
            if round % 50 == 0 {
                home.configure(&config(round));
                home.ringloop("reload", &[]).unwrap();
            }
        }
        clients.map(|client| client.join().unwrap()).iter().sum()
    })
}

#[test]
#[ignore = "takes 45 seconds"]
fn every_body_is_right_and_nothing_piles_up() {
    let time =
        Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(20, |seconds| seconds.parse().unwrap()));
    let (home, upstream, tunnel) = (Home::new(), proxy::Upstream::new().echo("a"), echoing_tunnel());
    (0..NAMES).for_each(|name| _ = home.put(format!("{name}.txt"), content(name)));
    home.write("store/.keep", "");
    home.write("tokens", "token");
    let config = |version| config(&upstream, tunnel, version);
    let daemon = home.start(&config(0));
    let (descriptors, memory_kib) = (daemon.process.descriptors(), || daemon.process.memory_kib("RssAnon"));
    let first_kib = memory_kib();
    // The first part fills the cache and the pools.
    let [warm_kib, last_kib] = [time / 4, time * 3 / 4].map(|time| {
        let (visits, busy_kib) = (churn(&home, &daemon, time, &config), memory_kib());
        // By then idle threads have ended, and freed memory has been given back.
        std::thread::sleep(Duration::from_secs(12));
        eventually(|| daemon.process.descriptors() <= descriptors);
        println!("{visits} visits: {busy_kib} KiB at their end, and {} KiB at rest", memory_kib());
        memory_kib()
    });
    println!("at the start: {descriptors} descriptors and {first_kib} KiB");
    // glibc keeps up to 2 MiB at the end of each of its arenas.
    assert!(last_kib < warm_kib + (16 << 10));
    let said = daemon.stop();
    assert!(
        !said.contains("ERROR"),
        "{:#?}",
        Vec::from_iter(said.lines().filter(|line| line.contains("ERROR")).take(10))
    );
}
