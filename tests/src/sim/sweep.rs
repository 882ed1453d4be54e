//! One seed from start to verdict, and what many seeds must cover between them.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ringkeep_proto::v1::{BackupEntry, BackupKey, ExportShardRequest, backup_entry::Kind};
use ringkeep_storage::Generation;

use super::client::Phase;
use super::host::{Host, Input};
use super::{Checked, Paths, Plan, Sim, ms};

/// Once the faults stop, every shard has a serving leader within this.
const RECOVERY_BOUND: Duration = Duration::from_secs(15);
/// For what follows, which a full retry table can hold up until its entries expire.
const PATIENCE: Duration = Duration::from_secs(120);
const MIN_ACKNOWLEDGED: u64 = 1_000;
const SHOWN_LINES: usize = 60;

/// A sweep that never takes one of these has tested less than it claims.
pub const RARE_PATHS: &[&str] = &[
    "acquires_cancelled",
    "ambushes",
    "appends_dropped",
    "applies_paused",
    "audits",
    "busy_refusals",
    "cache_hits",
    "calls_refused",
    "calls_unknown",
    "changes_in_a_move",
    "changes_proposed",
    "changes_refused",
    "checkpoint_steps",
    "claims_broken",
    "claims_over_limit",
    "conflicts",
    "cuts_exported",
    "damage_reported",
    "disk_fills",
    "disk_refusals",
    "disks_lost_in_a_move",
    "engine_stalls",
    "entries_delivered",
    "entries_restated",
    "ephemeral_keys_gone",
    "evictions_logged",
    "expiries_logged_for_reads",
    "failure_branches",
    "feature_levels_raised",
    "fenced_across_shards",
    "fenced_writes_applied",
    "fenced_writes_refused",
    "fills_on_write",
    "foreign_messages",
    "grants_from_a_queue",
    "handovers",
    "handovers_ambushed",
    "hints_in_time",
    "holders_died",
    "holds_too_long",
    "items_filtered",
    "key_scans",
    "keys_pinned_first",
    "leaders_hung_up",
    "lease_expiries_logged",
    "leases_ended_on_disconnect",
    "leases_lapsed",
    "leases_over_limit",
    "locks_reentered",
    "locks_shared",
    "log_purges",
    "messages_duplicated",
    "messages_reordered",
    "moves_settled",
    "namespaces_full",
    "partial_cold_starts",
    "places_taken",
    "queues_full",
    "ranges_guarded",
    "reads_in_a_shared_round",
    "reads_in_one_round",
    "reads_in_two_rounds",
    "rebuilds_planned",
    "redis_across_shards",
    "redis_before_the_upgrade",
    "redis_unknown",
    "redis_watches_held",
    "redis_events_checked",
    "redis_watches_spoiled",
    "relocations_logged",
    "renewals_ambushed",
    "repairs",
    "replicas_removed",
    "replies_in_a_decision",
    "retry_table_full",
    "segments_recycled",
    "shards_scrubbed",
    "snapshots_abandoned",
    "snapshots_extended",
    "snapshots_installed",
    "stale_fills_refused",
    "starts_that_failed",
    "step_downs",
    "stops_at_a_disk_call",
    "tombstones_full",
    "torn_tails_cut",
    "transactions_settled",
    "transfers",
    "turns_shared",
    "units_declined",
    "units_following",
    "units_logged",
    "units_repeated",
    "units_run_again",
    "units_run_alone",
    "units_unlogged",
    "waiters_served_in_order",
    "waiters_woken",
    "waits_for_a_fill",
    "waits_ran_out",
    "wall_clocks_stepped",
    "watched_expiries",
    "watched_prefix_deletes",
    "watched_values_omitted",
    "watches_resumed",
    "watches_resynced",
    "writers_slowed",
    "writes_in_a_shared_round",
];

pub struct Report {
    pub plan: Plan,
    pub verdict: Checked,
    pub paths: Paths,
    pub fingerprint: u64,
    /// Each line, and whether it tells of a fault. Empty unless traced.
    pub trace: Vec<(bool, String)>,
}

pub fn run(seed: u64, traced: bool) -> Report {
    let mut sim = Sim::new(Plan::random(seed), traced);
    let verdict = catch_unwind(AssertUnwindSafe(|| sim.run_seed())).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(format!("panic: {}", text.unwrap_or("no message")))
    });
    (0..sim.hosts.len()).for_each(|host| sim.collect_paths(host));
    let Sim { plan, paths, trace, .. } = sim;
    Report {
        plan,
        verdict,
        paths,
        fingerprint: trace.fingerprint,
        trace: trace.lines.unwrap_or_default(),
    }
}

pub fn add_paths(total: &mut Paths, paths: &Paths) {
    for (path, count) in paths {
        *total.entry(path).or_default() += count;
    }
}

