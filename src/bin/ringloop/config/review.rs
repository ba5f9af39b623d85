//! What becomes of a fault in a config. One that spoils only its own route does not keep a server from starting.

use std::fmt::{self, Display};
use std::io;
use std::ops::Deref;

use super::source::{At, Source};

/// Why a config is being looked at.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    /// Somebody asks whether it is good.
    Check,
    /// Nothing is served unless it is accepted.
    Start,
    /// It is to replace one that runs, with these warnings.
    Reload(&'a [Warning]),
}

/// A fault that a server runs with.
pub struct Warning {
    place: String,
    problem: String,
}

impl Display for Warning {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.place, self.problem)
    }
}

/// A config's source, and the warnings about it so far.
pub struct Review<'a> {
    source: &'a Source,
    occasion: Occasion<'a>,
    pub warnings: Vec<Warning>,
}

impl Deref for Review<'_> {
    type Target = Source;

    fn deref(&self) -> &Source {
        self.source
    }
}

impl<'a> Review<'a> {
    pub fn new(source: &'a Source, occasion: Occasion<'a>) -> Self {
        Self { source, occasion, warnings: Vec::new() }
    }

    /// Reports a fault that leaves the rest of the server sound. It fails a check, and a reload that would
    /// bring it in.
    pub fn object<T>(&mut self, at: &At<T>, problem: impl Display) -> io::Result<()> {
        let problem = problem.to_string();
        match self.occasion {
            Occasion::Reload(running) if running.iter().all(|known| known.problem != problem) => {
                Err(self.error(at, problem))
            }
            _ => self.remark(at, problem),
        }
    }

    /// Reports a fault that a reload neither brings nor mends. It fails only a check.
    pub fn remark<T>(&mut self, at: &At<T>, problem: impl Display) -> io::Result<()> {
        if let Occasion::Check = self.occasion {
            return Err(self.error(at, problem));
        }
        self.warnings.push(Warning { place: self.place(at), problem: problem.to_string() });
        Ok(())
    }
}
