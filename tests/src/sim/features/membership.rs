//! Nodes agree on what each version of the map says, and a replica that has gone never returns.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ringkeep_node::core::{Core, Effects};
use ringkeep_proto::v1::ClusterMap;

use super::Feature;
use crate::sim::Checked;

#[derive(Default)]
pub struct Membership {
    maps: HashMap<u64, Arc<ClusterMap>>,
    /// By group and replica id: its node.
    homes: HashMap<(u32, u64), u64>,
    /// The replicas that some version has named, and a later one has not.
    dropped: BTreeSet<(u32, u64)>,
    latest: Arc<ClusterMap>,
}

fn replicas_of(map: &ClusterMap) -> BTreeSet<(u32, u64)> {
    map.groups().flat_map(|(group, at)| at.all().map(move |r| (group, r.replica_id))).collect()
}

impl Feature for Membership {
    fn node_stepped(&mut self, node_id: u64, core: &Core, _: &Effects, ticked: bool) -> Checked {
        let Some(map) = core.map().filter(|_| ticked) else { return Ok(()) };
        if self.maps.entry(map.version).or_insert_with(|| map.clone()) != map {
            return Err(format!("node {node_id:x} has another version {} of the map", map.version));
        }
        if map.version > self.latest.version {
            let named = replicas_of(map);
            if let Some((group, id)) = named.iter().find(|key| self.dropped.contains(key)) {
                return Err(format!(
                    "replica {id} of group {group} is back in version {}",
                    map.version
                ));
            }
            let dropped = replicas_of(&self.latest).into_iter().filter(|key| !named.contains(key));
            self.dropped.extend(dropped);
            self.latest = map.clone();
        }
        for replica in core.replicas() {
            let (group, id) = (replica.group, replica.replica_id);
            if *self.homes.entry((group, id)).or_insert(node_id) != node_id {
                return Err(format!("replica {id} of group {group} has been on two nodes"));
            }
            if replica.serving && !replica.voter {
                return Err(format!("replica {id} leads group {group} without a vote"));
            }
        }
        Ok(())
    }
}