pub fn missed_paths(total: &Paths) -> Vec<&'static str> {
    RARE_PATHS
        .iter()
        .copied()
        .filter(|path| total.get(path).is_none_or(|&count| count == 0))
        .collect()
}

/// The plan, every fault, the last events, the verdict, and how to see the rest.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?}", self.plan)?;
        let tail = self.trace.len().saturating_sub(SHOWN_LINES);
        for (_, (_, line)) in
            self.trace.iter().enumerate().filter(|&(i, (fault, _))| *fault || i >= tail)
        {
            writeln!(f, "{line}")?;
        }
        let (seed, verdict) =
            (self.plan.seed, self.verdict.as_ref().err().map_or("no violation", String::as_str));
        write!(f, "seed {seed}: {verdict}\nreplay: tests/simulate --replay {seed}")
    }
}

impl Sim {
    fn run_seed(&mut self) -> Checked {
        for _ in 0..self.plan.clients {
            let client = self.add_client(self.plan.callers_per_client, false);
            self.schedule_act(client);
        }
        // Each leaves an entry in the retry table, which a small one has no room for.
        if self.plan.config.limits.retry_entries > 1_000
            && self.plan.config.limits.retry_bytes > 1_000
        {
            self.add_client(1, true);
        }
        self.start_faults();
        while self.now < self.plan.faulty_time {
            self.run_for(ms(1_000))?;
            let shard = self.rng.u32(..self.plan.shards);
            self.start_digest(shard);
        }

        self.stop_faults();
        self.run_until("every shard serves", RECOVERY_BOUND, |sim| sim.all_groups_serve())?;
        self.export_cuts()?;
        self.mend()?;
        let acknowledged = |sim: &Self| sim.paths.get("calls_acknowledged").copied().unwrap_or(0);
        let enough = MIN_ACKNOWLEDGED.max(acknowledged(self) + 100);
        self.run_until("enough calls succeed", PATIENCE, |sim| acknowledged(sim) >= enough)?;
        self.clients.iter_mut().for_each(|client| client.phase = Phase::Resting);
        self.wait_for_clients()?;

        let (before, mut calls) = (acknowledged(self), 0);
        for feature in 0..self.features.len() {
            for operation in self.features[feature].final_calls() {
                self.submit(0, operation, RECOVERY_BOUND, Some(feature));
                calls += 1;
            }
        }
        self.wait_for_clients()?;
        if acknowledged(self) < before + calls {
            return Err("a call failed after the faults had stopped".into());
        }
        self.settle()?;
        self.mend()?;
        self.compare_replicas()?;
        self.run_until("nothing is left over", RECOVERY_BOUND, |sim| sim.is_tidy())?;
        self.features.iter_mut().try_for_each(|feature| feature.finish())
    }

    /// Lets the features bring their locks and watches to an end, and then closes the clients.
    fn settle(&mut self) -> Checked {
        self.clients.iter_mut().for_each(|client| client.phase = Phase::Settling);
        let awaited = |sim: &Self| sim.features.iter().find_map(|feature| feature.awaited());
        let settled = self.run_until("all has settled", PATIENCE, |sim| awaited(sim).is_none());
        settled.map_err(|violation| match awaited(self) {
            Some(what) => violation.replace("all has settled", &what),
            None => violation,
        })?;
        (0..self.clients.len()).for_each(|client| self.close_client(client));
        self.wait_for_clients()
    }

    pub(super) fn wait_for_clients(&mut self) -> Checked {
        self.run_until("every call has ended", PATIENCE, |sim| {
            sim.clients.iter().all(|c| c.is_idle())
        })
    }

    /// A cut can be exported from whoever leads now. One that was replaced is passed over.
    fn export_cuts(&mut self) -> Checked {
        for feature in 0..self.features.len() {
            let Some(cut) = self.features[feature].cut() else { continue };
            let shards = (0..self.plan.shards).map(|shard| self.export(shard, cut));
            if let Some(keys) = shards.collect::<Checked<Option<Vec<_>>>>()? {
                self.features[feature].backup_taken(&keys.concat());
                self.count("cuts_exported");
            }
            // As a backup does. Its copies would hold their room for a minute, and a move may need it.
            self.end_cut(0, cut, RECOVERY_BOUND);
        }
        Ok(())
    }

