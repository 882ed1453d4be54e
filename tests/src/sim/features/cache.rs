//! A value loaded before an invalidation is never stored after it. Readers follow the shipped
//! [`ReadProgress`] with slow loaders, and race writers over a model database, in which a row is a
//! counter.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::CACHE_NAMESPACE;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{invalidate_request::Target, outcome::Kind, *};
use ringkeep_routing::cache_read::{ReadProgress, ReadStage};

use super::Feature;
use super::tasks::Tasks;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};

const ROWS: usize = 4;
const HOLD_TTL_MS: u64 = 3_000;
/// A hold surely lasts this long after it was asked for, however leaders' clocks differ.
const HOLD_TRUSTED: Duration = Duration::from_millis(1_900);

pub struct Cache {
    rng: Rng,
    shards: u32,
    tasks_per_client: usize,
    tasks: Tasks<Task>,
    rows: [Row; ROWS],
}

#[derive(Clone, Copy, Default)]
struct Row {
    /// 0 stands for no row.
    value: u64,
    /// No call that is made from now on may see or store less.
    floor: u64,
}

struct Task {
    row: usize,
    /// The row's when the present call was made.
    floor: u64,
    stage: Stage,
}

enum Stage {
    ReadProgress(ReadProgress),
    Extend {
        ticket: u64,
        loaded: u64,
    },
    Fill {
        ticket: u64,
        loaded: u64,
    },
    Hold {
        asked_at: Duration,
    },
    /// It commits, and then dies or releases its hold.
    Commit {
        hold: u64,
        asked_at: Duration,
    },
    Release {
        written: u64,
    },
    /// It commits with no hold, and then invalidates.
    Write,
    Invalidate {
        written: u64,
    },
}

fn key(row: usize) -> Bytes {
    format!("{{c{}}}{row}", row / 2).into()
}

fn tag(row: usize) -> Bytes {
    format!("t{}", row % 2).into()
}

fn entry(value: u64, rng: &mut Rng) -> Option<NewEntry> {
    let (not_found, ttl_ms, stale_ms) = (value == 0, rng.u64(1..4_000), rng.u64(..500));
    Some(NewEntry {
        value: if not_found { Bytes::new() } else { value.to_string().into() },
        not_found,
        ttl_ms,
        stale_ms,
    })
}

impl Cache {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        let (shards, tasks_per_client) = (plan.shards, plan.cache_tasks_per_client);
        Self {
            rng: rng.fork(),
            shards,
            tasks_per_client,
            tasks: Tasks::default(),
            rows: Default::default(),
        }
    }
}

impl Task {
    fn call(&mut self, row: &mut Row, rng: &mut Rng, now: Duration) -> Option<Operation> {
        let (namespace, key, tags) =
            (CACHE_NAMESPACE.to_owned(), key(self.row), vec![tag(self.row)]);
        let repeat_after_ms = if rng.u8(..4) == 0 { rng.u64(1..1_000) } else { 0 };
        self.floor = row.floor;
        Some(match self.stage {
            Stage::ReadProgress(ref progress) => {
                progress.request(namespace, key, &tags, rng.u64(100..2_000))?
            }
            Stage::Extend { ticket, .. } => {
                ExtendRequest { namespace, key, id: ticket, ttl_ms: 1_000 }.into()
            }
            Stage::Fill { ticket, loaded } => FillRequest {
                namespace,
                key,
                ticket,
                entry: entry(loaded, rng).filter(|_| rng.u8(..10) > 0),
            }
            .into(),
            Stage::Hold { .. } => {
                self.stage = Stage::Hold { asked_at: now };
                HoldRequest { namespace, key, ttl_ms: HOLD_TTL_MS, tags, repeat_after_ms }.into()
            }
            Stage::Commit { hold, asked_at } => {
                row.value += 1;
                if now < asked_at + HOLD_TRUSTED {
                    row.floor = row.value;
                }
                self.stage = Stage::Release { written: row.value };
                let entry = entry(row.value, rng).filter(|_| rng.bool());
                (rng.u8(..12) > 0)
                    .then_some(ReleaseHoldRequest { namespace, key, hold, entry, repeat_after_ms })?
                    .into()
            }
            Stage::Write => {
                row.value += 1;
                self.stage = Stage::Invalidate { written: row.value };
                let target = Some(match rng.u8(..8) {
                    0 => {
                        return Some(DeleteRequest { namespace, key, ..Default::default() }.into());
                    }
                    1 | 2 => Target::Prefix(key.slice(..4)),
                    3..=5 => Target::Tag(tag(self.row)),
                    _ => Target::Key(key),
                });
                InvalidateRequest { namespace, target, repeat_after_ms }.into()
            }
            Stage::Release { .. } | Stage::Invalidate { .. } => return None,
        })
    }

