//! The `ringloop` program.
//!
//! A [`config`] names [`features`], and is checked into a [`plan`] of [`site`]s and their [`route`]s. The
//! [`supervisor`] gives the plan to each [`worker`], which builds the library's routers and handlers from it.

mod cli;
mod config;
mod control;
mod dispatch;
mod doctor;
mod explain;
mod features;
mod hosts;
mod log;
mod metrics;
mod plan;
mod ports;
mod prefix;
mod process;
mod route;
mod site;
mod supervisor;
mod worker;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use cli::{Cli, Command};
use config::Occasion;
use plan::Plan;

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(serve) => supervisor::run(|| Plan::of(&serve.into_config())),
        Command::Run(file) => supervisor::run(|| Plan::read(&file.config, Occasion::Start)),
        Command::Check(file) => check(&file.config),
        Command::Reload(file) => control::ask(&file.config, "POST /reload"),
        Command::Status { file, json } => {
            control::ask(&file.config, if json { "GET /status.json" } else { "GET /status" })
        }
        Command::Explain { file, url, headers } => {
            Plan::read(&file.config, Occasion::Start).and_then(|plan| explain::run(&plan, &url, &headers))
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

fn check(path: &Path) -> io::Result<()> {
    let plan = Plan::read(path, Occasion::Check)?;
    writeln!(io::stdout(), "{} is good: {}", std::path::absolute(path)?.display(), plan.summary())?;
    plan.certificates().iter().try_for_each(|certificate| writeln!(io::stdout(), "{certificate}"))
}
