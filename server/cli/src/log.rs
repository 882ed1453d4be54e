//! The log of a command that runs for long.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::parse::LogFormat;

pub fn to_stderr(level: LevelFilter, format: LogFormat) {
    let libraries = level.min(LevelFilter::WARN);
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        // It would report a closed standard error there, with `eprintln!`, which panics.
        .log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.with_ansi(false).json().flatten_event(true).boxed(),
    };
    // A quieter log keeps its audit lines.
    let audit = if level == LevelFilter::OFF { level } else { LevelFilter::INFO };
    let filter = Targets::new()
        .with_targets([("ringkeep", level), ("audit", audit)])
        .with_default(libraries);
    tracing_subscriber::registry().with(filter).with(layer).init();
}
