//! One shard's page of a prefix scan, and its part of a range guard.

use bytes::Bytes;
use ringkeep_proto::v1::{
    Consistency, Error, ErrorCode, Item, RangeGuard, ScanShardRequest, ScanShardResponse,
};

use super::records::View;
use crate::format::layout::{Record, prefix_end, record_key};
use crate::{Fault, Table};

/// A page ends after this much reading, even if dead keys or omitted values leave it short.
/// The shard's writes wait meanwhile.
const MAX_SKIPPED_KEYS: usize = 2_000;
const MAX_EXAMINED_BYTES: usize = 32 << 20;
/// A guard cannot stop halfway, so it goes further, and then says "busy".
/// Changing it changes what a log means.
const MAX_GUARD_SKIPPED_KEYS: usize = 50_000;

/// It ends before a key that a transaction is about to write, or waits if that is its first.
pub fn page(
    view: &mut View,
    table: &impl Table,
    request: &ScanShardRequest,
) -> Result<ScanShardResponse, Fault> {
    let prefix = record_key(&request.namespace, &request.prefix);
    let from = record_key(&request.namespace, (&request.start_key).max(&request.prefix));
    let key_offset = prefix.len() - request.prefix.len();
    let mut page = ScanShardResponse::default();
    let (mut page_bytes, mut examined_bytes) = (0, 0);
    let mut to = prefix_end(&prefix);
    if request.consistency() != Consistency::Local
        && let Some(staged) = view.coordination.attempts.pins.first_staged(&prefix, &from)
    {
        view.met_pin |= staged == from;
        (page.next_key, to) =
            (Some(Bytes::copy_from_slice(&staged[key_offset..])), staged.to_vec());
    }

    for (examined, pair) in table.range(&from, &to)?.enumerate() {
        let (stored_key, stored) = pair?;
        let key = stored_key.slice(key_offset..);
        if page.items.len() >= request.limit as usize
            || examined - page.items.len() >= MAX_SKIPPED_KEYS
            || examined_bytes >= MAX_EXAMINED_BYTES
        {
            page.next_key = Some(key);
            break;
        }
        examined_bytes += stored.len();
        let record = Record::parse(stored)?;
        if !view.is_alive(&stored_key, &record) {
            continue;
        }
        let record = view.show(record, request.omit_values);
        page_bytes += key.len() + record.value.len();
        if page_bytes > request.max_bytes as usize {
            page.next_key = Some(key);
            break;
        }
        page.items.push(Item { key, record: Some(record) });
    }
    Ok(page)
}

pub fn holds(
    view: &mut View,
    table: &impl Table,
    guard: &RangeGuard,
) -> Result<Result<bool, Error>, Fault> {
    let prefix = record_key(&guard.namespace, &guard.prefix);
    let (key_offset, mut expected) = (prefix.len() - guard.prefix.len(), guard.keys.iter());
    for (examined, pair) in table.range(&prefix, &prefix_end(&prefix))?.enumerate() {
        let (key, stored) = pair?;
        if examined >= guard.keys.len() + MAX_GUARD_SKIPPED_KEYS {
            let message = "the shard is still sweeping the guarded range; try again shortly";
            return Ok(Err(Error::new(ErrorCode::Busy, message)));
        }
        if view.is_alive(&key, &Record::parse(stored)?)
            && expected.next().is_none_or(|expected| *expected != key[key_offset..])
        {
            return Ok(Ok(false));
        }
    }
    Ok(Ok(expected.next().is_none()))
}
