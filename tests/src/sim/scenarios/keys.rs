//! Writes, reads and TTLs through failovers and wrong clocks.

use std::time::Duration;

use ringkeep_node::core::{Core, READ_LEASE};
use ringkeep_proto::internal::{UnitRequest, UnitResponse};
use ringkeep_proto::v1::{condition::Test, put_request::Expiry, *};

use super::{LONG, response, stage};
use crate::sim::network::End;
use crate::sim::plan::HOUR_US;
use crate::sim::{Checked, Sim, ms};

const KEY: &str = "{k}a";

fn put(value: &'static str, ttl_ms: Option<u64>) -> PutRequest {
    let expiry = ttl_ms.map(Expiry::TtlMs);
    PutRequest { key: KEY.into(), value: value.into(), expiry, ..Default::default() }
}

fn if_absent(put: PutRequest) -> PutRequest {
    PutRequest { condition: Some(Condition { test: Some(Test::Present(false)) }), ..put }
}

fn get() -> GetRequest {
    GetRequest { key: KEY.into(), ..Default::default() }
}

fn increment() -> IncrementRequest {
    IncrementRequest { key: KEY.into(), delta: 1, ..Default::default() }
}

impl Sim {
    fn write(&mut self, put: PutRequest) -> Checked<bool> {
        Ok(response::<PutResponse>(self.call(put)?)?.applied)
    }

    fn value(&mut self) -> Checked<Option<String>> {
        let record = response::<GetResponse>(self.call(get())?)?.record;
        Ok(record.map(|record| record.value.escape_ascii().to_string()))
    }

    /// Has `operation` commit while its reply is lost, and kills the leader.
    fn lose_reply(&mut self, operation: Operation, timeout: Duration) -> Checked {
        assert_eq!(self.value()?, None);
        let leader = self.shard_leader();
        self.cut(End::Host(leader), End::Client(0), LONG);
        self.submit(0, operation, timeout, None);
        self.run_for(ms(50))?;
        let stored = self.hosts[leader].core().and_then(|core| core.replicas().next());
        assert_eq!(stored.map(|replica| replica.keys), Some(1), "the write has committed");
        self.kill(leader);
        Ok(())
    }

    /// Writes a 10 s key, has `meanwhile` happen, and sees it last for 10 real seconds.
    fn check_ten_seconds(&mut self, meanwhile: impl FnOnce(&mut Self)) -> Checked {
        self.write(put("brief", Some(10_000)))?;
        meanwhile(self);
        self.run_for(ms(9_850))?;
        assert_eq!(self.value()?.as_deref(), Some("brief"));
        self.run_for(ms(250))?;
        assert_eq!(self.value()?, None);
        Ok(())
    }
}

#[test]
fn a_leader_that_hangs_up_is_replaced_soon_and_not_while_it_may_read_alone() {
    stage(
        |_| (),
        |sim| {
            sim.write(put("old", None))?;
            sim.run_for(ms(1_000))?;
            let (old, began) = (sim.shard_leader(), sim.now);
            // A read, which leaves it a fresh lease.
            assert_eq!(sim.value()?.as_deref(), Some("old"));
            sim.hang_up(old);
            sim.isolate(old, LONG);
            sim.run_until("another leads", LONG, |sim| sim.shard_leader() != old)?;
            let took = sim.now - began;
            assert!(READ_LEASE < took && took < 2 * READ_LEASE, "{took:?}");
            Ok(())
        },
    );
}

#[test]
fn a_write_whose_reply_is_lost_takes_effect_once_and_gives_its_first_result() {
    stage(
        |_| (),
        |sim| {
            sim.lose_reply(increment().into(), LONG)?;
            assert_eq!(response::<IncrementResponse>(sim.await_outcome(0)?)?.value, 1);
            assert_eq!(sim.value()?.as_deref(), Some("1"));
            Ok(())
        },
    );
    stage(
        |_| (),
        |sim| {
            sim.lose_reply(if_absent(put("first", None)).into(), LONG)?;
            assert!(response::<PutResponse>(sim.await_outcome(0)?)?.applied);
            Ok(())
        },
    );
}

#[test]
fn a_write_whose_result_cannot_be_learned_is_unknown_and_never_failed() {
    stage(
        |_| (),
        |sim| {
            let [_, follower, _] = sim.roles();
            sim.lose_reply(increment().into(), ms(5_000))?;
            sim.kill(follower);
            let code = sim.await_outcome(0)?.error().map(Error::code);
            assert_eq!(code, Some(ErrorCode::OutcomeUnknown));
            sim.restart_after(follower, ms(0));
            assert_eq!(sim.value()?.as_deref(), Some("1"));
            Ok(())
        },
    );
}

