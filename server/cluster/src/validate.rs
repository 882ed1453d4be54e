//! The checks that a map must pass before anything indexes into it or dials from it.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use ringkeep_proto::META_GROUP;
use ringkeep_proto::limits::{MAX_SHARDS, MAX_WEIGHT};
use ringkeep_proto::v1::{ClusterMap, Member, MemberState, Placement};

use crate::Error;

pub const MAX_MEMBERS: usize = 512;
/// The most replicas in any group.
pub const MAX_REPLICATION: u32 = 5;
/// The longest DNS name, a colon and a port.
pub const MAX_ADDRESS_BYTES: usize = 259;
pub const MAX_ZONE_BYTES: usize = 128;

/// Refuses a map that is not safe to use.
///
/// In one that passes, every size is bounded and no id is 0. Members have distinct ids and
/// well-formed addresses, which only a leaving one may share. Each shard has `replication` replicas and the meta group has
/// 1, 3 or 5, with distinct ids, on distinct members. Balance and zones are not checked.
pub fn validate(map: &ClusterMap) -> Result<(), Error> {
    if map.cluster_id == 0 {
        return Err(Error::Malformed("its cluster id is 0"));
    }
    if map.version == 0 {
        return Err(Error::Malformed("its version is 0"));
    }
    validate_shape(map.members.len(), map.shards.len(), map.replication)?;
    let nodes = validate_members(&map.members)?;
    if map.meta.is_none() {
        return Err(Error::Malformed("it has no meta group"));
    }
    map.groups().try_for_each(|(group, placement)| {
        let size = placement.replicas.len();
        let sized = match group {
            META_GROUP => matches!(size, 1 | 3 | 5),
            _ => size == map.replication as usize,
        };
        let problem =
            if sized { flaw(placement, &nodes) } else { Some("has the wrong number of replicas") };
        problem.map_or(Ok(()), |problem| Err(Error::MalformedGroup { group, problem }))
    })
}

fn flaw(placement: &Placement, nodes: &BTreeSet<u64>) -> Option<&'static str> {
    if placement.move_version == 0 && !placement.leaving.is_empty() {
        return Some("has leaving replicas, and does not move");
    }
    placement.all().enumerate().find_map(|(i, replica)| {
        let earlier = || placement.all().take(i);
        if replica.replica_id == 0 {
            Some("has a replica with id 0")
        } else if !nodes.contains(&replica.node_id) {
            Some("has a replica on a node that is not a member")
        } else if earlier().any(|other| other.replica_id == replica.replica_id) {
            Some("has two replicas with one id")
        } else if earlier().any(|other| other.node_id == replica.node_id) {
            Some("has two replicas on one node")
        } else {
            None
        }
    })
}

/// Refuses counts that no cluster can have.
pub fn validate_shape(nodes: usize, shards: usize, replication: u32) -> Result<(), Error> {
    if !(1..=MAX_SHARDS as usize).contains(&shards) {
        Err(Error::ShardCount(shards))
    } else if !matches!(replication, 1 | 3 | 5) {
        Err(Error::Replication(replication))
    } else if nodes < replication as usize {
        Err(Error::TooFewNodes { nodes, replication })
    } else if nodes > MAX_MEMBERS {
        Err(Error::TooManyNodes(nodes))
    } else {
        Ok(())
    }
}

/// Returns the members' ids.
pub(crate) fn validate_members(members: &[Member]) -> Result<BTreeSet<u64>, Error> {
    let (mut nodes, mut addresses) = (BTreeSet::new(), BTreeSet::new());
    for member in members {
        validate_member(member)?;
        if !nodes.insert(member.node_id) {
            return Err(Error::DuplicateNode(member.node_id));
        }
        if member.state() != MemberState::Leaving
            && !addresses.insert(member.address.to_ascii_lowercase())
        {
            return Err(Error::DuplicateAddress(member.address.clone()));
        }
    }
    Ok(nodes)
}

/// Refuses a node that no map could hold.
pub fn validate_member(member: &Member) -> Result<(), Error> {
    if member.node_id == 0 {
        return Err(Error::Malformed("a node's id is 0"));
    }
    if !(1..=MAX_WEIGHT).contains(&member.weight) {
        return Err(Error::Weight(member.weight));
    }
    validate_address(&member.address)?;
    validate_zone(&member.zone)
}

/// Refuses anything but `HOST:PORT`, with an IPv6 host in brackets and a port other than 0.
pub fn validate_address(address: &str) -> Result<(), Error> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok(),
        None => {
            !host.is_empty()
                && host.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b))
        }
    };
    let is_port = |port: &str| !port.starts_with(['+', '0']) && port.parse::<u16>().is_ok();
    match address.rsplit_once(':') {
        Some((host, port))
            if address.len() <= MAX_ADDRESS_BYTES && is_host(host) && is_port(port) =>
        {
            Ok(())
        }
        _ => Err(Error::Address(address.chars().take(MAX_ADDRESS_BYTES).collect())),
    }
}

/// Refuses a zone name that is too long, or unfit for a terminal. It may be empty.
pub fn validate_zone(zone: &str) -> Result<(), Error> {
    if zone.len() > MAX_ZONE_BYTES || zone.contains(char::is_control) {
        return Err(Error::Zone);
    }
    Ok(())
}
