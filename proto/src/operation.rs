//! What an operation touches, and the conversions between operations and their parts.

use std::ops::Range;

use bytes::Bytes;

use crate::internal::{
    AwaitKeysRequest, AwaitKeysResponse, GetManyRequest, GetManyResponse, UnitRequest, UnitResponse,
};
use crate::slot::{shard_of, shards_of_prefix};
use crate::v1::{self, *};
use crate::v1::{invalidate_request::Target, operation::Kind, put_request::Expiry};
use crate::{Touch, lease};

/// The namespace that an empty name stands for.
pub const DEFAULT_NAMESPACE: &str = "default";
/// It is a cache from the start, and so is any whose name ends in a dot and this.
pub const CACHE_NAMESPACE: &str = "cache";

/// Routers read a key here to find a shard's leader. Nothing is ever written.
pub const PROBE_NAMESPACE: &str = "_probe";

pub fn namespace_or_default(name: &str) -> &str {
    if name.is_empty() { DEFAULT_NAMESPACE } else { name }
}

impl v1::NamespaceSettings {
    /// Those of a namespace that was never given any.
    pub fn initial(name: &str) -> Self {
        let is_cache = name.rsplit('.').next() == Some(CACHE_NAMESPACE);
        Self {
            policy: if is_cache { v1::Policy::Cache } else { v1::Policy::Store }.into(),
            max_bytes: 0,
        }
    }
}

/// A namespace and a key in it.
pub type KeyRef<'a> = (&'a str, &'a Bytes);

impl Operation {
    /// How a read wants to be served, or `None` for a write.
    pub fn read_consistency(&self) -> Option<Consistency> {
        match &self.kind {
            Some(Kind::Get(get)) => Some(get.consistency()),
            Some(Kind::ScanShard(scan)) => Some(scan.consistency()),
            Some(
                Kind::AwaitGrants(_)
                | Kind::DescribeLock(_)
                | Kind::ListLocks(_)
                | Kind::ReadChanges(_)
                | Kind::Lookup(_)
                | Kind::TestBloom(_)
                | Kind::GetElements(_)
                | Kind::GetMany(_)
                | Kind::AwaitKeys(_)
                | Kind::Peek(_)
                | Kind::ListOverdue(_)
                | Kind::ReadUsage(_),
            ) => Some(Consistency::Linearizable),
            Some(Kind::Unit(unit)) if unit.only_reads => Some(Consistency::Linearizable),
            _ => None,
        }
    }

    /// Whether this write is safe to repeat, and keeps alive or unblocks others. Such a write skips
    /// the retry table, and has room in the log of its own, so that overload cannot stop it.
    pub fn is_priority(&self) -> bool {
        match &self.kind {
            Some(Kind::RenewLease(_) | Kind::Extend(_) | Kind::SetShare(_)) => true,
            Some(Kind::Finish(_) | Kind::Inquire(_) | Kind::Forget(_)) => true,
            Some(Kind::SetNamespace(set)) => set.version != 0,
            _ => false,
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
            Kind::GetElements(r) => Some((&r.namespace, &r.key)),
            Kind::PutElements(r) => Some((&r.namespace, &r.key)),
            _ => None,
        }
    }

