//! The figures as two Markdown tables and a chart.

use std::fmt::Write;
use std::time::Duration;

use crate::load::Outcome;

#[derive(Clone)]
pub struct Figures {
    server: &'static str,
    cpu_micros: f64,
    rate: f64,
    p50_millis: f64,
    p99_millis: f64,
    memory_mib: f64,
}

impl Figures {
    pub fn new(
        server: &'static str,
        cpu: Duration,
        Outcome { time, mut latencies }: Outcome,
        memory_bytes: f64,
    ) -> Self {
        latencies.sort_unstable();
        let (count, percentile) = (latencies.len() as f64, |rank: usize| {
            latencies[latencies.len() * rank / 100].as_secs_f64() * 1e3
        });
        Self {
            server,
            cpu_micros: cpu.as_secs_f64() * 1e6 / count,
            rate: count / time.as_secs_f64(),
            p50_millis: percentile(50),
            p99_millis: percentile(99),
            memory_mib: memory_bytes / f64::from(1 << 20),
        }
    }

    /// The round with the median CPU.
    pub fn median(mut rounds: Vec<Self>) -> Self {
        rounds.sort_by(|a, b| a.cpu_micros.total_cmp(&b.cpu_micros));
        rounds.swap_remove(rounds.len() / 2)
    }
}

pub struct Row {
    pub name: String,
    pub figures: Vec<Figures>,
}

/// One row's ringloop, its cheapest peer, and how many requests ringloop serves for the CPU of one of the peer's.
struct Standing<'a> {
    row: &'a Row,
    ours: &'a Figures,
    peer: &'a Figures,
    ratio: f64,
}

impl Row {
    fn of(&self, server: &str) -> Option<&Figures> {
        self.figures.iter().find(|figures| figures.server == server)
    }

    /// Not for the slow disk, where the CPU is mostly for other requests than those that are counted.
    fn standing(&self) -> Option<Standing<'_>> {
        (!self.name.starts_with("slow-disk")).then_some(())?;
        let peers = self
            .figures
            .iter()
            .filter(|figures| !figures.server.starts_with("ringloop") && figures.server != "floor");
        let (ours, peer) =
            (self.of("ringloop")?, peers.min_by(|a, b| a.cpu_micros.total_cmp(&b.cpu_micros))?);
        Some(Standing { row: self, ours, peer, ratio: peer.cpu_micros / ours.cpu_micros })
    }
}

/// With three significant digits, or all that it has before the point.
fn short(number: f64) -> String {
    format!("{number:.*}", (2.0 - number.log10().floor()).clamp(0.0, 3.0) as usize)
}

pub fn tables(rows: &[Row]) -> String {
    let mut out = "| Row | Server | Requests/s | CPU, µs | p50, ms | p99, ms | Memory, MiB |\n|---|---|--:|--:|--:|--:|--:|\n".to_owned();
    for (row, figures) in
        rows.iter().flat_map(|row| row.figures.iter().map(move |figures| (&row.name, figures)))
    {
        let Figures { server, cpu_micros, rate, p50_millis, p99_millis, memory_mib } = *figures;
        let numbers = [rate, cpu_micros, p50_millis, p99_millis, memory_mib].map(short).join(" | ");
        writeln!(out, "| {row} | {server} | {numbers} |").unwrap();
    }
    out += "\n| Row, worst first | ringloop, µs | Best peer, µs | Ratio | Ratio of rates | Floor, µs |\n|---|--:|--:|--:|--:|--:|\n";
    let mut standings = Vec::from_iter(rows.iter().filter_map(Row::standing));
    standings.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
    for Standing { row, ours, peer, ratio } in standings {
        let floor = row.of("floor").map(|floor| short(floor.cpu_micros)).unwrap_or_default();
        let [cost, theirs, ratio, rates] =
            [ours.cpu_micros, peer.cpu_micros, ratio, ours.rate / peer.rate].map(short);
        writeln!(out, "| {} | {cost} | {theirs} {} | {ratio} | {rates} | {floor} |", row.name, peer.server)
            .unwrap();
    }
    out
}

/// A bar for each row, on a logarithmic scale from a quarter to sixteen times, in two columns.
pub fn chart(rows: &[Row]) -> String {
    const LINE: usize = 16;
    let standings = Vec::from_iter(rows.iter().filter_map(Row::standing));
    let lines = standings.len().div_ceil(2).max(1);
    let (height, x) = (60 + lines * LINE, |ratio: f64| 220.0 + 40.0 * ratio.log2().clamp(-2.0, 4.0));
    let mut out = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 880 {height}' font-family='sans-serif' font-size='11'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='20' font-size='14'>Requests that ringloop serves for the CPU of one on the best peer</text>\n"
    );
    for (column, standings) in standings.chunks(lines).enumerate() {
        writeln!(out, "<g transform='translate({} 0)'>", column * 440).unwrap();
        for (ratio, colour) in [(0.5, "#ddd"), (1.0, "#000"), (2.0, "#ddd"), (4.0, "#ddd"), (8.0, "#ddd")] {
            let at = x(ratio);
            writeln!(out, "<path d='M{at} 46V{}' stroke='{colour}'/><text x='{at}' y='42' text-anchor='middle'>{ratio}×</text>", height - 8).unwrap();
        }
        for (Standing { row, ratio, .. }, y) in standings.iter().zip((50..).step_by(LINE)) {
            let (left, right, colour) =
                (x(ratio.min(1.0)), x(ratio.max(1.0)), if *ratio < 1.0 { "#c44" } else { "#27a" });
            let (width, text) = (right - left, y + 10);
            writeln!(out, "<text x='10' y='{text}'>{}</text><rect x='{left:.0}' y='{y}' width='{width:.0}' height='12' fill='{colour}'/>", row.name).unwrap();
            writeln!(out, "<text x='{:.0}' y='{text}'>{}</text>", right + 4.0, short(*ratio)).unwrap();
        }
        out += "</g>\n";
    }
    out + "</svg>\n"
}
