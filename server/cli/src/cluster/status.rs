//! `cluster status`: asks every member at once, and shows the verdict before the details.

use std::time::Duration;

use bytesize::ByteSize;
use ringkeep_cluster::health::{Group, Health, Node, Report, assess};
use ringkeep_cluster::{NodeState, name_groups};
use ringkeep_proto::schedule::BackupStatus;
use ringkeep_proto::v1::ClusterMap;
use ringkeep_routing::WireClient;
use serde_json::json;

use super::admin::Admin;
use super::init::summary;
use crate::backup::restore;
use crate::failure::{Exit, Result};
use crate::output::{Output, counted, printable, table};

pub async fn run(admin: &Admin, check: bool, timeout: Duration, out: Output) -> Result<Exit> {
    let found = admin.find(timeout).await?;
    let mut report = assess(&found.map, &admin.survey(&found.map, timeout).await?);
    if report.health != Health::Unavailable && restore::is_unfinished(admin, &found).await {
        report.problems.push(restore::UNFINISHED.into());
        (report.health, report.healthy) = (Health::Degraded, false);
    }
    let mut backups = None;
    if report.health != Health::Unavailable {
        let client = WireClient::from_map(found.map.clone(), admin.dialer.clone());
        let client = client.with_timeout(timeout);
        let (status, restores) = tokio::join!(
            client.forward(BackupStatus::read()),
            restore::unfinished_namespaces(&client)
        );
        backups = BackupStatus::found_in(status);
        report.warnings.extend(restores);
    }
    report.warnings.extend(backups.iter().flat_map(|b| backup_warnings(b, found.cluster_time_us)));
    let (mut json, mut text) = (json!(report), render(&found.map, &report));
    if let Some(BackupStatus { latest, latest_at_us, latest_bytes, .. }) =
        backups.filter(|b| b.latest_at_us > 0)
    {
        text += &format!(
            "\n\nThe latest backup is {} ({}).",
            printable(&latest),
            ByteSize(latest_bytes)
        );
        json["backup"] =
            json!({ "name": latest, "taken_at_us": latest_at_us, "bytes": latest_bytes });
    }
    out.result(&json, text)?;
    Ok(Exit::done_if(report.healthy || !check))
}

fn backup_warnings(status: &BackupStatus, now_us: u64) -> impl Iterator<Item = String> {
    let age = Duration::from_secs(status.age_us(now_us) / 1_000_000);
    let late = (status.age_us(now_us) > status.max_age_us()).then(|| {
        format!("no scheduled backup has been taken for {}", humantime::format_duration(age))
    });
    let failed = (!status.problem.is_empty())
        .then(|| format!("the last scheduled backup has failed: {}", status.problem));
    late.into_iter().chain(failed)
}

fn render(map: &ClusterMap, report: &Report) -> String {
    let verdict = match report.health {
        Health::Healthy => "healthy".into(),
        Health::Degraded => "DEGRADED, though every shard serves".into(),
        Health::Unavailable => {
            let unled = report.shards.iter().filter(|shard| shard.leader.is_none()).count();
            format!("UNAVAILABLE for {unled} of {}", counted(report.shards.len(), "shard"))
        }
    };
    let header = [
        "ADDRESS", "NODE", "STATE", "ZONE", "WEIGHT", "RELEASE", "ENGINE", "REPLICAS", "LEADERS",
        "KEYS", "FULL", "FREE", "CLOCK",
    ];
    let margin = match report.health {
        Health::Unavailable => String::new(),
        _ => format!(" {}", report.tolerates.sentence()),
    };
    let is_counted = |shard: &Group| shard.replicas.iter().any(|replica| replica.live.is_some());
    let at_least = if report.shards.iter().all(is_counted) { "" } else { "at least " };
    let mut text = format!(
        "Cluster {} is {verdict}.{margin}\n{}; {at_least}{}.\n\n{}",
        report.cluster_id,
        summary(map),
        counted(report.keys, "key"),
        table(&header, report.nodes.iter().map(row))
    );
    let moving = Vec::from_iter((!report.moving.is_empty()).then(|| name_groups(&report.moving)));
    for (title, lines) in [
        ("Moving", &moving),
        ("Problems", &report.problems),
        ("Warnings", &report.warnings),
        ("Next", &report.next_steps),
    ] {
        if !lines.is_empty() {
            text += &format!(
                "\n\n{title}:\n  {}",
                Vec::from_iter(lines.iter().map(printable)).join("\n  ")
            );
        }
    }
    text
}

fn row(node: &Node) -> Vec<String> {
    let state = match node.state {
        NodeState::Up => "up",
        NodeState::Down => "down",
        NodeState::OtherNode => "other_node",
        NodeState::OtherCluster => "other_cluster",
        NodeState::Uninitialized => "uninitialized",
    };
    let live = node.live.as_ref();
    let disk = live.and_then(|live| live.disk.as_ref());
    let cells = [
        Some(node.address.clone()),
        Some(node.node_id.clone()),
        Some(if node.membership == "active" {
            state.into()
        } else {
            format!("{state},{}", node.membership)
        }),
        Some(node.zone.clone()).filter(|zone| !zone.is_empty()),
        Some(node.weight.to_string()),
        live.map(|live| live.version.clone()),
        live.map(|live| live.engine.clone()),
        Some(node.replicas.to_string()),
        live.map(|live| live.leaders.to_string()),
        live.map(|live| live.keys.to_string()),
        disk.map(|disk| format!("{}%", disk.percent_full)),
        disk.map(|disk| ByteSize(disk.free_bytes).to_string().replace(' ', "")),
        live.map(|live| format!("{:+}ms", live.wall_clock_offset_ms)),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into())).into()
}
