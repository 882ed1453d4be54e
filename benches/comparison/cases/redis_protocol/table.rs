//! This case's table: each rate beside its baseline's, and their ratio beside its target.

use std::fmt::Write;

use anyhow::Result;

use super::benchmark::{KEYS, VALUE_BYTES};
use super::rows::{self, Baseline};
use super::{DEFAULT_ENGINE, KVROCKS, PEER, seconds};
use crate::report::{Report, Summary, Unit};
use crate::{Options, systems};

pub fn has_row(name: &str) -> bool {
    rows::ALL.iter().any(|row| row.name == name)
}

/// Writes a table for each engine that was measured.
pub fn write(out: &mut String, report: &Report, options: &Options) -> Result<()> {
    let was_measured = |name: &str| {
        report.figures.iter().any(|(system, figure)| *system == name && has_row(&figure.row))
    };
    let engines = systems::ALL.iter().filter(|system| system.is_ringkeep());
    let mut engines = Vec::from_iter(engines.map(|system| system.name()));
    engines.retain(|engine| was_measured(engine));
    if engines.is_empty() && was_measured(PEER) {
        engines.push(DEFAULT_ENGINE);
    }
    engines.into_iter().try_for_each(|engine| write_engine(out, report, engine, options))
}

fn write_engine(out: &mut String, report: &Report, engine: &str, options: &Options) -> Result<()> {
    writeln!(
        out,
        "\n`valkey-benchmark -r {KEYS} -d {VALUE_BYTES} --duration {}`. Medians, with the lowest \
         and highest round. CPU is that of all three servers, for one call.\n",
        seconds(options),
    )?;
    writeln!(
        out,
        "| Row | Load | Ringkeep on {engine} | CPU | Baseline | Its rate | Its CPU | Ratio | Target \
         | Met | Kvrocks | Its CPU |"
    )?;
    writeln!(out, "|---|---|--:|--:|---|--:|--:|--:|--:|---|--:|--:|")?;
    for row in rows::chosen(&options.rows) {
        let own = report.summary(row.name, engine)?;
        let (baseline_name, baseline) = match row.baseline {
            Some(Baseline::Valkey) => (PEER, report.summary(row.name, PEER)?),
            Some(Baseline::Row(name)) => (name, report.summary(name, engine)?),
            None => ("", None),
        };
        let both = own.as_ref().zip(baseline.as_ref());
        let ratio = both.map(|(own, baseline)| own.median() / baseline.median());
        let is_whole = |summary: &Summary| summary.rounds() as u64 == options.rounds;
        let is_complete = both.is_some_and(|(own, baseline)| is_whole(own) && is_whole(baseline));
        let verdict = match (row.target, ratio) {
            (None, _) => "",
            _ if !is_complete => "incomplete",
            (Some(target), Some(ratio)) if ratio >= target => "yes",
            _ => "no",
        };
        let show =
            |ratio: Option<f64>| ratio.map_or(String::new(), |ratio| Unit::Ratio.show(ratio));
        writeln!(
            out,
            "| {} | {} | {} | {baseline_name} | {} | {} | {} | {verdict} | {} |",
            row.name,
            row.title(),
            rate_and_cpu(own.as_ref()),
            rate_and_cpu(baseline.as_ref()),
            show(ratio),
            show(row.target),
            rate_and_cpu(report.summary(row.name, KVROCKS)?.as_ref()),
        )?;
    }
    Ok(())
}

/// Two cells.
fn rate_and_cpu(summary: Option<&Summary>) -> String {
    let Some(summary) = summary else { return " | ".to_owned() };
    let (lowest, highest) = summary.spread();
    let cpu = summary.cpu_us_a_call().map_or(String::new(), |cpu| format!("{cpu:.1} µs"));
    format!("{} ({lowest:.0} to {highest:.0}) | {cpu}", Unit::PerSecond.show(summary.median()))
}
