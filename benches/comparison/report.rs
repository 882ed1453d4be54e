//! The figures of all rounds, as Markdown.

use std::fmt::Write;
use std::{fs, thread};

use anyhow::Result;
use hdrhistogram::Histogram;

use crate::cases::redis_protocol;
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
    /// Of all servers together.
    pub cpu_us_a_call: Option<f64>,
}

impl Figure {
    pub fn new(row: impl Into<String>, unit: Unit, value: f64) -> Self {
        Self { row: row.into(), unit, value, latencies_us: None, cpu_us_a_call: None }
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
pub struct Summary {
    unit: Unit,
    /// Sorted, and not empty.
    values: Vec<f64>,
    /// Sorted. Empty if the case does not measure it.
    cpu_us_a_call: Vec<f64>,
    /// Of all rounds together.
    latencies_us: Histogram<u64>,
}

impl Summary {
    pub fn median(&self) -> f64 {
        median(&self.values)
    }

    pub fn rounds(&self) -> usize {
        self.values.len()
    }

    /// The lowest and the highest round.
    pub fn spread(&self) -> (f64, f64) {
        (self.values[0], self.values[self.rounds() - 1])
    }

    /// The median of the rounds.
    pub fn cpu_us_a_call(&self) -> Option<f64> {
        (!self.cpu_us_a_call.is_empty()).then(|| median(&self.cpu_us_a_call))
    }

    fn latency(&self, quantile: f64) -> String {
        if self.latencies_us.is_empty() {
            return String::new();
        }
        format!("{:.2} ms", self.latencies_us.value_at_quantile(quantile) as f64 / 1e3)
    }
}

impl Report {
    pub fn add_error(&mut self, system: &str, round: usize, error: &anyhow::Error) {
        let error = format!("{system}, round {round}: {error:#}");
        eprintln!("{error}");
        self.errors.push(error);
    }

    pub fn to_markdown(&self, options: &Options) -> Result<String> {
        let mut out = format!(
            "Three processes on loopback and one client, sharing {} cores ({}).\n",
            thread::available_parallelism()?,
            processor(),
        );
        self.write_table(&mut out, options)?;
        redis_protocol::table::write(&mut out, self, options)?;
        writeln!(out, "\nErrors: {}", self.errors.len())?;
        for error in &self.errors {
            writeln!(out, "- {}", error.replace('\n', "\n  "))?;
        }
        Ok(out)
    }

    /// Of every case that has no table of its own.
    fn write_table(&self, out: &mut String, options: &Options) -> Result<()> {
        let mut rows = Vec::new();
        for (_, figure) in &self.figures {
            if !rows.contains(&&figure.row) && !redis_protocol::table::has_row(&figure.row) {
                rows.push(&figure.row);
            }
        }
        if rows.is_empty() {
            return Ok(());
        }
        writeln!(
            out,
            "\n{}-byte values, {} keys unless stated, {} s a measurement.\n",
            workload::VALUE_BYTES,
            workload::KEYS,
            options.span().as_secs(),
        )?;
        writeln!(
            out,
            "| Case | System | Median | Spread | Rounds | p50 | p99 | To etcd | To the best peer |"
        )?;
        writeln!(out, "|---|---|--:|--:|--:|--:|--:|--:|--:|")?;
        for row in rows {
            let etcd = self.median(row, "etcd").filter(|&etcd| etcd > 0.0);
            let baseline = self.best_peer(row)?.filter(|&(_, best)| best > 0.0);
            for system in systems::ALL.iter().map(|system| system.name()) {
                let Some(summary) = self.summary(row, system)? else { continue };
                let (unit, rounds, median) = (summary.unit, summary.rounds(), summary.median());
                let (lowest, highest) = summary.spread();
                writeln!(
                    out,
                    "| {row} | {system} | {} | {} to {} | {rounds} | {} | {} | {} | {} |",
                    unit.show(median),
                    unit.show(lowest),
                    unit.show(highest),
                    summary.latency(0.5),
                    summary.latency(0.99),
                    etcd.map(|etcd| Unit::Ratio.show(median / etcd)).unwrap_or_default(),
                    baseline
                        .map(|(peer, best)| format!("{:.2}× {peer}", median / best))
                        .unwrap_or_default(),
                )?;
            }
        }
        Ok(())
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

    pub fn summary(&self, row: &str, system: &str) -> Result<Option<Summary>> {
        let (mut unit, mut values, mut latencies_us) = (None, Vec::new(), Histogram::new(3)?);
        let mut cpu_us_a_call = Vec::new();
        for (_, figure) in self.figures.iter().filter(|(s, f)| *s == system && f.row == row) {
            unit = Some(figure.unit);
            values.push(figure.value);
            cpu_us_a_call.extend(figure.cpu_us_a_call);
            figure.latencies_us.iter().try_for_each(|round| latencies_us.add(round))?;
        }
        values.sort_by(f64::total_cmp);
        cpu_us_a_call.sort_by(f64::total_cmp);
        Ok(unit.map(|unit| Summary { unit, values, cpu_us_a_call, latencies_us }))
    }
}

fn median(sorted: &[f64]) -> f64 {
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

fn processor() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or("unknown processor", |(_, name)| name.trim()).to_owned()
}
