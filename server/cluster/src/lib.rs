//! Membership and placement: which nodes hold each shard, and which of them should lead it.
//! [`Budgets`] divides what namespaces may hold among the shards, and [`health`] judges a cluster.
//!
//! Placement is a pure function of its arguments, whatever the order of the members. A
//! table keeps these rules, each as far as those above it allow:
//!
//! 1. A group's replicas are on distinct nodes.
//! 2. They are spread over the zones as evenly as the zones' sizes permit.
//! 3. Nodes hold shard replicas in proportion to their weights.
//! 4. As few replicas as possible differ from the previous table.
//! 5. Nodes are preferred leaders in proportion to their weights: evenly, if those are equal.
//! 6. As few preferred leaders as possible differ from the previous table.

pub mod activity;
mod balance;
mod budget;
mod change;
mod error;
#[doc(hidden)]
pub mod fixtures;
pub mod health;
mod plan;
mod ring;
mod survey;
#[cfg(test)]
mod tests;
mod validate;
mod zones;

pub use budget::{Budgets, Round, common_level};
pub use change::{change, new_replicas, rebuild, relocate, settle, successor_of};
pub use error::Error;
pub use plan::{DEFAULT_REPLICAS, DEFAULT_SHARDS, bootstrap, replan};
pub use ring::ring_order;
pub use survey::{Absence, Answer, NodeState, Survey, address_of, name_groups};
pub use validate::{
    MAX_ADDRESS_BYTES, MAX_MEMBERS, MAX_REPLICATION, MAX_ZONE_BYTES, validate, validate_address,
    validate_member, validate_shape, validate_zone,
};
