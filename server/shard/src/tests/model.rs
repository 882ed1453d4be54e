//! What the contract says that operations do, as plainly as possible: a map of the live keys, with
//! no index, tombstones or sweep.

use std::collections::BTreeMap;

use bytes::Bytes;
use ringkeep_proto::v1::{condition::Test, operation::Kind, put_request::Expiry, *};

#[derive(Clone, Default)]
pub struct Model {
    pub keys: BTreeMap<(String, Bytes), Live>,
    pub time_us: u64,
    revision: u64,
    /// Whether the current operation has changed anything.
    changed: bool,
}

#[derive(Clone)]
pub struct Live {
    value: Bytes,
    version: u64,
    deadline_us: Option<u64>,
}

fn name(namespace: &str, key: &Bytes) -> (String, Bytes) {
    (if namespace.is_empty() { "default" } else { namespace }.into(), key.clone())
}

fn holds(condition: &Option<Condition>, live: Option<&Live>) -> bool {
    match (condition.clone().and_then(|condition| condition.test), live) {
        (None, _) => true,
        (Some(Test::Present(wanted)), live) => wanted == live.is_some(),
        (Some(Test::Version(version)), Some(live)) => version == live.version,
        (Some(Test::Version(version)), None) => version == 0,
        (Some(Test::Value(value)), live) => live.is_some_and(|live| live.value == value),
    }
}

impl Model {
    pub fn advance(&mut self, time_us: u64) {
        self.time_us = self.time_us.max(time_us);
        self.keys.retain(|_, live| live.deadline_us.is_none_or(|us| us > self.time_us));
    }

    /// Runs anything but a scan.
    pub fn run(&mut self, operation: &Operation) -> Result<Outcome, ErrorCode> {
        let mut next = Self { changed: false, ..self.clone() };
        let outcome = next.step(operation, (self.revision + 1).max(self.time_us))?;
        if next.changed {
            next.revision = (self.revision + 1).max(self.time_us);
        }
        *self = next;
        Ok(outcome)
    }

    /// All pages of a scan.
    pub fn scan(&self, request: &ScanShardRequest) -> Vec<Item> {
        let (namespace, prefix) = name(&request.namespace, &request.prefix);
        let wanted = self.keys.iter().filter(|((own, key), _)| {
            *own == namespace && key.starts_with(&prefix) && *key >= request.start_key
        });
        let item = |((_, key), live): (&(String, Bytes), &Live)| Item {
            key: key.clone(),
            record: Some(self.show(live, request.omit_values)),
        };
        wanted.map(item).collect()
    }

    fn show(&self, live: &Live, omit_value: bool) -> Record {
        let value = if omit_value { Bytes::new() } else { live.value.clone() };
        let ttl_ms = live.deadline_us.map(|us| (us - self.time_us).div_ceil(1_000));
        Record {
            value,
            version: live.version,
            ttl_ms,
            deadline_us: live.deadline_us.unwrap_or(0),
            ..Default::default()
        }
    }

    fn step(&mut self, operation: &Operation, version: u64) -> Result<Outcome, ErrorCode> {
        let key = operation.key().map(|(namespace, key)| name(namespace, key)).unwrap_or_default();
        let old = self.keys.get(&key).cloned();
        let old = old.as_ref();
        let previous = |wanted: bool| old.filter(|_| wanted).map(|old| self.show(old, false));
        let after = |ms: u64| self.time_us + ms * 1_000;
        let version_if = |applied| if applied { version } else { old.map_or(0, |old| old.version) };
        let live = |value, deadline_us| Some(Live { value, version, deadline_us });

        let (outcome, changes, new) = match operation.kind.as_ref().unwrap() {
            Kind::Get(get) => {
                let record = old.map(|old| self.show(old, get.omit_value));
                (GetResponse { record }.into(), false, None)
            }
            Kind::Put(put) => {
                let deadline_us = match put.expiry {
                    Some(Expiry::TtlMs(ms)) => Some(after(ms)),
                    Some(Expiry::KeepTtl(true)) => old.and_then(|old| old.deadline_us),
                    _ => None,
                };
                let (applied, previous) =
                    (holds(&put.condition, old), previous(put.return_previous));
                let response = PutResponse { applied, version: version_if(applied), previous };
                (response.into(), applied, live(put.value.clone(), deadline_us))
            }
            Kind::Delete(delete) => {
                let (found, previous) = (old.is_some(), previous(delete.return_previous));
                let deleted = found && holds(&delete.condition, old);
                (DeleteResponse { deleted, found, previous }.into(), deleted, None)
            }
            Kind::Increment(add) => {
                let text = old.map_or("0", |old| str::from_utf8(&old.value).unwrap());
                let padded = text != "0" && text.trim_start_matches('-').starts_with(['0', '+']);
                let number = text.parse::<i64>().ok().filter(|_| !padded);
                let sum =
                    i128::from(number.ok_or(ErrorCode::NotAnInteger)?) + i128::from(add.delta);
                let value = i64::try_from(sum).map_err(|_| ErrorCode::Overflow)?;
                let deadline_us = old.map_or(add.initial_ttl_ms.map(after), |old| old.deadline_us);
                let new = live(value.to_string().into(), deadline_us);
                (IncrementResponse { value, version }.into(), true, new)
            }
            Kind::SetTtl(set) => {
                let applied = old.is_some() && holds(&set.condition, old);
                let new = old.and_then(|old| live(old.value.clone(), set.ttl_ms.map(after)));
                (SetTtlResponse { applied, version: version_if(applied) }.into(), applied, new)
            }
            Kind::Txn(txn) => {
                let succeeded = txn.guards.iter().all(|guard| {
                    holds(&guard.condition, self.keys.get(&name(&guard.namespace, &guard.key)))
                });
                let branch = if succeeded { &txn.success } else { &txn.failure };
                let outcomes = branch.iter().map(|operation| self.step(operation, version));
                let outcomes = outcomes.collect::<Result<_, _>>()?;
                return Ok(TxnResponse { succeeded, outcomes }.into());
            }
            Kind::DeletePrefix(delete) => {
                let (namespace, prefix) = name(&delete.namespace, &delete.prefix);
                self.keys.retain(|(own, key), _| *own != namespace || !key.starts_with(&prefix));
                self.changed = true;
                return Ok(DeletePrefixResponse {}.into());
            }
            _ => unreachable!("a scan has its own method, and locks their own model"),
        };
        if changes {
            self.changed = true;
            self.keys.remove(&key);
            self.keys.extend(new.map(|new| (key, new)));
        }
        Ok(outcome)
    }
}
