//! Transactions as closures, which read, decide and write, and are run again on a conflict.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use ringkeep_proto::v1::{self, put_request::Expiry};
use ringkeep_routing::WireClient;
use ringkeep_routing::clock::millis;
use ringkeep_routing::commit::{Coordinator, conflict, is_conflict};

use super::operations::plain;
use crate::{Client, Error, ErrorCode, Fence, IntoBytes, Item, Record, Result};

/// A namespace as it is sent, and a key.
type Key = (String, Bytes);

/// One run of a closure. See [`Client::transact`]. Clones share it.
///
/// Reads see this run's own writes. A record that it has written has version 0.
#[derive(Clone)]
pub struct Transaction {
    client: Client,
    run: Arc<Run>,
}

struct Run {
    /// Taken when the closure has returned.
    coordinator: tokio::sync::Mutex<Option<Coordinator<WireClient>>>,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    read: BTreeMap<Key, Option<Record>>,
    /// A key under these prefixes is in `read`, or else was absent.
    scanned: Vec<Key>,
    /// `None` deletes.
    written: BTreeMap<Key, Option<(Bytes, Option<Expiry>)>>,
    fences: Vec<v1::CheckFenceRequest>,
    has_conflict: bool,
}

/// A write in a [`Transaction`]. Unless told otherwise, the key does not expire.
pub struct Written<'a> {
    transaction: &'a Transaction,
    key: Key,
}

impl Client {
    /// Runs `work` as one strictly serializable transaction, on any keys.
    ///
    /// Its writes are kept back until it returns `Ok`, and then take effect together, provided that
    /// nothing it read has changed. Otherwise it is run again, so it must have no other effects.
    /// A run that will be repeated may see keys of different moments, but its result, or its error,
    /// is never returned. After two conflicts it first pins its keys, so it does not starve. The
    /// client's timeout covers all runs.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let cluster = ringkeep_node::LocalCluster::start(1).await?;
    /// # let client = ringkeep_client::Client::connect(cluster.endpoints()).await?;
    /// client.put("seat:12", "Ada").await?;
    /// let moved = client.transact(|txn| async move {
    ///     let (Some(guest), None) = (txn.get("seat:12").await?, txn.get("seat:14").await?) else {
    ///         return Ok::<_, ringkeep_client::Error>(false);
    ///     };
    ///     txn.delete("seat:12");
    ///     txn.put("seat:14", guest.value);
    ///     Ok(true)
    /// });
    /// assert!(moved.await?);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn transact<T, E, F>(&self, mut work: impl FnMut(Transaction) -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        let mut coordinator = self.wire.coordinator();
        loop {
            let run =
                Arc::new(Run { coordinator: Some(coordinator).into(), log: Mutex::default() });
            let transaction = Transaction { client: self.clone(), run };
            let result = work(transaction.clone()).await;
            let log = std::mem::take(&mut *transaction.log());
            let taken = transaction.run.coordinator.lock().await.take().ok_or_else(ended)?;
            // On a task, so that a caller who stops waiting leaves no pins behind.
            let concluded = tokio::spawn(log.conclude(taken, result.is_ok())).await;
            match concluded
                .unwrap_or_else(|_| Err(WireClient::stopped(false)))
                .map_err(Error::from)?
            {
                None => return result,
                Some(ready) => coordinator = ready,
            }
        }
    }
}

fn ended() -> Error {
    Error::new(ErrorCode::InvalidArgument, "the transaction has ended; use it only in its closure")
}

impl Log {
    /// Commits, or only checks the reads. Returns the coordinator if the closure must run again.
    async fn conclude(
        self,
        mut coordinator: Coordinator<WireClient>,
        commits: bool,
    ) -> Result<Option<Coordinator<WireClient>>, v1::Error> {
        let verdict = if self.has_conflict { Err(conflict()) } else { Ok(()) };
        let request = self.into_request(commits);
        let result = match verdict.and_then(|()| request.validate()) {
            Ok(()) => coordinator.commit(request).await.map(drop),
            Err(error) => Err(error),
        };
        match coordinator.end_run(result.as_ref().err()).await? {
            true => Ok(Some(coordinator)),
            false => result.map(|()| None),
        }
    }