    fn check(&self, verb: &str, value: u64) -> Checked {
        let Self { row, floor, .. } = self;
        match value < *floor {
            true => Err(format!(
                "the cache {verb} value {value} of row {row} after {floor} was written and invalidated"
            )),
            false => Ok(()),
        }
    }
}

impl Feature for Cache {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        if scene.phase != Phase::Working {
            return;
        }
        if self.tasks.of(scene.client).count() < self.tasks_per_client {
            let stage = match self.rng.u8(..10) {
                0 => Stage::Hold { asked_at: scene.now },
                1 | 2 => Stage::Write,
                _ => Stage::ReadProgress(ReadProgress::default()),
            };
            self.tasks.push(
                scene,
                Task { row: self.rng.usize(..ROWS), floor: 0, stage },
                Duration::ZERO,
            );
        }
        self.tasks.act(scene, commands, |task| {
            Some((
                shard_of(&key(task.row), self.shards),
                task.call(&mut self.rows[task.row], &mut self.rng, scene.now)?,
            ))
        });
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        let Some((mut task, outcome)) = self.tasks.observe(scene, seen) else { return Ok(()) };
        let (row, mut delay) = (&mut self.rows[task.row], Duration::ZERO);
        let slow =
            ms(if self.rng.u8(..5) == 0 { self.rng.u64(..2_500) } else { self.rng.u64(..100) });
        match (&mut task.stage, &outcome.kind) {
            (_, Some(Kind::Error(_))) => return Ok(()),
            (Stage::ReadProgress(progress), Some(Kind::Lookup(found))) => {
                let is_fresh = found.entry.as_ref().is_some_and(|entry| entry.fresh_ms > Some(0));
                if matches!(progress.stage, ReadStage::Wait { .. }) && is_fresh {
                    scene.count("waits_for_a_fill");
                }
                progress.looked_up(found, is_fresh);
                if let Some(entry) = &found.entry {
                    scene.count("cache_hits");
                    task.check(
                        "served",
                        String::from_utf8_lossy(&entry.value).parse().unwrap_or(0),
                    )?;
                }
            }
            (Stage::ReadProgress(progress), Some(Kind::TakeTicket(taken))) => {
                progress.took(taken);
                if let ReadStage::Load { ticket } = progress.stage {
                    let loaded = row.value;
                    task.stage = if self.rng.bool() {
                        Stage::Fill { ticket, loaded }
                    } else {
                        Stage::Extend { ticket, loaded }
                    };
                    delay = slow;
                }
            }
            (&mut Stage::Extend { ticket, loaded }, _) => {
                task.stage = Stage::Fill { ticket, loaded }
            }
            (&mut Stage::Fill { loaded, .. }, Some(Kind::Fill(FillResponse { stored: true }))) => {
                return task.check("stored", loaded);
            }
            (&mut Stage::Fill { loaded, .. }, _) if loaded < task.floor => {
                scene.count("stale_fills_refused")
            }
            (&mut Stage::Hold { asked_at }, Some(Kind::Hold(held))) => {
                (task.stage, delay) = (Stage::Commit { hold: held.hold, asked_at }, slow);
            }
            (&mut (Stage::Release { written } | Stage::Invalidate { written }), kind) => {
                if matches!(kind, Some(Kind::ReleaseHold(ReleaseHoldResponse { stored: true }))) {
                    scene.count("fills_on_write");
                    task.check("stored", written)?;
                }
                row.floor = row.floor.max(written);
            }
            _ => {}
        }
        if !matches!(outcome.kind, Some(Kind::Fill(_))) {
            self.tasks.push(scene, task, delay);
        }
        Ok(())
    }
}
