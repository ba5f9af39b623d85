//! Saves uploads of any size in constant memory, and answers other requests meanwhile.
//!
//! `cargo run --example upload_server DIRECTORY [ADDRESS]`, then `curl -T FILE http://127.0.0.1:8080/`

use std::path::PathBuf;

use ringloop::fs;
use ringloop::http::{self, Method, StatusCode};

fn is_plain_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric) && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
}

fn main() -> std::io::Result<()> {
    let directory = PathBuf::from(std::env::args().nth(1).expect("usage: upload_server DIRECTORY [ADDRESS]"));
    let address = std::env::args().nth(2).unwrap_or("127.0.0.1:8080".into());
    ringloop::run(|lp| {
        let server = http::create_server(move |lp, request, response| {
            let name = request.path().trim_start_matches('/');
            if request.method() != Method::PUT {
                response.send(lp, "PUT a file here\n");
            } else if !is_plain_name(name) {
                response.send_error(lp, StatusCode::BAD_REQUEST, "a name is letters, digits and ._-");
            } else {
                fs::save(lp, directory.join(name), request.body(), |lp, saved| match saved {
                    Ok(length) => response.status(201).send(lp, format!("saved {length} bytes\n")),
                    Err(error) => response.send_failure(lp, &error),
                });
            }
        });
        match server.listen(lp, &address) {
            Ok(address) => println!("http://{address}/"),
            Err(error) => eprintln!("{error}"),
        }
    })
}
