//! `cluster init`: forms a cluster, and converges when repeated, interrupted or run twice at once.
//!
//! A node keeps the first map that it is given. Every run offers its map to the lowest node id
//! first and carries on with the map that node returns, so that node chooses between rival runs.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use ringkeep_cluster::{DEFAULT_REPLICAS, DEFAULT_SHARDS, name_groups};
use ringkeep_proto::HexId;
use ringkeep_proto::v1::ClusterMap;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admin::{Admin, CALL_TIMEOUT, Description, POLL_INTERVAL};
use crate::args::Shape;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A shorter wait is not worth a remark.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// The nodes that have answered, by the address that the user gave.
type Found<'a> = BTreeMap<&'a str, Description>;

pub async fn run(
    admin: &Admin,
    addresses: &[String],
    shape: Shape,
    timeout: Duration,
    out: Output,
) -> Result<Exit> {
    let (map, created) = form(admin, addresses, shape, timeout, out).await?;
    let cluster = HexId(map.cluster_id);
    let json = json!({
        "cluster_id": cluster.to_string(),
        "created": created,
        "nodes": map.members.len(),
        "shards": map.shard_count(),
        "replicas": map.replication,
    });
    let state = if created { "is ready" } else { "already exists, and is ready" };
    let tls = if admin.dialer.tls.is_some() { "  # with the same --tls-dir" } else { "" };
    let next = format!("Try: ringkeep cluster status --endpoints {}{tls}", addresses[0]);
    out.result(&json, format_args!("Cluster {cluster} {state}: {}.\n{next}", summary(&map)))?;
    Ok(Exit::Done)
}

pub fn summary(map: &ClusterMap) -> String {
    let (nodes, shards) = (counted(map.members.len(), "node"), counted(map.shard_count(), "shard"));
    format!("{nodes}, {shards}, {} of each", counted(map.replication, "replica"))
}

/// Returns the map once every group serves, and whether this call made it.
pub async fn form(
    admin: &Admin,
    addresses: &[String],
    shape: Shape,
    timeout: Duration,
    out: Output,
) -> Result<(ClusterMap, bool)> {
    if let Some(i) = (0..addresses.len()).find(|&i| addresses[..i].contains(&addresses[i])) {
        return Err(Failure::usage(format!("{} is listed twice; list it once", addresses[i])));
    }
    let mut wait = Wait { started: Instant::now(), timeout, noted: String::new(), out };
    let (found, existing) = find_nodes(admin, addresses, shape, &mut wait).await?;
    let is_new = existing.is_none();
    let mut map = existing.map_or_else(|| plan(&found, shape), Ok)?;
    let offered_id = map.cluster_id;

    let by_id: BTreeMap<_, _> = found.iter().map(|(&at, found)| (found.node.node_id, at)).collect();
    for (nth, &address) in by_id.values().enumerate() {
        let kept = loop {
            match admin.bootstrap(address, &map).await {
                Ok(kept) => break kept,
                Err(error) if error.code().is_final() => return Err(error.into()),
                Err(why) => wait.more(format!("{address} to join ({why})"), "see its log").await?,
            }
        };
        if nth == 0 && is_new {
            check_existing(&kept, &found, addresses.len(), shape)?;
            map = kept;
        } else if kept.cluster_id != map.cluster_id {
            return Err(two_clusters(("the other nodes", &map), (address, &kept)));
        }
    }

    let bar = out.progress("Electing leaders", Some(map.groups().count() as u64));
    let mut as_given = map.clone();
    as_given.members.iter_mut().for_each(|member| member.address = by_id[&member.node_id].into());
    loop {
        let survey = admin.survey(&as_given, CALL_TIMEOUT).await?;
        let groups = map.groups().map(|(group, _)| group);
        let (led, unled): (Vec<_>, Vec<_>) = groups.partition(|&g| survey.leader(g).is_some());
        if unled.is_empty() {
            let created = is_new && map.cluster_id == offered_id;
            return Ok((map, created));
        }
        bar.set_position(led.len() as u64);
        let advertised: Vec<_> = map.members.iter().map(|m| m.address.as_str()).collect();
        let remedy = format!("check that the nodes reach each other at {}", advertised.join(", "));
        wait.more("every shard to have a leader".into(), &remedy)
            .await
            .map_err(|failure| failure.and(format_args!("No leader: {}", name_groups(&unled))))?;
    }
}