    /// The keys of a `GetMany`.
    pub fn many_keys(&self) -> impl Iterator<Item = KeyRef<'_>> {
        let (namespace, keys) = match &self.kind {
            Some(Kind::GetMany(r)) => (&r.namespace[..], &r.keys[..]),
            _ => Default::default(),
        };
        keys.iter().map(move |key| (namespace, key))
    }

    /// The lock, filter or cache key of an operation that cannot be part of a transaction.
    pub fn subject(&self) -> Option<KeyRef<'_>> {
        match self.kind.as_ref()? {
            Kind::Claim(r) => Some((&r.namespace, &r.name)),
            Kind::BreakLock(r) => Some((&r.namespace, &r.name)),
            Kind::DescribeLock(r) => Some((&r.namespace, &r.name)),
            Kind::Lookup(r) => Some((&r.namespace, &r.key)),
            Kind::TakeTicket(r) => Some((&r.namespace, &r.key)),
            Kind::Fill(r) => Some((&r.namespace, &r.key)),
            Kind::Extend(r) => Some((&r.namespace, &r.key)),
            Kind::Hold(r) => Some((&r.namespace, &r.key)),
            Kind::ReleaseHold(r) => Some((&r.namespace, &r.key)),
            Kind::Invalidate(v1::InvalidateRequest {
                namespace,
                target: Some(Target::Key(key)),
                ..
            }) => Some((namespace, key)),
            Kind::StartBloomBuild(r) => Some((&r.namespace, &r.name)),
            Kind::AddToBloom(r) => Some((&r.namespace, &r.name)),
            Kind::FinishBloomBuild(r) => Some((&r.namespace, &r.name)),
            Kind::TestBloom(r) => Some((&r.namespace, &r.name)),
            Kind::VouchForBloom(r) => Some((&r.namespace, &r.name)),
            Kind::DeleteBloom(r) => Some((&r.namespace, &r.name)),
            Kind::LoadBloom(r) => Some((&r.namespace, &r.name)),
            Kind::Unit(r) => Some((&r.namespace, &r.key)),
            _ => None,
        }
    }

    pub fn fence(&self) -> Option<&v1::Fence> {
        match self.kind.as_ref()? {
            Kind::Put(r) => r.fence.as_deref(),
            Kind::Delete(r) => r.fence.as_deref(),
            Kind::Increment(r) => r.fence.as_deref(),
            Kind::SetTtl(r) => r.fence.as_deref(),
            Kind::PutElements(r) => r.fence.as_deref(),
            Kind::CheckFence(r) => r.fence.as_deref(),
            _ => self.part()?.fence.as_deref(),
        }
    }

    /// Takes the fence off a write of one key.
    pub fn take_fence(&mut self) -> Option<Box<v1::Fence>> {
        match self.kind.as_mut()? {
            Kind::Put(r) => r.fence.take(),
            Kind::Delete(r) => r.fence.take(),
            Kind::Increment(r) => r.fence.take(),
            Kind::SetTtl(r) => r.fence.take(),
            Kind::PutElements(r) => r.fence.take(),
            _ => None,
        }
    }

    /// This, and the operations of its part.
    pub fn with_nested(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.part().into_iter().flat_map(v1::TxnRequest::operations))
    }

    /// The lease that the operation names, a transaction's puts aside.
    pub fn lease_id(&self) -> Option<u64> {
        match self.kind.as_ref()? {
            Kind::Put(v1::PutRequest { expiry: Some(Expiry::LeaseId(id)), .. }) => Some(*id),
            Kind::RenewLease(r) => Some(r.lease_id),
            Kind::RevokeLease(r) => Some(r.lease_id),
            Kind::Claim(r) => Some(r.lease_id),
            Kind::Release(r) => Some(r.lease_id),
            Kind::AwaitGrants(r) => Some(r.lease_id),
            _ => None,
        }
    }

    /// The one shard that holds all that this operation names, or `None` if it may go to any.
    pub fn shard(&self, shards: u32) -> Result<Option<u32>, Error> {
        let own = match &self.kind {
            Some(Kind::GrantLease(grant)) => Some(&grant.key),
            _ => self.key().or_else(|| self.subject()).map(|(_, key)| key),
        };
        let own = own.map(|key| shard_of(key, shards));
        // An id that names no shard names no lease either, which any shard can say.
        let of_lease = self.lease_id().map(|id| lease::shard_of(id) % shards);
        if own.zip(of_lease).is_some_and(|(own, of_lease)| own != of_lease) {
            let message = "the lease is of another shard; grant one for this key or lock";
            return Err(Error::new(ErrorCode::CrossShard, message));
        }
        let mut found = own.or(of_lease);
        let mut meet = |named: Range<u32>| match named.len() == 1
            && *found.get_or_insert(named.start) == named.start
        {
            true => Ok(()),
            false => Err(Error::new(
                ErrorCode::CrossShard,
                "the call spans shards, so it cannot go on the stream or bring a write id; send \
                 it as a unary call, or give its keys and locks one {hash tag}",
            )),
        };
        let only = |shard: u32| shard..shard + 1;
        for fence in self.with_nested().filter_map(Self::fence) {
            meet(only(shard_of(&fence.name, shards)))?;
        }
        for (_, key) in self.many_keys() {
            meet(only(shard_of(key, shards)))?;
        }
        let Some(part) = self.part() else { return Ok(found) };
        let is_whole = matches!(self.kind, Some(Kind::Txn(_)));
        for Touch { key, is_prefix, .. } in self.touches() {
            match is_prefix {
                false => meet(only(shard_of(key, shards)))?,
                true if is_whole => meet(shards_of_prefix(key, shards))?,
                true => {}
            }
        }
        for ephemeral in part.operations().filter(|nested| nested.lease_id().is_some()) {
            ephemeral.shard(shards)?;
        }
        Ok(found.or(is_whole.then_some(0)))
    }
}

impl v1::Filter {
    /// Whether a watch with this filter is told of a change in `namespace`.
    pub fn matches(&self, namespace: &str, change: &v1::Change) -> bool {
        let is_within =
            if self.prefix { change.key.starts_with(&self.key) } else { change.key == self.key };
        let is_covered =
            change.kind() == v1::ChangeKind::DeletePrefix && self.key.starts_with(&change.key);
        (is_within || is_covered) && namespace_or_default(&self.namespace) == namespace
    }
}

