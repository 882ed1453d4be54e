//! `cluster verify`: has each group's replicas hash their state at one log index, and compares.
//!
//! Only hashes of the same index are ever compared, and a replica that gave none is never
//! counted as matching.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use ringkeep_cluster::{Survey, address_of, name_groups};
use ringkeep_proto::HexId;
use ringkeep_proto::v1::{ClusterMap, Placement};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admin::{Admin, CALL_TIMEOUT, POLL_INTERVAL};
use crate::failure::{Exit, Result};
use crate::output::{Output, counted};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Groups hashed at once. Hashing reads everything, and the cluster is serving.
const MAX_ACTIVE_GROUPS: usize = 16;
/// How long a group may lack a leader, from the start of its check or, if none has one, of the run.
const ELECTION_WAIT: Duration = Duration::from_secs(10);
/// A replica past the index is hashing, or has skipped it by a snapshot, and its status does not
/// say which. So the digest starts again after this long, and then after twice as long each time.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Identical,
    Incomplete,
    Different,
}

#[derive(Serialize)]
struct Comparison {
    group: u32,
    verdict: Verdict,
    index: Option<u64>,
    replicas: Vec<ReplicaHash>,
}

#[derive(Serialize)]
struct ReplicaHash {
    node_id: String,
    address: String,
    hash: Option<String>,
    problem: Option<String>,
}

/// One group's progress.
struct Check<'a> {
    group: u32,
    placement: &'a Placement,
    began: Instant,
    /// The index of the digest that is under way.
    index: Option<u64>,
    /// When that digest started, and when to start another instead.
    started: Instant,
    patience: Duration,
    /// By node, at `index`.
    hashes: BTreeMap<u64, u64>,
}

#[derive(Debug, PartialEq)]
enum NextAction {
    StartOn(u64),
    Wait,
    Finish,
}

impl<'a> Check<'a> {
    fn new(group: u32, placement: &'a Placement, now: Instant) -> Self {
        let (hashes, patience) = (BTreeMap::new(), FIRST_PATIENCE);
        Self { group, placement, began: now, index: None, started: now, patience, hashes }
    }

    fn start(&mut self, index: u64, now: Instant) {
        if self.index.replace(index).is_some() && now - self.started >= self.patience {
            self.patience *= 2;
        }
        self.started = now;
        self.hashes.clear();
    }

    /// `run_time` is how long the whole command has run.
    fn step(
        &mut self,
        survey: &Survey,
        now: Instant,
        run_time: Duration,
        timeout: Duration,
    ) -> NextAction {
        let (mut awaited, mut skipped) = (false, false);
        for node in self.placement.replicas.iter().map(|replica| replica.node_id) {
            let Some(replica) = survey.replica(node, self.group) else { continue };
            match replica.digest {
                Some(digest) if Some(digest.index) == self.index => {
                    self.hashes.insert(node, digest.hash);
                }
                _ if self.hashes.contains_key(&node) => {}
                _ if replica.leader_node_id == 0 && now - self.began >= ELECTION_WAIT => {}
                digest => {
                    awaited = true;
                    let uptime =
                        Duration::from_millis(survey.node(node).map_or(0, |n| n.uptime_ms));
                    skipped |= digest.map(|digest| digest.index) > self.index
                        || uptime < now - self.started;
                }
            }
        }
        if !awaited || now - self.began >= timeout {
            return NextAction::Finish;
        }
        // A difference, once seen, is kept: another round might lack the replica that shows it.
        let again = skipped || now - self.started >= self.patience;
        if self.index.is_some() && (!again || self.differs()) {
            return if again { NextAction::Finish } else { NextAction::Wait };
        }
        match survey.leader(self.group) {
            Some((leader, _)) => NextAction::StartOn(leader),
            None if run_time < ELECTION_WAIT => NextAction::Wait,
            None if self.has_quorum(survey) && now - self.began < ELECTION_WAIT => NextAction::Wait,
            None => NextAction::Finish,
        }
    }

    fn has_quorum(&self, survey: &Survey) -> bool {
        let replicas = &self.placement.replicas;
        replicas.iter().filter(|r| survey.node(r.node_id).is_ok()).count() * 2 > replicas.len()
    }

    fn differs(&self) -> bool {
        self.hashes.values().min() != self.hashes.values().max()
    }