    fn into_request(self, commits: bool) -> v1::TxnRequest {
        let mut request = v1::TxnRequest::default();
        for (namespace, prefix) in &self.scanned {
            let present =
                under(&self.read, namespace, prefix).filter(|(_, record)| record.is_some());
            let keys = present.map(|(key, _)| key.clone()).collect();
            request.guard_prefix(namespace.clone(), prefix.clone(), keys);
        }
        for ((namespace, key), record) in self.read {
            request.guard_key(namespace, key, record.map_or(0, |record| record.version));
        }
        if commits {
            request.success.extend(self.fences.into_iter().map(Into::into));
            request.success.extend(self.written.into_iter().map(
                |((namespace, key), put)| {
                    match put {
                        None => v1::Operation::from(v1::DeleteRequest {
                            namespace,
                            key,
                            ..Default::default()
                        }),
                        Some((value, expiry)) => {
                            v1::PutRequest { namespace, key, value, expiry, ..Default::default() }
                                .into()
                        }
                    }
                },
            ));
        }
        request
    }

    /// Keeps the first thing that was read of a key. A scan has read as absent every key that it did
    /// not list, so one that has come since must not get into its range's guard.
    fn note(&mut self, key: Key, record: Option<v1::Record>) {
        let covers = |(namespace, prefix): &Key| *namespace == key.0 && key.1.starts_with(prefix);
        let record = if self.scanned.iter().any(covers) { None } else { record };
        self.read.entry(key).or_insert(record.map(Record::from_wire));
    }

    fn needs_read(&self, key: &Key) -> bool {
        let is_replaced = |put: &Option<_>| !matches!(put, Some((_, Some(Expiry::KeepTtl(_)))));
        !self.read.contains_key(key) && !self.written.get(key).is_some_and(is_replaced)
    }

    fn current(&self, key: &Key) -> Option<Record> {
        let read = self.read.get(key).cloned().flatten();
        let Some(written) = self.written.get(key) else { return read };
        let (value, expiry) = written.clone()?;
        let mut record = Record::from_wire(v1::Record { value, ..Default::default() });
        match (expiry, read) {
            (Some(Expiry::TtlMs(ms)), _) => record.ttl = Some(Duration::from_millis(ms)),
            (Some(_), Some(read)) => (record.ttl, record.ephemeral) = (read.ttl, read.ephemeral),
            _ => {}
        }
        Some(record)
    }
}

fn under<'a, V>(
    map: &'a BTreeMap<Key, V>,
    namespace: &'a str,
    prefix: &'a Bytes,
) -> impl Iterator<Item = (&'a Bytes, &'a V)> {
    map.range((namespace.to_owned(), prefix.clone())..)
        .take_while(move |((own, key), _)| own == namespace && key.starts_with(prefix))
        .map(|((_, key), value)| (key, value))
}

impl Transaction {
    /// The same transaction, for keys in another namespace.
    #[must_use]
    pub fn with_namespace(&self, name: impl AsRef<str>) -> Self {
        Self { client: self.client.with_namespace(name), run: self.run.clone() }
    }

    /// Reads a key. `None` if it is absent, and then it must stay so until the commit.
    pub async fn get(&self, key: impl IntoBytes) -> Result<Option<Record>> {
        Ok(self.get_many([key.into_bytes()]).await?.pop().flatten())
    }

