//! Gets a connection's units run, from the node that it reached.
//!
//! [`at_leader`] comes first. It has units run by the leader of their shard, so that rivals for a key
//! queue in one place, whichever nodes they came through. If they span shards, that leader's node runs
//! them in a [`turn`] of the key's lane. What that leaves goes to [`across_shards`], which fetches
//! keys, runs the same code here, and commits one transaction. Pipelines that only get strings, or
//! only overwrite them, first try a round that they share: [`together`] and [`overwrites`]. A blocking
//! command that finds nothing joins the [`waiters`], and is run again in its turn.
//!
//! On every way the units that run together take effect at one moment. That is what keeps a
//! pipeline's order as other clients see it. Calls, time and randomness come from [`Node`], so the
//! simulator runs this code.

mod across;
mod fetch;
pub mod overwrites;
mod sharing;
pub mod together;
pub mod turn;
pub mod waiters;
mod watch;

use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::internal::UnitResponse;
use ringkeep_proto::limits::MAX_UNIT_BYTES;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{Error, ErrorCode, Level, Operation, Outcome, PutRequest};
use ringkeep_routing::commit::{ReadMemory, Shards};
use tokio::sync::OwnedSemaphorePermit;

pub use self::across::across_shards;
pub use self::watch::watch;
use crate::Unit;
use crate::call::Call;
use crate::draft::{Key, Publication};
use crate::reply::{OK, Reply};
use crate::table::Run;
use crate::wire::{decode_replies, encode_units};

/// The node that a client has reached.
pub trait Node {
    type Shards: Shards + Clone;

    fn shards(&self) -> &Self::Shards;

    /// For all the attempts of the units that run together.
    fn timeout(&self) -> Duration;

    fn cluster_time_us(&self) -> u64;

    /// The cluster's.
    fn feature_level(&self) -> u32;

    fn read_memory(&self) -> Option<ReadMemory> {
        None
    }

    /// Sends what committed units have published, at most once.
    fn publish(&self, publication: Publication) -> impl Future<Output = ()>;

    /// Runs `work` where it holds up nothing else, and tells it whether it may block there.
    fn run_long<T: Send + 'static>(
        &self,
        work: impl FnOnce(bool) -> T + Send + 'static,
    ) -> impl Future<Output = Result<T, Error>>;
}

/// The replies to the first of some units, and the others, which have not run.
#[derive(Default)]
pub struct Ran {
    pub replies: Vec<Reply>,
    pub rest: Vec<Unit>,
    /// The memory of large replies, to be kept until they are sent or counted elsewhere.
    pub reserved: Option<OwnedSemaphorePermit>,
}

impl Ran {
    pub fn failed(units: usize, error: Error) -> Self {
        Self { replies: vec![error.into(); units], ..Self::default() }
    }
}

async fn call_shard(node: &impl Node, shard: u32, operation: Operation) -> Outcome {
    let deadline = node.shards().now() + node.timeout();
    node.shards().call(shard, operation, deadline).await
}

/// A reply for each unit, or `None` if none has run and they are for [`across_shards`].
pub async fn at_leader(node: &impl Node, units: &[Unit], is_resp3: bool) -> Option<Vec<Reply>> {
    if node.feature_level() < 2 {
        return None;
    }
    let (shards, only_key) = (node.shards().count(), only_shard(units, node.shards().count()));
    if are_plain(units) {
        if let ([Unit::Single(call)], Some((shard, key))) = (units, &only_key)
            && let ([_, _, value], Level::Write) = (&call.args[..], call.command.level)
        {
            return put(node, *shard, key, value).await.map(|reply| vec![reply]);
        }
        let (shard, _) = only_key.filter(|_| units.iter().all(together::is_plain_get))?;
        return together::read_on_shard(node, shard, units).await;
    }
    let (shard, key) =
        only_key.or_else(|| lane_of(units).map(|key| (shard_of(&key.name, shards), key)))?;
    if units.iter().any(is_for_origin) {
        return None;
    }
    let calls = units.iter().flat_map(Unit::calls);
    if calls.flat_map(|call| &call.args).map(|arg| arg.len()).sum::<usize>() > MAX_UNIT_BYTES {
        return None;
    }
    let operation = Operation::from(encode_units(units, key, is_resp3));
    operation.validate().ok()?;
    let error = match UnitResponse::try_from(call_shard(node, shard, operation).await) {
        Ok(response) if response.body.is_empty() => return None,
        Ok(response) => match decode_replies(response.body) {
            Some(replies) if replies.len() == units.len() => return Some(replies),
            _ => Error::new(ErrorCode::OutcomeUnknown, "the leader's reply cannot be decoded"),
        },
        // Nothing has changed, and the other way finds out which unit is the cause.
        Err(error) if error.code().is_final() => return None,
        Err(error) => error,
    };
    Some(vec![error.into(); units.len()])
}

/// A string with no option needs no draft. `None` if it is past a limit, which a draft will name.
async fn put(node: &impl Node, shard: u32, key: &Key, value: &Bytes) -> Option<Reply> {
    let (namespace, key, value) = (key.namespace.to_string(), key.name.clone(), value.clone());
    let put = Operation::from(PutRequest { namespace, key, value, ..Default::default() });
    put.validate().ok()?;
    Some(call_shard(node, shard, put).await.error().map_or(OK, |error| error.clone().into()))
}

/// Whether they only get strings, or only overwrite them.
fn are_plain(units: &[Unit]) -> bool {
    let mut calls = units.iter().flat_map(Unit::calls);
    let level = calls.clone().next().map(|first| first.command.level);
    calls.all(|call| call.is_plain() && Some(call.command.level) == level)
        && units.iter().all(|unit| unit.watched().is_empty())
}

/// The key in whose lane the units wait, if they span shards.
pub fn lane_of(units: &[Unit]) -> Option<Key> {
    let may_share = !units.iter().any(Unit::watches_absent_key);
    units.iter().find_map(Unit::contested_key).filter(|_| may_share)
}

fn is_for_origin(unit: &Unit) -> bool {
    let lacks_script =
        |call: &Call| matches!(call.command.run, Run::Script(_)) && call.script.is_none();
    unit.calls().iter().any(lacks_script) || unit.watches_absent_key()
}

/// The shard of all the keys that the units declare, and one of those.
fn only_shard(units: &[Unit], shards: u32) -> Option<(u32, Key)> {
    let mut keys = units.iter().flat_map(Unit::keys);
    let (namespace, name) = keys.next()?;
    let shard = shard_of(name, shards);
    keys.all(|(_, other)| shard_of(other, shards) == shard)
        .then(|| (shard, Key { namespace: namespace.clone(), name: name.clone() }))
}
