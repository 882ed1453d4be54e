//! What an operation touches, and the conversions between operations and their parts.

use bytes::Bytes;

use crate::slot::shard_of;
use crate::v1::{self, Consistency, Error, ErrorCode, Operation, Outcome, operation::Kind};

/// The namespace that an empty name stands for.
pub const DEFAULT_NAMESPACE: &str = "default";

/// A namespace and a key in it.
pub type KeyRef<'a> = (&'a str, &'a Bytes);

impl Operation {
    /// How a read wants to be served, or `None` for a write.
    pub fn read_consistency(&self) -> Option<Consistency> {
        match &self.kind {
            Some(Kind::Get(get)) => Some(get.consistency()),
            Some(Kind::ScanShard(scan)) => Some(scan.consistency()),
            _ => None,
        }
    }

    /// The key of a single-key operation.
    pub fn key(&self) -> Option<KeyRef<'_>> {
        match self.kind.as_ref()? {
            Kind::Get(r) => Some((&r.namespace, &r.key)),
            Kind::Put(r) => Some((&r.namespace, &r.key)),
            Kind::Delete(r) => Some((&r.namespace, &r.key)),
            Kind::Increment(r) => Some((&r.namespace, &r.key)),
            Kind::SetTtl(r) => Some((&r.namespace, &r.key)),
            Kind::Txn(_) | Kind::ScanShard(_) | Kind::DeletePrefix(_) => None,
        }
    }

    /// The one shard that holds this operation's keys, or `None` if it works on a prefix.
    pub fn shard(&self, shards: u32) -> Result<Option<u32>, Error> {
        let Some(Kind::Txn(txn)) = &self.kind else {
            return Ok(self.key().map(|(_, key)| shard_of(key, shards)));
        };
        let mut keys = txn.keys().map(|(_, key)| (key, shard_of(key, shards)));
        let Some((first, shard)) = keys.next() else { return Ok(Some(0)) };
        match keys.find(|&(_, other)| other != shard) {
            None => Ok(Some(shard)),
            Some((key, _)) => Err(Error::new(
                ErrorCode::CrossShard,
                format!(
                    "a transaction's keys must be on one shard, but \"{}\" and \"{}\" are not; \
                     give them the same {{hash tag}}",
                    first.escape_ascii(),
                    key.escape_ascii()
                ),
            )),
        }
    }
}

impl v1::TxnRequest {
    /// The keys of the guards and of both branches.
    pub fn keys(&self) -> impl Iterator<Item = KeyRef<'_>> {
        let guarded = self.guards.iter().map(|guard| (guard.namespace.as_str(), &guard.key));
        guarded.chain(self.success.iter().chain(&self.failure).filter_map(Operation::key))
    }
}

impl From<v1::outcome::Kind> for Outcome {
    fn from(kind: v1::outcome::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

macro_rules! conversions {
    ($($variant:ident: $request:ident => $response:ident,)*) => {$(
        impl From<v1::$request> for Operation {
            fn from(request: v1::$request) -> Self {
                Self { kind: Some(Kind::$variant(request)) }
            }
        }

        impl From<v1::$response> for Outcome {
            fn from(response: v1::$response) -> Self {
                v1::outcome::Kind::$variant(response).into()
            }
        }

        impl TryFrom<Outcome> for v1::$response {
            type Error = Error;

            fn try_from(outcome: Outcome) -> Result<Self, Error> {
                match outcome.kind {
                    Some(v1::outcome::Kind::$variant(response)) => Ok(response),
                    Some(v1::outcome::Kind::Error(error)) => Err(error),
                    _ => Err(Error::new(
                        ErrorCode::OutcomeUnknown,
                        concat!("the node's reply is not a ", stringify!($response)),
                    )),
                }
            }
        }
    )*};
}

conversions! {
    Get: GetRequest => GetResponse,
    Put: PutRequest => PutResponse,
    Delete: DeleteRequest => DeleteResponse,
    Increment: IncrementRequest => IncrementResponse,
    SetTtl: SetTtlRequest => SetTtlResponse,
    Txn: TxnRequest => TxnResponse,
    ScanShard: ScanShardRequest => ScanShardResponse,
    DeletePrefix: DeletePrefixRequest => DeletePrefixResponse,
}
