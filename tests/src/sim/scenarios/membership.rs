//! Changes of the members, restarts and upgrades.

use ringkeep_proto::v1::{
    ChangeRequest, GetRequest, GetResponse, MemberState, PutRequest, PutResponse,
};

use super::{LONG, response, stage};
use crate::sim::{Checked, Sim, ms};

impl Sim {
    pub(super) fn put_marker(&mut self) -> Checked {
        let put = PutRequest { key: "marker".into(), value: "kept".into(), ..Default::default() };
        response::<PutResponse>(self.call(put)?).map(drop)
    }

    pub(super) fn check_marker(&mut self) -> Checked {
        let got: GetResponse =
            response(self.call(GetRequest { key: "marker".into(), ..Default::default() })?)?;
        assert_eq!(got.record.map(|record| record.value), Some("kept".into()));
        Ok(())
    }

    fn begin(&mut self, add: &[usize], remove: &[usize]) -> Checked {
        let request = ChangeRequest {
            add: add.iter().map(|&host| self.hosts[host].member()).collect(),
            remove_node_ids: remove.iter().map(|&host| self.hosts[host].node_id).collect(),
            ..Default::default()
        };
        let version = self.map.version;
        self.run_until("the change is taken", LONG, |sim| sim.change(request.clone()))?;
        self.run_until("it is committed", LONG, |sim| sim.map.version > version)
    }

    fn replicas_on(&self, host: usize) -> usize {
        self.hosts[host].core().map_or(0, |core| core.replicas().count())
    }
}

#[test]
fn a_move_ends_whichever_node_dies_for_good_and_whenever() {
    for (victim, after_ms) in
        (0..6).flat_map(|victim| [0, 60, 120, 200, 300].map(|after| (victim, after)))
    {
        stage(
            |plan| (plan.spare_nodes, plan.has_operator) = (3, true),
            |sim| {
                sim.put_marker()?;
                sim.begin(&[3, 4, 5], &[0, 1, 2])?;
                sim.run_for(ms(after_ms))?;
                sim.doomed.insert(sim.hosts[victim].node_id);
                sim.kill(victim);
                sim.check_marker()?;
                sim.mend()?;
                assert!(
                    sim.map.members.iter().map(|m| sim.host_of(m.node_id)).all(|host| host >= 3)
                );
                (0..3).for_each(|host| sim.kill(host));
                sim.check_marker()
            },
        );
    }
}

/// Had it that entry alone when the leader died, it would block every election.
#[test]
fn a_voter_is_not_sent_the_roster_that_removes_it() {
    stage(
        |plan| plan.spare_nodes = 1,
        |sim| {
            let has_lost_a_vote = |sim: &Sim| {
                sim.hosts[0].core().is_some_and(|core| core.replicas().any(|r| !r.voter))
            };
            sim.begin(&[3], &[0])?;
            sim.run_until("it has moved", LONG, |sim| has_lost_a_vote(sim) || sim.is_settled())?;
            assert!(!has_lost_a_vote(sim));
            Ok(())
        },
    );
}

#[test]
fn a_move_that_outlasts_the_log_ends_while_writes_go_on() {
    stage(
        |plan| {
            (plan.spare_nodes, plan.has_operator) = (1, true);
            let config = &mut plan.config;
            (config.log_bytes, config.chunk_bytes, config.move_bytes_per_second) =
                (16 << 10, 1 << 10, 20 << 10);
        },
        |sim| {
            let put = |sim: &mut Sim, n: u32| {
                let (key, value) = (format!("bulk{}", n % 500).into(), vec![n as u8; 200].into());
                response::<PutResponse>(sim.call(PutRequest {
                    key,
                    value,
                    ..Default::default()
                })?)
                .map(drop)
            };
            (0..500).try_for_each(|n| put(sim, n))?;
            sim.begin(&[3], &[0])?;
            for n in 500..20_000 {
                put(sim, n)?;
                if sim.is_settled() {
                    assert!(n > 800, "the log could have lasted for {n} writes");
                    return sim.compare_replicas();
                }
            }
            Err("the move never ended".into())
        },
    );
}

#[test]
fn a_node_that_stays_down_is_rebuilt_elsewhere_and_gets_its_share_back() {
    stage(
        |plan| (plan.nodes, plan.shards, plan.rebuild_after_ms) = (4, 4, 20_000),
        |sim| {
            sim.put_marker()?;
            sim.kill(0);
            sim.run_for(ms(19_000))?;
            assert_eq!(sim.map.version, 1);
            sim.run_until("it is rebuilt", ms(5_000), |sim| {
                sim.map.members[0].state() == MemberState::Away
                    && sim.map.moving_groups().count() == 0
            })?;
            // Three replicas again, so another failure is survived.
            sim.kill(1);
            sim.check_marker()?;
            [0, 1].into_iter().for_each(|host| sim.restart_after(host, ms(0)));
            sim.run_until("it is back", LONG, |sim| sim.is_settled())?;
            assert!(sim.replicas_on(0) >= 3);
            sim.compare_replicas()
        },
    );
}