    fn compare(&self, map: &ClusterMap, survey: &Survey) -> Comparison {
        let votes = |hash: &u64| self.hashes.values().filter(|&other| other == hash).count();
        let majority = self.hashes.values().find(|hash| votes(hash) * 2 > self.hashes.len());
        let replicas = self.placement.replicas.iter().map(|replica| {
            let (node, hash) = (replica.node_id, self.hashes.get(&replica.node_id));
            let unhashed = |why: &str| Some(format!("was not compared: it {why}"));
            let problem = match (hash, survey.node(node)) {
                (Some(_), _) if hash == majority => None,
                (Some(_), _) if majority.is_some() => Some("DIFFERS from the majority".into()),
                (Some(_), _) => Some("DIFFERS from another replica".into()),
                (None, Err(absence)) => unhashed(&absence.reason),
                _ if survey.replica(node, self.group).is_none() => unhashed("runs no such replica"),
                _ if self.index.is_none() => unhashed("has no leader that would start a digest"),
                _ if survey.replica(node, self.group).is_some_and(|r| r.leader_node_id == 0) => {
                    unhashed("does not hear from the leader")
                }
                _ => unhashed("gave no hash in time; try a longer --timeout"),
            };
            let (node_id, address) = (HexId(node).to_string(), address_of(map, node).into());
            ReplicaHash { node_id, address, hash: hash.map(|&h| HexId(h).to_string()), problem }
        });
        let verdict = match self.hashes.len() == self.placement.replicas.len() {
            _ if self.differs() => Verdict::Different,
            true => Verdict::Identical,
            false => Verdict::Incomplete,
        };
        Comparison { group: self.group, verdict, index: self.index, replicas: replicas.collect() }
    }
}

pub async fn run(admin: &Admin, timeout: Duration, out: Output) -> Result<Exit> {
    let map = admin.find(CALL_TIMEOUT).await?.map;
    let groups = compare_all(admin, &map, timeout, out).await?;
    let verdict = groups.iter().map(|group| group.verdict).fold(Verdict::Identical, Verdict::max);
    let cluster_id = HexId(map.cluster_id).to_string();
    let json = json!({ "cluster_id": cluster_id, "verdict": verdict, "groups": groups });
    out.result(&json, render(&map, verdict, &groups))?;
    Ok(match verdict {
        Verdict::Identical => Exit::Done,
        Verdict::Different => Exit::No,
        Verdict::Incomplete => Exit::Failed,
    })
}

async fn compare_all(
    admin: &Admin,
    map: &ClusterMap,
    timeout: Duration,
    out: Output,
) -> Result<Vec<Comparison>> {
    let bar = out.progress("Comparing shards", Some(map.groups().count() as u64));
    let (began, mut waiting) = (Instant::now(), map.groups());
    let (mut active, mut compared) = (Vec::new(), Vec::new());
    loop {
        let next = waiting.by_ref().take(MAX_ACTIVE_GROUPS - active.len());
        active.extend(next.map(|(group, placement)| Check::new(group, placement, Instant::now())));
        if active.is_empty() {
            compared.sort_by_key(|comparison: &Comparison| comparison.group);
            return Ok(compared);
        }
        let now = Instant::now();
        let survey = admin.survey(map, CALL_TIMEOUT).await?;
        let advance = async |check: &mut Check<'_>| {
            match check.step(&survey, now, now - began, timeout) {
                NextAction::Finish => return Ok(Some(check.compare(map, &survey))),
                NextAction::Wait => {}
                NextAction::StartOn(leader) => {
                    match admin.start_digest((address_of(map, leader), leader), check.group).await {
                        Ok(index) => check.start(index, Instant::now()),
                        Err(error) if error.code().is_denial() => return Err(error),
                        // The leader has changed, which the next survey shows.
                        Err(_) => {}
                    }
                }
            }
            Ok(None)
        };
        for finished in try_join_all(active.iter_mut().map(advance)).await?.into_iter().flatten() {
            active.retain(|check| check.group != finished.group);
            compared.push(finished);
            bar.inc(1);
        }
        sleep(POLL_INTERVAL).await;
    }
}

