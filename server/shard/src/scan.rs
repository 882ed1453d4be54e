//! One shard's page of a prefix scan.

use ringkeep_proto::v1::{Item, ScanShardRequest, ScanShardResponse};

use crate::layout::{Record, prefix_end, record_key};
use crate::records::View;
use crate::{Fault, Table};

/// A page ends after this much reading, even if dead keys or omitted values leave it short.
/// The shard's writes wait meanwhile.
const MAX_SKIPPED_KEYS: usize = 2_000;
const MAX_EXAMINED_BYTES: usize = 32 << 20;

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

    for (examined, pair) in table.range(&from, &prefix_end(&prefix))?.enumerate() {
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
