//! What the outcomes of writes say about the changes that the default namespace has had.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{Change, ChangeKind, Operation, Outcome, operation, outcome};

use crate::history::Event;

#[derive(Default)]
pub struct Writes {
    /// The acknowledged ones, by version and key.
    pub puts: BTreeMap<(u64, Bytes), Put>,
    /// The records, by version and key, that a delete is known to have removed.
    deleted: HashSet<(u64, Bytes)>,
    /// The keys of writes with unknown outcomes.
    unknown: HashSet<Bytes>,
}

pub struct Put {
    pub called: Duration,
    /// A new TTL does not tell it.
    value: Option<Bytes>,
    /// The version that it replaced, or none, if it asked.
    replaced: Option<Option<u64>>,
}

impl Writes {
    pub fn record(&mut self, call: &Event) {
        let is_unknown = call.outcome.error().is_some_and(|error| error.code().is_ambiguous());
        match (&call.operation.kind, &call.outcome.kind) {
            (Some(operation::Kind::Txn(txn)), Some(outcome::Kind::Txn(done))) => {
                // Only a key's last change in a transaction is one.
                let mut last = BTreeMap::new();
                let branch = if done.succeeded { &txn.success } else { &txn.failure };
                for (step, outcome) in branch.iter().zip(&done.outcomes) {
                    let key = step.key().filter(|(namespace, _)| namespace.is_empty());
                    last.extend(key.map(|(_, key)| key).zip(effect(call, step, outcome)));
                }
                for (key, (version, put)) in last.into_iter().filter_map(|(k, e)| Some((k, e?))) {
                    self.puts.insert((version, key.clone()), Put { replaced: None, ..put });
                }
            }
            (Some(operation::Kind::Txn(txn)), _) if is_unknown => {
                self.unknown.extend(txn.touches().map(|touch| touch.key.clone()));
            }
            (_, got) => {
                let Some(("", key)) = call.operation.key() else { return };
                if is_unknown {
                    self.unknown.insert(key.clone());
                } else if let Some(outcome::Kind::Delete(done)) = got {
                    self.deleted.extend(done.previous.iter().map(|r| (r.version, key.clone())));
                } else if let Some(Some((version, put))) =
                    effect(call, &call.operation, &call.outcome)
                {
                    self.puts.insert((version, key.clone()), put);
                }
            }
        }
    }

    /// Whether the writes allow `change` after the key had version `before`, if that is known.
    pub fn explain(&self, change: &Change, before: Option<Option<u64>>) -> bool {
        let key = &change.key;
        let was_deleted =
            before.flatten().is_some_and(|v| self.deleted.contains(&(v, key.clone())));
        match change.kind() {
            ChangeKind::Put if !was_deleted => match self.puts.get(&(change.revision, key.clone()))
            {
                None => self.unknown.contains(key),
                Some(put) => {
                    (change.value_omitted || put.value.as_ref().is_none_or(|v| *v == change.value))
                        && put.replaced.zip(before).is_none_or(|(one, other)| one == other)
                }
            },
            ChangeKind::Delete => before != Some(None),
            ChangeKind::Expire => before != Some(None) && !was_deleted,
            ChangeKind::DeletePrefix => true,
            ChangeKind::Put | ChangeKind::InvalidateTag | ChangeKind::Unspecified => false,
        }
    }
}

/// If a step changed its key: the version and the put that it left, or nothing.
fn effect(call: &Event, step: &Operation, outcome: &Outcome) -> Option<Option<(u64, Put)>> {
    let (version, value, replaced) = match (step.kind.as_ref()?, outcome.kind.as_ref()?) {
        (operation::Kind::Put(put), outcome::Kind::Put(done)) if done.applied => {
            let replaced = put.return_previous.then(|| done.previous.as_ref().map(|r| r.version));
            (done.version, Some(put.value.clone()), replaced)
        }
        (_, outcome::Kind::Increment(done)) => {
            (done.version, Some(done.value.to_string().into()), None)
        }
        (_, outcome::Kind::SetTtl(done)) if done.applied => (done.version, None, None),
        (_, outcome::Kind::Delete(done)) if done.deleted => return Some(None),
        _ => return None,
    };
    Some(Some((version, Put { called: call.called, value, replaced })))
}
