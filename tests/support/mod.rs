//! A blocking HTTP client that sends exactly what it is given, and other helpers for tests.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod child;
pub mod client;
pub mod protocols;
pub mod site;
pub mod tls;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Bytes in which a misplaced block cannot go unnoticed.
pub fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Raises this process's limit on open files, and returns it.
pub fn allow_all_descriptors() -> u64 {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (_, allowed) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, allowed, allowed).unwrap();
    allowed
}

pub fn descriptors(process: u32) -> usize {
    std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count()
}

/// For a state that no event announces.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came to hold");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Reply {
    /// Empty if there is none. Repeated fields are joined.
    pub fn header(&self, name: &str) -> String {
        let values = self.headers.iter().filter(|field| field.0.eq_ignore_ascii_case(name));
        Vec::from_iter(values.map(|field| field.1.as_str())).join(", ")
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// The text of a 200.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.status, 200, "{}", self.text());
        self.text()
    }
}

pub fn request(method: &str, target: &str, headers: &[&str]) -> String {
    let host =
        if headers.iter().any(|header| header.starts_with("Host:")) { "" } else { "Host: localhost\r\n" };
    format!(
        "{method} {target} HTTP/1.1\r\n{host}{}\r\n",
        String::from_iter(headers.iter().map(|header| format!("{header}\r\n")))
    )
}

#[track_caller]
pub fn socket(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub struct Wire<S = TcpStream>(pub BufReader<S>);

impl Wire {
    #[track_caller]
    pub fn connect(address: SocketAddr) -> Self {
        Self(BufReader::new(socket(address)))
    }
}

impl<S: Read + Write> Wire<S> {
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    pub fn get(&mut self, target: &str, headers: &[&str]) -> Reply {
        self.send(request("GET", target, headers)).reply()
    }

    #[track_caller]
    pub fn post(&mut self, target: &str, media_type: &str, body: impl AsRef<[u8]>) -> Reply {
        let (media_type, length) =
            (format!("Content-Type: {media_type}"), format!("Content-Length: {}", body.as_ref().len()));
        self.send(request("POST", target, &[&media_type, &length])).send(body).reply()
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(Into::into).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    #[track_caller]
    pub fn head(&mut self) -> Reply {
        let status = self.line().unwrap()[9..12].parse().unwrap();
        let lines = std::iter::from_fn(|| {
            self.line().unwrap().split_once(": ").map(|(name, value)| (name.into(), value.into()))
        });
        Reply { status, headers: lines.collect(), body: Vec::new() }
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let head = self.head();
        Reply { body: self.body(&head).unwrap(), ..head }
    }

    pub fn body(&mut self, head: &Reply) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        if let Ok(length) = head.header("Content-Length").parse() {
            body.resize(length, 0);
            self.0.read_exact(&mut body)?;
        } else if head.header("Transfer-Encoding") == "chunked" {
            while let Some(chunk) = self.chunk()? {
                body.extend(chunk);
            }
        } else if !matches!(head.status, 100 | 204 | 304) {
            self.0.read_to_end(&mut body)?;
        }
        Ok(body)
    }

    pub fn chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).unwrap()];
        self.0.read_exact(&mut chunk)?;
        assert_eq!(self.line()?, "");
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }

    /// Waits for the end, and says whether it was orderly and nothing came before it.
    pub fn ends_cleanly(&mut self) -> bool {
        self.0.fill_buf().is_ok_and(<[u8]>::is_empty)
    }
}

#[track_caller]
pub fn get(address: SocketAddr, target: &str, headers: &[&str]) -> Reply {
    Wire::connect(address).get(target, headers)
}
