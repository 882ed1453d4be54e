//! Only a cache evicts, and it comes down to its budget.
//!
//! Clients overfill the namespace `cache`, and another that starts as a cache, becomes a store, and
//! then has its budget cut. Client 0 divides the budgets with the shipped planner, as a node does.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::CACHE_NAMESPACE;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{outcome::Kind, *};

use super::Feature;
use super::tasks::Tasks;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};

const KEPT: &str = "kept";
const CACHE_BYTES: u64 = 150;
/// From when, in milliseconds. A setting's place here is its version, less 1.
const SETTINGS: [(u64, &str, Policy, u64); 4] = [
    (0, CACHE_NAMESPACE, Policy::Cache, CACHE_BYTES),
    (0, KEPT, Policy::Cache, 20),
    (3_000, KEPT, Policy::Store, 150),
    (7_000, KEPT, Policy::Store, 40),
];

pub struct Budgets {
    rng: Rng,
    is_planned: bool,
    disks_may_fill: bool,
    shards: u32,
    tasks: Tasks<Stage>,
    planner: ringkeep_cluster::Budgets,
    settings_made: usize,
    last_key: u64,
    /// The shards on which `kept` has been seen to be a store.
    stores: BTreeSet<u32>,
    /// Written to a store, and never sent a delete.
    kept: BTreeSet<u64>,
    /// Once the writes are over: those not read back yet.
    unread: Option<BTreeSet<u64>>,
    cache_fits: bool,
}

enum Stage {
    Set(usize),
    Round(Vec<Option<ReadUsageResponse>>),
    Share(u32, Box<Operation>),
    Put { namespace: &'static str, number: u64, is_kept: bool },
    Get(u64),
    Delete(u64),
}

fn key(number: u64) -> Bytes {
    format!("b{number}").into()
}

impl Budgets {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            rng: rng.fork(),
            is_planned: plan.has_budgets,
            disks_may_fill: plan.disks_may_fill(),
            shards: plan.shards,
            tasks: Tasks::default(),
            planner: Default::default(),
            settings_made: 0,
            last_key: 0,
            stores: BTreeSet::new(),
            kept: BTreeSet::new(),
            unread: None,
            cache_fits: false,
        }
    }

    fn next_work(&mut self, phase: Phase) -> Option<Stage> {
        if phase == Phase::Settling {
            let unread = self.unread.get_or_insert_with(|| self.kept.clone());
            return self.rng.choice(unread.iter()).map(|&number| Stage::Get(number));
        }
        self.last_key += 1;
        let number = self.last_key;
        Some(match (self.rng.u8(..10), self.rng.choice(self.kept.iter()).copied()) {
            (0, Some(known)) => {
                self.kept.remove(&known);
                Stage::Delete(known)
            }
            (1..3, Some(known)) => Stage::Get(known),
            (..6, _) => {
                let is_kept = self.stores.contains(&shard_of(&key(number), self.shards));
                Stage::Put { namespace: KEPT, number, is_kept }
            }
            _ => Stage::Put { namespace: CACHE_NAMESPACE, number, is_kept: false },
        })
    }

    fn end_round(&mut self, scene: &Scene, reports: Vec<Option<ReadUsageResponse>>) {
        let (mut cache_bytes, mut counted) = (0, 0);
        for (shard, report) in (0..).zip(&reports) {
            for namespace in report
                .iter()
                .flat_map(|report| &report.namespaces)
                .flat_map(|usage| &usage.namespace)
            {
                if namespace.name == CACHE_NAMESPACE {
                    (cache_bytes, counted) = (cache_bytes + namespace.bytes, counted + 1);
                } else if namespace
                    .settings
                    .is_some_and(|settings| settings.policy() == Policy::Store)
                {
                    self.stores.insert(shard);
                }
            }
        }
        self.cache_fits =
            scene.phase == Phase::Settling && counted == self.shards && cache_bytes <= CACHE_BYTES;
        for (shard, write) in self.planner.plan(reports).writes {
            self.tasks.push(scene, Stage::Share(shard, write.into()), Duration::ZERO);
        }
    }
}

