//! Says what a URL gets, by serving it.
//!
//! The request goes through a real server with the plan's router, on a private socket. The reasons are
//! the debug events of the very code that serves, so they cannot drift from it.

use std::io::{self, Write};
use std::net::SocketAddr;

use ringloop::Loop;
use ringloop::handlers::files::{Cache, Files};
use ringloop::http::{self, Client, ClientResponse, Method};
use ringloop::net::Listener;

use crate::dispatch::Dispatcher;
use crate::plan::Plan;
use crate::route::Handlers;

pub fn run(plan: &Plan, url: &str, headers: &[String]) -> io::Result<()> {
    plan.warnings.iter().try_for_each(|warning| writeln!(io::stdout(), "warning: {warning}"))?;
    let (authority, target) = split(url);
    let port = choose_port(plan, authority, if url.starts_with("https:") { 443 } else { 80 })?;
    writeln!(io::stdout(), "the listener is {}", plan.ports[port].address)?;
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .without_time()
        .with_level(false)
        .with_target(false)
        .init();

    // Other users could reach this port, so the server answers only a request that has the secret.
    let (listener, secret) = (Listener::bind(SocketAddr::from(([127, 0, 0, 1], 0)))?, secret());
    let mut request =
        Client::new().request(Method::HEAD, format!("http://{}{target}", listener.address())).redirects(0);
    request = request.header("Host", authority).header(SECRET_HEADER, &secret);
    for header in headers {
        let (name, value) = header
            .split_once(':')
            .ok_or_else(|| io::Error::other(format!("{header:?} is not NAME: VALUE")))?;
        request = request.header(name.trim(), value);
    }
    let (cache, (outcome, ended)) = (Cache::new(plan.memory.cache_bytes)?, std::sync::mpsc::channel());
    ringloop::run(|lp| {
        let dispatcher =
            Dispatcher::for_ports(plan, &Handlers::new(Files::new(lp, &cache))).swap_remove(port);
        let server = http::create_server(move |lp, request, response| match request.header(SECRET_HEADER) {
            Some(given) if given == secret => dispatcher.call(lp, request, response),
            _ => response.send_status(lp, http::StatusCode::FORBIDDEN),
        });
        let finish = move |lp: &mut Loop, response| {
            let _ = outcome.send(response);
            lp.stop();
        };
        match server.serve(lp, &listener) {
            Ok(()) => _ = request.send(lp, finish),
            Err(error) => finish(lp, Err(error)),
        }
    })?;
    show(&ended.recv().map_err(io::Error::other)??)
}

const SECRET_HEADER: &str = "Explain-Secret";

fn secret() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{:016x}{:016x}", RandomState::new().hash_one(0), RandomState::new().hash_one(1))
}

fn split(url: &str) -> (&str, &str) {
    let rest = url.split_once("://").filter(|_| !url.starts_with('/')).map_or(url, |(_, rest)| rest);
    let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    (if authority.is_empty() { "localhost" } else { authority }, target)
}

/// The listener with the URL's port. For a URL without one: its scheme's, or else the first.
fn choose_port(plan: &Plan, authority: &str, usual: u16) -> io::Result<usize> {
    let with_port = |wanted| {
        plan.ports.iter().position(|port| port.address.tcp().is_some_and(|tcp| tcp.port() == wanted))
    };
    match authority.rsplit_once(':').and_then(|(_, port)| port.parse().ok()) {
        Some(port) => {
            with_port(port).ok_or_else(|| io::Error::other(format!("no site listens on port {port}")))
        }
        None => Ok(with_port(usual).unwrap_or(0)),
    }
}

fn show(response: &ClientResponse) -> io::Result<()> {
    let mut out = io::stdout();
    if response.status == http::StatusCode::MISDIRECTED_REQUEST {
        writeln!(out, "no site on it has that host")?;
    }
    writeln!(out, "\n{}", response.status)?;
    response
        .headers
        .iter()
        .try_for_each(|(name, value)| writeln!(out, "{name}: {}", String::from_utf8_lossy(value)))
}
