//! What each operation on keys means. A step only reads the table and collects its changes, so a
//! transaction that fails halfway leaves nothing behind.

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::limits::{MAX_DEADLINE_MS, MAX_REQUEST_BYTES, MAX_TTL_MS};
use ringkeep_proto::v1::{
    CheckFenceResponse, Condition, DeletePrefixResponse, DeleteResponse, Error, ErrorCode,
    GetResponse, IncrementResponse, NewEntry, Operation, Outcome, PutResponse, SetTtlResponse,
    TxnRequest, TxnResponse, condition::Test, operation::Kind, put_request::Expiry,
};

use super::changes::{Change, Changes, Effects};
use super::records::{Footprint, View};
use super::scan;
use crate::cache::tags::Tags;
use crate::format::layout::{Cached, Life, Record, record_key};
use crate::format::refusals;
use crate::locks::leases;
use crate::{Fault, Table, collections};

/// One operation or transaction. All that it changes gets the same revision.
pub struct Step<'a, T> {
    pub view: View<'a>,
    pub table: &'a T,
    pub changes: Changes,
}

/// A key as the step sees it now.
pub struct Found {
    pub key: Vec<u8>,
    /// What the table holds, alive or not.
    stored: Option<Footprint>,
    /// Before this step.
    was_alive: bool,
    pub live: Option<Record>,
}

impl Found {
    fn version(&self) -> u64 {
        self.live.as_ref().map_or(0, |record| record.version)
    }

    fn life(&self) -> Life {
        self.live.as_ref().map_or(Life::Endless, |record| record.life)
    }

    fn meets(&self, condition: &Option<Condition>) -> bool {
        match condition.as_ref().and_then(|condition| condition.test.as_ref()) {
            None => true,
            Some(Test::Present(present)) => self.live.is_some() == *present,
            Some(Test::Version(version)) => self.version() == *version,
            Some(Test::Value(value)) => {
                self.live.as_ref().is_some_and(|r| r.header.is_none() && r.value == value)
            }
        }
    }
}

impl<'a, T: Table> Step<'a, T> {
    pub fn new(view: View<'a>, table: &'a T) -> Self {
        Self { view, table, changes: Changes::default() }
    }

    pub fn run(&mut self, operation: &Operation) -> Result<Outcome, Fault> {
        let outcome = self.carry_out(operation)?;
        if let Some((events, (namespace, key))) = operation.key_events.as_ref().zip(operation.key())
            && operation.read_consistency().is_none()
            && outcome.error().is_none()
        {
            let found = self.find(namespace, key)?;
            let change = match self.changes.get_mut(&found.key) {
                Some(change) => change,
                None if found.live.is_none() => self.change(found, None),
                None => return Ok(outcome),
            };
            change.key_events = Some(events.names.clone());
        }
        Ok(outcome)
    }

    fn carry_out(&mut self, operation: &Operation) -> Result<Outcome, Fault> {
        if let Some(Err(stale)) = operation.fence().map(|f| self.view.coordination.check_fence(f)) {
            return Ok(stale.into());
        }
        Ok(match &operation.kind {
            Some(Kind::Get(get)) => {
                let live = self.find(&get.namespace, &get.key)?.live;
                let record = live.map(|live| self.view.show_whole(live, get.omit_value));
                GetResponse { record }.into()
            }
            Some(Kind::Put(put)) => {
                let found = self.find(&put.namespace, &put.key)?;
                let previous = self.previous(&found, put.return_previous);
                let life = match put.expiry {
                    Some(Expiry::TtlMs(ms)) => self.life(Some(ms)),
                    Some(Expiry::DeadlineUs(deadline_us)) => match self.until(deadline_us) {
                        Ok(life) => life,
                        Err(error) => return Ok(error.into()),
                    },
                    Some(Expiry::KeepTtl(true)) => found.life(),
                    Some(Expiry::KeepTtl(false)) | None => Life::Endless,
                    Some(Expiry::LeaseId(id)) => match self.view.coordination.leases.live(id) {
                        Some(_) => Life::Lease(id),
                        None => return Ok(leases::ended().into()),
                    },
                };
                // An ephemeral record has no place for tags.
                let info = put.cache_info.as_ref().filter(|_| !matches!(life, Life::Lease(_)));
                let cached = info.map(|info| Cached {
                    not_found: false,
                    stale_ms: info.stale_ms,
                    tags: Tags::pack(&info.tags),
                });
                let applied = found.meets(&put.condition);
                let version = match applied {
                    true => self.set(found, Record { cached, ..plain(put.value.clone(), life) }),
                    false => found.version(),
                };
                PutResponse { applied, version, previous }.into()
            }
            Some(Kind::Delete(delete)) => {
                let found = self.find(&delete.namespace, &delete.key)?;
                let previous = self.previous(&found, delete.return_previous);
                let present = found.live.is_some();
                let deleted = present && found.meets(&delete.condition);
                if found.meets(&delete.condition) {
                    self.remove(found);
                }
                DeleteResponse { deleted, found: present, previous }.into()
            }
            Some(Kind::Increment(increment)) => {
                let found = self.find(&increment.namespace, &increment.key)?;
                let value = match add(found.live.as_ref(), increment.delta) {
                    Ok(value) => value,
                    Err(error) => return Ok(error.into()),
                };
                let life = match &found.live {
                    Some(live) => live.life,
                    None => self.life(increment.initial_ttl_ms),
                };
                let cached = found.live.as_ref().and_then(|live| live.cached.clone());
                let version =
                    self.set(found, Record { cached, ..plain(value.to_string().into(), life) });
                IncrementResponse { value, version }.into()
            }
            Some(Kind::SetTtl(request)) => {
                let found = self.find(&request.namespace, &request.key)?;
                let life = match request.deadline_us {
                    0 => self.life(request.ttl_ms),
                    deadline_us => match self.until(deadline_us) {
                        Ok(life) => life,
                        Err(error) => return Ok(error.into()),
                    },
                };
                match found.live.clone().filter(|_| found.meets(&request.condition)) {
                    Some(live) => {
                        let version = self.set(found, Record { life, ..live });
                        SetTtlResponse { applied: true, version }.into()
                    }
                    None => SetTtlResponse { applied: false, version: found.version() }.into(),
                }
            }
            Some(Kind::GetElements(get)) => self.get_elements(get)?.unwrap_or_else(Into::into),
            Some(Kind::PutElements(put)) => self.put_elements(put)?.unwrap_or_else(Into::into),
            Some(Kind::ScanShard(scan)) => scan::page(&mut self.view, self.table, scan)?.into(),
            Some(Kind::DeletePrefix(delete)) => {
                self.changes.clear(record_key(&delete.namespace, &delete.prefix).into());
                DeletePrefixResponse {}.into()
            }
            Some(Kind::CheckFence(_)) => CheckFenceResponse {}.into(),
            Some(Kind::Txn(txn)) => self.txn(txn)?,
            // Skipping it would let this replica drift from those that know the operation.
            _ => return Err(Fault::Malformed("the log holds an operation that is unknown here")),
        })
    }

