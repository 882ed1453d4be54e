//! How a node follows the map.
//!
//! Only the meta group commits a new one, so a node may take it from anyone: nodes tell each other
//! their version, and the one with the newer map sends it. A node then has exactly the replicas
//! that its map gives it. The map drops a replica only after its group has, and never names it again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::META_GROUP;
use ringkeep_proto::v1::{ClusterMap, Member, MemberState};

use super::clock::Standing;
use crate::Error;
use crate::core::replica::Replica;
use crate::core::{Core, Meta, Now, TrafficClass};
use crate::wire::{Health, Hello, PeerBatch};

/// The least time between two copies of the map for one node.
const INFORM_INTERVAL: Duration = Duration::from_millis(400);
/// Several times as long as a member waits between two pings.
const SOUGHT_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Membership {
    pub run_id: u64,
    /// By node id: the addresses that the map does not have yet.
    pub relocated: BTreeMap<u64, String>,
    /// When a peer last took this node for another.
    pub mistaken_at: Option<Duration>,
    /// The frame that made this node a member.
    pub joined_in_frame: Option<u64>,
    /// Replicas that the map has dropped, each with the frame that says so.
    pub retired: Vec<(u64, Replica)>,
    /// In Unix time. From then on, no peer or client that checks it can connect.
    certificate_expiry: Option<Duration>,
    informed_at: BTreeMap<u64, Duration>,
}

impl Membership {
    pub fn new(run_id: u64) -> Self {
        Self { run_id, ..Self::default() }
    }

    pub fn is_sought(&self, now: Duration) -> bool {
        self.mistaken_at.is_some_and(|at| now < at + SOUGHT_FOR)
    }
}

/// The members that a node keeps in touch with: those that share a shard with it, and the meta
/// group's, which watch everyone. So it is mutual.
fn neighbours(map: &ClusterMap, node_id: u64) -> BTreeSet<u64> {
    let mut neighbours: BTreeSet<_> = match map.meta.as_ref().and_then(|meta| meta.on(node_id)) {
        Some(_) => map.members.iter().map(|member| member.node_id).collect(),
        None => (map.groups())
            .filter(|(group, placement)| *group == META_GROUP || placement.on(node_id).is_some())
            .flat_map(|(_, placement)| placement.all().map(|replica| replica.node_id))
            .collect(),
    };
    neighbours.remove(&node_id);
    neighbours
}

impl Core {
    /// Joins the cluster of a valid `map` that names this node, unless it has joined one already.
    /// [`Self::map`] tells when that is durable.
    pub fn bootstrap(&mut self, map: ClusterMap, now: Now) -> Result<(), Error> {
        self.env.now = now;
        match self.membership.joined_in_frame {
            Some(_) => Ok(()),
            None => self.adopt(Meta::default().with_map(map)),
        }
    }

    /// Takes up the versions that the meta group or peers have brought.
    pub(in crate::core) fn adopt_offered(&mut self) -> Result<(), Error> {
        for data in std::mem::take(&mut self.env.offered_metas) {
            let (own, Some(meta)) = (&self.env.map, Meta::from_bytes(&data)) else {
                self.env.count("malformed_messages");
                continue;
            };
            let follows = match self.membership.joined_in_frame {
                None => meta.map.member(self.env.config.node_id).is_some(),
                Some(_) => {
                    (meta.map.cluster_id, meta.map.shard_count())
                        == (own.cluster_id, own.shard_count())
                        && meta.map.version > own.version
                }
            };
            if follows {
                self.adopt(meta)?;
            }
        }
        Ok(())
    }

