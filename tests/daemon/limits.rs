//! Each limit, just below and just above.

use crate::support::{Wire, eventually};
use crate::{Home, SITE};

#[test]
fn a_client_past_its_rate_gets_429_on_every_worker_and_others_do_not() {
    let home = Home::new();
    home.put("a", "a");
    let daemon =
        home.start(&format!("trusted_proxies = \"127.0.0.1\"\nlimits.client_rate = \"4/h\"\n{SITE}"));
    let mut wires = [daemon.wire(), daemon.wire()];
    let mut ask =
        |wire: usize, client: &str| wires[wire % 2].get("/a", &[&format!("X-Forwarded-For: {client}")]);
    for client in ["192.0.2.1", "192.0.2.2", "2001:db8::1"] {
        assert_eq!([0, 1, 2, 3, 4].map(|wire| ask(wire, client).status), [200, 200, 200, 200, 429]);
    }
    home.ringloop("reload", &[]).unwrap();
    assert!((800..=900).contains(&ask(0, "2001:db8::2").header("Retry-After").parse::<u32>().unwrap()));

    let home = Home::new();
    let daemon = home.start(&format!("limits.client_rate = \"1/300ms\"\n{SITE}"));
    eventually(|| daemon.get("/").status == 429);
    eventually(|| daemon.get("/").status == 404);
}

#[test]
fn a_client_past_its_connections_gets_429_until_one_closes() {
    let home = Home::new();
    let daemon = home.start(&format!("limits.client_connections = 3\n{SITE}"));
    let mut wires = Vec::from_iter((0..3).map(|_| daemon.wire()));
    wires.iter_mut().for_each(|wire| assert_eq!(wire.get("/", &[]).status, 404));
    let mut extra = daemon.wire();
    assert!(extra.get("/", &[]).status == 429 && extra.ends_cleanly());

    let other = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    other.bind(&std::net::SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
    other.connect(&daemon.addresses[0].into()).unwrap();
    assert_eq!(Wire::<std::net::TcpStream>(std::io::BufReader::new(other.into())).get("/", &[]).status, 404);
    wires.pop();
    eventually(|| daemon.get("/").status == 404);
}