    fn txn(&mut self, txn: &TxnRequest) -> Result<Outcome, Fault> {
        let succeeded = match self.guards_hold(txn)? {
            Ok(hold) => hold,
            Err(error) => return Ok(error.into()),
        };
        let branch = if succeeded { &txn.success } else { &txn.failure };
        let mut outcomes = self.branch(branch, MAX_REQUEST_BYTES)?;
        let error = outcomes.pop_if(|last| last.error().is_some());
        Ok(error.unwrap_or_else(|| TxnResponse { succeeded, outcomes }.into()))
    }

    /// Runs before any change.
    pub fn guards_hold(&mut self, txn: &TxnRequest) -> Result<Result<bool, Error>, Fault> {
        for guard in &txn.guards {
            if !self.find(&guard.namespace, &guard.key)?.meets(&guard.condition) {
                return Ok(Ok(false));
            }
        }
        for guard in &txn.range_guards {
            match scan::holds(&mut self.view, self.table, guard)? {
                Ok(true) => {}
                other => return Ok(other),
            }
        }
        Ok(Ok(true))
    }

    /// The outcomes end with the first error.
    pub fn branch(&mut self, operations: &[Operation], room: usize) -> Result<Vec<Outcome>, Fault> {
        let (mut outcomes, mut bytes) = (Vec::with_capacity(operations.len()), 0);
        for operation in operations {
            let mut outcome = self.run(operation)?;
            bytes += refusals::stored(self.view.summary, &outcome).encoded_len();
            if bytes > room || self.changes.written_bytes > MAX_REQUEST_BYTES {
                outcome = too_large().into();
            }
            let has_failed = outcome.error().is_some();
            outcomes.push(outcome);
            if has_failed {
                break;
            }
        }
        Ok(outcomes)
    }

    /// Makes again the changes that a transaction prepared. Its pins have kept their keys as they
    /// were, but for sweeps.
    pub fn redo(&mut self, effects: &Effects) -> Result<(), Fault> {
        effects.cleared.iter().for_each(|prefix| self.changes.clear(prefix.clone()));
        for effect in &effects.records {
            let found = self.find_record(effect.key.to_vec())?;
            let new = effect.record.clone().map(Record::parse).transpose()?;
            let leases = &self.view.coordination.leases;
            // The sweep of an ended lease may be over.
            let new =
                new.filter(|new| !matches!(new.life, Life::Lease(id) if leases.live(id).is_none()));
            let id = new.as_ref().and_then(|new| new.header.as_ref()).map_or(0, |header| header.id);
            let elements = collections::changes_of(self.table, id, &effect.elements)?;
            let change = self.change(found, new);
            (change.elements, change.key_events) = (elements, effect.key_events.clone());
        }
        Ok(())
    }

    pub fn find(&mut self, namespace: &str, key: &[u8]) -> Result<Found, Fault> {
        self.find_record(record_key(namespace, key))
    }

