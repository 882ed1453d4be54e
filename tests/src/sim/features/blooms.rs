//! A Bloom filter never calls an added item absent, while it is rebuilt, deleted or failed over,
//! and though its namespace is a cache that evicts. One that needs vouching calls nothing absent long after
//! the last vouch.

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

const NAME: &str = "filter";
const MAX_ITEMS: u8 = 100;
const VOUCH_TTL_MS: u32 = 300;
/// Cluster time may stand still for an election, or differ between two leaders.
const VOUCH_SLACK: Duration = Duration::from_secs(2);
const NEVER_ADDED: u8 = u8::MAX;

pub struct Blooms {
    rng: Rng,
    /// `None` if the plan has no cache.
    shard: Option<u32>,
    tasks: Tasks<Stage>,
    /// The items below this have been sent. A build lists them all, as it would once their writes ended.
    sent: u8,
    added: Vec<u8>,
    /// Those with no definite end, which may yet take effect; and when the last of the others ended.
    open_vouches: u32,
    vouched_at: Duration,
}

enum Stage {
    Add(u8),
    Test { added: Vec<u8>, at: Duration },
    Start { needs_vouching: bool },
    Vouch,
    List { build: u64, below: u8 },
    Finish { build: u64 },
    Delete,
}

impl Blooms {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        let shard =
            (plan.cache_tasks_per_client > 0).then(|| shard_of(NAME.as_bytes(), plan.shards));
        Self {
            rng: rng.fork(),
            shard,
            tasks: Tasks::default(),
            sent: 0,
            added: Vec::new(),
            open_vouches: 0,
            vouched_at: Duration::ZERO,
        }
    }
}

fn items(numbers: impl IntoIterator<Item = u8>) -> Vec<Bytes> {
    numbers.into_iter().map(|number| vec![number].into()).collect()
}

impl Feature for Blooms {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        let Some(shard) = self.shard.filter(|_| scene.phase == Phase::Working) else { return };
        if self.tasks.of(scene.client).next().is_none() {
            let stage = match self.rng.u8(..40) {
                0 => Stage::Delete,
                1..5 => Stage::Start { needs_vouching: self.rng.bool() },
                20 => {
                    self.open_vouches += 1;
                    Stage::Vouch
                }
                5..20 if self.sent < MAX_ITEMS => {
                    self.sent += 1;
                    Stage::Add(self.sent - 1)
                }
                _ => Stage::Test { added: self.added.clone(), at: scene.now },
            };
            self.tasks.push(scene, stage, ms(self.rng.u64(..300)));
        }
        self.tasks.act(scene, commands, |stage| {
            let (namespace, name) = (CACHE_NAMESPACE.to_owned(), Bytes::from(NAME));
            let operation = match *stage {
                Stage::Add(item) => AddToBloomRequest {
                    namespace,
                    name,
                    items: items([item]),
                    build: 0,
                    ..Default::default()
                }
                .into(),
                Stage::Test { ref added, .. } => TestBloomRequest {
                    namespace,
                    name,
                    items: items(added.iter().copied().chain([NEVER_ADDED])),
                }
                .into(),
                Stage::Vouch => {
                    VouchForBloomRequest { namespace, name, ttl_ms: VOUCH_TTL_MS }.into()
                }
                Stage::Start { needs_vouching } => StartBloomBuildRequest {
                    namespace,
                    name,
                    capacity: 100,
                    error_rate: 0.01,
                    needs_vouching,
                }
                .into(),
                Stage::List { build, below } => AddToBloomRequest {
                    namespace,
                    name,
                    items: items(0..below),
                    build,
                    ..Default::default()
                }
                .into(),
                Stage::Finish { build } => {
                    FinishBloomBuildRequest { namespace, name, build }.into()
                }
                Stage::Delete => DeleteBloomRequest { namespace, name }.into(),
            };
            Some((shard, operation))
        });
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        let Some((stage, outcome)) = self.tasks.observe(scene, seen) else { return Ok(()) };
        match (stage, &outcome.kind) {
            (Stage::Add(item), Some(Kind::AddToBloom(_))) => self.added.push(item),
            (Stage::Vouch, Some(Kind::VouchForBloom(_))) => {
                (self.open_vouches, self.vouched_at) = (self.open_vouches - 1, scene.now);
            }
            (Stage::Test { added, at }, Some(Kind::TestBloom(tested))) => {
                if let Some((item, _)) =
                    added.iter().zip(&tested.absent).find(|(_, absent)| **absent)
                {
                    return Err(format!("the filter calls item {item} absent, which was added"));
                }
                if tested.absent.last() == Some(&true) {
                    scene.count("items_filtered");
                    let has_run_out = self.open_vouches == 0
                        && at > self.vouched_at + ms(VOUCH_TTL_MS.into()) + VOUCH_SLACK;
                    if has_run_out && tested.info.is_some_and(|info| info.needs_vouching) {
                        return Err("a filter that no one vouches for calls an item absent".into());
                    }
                }
            }
            (Stage::Start { .. }, Some(Kind::StartBloomBuild(started))) => {
                self.tasks.push(
                    scene,
                    Stage::List { build: started.build, below: self.sent },
                    Duration::ZERO,
                );
            }
            (Stage::List { build, .. }, Some(Kind::AddToBloom(_))) => {
                self.tasks.push(scene, Stage::Finish { build }, ms(self.rng.u64(..500)));
            }
            _ => {}
        }
        Ok(())
    }
}
