//! `cluster recover`: a backup from whatever replicas survive.
//!
//! It goes into a new cluster rather than mending the old one in place. So the lost nodes can never
//! come back as a rival majority, fencing tokens still rise, and old watch cursors are refused.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use ringkeep_cluster::{Survey, address_of, name_groups};
use ringkeep_node::core::Salvage;
use ringkeep_proto::v1::{ClusterMap, ExportShardRequest, Placement, StatusResponse};
use serde::Serialize;
use serde_json::json;

use super::place::{Archive, Place};
use super::save::{Backup, LEADER_WAIT, Nodes, Saved, create};
use crate::args::{Caution, Recover};
use crate::cluster::admin::Admin;
use crate::confirm::{confirm, dry_run};
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, counted, timestamp};
use crate::settings::Settings;
use crate::signal::interruptible;
use crate::users;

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
             directory, or give all directories in --from-dir. To give those \
             keys up and save the rest, add --partial",
            name_groups(&missing)
        );
        Err(Failure::refused("partial", message))
    }
}

/// The time of the last entry that each survivor has, by shard.
type LastEntries = Vec<(u32, u64)>;

struct Recovery {
    archive: Archive,
    partial: bool,
    caution: Caution,
    out: Output,
}

pub async fn run(
    args: Recover,
    settings: &Settings,
    admin: Admin,
    timeout: Duration,
    out: Output,
) -> Result<Exit> {
    let Recover { file, from_dir, partial, encryption, caution } = args;
    let archive = Archive::named(&file, encryption, settings)?;
    if let Place::Standard = archive.place {
        return Err(Failure::usage("a recovery goes to a file or to S3, since it reports here"));
    }
    let recovery = Recovery { archive, partial, caution, out };
    match from_dir.is_empty() {
        true => recovery.read_nodes(admin, timeout).await,
        false => recovery.read_directories(&from_dir),
    }
}

fn sources_of(map: &ClusterMap, survey: &Survey) -> Vec<Source> {
    (0..).zip(&map.shards).map(|(shard, at)| source_of(survey, shard, at)).collect()
}

fn survivors(sources: &[Source]) -> impl Iterator<Item = (u32, u64)> {
    (0..).zip(sources).filter_map(|(shard, source)| match source {
        Source::Survivor { node_id, .. } => Some((shard, *node_id)),
        _ => None,
    })
}

impl Recovery {
    async fn read_nodes(&self, mut admin: Admin, timeout: Duration) -> Result<Exit> {
        let (found, unused_endpoints) = admin.locate(timeout).await?;
        let (map, survey) = (&found.map, admin.survey(&found.map, timeout).await?);
        let sources = sources_of(map, &survey);
        let absences = map.members.iter().filter_map(|m| survey.absence(m)).chain(unused_endpoints);
        let plan = Plan::of(&sources);
        if !self.agree(map, &plan, absences.collect())? {
            return Ok(Exit::Done);
        }
        let save = async {
            let (to, users) = (create(&self.archive)?, users::list(&admin, &found, true).await?);
            let mut backup =
                Backup::start((&self.archive, to), map, users, plan.caveats(), self.out)?;
            let (mut nodes, mut last_entries) = (Nodes::new(&admin, map.clone()), Vec::new());
            // Survivors first, since looking for a leader can change the map.
            for (shard, node_id) in survivors(&sources) {
                let request = ExportShardRequest { shard, salvage: true, cut: 0 };
                let copied = nodes.copy(&mut backup, node_id, request).await?.map_err(|error| {
                    let address = address_of(map, node_id);
                    Failure::unavailable(format!("cannot read shard {shard} at {address}: {error}"))
                });
                last_entries.push((shard, copied?));
            }
            for &shard in &plan.whole {
                nodes.copy_from_leader(&mut backup, shard, 0, LEADER_WAIT).await?;
            }
            Ok((backup.finish()?, last_entries))
        };
        let saved = interruptible(save).await.map_err(|failure| self.archive.unchanged(failure))?;
        self.report(&plan, saved)
    }

