//! Feature levels, which let two releases run in one cluster.
//!
//! An older replica drops a field that it does not know, and would then store something else than
//! its peers. So a leader logs nothing above the cluster's level, which rises only once every member
//! has the new release.
//!
//! The table below names every field of every operation. Adding one to a .proto file does not
//! compile until it is given a level here.

use bytes::Bytes;

use crate::internal::{AwaitKeysRequest, GetManyRequest, Line, UnitRequest};
use crate::v1::{condition::Test, invalidate_request::Target, put_request::Expiry, *};

/// The level of this release.
pub const FEATURE_LEVEL: u32 = 2;

pub trait NeedsLevel {
    /// The lowest feature level that understands all of this.
    fn level(&self) -> u32;

    /// Refuses what a cluster at `cluster_level` must not log or send.
    fn check_level(&self, cluster_level: u32) -> Result<(), Error> {
        if cluster_level >= FEATURE_LEVEL || self.level() <= cluster_level {
            return Ok(());
        }
        let message = format!(
            "this needs feature level {}, and the cluster is at {cluster_level}; finish the \
             upgrade first, as `ringkeep cluster status` says",
            self.level()
        );
        Err(Error::new(ErrorCode::UpgradeUnfinished, message))
    }
}

impl<T: NeedsLevel> NeedsLevel for Option<T> {
    fn level(&self) -> u32 {
        self.as_ref().map_or(1, T::level)
    }
}

impl<T: NeedsLevel> NeedsLevel for Vec<T> {
    fn level(&self) -> u32 {
        self.iter().map(T::level).fold(1, u32::max)
    }
}

impl<T: NeedsLevel> NeedsLevel for Box<T> {
    fn level(&self) -> u32 {
        T::level(self)
    }
}

