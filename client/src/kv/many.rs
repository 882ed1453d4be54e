//! Many single-key operations in one call.

use ringkeep_proto::v1;
use ringkeep_routing::partly_done;

use super::operations::{Expected, mismatch};
use crate::{Client, Delete, Get, IntoBytes, Operation, Outcome, Put, Record, Result};

impl Client {
    /// Runs independent operations on any shards, and returns a result for each, in order.
    ///
    /// A batch is not atomic. Its writes to one shard, and so to one key, take effect in the order
    /// given. Its reads may or may not see its writes. It may be of any length, but has one
    /// timeout. If any operation is malformed or past a limit, the whole call is refused.
    pub async fn batch(
        &self,
        operations: impl IntoIterator<Item = impl Into<Operation>>,
    ) -> Result<Vec<Result<Outcome>>> {
        let (operations, expected) = self.prepare(operations);
        let outcomes = self.wire.forward_all(operations).await?;
        Ok(expected.into_iter().zip(outcomes).map(|(e, outcome)| e.read(outcome)).collect())
    }

    /// Reads many keys, each linearizably but not at one instant. Returns their records in order.
    pub async fn get_many(
        &self,
        keys: impl IntoIterator<Item = impl IntoBytes>,
    ) -> Result<Vec<Option<Record>>> {
        let gets: Vec<_> = keys.into_iter().map(Get::new).collect();
        let records = self.batch(gets).await?.into_iter().map(|outcome| match outcome? {
            Outcome::Get(record) => Ok(record),
            _ => Err(mismatch()),
        });
        records.collect()
    }

    /// Writes many keys, as a [`batch`](Self::batch). A refusal means that none was written. If
    /// only some were, the error is `OutcomeUnknown`.
    pub async fn put_many(
        &self,
        pairs: impl IntoIterator<Item = (impl IntoBytes, impl IntoBytes)>,
    ) -> Result<()> {
        let (puts, _) = self.prepare(pairs.into_iter().map(|(key, value)| Put::new(key, value)));
        Ok(partly_done(&self.wire.forward_all(puts).await?, "puts")?)
    }

    /// Deletes many keys, as a [`batch`](Self::batch), and returns how many existed. A refusal
    /// means that none was deleted. If only some were, the error is `OutcomeUnknown`.
    pub async fn delete_many(&self, keys: impl IntoIterator<Item = impl IntoBytes>) -> Result<u64> {
        let (deletes, _) = self.prepare(keys.into_iter().map(Delete::new));
        let outcomes = self.wire.forward_all(deletes).await?;
        partly_done(&outcomes, "deletes")?;
        let mut deleted = 0;
        for outcome in outcomes {
            deleted += u64::from(v1::DeleteResponse::try_from(outcome)?.deleted);
        }
        Ok(deleted)
    }

    fn prepare(
        &self,
        operations: impl IntoIterator<Item = impl Into<Operation>>,
    ) -> (Vec<v1::Operation>, Vec<Expected>) {
        operations.into_iter().map(|operation| operation.into().into_wire(self)).unzip()
    }
}
