//! The proxy and the store, with the programs that people use them with.

use std::process::Command;

use crate::store::{self, OPEN};
use crate::support::child::Running;
use crate::support::client::UNSIZED;
use crate::support::noise;
use crate::support::protocols::Protocol;
use crate::{Home, finish};

const BACKEND: &str = "
    const server = require('http').createServer((request, response) => {
        if (request.url == '/app/events') {
            response.writeHead(200, { 'Content-Type': 'text/event-stream' }).flushHeaders();
            server.once('event', text => response.end(`data: ${text}\\n\\n`));
        } else if (request.url == '/app/trailers') {
            response.addTrailers({ Sum: 42 });
            request.pipe(response);
        } else request.pipe(response);
    });
    new (require('ws').Server)({ server }).on('connection', socket => socket.on('message', message => {
        server.emit('event', message.length);
        socket.send(message);
    }));
    server.listen(0, '127.0.0.1', () => console.log(`on http://127.0.0.1:${server.address().port}/`));";

/// Each step can only follow if the last was not held back.
const CLIENT: &str = "
    const assert = require('assert'), url = process.argv[1], bytes = require('crypto').randomBytes(3e6);
    const post = async () => assert.equal(await (await fetch(url, { method: 'POST', body: 'a' })).text(), 'a');
    (async () => {
        const events = await fetch(`${url}/events`), socket = new (require('ws'))(url.replace('http', 'ws'));
        await new Promise(opened => socket.on('open', opened));
        await post();
        await new Promise(later => setTimeout(later, 6500));
        await post();
        socket.send(bytes);
        assert(bytes.equals(await new Promise(echoed => socket.on('message', echoed))));
        assert.equal(await events.text(), 'data: 3000000\\n\\n');
        socket.on('close', code => console.log(`closed with ${code}`)).close(1000);
    })();";

fn node(script: &str) -> Command {
    let mut command = Command::new("node");
    command
        .env("NODE_PATH", "/usr/share/nodejs")
        .env("NODE_TLS_REJECT_UNAUTHORIZED", "0")
        .args(["-e", script]);
    command
}

#[test]
#[ignore = "needs Node, ws and nghttp"]
fn a_node_backend_has_websockets_events_and_trailers() {
    let mut backend = Running::start(node(BACKEND));
    let route = format!("[site.route.\"/app\"]\nproxy = \"http://{}\"", backend.addresses("on ")[0]);
    for protocol in [Protocol::Plain, Protocol::Tls] {
        let home = Home::over(protocol);
        let daemon = home.serve(&route);
        assert!(finish(node(CLIENT).arg(daemon.url("/app"))).unwrap().contains("closed with 1000"));
        let frames =
            finish(Command::new("nghttp").args(["-v", "-d", "Cargo.toml", &daemon.url("/app/trailers")]))
                .unwrap();
        assert!(frames.contains("sum: 42"), "{frames}");
        assert!(!daemon.stop().contains("ERROR"));
    }
}

const DJANGO: &str = "
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

def echo(request):
    return HttpResponse(request.FILES['file'].read() if request.method == 'POST' else request.body)

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=['localhost'], DATA_UPLOAD_MAX_MEMORY_SIZE=None)
urlpatterns = [path('app', echo)]
application = get_wsgi_application()
";

