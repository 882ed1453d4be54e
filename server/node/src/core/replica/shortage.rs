//! What a leader makes of its shard's disks: it goes by the fullest among the voters that are up.
//! A learner on too small a disk holds up only its own move.

use ringkeep_proto::v1::{Error, ErrorCode, Operation, operation::Kind};
use ringkeep_shard::{Growth, Limits, Shortage};

use super::Replica;
use crate::core::env::Env;
use crate::wire::Health;

const HISTORY_DIVISOR: u64 = 16;
const MIN_HISTORY_BYTES: u64 = 4 << 10;

impl Replica {
    fn voters_health<'a>(&'a self, env: &'a Env) -> impl Iterator<Item = (u64, &'a Health)> {
        let node_ids = self.roster().voters.iter().map(|replica| replica.node_id);
        node_ids.filter_map(|node_id| Some((node_id, env.health_of(node_id)?)))
    }

    pub(super) fn shortage(&self, env: &Env) -> Option<Shortage> {
        // Stores are never better off than caches.
        let (node_id, worst) =
            (self.voters_health(env).filter(|(_, health)| health.store_growth > 0))
                .max_by_key(|(_, health)| (health.store_growth, health.cache_growth))?;
        let for_caches = self.voters_health(env).map(|(_, health)| health.cache_growth).max()?;
        let growth = |number: u32| number.min(Growth::Refused as u32) as i32;
        Some(Shortage {
            address: ringkeep_cluster::address_of(&env.map, node_id).into(),
            for_stores: growth(worst.store_growth),
            for_caches: growth(for_caches),
        })
    }

    /// The most that one cache may keep on this shard.
    pub(super) fn cache_limit_bytes(&self, env: &Env) -> Option<u64> {
        let limits = self.voters_health(env).filter_map(|(_, health)| health.cache_limit_bytes);
        limits.min().filter(|_| env.feature_level > 1)
    }

    /// Past changes are stored, and grow with every overwrite, even while stores are refused. So they
    /// get only a small part of the smallest disk, in steps that do not follow each measure.
    pub(super) fn entry_limits(&self, env: &Env) -> Limits {
        let shards = env.map.shard_count();
        let mut limits = env.config.limits_for(shards);
        limits.eager_delete_keys = limits.eager_delete_keys.min(self.max_deleted_keys(env));
        let capacities = self.voters_health(env).map(|(_, health)| health.engine_capacity_bytes);
        let Some(capacity_bytes) = capacities.filter(|&bytes| bytes > 0).min() else {
            return limits;
        };
        let share_bytes =
            (capacity_bytes / HISTORY_DIVISOR / u64::from(shards)).max(MIN_HISTORY_BYTES);
        let history_bytes = u64::from(limits.history_bytes).min(1 << share_bytes.ilog2()) as u32;
        Limits { history_bytes, ..limits }
    }

    /// For one sweep or delete by prefix. During a backup each key that goes is copied first, and
    /// those copies must fit the write-behind layer as any write does.
    pub(super) fn max_deleted_keys(&self, env: &Env) -> u32 {
        let seen = &self.applier.seen;
        if !seen.has_cut {
            return u32::MAX;
        }
        let mean_bytes = (seen.bytes / seen.keys.max(1)).max(1);
        (env.dirty_bytes() as u64 / 4 / mean_bytes).clamp(1, u32::MAX.into()) as u32
    }

    /// An entry of level 1 cannot tell of a shortage. So the leader turns away whatever might add
    /// data, and only for now, since it cannot know whether the write was applied before.
    pub(super) fn check_room_at_level_1(&self, write: &Operation, env: &Env) -> Result<(), Error> {
        let may_add = |operation: &Operation| match &operation.kind {
            Some(Kind::PutElements(put)) => {
                put.elements.iter().any(|element| element.value.is_some())
            }
            Some(Kind::Fill(fill)) => fill.entry.is_some(),
            kind => matches!(
                kind,
                Some(Kind::Put(_) | Kind::Increment(_) | Kind::AddToBloom(_) | Kind::LoadBloom(_))
            ),
        };
        if env.feature_level == 1
            && let Some(Shortage { address, .. }) = self.shortage(env)
            && write.with_nested().any(may_add)
        {
            let message =
                format!("the disk of {address} is full; delete keys, or free space on it");
            return Err(Error::new(ErrorCode::Busy, message));
        }
        Ok(())
    }
}
