//! Upstreams and clients that fail, leave or move.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::time::{Duration, Instant};

use super::{OK, Upstream, dead, head, relayed, route};
use crate::support::{eventually, noise, request};
use crate::{Home, SITE};

#[test]
fn a_client_that_leaves_cancels_its_request_and_blames_nobody() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&(route(&upstream.url()) + "buffer = false"));
    for headers in [&[][..], &["Transfer-Encoding: chunked"]] {
        let (client, mut server) = relayed(&daemon, &upstream, "POST", headers);
        drop(client);
        assert!(server.ends_cleanly(), "not even the end of a body comes");
    }
    let mut client = daemon.wire();
    client.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x0b\x01\x05\0\0\0\x01\x82\x86\x04\x04/api\x01\x01a");
    let mut server = upstream.accept();
    head(&mut server);
    client.send(b"\0\0\x04\x03\0\0\0\0\x01\0\0\0\x08");
    assert!(server.ends_cleanly(), "and so does a reset of its stream");
    drop(client);
    assert!(!daemon.stop().contains("upstream"));
}

#[test]
fn only_a_safe_request_is_sent_again_when_a_kept_connection_closes() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
    for method in ["GET", "POST"] {
        server.send(OK);
        assert_eq!(client.reply().ok(), "ok");
        client.send(request(method, "/api", &[]));
        head(&mut server);
        server.0.get_ref().shutdown(Shutdown::Both).unwrap();
        if method == "GET" {
            server = upstream.accept();
            head(&mut server);
        }
    }
    assert_eq!(client.reply().status, 502);
}

#[test]
fn a_kept_connection_retires_before_node_would_close_it() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    let (_client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
    server.send(OK).0.get_ref().set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert!(server.ends_cleanly());
}

#[test]
fn a_dead_slow_or_garbled_upstream_is_named_in_the_log() {
    let (home, upstream, (_socket, dead)) = (Home::new(), Upstream::new(), dead());
    let mut daemon = home.serve(&format!(
        "{}upstream_timeout = \"300ms\"\n[site.route.\"/dead\"]\nproxy = {dead}",
        route(&upstream.url())
    ));
    assert_eq!(daemon.get("/dead?secret").status, 502);
    let line = daemon.process.says(dead.trim_matches('"'));
    assert!(line.contains("refused") && !line.contains("secret"), "{line}");
    let ambiguous = "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n";
    for (answer, status, cause) in
        [("", 504, "timed out"), ("SSH-2.0\r\n\r\n", 502, "invalid"), (ambiguous, 502, "invalid")]
    {
        let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &[]);
        server.send(answer);
        assert_eq!(client.reply().status, status);
        assert!(daemon.process.says(&upstream.address().to_string()).contains(cause));
    }
}

#[test]
fn upstreams_share_the_load_and_a_dead_one_is_skipped_until_it_is_back() {
    let (home, (socket, dead)) = (Home::new(), dead());
    let daemon = home.serve(&route(&format!(
        "[{}, {dead}, {}]",
        Upstream::new().echo("a"),
        Upstream::new().echo("c")
    )));
    let (mut client, began) = (daemon.wire(), Instant::now());
    let names = String::from_iter((0..30).map(|round| {
        let body = noise(100_000 * (round % 2), 1);
        let reply = client.post("/api", "a/b", &body);
        assert!(reply.status == 200 && reply.body == body);
        reply.header("Name")
    }));
    assert_eq!(names, "ac".repeat(15));
    let most_trials = 1 + began.elapsed().as_secs() as usize;
    socket.listen(16).unwrap();
    Upstream(socket.into()).echo("b");
    eventually(|| client.get("/api", &[]).header("Name") == "b");
    let said = daemon.stop();
    assert!(said.matches("failed").count() <= most_trials && said.contains("answers again"), "{said}");
}

#[test]
fn a_stalled_handshake_gives_way_to_the_next_upstream_with_the_body() {
    let (home, silent) = (Home::new(), Upstream::new());
    let upstreams = format!("[{}, {}]", silent.url().replace("http", "https"), Upstream::new().echo("b"));
    let daemon = home.serve(&(route(&upstreams) + "upstream_timeout = \"500ms\""));
    assert!(daemon.wire().post("/api", "a/b", noise(100_000, 1)).body == noise(100_000, 1));
}

#[test]
fn an_answer_that_comes_with_a_reset_in_mid_upload_is_passed_on() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.serve(&route(&upstream.url()));
    for _ in 0..20 {
        let (mut client, mut server) = relayed(&daemon, &upstream, "PUT", &["Content-Length: 1000000000"]);
        let mut sender = client.0.get_ref().try_clone().unwrap();
        std::thread::spawn(move || (0..300).try_for_each(|_| sender.write_all(&[0; 65_536])));
        server.0.read_exact(&mut vec![0; 1 << 20]).unwrap();
        server.send("HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n");
        drop(server);
        assert_eq!(client.head().status, 413);
    }
}

#[test]
fn a_tunnel_that_its_client_has_left_ends_though_the_upstream_keeps_it() {
    let (home, upstream) = (Home::new(), Upstream::new());
    let daemon = home.start(&format!("limits.send_timeout = \"200ms\"\n{SITE}{}", route(&upstream.url())));
    let (mut client, mut server) = relayed(&daemon, &upstream, "GET", &["Connection: Upgrade", "Upgrade: a"]);
    server.send("HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n");
    client.head();
    drop(client);
    eventually(|| home.status()["connections"] == 0);
}

#[test]
fn a_proxy_that_leads_to_itself_stops() {
    let home = Home::new();
    let daemon = home.serve("");
    home.configure(&format!("{SITE}{}", route(&format!("\"{}\"", daemon.url("")))));
    home.ringloop("reload", &[]).unwrap();
    assert_eq!(
        [daemon.get("/api").status, daemon.send("OPTIONS", "/api", &["Max-Forwards: 2"]).status],
        [508, 204]
    );
}

#[test]
#[ignore = "needs root, for a private /etc/hosts"]
fn a_name_is_looked_up_again_while_its_connection_is_busy() {
    let (home, old) = (Home::new(), Upstream::new());
    let port = old.address().port();
    old.echo("old");
    Upstream(TcpListener::bind(("127.0.0.2", port)).unwrap()).echo("new");
    let hosts = home.write("hosts", "127.0.0.1 app.test\n");
    let bind = format!("mount --bind {hosts:?} /etc/hosts && exec \"$0\" \"$@\"");
    let config = format!("{SITE}{}", route(&format!("\"http://app.test:{port}\"")));
    let daemon = home.start_under(&["unshare", "--mount", "sh", "-c", &bind], &config);
    let mut client = daemon.wire();
    assert_eq!(client.get("/api", &[]).header("Name"), "old");
    home.write("hosts", "127.0.0.2 app.test\n");
    eventually(|| client.get("/api", &[]).header("Name") == "new");
}
