//! Events in journald's native form. `tracing-journald` sends on the calling thread, which can block.

use std::fmt;
use std::io::Write;
use std::os::unix::net::UnixDatagram;

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::queue::Queue;

/// A socket to the journal, if that is where standard error goes.
#[expect(clippy::disallowed_methods, reason = "runs before the loops")]
pub fn connect() -> Option<UnixDatagram> {
    let stderr = nix::sys::stat::fstat(std::io::stderr()).ok()?;
    (std::env::var("JOURNAL_STREAM").ok()? == format!("{}:{}", stderr.st_dev, stderr.st_ino)).then_some(())?;
    UnixDatagram::unbound().ok().filter(|socket| socket.connect("/run/systemd/journal/socket").is_ok())
}

pub struct Journal;

impl<S: Subscriber> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (metadata, mut entry) = (event.metadata(), Entry(Vec::new()));
        let priority = match *metadata.level() {
            Level::ERROR => "3",
            Level::WARN => "4",
            Level::INFO => "6",
            _ => "7",
        };
        entry.add("PRIORITY", priority);
        entry.add("SYSLOG_IDENTIFIER", "ringloop");
        entry.add("CODE_FILE", metadata.file().unwrap_or_default());
        entry.add("CODE_LINE", &metadata.line().unwrap_or_default().to_string());
        event.record(&mut entry);
        let _ = Queue.write(&entry.0);
    }
}

struct Entry(Vec<u8>);

impl Entry {
    /// With its length before it, so that no value can be read as a further field.
    fn add(&mut self, name: &str, value: &str) {
        self.0.extend(
            [name.as_bytes(), b"\n", &(value.len() as u64).to_le_bytes(), value.as_bytes(), b"\n"].concat(),
        );
    }
}

impl Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(&field.name().to_ascii_uppercase(), value);
    }
}
