use std::io::BufReader;

use crate::support::protocols::Protocol;
use crate::support::tls::{self, Pair};
use crate::support::{Wire, eventually, socket};
use crate::{Daemon, Home, SITE};

pub fn install(home: &Home, name: &str, pair: &Pair) {
    home.write(format!("{name}.cert"), pair.certificate.pem());
    home.write(format!("{name}.key"), pair.key.serialize_pem());
}

pub fn secured(site: &str, name: &str) -> String {
    site.replace(
        "[[site]]\n",
        &format!("[[site]]\ntls = {{ cert = \"{name}.cert\", key = \"{name}.key\" }}\n"),
    )
}

fn presents(daemon: &Daemon, name: &str, pair: &Pair) -> bool {
    let stream =
        tls::connect(&tls::client(rustls::ALL_VERSIONS, "h2"), name, socket(daemon.addresses[0])).unwrap();
    stream.conn.peer_certificates().unwrap()[0] == *pair.certificate.der()
}

#[test]
fn the_name_chooses_the_certificate_and_check_and_status_show_them() {
    let (home, exact, wild) =
        (Home::new(), tls::pair(&["a.example.com", "other.test"]), tls::pair(&["*.example.com"]));
    install(&home, "exact", &exact);
    install(&home, "wild", &wild);
    let site =
        |host, name| secured(&SITE.replace("[site.route", &format!("hosts = \"{host}\"\n[site.route")), name);
    let daemon = home.start(&(site("a.example.com", "exact") + &site("*.example.com", "wild")));
    assert!(
        presents(&daemon, "A.example.com", &exact)
            && presents(&daemon, "b.example.com", &wild)
            && presents(&daemon, "other.test", &exact)
    );
    for action in ["check", "status"] {
        assert!(
            home.ringloop(action, &[])
                .unwrap()
                .contains("is for a.example.com, other.test; it expires on 2999-01-02")
        );
    }
}

#[test]
fn a_renewal_by_swapped_links_is_taken_up_once_both_halves_match() {
    let (home, old, new) = (Home::new(), tls::pair(&["localhost"]), tls::pair(&["localhost"]));
    install(&home, "1", &old);
    install(&home, "2", &new);
    ["cert", "key"].iter().for_each(|half| home.link(&format!("live.{half}"), format!("1.{half}")));
    let mut daemon = home.start(&secured(SITE, "live"));
    home.link("live.cert", "2.cert");
    assert!(home.ringloop("reload", &[]).unwrap_err().contains("does not match"));
    std::thread::sleep(std::time::Duration::from_millis(1100));
    assert!(presents(&daemon, "localhost", &old));
    daemon.process.says("the old certificate goes on serving");
    home.link("live.key", "2.key");
    eventually(|| presents(&daemon, "localhost", &new));
}

#[test]
fn files_that_hang_stop_no_handshake_and_no_other_renewal() {
    let home = Home::new();
    let names = ["a.test", "b.test", "c.test"];
    let pairs = names.map(|name| tls::pair(&[name]));
    let mut config = String::new();
    for (name, pair) in names.iter().zip(&pairs) {
        install(&home, name, pair);
        config += &secured(&SITE.replace("[site.route", &format!("hosts = \"{name}\"\n[site.route")), name);
    }
    let daemon = home.start_capped(1, &config);
    // Opening a pipe waits for a writer, as it would for a mount that hangs.
    nix::unistd::mkfifo(&home.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    home.link("a.test.cert", "pipe");
    home.link("b.test.cert", "pipe");
    std::thread::sleep(std::time::Duration::from_millis(1100));
    for _ in 0..3 {
        assert!(names.iter().zip(&pairs).all(|(name, pair)| presents(&daemon, name, pair)));
    }
    let renewed = tls::pair(&["c.test"]);
    install(&home, "c.test", &renewed);
    eventually(|| presents(&daemon, "c.test", &renewed));
    assert!(home.ringloop("status", &[]).unwrap().contains("is for a.test"));
    daemon.stop();
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let (home, pair) = (Home::new(), tls::pair(&["localhost"]));
    home.configure(&secured(SITE, "site"));
    let cases = [
        ("key", tls::pair(&["localhost"]).key.serialize_pem(), "site.key does not match"),
        ("key", pair.certificate.pem(), "site.key has no private key"),
        ("cert", "hello".into(), "site.cert has no certificate"),
        ("cert", pair.certificate.pem()[..200].into(), "site.cert is malformed PEM"),
    ];
    for (half, content, words) in cases {
        install(&home, "site", &pair);
        home.write(format!("site.{half}"), content);
        let said = home.ringloop("check", &[]).unwrap_err();
        assert!(said.contains(words), "{said}");
    }
    std::fs::remove_file(home.path("site.cert")).unwrap();
    assert!(home.ringloop("check", &[]).unwrap_err().contains("site.cert: No such file"));
    home.write("site.cert", format!("\u{feff}{}", pair.certificate.pem().replace('\n', "\r\n")));
    home.ringloop("check", &[]).unwrap();
}

#[test]
fn tls_follows_a_proxy_header_and_the_log_has_the_version() {
    let home = Home::over(Protocol::H2Tls);
    let site = SITE.replace("[site.route", "proxy_protocol = true\n[site.route");
    let mut daemon = home.start(&format!(
        "access_log = \"stdout\"\ntrusted_proxies = \"127.0.0.1\"\n{site}{}",
        SITE.replace("127.0.0.1", "127.0.0.2")
    ));
    let mut announced = daemon.wire();
    announced.send("PROXY TCP4 192.0.2.2 127.0.0.1 5000 443\r\n");
    let stream =
        tls::connect(&tls::client(rustls::ALL_VERSIONS, "http/1.1"), "localhost", announced.0.into_inner())
            .unwrap();
    Wire(BufReader::new(stream)).get("/first", &[]);
    assert!(daemon.process.says("/first").starts_with("192.0.2.2 "));
    Protocol::H2Tls.send(daemon.addresses[1], "GET", "/second", &[], &[]).unwrap();
    daemon.process.says("\"GET /second HTTP/2.0\" 404 14");
}
