//! Waits for moves to end. The cluster makes them, so waiting can be given up and taken up freely.

use std::time::Duration;

use ringkeep_cluster::health::{Health, Report, assess};
use ringkeep_proto::v1::ClusterMap;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admin::{Admin, CALL_TIMEOUT, POLL_INTERVAL};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted};
use crate::signal::interruptible;

/// Between remarks, which also show progress where there is no terminal for a bar.
const NOTE_INTERVAL: Duration = Duration::from_secs(5);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);
/// For nodes that have just started to form their cluster. Wrong endpoints are reported after it.
const FORMING_WAIT: Duration = Duration::from_secs(15);

/// `cluster wait`.
pub async fn run(admin: &Admin, timeout: Option<Duration>, out: Output) -> Result<Exit> {
    let deadline = Instant::now() + timeout.map_or(FORMING_WAIT, |own| own.min(FORMING_WAIT));
    let map = loop {
        match admin.find(CALL_TIMEOUT).await {
            Err(failure) if failure.code == "unavailable" && Instant::now() < deadline => {
                sleep(POLL_INTERVAL).await;
            }
            found => break found?.map,
        }
    };
    let map = until_settled(admin, map, Health::Healthy, timeout, out).await?;
    let json = json!({ "healthy": true, "map_version": map.version });
    out.result(&json, "The cluster is healthy, and no replica is moving.")?;
    Ok(Exit::Done)
}

/// Returns the first map after `map` with no move in it, once the cluster is as good as `health`.
pub async fn until_settled(
    admin: &Admin,
    mut map: ClusterMap,
    health: Health,
    timeout: Option<Duration>,
    out: Output,
) -> Result<ClusterMap> {
    let (began, total) = (Instant::now(), map.moving_groups().count());
    let (bar, mut note_at) =
        (out.progress("Moving shards", Some(total as u64)), began + NOTE_INTERVAL);
    let wait = async {
        loop {
            let awaited = match look(admin, &mut map).await {
                Ok(Some(report)) if report.moving.is_empty() && report.health <= health => {
                    return Ok(map);
                }
                Ok(Some(report)) => awaited(&report),
                Ok(None) => "every running node to have the new map".into(),
                Err(failure) if failure.code == "unavailable" => {
                    format!("the cluster: {}", failure.message)
                }
                Err(failure) => return Err(failure),
            };
            bar.set_position(total.saturating_sub(map.moving_groups().count()) as u64);
            if let Some(timeout) = timeout.filter(|&timeout| began.elapsed() >= timeout) {
                let timeout = humantime::format_duration(timeout);
                return Err(Failure::other(format!(
                    "gave up after {timeout} of waiting for {awaited}"
                )));
            }
            if Instant::now() >= note_at {
                note_at += NOTE_INTERVAL;
                bar.suspend(|| {
                    out.notice("waiting", &awaited, format_args!("Waiting for {awaited}"))
                });
            }
            sleep(2 * POLL_INTERVAL).await;
        }
    };
    let carry_on = |failure: Failure| {
        failure.and("The cluster carries on; `ringkeep cluster wait` waits again.")
    };
    interruptible(wait).await.map_err(carry_on)
}

/// Brings `map` up to date. `None` while some node is behind it.
async fn look(admin: &Admin, map: &mut ClusterMap) -> Result<Option<Report>> {
    let found = admin.find_again(map).await?.map;
    if found.version > map.version {
        *map = found;
    }
    let survey = admin.survey(map, SURVEY_TIMEOUT).await?;
    let is_known = survey.statuses().all(|status| status.map_version >= map.version);
    Ok((is_known || map.moving_groups().next().is_some()).then(|| assess(map, &survey)))
}

fn awaited(report: &Report) -> String {
    let what = match report.moving.len() {
        0 => "the cluster to recover".into(),
        moving => format!("{} to move", counted(moving, "shard")),
    };
    report.problems.iter().take(3).fold(what, |text, problem| format!("{text}; {problem}"))
}