    fn adopt(&mut self, meta: Meta) -> Result<(), Error> {
        let (frame, data, before) =
            (self.env.log_buffer.open_frame(), meta.to_bytes(), self.env.map.clone());
        self.install(meta, frame)?;
        self.env.log_buffer.record_meta(data.clone(), self.env.config.node_id);
        let (map, node_id) = (self.env.map.clone(), self.env.config.node_id);
        if map.version > 1 {
            let (nodes, moving) = (map.members.len(), map.moving_groups().count());
            tracing::info!(version = map.version, nodes, moving, "took up a new map");
        }
        if map.feature_level > before.feature_level && before.version > 0 {
            tracing::info!(level = map.feature_level, "the cluster's feature level has risen");
        }
        if map.member(node_id).is_none() && before.member(node_id).is_some() {
            tracing::warn!("this node was removed; stop it, and delete its data directory");
        }

        for (group, placement) in map.groups() {
            let wanted = placement.on(node_id).map(|replica| replica.replica_id);
            if self.replicas.get(&group).map(Replica::id) != wanted {
                if let Some(mut old) = self.replicas.remove(&group) {
                    old.retire(&mut self.env);
                    self.membership.retired.push((frame, old));
                }
                if let Some(replica_id) = wanted {
                    self.replicas.insert(group, Replica::create(group, replica_id, &mut self.env)?);
                }
            }
            self.with_replica(group, Replica::meet_peers);
        }
        if self.leads_meta() {
            for member in map.members.iter().chain(&before.members).filter(|m| m.node_id != node_id)
            {
                self.inform(member.node_id, &member.address, data.clone());
            }
        }
        Ok(())
    }

    /// The part of an adoption that a start repeats.
    pub(in crate::core) fn install(&mut self, meta: Meta, frame: u64) -> Result<(), Error> {
        self.forget_relocations(&meta.map);
        let env = &mut self.env;
        env.reach_level(meta.map.feature_level)?;
        let successor = ringkeep_cluster::successor_of(env.config.node_id);
        if env.config.self_repair && meta.map.member(successor).is_some() {
            return Err(Error::damaged("an earlier run found that, and its repair is unfinished"));
        }
        let others = || meta.map.members.iter().filter(|m| m.node_id != env.config.node_id);
        let neighbours = neighbours(&meta.map, env.config.node_id);
        let standing = |member: &Member| Standing {
            is_spare: member.state() != MemberState::Active,
            is_far: !neighbours.contains(&member.node_id),
        };
        env.clock.set_peers(others().map(|member| (member.node_id, standing(member))));
        env.peers.set(neighbours.into_iter(), env.now.mono);
        (env.map, env.users) = (meta.map, meta.users);
        self.membership.joined_in_frame.get_or_insert(frame);
        Ok(())
    }

    /// Whether the map names this node, durably.
    pub fn is_member(&self) -> bool {
        self.map().is_some_and(|map| map.member(self.env.config.node_id).is_some())
    }

    pub(in crate::core) fn hello(&self) -> Hello {
        Hello {
            address: self.own_address().into(),
            map_version: self.env.map.version,
            release: env!("CARGO_PKG_VERSION").into(),
            feature_level: self.env.offered_level(),
            stopping: self.env.stopping,
            health: Some(self.env.health),
        }
    }

    /// Handles the parts of a batch that count even from a node that our map lacks.
    pub(in crate::core) fn compare_maps(&mut self, batch: &mut PeerBatch) {
        let (from, now) = (batch.from_node_id, self.env.now.mono);
        self.env.offer_meta(&batch.meta);
        let Some(hello) = batch.hello.take() else { return };
        if !self.accept_address(from, &hello.address) {
            return;
        }
        let own_version = self.env.map.version;
        let address = self.address_of(from).unwrap_or(&hello.address);
        if hello.map_version != own_version && ringkeep_cluster::validate_address(address).is_ok() {
            let address = address.to_owned();
            let informed_at = &mut self.membership.informed_at;
            informed_at.retain(|_, at| now < *at + INFORM_INTERVAL);
            if hello.map_version > own_version {
                let own = self.hello();
                let answer = self.env.batch_to_address(from, address, TrafficClass::Control);
                (answer.cluster_id, answer.hello) = (batch.cluster_id, Some(own));
            } else if !informed_at.contains_key(&from) {
                self.inform(from, &address, self.env.meta().to_bytes());
            }
        }
        self.env.peers.hear(from, hello, now);
    }

