//! `WATCH`. A key that is present is watched by its version. One that is absent may come and go with
//! no version to show for it, so its shard's history is asked as well.

use futures_util::future::try_join_all;
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::{self, Error, Operation};
use ringkeep_routing::commit::{Shards, is_conflict};

use super::{Node, call_shard};
use crate::Watched;
use crate::draft::Key;

fn head_of(key: &Key) -> Operation {
    let (namespace, key) = (key.namespace.to_string(), key.name.clone());
    v1::GetRequest { namespace, key, omit_value: true, consistency: 0 }.into()
}

pub async fn watch(node: &impl Node, key: Key) -> Result<Watched, Error> {
    let (shard, get) = (shard_of(&key.name, node.shards().count()), head_of(&key));
    get.validate()?;
    let v1::GetResponse { record } = call_shard(node, shard, get).await.try_into()?;
    if let Some(record) = record {
        return Ok(Watched::new(key, record.version, None));
    }
    let latest = call_shard(node, shard, v1::ReadChangesRequest::default().into()).await;
    Ok(Watched::new(key, 0, Some(v1::ReadChangesResponse::try_from(latest)?.position)))
}

/// Returns whether any is newly spoiled.
pub async fn spoil_if_come_and_gone(node: &impl Node, all: Vec<&Watched>) -> Result<bool, Error> {
    let mut checks = Vec::new();
    for watched in all {
        if watched.position.is_some() && !watched.is_spoiled() {
            checks.push(spoil_if_put(node, watched));
        }
    }
    Ok(try_join_all(checks).await?.contains(&true))
}

async fn spoil_if_put(node: &impl Node, watched: &Watched) -> Result<bool, Error> {
    let part = Some(v1::TxnRequest { success: vec![head_of(&watched.key)], ..Default::default() });
    let peek = v1::PeekRequest {
        part,
        after_position: watched.position,
        wait: true,
        ..Default::default()
    };
    let shard = shard_of(&watched.key.name, node.shards().count());
    let may_have_come = match v1::PeekResponse::try_from(call_shard(node, shard, peek.into()).await)
    {
        // A write is on its way, which the transaction's guard will meet.
        Err(error) if is_conflict(&error) => false,
        peeked => peeked?.was_put != Some(false),
    };
    if may_have_come {
        watched.spoil();
    }
    Ok(may_have_come)
}