#[test]
fn a_read_does_not_overtake_a_write_that_has_long_been_waiting_for_its_quorum() {
    stage(
        |_| (),
        |sim| {
            sim.write(put("old", None))?;
            let leader = sim.shard_leader();
            // Too short for an election.
            (0..3).for_each(|to| sim.cut(End::Host(leader), End::Host(to), ms(560)));
            let writer = sim.add_client(0, false);
            sim.submit(writer, put("new", None).into(), LONG, None);
            sim.run_for(ms(550))?;
            assert_eq!(sim.value()?.as_deref(), Some("new"));
            Ok(())
        },
    );
}

#[test]
fn a_leader_that_handed_over_unawares_serves_no_stale_read() {
    stage(
        |_| (),
        |sim| {
            let preferred = sim.shard_leader();
            sim.kill(preferred);
            sim.write(put("old", None))?;
            let old = sim.shard_leader();
            sim.restart_after(preferred, ms(0));

            // Reads keep the lease fresh right up to the handover, whose outcome never gets back.
            let handed_over = |sim: &Sim| {
                sim.hosts[old].core().is_some_and(|c| c.counters().contains_key("handovers"))
            };
            let deadline = sim.now + LONG;
            while !handed_over(sim) && sim.now < deadline {
                if sim.clients[0].is_idle() {
                    sim.submit(0, get().into(), LONG, None);
                }
                sim.run_for(Duration::from_micros(50))?;
            }
            (0..3).for_each(|from| sim.cut(End::Host(from), End::Host(old), ms(3_000)));
            sim.run_until("the successor leads", LONG, |sim| sim.leader(0) == Some(preferred))?;
            let writer = sim.add_client(0, false);
            sim.submit(writer, put("new", None).into(), LONG, None);
            response::<PutResponse>(sim.await_outcome(writer)?)?;

            let unaware = sim.hosts[old]
                .core()
                .is_some_and(|core| core.replicas().any(|r| r.group == 0 && r.serving));
            assert!(unaware, "the old leader still takes itself for the leader");
            assert_eq!(sim.value()?.as_deref(), Some("new"));
            Ok(())
        },
    );
}

#[test]
fn a_wall_clock_that_steps_an_hour_changes_no_ttl() {
    for (role, error_us) in [(0, HOUR_US), (0, -HOUR_US), (1, HOUR_US), (1, -HOUR_US)] {
        stage(
            |_| (),
            |sim| {
                let roles = sim.roles();
                sim.check_ten_seconds(|sim| sim.hosts[roles[role]].wall_error_us = error_us)?;
                sim.check_ten_seconds(|sim| sim.kill(roles[0]))
            },
        );
    }
}

#[test]
fn a_node_that_starts_an_hour_off_changes_no_ttl() {
    for (host, error_us) in (0..3).flat_map(|host| [(host, HOUR_US), (host, -HOUR_US)]) {
        stage(
            |plan| plan.wrong_wall = Some((host, error_us)),
            |sim| {
                // It starts again with the opposite error: first beside running peers, then with all.
                sim.check_ten_seconds(|sim| {
                    sim.kill(host);
                    sim.hosts[host].wall_error_us = -error_us;
                    sim.restart_after(host, ms(500));
                })?;
                sim.check_ten_seconds(|sim| {
                    sim.hosts[host].wall_error_us = error_us;
                    for host in 0..3 {
                        sim.kill(host);
                        sim.restart_after(host, ms(2_000));
                    }
                })
            },
        );
    }
}

#[test]
fn a_key_seen_expired_stays_so_when_time_comes_back_earlier() {
    stage(
        |_| (),
        |sim| {
            sim.write(put("brief", Some(2_000)))?;
            // Reads come faster than sweeps, so nearly always a read is the first to find it due.
            sim.run_until("the key is due", LONG, |sim| sim.value().unwrap().is_none())?;
            // The hardest case: the survivors start cold, with clocks that are both an hour slow.
            let [leader, followers @ ..] = sim.roles();
            sim.kill(leader);
            for host in followers {
                sim.kill(host);
                sim.hosts[host].wall_error_us = -HOUR_US;
                sim.restart_after(host, ms(10));
            }
            assert_eq!(sim.value()?, None);
            let scan = ScanShardRequest {
                prefix: "{k}".into(),
                limit: 9,
                max_bytes: 999,
                ..Default::default()
            };
            assert_eq!(response::<ScanShardResponse>(sim.call(scan)?)?.items, []);
            assert!(sim.write(if_absent(put("next", None)))?);
            Ok(())
        },
    );
}

#[test]
fn an_idle_leader_whose_snapshot_filled_the_write_behind_layer_goes_on_applying() {
    stage(
        |plan| (plan.config.dirty_bytes, plan.config.log_bytes) = (200, 2_000),
        |sim| {
            let [leader, behind, _] = sim.roles();
            sim.kill(behind);
            sim.run_for(ms(4_000))?;
            (0..30).try_for_each(|_| sim.write(put("old", None)).map(drop))?;
            // Until the last sweep of the retry table is in a checkpoint too.
            sim.run_for(2 * LONG)?;
            sim.restart_after(behind, ms(0));
            sim.run_until("a snapshot is installed", LONG, |sim| {
                sim.hosts[behind]
                    .core()
                    .is_some_and(|core| core.counters().contains_key("snapshots_installed"))
            })?;
            assert_eq!(sim.shard_leader(), leader);
            assert!(sim.write(put("new", None))?);
            Ok(())
        },
    );
}

