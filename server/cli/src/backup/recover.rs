//! `cluster recover`: a backup from whatever replicas survive.
//!
//! It goes into a new cluster rather than mending the old one in place. So the lost nodes can never
//! come back as a rival majority, fencing tokens still rise, and old watch cursors are refused.

use std::path::Path;

use ringkeep_cluster::{Survey, address_of, name_groups};
use ringkeep_proto::v1::{ClusterMap, ExportShardRequest, Placement};
use serde::Serialize;
use serde_json::json;

use super::save::{Backup, LEADER_WAIT};
use crate::args::Caution;
use crate::cluster::admin::{Admin, CALL_TIMEOUT};
use crate::confirm::confirm;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, timestamp};
use crate::signal::interruptible;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    /// It still has a majority, so nothing of it is lost.
    Leader,
    /// The node whose log goes furthest.
    Survivor(u64),
    Nowhere,
}

/// Its fields are the JSON of the result. Each lists shards.
#[derive(Default, Serialize)]
struct Plan {
    whole: Vec<u32>,
    from_a_survivor: Vec<u32>,
    lost: Vec<u32>,
}

fn source_of(survey: &Survey, shard: u32, placement: &Placement) -> Source {
    let replicas =
        placement.all().filter_map(|r| Some((survey.replica(r.node_id, shard)?, r.node_id)));
    // A leader serves on for a moment after it has lost its majority.
    let voters = replicas.clone().filter(|(status, _)| status.voter).count() as u32;
    let is_served = survey.leader(shard).is_some_and(|(_, leader)| 2 * voters > leader.voters);
    let furthest =
        replicas.map(|(status, node_id)| (status.last_term, status.last_index, node_id)).max();
    match furthest {
        _ if is_served => Source::Leader,
        Some((_, 1.., node_id)) => Source::Survivor(node_id),
        _ => Source::Nowhere,
    }
}

impl Plan {
    fn of(sources: &[Source]) -> Self {
        let mut plan = Self::default();
        for (shard, source) in (0..).zip(sources) {
            match source {
                Source::Leader => plan.whole.push(shard),
                Source::Survivor(_) => plan.from_a_survivor.push(shard),
                Source::Nowhere => plan.lost.push(shard),
            }
        }
        plan
    }

    fn caveats(&self) -> Vec<String> {
        let caveats = [
            (
                &self.from_a_survivor,
                "taken from a survivor. Acknowledged writes that it had not received are lost, and \
                 writes that were never acknowledged may appear",
            ),
            (&self.lost, "no replica survives, so ALL keys there are lost"),
        ];
        let caveats = caveats.into_iter().filter(|(shards, _)| !shards.is_empty());
        caveats.map(|(shards, what)| format!("{}: {what}.", name_groups(shards))).collect()
    }
}

pub async fn run(path: &Path, caution: Caution, admin: &Admin, out: Output) -> Result<Exit> {
    let found = admin.find(CALL_TIMEOUT).await?;
    let (map, survey) = (&found.map, admin.survey(&found.map, CALL_TIMEOUT).await?);
    let sources: Vec<_> = (0..).zip(&map.shards).map(|(n, at)| source_of(&survey, n, at)).collect();
    let plan = Plan::of(&sources);
    let caveats = plan.caveats();
    let whole = format!(
        "{} of {} still served, and whole.",
        plan.whole.len(),
        counted(map.shard_count(), "shard")
    );
    let absences = map.members.iter().filter_map(|m| survey.absence(m));
    let lines: Vec<_> = absences.chain([whole]).chain(caveats.clone()).collect();
    let replacing = if path.exists() { ", in place of the file that is there" } else { "" };
    let text =
        format!("Plan: write what survives to {path:?}{replacing}.\n  {}", lines.join("\n  "));
    if caution.dry_run {
        let text = format!("{text}\n\nThis was a dry run; nothing was written.");
        return out.result(&json!({ "dry_run": true, "plan": plan }), text).map(|()| Exit::Done);
    }
    confirm(caution, &text, "Go on?", out)?;

    let save = async {
        let mut backup = Backup::start(path, admin, &found, caveats, out).await?;
        let last_entries = copy_all(&mut backup, map, &sources).await?;
        Ok((backup.finish()?, last_entries))
    };
    let (saved, last_entries) = interruptible(save)
        .await
        .map_err(|failure| failure.and(format!("{path:?} is unchanged.")))?;
    let mut text = format!("Saved {} to {path:?}.", counted(saved.keys, "key"));
    for (shard, time_us) in &last_entries {
        let since = if *time_us == 0 {
            "at any time".into()
        } else {
            format!("after {}", timestamp(*time_us))
        };
        text += &format!("\n  shard {shard}: writes made {since} may be missing");
    }
    text += "\nNext: stop the old nodes, form a new cluster from empty directories, and run `ringkeep restore`.";
    let times: Vec<_> = last_entries
        .iter()
        .map(|(shard, us)| json!({ "shard": shard, "last_entry_us": us }))
        .collect();
    let json = json!({ "dry_run": false, "plan": plan, "keys": saved.keys, "survivors": times });
    out.result(&json, text).map(|()| Exit::Done)
}

/// Returns the time of the last entry that each survivor has.
async fn copy_all(
    backup: &mut Backup<'_>,
    map: &ClusterMap,
    sources: &[Source],
) -> Result<Vec<(u32, u64)>> {
    let mut last_entries = Vec::new();
    // Survivors first, since looking for a leader can change the backup's map.
    for (shard, source) in (0..).zip(sources) {
        let &Source::Survivor(node_id) = source else { continue };
        let copied =
            backup.copy(node_id, ExportShardRequest { shard, salvage: true, cut: 0 }).await?;
        let address = address_of(map, node_id);
        let failed = |error| {
            Failure::unavailable(format!("cannot read shard {shard} at {address}: {error}"))
        };
        last_entries.push((shard, copied.map_err(failed)?));
    }
    for (shard, _) in (0..).zip(sources).filter(|(_, source)| **source == Source::Leader) {
        backup.copy_from_leader(shard, 0, LEADER_WAIT).await?;
    }
    Ok(last_entries)
}

#[cfg(test)]
mod tests {
    use ringkeep_cluster::fixtures::{map, survey};

    use super::*;

    #[test]
    fn a_later_term_outranks_a_longer_log_and_an_empty_replica_is_no_survivor() {
        let survey = survey(|node_id, answer| match (node_id, answer.as_mut()) {
            (2 | 3, Ok(status)) => {
                (status.replicas[0].last_term, status.replicas[0].last_index) =
                    (9 - node_id, 10 * node_id);
            }
            _ => *answer = Err("refused".into()),
        });
        let sources = [0, 1].map(|shard| source_of(&survey, shard, &map().shards[shard as usize]));
        assert_eq!(sources, [Source::Survivor(2), Source::Nowhere]);
        let deserted = ringkeep_cluster::fixtures::survey(|id, answer| {
            _ = (id > 1).then(|| *answer = Err("refused".into()))
        });
        assert_ne!(source_of(&deserted, 0, &map().shards[0]), Source::Leader);
        assert!(Plan::of(&sources).caveats()[1].starts_with("shard 1: no replica survives"));
    }
}
