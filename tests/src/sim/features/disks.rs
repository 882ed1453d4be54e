//! On small disks, a store is refused and loses nothing, and takes writes again after a flush. The
//! hosts check that no node fills its own disk.
//!
//! Clients write large values to a store and to a cache with no budget. After a few refusals they go
//! on under a new prefix, and flush the old one.

use std::collections::BTreeSet;

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{outcome::Kind, *};

use super::Feature;
use super::tasks::Tasks;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};

const STORE: &str = "bulk";
const CACHE: &str = "bulk.cache";
const VALUE_BYTES: usize = 2 << 10;
const REFUSALS_BEFORE_A_FLUSH: u32 = 5;

pub struct Disks {
    rng: Rng,
    is_planned: bool,
    shards: u32,
    tasks: Tasks<Stage>,
    /// Begins the store's keys.
    round: u64,
    refusals: u32,
    last_key: u64,
    /// Acknowledged in this round.
    kept: BTreeSet<u64>,
    /// The rounds that each shard has yet to flush.
    unflushed: BTreeSet<(&'static str, u64, u32)>,
    /// At feature level 1, nothing evicts a cache that has no budget.
    flushed_namespaces: &'static [&'static str],
    is_settling: bool,
    has_room_again: bool,
}

#[derive(Clone, Copy)]
enum Stage {
    Put { namespace: &'static str, round: u64, number: u64 },
    Get { round: u64, number: u64 },
    Flush { namespace: &'static str, round: u64, shard: u32 },
}

impl Stage {
    fn call(self, shards: u32) -> (u32, Operation) {
        let key_of = |round, number| Bytes::from(format!("{round}/{number}"));
        match self {
            Self::Put { namespace, round, number } => {
                let (key, value) = (key_of(round, number), vec![b'v'; VALUE_BYTES].into());
                let shard = shard_of(&key, shards);
                (
                    shard,
                    PutRequest { namespace: namespace.into(), key, value, ..Default::default() }
                        .into(),
                )
            }
            Self::Get { round, number } => {
                let (namespace, key) = (STORE.into(), key_of(round, number));
                (
                    shard_of(&key, shards),
                    GetRequest { namespace, key, omit_value: true, consistency: 0 }.into(),
                )
            }
            Self::Flush { namespace, round, shard } => {
                let (namespace, prefix) = (namespace.into(), format!("{round}/").into());
                (shard, DeletePrefixRequest { namespace, prefix, whole_namespace: false }.into())
            }
        }
    }
}

impl Disks {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            rng: rng.fork(),
            is_planned: plan.disk_bytes.is_some(),
            shards: plan.shards,
            tasks: Tasks::default(),
            round: 0,
            refusals: 0,
            last_key: 0,
            kept: BTreeSet::new(),
            unflushed: BTreeSet::new(),
            flushed_namespaces: if plan.upgrade_at.is_some() { &[STORE, CACHE] } else { &[STORE] },
            is_settling: false,
            has_room_again: false,
        }
    }

    fn end_round(&mut self) {
        for &namespace in self.flushed_namespaces {
            self.unflushed.extend((0..self.shards).map(|shard| (namespace, self.round, shard)));
        }
        (self.round, self.refusals, self.kept) = (self.round + 1, 0, BTreeSet::new());
    }

    fn next_stage(&mut self) -> Option<Stage> {
        if let Some(&(namespace, round, shard)) = self.rng.choice(&self.unflushed) {
            return Some(Stage::Flush { namespace, round, shard });
        }
        self.last_key += 1;
        let (round, number) = (self.round, self.last_key);
        Some(match (self.rng.u8(..6), self.rng.choice(&self.kept)) {
            _ if self.has_room_again => return None,
            (0, Some(&number)) => Stage::Get { round, number },
            (..3, _) => Stage::Put { namespace: CACHE, round, number },
            _ => Stage::Put { namespace: STORE, round, number },
        })
    }
}

impl Feature for Disks {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        if !self.is_planned {
            return;
        }
        if scene.phase == Phase::Settling && !std::mem::replace(&mut self.is_settling, true) {
            self.end_round();
        }
        if self.tasks.of(scene.client).count() < 2
            && let Some(stage) = self.next_stage()
        {
            self.tasks.push(scene, stage, ms(0));
        }
        self.tasks.act(scene, commands, |stage| Some(stage.call(self.shards)));
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        let Some((stage, outcome)) = self.tasks.observe(scene, seen) else { return Ok(()) };
        let is_full = outcome.error().is_some_and(|error| error.code() == ErrorCode::NamespaceFull);
        match (stage, &outcome.kind) {
            (Stage::Put { namespace: STORE, round, number }, Some(Kind::Put(_)))
                if round == self.round =>
            {
                self.kept.insert(number);
                self.has_room_again = self.is_settling;
            }
            (Stage::Put { namespace: STORE, round, .. }, _)
                if round == self.round && outcome.error().is_some() =>
            {
                // Before the feature level has risen, a full disk says "busy" until the call times out.
                self.refusals += if is_full { 1 } else { REFUSALS_BEFORE_A_FLUSH };
                if is_full {
                    scene.count("disk_refusals");
                }
                if self.refusals >= REFUSALS_BEFORE_A_FLUSH && !self.is_settling {
                    self.end_round();
                }
            }
            (Stage::Get { round, number }, Some(Kind::Get(GetResponse { record: None })))
                if round == self.round =>
            {
                return Err(format!("key {round}/{number} is gone from a store"));
            }
            (Stage::Flush { namespace, round, shard }, Some(Kind::DeletePrefix(_))) => {
                self.unflushed.remove(&(namespace, round, shard));
            }
            (Stage::Flush { .. }, _) if is_full => {
                return Err("a flush was refused for room".into());
            }
            _ => {}
        }
        Ok(())
    }

    fn awaited(&self) -> Option<String> {
        (self.is_planned && !self.has_room_again)
            .then(|| "a store takes writes after a flush".into())
    }
}
