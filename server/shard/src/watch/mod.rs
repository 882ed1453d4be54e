//! Tells watches what has changed, so that they can go on at any replica with no gap and no repeat.
//!
//! [`history`] numbers the shard's changes as the log is applied, and keeps the latest. A watch
//! asks for those after its *position* that match its filters, and this file finds them.
//! [`watchers`] indexes the reads that are waiting, so that a change wakes only those that it
//! concerns. Nothing about a watch is replicated.
//!
//! A position must mean the same on every replica. How much history a replica still has may differ,
//! so a response also says how far it has been dropped, and a reader that is further behind must
//! start again.

pub mod history;
pub mod watchers;

use bytes::Bytes;
use ringkeep_proto::internal::KeyEvents;
use ringkeep_proto::v1::{self, ChangeKind, ReadChangesRequest, ReadChangesResponse, ShardChange};

use self::history::{Change, History};
use crate::format::layout::{Record, record_key, split_record_key};
use crate::txn::pins::Span;
use crate::{Fault, Table};

/// A response ends with the change that takes it past this.
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const CHANGE_OVERHEAD_BYTES: usize = 64;

/// One read's filters, arranged so that matching a change is one binary search. It must agree with
/// [`crate::Watchers`], which cannot merge nested filters, since it must tell whose each is.
struct Matcher {
    /// Record keys, each with whether it is a prefix. Sorted, and none is within another.
    filters: Vec<(Vec<u8>, bool)>,
}

impl Matcher {
    fn new(filters: impl Iterator<Item = (Vec<u8>, bool)>) -> Self {
        let mut filters: Vec<_> = filters.collect();
        filters.sort_unstable_by(|a, b| (&a.0, !a.1).cmp(&(&b.0, !b.1)));
        filters.dedup_by(|(key, _), kept| is_within(key, kept));
        Self { filters }
    }

    fn matches(&self, change: &Change) -> bool {
        let (before, after) =
            self.filters.split_at(self.filters.partition_point(|(key, _)| &key[..] <= change.key));
        before.last().is_some_and(|filter| is_within(change.key, filter))
            || (change.is_bulk()
                && after.first().is_some_and(|(key, _)| key.starts_with(change.key)))
    }
}

fn is_within(key: &[u8], (filter, is_prefix): &(Vec<u8>, bool)) -> bool {
    if *is_prefix { key.starts_with(filter) } else { key == filter }
}

/// Whether a key of `spans` has been put after a position, or `None` if that is forgotten.
pub fn was_put(history: &History, after: u64, spans: Vec<Span>) -> Option<bool> {
    if after == history.latest_position() {
        return Some(false);
    }
    let matcher = Matcher::new(spans.into_iter().map(|span| (span.key.into(), span.is_prefix)));
    let mut puts = history.after(after).filter(|(_, change)| change.kind == ChangeKind::Put);
    (after >= history.dropped_position()).then(|| puts.any(|(_, put)| matcher.matches(&put)))
}

pub fn read(
    history: &History,
    table: &impl Table,
    request: &ReadChangesRequest,
) -> Result<ReadChangesResponse, Fault> {
    let (latest, dropped) = (history.latest_position(), history.dropped_position());
    let after = request.after_position.unwrap_or(latest);
    let mut response = ReadChangesResponse {
        changes: Vec::new(),
        position: if after < dropped { after } else { latest },
        latest_position: latest,
        dropped_position: dropped,
    };
    if !(dropped..latest).contains(&after) {
        return Ok(response);
    }
    let filters = request.filters.iter().map(|f| (record_key(&f.namespace, &f.key), f.prefix));
    let (matcher, mut bytes) = (Matcher::new(filters), 0);
    let is_wanted = |change: &Change| {
        (request.for_near_cache || change.kind != ChangeKind::InvalidateTag)
            && matcher.matches(change)
    };
    for (position, change) in history.after(after).filter(|(_, change)| is_wanted(change)) {
        let value = match change.value {
            _ if request.for_near_cache => None,
            Some(value) => Some(Bytes::copy_from_slice(value)),
            None => Record::load(table, change.key)?
                .filter(|record| record.version == change.revision)
                .map(|record| record.value),
        };
        bytes += CHANGE_OVERHEAD_BYTES + change.key.len() + value.as_ref().map_or(0, Bytes::len);
        bytes += change.key_events.map_or(0, str::len);
        let key_events = change.key_events.map(|names| Box::new(KeyEvents { names: names.into() }));
        let (namespace, key) = split_record_key(change.key)?;
        let change = v1::Change {
            kind: change.kind.into(),
            key: Bytes::copy_from_slice(key),
            value_omitted: value.is_none(),
            value: value.unwrap_or_default(),
            revision: change.revision,
            shard: 0,
        };
        let namespace = namespace.to_owned();
        response.changes.push(ShardChange {
            position,
            namespace,
            change: Some(change),
            key_events,
        });
        if bytes >= MAX_RESPONSE_BYTES {
            response.position = position;
            break;
        }
    }
    Ok(response)
}
