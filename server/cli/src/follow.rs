//! `follow`: runs a follower of a database, or only checks that one could run.

use std::sync::Arc;

use ringkeep_follow::{Problem, Rules, Severity};
use serde_json::json;
use tracing::level_filters::LevelFilter;

use crate::args::Follow;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, printable_lines};
use crate::parse::{self, LogFormat};
use crate::settings::Settings;
use crate::signal::stop_requested;
use crate::target::Target;

pub async fn run(args: Follow, settings: &Settings, target: &Target, out: Output) -> Result<Exit> {
    let rules = Arc::new(Rules::load(&args.rules).map_err(Failure::usage)?);
    let level = settings.get("log_level", args.log_level, parse::log_level)?;
    let format = settings.get("log_format", args.log_format, parse::log_format)?;
    let client = target.connect().await?;
    let problems = ringkeep_follow::check(&rules, &client).await;
    let problems = problems.map_err(|error| Failure::unavailable(format!("{error:#}")))?;
    let report = String::from_iter(problems.iter().map(|problem| show(problem, &args)));
    if args.check {
        let verdict = match problems.len() {
            0 => format!("The follower {} can run.", rules.name()),
            count => format!("Found {}.", counted(count, "problem")),
        };
        out.result(
            &json!({ "problems": problems }),
            printable_lines((report + &verdict).as_bytes()),
        )?;
        return Ok(Exit::done_if(problems.is_empty()));
    }
    if problems.iter().any(|problem| problem.severity == Severity::Error) {
        return Err(Failure::refused(
            "cannot_follow",
            format!(
                "changes would be missed, writes refused, or stored keys lost:\n{}",
                report.trim_end()
            ),
        ));
    }
    let usual = if out.json { LogFormat::Json } else { LogFormat::Text };
    crate::log::to_stderr(level.unwrap_or(LevelFilter::INFO), format.unwrap_or(usual));
    problems.iter().for_each(|problem| tracing::warn!(fix = problem.fix, "{}", problem.message));
    let stop = stop_requested()?;
    tokio::select! {
        () = stop => {}
        never = ringkeep_follow::follow(rules, client.clone()) => match never {},
    }
    // So that a standby need not wait for the lock to run out.
    client.close().await;
    Ok(Exit::Done)
}

fn show(Problem { severity, line, message, fix, .. }: &Problem, args: &Follow) -> String {
    let severity = if *severity == Severity::Error { "error" } else { "warning" };
    let place =
        line.map(|line| format!("{}, line {line}: ", args.rules.display())).unwrap_or_default();
    let fix = String::from_iter(
        fix.iter().flat_map(|fix| fix.lines()).map(|line| format!("    {line}\n")),
    );
    format!("{severity}: {place}{message}\n{fix}")
}
