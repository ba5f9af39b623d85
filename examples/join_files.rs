//! Reads two files at once, and prints them when both have come.
//!
//! `cargo run --example join_files FIRST SECOND`

use ringloop::{flow, fs};

fn main() -> std::io::Result<()> {
    let [_, first, second] =
        Vec::from_iter(std::env::args()).try_into().expect("usage: join_files FIRST SECOND");
    ringloop::run(|lp| {
        flow::join(
            lp,
            |lp, done| fs::read_to_string(lp, first, done),
            |lp, done| fs::read_to_string(lp, second, done),
            |_, texts| match texts {
                Ok((first, second)) => print!("{first}{second}"),
                Err(error) => eprintln!("{error}"),
            },
        );
    })
}
