//! Reads the strings that many connections want of several shards, with one call to each shard.
//!
//! A call costs far more than a key, and a pipeline of 16 `GET`s meets about ten shards. So readers
//! share one round. They share no verdict: each is answered as soon as its own shards have, if its own
//! keys held when the round began. Any other is told nothing, and reads the ordinary way.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::select_all;
use ringkeep_proto::internal::{GetManyRequest, GetManyResponse};
use ringkeep_proto::limits::MAX_KEY_BYTES;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::Operation;
use ringkeep_routing::commit::{Shards, outlasts_round};

use super::{Node, call_shard};
use crate::Unit;
use crate::draft::{Draft, Key, Namespace, Pace};
use crate::reply::Reply;
use crate::unit::{Passed, pass};

const MAX_READER_KEYS: usize = 1_000;
/// A shard that takes longer may have no leader, and the ordinary way knows how to wait for one.
const TIMEOUT: Duration = Duration::from_millis(200);

/// What one connection's units read.
pub struct Strings {
    namespace: Namespace,
    /// Each with its shard.
    keys: Vec<(u32, Bytes)>,
}

/// In the order of the keys.
pub type Values = Vec<Option<Bytes>>;

struct Reader {
    values: Values,
    missing: usize,
    unchanged_us: u32,
}

/// The keys for one shard, and for each the reader and the place that its value goes to.
type Part = (Vec<Bytes>, Vec<(usize, usize)>);

pub(super) fn is_plain_get(unit: &Unit) -> bool {
    matches!(unit, Unit::Single(call) if call.is_plain()) && unit.only_reads()
}

impl Strings {
    /// `None` unless the units only get strings, of one namespace and several shards.
    pub fn of(node: &impl Node, units: &[Unit]) -> Option<Self> {
        let mut named = units.iter().flat_map(Unit::keys);
        let ((namespace, _), _) = (named.next()?, named.next()?);
        if !units.iter().all(is_plain_get) || node.feature_level() < 2 {
            return None;
        }
        let (shards, mut keys) = (node.shards().count(), Vec::with_capacity(units.len()));
        for (own, key) in units.iter().flat_map(Unit::keys) {
            if own != namespace || key.len() > MAX_KEY_BYTES || keys.len() >= MAX_READER_KEYS {
                return None;
            }
            keys.push((shard_of(key, shards), key.clone()));
        }
        let spans_shards = keys.iter().any(|(shard, _)| *shard != keys[0].0);
        spans_shards.then(|| Self { namespace: namespace.clone(), keys })
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }
}

/// Calls `answer` once for each reader, with its number.
pub async fn read_together(
    node: &impl Node,
    all: Vec<Strings>,
    mut answer: impl FnMut(usize, Option<Values>),
) {
    let (mut by_namespace, mut readers) =
        (BTreeMap::<Namespace, BTreeMap<u32, Part>>::new(), Vec::new());
    for (reader, Strings { namespace, keys }) in all.into_iter().enumerate() {
        readers.push(Reader {
            values: vec![None; keys.len()],
            missing: keys.len(),
            unchanged_us: u32::MAX,
        });
        let parts = by_namespace.entry(namespace).or_default();
        for (at, (shard, key)) in keys.into_iter().enumerate() {
            let (keys, places) = parts.entry(shard).or_default();
            keys.push(key);
            places.push((reader, at));
        }
    }
    let shards = node.shards();
    let (sent_at, deadline) = (shards.stopwatch(), shards.now() + TIMEOUT);
    let mut calls = Vec::new();
    for (namespace, parts) in by_namespace {
        for (shard, (keys, places)) in parts {
            let request = GetManyRequest { namespace: namespace.to_string(), keys };
            calls.push(Box::pin(
                shards.call(shard, request.into(), deadline).map(|outcome| (outcome, places)),
            ));
        }
    }
    while !calls.is_empty() {
        let ((outcome, places), _, open) = select_all(calls).await;
        let took = shards.stopwatch() - sent_at;
        let mut found = GetManyResponse::try_from(outcome).unwrap_or_default().found.into_iter();
        for (number, at) in places {
            let (reader, found) = (&mut readers[number], found.next().unwrap_or_default());
            reader.values[at] = found.value;
            reader.unchanged_us = reader.unchanged_us.min(found.unchanged_us);
            reader.missing -= 1;
            if reader.missing == 0 {
                let has_held = outlasts_round(reader.unchanged_us.into(), took);
                answer(number, has_held.then(|| std::mem::take(&mut reader.values)));
            }
        }
        calls = open;
    }
}

/// Answers plain gets on one shard, whose keys are of one moment as they are. `None` if they must be
/// read the ordinary way, which also reserves memory for large values.
pub(super) async fn read_on_shard(
    node: &impl Node,
    shard: u32,
    units: &[Unit],
) -> Option<Vec<Reply>> {
    let operation = Operation::from(request_for(units)?);
    operation.validate().ok()?;
    match GetManyResponse::try_from(call_shard(node, shard, operation).await) {
        Ok(GetManyResponse { found }) => {
            let values = found.into_iter().map(|found| found.is_read.then_some(found.value));
            replies_to(units, values.collect::<Option<_>>()?)
        }
        Err(error) => (!error.code().is_final()).then(|| vec![error.into(); units.len()]),
    }
}

fn request_for(units: &[Unit]) -> Option<GetManyRequest> {
    let mut named = units.iter().flat_map(Unit::keys).peekable();
    let namespace = named.peek()?.0;
    let keys = named.map(|(own, key)| (own == namespace).then(|| key.clone()));
    Some(GetManyRequest { namespace: namespace.to_string(), keys: keys.collect::<Option<_>>()? })
}

/// Runs the units that [`Strings::of`] has taken, on what was read for them.
pub fn replies_to(units: &[Unit], values: Values) -> Option<Vec<Reply>> {
    let keys = units.iter().flat_map(Unit::keys);
    let keys =
        keys.map(|(namespace, name)| Key { namespace: namespace.clone(), name: name.clone() });
    match pass(&mut Draft::of_strings(keys.zip(values)), units, Pace::Brief, None) {
        Ok(Passed::Replies(replies)) => Some(replies),
        _ => None,
    }
}
