//! The figures of all rounds, as Markdown.

use std::fmt::Write;
use std::{fs, thread};

use anyhow::Result;
use hdrhistogram::Histogram;

use crate::load::Measurement;
use crate::{Options, systems, workload};

#[derive(Clone, Copy)]
pub enum Unit {
    PerSecond,
    KibibytesPerSecond,
    Ratio,
    PercentOfCore,
    Mebibytes,
    Seconds,
    Milliseconds,
    Count,
    /// Of which more is better.
    Percent,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::PerSecond => format!("{value:.0}/s"),
            Self::KibibytesPerSecond => format!("{value:.0} KiB/s"),
            Self::Ratio => format!("{value:.2}×"),
            Self::PercentOfCore => format!("{value:.2}%"),
            Self::Mebibytes => format!("{value:.0} MiB"),
            Self::Count => format!("{value:.0}"),
            Self::Percent => format!("{value:.1}%"),
            Self::Milliseconds => format!("{value:.2} ms"),
            Self::Seconds => format!("{value:.2} s"),
        }
    }
}

/// One round's result for one row of the table.
pub struct Figure {
    pub row: String,
    pub unit: Unit,
    pub value: f64,
    pub latencies_us: Option<Histogram<u64>>,
}

impl Figure {
    pub fn new(row: impl Into<String>, unit: Unit, value: f64) -> Self {
        Self { row: row.into(), unit, value, latencies_us: None }
    }

    pub fn rate(row: impl Into<String>, measured: Measurement) -> Self {
        let figure = Self::new(row, Unit::PerSecond, measured.rate());
        Self { latencies_us: Some(measured.latencies_us), ..figure }
    }
}

#[derive(Default)]
pub struct Report {
    /// Each with its system's name.
    pub figures: Vec<(&'static str, Figure)>,
    pub errors: Vec<String>,
}

/// One system's rounds of one row.
struct Summary {
    unit: Unit,
    /// Sorted, and not empty.
    values: Vec<f64>,
    /// Of all rounds together.
    latencies_us: Histogram<u64>,
}

impl Summary {
    fn median(&self) -> f64 {
        let count = self.values.len();
        f64::midpoint(self.values[(count - 1) / 2], self.values[count / 2])
    }

    fn latency(&self, quantile: f64) -> String {
        if self.latencies_us.is_empty() {
            return String::new();
        }
        format!("{:.2} ms", self.latencies_us.value_at_quantile(quantile) as f64 / 1e3)
    }
}

impl Report {
    pub fn to_markdown(&self, options: &Options) -> Result<String> {
        let mut out = format!(
            "Three processes on loopback and one client, sharing {} cores ({}). {}-byte values, \
             {} keys unless stated, {} s a measurement.\n\n",
            thread::available_parallelism()?,
            processor(),
            workload::VALUE_BYTES,
            workload::KEYS,
            options.seconds,
        );
        writeln!(
            out,
            "| Case | System | Median | Spread | Rounds | p50 | p99 | To the best peer |"
        )?;
        writeln!(out, "|---|---|--:|--:|--:|--:|--:|--:|")?;
        let mut rows = Vec::new();
        for (_, figure) in &self.figures {
            if !rows.contains(&&figure.row) {
                rows.push(&figure.row);
            }
        }
        for row in rows {
            let baseline = self.best_peer(row)?.filter(|&(_, best)| best > 0.0);
            for system in systems::ALL.iter().map(|system| system.name()) {
                let Some(summary) = self.summary(row, system)? else { continue };
                let (unit, rounds, median) = (summary.unit, summary.values.len(), summary.median());
                writeln!(
                    out,
                    "| {row} | {system} | {} | {} to {} | {rounds} | {} | {} | {} |",
                    unit.show(median),
                    unit.show(summary.values[0]),
                    unit.show(summary.values[rounds - 1]),
                    summary.latency(0.5),
                    summary.latency(0.99),
                    baseline
                        .map(|(peer, best)| format!("{:.2}× {peer}", median / best))
                        .unwrap_or_default(),
                )?;
            }
        }
        writeln!(out, "\nErrors: {}", self.errors.len())?;
        for error in &self.errors {
            writeln!(out, "- {}", error.replace('\n', "\n  "))?;
        }
        Ok(out)
    }

    pub fn median(&self, row: &str, system: &str) -> Option<f64> {
        Some(self.summary(row, system).ok()??.median())
    }

    /// The peer with the highest rate, or the lowest cost, and its median.
    fn best_peer(&self, row: &str) -> Result<Option<(&'static str, f64)>> {
        let mut peers = Vec::new();
        for system in systems::ALL.iter().filter(|system| !system.is_ringkeep()) {
            peers.extend(self.summary(row, system.name())?.map(|summary| (system.name(), summary)));
        }
        let merit = |summary: &Summary| match summary.unit {
            Unit::PerSecond | Unit::Percent => summary.median(),
            _ => -summary.median(),
        };
        let best = peers.into_iter().max_by(|(_, a), (_, b)| merit(a).total_cmp(&merit(b)));
        Ok(best.map(|(name, summary)| (name, summary.median())))
    }

    fn summary(&self, row: &str, system: &str) -> Result<Option<Summary>> {
        let (mut unit, mut values, mut latencies_us) = (None, Vec::new(), Histogram::new(3)?);
        for (_, figure) in self.figures.iter().filter(|(s, f)| *s == system && f.row == row) {
            unit = Some(figure.unit);
            values.push(figure.value);
            figure.latencies_us.iter().try_for_each(|round| latencies_us.add(round))?;
        }
        values.sort_by(f64::total_cmp);
        Ok(unit.map(|unit| Summary { unit, values, latencies_us }))
    }
}

fn processor() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or("unknown processor", |(_, name)| name.trim()).to_owned()
}
