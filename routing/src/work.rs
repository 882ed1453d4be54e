//! How much a call asks of its shard. Many small keys take far longer than their bytes suggest.

use ringkeep_proto::v1::{Operation, TxnRequest, operation::Kind};

/// Up to so many keys and elements take no time that a timeout would notice.
const FREE_ITEMS: usize = 4_096;
/// As many bytes of a large value take about as long as one key, on a node that is busy.
const ITEM_BYTES: usize = 128;

fn own_items(operation: &Operation) -> usize {
    match &operation.kind {
        Some(Kind::PutElements(put)) => put.elements.len(),
        Some(Kind::GetElements(get)) => get.names.len(),
        Some(Kind::Prepare(prepare)) => prepare.pins.len(),
        _ => 1,
    }
}

pub(crate) fn items_of(part: &TxnRequest) -> usize {
    part.guards.len() + part.operations().map(own_items).sum::<usize>()
}

/// Its keys and elements, past those that are free.
pub fn extra_items(operation: &Operation) -> usize {
    (own_items(operation) + operation.part().map_or(0, items_of)).saturating_sub(FREE_ITEMS)
}

/// The bytes of large values that would take as long as those.
pub fn extra_bytes(operation: &Operation) -> usize {
    ITEM_BYTES * extra_items(operation)
}
