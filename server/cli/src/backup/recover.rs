//! `cluster recover`: a backup from whatever replicas survive.
//!
//! It goes into a new cluster rather than mending the old one in place. So the lost nodes can never
//! come back as a rival majority, fencing tokens still rise, and old watch cursors are refused.

use std::time::Duration;

use ringkeep_cluster::{Survey, address_of, name_groups};
use ringkeep_proto::v1::{ClusterMap, ExportShardRequest, Placement};
use serde::Serialize;
use serde_json::json;

use super::save::{Backup, LEADER_WAIT};
use crate::args::Recover;
use crate::cluster::admin::Admin;
use crate::confirm::{confirm, dry_run};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, timestamp};
use crate::signal::interruptible;

/// Where a shard is read from.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    /// It still serves.
    Leader,
    /// The node whose log goes furthest. Of a majority, that one has every committed entry.
    Survivor { node_id: u64, of_a_majority: bool },
    /// A node that has a replica did not answer, and the others have none.
    Unreached,
    /// Every node that should have a replica answered, and has none.
    Lost,
}

/// Its fields are the JSON of the result. Each lists shards.
#[derive(Default, Serialize)]
struct Plan {
    whole: Vec<u32>,
    from_a_survivor: Vec<u32>,
    /// The part of `from_a_survivor` for which too few replicas answered.
    from_a_minority: Vec<u32>,
    unreached: Vec<u32>,
    lost: Vec<u32>,
}

fn source_of(survey: &Survey, shard: u32, placement: &Placement) -> Source {
    let replicas =
        placement.all().filter_map(|r| Some((survey.replica(r.node_id, shard)?, r.node_id)));
    // A leader serves on for a moment after it has lost its majority.
    let voters = replicas.clone().filter(|(status, _)| status.voter).count() as u32;
    let is_served = survey.leader(shard).is_some_and(|(_, leader)| 2 * voters > leader.voters);
    let furthest = replicas.max_by_key(|(status, _)| (status.last_term, status.last_index));
    match furthest.filter(|(status, _)| status.last_index > 0) {
        _ if is_served => Source::Leader,
        Some((status, node_id)) => {
            // During a move, the replicas may disagree on who votes.
            let of_a_majority = placement.move_version == 0 && 2 * voters > status.voters;
            Source::Survivor { node_id, of_a_majority }
        }
        None if placement.all().all(|r| survey.node(r.node_id).is_ok()) => Source::Lost,
        None => Source::Unreached,
    }
}

impl Plan {
    fn of(sources: &[Source]) -> Self {
        let mut plan = Self::default();
        for (shard, source) in (0..).zip(sources) {
            match source {
                Source::Leader => plan.whole.push(shard),
                Source::Survivor { of_a_majority, .. } => {
                    plan.from_a_survivor.push(shard);
                    plan.from_a_minority.extend((!of_a_majority).then_some(shard));
                }
                Source::Unreached => plan.unreached.push(shard),
                Source::Lost => plan.lost.push(shard),
            }
        }
        plan
    }

    fn caveats(&self) -> Vec<String> {
        let mut from_a_majority = self.from_a_survivor.clone();
        from_a_majority.retain(|shard| self.from_a_minority.binary_search(shard).is_err());
        let caveats = [
            (
                &from_a_majority,
                "taken from the furthest replica of a majority, which has all that the shard \
                 committed. Writes that were never acknowledged may appear, and so may half of a \
                 transaction across shards",
            ),
            (
                &self.from_a_minority,
                "taken from a survivor. Acknowledged writes that only other nodes received are \
                 left out, and writes that were never acknowledged may appear",
            ),
            (&self.unreached, "no replica was reached, so ALL keys there are left out"),
            (&self.lost, "every node answered, and none has a replica, so ALL keys there are lost"),
        ];
        let caveats = caveats.into_iter().filter(|(shards, _)| !shards.is_empty());
        caveats.map(|(shards, what)| format!("{}: {what}.", name_groups(shards))).collect()
    }

    /// Fails if some shard has no source.
    fn check_complete(&self) -> Result<()> {
        let mut missing = [&self.unreached[..], &self.lost].concat();
        if missing.is_empty() {
            return Ok(());
        }
        missing.sort_unstable();
        let message = format!(
            "found no replica of {}, so nothing was written. Start every node that has its data \
             directory, and list in --endpoints any that listens at a new address. To give those \
             keys up and save the rest, add --partial",
            name_groups(&missing)
        );
        Err(Failure::refused("partial", message))
    }
}

