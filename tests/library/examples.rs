//! Runs each program in `examples/`, which `cargo test` has built.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::child::Running;
use crate::support::{Wire, get, noise, request};

fn start(name: &str, arguments: &[&str]) -> Running {
    // Cargo puts the examples beside the daemon, and names its place even where it is not built.
    let program = Path::new(env!("CARGO_BIN_EXE_ringloop")).with_file_name("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples` first");
    let mut command = Command::new(program);
    command.args(arguments);
    Running::start(command)
}

fn output(name: &str, arguments: &[&str]) -> Vec<String> {
    let mut program = start(name, arguments);
    assert!(program.ends().success());
    program.said.clone()
}

fn file(text: &str) -> tempfile::TempPath {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file.into_temp_path()
}

#[test]
fn timers() {
    assert_eq!(
        output("timers", &[]),
        ["main", "deferred", "zero delay", "tick 1", "tick 2", "tick 3", "nothing is pending"]
    );
}

#[test]
fn read_number() {
    assert_eq!(output("read_number", &[file("41\n").to_str().unwrap()]), ["reading", "42"]);
    assert!(output("read_number", &["/no/such"])[1].starts_with("cannot read /no/such"));
}

#[test]
fn join_files() {
    assert_eq!(
        output("join_files", &[file("a\n").to_str().unwrap(), file("b\n").to_str().unwrap()]),
        ["a", "b"]
    );
    assert_eq!(output("join_files", &["/no/such", "/no/other"]).len(), 1);
}

#[test]
fn hello_server() {
    let mut server = start("hello_server", &["127.0.0.1:0"]);
    assert_eq!(get(server.addresses("http")[0], "/", &[]).ok(), "Hello, world\n");
}

#[test]
fn form_server() {
    let mut server = start("form_server", &["127.0.0.1:0"]);
    let mut wire = Wire::connect(server.addresses("http")[0]);
    assert_eq!(wire.get("/query?name=caf%C3%A9+1", &[]).ok(), "Hello, café 1\n");
    assert_eq!(wire.post("/form", "application/x-www-form-urlencoded", "name=a%26b").ok(), "Hello, a&b\n");
    assert_eq!(
        wire.post("/json", "Application/JSON; charset=utf-8", "\u{feff}{\"name\": \"c\"}").ok(),
        "Hello, c\n"
    );
    let form =
        "--b\r\nContent-Disposition: form-data; name=\"f\"; filename=\"x.txt\"\r\n\r\nfour\r\n--b--\r\n";
    assert_eq!(wire.post("/files", "multipart/form-data; boundary=b", form).ok(), r#"[["f","x.txt",4]]"#);

    assert!(wire.get("/query", &[]).text().contains("missing field `name`"));
    assert_eq!(wire.post("/files", "multipart/form-data; boundary=b", &form[..70]).status, 400);
    assert_eq!(wire.post("/json", "application/json", "{").status, 400);
    assert_eq!(wire.post("/json", "text/plain", "{}").status, 415);
    assert_eq!(wire.post("/json", "application/json", vec![b' '; (1 << 20) + 1]).status, 413);
}

#[test]
fn upload_server() {
    const MEGABYTES: usize = 64;
    let (top, megabyte) = (tempfile::tempdir().unwrap(), noise(1 << 20, 1));
    let mut server = start("upload_server", &[top.path().to_str().unwrap(), "127.0.0.1:0"]);
    let (address, before) = (server.addresses("http")[0], server.memory_kib("VmHWM"));
    let mut upload = Wire::connect(address);
    upload.send(request("PUT", "/big", &[&format!("Content-Length: {}", MEGABYTES << 20)]));
    for _ in 0..MEGABYTES {
        upload.send(&megabyte);
        get(address, "/", &[]).ok();
    }
    assert_eq!(upload.reply().status, 201);
    assert!(std::fs::read(top.path().join("big")).unwrap() == megabyte.repeat(MEGABYTES));
    assert!(server.memory_kib("VmHWM") - before < 16 << 10);
}

#[test]
fn best_movie_both_ways() {
    for name in ["best_movie", "best_movie_await"] {
        assert_eq!(output(name, &[]), ["Noon (8.5)"]);
        assert!(output(name, &["Director A"])[0].ends_with("/directors/1/movies answered 404 Not Found"));
    }
}

#[test]
fn dependent_fetch() {
    assert_eq!(output("dependent_fetch", &["2"])[2..], ["asked for /b", "[20, 40]"]);
    assert_eq!(output("dependent_fetch", &["3"])[2..], ["asked for /c", "[30, 40]"]);
}

#[test]
fn many_sources() {
    let mut program = start("many_sources", &[]);
    Wire::connect(program.says("127.0.0.1").parse().unwrap()).send("by wire\n");
    program.says("socket: by wire");
    program.signal(Signal::SIGUSR1);
    program.says("signal");
    program.child.stdin.as_ref().unwrap().write_all(b"typed\n").unwrap();
    program.says("input: typed");
    program.says("timer");
    program.child.stdin = None;
    assert!(program.ends().success());
    assert_eq!(program.said.last().unwrap(), &format!("{} events", program.said.len() - 2));
}

#[test]
fn clogged_loop() {
    let said = output("clogged_loop", &[]);
    let line = |text: &str| {
        said.iter().find(|line| line.contains(text)).unwrap_or_else(|| panic!("no {text:?} in {said:#?}"))
    };
    assert!(
        line("is still blocking").contains("examples/clogged_loop.rs:")
            && line("blocked the loop for").contains("offload")
    );
    assert!(line("on the loop").contains(": 0 ticks") && !line("offloaded: ").contains(": 0 ticks"));
}
