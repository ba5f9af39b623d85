//! Figures about the running server. Each worker counts for itself, and they are added up when asked for.

use std::fmt::{self, Display, Write};
use std::time::Duration;

use ringloop::http::Record;
use ringloop::{Backend, Stats};
use serde::Serialize;

use crate::features::tls;

/// The upper bounds of the latency histogram.
const BUCKET_MICROS: [u64; 12] =
    [100, 250, 1000, 2500, 10_000, 25_000, 100_000, 250_000, 1_000_000, 2_500_000, 10_000_000, 60_000_000];

#[derive(Clone, Default)]
pub struct Traffic {
    /// By the first digit of the status.
    by_class: [u64; 10],
    by_latency: [u64; BUCKET_MICROS.len() + 1],
    time: Duration,
    body_bytes: u64,
}

impl Traffic {
    pub fn count(&mut self, record: &Record<'_>) {
        let micros = record.duration.as_micros() as u64;
        self.by_class[usize::from(record.status / 100)] += 1;
        self.by_latency[BUCKET_MICROS.iter().take_while(|&&bound| micros > bound).count()] += 1;
        self.time += record.duration;
        self.body_bytes += record.body_bytes;
    }
}

/// One worker's figures.
pub struct Sample {
    pub requests: u64,
    pub connections: usize,
    pub traffic: Traffic,
    pub stats: Stats,
    pub lag: Duration,
    pub backend: Backend,
    pub refusal: Option<String>,
}

#[derive(Serialize)]
pub struct Status {
    pub version: &'static str,
    pub pid: u32,
    pub state: &'static str,
    pub config: String,
    pub uptime_seconds: u64,
    pub listening: Vec<String>,
    pub certificates: Vec<tls::Summary>,
    /// `epoll` if any worker runs on it.
    pub backend: &'static str,
    /// Why io_uring was refused, and the fix.
    pub backend_refusal: Option<String>,
    pub workers: usize,
    pub connections: usize,
    pub requests: u64,
    pub stalls: u64,
    pub cache_bytes: usize,
    pub cache_limit_bytes: usize,
    pub cache_loads: u64,
    pub access_log_dropped_lines: u64,
    pub reloads: u64,
    pub failed_reloads: u64,
    /// Of the latest reload, if that failed.
    pub reload_error: Option<String>,
    /// The faults that the config had when it was applied.
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub samples: Vec<Sample>,
}

impl Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, uptime) =
            (|bytes| bytesize::ByteSize(bytes as u64), Duration::from_secs(self.uptime_seconds));
        writeln!(
            out,
            "ringloop {} (pid {}) is {}, up {}",
            self.version,
            self.pid,
            self.state,
            humantime::format_duration(uptime)
        )?;
        writeln!(out, "config       {}", self.config)?;
        writeln!(out, "listening    {}", self.listening.join(", "))?;
        self.certificates.iter().try_for_each(|certificate| writeln!(out, "{certificate}"))?;
        let refusal = self.backend_refusal.as_ref().map(|refusal| format!(": {refusal}"));
        writeln!(out, "backend      {}{}", self.backend, refusal.unwrap_or_default())?;
        writeln!(out, "workers      {}, with {} stalls", self.workers, self.stalls)?;
        writeln!(out, "connections  {}", self.connections)?;
        writeln!(out, "requests     {}", self.requests)?;
        writeln!(out, "cache        {} of {}", size(self.cache_bytes), size(self.cache_limit_bytes))?;
        writeln!(out, "access log   {} lines dropped", self.access_log_dropped_lines)?;
        writeln!(out, "reloads      {} applied, {} failed", self.reloads, self.failed_reloads)?;
        self.warnings.iter().try_for_each(|warning| writeln!(out, "warning      {warning}"))?;
        self.reload_error.as_ref().map_or(Ok(()), |error| writeln!(out, "The last reload failed:\n{error}"))
    }
}

/// Prometheus's text format. No name or label here comes from outside, so nothing needs escaping.
struct Exposition(String);

