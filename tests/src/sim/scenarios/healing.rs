//! Damage that the cluster mends, and damage that it must leave alone.

use super::{LONG, stage};
use crate::sim::{Checked, Sim, ms};

impl Sim {
    /// Returns the node's id.
    fn break_log(&mut self, index: usize) -> u64 {
        self.kill(index);
        let host = &self.hosts[index];
        host.log.flip_byte("manifest", 12);
        let node_id = host.node_id;
        self.doomed.insert(node_id);
        self.restart_after(index, ms(0));
        node_id
    }

    fn await_repair(&mut self, node_id: u64) -> Checked {
        self.run_until("it is replaced", LONG, |sim| {
            sim.map.member(node_id).is_none() && sim.is_settled()
        })?;
        self.check_marker()?;
        self.compare_replicas()
    }

    fn repairs(&self) -> u64 {
        self.paths.get("repairs").copied().unwrap_or(0)
    }
}

#[test]
fn the_scrub_finds_damage_that_no_one_reads_and_the_node_is_refilled() {
    stage(
        |plan| {
            (plan.config.scrub_interval, plan.config.checkpoint_interval) =
                (Some(ms(500)), ms(3_600_000))
        },
        |sim| {
            sim.put_marker()?;
            let node_id = sim.hosts[1].node_id;
            sim.doomed.insert(node_id);
            sim.hosts[1].log.flip_byte("manifest", 12);
            sim.await_repair(node_id)?;
            assert_eq!(sim.repairs(), 1);
            Ok(())
        },
    );
}

#[test]
fn damage_to_a_majority_sets_nothing_aside() {
    for damaged in [2, 3] {
        stage(
            |_| {},
            |sim| {
                sim.put_marker()?;
                (0..damaged).for_each(|host| _ = sim.break_log(host));
                sim.run_for(LONG)?;
                assert_eq!((sim.repairs(), sim.map.version), (0, 1));
                Ok(())
            },
        );
    }
}

/// The meta group has its majority, and agrees before it has missed the second node.
#[test]
fn a_node_keeps_its_data_until_every_shard_has_gone_on_without_it() {
    stage(
        |plan| plan.nodes = 5,
        |sim| {
            sim.put_marker()?;
            let meta_leader = sim.leader(ringkeep_proto::META_GROUP);
            let hosts = sim.map.shards[0].all().map(|replica| sim.host_of(replica.node_id));
            let hosts = Vec::from_iter(hosts.filter(|&host| Some(host) != meta_leader));
            sim.kill(hosts[1]);
            let node_id = sim.break_log(hosts[0]);
            sim.run_for(LONG)?;
            assert!(sim.map.version > 1, "the meta group did not agree");
            assert_eq!(sim.repairs(), 0);
            sim.restart_after(hosts[1], ms(0));
            sim.await_repair(node_id)
        },
    );
}

#[test]
fn nodes_that_all_have_new_addresses_find_each_other() {
    stage(
        |_| {},
        |sim| {
            sim.put_marker()?;
            (0..3).for_each(|host| sim.relocate(host, ms(100)));
            sim.run_until("the map has the addresses", LONG, |sim| sim.is_settled())?;
            assert!(sim.map.members.iter().all(|member| member.address.ends_with(":7401")));
            sim.check_marker()
        },
    );
}
