//! Small disks, and data that memory does not hold.

use ringkeep_proto::v1::*;
use ringkeep_storage::Disk;

use super::{LONG, response, stage};
use crate::sim::{Checked, Sim, ms};

impl Sim {
    fn put_numbered(&mut self, count: usize, value_bytes: usize) -> Checked {
        (0..count).try_for_each(|number| {
            let (key, value) = (format!("bulk/{number}").into(), vec![b'v'; value_bytes].into());
            let put = PutRequest { namespace: "bulk".into(), key, value, ..Default::default() };
            response::<PutResponse>(self.call(put)?).map(drop)
        })
    }
}

/// All that it deletes is copied first, and one checkpoint of all that could fill the disk.
#[test]
fn a_flush_during_a_backup_is_copied_in_small_steps() {
    const DATA_BYTES: usize = 60 * 8_192;
    stage(
        |plan| plan.config.segment_bytes = 2 << 10,
        |sim| {
            sim.hosts.iter().for_each(|host| host.power.set_disk_bytes(5 * DATA_BYTES as u64));
            sim.run_for(ms(2_000))?;
            sim.put_numbered(60, 8_192)?;
            sim.run_for(ms(11_000))?;
            for step in [CutStep::Pause, CutStep::Resume] {
                let cut = CutRequest { cut: 1, step: step.into(), pause_ms: 1_000 };
                response::<CutResponse>(sim.call(cut)?)?;
            }
            let flush = DeletePrefixRequest {
                namespace: "bulk".into(),
                whole_namespace: true,
                ..Default::default()
            };
            response::<DeletePrefixResponse>(sim.call(flush)?)?;
            let cores = |sim: &Sim, holds: &dyn Fn(&ringkeep_node::core::Core) -> bool| {
                sim.hosts.iter().filter_map(|host| host.core()).all(holds)
            };
            sim.run_until("it is swept", LONG, |sim| {
                assert!(cores(sim, &|core| core.usage().dirty < DATA_BYTES));
                cores(sim, &|core| core.replicas().all(|replica| replica.keys == 0))
            })
        },
    );
}

#[test]
fn followers_are_told_the_records_that_their_leader_read_from_disk() {
    stage(
        |plan| (plan.cache_bytes, plan.config.checkpoint_interval) = (8 << 10, ms(300)),
        |sim| {
            for value_bytes in [200, 300] {
                sim.put_numbered(100, value_bytes)?;
                sim.run_for(ms(1_000))?;
            }
            let [_, follower, _] = sim.roles();
            let counters = sim.hosts[follower].core().expect("it runs").counters();
            assert!(counters.get("hints_in_time") > Some(&50), "{counters:?}");
            sim.mend()
        },
    );
}

/// Each shard sends it far more at once than its log has room for.
#[test]
fn a_follower_that_catches_up_on_every_shard_does_not_fill_its_disk() {
    stage(
        |plan| {
            (plan.shards, plan.config.segment_bytes, plan.config.entry_bytes) =
                (8, 2 << 10, 64 << 10)
        },
        |sim| {
            sim.hosts.iter().for_each(|host| host.power.set_disk_bytes(600 << 10));
            sim.run_for(ms(2_000))?;
            sim.kill(2);
            (0..24).try_for_each(|_| sim.put_numbered(24, 1_024))?;
            sim.restart_after(2, ms(0));
            let until = sim.now + ms(5_000);
            sim.run_until("it has had time", LONG, |sim| {
                let unsaved = sim.hosts[2].core().map_or(0, |core| core.usage().unsaved);
                assert!(unsaved < 40 << 10, "{unsaved} bytes of its log await a checkpoint");
                sim.now >= until
            })?;
            sim.mend()
        },
    );
}