#[test]
#[ignore = "needs Django and gunicorn"]
fn django_under_gunicorn_loses_no_body() {
    let project = Home::new();
    project.write("echo.py", DJANGO);
    let mut command = Command::new("gunicorn");
    command.current_dir(project.path("")).env("HOME", project.path("")).args([
        "--bind",
        "127.0.0.1:0",
        "echo",
    ]);
    let mut backend = Running::start(command);
    let line = backend.says("Listening at");
    let url = line.split(' ').find(|word| word.starts_with("http://")).unwrap();
    for protocol in [Protocol::Plain, Protocol::Tls, Protocol::H2Plain, Protocol::H2Tls] {
        let home = Home::over(protocol);
        let daemon = home.serve(&format!("[site.route.\"/app\"]\nproxy = \"{url}\""));
        let connection = protocol.connect(daemon.addresses[0]);
        for size in [5, 200_000, 5_000_000] {
            let file = noise(size, 1);
            let part = b"--boundary\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n";
            let form = [&part[..], &file, b"\r\n--boundary--\r\n"].concat();
            let fields = [UNSIZED, "Content-Type: multipart/form-data; boundary=boundary"];
            for (method, body) in [("PUT", &file), ("POST", &form)] {
                let reply = connection.send(method, "/app", &fields, body).unwrap();
                assert_eq!(reply.status, 200, "{method} of {size} over {protocol:?}: {}", reply.text());
                assert!(reply.body == file, "{method} of {size} over {protocol:?}");
            }
        }
    }
    backend.signal(nix::sys::signal::SIGINT);
    backend.ends();
}

#[test]
#[ignore = "needs curl"]
fn curl_uploads_a_file_and_its_standard_input() {
    for protocol in [Protocol::Plain, Protocol::Tls] {
        let (home, body) = (Home::over(protocol), noise(5_000_000, 1));
        let (daemon, file) =
            (store::serve(&home, &format!("{OPEN}max_file = \"5 MB\"")), home.write("a b", &body));
        let curl = |source: &std::path::Path, target| {
            let mut command = Command::new("curl");
            command
                .args(["-sk", "-o", "/dev/null", "-w", "%{http_code}", "-T"])
                .arg(source)
                .arg(daemon.url(target));
            finish(command.stdin(std::fs::File::open(&file).unwrap())).unwrap()
        };
        assert_eq!([curl(&file, "/s/"), curl("-".as_ref(), "/s/piped")], ["201", "201"]);
        assert!(
            ["a b", "piped"].iter().all(|name| std::fs::read(home.path("store").join(name)).unwrap() == body)
        );
        assert_eq!(curl(&home.write("large", noise(5_000_001, 1)), "/s/"), "413");
    }
}

#[test]
#[ignore = "needs ccache and sccache"]
fn build_caches_get_hits_on_a_second_build() {
    let home = Home::new();
    home.write("tokens", "secret\n");
    home.write("main.c", "int main(void) { return 0; }\n");
    let daemon =
        store::serve(&home, "write = { tokens_file = \"tokens\" }\nread = { tokens_file = \"tokens\" }");
    let run = |program: &str, settings: &[(&str, &str)], arguments: &str| {
        let mut command = Command::new(program);
        finish(command.current_dir(home.path("")).envs(settings.iter().copied()).args(arguments.split(' ')))
            .unwrap()
    };
    let (basic, bearer) =
        (daemon.url("/s/c").replace("//", "//ci:secret@"), daemon.url("/s/c|bearer-token=secret"));
    for (directory, remote, hits) in [("first", &basic, 0), ("second", &bearer, 1)] {
        let settings = [("CCACHE_DIR", directory), ("CCACHE_REMOTE_STORAGE", remote)];
        run("ccache", &settings, "cc -c main.c");
        let stats = run("ccache", &settings, "--print-stats");
        assert!(
            stats.contains(&format!("direct_cache_hit\t{hits}")) && stats.contains("remote_storage_error\t0"),
            "{stats}"
        );
    }
    let (url, port) = (
        daemon.url("/s/s"),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string(),
    );
    let settings = [
        ("SCCACHE_WEBDAV_ENDPOINT", &*url),
        ("SCCACHE_WEBDAV_TOKEN", "secret"),
        ("SCCACHE_SERVER_PORT", &port),
        ("SCCACHE_IDLE_TIMEOUT", "20"),
    ];
    for hits in [0, 1] {
        run("sccache", &settings, "cc -c main.c");
        crate::support::eventually(|| {
            store::files(&home).iter().any(|name| name.starts_with("s/") && name.len() > 60)
        });
        let stats = run("sccache", &settings, "--stop-server");
        assert!(
            stats.lines().any(|line| line.split_whitespace().eq(["Cache", "hits", &hits.to_string()])),
            "{stats}"
        );
    }
}
