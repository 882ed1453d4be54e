//! What the routers of one client tell each other, when each has only some of the shards. Without it,
//! a command that reads several shards in turn would wait for a frozen node once at each router.

use std::time::Duration;

use super::Router;
use super::node::Fault;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// This node owes replies, and sends nothing.
    Silent(u64),
    /// Until then the nodes may still be saving a write of very many keys.
    WorkingUntil(Duration),
}

impl<T> Router<T> {
    /// Takes a finding of a router on the same clock. One that no longer holds costs a probe.
    pub fn learn(&mut self, finding: Finding) {
        match finding {
            Finding::WorkingUntil(until) => self.working_until = self.working_until.max(until),
            Finding::Silent(id) => {
                // With calls of its own there, it knows best how long those may take.
                let node = self.nodes.get_mut(&id).filter(|node| node.open_attempts == 0);
                if let Some(node) = node.filter(|node| node.fault.is_none()) {
                    (node.fault, node.owed_bytes) = (Some(Fault::Silent), 0);
                }
            }
        }
    }
}