/// It has room for one snapshot at a time, and the shards have no majority without it.
#[test]
fn a_follower_past_its_limit_takes_one_snapshot_right_after_another() {
    stage(
        |plan| {
            (plan.shards, plan.config.segment_bytes) = (8, 2 << 10);
            (plan.config.log_bytes, plan.config.history_bytes) = (16 << 10, 1 << 10);
        },
        |sim| {
            sim.put_numbered(100, 2_048)?;
            sim.run_for(ms(11_000))?;
            sim.kill(2);
            (0..2).try_for_each(|_| sim.put_numbered(100, 2_048))?;
            sim.kill(1);
            sim.hosts[2].power.set_disk_bytes(460 << 10);
            sim.restart_after(2, ms(0));
            sim.run_for(ms(2_000))?;
            sim.run_until("every shard serves", ms(13_000), |sim| sim.all_groups_serve())?;
            let counters = sim.hosts[2].core().expect("it runs").counters();
            assert!(counters.contains_key("pulls_put_off"), "{counters:?}");
            Ok(())
        },
    );
}

/// Its disk holds both copies for a while, though its engine could not go on with that much.
#[test]
fn a_follower_past_its_limit_takes_a_snapshot_that_is_larger_than_its_replica() {
    stage(
        |plan| {
            (plan.shards, plan.config.segment_bytes) = (1, 2 << 10);
            (plan.config.log_bytes, plan.config.history_bytes) = (16 << 10, 1 << 10);
        },
        |sim| {
            sim.put_numbered(100, 2_048)?;
            sim.run_for(ms(11_000))?;
            sim.kill(2);
            (0..2).try_for_each(|_| sim.put_numbered(130, 2_048))?;
            sim.kill(1);
            sim.hosts[2].power.set_disk_bytes(640 << 10);
            sim.restart_after(2, ms(0));
            sim.run_for(ms(2_000))?;
            sim.run_until("the shard serves", ms(13_000), |sim| sim.all_groups_serve())?;
            let counters = sim.hosts[2].core().expect("it runs").counters();
            assert!(counters.contains_key("snapshots_installed"), "{counters:?}");
            Ok(())
        },
    );
}

#[test]
fn a_shard_is_not_said_to_serve_while_its_majority_waits_for_room() {
    stage(
        |plan| {
            (plan.shards, plan.config.segment_bytes) = (1, 2 << 10);
            (plan.config.log_bytes, plan.config.history_bytes) = (16 << 10, 1 << 10);
        },
        |sim| {
            let [leader, small, lost] = sim.roles();
            sim.kill(small);
            sim.put_numbered(130, 2_048)?;
            sim.run_for(ms(11_000))?;
            sim.hosts[small].power.set_disk_bytes(200 << 10);
            sim.restart_after(small, ms(0));
            sim.run_for(ms(2_000))?;
            assert_eq!(sim.leader(0), Some(leader));

            sim.kill(lost);
            sim.run_for(ms(4_000))?;
            assert_eq!(sim.leader(0), None);
            sim.hosts[small].power.set_disk_bytes(1 << 30);
            sim.run_until("the shard serves", ms(10_000), |sim| sim.all_groups_serve())
        },
    );
}

#[test]
fn a_leader_whose_disk_runs_short_gives_up_its_spool() {
    stage(
        |plan| {
            (plan.config.segment_bytes, plan.config.log_bytes) = (2 << 10, 16 << 10);
            (plan.config.chunk_bytes, plan.config.move_bytes_per_second) = (1 << 10, 20 << 10);
        },
        |sim| {
            let [leader, behind, _] = sim.roles();
            sim.kill(behind);
            sim.put_numbered(100, 2_048)?;
            sim.run_for(ms(11_000))?;
            sim.restart_after(behind, ms(0));
            let spooled = |sim: &Sim| sim.hosts[leader].spool.file_bytes().unwrap();
            sim.run_until("it has spooled", LONG, |sim| spooled(sim) > 200 << 10)?;

            // The transfer would take ten seconds.
            let power = sim.hosts[leader].power.clone();
            power.set_disk_bytes(power.used_bytes() + (16 << 10));
            sim.run_until("the spool is gone", ms(3_000), |sim| spooled(sim) == 0)?;
            power.set_disk_bytes(1 << 30);
            sim.mend()
        },
    );
}
