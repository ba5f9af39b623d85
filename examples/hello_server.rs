//! The smallest server.
//!
//! `cargo run --example hello_server [ADDRESS]`

use ringloop::http;

fn main() -> std::io::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:8080".into());
    ringloop::run(|lp| {
        let server = http::create_server(|lp, _request, response| {
            response.header("Content-Type", "text/plain").send(lp, "Hello, world\n");
        });
        match server.listen(lp, &address) {
            Ok(address) => println!("http://{address}/"),
            Err(error) => eprintln!("{error}"),
        }
    })
}