    /// A replica that turns out damaged is left out, and the plan made again.
    fn read_directories(&self, paths: &[PathBuf]) -> Result<Exit> {
        let (mut nodes, mut remarks) = open_all(paths)?;
        let metas = nodes.values().map(|(_, node)| &node.meta);
        let Some(meta) = metas.max_by_key(|meta| meta.map.version).cloned() else {
            return Err(Failure::other(format!(
                "no directory can be read:\n  {}",
                remarks.join("\n  ")
            )));
        };
        let mut statuses: BTreeMap<u64, StatusResponse> =
            nodes.iter().map(|(&node_id, (_, node))| (node_id, node.status())).collect();
        let unread = meta.map.members.iter().filter(|member| !nodes.contains_key(&member.node_id));
        remarks.extend(unread.map(|member| format!("no directory of {} was read", member.address)));
        'plans: loop {
            let answers = meta
                .map
                .members
                .iter()
                .map(|m| statuses.get(&m.node_id).cloned().ok_or_else(String::new));
            let sources = sources_of(&meta.map, &Survey::new(&meta.map, answers));
            let plan = Plan::of(&sources);
            if !self.agree(&meta.map, &plan, remarks.clone())? {
                return Ok(Exit::Done);
            }
            let (to, users) = ((&self.archive, create(&self.archive)?), meta.users.to_vec());
            let mut backup = Backup::start(to, &meta.map, users, plan.caveats(), self.out)?;
            let mut last_entries = Vec::new();
            for (shard, node_id) in survivors(&sources) {
                let (path, node) = nodes.get_mut(&node_id).expect("its status was surveyed");
                let unread = |error: &dyn std::fmt::Display| {
                    format!("cannot read shard {shard} in {path:?}: {error}")
                };
                let chunks = match node.export(shard) {
                    Err(error) if error.is_damage() => {
                        remarks.push(unread(&error));
                        statuses.entry(node_id).or_default().replicas.retain(|r| r.group != shard);
                        continue 'plans;
                    }
                    chunks => chunks.map_err(|error| Failure::other(unread(&error)))?,
                };
                let mut time_us = 0;
                for chunk in chunks {
                    let chunk = chunk.map_err(|error| Failure::other(unread(&error)))?;
                    time_us = chunk.time_us;
                    backup.add(chunk)?;
                }
                last_entries.push((shard, time_us));
            }
            return self.report(&plan, (backup.finish()?, last_entries));
        }
    }

    /// Shows the plan. Returns false after a dry run.
    fn agree(&self, map: &ClusterMap, plan: &Plan, mut lines: Vec<String>) -> Result<bool> {
        let Self { archive, partial, caution, out } = self;
        let shards = counted(map.shard_count(), "shard");
        lines.push(format!("{} of {shards} still served, and whole.", plan.whole.len()));
        lines.extend(plan.caveats());
        let exists = matches!(&archive.place, Place::File(path) if path.exists());
        let replacing = if exists { ", in place of the file that is there" } else { "" };
        let text =
            format!("Plan: write what survives to {archive}{replacing}.\n  {}", lines.join("\n  "));
        let allowed = if *partial { Ok(()) } else { plan.check_complete() };
        if caution.dry_run {
            return dry_run(json!({ "plan": plan }), &text, *out).and(allowed).map(|()| false);
        }
        allowed.inspect_err(|_| out.note(format_args!("{text}\n")))?;
        confirm(*caution, &text, "Go on?", *out).map(|()| true)
    }

    fn report(&self, plan: &Plan, (saved, last_entries): (Saved, LastEntries)) -> Result<Exit> {
        let mut text = format!("Saved {} to {}.", counted(saved.keys, "key"), self.archive);
        for (shard, time_us) in
            last_entries.iter().filter(|(n, _)| plan.from_a_minority.contains(n))
        {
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
        let json =
            json!({ "dry_run": false, "plan": plan, "keys": saved.keys, "survivors": times });
        self.out.result(&json, text).map(|()| Exit::Done)
    }
}

type Directories<'a> = BTreeMap<u64, (&'a PathBuf, Salvage)>;

/// By node id. Also returns a sentence for each directory that is too damaged to open.
fn open_all(paths: &[PathBuf]) -> Result<(Directories<'_>, Vec<String>)> {
    let (mut nodes, mut remarks) = (Directories::new(), Vec::new());
    for path in paths {
        let node = match Salvage::open(path) {
            Err(error) if error.is_damage() => {
                remarks.push(format!("{path:?} is left out: {error}"));
                continue;
            }
            opened => {
                opened.map_err(|error| Failure::refused("invalid_argument", error.to_string()))?
            }
        };
        let clashes = |(_, other): &&(_, Salvage)| {
            other.node_id == node.node_id || other.meta.map.cluster_id != node.meta.map.cluster_id
        };
        if let Some((other, _)) = nodes.values().find(clashes) {
            return Err(Failure::usage(format!(
                "{other:?} and {path:?} are of one node, or of two clusters; give each node of one \
                 cluster once"
            )));
        }
        nodes.insert(node.node_id, (path, node));
    }
    Ok((nodes, remarks))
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