pub async fn run(args: Recover, mut admin: Admin, timeout: Duration, out: Output) -> Result<Exit> {
    let Recover { file: path, partial, caution } = args;
    let (found, unused_endpoints) = admin.locate(timeout).await?;
    let map = &found.map;
    let survey = admin.survey(map, timeout).await?;
    let sources: Vec<_> = (0..).zip(&map.shards).map(|(n, at)| source_of(&survey, n, at)).collect();
    let plan = Plan::of(&sources);
    let caveats = plan.caveats();
    let whole = format!(
        "{} of {} still served, and whole.",
        plan.whole.len(),
        counted(map.shard_count(), "shard")
    );
    let absences = map.members.iter().filter_map(|m| survey.absence(m)).chain(unused_endpoints);
    let lines: Vec<_> = absences.chain([whole]).chain(caveats.clone()).collect();
    let replacing = if path.exists() { ", in place of the file that is there" } else { "" };
    let text =
        format!("Plan: write what survives to {path:?}{replacing}.\n  {}", lines.join("\n  "));
    let allowed = if partial { Ok(()) } else { plan.check_complete() };
    if caution.dry_run {
        return dry_run(json!({ "plan": plan }), &text, out)
            .and_then(|exit| allowed.map(|()| exit));
    }
    allowed.inspect_err(|_| out.note(format_args!("{text}\n")))?;
    confirm(caution, &text, "Go on?", out)?;

    let save = async {
        let mut backup = Backup::start(&path, &admin, &found, caveats, out).await?;
        let last_entries = copy_all(&mut backup, map, &sources).await?;
        Ok((backup.finish()?, last_entries))
    };
    let (saved, last_entries) = interruptible(save)
        .await
        .map_err(|failure| failure.and(format!("{path:?} is unchanged.")))?;
    let mut text = format!("Saved {} to {path:?}.", counted(saved.keys, "key"));
    for (shard, time_us) in last_entries.iter().filter(|(n, _)| plan.from_a_minority.contains(n)) {
        let since = if *time_us == 0 {
            "at any time".into()
        } else {
            format!("after {}", timestamp(*time_us))
        };
        text += &format!("\n  shard {shard}: writes made {since} may be missing");
    }
    text += "\nNext: stop the old nodes, form a new cluster in new directories, and run `ringkeep \
             restore`. Keep the old directories until you have checked the result.";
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
        let &Source::Survivor { node_id, .. } = source else { continue };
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

    /// Both shards' sources, when the nodes with these ids answer. Only shard 0 has entries.
    fn sources(answering: &[u64]) -> [Source; 2] {
        let survey = survey(|node_id, answer| match answer {
            Ok(status) if answering.contains(&node_id) => {
                status.replicas.iter_mut().for_each(|replica| replica.serving = false);
                status.replicas[0].last_term = 9 - node_id;
                status.replicas[0].last_index = 10 * node_id;
            }
            _ => *answer = Err("refused".into()),
        });
        [0, 1].map(|shard| source_of(&survey, shard, &map().shards[shard as usize]))
    }

    #[test]
    fn a_later_term_outranks_a_longer_log_and_a_leader_needs_its_majority() {
        assert_eq!(sources(&[2, 3])[0], Source::Survivor { node_id: 2, of_a_majority: true });
        assert_eq!(sources(&[3])[0], Source::Survivor { node_id: 3, of_a_majority: false });
        let deserted = survey(|id, answer| _ = (id > 1).then(|| *answer = Err("refused".into())));
        assert_ne!(source_of(&deserted, 0, &map().shards[0]), Source::Leader);
    }

    #[test]
    fn a_shard_is_lost_only_if_all_its_nodes_say_so() {
        for (answering, source) in [(&[2, 3][..], Source::Unreached), (&[1, 2, 3], Source::Lost)] {
            let sources = sources(answering);
            let plan = Plan::of(&sources);
            assert_eq!(sources[1], source);
            assert_eq!(plan.caveats().concat().contains("lost"), source == Source::Lost);
            assert!(plan.check_complete().unwrap_err().message.contains("shard 1"));
        }
    }
}
