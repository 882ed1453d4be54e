//! Watches. This file is the workload: readers, fast and slow, that follow the other features'
//! keys, stop, and resume from their cursors. [`streams`] judges what they are given.

mod streams;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Filter, GetRequest, operation, outcome};
use ringkeep_routing::keeper::Id;

use self::streams::Streams;
use super::Feature;
use crate::sim::client::{Command, Phase, Scene, Seen};
use crate::sim::{Checked, Plan, ms};
use crate::workload::{self, FAMILY_KEYS};

pub struct Watches {
    rng: Rng,
    plan: Plan,
    last_id: Id,
    readers: BTreeMap<Id, Reader>,
    /// Cursors that readers have left, for any client to resume from.
    saved: Vec<(Filter, Range<u32>, Vec<u64>)>,
    /// A watch that starts after the last write, and then where it started.
    last_watch: Option<Id>,
    end: Option<Vec<u64>>,
    /// The keys' versions, as read after the last write.
    versions: BTreeMap<Bytes, Option<u64>>,
    look_at: Duration,
    streams: Streams,
}

struct Reader {
    client: usize,
    filter: Filter,
    shards: Range<u32>,
    /// `None` while it waits for a batch.
    read_at: Option<Duration>,
    longest_pause_ms: u64,
}

impl Watches {
    pub fn new(plan: &Plan, rng: &mut Rng) -> Self {
        Self {
            rng: rng.fork(),
            plan: plan.clone(),
            last_id: 0,
            readers: BTreeMap::new(),
            saved: Vec::new(),
            last_watch: None,
            end: None,
            versions: BTreeMap::new(),
            look_at: Duration::ZERO,
            streams: Streams::new(plan.shards),
        }
    }

    fn start(&mut self, client: usize) -> Command {
        let key = workload::key(self.rng.usize(..self.plan.keys / FAMILY_KEYS), 0);
        let (shard, all) = (shard_of(&key, self.plan.shards), 0..self.plan.shards);
        let (key, prefix, shards) = match self.rng.u8(..6) {
            0 => (key, false, shard..shard + 1),
            1 => (workload::split_key(&key).0, true, shard..shard + 1),
            2 => ("{f1".into(), true, all),
            3 => ("{e".into(), true, all),
            _ => (Bytes::new(), true, all),
        };
        let (filter, shards, positions) = match self.saved.pop() {
            Some((filter, shards, positions)) => (filter, shards, Some(positions)),
            None => (Filter { namespace: String::new(), key, prefix }, shards, None),
        };
        self.last_id += 1;
        let longest_pause_ms = [0, 0, 200, 3_000][self.rng.usize(..4)];
        let reader = Reader {
            client,
            filter: filter.clone(),
            shards: shards.clone(),
            read_at: None,
            longest_pause_ms,
        };
        self.readers.insert(self.last_id, reader);
        Command::Watch { id: self.last_id, filter, shards, positions }
    }

    fn save_cursor(&mut self, id: Id) {
        if let Some((reader, cursor)) = self.readers.get(&id).zip(self.streams.cursor(id)) {
            self.saved.push((reader.filter.clone(), reader.shards.clone(), cursor.to_vec()));
        }
    }

    fn readers_of(&self, client: usize) -> Vec<Id> {
        self.readers.iter().filter(|(_, r)| r.client == client).map(|(&id, _)| id).collect()
    }

    fn work(&mut self, scene: &Scene, commands: &mut Vec<Command>) {
        let ids = self.readers_of(scene.client);
        if ids.len() < self.plan.watches_per_client && self.rng.u8(..5) == 0 {
            commands.push(self.start(scene.client));
        }
        for id in ids {
            let draw = self.rng.u16(..400);
            // At 0 the reader goes on, so its cursor is an old one when it is resumed from.
            if draw < 4 {
                self.save_cursor(id);
            }
            if (1..5).contains(&draw) {
                self.readers.remove(&id);
                commands.push(Command::Unwatch(id));
            }
        }
    }

    /// The keys that some watch leaves in a state which no read has confirmed.
    fn unconfirmed(&self) -> BTreeSet<&Bytes> {
        let states = self.readers.keys().flat_map(|&id| self.streams.state(id));
        let differing = states.filter(|&(key, state)| self.versions.get(key) != Some(state));
        differing.map(|(key, _)| key).collect()
    }

    fn settle(&mut self, scene: &Scene, commands: &mut Vec<Command>) {
        if self.last_watch.is_none() {
            self.last_id += 1;
            self.last_watch = Some(self.last_id);
            let filter = Filter { key: "unwritten".into(), ..Default::default() };
            let shards = 0..self.plan.shards;
            commands.push(Command::Watch { id: self.last_id, filter, shards, positions: None });
        }
        // Again and again, since keys go on expiring.
        if scene.now >= self.look_at {
            self.look_at = scene.now + ms(200);
            let get = |key: &Bytes| GetRequest { key: key.clone(), ..Default::default() };
            commands.extend(self.unconfirmed().into_iter().map(|k| Command::Call(get(k).into())));
        }
    }
}

impl Feature for Watches {
    fn act(&mut self, scene: &mut Scene, commands: &mut Vec<Command>) {
        let is_settling = scene.phase == Phase::Settling;
        match is_settling {
            true => self.settle(scene, commands),
            false => self.work(scene, commands),
        }
        for (&id, reader) in self.readers.iter_mut().filter(|(_, r)| r.client == scene.client) {
            if reader.read_at.take_if(|at| *at <= scene.now || is_settling).is_some() {
                commands.push(Command::Read { id, eager: is_settling || self.rng.bool() });
            }
        }
    }

    fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        match seen {
            Seen::Batch(id, batch) if self.last_watch == Some(id) => {
                let batch = batch.as_ref().map_err(|e| format!("the last watch failed: {e}"))?;
                self.end = Some(batch.positions.clone());
            }
            Seen::Batch(id, Ok(_)) => {
                if let Some(reader) = self.readers.get_mut(&id) {
                    reader.read_at = Some(scene.now + ms(self.rng.u64(..=reader.longest_pause_ms)));
                }
            }
            Seen::Batch(id, Err(_)) => drop(self.readers.remove(&id)),
            Seen::Exit if scene.phase == Phase::Working => {
                for id in self.readers_of(scene.client) {
                    self.save_cursor(id);
                    self.readers.remove(&id);
                }
            }
            Seen::Outcome(call) if scene.phase == Phase::Settling => {
                if let (Some(operation::Kind::Get(get)), Some(outcome::Kind::Get(found))) =
                    (&call.operation.kind, &call.outcome.kind)
                {
                    self.versions.insert(get.key.clone(), found.record.as_ref().map(|r| r.version));
                }
            }
            _ => {}
        }
        self.streams.observe(scene, seen)
    }

    fn awaited(&self) -> Option<String> {
        let Some(end) = &self.end else { return Some("a watch starts".into()) };
        if let Some(id) = self.readers.keys().find(|&&id| !self.streams.has_reached(id, end)) {
            return Some(format!("watch {id} reaches {end:?}"));
        }
        let keys = self.unconfirmed();
        (!keys.is_empty()).then(|| format!("the watches agree with reads of {keys:?}"))
    }

    fn finish(&mut self) -> Checked {
        self.streams.check(|id| self.readers.contains_key(&id))
    }
}
