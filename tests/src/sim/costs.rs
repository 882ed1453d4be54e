//! What a write costs between nodes as the cluster grows, and what a node costs at rest.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use prost::Message;
use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::v1::{Operation, PutRequest};

use super::features::Feature;
use super::{Checked, Plan, Sim, ms};

/// As three nodes have by default.
const REPLICAS_PER_NODE: usize = 16;
const VALUE_BYTES: usize = 100;
const SPAN: Duration = Duration::from_secs(2);
/// For each node. So few that a write seldom shares a message or a sync with another.
const WRITES: u32 = 200;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub messages: f64,
    pub bytes: f64,
    pub syncs: f64,
}

impl Cost {
    fn combine(self, other: Self, each: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            messages: each(self.messages, other.messages),
            bytes: each(self.bytes, other.bytes),
            syncs: each(self.syncs, other.syncs),
        }
    }
}

#[derive(Debug)]
pub struct Costs {
    pub shards: u32,
    /// In the whole cluster, beyond what it spends at rest.
    pub write: Cost,
    /// Of the mean node.
    pub idle_second: Cost,
}

/// Adds up what nodes send each other.
struct Meter(Rc<Cell<Cost>>);

impl Feature for Meter {
    fn node_stepped(&mut self, _: u64, _: &Core, effects: &Effects, _: bool) -> Checked {
        let mut cost = self.0.get();
        cost.messages += effects.messages.len() as f64;
        cost.bytes += effects.messages.values().map(Message::encoded_len).sum::<usize>() as f64;
        self.0.set(cost);
        Ok(())
    }
}

pub fn measure(nodes: usize) -> Checked<Costs> {
    let shards = (nodes * REPLICAS_PER_NODE / 3) as u32;
    let (mut sim, sent) = (Sim::new(Plan { nodes, shards, ..Plan::calm(0) }, false), Rc::default());
    sim.features = vec![Box::new(Meter(Rc::clone(&sent)))];
    sim.add_client(0, false);
    sim.run_until("every shard serves", 15 * SPAN, |sim| sim.all_groups_serve())?;
    sim.run_for(2 * SPAN)?;
    let spent = |sim: &Sim| {
        let processes = sim.hosts.iter().flat_map(|host| &host.process);
        Cost { syncs: processes.map(|process| process.syncs).sum::<u64>() as f64, ..sent.get() }
    };

    let at_start = spent(&sim);
    sim.run_for(SPAN)?;
    let at_rest = spent(&sim);
    let writes = WRITES * nodes as u32;
    for number in 0..writes {
        let (key, value) = (format!("{number:016}").into(), vec![0; VALUE_BYTES].into());
        let put = Operation::from(PutRequest { key, value, ..Default::default() });
        sim.submit(0, put, ms(1_000), None);
        sim.run_for(SPAN / writes)?;
    }
    let busy = spent(&sim).combine(at_rest, |after, before| after - before);
    sim.wait_for_clients()?;
    let acknowledged = sim.clients[0].outcomes.iter().filter(|outcome| outcome.error().is_none());
    if acknowledged.count() != writes as usize {
        return Err("a write failed with no fault".into());
    }
    let idle = at_rest.combine(at_start, |after, before| after - before);
    Ok(Costs {
        shards,
        write: busy.combine(idle, |busy, idle| (busy - idle) / f64::from(writes)),
        idle_second: idle.combine(idle, |idle, _| idle / nodes as f64 / SPAN.as_secs_f64()),
    })
}

#[test]
fn a_write_costs_no_more_in_a_large_cluster_and_rest_levels_off() {
    let [few, many, most] = [3, 30, 60].map(|nodes| measure(nodes).unwrap());
    let write = most.write.combine(few.write, |most, few| most / few);
    assert!(write.messages.max(write.bytes).max(write.syncs) < 1.2, "{few:?} {most:?}");
    assert!(most.idle_second.messages < 1.3 * many.idle_second.messages, "{many:?} {most:?}");
}
