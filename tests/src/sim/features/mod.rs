//! Workloads and invariants, a file each. A replicated feature joins the simulator by adding one
//! to [`all`].

mod blooms;
mod bounds;
mod budgets;
mod cache;
mod consensus;
mod disks;
mod keys;
pub mod locks;
mod membership;
mod redis;
mod replicas;
mod runtime;
mod tasks;
mod transactions;
mod watches;

use std::sync::Arc;

use fastrand::Rng;
use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::v1::{BackupKey, Operation};
use ringkeep_storage::Engine;

use super::client::{Command, Scene, Seen};
use super::host::HandedOver;
use super::{Checked, Plan};
use crate::history::Event;

pub trait Feature {
    /// The next call for a client to make, if the feature has a workload.
    fn next_call(&mut self) -> Option<Operation> {
        None
    }

    /// Calls that must succeed once the faults have stopped.
    fn final_calls(&self) -> Vec<Operation> {
        Vec::new()
    }

    /// A write to `shard`, and a read that must see it once it is acknowledged.
    fn write_and_read(&mut self, _shard: u32) -> Option<[Operation; 2]> {
        None
    }

    fn call_ended(&mut self, _call: Event) {}

    /// What a client's application does next with its locks and watches. Asked every few
    /// milliseconds, unless the client is paused.
    fn act(&mut self, _scene: &mut Scene, _commands: &mut Vec<Command>) {}

    /// Sees all that any client does and hears, whoever asked for it.
    fn observe(&mut self, _scene: &mut Scene, _seen: Seen) -> Checked {
        Ok(())
    }

    /// A cut that the feature has made, to be exported once the faults are over.
    fn cut(&self) -> Option<u64> {
        None
    }

    fn backup_taken(&mut self, _keys: &[BackupKey]) {}

    /// What must still happen before the run may end.
    fn awaited(&self) -> Option<String> {
        None
    }

    fn node_started(&mut self, _node_id: u64, _engine: Arc<dyn Engine>) {}

    /// Sees a node after each flush. Checks that cost much can wait for `ticked`.
    fn node_stepped(
        &mut self,
        _node_id: u64,
        _core: &Core,
        _effects: &Effects,
        _ticked: bool,
    ) -> Checked {
        Ok(())
    }

    /// It must end in a [`Command::EndUnit`].
    fn take_unit(&mut self, _unit: &HandedOver) {}

    /// The verdict on the whole run.
    fn finish(&mut self) -> Checked {
        Ok(())
    }
}

pub fn all(plan: &Plan, rng: &mut Rng) -> Vec<Box<dyn Feature>> {
    vec![
        Box::new(keys::Keys::new(plan, rng)),
        Box::new(locks::Locks::new(plan, rng)),
        Box::new(watches::Watches::new(plan, rng)),
        Box::new(cache::Cache::new(plan, rng)),
        Box::new(blooms::Blooms::new(plan, rng)),
        Box::new(budgets::Budgets::new(plan, rng)),
        Box::new(transactions::Transactions::new(plan, rng)),
        Box::new(disks::Disks::new(plan, rng)),
        Box::new(redis::Redis::new(plan, rng)),
        Box::new(consensus::Consensus::default()),
        Box::new(membership::Membership::default()),
        Box::new(replicas::Replicas::default()),
        Box::new(bounds::Bounds::new(plan)),
    ]
}