impl From<v1::outcome::Kind> for Outcome {
    fn from(kind: v1::outcome::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

macro_rules! conversions {
    ($($variant:ident: $request:ident => $response:ident,)*) => {
        impl Kind {
            /// As the variant is spelled, for metrics and logs.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($variant),)*
                }
            }
        }
    $(
        impl From<$request> for Operation {
            fn from(request: $request) -> Self {
                Self { kind: Some(Kind::$variant(request)), user_id: 0, key_events: None }
            }
        }

        impl From<$response> for Outcome {
            fn from(response: $response) -> Self {
                v1::outcome::Kind::$variant(response).into()
            }
        }

        impl TryFrom<Outcome> for $response {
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
    GrantLease: GrantLeaseRequest => GrantLeaseResponse,
    RenewLease: RenewLeaseRequest => RenewLeaseResponse,
    RevokeLease: RevokeLeaseRequest => RevokeLeaseResponse,
    Claim: ClaimRequest => ClaimResponse,
    Release: ReleaseRequest => ReleaseResponse,
    BreakLock: BreakLockRequest => BreakLockResponse,
    AwaitGrants: AwaitGrantsRequest => AwaitGrantsResponse,
    DescribeLock: DescribeLockRequest => DescribeLockResponse,
    ListLocks: ListLocksRequest => ListLocksResponse,
    ReadChanges: ReadChangesRequest => ReadChangesResponse,
    Lookup: LookupRequest => LookupResponse,
    TakeTicket: TakeTicketRequest => TakeTicketResponse,
    Fill: FillRequest => FillResponse,
    Extend: ExtendRequest => ExtendResponse,
    Hold: HoldRequest => HoldResponse,
    ReleaseHold: ReleaseHoldRequest => ReleaseHoldResponse,
    Invalidate: InvalidateRequest => InvalidateResponse,
    StartBloomBuild: StartBloomBuildRequest => StartBloomBuildResponse,
    AddToBloom: AddToBloomRequest => AddToBloomResponse,
    FinishBloomBuild: FinishBloomBuildRequest => FinishBloomBuildResponse,
    TestBloom: TestBloomRequest => TestBloomResponse,
    VouchForBloom: VouchForBloomRequest => VouchForBloomResponse,
    DeleteBloom: DeleteBloomRequest => DeleteBloomResponse,
    SetNamespace: SetNamespaceRequest => SetNamespaceResponse,
    ReadUsage: ReadUsageRequest => ReadUsageResponse,
    SetShare: SetShareRequest => SetShareResponse,
    RaiseRevision: RaiseRevisionRequest => RaiseRevisionResponse,
    LoadBloom: LoadBloomRequest => LoadBloomResponse,
    GetElements: GetElementsRequest => GetElementsResponse,
    PutElements: PutElementsRequest => PutElementsResponse,
    CheckFence: CheckFenceRequest => CheckFenceResponse,
    Peek: PeekRequest => PeekResponse,
    Prepare: PrepareRequest => PrepareResponse,
    Decide: DecideRequest => DecideResponse,
    Finish: FinishRequest => FinishResponse,
    Inquire: InquireRequest => InquireResponse,
    Forget: ForgetRequest => ForgetResponse,
    ListOverdue: ListOverdueRequest => ListOverdueResponse,
    Cut: CutRequest => CutResponse,
    GetMany: GetManyRequest => GetManyResponse,
    AwaitKeys: AwaitKeysRequest => AwaitKeysResponse,
    Unit: UnitRequest => UnitResponse,
}

impl Condition {
    /// The key has this version, or is absent if that is 0.
    pub fn version(version: u64) -> Self {
        Self { test: Some(condition::Test::Version(version)) }
    }
}

impl TxnRequest {
    /// Commits only if a key that was read still has this version, or is still absent if that is 0.
    pub fn guard_key(&mut self, namespace: String, key: Bytes, version: u64) {
        self.guards.push(Guard { namespace, key, condition: Some(Condition::version(version)) });
    }

    /// Commits only if a prefix that was listed still has just these keys.
    pub fn guard_prefix(&mut self, namespace: String, prefix: Bytes, keys: Vec<Bytes>) {
        self.range_guards.push(RangeGuard { namespace, prefix, keys });
    }
}

impl GrantLeaseRequest {
    /// A lease on the shard of the lock `name`, which ends with its one claim.
    pub fn for_lock(name: Bytes, ttl_ms: u64, label: String) -> Self {
        Self { key: name, ttl_ms, label, for_one_claim: true, end_on_disconnect: false }
    }
}