/// Gives messages, oneofs and enums their levels. Each list must be complete, or it does not compile.
///
/// A field in the braces is of level 1, and needs what its contents need. One that is listed after
/// them, as `name: 2`, needs that level once it is set. An enum is `name: Type`.
#[macro_export]
macro_rules! levels {
    ($(message $type:ty { $($field:ident $(: $enum:ident)?)* } $($new:ident: $level:literal)*;)*) => {$(
        impl $crate::NeedsLevel for $type {
            fn level(&self) -> u32 {
                let Self { $($field,)* $($new,)* } = self;
                1u32 $(.max($crate::levels!(@field $field $($enum)?)))*
                    $(.max(if $crate::is_default($new) { 1 } else { $level }))*
            }
        }
    )*};
    ($(oneof $type:ty { $($level:literal: $($variant:ident)|*;)* })*) => {$(
        impl $crate::NeedsLevel for $type {
            fn level(&self) -> u32 {
                match self {
                    $($(Self::$variant(inner) => inner.level().max($level),)*)*
                }
            }
        }
    )*};
    ($(enum $type:ty { $($level:literal: $($variant:ident)|*;)* })*) => {$(
        impl $crate::NeedsLevel for $type {
            fn level(&self) -> u32 {
                match self {
                    $($(Self::$variant)|* => $level,)*
                }
            }
        }
    )*};
    (@field $field:ident) => { $field.level() };
    // Validation refuses a number that names no variant.
    (@field $field:ident $enum:ident) => { <$enum>::try_from(*$field).ok().level() };
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

// Not `i32`, which is how an enum is held.
macro_rules! scalars {
    ($($type:ty)*) => {$(
        impl NeedsLevel for $type {
            fn level(&self) -> u32 {
                1
            }
        }
    )*};
}

scalars!(bool u32 u64 i64 f64 String Bytes std::collections::BTreeMap<u64, u32>);

levels! {
    oneof operation::Kind {
        1: Get | Put | Delete | Increment | SetTtl | Txn | ScanShard | DeletePrefix | GetElements
            | PutElements | CheckFence;
        1: GrantLease | RenewLease | RevokeLease | Claim | Release | BreakLock | AwaitGrants
            | DescribeLock | ListLocks | ReadChanges;
        1: Lookup | TakeTicket | Fill | Extend | Hold | ReleaseHold | Invalidate;
        1: StartBloomBuild | AddToBloom | FinishBloomBuild | TestBloom | DeleteBloom | VouchForBloom;
        1: SetNamespace | ReadUsage | SetShare | RaiseRevision | LoadBloom | Cut;
        1: Peek | Prepare | Decide | Finish | Inquire | Forget | ListOverdue;
        2: Unit | GetMany | AwaitKeys;
    }
    oneof Test { 1: Present | Version | Value; }
    oneof Expiry { 1: TtlMs | KeepTtl | LeaseId | DeadlineUs; }
    oneof Target { 1: Key | Prefix | Tag | WholeNamespace; }
}

levels! {
    enum Consistency { 1: Linearizable | Local; }
    enum CollectionKind { 1: Unspecified | Hash | Set | List; 2: SortedSet | Stream | Bitmap | Filter; }
    enum Policy { 1: Store | Cache; }
    enum Verdict { 1: Undecided | Aborted | Success | Failure; }
    enum CutStep { 1: Unspecified | Pause | Resume | Keep | End; }
    enum MemberState { 1: Active | Leaving | Away; }
    enum Level { 1: None | Read | Write | Admin; }
}

levels! {
    message Operation { kind user_id } key_events: 2;
    message WriteId { client sequence floor expires_at_us predecessor };
    message Condition { test };
    message Fence { namespace name token };
    message GetRequest { namespace key consistency: Consistency omit_value };
    message PutRequest { namespace key value expiry condition return_previous fence } cache_info: 2;
    message DeleteRequest { namespace key condition return_previous fence };
    message IncrementRequest { namespace key delta initial_ttl_ms fence };
    message SetTtlRequest { namespace key ttl_ms condition fence deadline_us };
    message DeletePrefixRequest { namespace prefix whole_namespace };
    message ScanShardRequest {
        namespace prefix start_key limit max_bytes omit_values consistency: Consistency
    };

    message Element { name value } deadline_us: 2 splice: 2;
    message Run { space first length };
    message GetElementsRequest { namespace key names cursor limit };
    message PutElementsRequest { namespace key kind: CollectionKind elements runs fence };

    message Guard { namespace key condition };
    message RangeGuard { namespace prefix keys };
    message Pin { namespace key prefix exclusive };
    message TxnRequest { guards success failure fence range_guards };
    message CheckFenceRequest { fence };
    // It is never logged, and its caller copes with a leader that drops the last two.
    message PeekRequest { part attempt after_position wait max_bytes };
    message GetManyRequest { namespace keys };
    message AwaitKeysRequest { poller sequence bucket lines };
    message Line { namespace key name arrived_at_us seen_version is_trying };
    message UnitRequest { namespace key body only_reads is_repeat };
    message PrepareRequest { attempt primary part pins ttl_ms wait };
    message DecideRequest {
        attempt part participants deadline_us guards_hold success_room failure_room wait forget
    } replies: 2;
    message FinishRequest { attempt verdict: Verdict };
    message InquireRequest { attempt deadline_us };
    message ForgetRequest { attempt };
    message ListOverdueRequest {};

    message Terms { shared size permits owner value };
    message GrantLeaseRequest { key ttl_ms label end_on_disconnect for_one_claim };
    message RenewLeaseRequest { lease_id };
    message RevokeLeaseRequest { lease_id };
    message ClaimRequest { namespace name lease_id claim_id terms wait };
    message ReleaseRequest { lease_id claim_id };
    message BreakLockRequest { namespace name token };
    message AwaitGrantsRequest { lease_id after_revision };
    message DescribeLockRequest { namespace name wait_while_token };
    message ListLocksRequest { namespace prefix start_name limit };
    message Filter { namespace key prefix };
    message ReadChangesRequest { filters after_position for_near_cache };

    message NewEntry { value not_found ttl_ms stale_ms };
    message LookupRequest { namespace key wait_while_loading };
    message TakeTicketRequest { namespace key ttl_ms tags replace_version };
    message FillRequest { namespace key ticket entry };
    message ExtendRequest { namespace key id ttl_ms };
    message HoldRequest { namespace key ttl_ms tags repeat_after_ms };
    message ReleaseHoldRequest { namespace key hold entry repeat_after_ms };
    message InvalidateRequest { namespace target repeat_after_ms };

    message StartBloomBuildRequest { namespace name capacity error_rate needs_vouching };
    message AddToBloomRequest { namespace name items build initial_capacity initial_error_rate };
    message FinishBloomBuildRequest { namespace name build };
    message VouchForBloomRequest { namespace name ttl_ms };
    message TestBloomRequest { namespace name items };
    message DeleteBloomRequest { namespace name };
    message BloomPage { number bits };
    message LoadBloomRequest { namespace name build items pages };

    message NamespaceSettings { policy: Policy max_bytes };
    message SetNamespaceRequest { namespace settings version };
    message ReadUsageRequest { only_with_settings };
    message SetShareRequest { namespace version share_bytes denied_asks };
    message RaiseRevisionRequest { revision };
    message CutRequest { cut step: CutStep pause_ms };

    // What edits of the map and the users hold.
    message Member { node_id address zone weight state: MemberState };
    message ChangeRequest { add remove_node_ids weights replication rebuild_after_ms dry_run };
    message Right { namespaces level: Level };
    message User { name rights password_hash } default_namespace: 2;
}

#[test]
fn a_new_field_is_refused_at_the_old_level_however_deep_it_lies() {
    let nest = |put: PutRequest| {
        let part = Some(TxnRequest { failure: vec![put.into()], ..Default::default() });
        Operation::from(PrepareRequest { part, ..Default::default() })
    };
    assert_eq!(nest(PutRequest::default()).check_level(1), Ok(()));
    let new = nest(PutRequest { cache_info: Some(Default::default()), ..Default::default() });
    assert_eq!(new.check_level(2), Ok(()));
    let refusal = new.check_level(1).unwrap_err();
    assert!(refusal.code().is_final() && refusal.message.contains("finish the upgrade first"));
}
