//! A watch delivers every change once and in order, or says "resync" because the shard has dropped
//! one. Each is compared with the acknowledged writes, and with what the other watches were given.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Change, ChangeKind, Error, ErrorCode, Filter, outcome};
use ringkeep_routing::keeper::Id;
use ringkeep_routing::watch::polls::Batch;

use super::writes::Writes;
use crate::sim::Checked;
use crate::sim::client::{Command, Scene, Seen};

pub struct Streams {
    streams: BTreeMap<Id, Stream>,
    /// For each shard, by position: every change that some watch was given.
    changes: Vec<BTreeMap<u64, Change>>,
    /// The most that any shard has said it has dropped.
    dropped: u64,
    writes: Writes,
}

/// What a reader has been given, by this watch and by those that it resumes.
struct Stream {
    filter: Filter,
    shards: Range<u32>,
    /// Both are empty until they are known.
    start: Vec<u64>,
    cursor: Vec<u64>,
    /// A write that is called after this comes after `start`.
    since: Option<Duration>,
    is_in_place: bool,
    given: Vec<Given>,
    /// The version, or none, of each key that it has heard of.
    state: BTreeMap<Bytes, Option<u64>>,
}

struct Given {
    position: u64,
    change: Change,
    /// The key's state until then, if it was known.
    before: Option<Option<u64>>,
}

impl Stream {
    fn place(&self, shard: u32) -> usize {
        (shard - self.shards.start) as usize
    }

    fn covers(&self, key: &[u8]) -> bool {
        key == self.filter.key || (self.filter.prefix && key.starts_with(&self.filter.key))
    }

    fn wants(&self, change: &Change) -> bool {
        self.covers(&change.key)
            || (change.kind() == ChangeKind::DeletePrefix
                && self.filter.key.starts_with(&change.key))
    }

    fn push(&mut self, position: u64, change: Change) {
        let before = if change.kind() == ChangeKind::DeletePrefix {
            // The workload's prefixes have a hash tag, so all their keys are on this shard.
            let within = self.state.iter_mut().filter(|(key, _)| key.starts_with(&change.key));
            within.for_each(|(_, version)| *version = None);
            None
        } else {
            let version = (change.kind() == ChangeKind::Put).then_some(change.revision);
            self.state.insert(change.key.clone(), version)
        };
        self.given.push(Given { position, change, before });
    }
}

impl Streams {
    pub fn new(shards: u32) -> Self {
        let changes = vec![BTreeMap::new(); shards as usize];
        Self { streams: BTreeMap::new(), changes, dropped: 0, writes: Writes::default() }
    }

    pub fn cursor(&self, id: Id) -> Option<&[u64]> {
        Some(&self.streams.get(&id).filter(|stream| stream.is_in_place)?.cursor)
    }

    pub fn state(&self, id: Id) -> &BTreeMap<Bytes, Option<u64>> {
        &self.streams[&id].state
    }

    /// `positions` has one for each shard of the cluster.
    pub fn has_reached(&self, id: Id, positions: &[u64]) -> bool {
        let own = &positions[self.streams[&id].shards.start as usize..];
        self.cursor(id).is_some_and(|cursor| cursor.iter().zip(own).all(|(at, end)| at >= end))
    }

    pub fn observe(&mut self, scene: &mut Scene, seen: Seen) -> Checked {
        match seen {
            Seen::Command(Command::Watch { id, filter, shards, positions }) => {
                self.open(scene, *id, filter, shards, positions.as_deref().unwrap_or_default());
            }
            Seen::Batch(id, batch) => {
                let taken = match batch {
                    Ok(batch) => self.take(scene, id, batch),
                    Err(error) => self.ended(scene, id, error),
                };
                return taken.map_err(|violation| format!("watch {id} {violation}"));
            }
            Seen::Outcome(call) => match &call.outcome.kind {
                Some(outcome::Kind::ReadChanges(response)) => {
                    self.dropped = self.dropped.max(response.dropped_position);
                }
                _ => self.writes.record(call),
            },
            _ => {}
        }
        Ok(())
    }

    fn open(
        &mut self,
        scene: &mut Scene,
        id: Id,
        filter: &Filter,
        shards: &Range<u32>,
        at: &[u64],
    ) {
        let mut stream = Stream {
            filter: filter.clone(),
            shards: shards.clone(),
            start: at.to_vec(),
            cursor: at.to_vec(),
            since: None,
            is_in_place: false,
            given: Vec::new(),
            state: BTreeMap::new(),
        };
        let passed = |earlier: &&Stream| {
            let spans = earlier.start.iter().zip(&earlier.cursor);
            earlier.is_in_place
                && (&earlier.filter, earlier.cursor.len()) == (filter, at.len())
                && spans.zip(at).all(|((start, cursor), at)| (start..=cursor).contains(&at))
        };
        if let Some(earlier) = self.streams.values().find(passed) {
            scene.count("watches_resumed");
            (stream.start, stream.since) = (earlier.start.clone(), earlier.since);
            for given in &earlier.given {
                if given.position <= at[stream.place(given.change.shard)] {
                    stream.push(given.position, given.change.clone());
                }
            }
        }
        self.streams.insert(id, stream);
    }