    fn export(&mut self, shard: u32, cut: u64) -> Checked<Option<Vec<BackupKey>>> {
        let Some(leader) = self.leader(shard) else { return Ok(None) };
        let (request, mut exported) = (ExportShardRequest { shard, salvage: false, cut }, None);
        let started =
            self.hosts[leader].process.as_mut().map(|process| process.core.start_export(request));
        let Some(Ok(id)) = started else { return Ok(None) };
        self.receive(leader, Input::Visit);
        let life = self.hosts[leader].run;
        self.run_until("a shard is exported", RECOVERY_BOUND, |sim| {
            let host = &mut sim.hosts[leader];
            exported = host.process.as_mut().and_then(|process| process.core.take_export(id));
            exported.is_some() || host.process.is_none() || host.run != life
        })?;
        let chunks = exported.and_then(|chunks| chunks.collect::<Result<Vec<_>, _>>().ok());
        let key = |entry: BackupEntry| {
            if let Some(Kind::Key(key)) = entry.kind { Some(key) } else { None }
        };
        Ok(chunks.map(|chunks| {
            chunks.into_iter().flat_map(|chunk| chunk.entries).filter_map(key).collect()
        }))
    }

    fn start_digest(&mut self, group: u32) -> Option<u64> {
        let leader = self.leader(group)?;
        let index = self.hosts[leader].process.as_mut()?.core.start_digest(group);
        self.receive(leader, Input::Visit);
        index
    }

    /// Has every running replica of each group hash its state at one index.
    pub(super) fn compare_replicas(&mut self) -> Checked {
        let groups: Vec<u32> = self.map.groups().map(|(group, _)| group).collect();
        let (start, mut asked_at) = (self.now, None);
        let mut wanted: Vec<(u32, Option<u64>)> =
            groups.into_iter().map(|group| (group, None)).collect();
        self.run_until("the replicas reach one digest", RECOVERY_BOUND * 2, |sim| {
            wanted.retain(|&(group, index)| {
                let replicas = sim
                    .hosts
                    .iter()
                    .filter(|host| sim.map.member(host.node_id).is_some())
                    .filter_map(|host| host.core())
                    .flat_map(|core| core.replicas());
                index.is_none()
                    || replicas
                        .filter(|r| r.group == group)
                        .any(|r| r.digest.map(|d| d.index) != index)
            });
            // Again, for a replica that passed the index by snapshot.
            if asked_at.is_none_or(|at| sim.now >= at + (sim.now - start) / 2 + ms(500)) {
                asked_at = Some(sim.now);
                wanted.iter_mut().for_each(|(group, index)| *index = sim.start_digest(*group));
            }
            wanted.is_empty()
        })?;
        // The hashes are compared at each node's next tick.
        self.run_for(ms(60))
    }

    /// No call is held, no checkpoint is owed, and no lease, spool, replica or generation outlives
    /// its use.
    fn is_tidy(&self) -> bool {
        // A node learns of its removal only from a node that it knows.
        let is_in_touch = |host: &&Host| {
            let mut known =
                host.core().and_then(|core| core.map()).into_iter().flat_map(|map| &map.members);
            known.any(|member| self.map.member(member.node_id).is_some())
        };
        let hosts = self.hosts.iter().filter(|host| !self.doomed.contains(&host.node_id));
        hosts.filter(|host| host.core().is_none() || is_in_touch(host)).all(|host| {
            host.core().is_some_and(|core| {
                let generations =
                    Generation::list(&*host.engine).map_or(usize::MAX, |all| all.len());
                let live =
                    self.map.groups().filter(|(_, at)| at.on(host.node_id).is_some()).count();
                core.pending_calls() == 0
                    && core.lease_timers() == 0
                    && core.usage().dirty < self.plan.config.dirty_bytes / 2
                    && host.spool.files().is_empty()
                    && core.replicas().count() == live
                    && generations <= live
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::thread;

    use super::*;

    #[test]
    fn a_fixed_set_of_seeds_keeps_every_promise_and_takes_every_rare_path() {
        let total = Mutex::new(Paths::new());
        // Those after the first have each found a bug, though they may no longer take its path.
        let seeds = (0..150).chain([
            1_317, 3_402, 1_606, 3_662, 515, 400_066, 603_601, 900_258, 900_638, 1_100_795,
            2_003_947, 2_117_160, 2_208_346, 2_300_824, 2_401_949,
        ]);
        // In two halves at once, since this is the longest test by far.
        thread::scope(|scope| {
            for half in 0..2 {
                let (seeds, total) = (seeds.clone(), &total);
                scope.spawn(move || {
                    for seed in seeds.skip(half).step_by(2) {
                        let report = run(seed, false);
                        assert!(report.verdict.is_ok(), "{}", run(seed, true));
                        add_paths(&mut total.lock().unwrap(), &report.paths);
                    }
                });
            }
        });
        assert_eq!(missed_paths(&total.into_inner().unwrap()), [""; 0]);
    }

    #[test]
    fn a_seed_replays_exactly() {
        for seed in 1_000..1_006 {
            let [untraced, first, second] = [false, true, true].map(|traced| run(seed, traced));
            assert_eq!(untraced.fingerprint, first.fingerprint);
            assert!(first.trace.len() > 1_000 && first.trace == second.trace);
        }
    }
}
