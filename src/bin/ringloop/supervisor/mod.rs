//! The main thread's loop. It starts, reloads and stops the workers, writes the access log, and answers
//! the operator, so that none of this takes a worker's time.

mod commands;
mod memory;
mod monitor;
mod reload;
mod sockets;
mod start;
mod state;
mod stop;
mod systemd;

pub use start::run;