async fn find_nodes<'a>(
    admin: &Admin,
    addresses: &'a [String],
    shape: Shape,
    wait: &mut Wait,
) -> Result<(Found<'a>, Option<ClusterMap>)> {
    let bar = wait.out.progress("Finding nodes", Some(addresses.len() as u64));
    loop {
        let timeout = CALL_TIMEOUT.min(wait.timeout);
        let answers = join_all(addresses.iter().map(|at| admin.describe(at, timeout))).await;
        let (mut found, mut missing) = (Found::new(), Vec::new());
        for (address, answer) in addresses.iter().zip(answers) {
            match answer {
                Ok(description) => drop(found.insert(address, description)),
                Err(error) if error.code().is_denial() => return Err(error.into()),
                Err(reason) => missing.push(format!("{address} ({reason})")),
            }
        }
        // What is wrong already would still be wrong after the wait.
        let existing = decide(&found, addresses.len(), shape)?;
        if missing.is_empty() {
            return Ok((found, existing));
        }
        bar.set_position(found.len() as u64);
        wait.more(missing.join(", "), "start `ringkeep serve` there, or correct the address")
            .await?;
    }
}

/// The map to carry on with, if any node has one. `found` holds some or all of `listed` nodes.
fn decide(found: &Found, listed: usize, shape: Shape) -> Result<Option<ClusterMap>> {
    let mut seen = BTreeMap::new();
    for (address, Description { node, .. }) in found {
        if let Some(first) = seen.insert(node.node_id, address) {
            return Err(Failure::usage(format!(
                "{first} and {address} are the same node; list each node once, and never copy a \
                 data directory"
            )));
        }
    }
    let maps = || found.iter().filter_map(|(&address, found)| Some((address, found.map.as_ref()?)));
    let Some(newest) = maps().max_by_key(|(_, map)| map.version) else {
        let (shards, replicas) = shape.or_default();
        return match ringkeep_cluster::validate_shape(listed, shards as usize, replicas) {
            Ok(()) => Ok(None),
            Err(error @ ringkeep_cluster::Error::TooFewNodes { .. }) => {
                Err(Failure::usage(format!("{error} with --replicas")))
            }
            Err(error) => Err(Failure::usage(error.to_string())),
        };
    };
    if let Some(other) = maps().find(|(_, map)| map.cluster_id != newest.1.cluster_id) {
        return Err(two_clusters(other, newest));
    }
    check_existing(newest.1, found, listed, shape)?;
    Ok(Some(newest.1.clone()))
}

/// Refuses a cluster that is not the one that was asked for.
fn check_existing(map: &ClusterMap, found: &Found, listed: usize, shape: Shape) -> Result<()> {
    let cluster = HexId(map.cluster_id);
    for (address, Description { node, .. }) in found {
        if map.member(node.node_id).is_some() {
            continue;
        }
        let remedy = match map.members.iter().find(|member| member.address == node.address) {
            Some(member) => format!(
                "a wiped node is a new node, so start it with the data directory of node {}, or \
                 let it replace that one with `ringkeep cluster add {address}`",
                HexId(member.node_id)
            ),
            None => "`cluster init` adds no nodes, so use `ringkeep cluster add`".into(),
        };
        return Err(Failure::other(format!(
            "{address} is a new node, not a member of the existing cluster {cluster}; {remedy}"
        )));
    }
    if listed != map.members.len() {
        let members: Vec<_> = map.members.iter().map(|member| member.address.as_str()).collect();
        return Err(Failure::other(format!(
            "cluster {cluster} already exists, with the nodes {}; list exactly those",
            members.join(" ")
        )));
    }
    let differs = |asked: Option<u32>, actual| asked.is_some_and(|asked| asked != actual);
    if differs(shape.shards, map.shard_count()) || differs(shape.replicas, map.replication) {
        return Err(Failure::other(format!(
            "cluster {cluster} already exists with --shards {} --replicas {}; leave those \
             flags out (`ringkeep cluster set` changes the replicas, and the shards are fixed)",
            map.shard_count(),
            map.replication
        )));
    }
    Ok(())
}

