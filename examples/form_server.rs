//! Takes the same greeting as a query, a form or JSON, and files as a multipart form.
//!
//! `cargo run --example form_server [ADDRESS]`

use std::io;

use ringloop::Loop;
use ringloop::http::{self, Method, Part, Request, Response, StatusCode};
use serde::Deserialize;

const LIMIT: usize = 1 << 20;
const PAGE: &str =
    "<!doctype html><form method=post action=/form><input name=name><button>Greet</button></form>";

#[derive(Deserialize)]
struct Greeting {
    name: String,
}

fn handle(lp: &mut Loop, request: Request<'_>, response: Response) {
    match (request.method(), request.path()) {
        (&Method::GET, "/") => response.header("Content-Type", "text/html").send(lp, PAGE),
        (&Method::GET, "/query") => greet(lp, response, request.query()),
        (&Method::POST, "/form") => request.form(lp, LIMIT, |lp, greeting| greet(lp, response, greeting)),
        (&Method::POST, "/json") => request.json(lp, LIMIT, |lp, greeting| greet(lp, response, greeting)),
        (&Method::POST, "/files") => request.multipart(lp, LIMIT, |lp, parts| describe(lp, response, parts)),
        _ => response.send_status(lp, StatusCode::NOT_FOUND),
    }
}

fn greet(lp: &mut Loop, response: Response, greeting: io::Result<Greeting>) {
    match greeting {
        Ok(Greeting { name }) => {
            response.header("Content-Type", "text/plain; charset=utf-8").send(lp, format!("Hello, {name}\n"))
        }
        Err(error) => response.send_failure(lp, &error),
    }
}

fn describe(lp: &mut Loop, response: Response, parts: io::Result<Vec<Part>>) {
    match parts {
        Ok(parts) => response.send_json(
            lp,
            &Vec::from_iter(parts.iter().map(|part| (&part.name, &part.file_name, part.bytes.len()))),
        ),
        Err(error) => response.send_failure(lp, &error),
    }
}

fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
    ringloop::run(|lp| match http::create_server(handle).listen(lp, &address) {
        Ok(address) => println!("http://{address}/"),
        Err(error) => eprintln!("{error}"),
    })
}
