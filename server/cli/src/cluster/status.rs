//! `cluster status`: asks every member at once, and shows the verdict before the details.

use std::time::Duration;

use bytesize::ByteSize;
use ringkeep_cluster::health::{Health, Node, Report, assess};
use ringkeep_cluster::{NodeState, name_groups};
use ringkeep_proto::v1::ClusterMap;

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
    out.result(&report, render(&found.map, &report))?;
    Ok(Exit::done_if(report.healthy || !check))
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
    let mut text = format!(
        "Cluster {} is {verdict}.{margin}\n{}; {}.\n\n{}",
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