#[test]
fn a_node_that_was_removed_while_down_drops_its_replicas_and_disturbs_no_one() {
    stage(
        |plan| plan.spare_nodes = 1,
        |sim| {
            sim.put_marker()?;
            sim.kill(0);
            sim.begin(&[3], &[0])?;
            sim.run_until("it has moved", LONG, |sim| sim.is_settled())?;
            sim.run_for(ms(10_000))?;
            let term =
                |sim: &Sim| sim.hosts[3].core().and_then(|core| Some(core.replicas().next()?.term));
            let before = term(sim);
            sim.restart_after(0, ms(0));
            sim.run_for(ms(3_000))?;
            assert_eq!((sim.replicas_on(0), term(sim)), (0, before));
            sim.check_marker()
        },
    );
}

#[test]
fn a_stopping_leader_hands_over_without_waiting_for_an_election() {
    stage(
        |plan| plan.shards = 6,
        |sim| {
            sim.run_for(ms(1_000))?;
            sim.stop(0, LONG);
            let has_shards =
                |sim: &Sim| sim.hosts[0].core().is_some_and(|c| c.has_shards_to_hand_over());
            assert!(has_shards(sim));
            sim.run_until("others lead", ms(150), |sim| {
                !has_shards(sim) && sim.all_groups_serve()
            })?;
            sim.run_for(ms(10_000))?;
            assert!(!has_shards(sim), "a shard was handed back");
            Ok(())
        },
    );
}

#[test]
fn a_move_that_is_slower_than_the_writes_slows_them_and_ends() {
    stage(
        |plan| {
            (plan.spare_nodes, plan.has_operator, plan.latency) = (1, true, ms(8));
            let config = &mut plan.config;
            (config.log_bytes, config.chunk_bytes, config.entry_bytes) = (32 << 10, 200, 200);
        },
        |sim| {
            let mut written = 0;
            let mut write = |sim: &mut Sim| {
                for _ in 0..8 {
                    written += 1;
                    let (key, value) =
                        (format!("bulk{}", written % 100).into(), vec![1; 200].into());
                    sim.submit(
                        0,
                        PutRequest { key, value, ..Default::default() }.into(),
                        LONG,
                        None,
                    );
                }
                response::<PutResponse>(sim.await_outcome(0)?).map(drop)
            };
            (0..40).try_for_each(|_| write(sim))?;
            sim.begin(&[3], &[0])?;
            while !sim.is_settled() {
                assert!(sim.now < 4 * LONG, "the move never ended");
                write(sim)?;
            }
            let mut cores = sim.hosts.iter().filter_map(|host| host.core());
            assert!(cores.any(|core| core.counters().contains_key("writers_slowed")));
            sim.compare_replicas()
        },
    );
}

#[test]
fn a_leader_whose_engine_hangs_hands_over_and_is_not_handed_back_to() {
    stage(
        |plan| (plan.config.log_bytes, plan.config.dirty_bytes) = (64 << 10, 16 << 10),
        |sim| {
            let stalled = sim.shard_leader();
            sim.hosts[stalled].stalled_engine_until = sim.now + 2 * LONG;
            let began = sim.now;
            for n in 0..2_000 {
                let (key, value) = (format!("bulk{n}").into(), vec![1; 200].into());
                response::<PutResponse>(sim.call(PutRequest {
                    key,
                    value,
                    ..Default::default()
                })?)?;
            }
            assert!(sim.now < began + LONG, "the writes waited for the engine");
            sim.run_for(ms(10_000))?;
            assert_ne!(sim.shard_leader(), stalled);
            sim.run_until("it leads again", 4 * LONG, |sim| sim.leader(0) == Some(stalled))?;
            sim.compare_replicas()
        },
    );
}

#[test]
fn the_feature_level_rises_only_when_every_member_agrees_and_then_bars_older_releases() {
    stage(
        |plan| (plan.upgrade_at, plan.config.feature_level) = (Some(LONG), 1),
        |sim| {
            let start_with = |sim: &mut Sim, host: usize, level| {
                sim.kill(host);
                sim.hosts[host].feature_level = level;
                sim.restart_after(host, ms(0));
                sim.run_for(ms(5_000))
            };
            let new = || PutRequest { cache_info: Some(Default::default()), ..Default::default() };
            sim.put_marker()?;
            // Node 0 holds the level down, so another can still go back.
            for (host, level) in [(0, 2), (1, 2), (2, 2), (1, 1), (1, 2)] {
                start_with(sim, host, level)?;
                let refusal = response::<PutResponse>(sim.call(new())?).unwrap_err();
                assert!(refusal.contains("finish the upgrade first"), "{refusal}");
            }
            // So does a member that is down, whatever it last ran.
            sim.kill(1);
            sim.run_for(ms(3_000))?;
            sim.hosts[0].held_feature_level = None;
            start_with(sim, 0, 2)?;
            assert_eq!(sim.map.feature_level, 1);

            start_with(sim, 1, 2)?;
            assert_eq!(sim.map.feature_level, 2);
            response::<PutResponse>(sim.call(new())?)?;
            sim.check_marker()?;
            assert!(start_with(sim, 0, 1).unwrap_err().contains("upgrade this node"));
            Ok(())
        },
    );
}
