//! Reads that many connections share. They never wait, so that no key's trouble holds up the others.

use ringkeep_proto::internal::{
    AwaitKeysRequest, AwaitKeysResponse, Found, GetManyRequest, GetManyResponse,
};

use crate::format::layout::{Record, record_key};
use crate::kv::records::View;
use crate::txn::pins::{NO_ATTEMPT, PinMode};
use crate::{Fault, Table};

/// Of several keys, none may take the room of the others.
const MAX_VALUE_BYTES: usize = 16 << 10;
/// More is read where memory is reserved for it.
const MAX_RESPONSE_BYTES: usize = 256 << 10;

/// It answers only for keys that are simple, and leaves `unchanged_us` to the node.
pub fn read(
    mut view: View,
    table: &impl Table,
    request: &GetManyRequest,
) -> Result<GetManyResponse, Fault> {
    let (mut found, mut bytes) = (Vec::with_capacity(request.keys.len()), 0);
    let most = if request.keys.len() == 1 { MAX_RESPONSE_BYTES } else { MAX_VALUE_BYTES };
    for key in &request.keys {
        let key = record_key(&request.namespace, key);
        let record = Record::load(table, &key)?;
        let is_simple =
            record.as_ref().is_none_or(|record| {
                record.header.is_none()
                    && record.value.len() <= most.min(MAX_RESPONSE_BYTES - bytes)
                    && view.is_alive(&key, record)
            }) && !view.coordination.attempts.pins.has((&key, false), PinMode::Staged, NO_ATTEMPT);
        let value = record.filter(|_| is_simple).map(|record| record.value);
        bytes += value.as_ref().map_or(0, |value| value.len());
        found.push(Found { value, unchanged_us: 0, is_read: is_simple });
    }
    Ok(GetManyResponse { found })
}

/// The lines whose keys have changed. The node knows whose turn it is.
pub fn changed(
    mut view: View,
    table: &impl Table,
    request: &AwaitKeysRequest,
) -> Result<AwaitKeysResponse, Fault> {
    let mut response = AwaitKeysResponse::default();
    for (at, line) in (0..).zip(&request.lines).filter(|(_, line)| !line.is_trying) {
        let key = record_key(&line.namespace, &line.key);
        let live = Record::load(table, &key)?.filter(|record| view.is_alive(&key, record));
        let version = live.map_or(0, |record| record.version);
        response.versions.extend((version != line.seen_version).then_some((at, version)));
    }
    Ok(response)
}