    fn find_record(&mut self, key: Vec<u8>) -> Result<Found, Fault> {
        if let Some(change) = self.changes.get(&key) {
            let (stored, live) = (change.stored.clone(), change.new.clone());
            return Ok(Found { stored, was_alive: change.was_alive, live, key });
        }
        let record = Record::load(self.table, &key)?;
        let stored = record.as_ref().map(Footprint::of);
        let live =
            record.filter(|r| !self.changes.has_cleared(&key) && self.view.is_alive(&key, r));
        // More fields were due than one entry expires, or the key is pinned. Who has pinned it comes
        // before they expire, since all others wait.
        let due_us = live.as_ref().and_then(Record::field_deadline_us);
        self.view.met_pin |= due_us.is_some_and(|at_us| at_us <= self.view.summary.time_us)
            && !self.view.coordination.attempts.pins.is_held_by(&key, self.view.attempt);
        Ok(Found { key, stored, was_alive: live.is_some(), live })
    }

    fn previous(&self, found: &Found, wanted: bool) -> Option<ringkeep_proto::v1::Record> {
        Some(self.view.show(found.live.as_ref().filter(|_| wanted)?.clone(), false))
    }

    fn life(&self, ttl_ms: Option<u64>) -> Life {
        ttl_ms.map_or(Life::Endless, |ms| Life::Until {
            deadline_us: self.view.now_us.saturating_add(ms.saturating_mul(1_000)),
        })
    }

    fn until(&self, deadline_us: u64) -> Result<Life, Error> {
        let (most_ms, years) = match self.view.summary.is_level_1() {
            true => (MAX_TTL_MS, "100"),
            false => (MAX_DEADLINE_MS, "100,000"),
        };
        if deadline_us.saturating_sub(self.view.now_us) / 1_000 > most_ms {
            let message = format!(
                "the deadline is past the limit of {years} years from now; leave it out for a key \
                 that stays"
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        Ok(Life::Until { deadline_us })
    }

    /// Returns the record's new version, or 0 if its deadline has passed.
    fn set(&mut self, found: Found, record: Record) -> u64 {
        if record.life.deadline_us().is_some_and(|deadline_us| deadline_us <= self.view.now_us) {
            self.remove(found);
            return 0;
        }
        let version = self.view.summary.next_revision();
        self.change(found, Some(Record { version, ..record }));
        version
    }

    /// An absent key may still have a "not found" to clear, or a ticket to void.
    pub fn remove(&mut self, found: Found) {
        if found.live.is_some()
            || found.stored.as_ref().is_some_and(|stored| stored.not_found)
            || self.view.coordination.tickets.of(&found.key).is_some()
        {
            self.change(found, None);
        }
    }

    /// Stores a cache entry with these tags, or else deletes the key.
    pub fn replace_entry(
        &mut self,
        (namespace, key): (&str, &[u8]),
        new: Option<(&NewEntry, Tags)>,
    ) -> Result<(), Fault> {
        let found = self.find(namespace, key)?;
        match new {
            Some((&NewEntry { ref value, not_found, ttl_ms, stale_ms }, tags)) => {
                let life = self.life(Some(ttl_ms.saturating_add(stale_ms)));
                let cached = Some(Cached { not_found, stale_ms, tags });
                self.set(found, Record { cached, ..plain(value.clone(), life) });
            }
            None => self.remove(found),
        }
        Ok(())
    }

    pub fn change(&mut self, found: Found, new: Option<Record>) -> &mut Change {
        let Found { key, stored, was_alive, .. } = found;
        let (elements, key_events) = Default::default();
        self.changes.insert(key, Change { stored, was_alive, new, elements, key_events })
    }
}

/// It has no version yet.
pub fn plain(value: Bytes, life: Life) -> Record {
    Record { version: 0, life, value, cached: None, header: None }
}

pub fn too_large() -> Error {
    let message = "the values that the call returns, or those that it writes, are past the limit \
                   of 64 MiB; split it";
    Error::new(ErrorCode::LimitExceeded, message)
}

fn add(counter: Option<&Record>, delta: i64) -> Result<i64, Error> {
    let Some(record @ Record { value, .. }) = counter else { return Ok(delta) };
    if record.header.is_some() {
        return Err(collections::wrong_kind(record));
    }
    // Only the spelling that an increment writes counts, as in Redis: no "+1", "01" or "-0".
    let number = str::from_utf8(value).ok().and_then(|text| text.parse::<i64>().ok());
    let number =
        number.filter(|number| number.to_string().as_bytes() == value).ok_or_else(|| {
            let message = "the value is not a 64-bit integer in plain decimal; \
                       put a number there, or delete the key";
            Error::new(ErrorCode::NotAnInteger, message)
        })?;
    number.checked_add(delta).ok_or_else(|| {
        let message = format!(
            "{number} + {delta} overflows a signed 64-bit integer; \
             use a smaller step, or reset the counter"
        );
        Error::new(ErrorCode::Overflow, message)
    })
}
