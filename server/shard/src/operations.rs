//! What each operation on keys means. A step only reads the table and collects its changes, so a
//! transaction that fails halfway leaves nothing behind.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use ringkeep_proto::limits::MAX_REQUEST_BYTES;
use ringkeep_proto::v1::{
    ChangeKind, Condition, DeleteResponse, Error, ErrorCode, GetResponse, IncrementResponse,
    NewEntry, Operation, Outcome, PutResponse, SetTtlResponse, TxnRequest, TxnResponse,
    condition::Test, operation::Kind, put_request::Expiry,
};

use crate::coordination::Coordination;
use crate::history::History;
use crate::layout::{Cached, Life, Record, Summary, namespace_of, record_key};
use crate::leases;
use crate::records::{self, Footprint, View};
use crate::tags::Tags;
use crate::{Fault, Table};

/// One operation or transaction. All that it changes gets the same revision.
pub struct Step<'a, T> {
    pub view: View<'a>,
    coordination: &'a Coordination,
    table: &'a T,
    changes: Changes,
}

#[derive(Default)]
pub struct Changes {
    /// Apart from the others, so that an operation on one key builds no tree.
    latest: Option<(Vec<u8>, Change)>,
    earlier: BTreeMap<Vec<u8>, Change>,
    /// New values are held until the commit, and setting a TTL rewrites a value of any size.
    pub written_bytes: usize,
}

struct Change {
    stored: Option<Footprint>,
    was_alive: bool,
    new: Option<Record>,
}

/// A key as the step sees it now.
struct Found {
    key: Vec<u8>,
    /// What the table holds, alive or not.
    stored: Option<Footprint>,
    /// Before this step.
    was_alive: bool,
    live: Option<Record>,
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
            Some(Test::Value(value)) => self.live.as_ref().is_some_and(|r| r.value == value),
        }
    }
}

impl Change {
    fn growth(&self, key: &[u8]) -> i64 {
        let new = self.new.as_ref().map_or(0, |new| Footprint::of(new).bytes(key));
        new as i64 - self.stored.as_ref().map_or(0, |old| old.bytes(key)) as i64
    }
}

impl Changes {
    fn get(&self, key: &[u8]) -> Option<&Change> {
        match &self.latest {
            Some((latest, change)) if latest == key => Some(change),
            _ => self.earlier.get(key),
        }
    }

    fn insert(&mut self, key: Vec<u8>, change: Change) {
        self.earlier.remove(&key);
        let before = self.latest.take().filter(|(latest, _)| *latest != key);
        self.earlier.extend(before);
        self.latest = Some((key, change));
    }

    /// By how many bytes each namespace that gets a record would grow.
    pub fn growth(&self) -> impl Iterator<Item = (&str, i64)> {
        let mut others: BTreeMap<&str, (i64, bool)> = BTreeMap::new();
        for (key, change) in &self.earlier {
            let (bytes, gets_record) = others.entry(namespace_of(key)).or_default();
            (*bytes, *gets_record) =
                (*bytes + change.growth(key), *gets_record || change.new.is_some());
        }
        let latest = self.latest.as_ref().map(|(key, change)| {
            let (bytes, gets_record) = others.remove(namespace_of(key)).unwrap_or_default();
            (namespace_of(key), (bytes + change.growth(key), gets_record || change.new.is_some()))
        });
        others
            .into_iter()
            .chain(latest)
            .filter_map(|(name, (bytes, gets))| gets.then_some((name, bytes)))
    }

    pub fn commit(
        self,
        summary: &mut Summary,
        coordination: &mut Coordination,
        history: &mut History,
        table: &mut impl Table,
    ) {
        if self.latest.is_none() {
            return;
        }
        let revision = summary.take_revision();
        for (key, Change { stored, was_alive, new }) in self.earlier.into_iter().chain(self.latest)
        {
            // The sweep will not find it now, and a watch must still hear that it expired.
            if !was_alive
                && stored.as_ref().is_some_and(|old| !summary.has_deleted(&key, old.version))
            {
                history.push(ChangeKind::Expire, revision, &key, &[]);
            }
            match new.as_ref().filter(|new| !new.is_not_found()) {
                Some(new) => history.push(ChangeKind::Put, revision, &key, &new.value),
                None if was_alive => history.push(ChangeKind::Delete, revision, &key, &[]),
                None => {}
            }
            if let Some(Record { life: Life::Lease(id), .. }) = new {
                coordination.leases.note_key(id);
            }
            coordination.tickets.end(&key, &mut coordination.news);
            records::replace(summary, table, key.into(), stored, new.as_ref());
        }
    }
}

impl<'a, T: Table> Step<'a, T> {
    pub fn new(
        summary: &'a Summary,
        coordination: &'a Coordination,
        table: &'a T,
        now_us: u64,
    ) -> Self {
        Self {
            view: View::new(summary, &coordination.leases, now_us),
            coordination,
            table,
            changes: Changes::default(),
        }
    }

