//! `cluster add`, `remove` and `set`: each shows its plan, has the cluster commit the change, and
//! waits for the replicas to move. Each says what should be so, and can thus be repeated.

use std::time::Duration;

use bytesize::ByteSize;
use ringkeep_cluster::health::Health;
use ringkeep_cluster::{Survey, new_replicas};
use ringkeep_proto::v1::{ChangeRequest, ClusterMap, Member, MemberState};
use ringkeep_proto::{HexId, META_GROUP};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admin::{Admin, CALL_TIMEOUT, Description, POLL_INTERVAL};
use super::init::summary;
use super::wait::until_settled;
use crate::args::{Change, ChangeOptions};
use crate::confirm::confirm;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, printable, table};

/// For a node that was started a moment ago.
const START_WAIT: Duration = Duration::from_secs(10);

/// Its fields are the JSON of a plan.
#[derive(Serialize)]
struct Plan {
    nodes: Vec<NodePlan>,
    replicas: u32,
    rebuild_after_ms: u64,
    /// Of shards, and their keys and values.
    replicas_to_copy: usize,
    bytes_to_copy: u64,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct NodePlan {
    node_id: String,
    address: String,
    /// "joins", "leaves" or "stays".
    change: &'static str,
    weight: u32,
    replicas_before: usize,
    replicas_after: usize,
}

pub async fn run(
    command: Change,
    admin: &Admin,
    timeout: Option<Duration>,
    out: Output,
) -> Result<Exit> {
    let found = admin.find(CALL_TIMEOUT).await?;
    let (map, survey) = (&found.map, admin.survey(&found.map, CALL_TIMEOUT).await?);
    let mut request = ChangeRequest::default();
    let ChangeOptions { caution, no_wait } = match command {
        Change::Add { addresses, options } => {
            for address in &addresses {
                let new = await_node(admin, address, timeout.unwrap_or(START_WAIT), out).await?;
                request.add.push(check_newcomer(address, new, map, &survey)?);
            }
            options
        }
        Change::Remove { nodes, options } => {
            for node in &nodes {
                request.remove_node_ids.extend(identify(admin, node, map, true).await?);
            }
            options
        }
        Change::Set { settings, options } => {
            for (node, weight) in &settings.weight {
                request.weights.extend(
                    identify(admin, node, map, false).await?.into_iter().map(|id| (id, *weight)),
                );
            }
            request.replication = settings.replicas;
            request.rebuild_after_ms = settings.rebuild_after.map(|after| after.as_millis() as u64);
            options
        }
    };

    let planned = admin.change(&found, ChangeRequest { dry_run: true, ..request.clone() }).await?;
    // The cluster takes seconds to count a node as down, and this survey is fresh.
    let down =
        map.members.iter().map(|member| member.node_id).filter(|&id| survey.node(id).is_err());
    ringkeep_cluster::change(map, &request, &down.collect())
        .map_err(|error| Failure::refused("unsafe_change", error.to_string()))?;
    let plan = Plan::new(map, &planned, &survey);
    if caution.dry_run {
        let text = format!("{}\n\nThis was a dry run; nothing has changed.", plan.render());
        return out.result(&json!({ "dry_run": true, "plan": plan }), text).map(|()| Exit::Done);
    }
    if planned.version > map.version {
        confirm(caution, &plan.render(), "Change the cluster?", out)?;
    }
    let mut latest = admin.change(&found, request).await?;
    if !no_wait {
        latest = until_settled(admin, latest, Health::Degraded, timeout, out).await?;
    }
    let moving = latest.moving_groups().count();
    let mut text = match moving {
        0 => format!("Done: {}.", summary(&latest)),
        _ => "The change is made, and replicas are moving; `ringkeep cluster wait` waits for them."
            .into(),
    };
    for gone in map.members.iter().filter(|old| latest.member(old.node_id).is_none()) {
        if survey.node(gone.node_id).is_ok() {
            text += &format!("\nStop the node at {}, and delete its data directory.", gone.address);
        }
    }
    let json = json!({ "dry_run": false, "plan": plan, "map_version": latest.version, "finished": moving == 0 });
    out.result(&json, text).map(|()| Exit::Done)
}

async fn await_node(
    admin: &Admin,
    address: &str,
    patience: Duration,
    out: Output,
) -> Result<Description> {
    let (began, _bar) = (Instant::now(), out.progress("Waiting for the new node", None));
    loop {
        match admin.describe(address, CALL_TIMEOUT).await {
            Ok(description) => return Ok(description),
            Err(error) if error.code().is_denial() => return Err(error.into()),
            Err(cause) if began.elapsed() >= patience => {
                return Err(Failure::unavailable(format!(
                    "cannot reach {address} ({cause}); start `ringkeep serve` there, or correct the address"
                )));
            }
            Err(_) => sleep(POLL_INTERVAL).await,
        }
    }
}

fn check_newcomer(
    address: &str,
    new: Description,
    map: &ClusterMap,
    survey: &Survey,
) -> Result<Member> {
    let is_rival = |member: &&Member| {
        member.node_id != new.node.node_id
            && member.address.eq_ignore_ascii_case(&new.node.address)
            && survey.node(member.node_id).is_ok()
    };
    let problem = match (&new.map, map.members.iter().find(is_rival)) {
        (Some(own), _) if own.cluster_id != map.cluster_id => format!(
            "is a node of another cluster, {}; start it with an empty data directory",
            HexId(own.cluster_id)
        ),
        (_, Some(rival)) => {
            format!(
                "advertises {}, where a member is running; correct its --advertise",
                rival.address
            )
        }
        _ if new.feature_level < map.feature_level => format!(
            "offers feature level {}, and the cluster uses {}; upgrade it, and leave out --feature-level",
            new.feature_level, map.feature_level
        ),
        _ => return Ok(new.node),
    };
    Err(Failure::refused("invalid_argument", format!("{address} {problem}")))
}

/// The member that an address or an id means. With `may_be_gone`, one that has left means none.
async fn identify(
    admin: &Admin,
    name: &str,
    map: &ClusterMap,
    may_be_gone: bool,
) -> Result<Option<u64>> {
    let find = |is_meant: &dyn Fn(&Member) -> bool| {
        // A member and its replacement share an address, and the one that stays is meant.
        let members = map.members.iter().filter(|member| is_meant(member));
        let member = members.min_by_key(|member| member.state() == MemberState::Leaving);
        let is_gone = may_be_gone && map.former_members.iter().any(is_meant);
        (member.is_some() || is_gone).then(|| member.map(|member| member.node_id))
    };
    if let Some(known) =
        find(&|m| m.address.eq_ignore_ascii_case(name) || HexId(m.node_id).to_string() == name)
    {
        return Ok(known);
    }
    // It may be another address of a running member.
    let there =
        admin.describe(name, CALL_TIMEOUT).await.ok().filter(|_| !admin.dialer.is_proxied());
    there.and_then(|there| find(&|member| member.node_id == there.node.node_id)).ok_or_else(|| {
        let members =
            Vec::from_iter(map.members.iter().map(|member| member.address.as_str())).join(", ");
        Failure::refused(
            "invalid_argument",
            format!("{name} is not a member; the members are {members}"),
        )
    })
}

impl Plan {
    fn new(map: &ClusterMap, next: &ClusterMap, survey: &Survey) -> Self {
        let held = |map: &ClusterMap, node_id| {
            map.shards
                .iter()
                .flat_map(|shard| &shard.replicas)
                .filter(|r| r.node_id == node_id)
                .count()
        };
        let gone = map.members.iter().filter(|old| next.member(old.node_id).is_none());
        let node = |member: &Member| NodePlan {
            node_id: HexId(member.node_id).to_string(),
            address: member.address.clone(),
            change: match (
                map.member(member.node_id),
                next.member(member.node_id).map(Member::state),
            ) {
                (_, None | Some(MemberState::Leaving)) => "leaves",
                (None, _) => "joins",
                _ => "stays",
            },
            weight: member.weight,
            replicas_before: held(map, member.node_id),
            replicas_after: held(next, member.node_id),
        };
        let mut nodes: Vec<_> = next.members.iter().chain(gone).map(node).collect();
        nodes.sort_by(|a, b| a.address.cmp(&b.address));
        let copied =
            || new_replicas(map, next).map(|(group, _)| group).filter(|&group| group != META_GROUP);
        let mut warnings: Vec<_> = map.members.iter().filter_map(|m| survey.absence(m)).collect();
        if next.replication == 1 && map.replication > 1 {
            warnings.push("with one replica, the loss of any disk loses data".into());
        }
        let moving = map.moving_groups().count();
        warnings.extend(
            (moving > 0).then(|| {
                format!("{} still to move from an earlier change", counted(moving, "shard"))
            }),
        );
        Self {
            warnings,
            nodes,
            replicas: next.replication,
            rebuild_after_ms: next.rebuild_after_ms,
            replicas_to_copy: copied().count(),
            bytes_to_copy: copied().filter_map(|shard| Some(survey.leader(shard)?.1.bytes)).sum(),
        }
    }

    fn render(&self) -> String {
        let row = |node: &NodePlan| {
            let replicas = format!("{} -> {}", node.replicas_before, node.replicas_after);
            vec![
                node.address.clone(),
                node.node_id.clone(),
                node.change.into(),
                node.weight.to_string(),
                replicas,
            ]
        };
        let rebuild = match self.rebuild_after_ms {
            0 => "never rebuilt".into(),
            ms => {
                format!("rebuilt after {}", humantime::format_duration(Duration::from_millis(ms)))
            }
        };
        let text = format!(
            "Plan: copy {} ({}). Each shard will have {}; a dead node's are {rebuild}.\n\n{}",
            counted(self.replicas_to_copy, "replica"),
            ByteSize(self.bytes_to_copy),
            counted(self.replicas, "replica"),
            table(&["ADDRESS", "NODE", "CHANGE", "WEIGHT", "REPLICAS"], self.nodes.iter().map(row)),
        );
        self.warnings
            .iter()
            .fold(text, |text, warning| format!("{text}\nNote: {}", printable(warning)))
    }
}
