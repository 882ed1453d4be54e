//! `cluster top`: the hot keys and the latest slow operations, from every member.

use std::time::Duration;

use ringkeep_cluster::activity::{Activity, HotKey, SlowOperation};
use ringkeep_proto::v1::StatusRequest;
use serde_json::json;

use super::admin::Admin;
use crate::failure::{Exit, Result};
use crate::output::{Output, table, timestamp};

pub async fn run(admin: &Admin, timeout: Duration, out: Output) -> Result<Exit> {
    let map = admin.find(timeout).await?.map;
    let survey =
        ringkeep_node::survey(&admin.dialer, &map, StatusRequest { with_traffic: true }, timeout)
            .await?;
    for member in &map.members {
        if let Err(absence) = survey.node(member.node_id) {
            out.note(format_args!("{} is left out: it {}", member.address, absence.reason));
        }
    }
    let activity = Activity::of(&map, &survey);

    let hot = |HotKey { namespace, key, calls_per_second }: &HotKey| {
        vec![calls_per_second.to_string(), namespace.clone(), key.clone()]
    };
    let slow = |slow: &SlowOperation| {
        let SlowOperation { address, operation, shard, namespace, key, .. } = slow;
        let (ended, took) = (timestamp(slow.ended_at_us), format!("{}ms", slow.took_us / 1_000));
        vec![
            ended,
            took,
            address.clone(),
            operation.clone(),
            shard.to_string(),
            namespace.clone(),
            key.clone(),
        ]
    };
    let section = |header: &[&str], rows: Vec<Vec<String>>| {
        if rows.is_empty() { " none".into() } else { format!("\n{}", table(header, rows)) }
    };
    let hot =
        section(&["CALLS/S", "NAMESPACE", "KEY"], activity.hot_keys.iter().map(hot).collect());
    let header = ["ENDED", "TOOK", "NODE", "OPERATION", "SHARD", "NAMESPACE", "KEY"];
    let slow = section(&header, activity.slow_operations.iter().map(slow).collect());
    let Activity { hot_keys, slow_operations, calls_by_node, .. } = &activity;
    let json = json!({ "hot_keys": hot_keys, "slow_operations": slow_operations, "calls_by_node": calls_by_node });
    out.result(&json, format_args!("Hot keys:{hot}\n\nSlow operations:{slow}"))?;
    Ok(Exit::Done)
}
