//! One second of load on a server: `get`, `get-16` (pipelined) or `echo`.

use std::time::Duration;

use ringloop::stream::{Reader, Writer};
use ringloop::{Bytes, Key, Loop, net};

const GET: &str = "GET /0 HTTP/1.1\r\nHost: localhost\r\n\r\n";

struct Client {
    message: Bytes,
    operations: usize,
    /// The length of all the answers to one message.
    answer_bytes: usize,
    total: Key<usize>,
}

impl Client {
    fn ask(self, lp: &mut Loop, reader: Reader, writer: Writer) {
        let missing = self.answer_bytes;
        writer.write(lp, self.message.clone(), move |lp, writer| {
            self.hear(lp, reader, writer.unwrap(), missing)
        });
    }

    fn hear(self, lp: &mut Loop, reader: Reader, writer: Writer, missing: usize) {
        reader.read(lp, move |lp, read| {
            let (chunk, reader) = read.unwrap().expect("the server closed the connection");
            match missing.checked_sub(chunk.len()).expect("the answers differ in length") {
                0 => {
                    lp.with(self.total, |_, total| *total += self.operations);
                    self.ask(lp, reader, writer);
                }
                missing => self.hear(lp, reader, writer, missing),
            }
        });
    }
}

/// The length of one answer, which must be a 200 with a `Content-Length`.
fn probe(address: &str) -> usize {
    use std::io::{BufRead, BufReader, Write};
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    stream.write_all(GET.as_bytes()).unwrap();
    let head = Vec::from_iter(
        BufReader::new(stream)
            .lines()
            .map(|line| line.unwrap().to_lowercase())
            .take_while(|line| !line.is_empty()),
    );
    assert!(head[0].starts_with("http/1.1 200"));
    let body: usize =
        head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap().parse().unwrap();
    head.iter().map(|line| line.len() + 2).sum::<usize>() + 2 + body
}

pub fn run(kind: &str, address: &str) -> usize {
    let operations = if kind == "get-16" { 16 } else { 1 };
    let (message, answer_bytes) = match kind {
        "echo" => (Bytes::from(vec![0; 1024]), 1024),
        _ => (GET.repeat(operations).into(), probe(address) * operations),
    };
    let (sender, result) = std::sync::mpsc::channel();
    let main = |lp: &mut Loop| {
        let total = lp.insert(0);
        for _ in 0..crate::WIDTH {
            let client = Client { message: message.clone(), operations, answer_bytes, total };
            net::connect(lp, address, Duration::from_secs(5), |lp, stream| {
                let (reader, writer) = stream.unwrap().split();
                client.ask(lp, reader, writer);
            });
        }
        lp.set_timeout(Duration::from_secs(1), move |lp| {
            sender.send(lp.remove(total).unwrap()).unwrap();
            lp.stop();
        });
    };
    ringloop::run(main).unwrap();
    result.recv().unwrap()
}