#[test]
fn a_wiped_node_helps_no_stale_replica_to_lead() {
    stage(
        |_| (),
        |sim| {
            let [a, b, c] = sim.roles();
            sim.write(put("old", None))?;
            sim.isolate(c, LONG);
            sim.write(put("acknowledged", None))?;
            sim.kill(a);
            sim.kill(b);
            sim.hosts[b].wipe(&sim.plan, &mut sim.rng);
            sim.restart_after(b, ms(0));
            sim.network.heal();
            for _ in 0..1_000 {
                sim.run_for(ms(10))?;
                assert_eq!(sim.leader(0), None);
            }
            sim.restart_after(a, ms(0));
            assert_eq!(sim.value()?.as_deref(), Some("acknowledged"));
            Ok(())
        },
    );
}

#[test]
fn a_leader_whose_disk_stalls_gives_way_and_is_seldom_asked_back() {
    stage(
        |_| (),
        |sim| {
            let stalled = sim.shard_leader();
            sim.hosts[stalled].slow_disk_until = sim.now + 4 * LONG;
            let deadline = sim.now + LONG;
            while sim.leader(0).is_none_or(|leader| leader == stalled) {
                assert!(sim.now < deadline, "it still leads");
                sim.write(put("v", None))?;
            }
            let end = sim.now + 3 * LONG;
            while sim.now < end {
                sim.write(put("v", None))?;
                sim.run_for(ms(200))?;
            }
            (0..3).for_each(|host| sim.collect_paths(host));
            let handovers = sim.paths.get("handovers").copied().unwrap_or(0);
            assert!(handovers <= 12, "{handovers} handovers in 90 s");
            Ok(())
        },
    );
}

/// It takes this host for the shard's leader, and knows the time, so its first write goes straight there.
fn add_client_that_starts_at(sim: &mut Sim, host: usize) -> Checked<usize> {
    let (usual, node_id) = (sim.first_map.clone(), sim.hosts[host].node_id);
    sim.first_map.shards[0].replicas.sort_by_key(|replica| replica.node_id != node_id);
    let client = sim.add_client(0, false);
    sim.first_map = usual;
    let consistency = Consistency::Local.into();
    let read = GetRequest { key: "n".into(), consistency, ..Default::default() };
    sim.submit(client, read.into(), LONG, None);
    sim.await_outcome(client).map(|_| client)
}

/// Slow syncs make a new leader wait long to learn what the old one has committed.
#[test]
fn a_redis_command_sees_what_an_earlier_leader_has_acknowledged() {
    // One unit of one call, as `server/commands/src/wire.rs` has it.
    const INCR: &[u8] = b"\x0a\x0b\x0a\x09\x12\x04INCR\x12\x01n";
    stage(
        |plan| plan.sync_time = ms(150),
        |sim| {
            let incr = || UnitRequest { key: "n".into(), body: INCR.into(), ..Default::default() };
            let expect = |sim: &mut Sim, client: usize, count: u32| -> Checked {
                let reply = response::<UnitResponse>(sim.await_outcome(client)?)?.body;
                assert!(reply.ends_with(format!(":{count}\r\n").as_bytes()), "{count}: {reply:?}");
                Ok(())
            };
            let leads = |sim: &Sim, at: usize| {
                let host = &sim.hosts[at];
                let mut replicas = host.core().into_iter().flat_map(Core::replicas);
                replicas.any(|own| (own.group, own.leader_node_id) == (0, host.node_id))
            };
            for round in 0..3 {
                let [leader, first, second] = sim.roles();
                // A client that had to search would find the new leader only once it has caught up.
                let followers = [
                    (first, add_client_that_starts_at(sim, first)?),
                    (second, add_client_that_starts_at(sim, second)?),
                ];
                let writer = add_client_that_starts_at(sim, leader)?;
                sim.submit(writer, incr().into(), LONG, None);
                // The followers get the entry, and never hear that it is committed.
                sim.run_for(ms(100))?;
                for (follower, _) in followers {
                    sim.cut(End::Host(leader), End::Host(follower), ms(1_000));
                }
                expect(sim, writer, 2 * round + 1)?;
                sim.kill(leader);
                sim.restart_after(leader, ms(1_500));
                let elected = |sim: &Sim| followers.into_iter().find(|&(at, _)| leads(sim, at));
                sim.run_until("a follower is elected", LONG, |sim| elected(sim).is_some())?;
                let (_, client) = elected(sim).expect("one is elected");
                sim.submit(client, incr().into(), LONG, None);
                expect(sim, client, 2 * round + 2)?;
                sim.run_for(ms(5_000))?;
                sim.run_until("it serves", LONG, |sim| sim.all_groups_serve())?;
            }
            Ok(())
        },
    );
}