impl Stage {
    fn is_work(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Get(_) | Self::Delete(_))
    }

    fn call(&self, shards: u32) -> (u32, Operation) {
        let on_key = |number, operation: Operation| (shard_of(&key(number), shards), operation);
        match *self {
            Self::Set(place) => {
                let (_, name, policy, max_bytes) = SETTINGS[place];
                let settings = Some(NamespaceSettings { policy: policy.into(), max_bytes });
                (
                    0,
                    SetNamespaceRequest {
                        namespace: name.into(),
                        settings,
                        version: place as u64 + 1,
                    }
                    .into(),
                )
            }
            Self::Round(ref reports) => {
                (reports.len() as u32, ReadUsageRequest { only_with_settings: true }.into())
            }
            Self::Share(shard, ref write) => (shard, Operation::clone(write)),
            Self::Put { namespace, number, .. } => {
                let (namespace, value) = (namespace.into(), "0123456789".into());
                on_key(
                    number,
                    PutRequest { namespace, key: key(number), value, ..Default::default() }.into(),
                )
            }
            Self::Get(number) => on_key(
                number,
                GetRequest { namespace: KEPT.into(), key: key(number), ..Default::default() }
                    .into(),
            ),
            Self::Delete(number) => on_key(
                number,
                DeleteRequest { namespace: KEPT.into(), key: key(number), ..Default::default() }
                    .into(),
            ),
        }
    }
}

impl Feature for Budgets {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        if !self.is_planned {
            return;
        }
        if scene.client == 0 && self.tasks.of(0).all(Stage::is_work) {
            let is_due = SETTINGS
                .get(self.settings_made)
                .is_some_and(|&(from_ms, ..)| scene.now >= ms(from_ms));
            let stage =
                if is_due { Stage::Set(self.settings_made) } else { Stage::Round(Vec::new()) };
            self.tasks.push(scene, stage, ms(50));
        }
        if !self.tasks.of(scene.client).any(Stage::is_work)
            && let Some(stage) = self.next_work(scene.phase)
        {
            self.tasks.push(scene, stage, ms(self.rng.u64(..100)));
        }
        // No write starts once the keys are being read back.
        let may_run = |stage: &Stage| {
            scene.phase == Phase::Working || !matches!(stage, Stage::Put { .. } | Stage::Delete(_))
        };
        self.tasks.act(scene, commands, |stage| may_run(stage).then(|| stage.call(self.shards)));
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        let Some((stage, outcome)) = self.tasks.observe(scene, seen) else { return Ok(()) };
        let is_full = outcome.error().is_some_and(|error| error.code() == ErrorCode::NamespaceFull);
        match (stage, &outcome.kind) {
            (Stage::Set(place), Some(Kind::SetNamespace(_))) => self.settings_made = place + 1,
            (Stage::Round(mut reports), _) => {
                reports.push(outcome.clone().try_into().ok());
                match reports.len() < self.shards as usize {
                    true => self.tasks.push(scene, Stage::Round(reports), Duration::ZERO),
                    false => self.end_round(scene, reports),
                }
            }
            (Stage::Put { number, is_kept: true, .. }, Some(Kind::Put(_))) => {
                _ = self.kept.insert(number)
            }
            (Stage::Put { namespace: KEPT, .. }, _) if is_full => scene.count("namespaces_full"),
            (Stage::Put { .. }, _) if is_full && self.disks_may_fill => {}
            (Stage::Put { .. } | Stage::Delete(_), _) if is_full => {
                return Err("a delete, or a write to a cache, was refused for room".into());
            }
            (Stage::Get(number), Some(Kind::Get(found))) => {
                if found.record.is_none() && self.kept.contains(&number) {
                    return Err(format!("key b{number} is gone from a store"));
                }
                self.unread.iter_mut().for_each(|unread| _ = unread.remove(&number));
            }
            _ => {}
        }
        Ok(())
    }

    fn awaited(&self) -> Option<String> {
        let is_settled = self.cache_fits && self.unread.as_ref().is_some_and(BTreeSet::is_empty);
        (self.is_planned && !is_settled)
            .then(|| "the cache fits its budget, and the store is read back".into())
    }
}