    pub fn into_changes(self) -> Changes {
        self.changes
    }

    pub fn run(&mut self, operation: &Operation) -> Result<Outcome, Fault> {
        if let Some(Err(stale)) = operation.fence().map(|f| self.coordination.check_fence(f)) {
            return Ok(stale.into());
        }
        Ok(match &operation.kind {
            Some(Kind::Get(get)) => {
                let live = self.find(&get.namespace, &get.key)?.live;
                GetResponse { record: live.map(|live| self.view.show(live, get.omit_value)) }.into()
            }
            Some(Kind::Put(put)) => {
                let found = self.find(&put.namespace, &put.key)?;
                let previous = self.previous(&found, put.return_previous);
                let life = match put.expiry {
                    Some(Expiry::TtlMs(ms)) => self.life(Some(ms)),
                    Some(Expiry::KeepTtl(true)) => found.life(),
                    Some(Expiry::KeepTtl(false)) | None => Life::Endless,
                    Some(Expiry::LeaseId(id)) => match self.coordination.leases.live(id) {
                        Some(_) => Life::Lease(id),
                        None => return Ok(leases::ended().into()),
                    },
                };
                let applied = found.meets(&put.condition);
                let version = match applied {
                    true => self.set(found, put.value.clone(), life, None),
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
                let version = self.set(found, value.to_string().into(), life, cached);
                IncrementResponse { value, version }.into()
            }
            Some(Kind::SetTtl(request)) => {
                let found = self.find(&request.namespace, &request.key)?;
                let life = self.life(request.ttl_ms);
                match found.live.clone().filter(|_| found.meets(&request.condition)) {
                    Some(live) => {
                        let version = self.set(found, live.value, life, live.cached);
                        SetTtlResponse { applied: true, version }.into()
                    }
                    None => SetTtlResponse { applied: false, version: found.version() }.into(),
                }
            }
            Some(Kind::Txn(txn)) => self.txn(txn)?,
            // Skipping it would let this replica drift from those that know the operation.
            _ => return Err(Fault::Malformed("the log holds an operation that is unknown here")),
        })
    }

    fn txn(&mut self, txn: &TxnRequest) -> Result<Outcome, Fault> {
        let mut succeeded = true;
        for guard in &txn.guards {
            succeeded =
                succeeded && self.find(&guard.namespace, &guard.key)?.meets(&guard.condition);
        }
        let (mut outcomes, mut bytes) = (Vec::new(), 0);
        for operation in if succeeded { &txn.success } else { &txn.failure } {
            let outcome = self.run(operation)?;
            if outcome.error().is_some() {
                return Ok(outcome);
            }
            bytes += outcome.encoded_len();
            if bytes.max(self.changes.written_bytes) > MAX_REQUEST_BYTES {
                let message = "the values that the transaction returns, or those that it \
                               writes, are past the limit of 64 MiB; split it";
                return Ok(Error::new(ErrorCode::LimitExceeded, message).into());
            }
            outcomes.push(outcome);
        }
        Ok(TxnResponse { succeeded, outcomes }.into())
    }

    fn find(&mut self, namespace: &str, key: &[u8]) -> Result<Found, Fault> {
        let key = record_key(namespace, key);
        if let Some(change) = self.changes.get(&key) {
            let (stored, live) = (change.stored.clone(), change.new.clone());
            return Ok(Found { stored, was_alive: change.was_alive, live, key });
        }
        let record = self.table.get(&key)?.map(Record::parse).transpose()?;
        let stored = record.as_ref().map(Footprint::of);
        let live = record.filter(|record| self.view.is_alive(&key, record));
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

    fn set(&mut self, found: Found, value: Bytes, life: Life, cached: Option<Cached>) -> u64 {
        let version = self.view.summary.next_revision();
        self.change(found, Some(Record { version, life, value, cached }));
        version
    }

    /// An absent key may still have a "not found" to clear, or a ticket to void.
    fn remove(&mut self, found: Found) {
        if found.live.is_some()
            || found.stored.as_ref().is_some_and(|stored| stored.not_found)
            || self.coordination.tickets.of(&found.key).is_some()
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
                self.set(found, value.clone(), life, Some(Cached { not_found, stale_ms, tags }));
            }
            None => self.remove(found),
        }
        Ok(())
    }

    fn change(&mut self, found: Found, new: Option<Record>) {
        self.changes.written_bytes += new.as_ref().map_or(0, |new| new.value.len());
        let Found { key, stored, was_alive, .. } = found;
        self.changes.insert(key, Change { stored, was_alive, new });
    }
}

fn add(counter: Option<&Record>, delta: i64) -> Result<i64, Error> {
    let Some(Record { value, .. }) = counter else { return Ok(delta) };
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