    fn inform(&mut self, node_id: u64, address: &str, data: Bytes) {
        self.membership.informed_at.insert(node_id, self.env.now.mono);
        self.env.batch_to_address(node_id, address.into(), TrafficClass::Bulk).meta = data;
    }

    /// Deletes the retired replicas that no job uses, once a restart would not look for them.
    pub(in crate::core) fn bury_retired(&mut self) {
        let env = &mut self.env;
        for (frame, replica) in std::mem::take(&mut self.membership.retired) {
            if env.log_buffer.is_synced(frame) && replica.is_at_rest() {
                replica.bury(env);
                // Memory was freed, which any replica may be waiting for.
                self.touched.extend(self.replicas.keys());
            } else {
                self.membership.retired.push((frame, replica));
            }
        }
    }

    /// Starts to hand every shard over, and leads none from now on.
    pub fn begin_stop(&mut self) {
        self.env.stopping = true;
        self.greet_neighbours();
    }

    /// Tells the neighbours at once of a change that cannot wait for the next ping.
    pub(in crate::core) fn tick_health(&mut self) {
        let (old, new) = (self.env.health, self.health());
        self.env.health = new;
        if new.engine_stalled && !old.engine_stalled {
            tracing::warn!("the engine does not answer, so other nodes will lead; check the disk");
            self.env.count("engine_stalls");
        }
        // The limit itself moves all the time, and a little late is soon enough.
        let outline = |health: Health| Health {
            cache_limit_bytes: health.cache_limit_bytes.map(|_| 0),
            ..health
        };
        if outline(old) != outline(new) {
            self.greet_neighbours();
        }
    }

    fn greet_neighbours(&mut self) {
        let hello = self.hello();
        if self.env.map.member(self.env.config.node_id).is_some() {
            for node_id in neighbours(&self.env.map, self.env.config.node_id) {
                self.env.batch_to(node_id, TrafficClass::Control).hello = Some(hello.clone());
            }
        }
    }

    /// The active neighbours that it has not heard for two seconds.
    pub fn members_down(&self, now: Now) -> usize {
        let active = self.env.map.members.iter().filter(|m| m.state() == MemberState::Active);
        active.filter(|member| self.env.peers.is_down(member.node_id, now.mono)).count()
    }

    /// Why calls should go to another node, if they should. One shard without a leader is no
    /// reason: that would take every node out of a load balancer at once.
    pub fn readiness(&self) -> Result<(), &'static str> {
        let voters = || self.replicas().filter(|replica| replica.voter);
        let leaderless = voters().filter(|replica| replica.leader_node_id == 0).count();
        let wall = Duration::from_micros(self.env.now.wall_us);
        let has_expired = self.membership.certificate_expiry.is_some_and(|expiry| wall > expiry);
        match () {
            () if has_expired => Err("its certificate has expired"),
            () if self.map().is_none() => Err("it is in no cluster yet"),
            () if !self.is_member() => Err("it was removed from its cluster"),
            () if self.env.stopping => Err("it is stopping"),
            () if self.cluster_time_us().is_none() => Err("it has not reached its peers yet"),
            () if self.env.health.engine_stalled => Err("its engine does not answer"),
            () if 2 * leaderless > voters().count() => Err("most of its shards have no leader"),
            () => Ok(()),
        }
    }

    pub fn set_certificate_expiry(&mut self, unix_time: Duration) {
        self.membership.certificate_expiry = Some(unix_time);
    }

    pub fn is_stopping(&self) -> bool {
        self.env.stopping
    }

    /// Whether it still leads a group that some running peer could take.
    pub fn has_shards_to_hand_over(&self) -> bool {
        self.replicas.values().any(|replica| replica.could_hand_over(&self.env))
    }
}