    fn take(&mut self, scene: &mut Scene, id: Id, batch: &Batch) -> Checked {
        let stream = self.streams.get_mut(&id).expect("it was opened");
        if stream.start.is_empty() {
            (stream.start, stream.cursor) = (batch.positions.clone(), batch.positions.clone());
        }
        stream.is_in_place = true;
        stream.since.get_or_insert(scene.now);
        for (position, change) in &batch.changes {
            let place = stream.place(change.shard);
            if std::mem::replace(&mut stream.cursor[place], *position) >= *position {
                return Err(format!("was given position {position} twice or late: {change:?}"));
            }
            if !stream.wants(change) {
                return Err(format!("was given what it does not watch: {change:?}"));
            }
            let known = self.changes[change.shard as usize].entry(*position);
            let known = known.or_insert_with(|| change.clone());
            if (known.kind, &known.key, known.revision)
                != (change.kind, &change.key, change.revision)
            {
                return Err(format!("has {change:?} at {position}, and another has {known:?}"));
            }
            match change.kind() {
                ChangeKind::Expire => scene.count("watched_expiries"),
                ChangeKind::DeletePrefix => scene.count("watched_prefix_deletes"),
                _ if change.value_omitted => scene.count("watched_values_omitted"),
                _ => {}
            }
            stream.push(*position, change.clone());
        }
        if stream.cursor.iter().zip(&batch.positions).any(|(old, new)| new < old) {
            return Err(format!("went back from {:?} to {:?}", stream.cursor, batch.positions));
        }
        stream.cursor.clone_from(&batch.positions);
        Ok(())
    }

    fn ended(&self, scene: &mut Scene, id: Id, error: &Error) -> Checked {
        let stream = &self.streams[&id];
        match error.code() {
            ErrorCode::Resync if stream.cursor.iter().any(|&at| at < self.dropped) => {
                scene.count("watches_resynced");
            }
            ErrorCode::Unavailable | ErrorCode::Busy if !stream.is_in_place => {}
            _ => return Err(format!("ended at {:?} without cause: {error}", stream.cursor)),
        }
        Ok(())
    }

    /// A watch that `is_complete` has read past the last acknowledged write.
    pub fn check(&self, is_complete: impl Fn(Id) -> bool) -> Checked {
        for (shard, changes) in self.changes.iter().enumerate() {
            if !changes.values().map(|change| change.revision).is_sorted() {
                return Err(format!("the changes of shard {shard} are not in order of revision"));
            }
        }
        self.streams.iter().filter(|(_, stream)| stream.is_in_place).try_for_each(
            |(&id, stream)| {
                let checked = self.check_stream(stream, is_complete(id));
                checked.map_err(|violation| format!("watch {id} {violation}"))
            },
        )
    }

    fn check_stream(&self, stream: &Stream, is_complete: bool) -> Checked {
        if let Some(Given { change, before, .. }) =
            stream.given.iter().find(|given| !self.writes.explain(&given.change, given.before))
        {
            return Err(format!("was given {change:?} after {before:?}, which no write explains"));
        }
        let given: HashSet<_> = stream.given.iter().map(|g| (g.change.shard, g.position)).collect();
        let mut revisions_passed = Vec::new();
        for (shard, (&start, &cursor)) in
            stream.shards.clone().zip(stream.start.iter().zip(&stream.cursor))
        {
            let changes = &self.changes[shard as usize];
            let mut due = changes.range(start + 1..cursor + 1).filter(|(_, c)| stream.wants(c));
            if let Some(missed) = due.find(|&(&position, _)| !given.contains(&(shard, position))) {
                return Err(format!("missed what another was given: {missed:?}"));
            }
            revisions_passed
                .push(changes.range(..=cursor).next_back().map_or(0, |(_, c)| c.revision));
        }
        let puts = stream.given.iter().map(|g| &g.change).filter(|c| c.kind() == ChangeKind::Put);
        let puts: HashSet<_> = puts.map(|change| (change.revision, &change.key)).collect();
        for ((version, key), put) in &self.writes.puts {
            if Some(put.called) > stream.since && stream.covers(key) {
                let place = stream.place(shard_of(key, self.changes.len() as u32));
                let is_due = is_complete || *version < revisions_passed[place];
                if is_due && !puts.contains(&(*version, key)) {
                    return Err(format!("missed the acknowledged put of {key:?} at {version}"));
                }
            }
        }
        Ok(())
    }
}