    /// Reads keys in one round trip, and returns their records in order.
    pub async fn get_many(
        &self,
        keys: impl IntoIterator<Item = impl IntoBytes>,
    ) -> Result<Vec<Option<Record>>> {
        let keys: Vec<Key> = keys.into_iter().map(|key| self.key(key)).collect();
        let unknown: Vec<Key> =
            keys.iter().filter(|key| self.log().needs_read(key)).cloned().collect();
        let mut reads = Vec::new();
        for (namespace, key) in unknown.iter().cloned() {
            let get = v1::GetRequest { namespace, key, ..Default::default() }.into();
            reads.push((self.client.wire.shard_of(&get)?, get));
        }
        for (key, outcome) in unknown.into_iter().zip(self.read(reads).await?) {
            self.log().note(key, v1::GetResponse::try_from(outcome)?.record);
        }
        let log = self.log();
        keys.iter().map(|key| plain(log.current(key))).collect()
    }

    /// Lists the keys with a prefix, in byte order. None may come, go or change before the commit.
    /// They count toward the transaction's limit of 10,000 keys.
    pub async fn scan(&self, prefix: impl IntoBytes) -> Result<Vec<Item>> {
        let (namespace, prefix) = self.key(prefix);
        for item in self.list(&namespace, &prefix).await? {
            self.log().note((namespace.clone(), item.key), item.record);
        }
        let mut log = self.log();
        log.scanned.push((namespace.clone(), prefix.clone()));
        let read = under(&log.read, &namespace, &prefix).map(|(key, _)| key);
        let keys = read.chain(under(&log.written, &namespace, &prefix).map(|(key, _)| key));
        let item = |key: &Bytes| {
            Some(Item { record: log.current(&(namespace.clone(), key.clone()))?, key: key.clone() })
        };
        Ok(keys.collect::<std::collections::BTreeSet<_>>().into_iter().filter_map(item).collect())
    }

    /// Writes a key at the commit.
    pub fn put(&self, key: impl IntoBytes, value: impl IntoBytes) -> Written<'_> {
        let key = self.key(key);
        self.log().written.insert(key.clone(), Some((value.into_bytes(), None)));
        Written { transaction: self, key }
    }

    /// Deletes a key at the commit.
    pub fn delete(&self, key: impl IntoBytes) {
        self.log().written.insert(self.key(key), None);
    }

    /// Commits only while the lock is held, and otherwise fails with `StaleToken`.
    pub fn fence(&self, fence: impl Into<Fence>) {
        self.log().fences.push(v1::CheckFenceRequest { fence: fence.into().into_wire() });
    }

    async fn list(&self, namespace: &str, prefix: &Bytes) -> Result<Vec<v1::Item>> {
        let mut coordinator = self.run.coordinator.lock().await;
        let listed = coordinator.as_mut().ok_or_else(ended)?.list(namespace, prefix, false).await;
        listed.map_err(|error| self.failed(error))
    }

    async fn read(&self, reads: Vec<(u32, v1::Operation)>) -> Result<Vec<v1::Outcome>> {
        let mut coordinator = self.run.coordinator.lock().await;
        let outcomes = coordinator.as_mut().ok_or_else(ended)?.read(reads).await;
        outcomes.map_err(|error| self.failed(error))
    }

    fn failed(&self, error: v1::Error) -> Error {
        self.log().has_conflict |= is_conflict(&error);
        error.into()
    }

    fn key(&self, key: impl IntoBytes) -> Key {
        (self.client.wire_namespace(), key.into_bytes())
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.run.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Written<'_> {
    /// Makes the key expire `ttl` after the commit.
    pub fn ttl(self, ttl: Duration) {
        self.expire(Expiry::TtlMs(millis(ttl)));
    }

    /// Keeps the deadline or lease that the key had before the transaction.
    pub fn keep_ttl(self) {
        self.expire(Expiry::KeepTtl(true));
    }

    fn expire(self, new: Expiry) {
        if let Some(Some((_, expiry))) = self.transaction.log().written.get_mut(&self.key) {
            *expiry = Some(new);
        }
    }
}
