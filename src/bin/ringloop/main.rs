//! The `ringloop` program.
//!
//! A [`config`] is checked into a [`plan`]. The [`supervisor`] gives the plan to each [`worker`], whose
//! [`router`] passes requests to the library's handlers.

mod certificates;
mod cli;
mod config;
mod control;
mod doctor;
mod explain;
mod hosts;
mod log;
mod metrics;
mod plan;
mod process;
mod router;
mod supervisor;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use cli::{Cli, Command};
use config::Source;
use plan::Plan;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(serve) => supervisor::run(serve.into_source()),
        Command::Run(file) => Source::read(&file.config).and_then(supervisor::run),
        Command::Check(file) => Source::read(&file.config).and_then(|source| check(&source)),
        Command::Reload(file) => control::ask(&file.config, "POST /reload"),
        Command::Status { file, json } => {
            control::ask(&file.config, if json { "GET /status.json" } else { "GET /status" })
        }
        Command::Explain { file, url, headers } => {
            Source::read(&file.config).and_then(|source| explain::run(&source, &url, &headers))
        }
        Command::Doctor => doctor::run(),
        Command::Generate { what } => what.write(&mut io::stdout()),
    };
    log::flush();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output, such as `head`, has had enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::FAILURE,
        Err(error) => {
            let _ = writeln!(
                io::stderr(),
                "error: {}",
                error.to_string().trim_start_matches("error: ").trim_end()
            );
            ExitCode::FAILURE
        }
    }
}

fn check(source: &Source) -> io::Result<()> {
    let plan = Plan::new(source, None)?;
    writeln!(io::stdout(), "{} is good: {}", source.name(), plan.summary())?;
    certificates::summaries(&plan).iter().try_for_each(|certificate| writeln!(io::stdout(), "{certificate}"))
}
