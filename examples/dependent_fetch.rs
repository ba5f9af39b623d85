//! With promises: fetch a; then b if it is even, or else c; and d alongside all that.
//!
//! `cargo run --example dependent_fetch [A]`

use std::io;

use ringloop::Loop;
use ringloop::flow::Promise;
use ringloop::http::{self, Client};
use ringloop::net::Address;

/// Answers `/a` with `a`, and the others with numbers of their own.
fn start_mock(lp: &mut Loop, a: u64) -> io::Result<Address> {
    let server = http::create_server(move |lp, request, response| {
        println!("asked for {}", request.path());
        let numbers = [("/b", 20), ("/c", 30), ("/d", 40)];
        response.send_json(
            lp,
            &numbers.iter().find(|(path, _)| *path == request.path()).map_or(a, |(_, number)| *number),
        );
    });
    server.listen(lp, "127.0.0.1:0")
}

fn main() -> io::Result<()> {
    let a = std::env::args().nth(1).map_or(2, |a| a.parse().expect("usage: dependent_fetch [NUMBER]"));
    ringloop::run(|lp| {
        let (client, address) = (Client::new(), start_mock(lp, a).expect("a free port"));
        let fetch = move |lp: &mut Loop, name: &str| -> Promise<io::Result<u64>> {
            Promise::new(lp, |lp, done| client.get(format!("http://{address}/{name}")).fetch_json(lp, done))
        };

        let d = fetch(lp, "d");
        let b_or_c = fetch(lp, "a").then(move |lp, a| fetch(lp, if a % 2 == 0 { "b" } else { "c" }));
        Promise::all([b_or_c, d]).finally(|lp, numbers| {
            match numbers {
                Ok(numbers) => println!("{numbers:?}"),
                Err(error) => eprintln!("{error}"),
            }
            lp.stop();
        });
    })
}