impl Exposition {
    fn family<V: Display>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        series: impl IntoIterator<Item = (String, V)>,
    ) {
        let _ = writeln!(self.0, "# HELP ringloop_{name} {help}\n# TYPE ringloop_{name} {kind}");
        for (suffix, value) in series {
            let _ = writeln!(self.0, "ringloop_{name}{suffix} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(
            name,
            if name.ends_with("_total") { "counter" } else { "gauge" },
            help,
            [(String::new(), value)],
        );
    }
}

impl Status {
    fn total(&self, of: impl Fn(&Traffic) -> u64) -> u64 {
        self.samples.iter().map(|sample| of(&sample.traffic)).sum()
    }

    fn by_worker<'a, V>(&'a self, of: impl Fn(&Sample) -> V + 'a) -> impl Iterator<Item = (String, V)> {
        self.samples
            .iter()
            .enumerate()
            .map(move |(index, sample)| (format!("{{worker=\"{index}\"}}"), of(sample)))
    }

    fn latency(&self) -> impl Iterator<Item = (String, f64)> {
        let up_to = |bucket: usize| self.total(|traffic| traffic.by_latency[..=bucket].iter().sum()) as f64;
        let bounds =
            BUCKET_MICROS.iter().map(|&micros| (micros as f64 / 1e6).to_string()).chain(["+Inf".into()]);
        let time: Duration = self.samples.iter().map(|sample| sample.traffic.time).sum();
        let totals = [("_sum".into(), time.as_secs_f64()), ("_count".into(), up_to(BUCKET_MICROS.len()))];
        bounds
            .enumerate()
            .map(move |(bucket, bound)| (format!("_bucket{{le=\"{bound}\"}}"), up_to(bucket)))
            .chain(totals)
    }

    pub fn to_prometheus(&self) -> String {
        let mut out = Exposition(String::new());
        let classes = (2..=5).map(|class| {
            (format!("{{status=\"{class}xx\"}}"), self.total(|traffic| traffic.by_class[class]))
        });
        out.family("requests_total", "counter", "Requests answered, by class of status.", classes);
        out.family(
            "request_duration_seconds",
            "histogram",
            "From a request's head to the end of its response.",
            self.latency(),
        );
        out.single(
            "response_body_bytes_total",
            "Bytes of response bodies sent.",
            self.total(|traffic| traffic.body_bytes),
        );
        out.family("connections", "gauge", "Open connections.", self.by_worker(|sample| sample.connections));
        out.single("cache_bytes", "Memory that the file cache uses.", self.cache_bytes);
        out.single("cache_limit_bytes", "Memory that the file cache may use.", self.cache_limit_bytes);
        out.single("cache_loads_total", "Look-ups that could not be answered from memory.", self.cache_loads);
        out.family(
            "operations_in_flight",
            "gauge",
            "Operations that the kernel has.",
            self.by_worker(|sample| sample.stats.operations),
        );
        out.family(
            "offloaded_jobs",
            "gauge",
            "Jobs that wait for a thread or run on one.",
            self.by_worker(|sample| sample.stats.jobs),
        );
        out.family(
            "loop_lag_seconds",
            "gauge",
            "How long the last turn of the loop took.",
            self.by_worker(|sample| sample.lag.as_secs_f64()),
        );
        out.family(
            "loop_stalls_total",
            "counter",
            "Callbacks that ran for over 100 ms.",
            self.by_worker(|sample| sample.stats.stalls),
        );
        out.single(
            "access_log_dropped_lines_total",
            "Lines that the access log could not take.",
            self.access_log_dropped_lines,
        );
        let reloads = [("applied", self.reloads), ("failed", self.failed_reloads)];
        out.family(
            "reloads_total",
            "counter",
            "Reloads, by result.",
            reloads.map(|(result, count)| (format!("{{result=\"{result}\"}}"), count)),
        );
        out.single("uptime_seconds", "Time since the start.", self.uptime_seconds);
        out.0
    }
}