fn two_clusters((a, a_map): (&str, &ClusterMap), (b, b_map): (&str, &ClusterMap)) -> Failure {
    Failure::other(format!(
        "{a} and {b} are in different clusters, {} and {}; list the nodes of one cluster only",
        HexId(a_map.cluster_id),
        HexId(b_map.cluster_id)
    ))
}

fn plan(found: &Found, shape: Shape) -> Result<ClusterMap> {
    let cluster_id = getrandom::u64()
        .map_err(|error| Failure::other(format!("cannot draw a cluster id: {error}")))?;
    let members = found.values().map(|found| found.node.clone()).collect();
    let (shards, replicas) = shape.or_default();
    let map = ringkeep_cluster::bootstrap(cluster_id.max(1), members, shards, replicas)
        .map_err(|error| Failure::other(error.to_string()))?;
    // The nodes may run an older release than this command.
    let levels = found.values().map(|found| found.feature_level);
    Ok(ClusterMap { feature_level: levels.fold(map.feature_level, u32::min), ..map })
}

impl Shape {
    fn or_default(self) -> (u32, u32) {
        (self.shards.unwrap_or(DEFAULT_SHARDS), self.replicas.unwrap_or(DEFAULT_REPLICAS))
    }
}

/// The whole command's patience.
struct Wait {
    started: Instant,
    timeout: Duration,
    noted: String,
    out: Output,
}

impl Wait {
    /// Pauses before another try, or fails if the time is up.
    async fn more(&mut self, awaited: String, remedy: &str) -> Result<()> {
        let waited = self.started.elapsed();
        if waited >= self.timeout {
            return Err(Failure::other(format!(
                "gave up after {} of waiting for {awaited}; {remedy}, then run this command again",
                humantime::format_duration(self.timeout)
            )));
        }
        if waited >= QUIET_WAIT && awaited != self.noted {
            self.out.note(format_args!("Waiting for {awaited}"));
            self.noted = awaited;
        }
        sleep(POLL_INTERVAL).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringkeep_cluster::fixtures::{map, member};

    fn found(nodes: &[(u64, Option<ClusterMap>)]) -> Found<'static> {
        let described = nodes.iter().cloned().map(|(id, map)| Description {
            node: member(id),
            map,
            feature_level: 1,
            cluster_time_us: 0,
        });
        ["a:1", "b:1", "c:1"].into_iter().zip(described).collect()
    }

    #[test]
    fn an_interrupted_init_carries_on_with_the_same_map() {
        let any = Shape::default();
        assert_eq!(decide(&found(&[(1, None), (2, None), (3, None)]), 3, any).unwrap(), None);
        let partly = found(&[(1, None), (2, Some(map())), (3, None)]);
        assert_eq!(decide(&partly, 3, any).unwrap(), Some(map()));
        let same = Shape { shards: Some(2), replicas: Some(3) };
        assert_eq!(decide(&partly, 3, same).unwrap(), Some(map()));
    }

    #[test]
    fn each_conflict_is_refused_as_soon_as_it_shows() {
        let any = Shape::default();
        let member = || (1, Some(map()));
        let foreign = (2, Some(ClusterMap { cluster_id: 8, ..map() }));
        let mut wiped = found(&[member(), (9, None)]);
        wiped.get_mut("b:1").unwrap().node.address = "n2:1".into();
        for (found, listed, shape, expected) in [
            (found(&[]), 2, any, "3 replicas need 3 nodes"),
            (found(&[(1, None), (1, None)]), 3, any, "the same node"),
            (found(&[member(), foreign]), 3, any, "different clusters"),
            (found(&[member(), (9, None)]), 4, any, "adds no nodes"),
            (wiped, 3, any, "wiped"),
            (found(&[member()]), 1, any, "list exactly those"),
            (found(&[member()]), 3, Shape { shards: Some(4), ..any }, "--shards 2"),
            (found(&[member()]), 3, Shape { replicas: Some(1), ..any }, "--replicas 3"),
        ] {
            let message = decide(&found, listed, shape).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }
}
