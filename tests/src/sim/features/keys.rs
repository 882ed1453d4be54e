//! Reads and writes of keys are linearizable, durable and applied once, and keys live for their
//! TTLs. All of that is one question: does the history fit the model?

use fastrand::Rng;
use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::Operation;

use super::Feature;
use crate::history::{Event, History};
use crate::sim::{Checked, Plan};
use crate::workload::Workload;

pub struct Keys {
    workload: Workload,
    history: History,
    shards: u32,
    has_wrong_wall: bool,
}

impl Keys {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        let workload = Workload::new(rng.u64(..), plan.keys).with_prefixes();
        let mut history = History::default();
        history.disks_may_fill = plan.disks_may_fill();
        Self { workload, history, shards: plan.shards, has_wrong_wall: plan.wrong_wall.is_some() }
    }
}

impl Feature for Keys {
    fn next_call(&mut self) -> Option<Operation> {
        Some(self.workload.next_operation())
    }

    fn final_calls(&self) -> Vec<Operation> {
        self.workload.final_reads()
    }

    fn write_and_read(&mut self, shard: u32) -> Option<[Operation; 2]> {
        self.workload.write_and_read(|key| shard_of(key, self.shards) == shard)
    }

    fn call_ended(&mut self, call: Event) {
        self.workload.observe(&call.operation, &call.outcome);
        self.history.push(call);
    }

    fn node_stepped(&mut self, _: u64, core: &Core, _: &Effects, ticked: bool) -> Checked {
        // With no second right clock to outvote the wrong one, a cold start errs toward the past.
        if ticked && self.has_wrong_wall && core.counters().contains_key("partial_cold_starts") {
            self.history.expiry_may_be_late = true;
        }
        Ok(())
    }

    fn finish(&mut self) -> Checked {
        self.history.check()
    }
}
