//! A worker's end of the access log: it writes lines into a batch, and hands that to the sink.

use core::fmt::NumBuffer;
use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{self, Write};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use ringloop::Loop;
use ringloop::http::{Record, Version};
use serde::Serialize;

use super::sink::Outlet;
use crate::features::access_log::LogFormat;

const BATCH_BYTES: usize = 128 << 10;
const BATCH_TIME: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct AccessLog(Rc<RefCell<Batch>>);

struct Batch {
    outlet: Outlet,
    format: Option<LogFormat>,
    lines: Vec<u8>,
    timer_is_set: bool,
    /// What the last line had, since the next mostly has the same.
    stamp: (u64, String),
    client: (Option<IpAddr>, String),
}

impl AccessLog {
    pub fn new(outlet: Outlet) -> Self {
        let (stamp, client) = ((0, String::new()), (None, "-".into()));
        Self(Rc::new(RefCell::new(Batch {
            outlet,
            format: None,
            lines: Vec::new(),
            timer_is_set: false,
            stamp,
            client,
        })))
    }

    pub fn set_format(&self, format: Option<LogFormat>) {
        self.0.borrow_mut().format = format;
    }

    pub fn write(&self, lp: &mut Loop, record: &Record<'_>) {
        let mut batch = self.0.borrow_mut();
        let _infallible = match batch.format {
            Some(LogFormat::Combined) => batch.combined(record),
            Some(LogFormat::Json) => batch.json(record),
            Some(LogFormat::Short) => batch.short(record),
            None => return,
        };
        batch.lines.push(b'\n');
        if batch.lines.len() >= BATCH_BYTES {
            batch.hand_over();
        } else if !std::mem::replace(&mut batch.timer_is_set, true) {
            let this = self.clone();
            lp.set_timeout(BATCH_TIME, move |_| {
                this.0.borrow_mut().timer_is_set = false;
                this.flush();
            });
        }
    }

    pub fn flush(&self) {
        self.0.borrow_mut().hand_over();
    }
}

#[derive(Serialize)]
struct JsonLine<'a> {
    time: String,
    client: Option<IpAddr>,
    method: Cow<'a, str>,
    host: Cow<'a, str>,
    target: Cow<'a, str>,
    version: &'static str,
    status: u16,
    bytes: u64,
    duration_ms: f64,
    referer: Cow<'a, str>,
    user_agent: Cow<'a, str>,
}

fn version(record: &Record<'_>) -> &'static str {
    match record.version {
        Version::HTTP_10 => "HTTP/1.0",
        Version::HTTP_2 => "HTTP/2.0",
        _ => "HTTP/1.1",
    }
}

/// Anything that could end the field or the line, or drive a terminal, becomes `\xHH`.
fn escape(out: &mut Vec<u8>, text: &[u8]) -> io::Result<()> {
    let is_plain = |byte: u8| (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\');
    if text.is_empty() {
        out.write_all(b"-")
    } else if text.iter().fold(true, |all, &byte| all & is_plain(byte)) {
        out.write_all(text)
    } else {
        text.iter().try_for_each(|&byte| {
            if is_plain(byte) { out.write_all(&[byte]) } else { write!(out, "\\x{byte:02X}") }
        })
    }
}

impl Batch {
    fn hand_over(&mut self) {
        if !self.lines.is_empty() {
            self.outlet.send(self.lines.clone());
            self.lines.clear();
        }
    }

    fn combined(&mut self, record: &Record<'_>) -> io::Result<()> {
        let now = SystemTime::now();
        let second = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        if self.stamp.0 != second {
            let date = httpdate::fmt_http_date(now);
            self.stamp =
                (second, format!(" - - [{}:{} +0000] \"", date[5..16].replace(' ', "/"), &date[17..25]));
        }
        if self.client.0 != record.client {
            self.client = (record.client, record.client.map_or("-".into(), |ip| ip.to_string()));
        }
        let out = &mut self.lines;
        out.write_all(self.client.1.as_bytes())?;
        out.write_all(self.stamp.1.as_bytes())?;
        escape(out, record.method)?;
        if !record.method.is_empty() {
            out.push(b' ');
            escape(out, record.target)?;
            out.push(b' ');
            out.write_all(version(record).as_bytes())?;
        }
        for part in [
            "\" ",
            record.status.format_into(&mut NumBuffer::new()),
            " ",
            record.body_bytes.format_into(&mut NumBuffer::new()),
            " \"",
        ] {
            out.write_all(part.as_bytes())?;
        }
        escape(out, record.referer)?;
        out.write_all(b"\" \"")?;
        escape(out, record.user_agent)?;
        out.write_all(b"\"")
    }

    fn json(&mut self, record: &Record<'_>) -> io::Result<()> {
        let line = JsonLine {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            client: record.client,
            method: String::from_utf8_lossy(record.method),
            host: String::from_utf8_lossy(record.authority),
            target: String::from_utf8_lossy(record.target),
            version: version(record),
            status: record.status,
            bytes: record.body_bytes,
            duration_ms: record.duration.as_micros() as f64 / 1000.0,
            referer: String::from_utf8_lossy(record.referer),
            user_agent: String::from_utf8_lossy(record.user_agent),
        };
        Ok(serde_json::to_writer(&mut self.lines, &line)?)
    }

    fn short(&mut self, record: &Record<'_>) -> io::Result<()> {
        let (out, size) = (&mut self.lines, bytesize::ByteSize(record.body_bytes).to_string());
        write!(out, "{} {size:>10} {:>8.1} ms  ", record.status, record.duration.as_secs_f64() * 1000.0)?;
        escape(out, record.method)?;
        out.push(b' ');
        escape(out, record.target)
    }
}
