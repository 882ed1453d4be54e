//! Checks of transactions, their steps, and the operations on collections.

use std::collections::BTreeSet;

use prost::Message;

use super::{Checked, condition, key, namespace, value, within};
use crate::limits::*;
use crate::v1::{self, CollectionKind, Condition, Error, Operation, operation::Kind};

/// A sorted set has an element for each member, and pages besides. A move removes what it adds.
const MAX_WRITTEN_ELEMENTS: usize = 3 * MAX_UNIT_ITEMS;

/// The limits of the public API.
pub fn public_size(txn: &v1::TxnRequest) -> Checked {
    let ranged =
        txn.range_guards.iter().flat_map(|g| g.keys.iter().map(|key| (&g.namespace[..], key)));
    let guards = txn.guards.len() + txn.range_guards.len() + ranged.clone().count();
    let operations = txn.success.len() + txn.failure.len();
    within("transaction", operations, MAX_TXN_KEYS, "operations", "split it")?;
    // A key that was scanned has its own guard, and is in its range's.
    within("transaction", guards, 2 * MAX_TXN_KEYS + 1, "guards", "split it")?;
    if guards + operations > MAX_TXN_KEYS {
        let named = txn.touches().filter(|touch| !touch.is_prefix).map(|t| (t.namespace, t.key));
        let keys: BTreeSet<_> = named.chain(ranged).collect();
        within("transaction", keys.len(), MAX_TXN_KEYS, "keys", "split it")?;
    }
    elements(txn.operations().map(Operation::elements).sum(), MAX_ELEMENTS)
}

pub fn txn(txn: &v1::TxnRequest, is_peek: bool) -> Checked {
    let parts = txn.guards.len().max(txn.operations().count());
    within("transaction", parts, MAX_UNIT_ITEMS, "operations", "split it")?;
    elements(txn.operations().map(Operation::elements).sum(), MAX_WRITTEN_ELEMENTS)?;
    within("request", txn.encoded_len(), MAX_REQUEST_BYTES, "bytes", "split it")?;
    for guard in &txn.guards {
        namespace(&guard.namespace)?;
        key(&guard.key)?;
        condition(guard.condition.as_ref().unwrap_or(&Condition::default()))?;
    }
    for guard in &txn.range_guards {
        namespace(&guard.namespace)?;
        key(&guard.prefix)?;
        let keys = &guard.keys;
        if !keys.is_sorted_by(|a, b| a < b) || !keys.iter().all(|k| k.starts_with(&guard.prefix)) {
            return Err(Error::invalid(
                "a range guard's keys must have its prefix, and be distinct and in byte order",
            ));
        }
    }
    if is_peek && !txn.only_reads() {
        return Err(Error::invalid("a peek only reads"));
    }
    txn.operations().try_for_each(|operation| match &operation.kind {
        Some(Kind::CheckFence(v1::CheckFenceRequest { fence: Some(fence) })) => {
            namespace(&fence.namespace).and_then(|()| key(&fence.name))
        }
        Some(Kind::DeletePrefix(_)) => operation.validate_large(),
        Some(Kind::ScanShard(_)) if is_peek => operation.validate_large(),
        _ if operation.key().is_some() => operation.validate_large(),
        _ => Err(Error::invalid(
            "a transaction holds only operations on one key, delete_prefix, and check_fence \
             with a fence",
        )),
    })
}

fn attempt(id: u64, part: &Option<v1::TxnRequest>) -> Checked {
    if id == 0 {
        return Err(Error::invalid("an attempt needs an id other than 0"));
    }
    part.iter().try_for_each(|part| txn(part, false))
}

fn shard(number: u32) -> Checked {
    within("shard's number", number as usize, MAX_SHARDS as usize - 1, "as its value", "check it")
}

pub fn prepare(request: &v1::PrepareRequest) -> Checked {
    attempt(request.attempt, &request.part)?;
    shard(request.primary)?;
    within("pins' TTL", request.ttl_ms as usize, MAX_PIN_TTL_MS as usize, "ms", "shorten it")?;
    within("transaction", request.pins.len(), 2 * MAX_UNIT_ITEMS, "pins", "split it")?;
    request.pins.iter().try_for_each(|pin| namespace(&pin.namespace).and_then(|()| key(&pin.key)))
}

pub fn decide(request: &v1::DecideRequest) -> Checked {
    attempt(request.attempt, &request.part)?;
    let v1::DecideRequest { participants, forget, .. } = request;
    within("decision", participants.len(), MAX_SHARDS as usize, "participants", "name each once")?;
    within("decision", forget.len(), MAX_TXN_KEYS, "attempts to forget", "name fewer")?;
    let mut ids = BTreeSet::new();
    for reply in &request.replies {
        let id = reply.id.unwrap_or_default();
        id.validate()?;
        if !ids.insert((id.client, id.sequence)) {
            return Err(Error::invalid("a decision has two replies with one write id"));
        }
    }
    participants.iter().copied().try_for_each(shard)
}

pub fn elements(count: usize, most: usize) -> Checked {
    within("request", count, most, "elements of collections", "split it")
}

fn name(name: &[u8]) -> Checked {
    within("field or member", name.len(), MAX_KEY_BYTES, "bytes", "shorten it to 8 KiB, or hash it")
}

pub fn get_elements(request: &v1::GetElementsRequest) -> Checked {
    if request.limit > 0 && !request.names.is_empty() {
        return Err(Error::invalid("ask for elements by name or for a page, and not both"));
    }
    let remedy = "ask for smaller pages";
    within("page", request.limit as usize, MAX_PAGE_ITEMS as usize, "elements", remedy)?;
    elements(request.names.len(), MAX_WRITTEN_ELEMENTS)?;
    request.names.iter().try_for_each(|bytes| name(bytes))
}

pub fn put_elements(request: &v1::PutElementsRequest) -> Checked {
    match request.kind() {
        CollectionKind::Unspecified => return Err(Error::invalid("the kind is missing")),
        CollectionKind::List => {}
        _ if request.runs.is_empty() => {}
        _ => return Err(Error::invalid("only a list has runs")),
    }
    within("list", request.runs.len(), MAX_RUNS, "runs", "merge some")?;
    elements(request.elements.len(), MAX_WRITTEN_ELEMENTS)?;
    within("request", request.encoded_len(), MAX_REQUEST_BYTES, "bytes", "split it")?;
    let kind = request.kind();
    request.elements.iter().try_for_each(|element| {
        if element.deadline_us != 0 && kind != CollectionKind::Hash {
            return Err(Error::invalid("only a hash's field has a deadline"));
        }
        name(&element.name)?;
        match element.value.as_deref().unwrap_or_default() {
            page if kind.is_paged() && page.len() <= MAX_PAGE_VALUE_BYTES => Ok(()),
            bytes => value(bytes),
        }
    })
}