fn render(map: &ClusterMap, verdict: Verdict, groups: &[Comparison]) -> String {
    let shards = counted(map.shard_count(), "shard");
    let mut text = match verdict {
        Verdict::Identical => {
            format!("All replicas are identical, in {shards} and the meta group.")
        }
        Verdict::Incomplete => {
            "Not every replica could be compared. The rest are identical.".into()
        }
        Verdict::Different => "Replicas DIFFER. Stop each node that differs from the majority, \
                               and keep its data directory and log."
            .into(),
    };
    let mut problems = BTreeMap::<_, Vec<_>>::new();
    for group in groups {
        for ReplicaHash { address, problem, .. } in &group.replicas {
            if let Some(problem) = problem {
                problems.entry((address, problem)).or_default().push(group.group);
            }
        }
    }
    for ((address, problem), groups) in problems {
        text += &format!("\n  {}: {address} {problem}", name_groups(&groups));
    }
    text
}

#[cfg(test)]
mod tests {
    use ringkeep_proto::v1::Digest;

    use super::*;
    use ringkeep_cluster::fixtures::{map, survey};

    /// Shard 0's (index, hash) on nodes 1 to 3. `None` is a node that is down.
    fn digests(digests: [Option<(u64, u64)>; 3]) -> Survey {
        survey(|id, answer| match (digests[id as usize - 1], answer.as_mut()) {
            (Some((index, hash)), Ok(status)) => {
                status.uptime_ms = 60_000;
                status.replicas[0].digest = Some(Digest { index, hash });
            }
            _ => *answer = Err("refused".into()),
        })
    }

    /// What follows `seconds` after a digest at index 5 began.
    fn after(seconds: u64, survey: &Survey) -> (NextAction, Verdict, String) {
        let (map, began, elapsed) = (map(), Instant::now(), Duration::from_secs(seconds));
        let mut check = Check::new(0, &map.shards[0], began);
        check.start(5, began);
        let step = check.step(survey, began + elapsed, elapsed, DEFAULT_TIMEOUT);
        let comparison = check.compare(&map, survey);
        (step, comparison.verdict, render(&map, comparison.verdict, &[comparison]))
    }

    #[test]
    fn the_replica_that_differs_or_is_absent_is_named() {
        let same = Some((5, 1));
        for (third, expected, says) in [
            (same, Verdict::Identical, "All replicas are identical"),
            (Some((5, 2)), Verdict::Different, "shard 0: n3:1 DIFFERS from the majority"),
            (None, Verdict::Incomplete, "n3:1 was not compared: it is down"),
        ] {
            let (step, verdict, text) = after(1, &digests([same, same, third]));
            assert_eq!((step, verdict), (NextAction::Finish, expected));
            assert!(text.contains(says) && !text.contains("n2:1"), "{text}");
        }
        let (_, verdict, text) = after(1, &digests([same, Some((5, 2)), None]));
        assert!(verdict == Verdict::Different && text.contains("n1:1 DIFFERS"), "{text}");
    }

    #[test]
    fn a_hash_of_another_index_is_waited_out_or_asked_for_again() {
        let with = |third| digests([Some((5, 1)), Some((5, 1)), Some(third)]);
        assert_eq!(after(1, &with((4, 1))).0, NextAction::Wait);
        assert_eq!(after(1, &with((6, 1))).0, NextAction::StartOn(1));
        assert_eq!(after(11, &with((4, 1))).0, NextAction::StartOn(1));
        let (step, verdict, _) = after(300, &with((4, 1)));
        assert_eq!((step, verdict), (NextAction::Finish, Verdict::Incomplete));
    }

    #[test]
    fn a_replica_that_is_cut_off_is_not_waited_for() {
        let cut_off = survey(|id, answer| {
            let replica = &mut answer.as_mut().unwrap().replicas[0];
            match id {
                3 => replica.leader_node_id = 0,
                _ => replica.digest = Some(Digest { index: 5, hash: 1 }),
            }
        });
        let (step, verdict, text) = after(10, &cut_off);
        assert_eq!((step, verdict), (NextAction::Finish, Verdict::Incomplete));
        assert!(text.contains("n3:1 was not compared: it does not hear"), "{text}");
    }

    #[test]
    fn an_old_digest_is_not_taken_for_a_new_one() {
        let (map, now) = (map(), Instant::now());
        let step = |survey, run_time| {
            Check::new(0, &map.shards[0], now).step(&survey, now, run_time, DEFAULT_TIMEOUT)
        };
        let old = Some((5, 1));
        assert_eq!(step(digests([old; 3]), Duration::ZERO), NextAction::StartOn(1));
        assert_eq!(step(digests([None, None, old]), Duration::ZERO), NextAction::Wait);
        assert_eq!(step(digests([None, None, old]), ELECTION_WAIT), NextAction::Finish);
    }
}
