//! Raft's own safety rules, read off the wire. A history shows their loss only when several more
//! faults follow; these checks show it at once.

use std::collections::HashMap;

use ringkeep_node::core::{Core, Effects};
use ringkeep_node::wire::Kind;

use super::Feature;
use crate::sim::Checked;

#[derive(Default)]
pub struct Consensus {
    /// By group and term.
    leaders: HashMap<(u32, u64), u64>,
    /// By group, term and voter.
    votes: HashMap<(u32, u64, u64), u64>,
    /// The latest term in which each replica, by group and id, has said something binding.
    bound_terms: HashMap<(u32, u64), u64>,
}

impl Feature for Consensus {
    fn node_stepped(
        &mut self,
        node_id: u64,
        core: &Core,
        effects: &Effects,
        ticked: bool,
    ) -> Checked {
        for message in effects.messages.values().flat_map(|batch| &batch.raft) {
            let (group, term) = (message.group, message.term);
            let candidate = match message.kind() {
                Kind::Append | Kind::Heartbeat => {
                    if *self.leaders.entry((group, term)).or_insert(node_id) != node_id {
                        return Err(format!("group {group} has two leaders in term {term}"));
                    }
                    continue;
                }
                Kind::Vote => message.from,
                Kind::VoteResponse if !message.reject => message.to,
                _ => continue,
            };
            self.bound_terms.insert((group, message.from), term);
            if *self.votes.entry((group, term, message.from)).or_insert(candidate) != candidate {
                return Err(format!("node {node_id:x} voted twice in group {group}, term {term}"));
            }
        }
        for replica in core.replicas().take_while(|_| ticked) {
            if self
                .bound_terms
                .get(&(replica.group, replica.replica_id))
                .is_some_and(|&t| t > replica.term)
            {
                return Err(format!("node {node_id:x} forgot its vote in group {}", replica.group));
            }
        }
        Ok(())
    }
}
