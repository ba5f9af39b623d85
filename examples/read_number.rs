//! Reads a number from a file and adds one. The line after the call runs first.
//!
//! `cargo run --example read_number FILE`

use ringloop::fs;

fn main() -> std::io::Result<()> {
    let path = std::env::args().nth(1).expect("usage: read_number FILE");
    ringloop::run(|lp| {
        fs::read_to_string(lp, path, |_, text| match text.map(|text| text.trim().parse::<i64>()) {
            Ok(Ok(number)) => println!("{}", i128::from(number) + 1),
            Ok(Err(error)) => eprintln!("that is not a number: {error}"),
            Err(error) => eprintln!("{error}"),
        });
        println!("reading");
    })
}
