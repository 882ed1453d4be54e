//! Valid random commands over so few keys, clients and milliseconds that they keep colliding.

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::FEATURE_LEVEL;
use ringkeep_proto::v1::{condition::Test, invalidate_request::Target, put_request::Expiry, *};

use crate::{Command, Limits, Write};

pub const LIMITS: Limits = Limits {
    retry_entries: 12,
    retry_bytes: 150,
    tombstones: 2,
    eager_delete_keys: 1,
    history_bytes: 600,
    lock_waiters: 3,
    ..Limits::STANDARD
};
const CLIENTS: usize = 3;

pub struct Workload {
    pub rng: Rng,
    clock_us: u64,
    /// Commands until then are of level 1.
    upgrade_at_us: u64,
    /// Each client's latest id.
    ids: [WriteId; CLIENTS],
    sent: Vec<Write>,
    /// Versions that were handed out, for conditions to name.
    pub versions: Vec<u64>,
    has_locks: bool,
    has_caches: bool,
    /// Tickets, holds and builds.
    grants: Vec<u64>,
    lease_ids: Vec<u64>,
    tokens: Vec<u64>,
}

fn recent(rng: &mut Rng, all: &[u64]) -> u64 {
    all[rng.usize(all.len().saturating_sub(3)..all.len())]
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        let ids = std::array::from_fn(|i| WriteId { client: i as u64 + 1, ..Default::default() });
        Self {
            rng: Rng::with_seed(seed),
            clock_us: 5_000,
            upgrade_at_us: seed % 4 * 20_000,
            ids,
            sent: vec![],
            versions: vec![0],
            has_locks: false,
            has_caches: false,
            grants: vec![1],
            lease_ids: vec![1],
            tokens: vec![1],
        }
    }

    /// Mixes [`Self::coordination`] into the commands.
    pub fn with_locks(&mut self) -> &mut Self {
        self.has_locks = true;
        self
    }

    /// Mixes [`Self::caching`] into the commands.
    pub fn with_caches(&mut self) -> &mut Self {
        self.has_caches = true;
        self
    }

    /// A write about cache entries, filters or budgets.
    fn caching(&mut self) -> Operation {
        let (namespace, key, id) =
            (String::new(), self.key(1..2), recent(&mut self.rng, &self.grants));
        let tags: Vec<Bytes> =
            (0..self.rng.u8(..3)).map(|_| self.pick(&["t", "u"]).into()).collect();
        let (ttl_ms, repeat_after_ms, name) = (100, self.pick(&[0, 0, 3]), Bytes::new());
        let entry = Some(match self.rng.u8(..4) {
            0 => NewEntry { not_found: true, ttl_ms, ..Default::default() },
            _ => NewEntry { value: self.value(), not_found: false, ttl_ms, stale_ms: 1 },
        });
        let settings =
            Some(NamespaceSettings { policy: self.rng.i32(0..2), max_bytes: self.pick(&[0, 9]) });
        let target = Some(self.pick(&[Target::Tag as fn(_) -> _, Target::Prefix, Target::Key])(
            Bytes::from("t"),
        ));
        match self.rng.u8(..32) {
            0..8 => TakeTicketRequest { namespace, key, ttl_ms, tags, replace_version: 0 }.into(),
            8..18 => FillRequest { namespace, key, ticket: id, entry }.into(),
            18 => ExtendRequest { namespace, key, id, ttl_ms }.into(),
            19..21 => HoldRequest { namespace, key, ttl_ms, tags, repeat_after_ms }.into(),
            21..24 => {
                ReleaseHoldRequest { namespace, key, hold: id, entry, repeat_after_ms }.into()
            }
            24..26 => InvalidateRequest { namespace, target, repeat_after_ms }.into(),
            26 => StartBloomBuildRequest {
                namespace,
                name,
                capacity: 9,
                error_rate: 0.1,
                needs_vouching: false,
            }
            .into(),
            27..29 => AddToBloomRequest {
                namespace,
                name,
                items: vec![key],
                build: 0,
                ..Default::default()
            }
            .into(),
            29 => FinishBloomBuildRequest { namespace, name, build: id }.into(),
            30 => SetNamespaceRequest { namespace, settings, version: 0 }.into(),
            _ => DeleteBloomRequest { namespace, name }.into(),
        }
    }

    pub fn observe(&mut self, outcome: &Outcome) {
        match &outcome.kind {
            Some(outcome::Kind::TakeTicket(taken)) if taken.ticket != 0 => {
                self.grants.push(taken.ticket)
            }
            Some(outcome::Kind::Hold(held)) => self.grants.push(held.hold),
            Some(outcome::Kind::StartBloomBuild(started)) => self.grants.push(started.build),
            Some(outcome::Kind::GrantLease(granted)) => self.lease_ids.push(granted.lease_id),
            Some(outcome::Kind::Claim(claim)) if claim.token != 0 => self.tokens.push(claim.token),
            _ => {}
        }
    }

    /// A write about leases or locks.
    pub fn coordination(&mut self) -> Operation {
        let (lease_id, token) =
            (recent(&mut self.rng, &self.lease_ids), recent(&mut self.rng, &self.tokens));
        let (namespace, name) = (String::new(), Bytes::from(self.pick(&["a", "a", "b", "pool"])));
        let (claim_id, key, value) = (self.rng.u64(1..5), self.key(0..3), self.value());
        let size = if name == "pool" { self.pick(&[3, 3, 3, 0]) } else { 0 };
        let terms = match size {
            0 => Terms {
                shared: self.rng.bool(),
                owner: self.pick(&["", "me"]).into(),
                ..Default::default()
            },
            _ => Terms { size, permits: self.rng.u32(..=size), ..Default::default() },
        };
        let put = PutRequest { key, value, ..Default::default() };
        match self.rng.u8(..32) {
            0..2 => GrantLeaseRequest { ttl_ms: 100, ..Default::default() }.into(),
            2 => RevokeLeaseRequest { lease_id }.into(),
            3..5 => RenewLeaseRequest { lease_id }.into(),
            5 => BreakLockRequest { namespace, name, token: 0 }.into(),
            6..9 => PutRequest { expiry: Some(Expiry::LeaseId(lease_id)), ..put }.into(),
            9 => PutRequest { fence: Some(Fence { namespace, name, token }.into()), ..put }.into(),
            10..19 => ReleaseRequest { lease_id, claim_id }.into(),
            _ => {
                let (terms, wait) = (Some(terms), self.rng.u8(..5) > 0);
                ClaimRequest { namespace, name, lease_id, claim_id, terms, wait }.into()
            }
        }
    }

    pub fn filter(&mut self) -> Filter {
        Filter { namespace: self.namespace(), key: self.key(0..3), prefix: self.rng.bool() }
    }

    pub fn command(&mut self) -> Command {
        self.clock_us += self.pick(&[0, 1, 500, 1_000]);
        if self.has_caches && self.rng.u8(..20) == 0 {
            self.clock_us += 60_000;
        }
        let writes = (0..self.rng.usize(..5)).map(|_| self.write()).collect();
        Command {
            // A new leader's clock may be behind.
            time_us: self.clock_us - self.pick(&[0, 0, 0, 2_000]),
            writes,
            limits: Some(LIMITS),
            sweep_keys: self.pick(&[0, 0, 0, 0, 0, 1, 2]),
            feature_level: if self.clock_us > self.upgrade_at_us { FEATURE_LEVEL } else { 0 },
            ..Default::default()
        }
    }

    fn write(&mut self) -> Write {
        if !self.sent.is_empty() && self.rng.u8(..4) == 0 {
            return self.sent[self.rng.usize(self.sent.len().saturating_sub(20)..self.sent.len())]
                .clone();
        }
        let life_us = self.pick(&[0, 1_000, 5_000, 5_000, 20_000, 20_000, 20_000, 90_000_000]);
        let id = &mut self.ids[self.rng.usize(..CLIENTS)];
        id.predecessor = if self.rng.u8(..4) == 0 { id.sequence } else { 0 };
        id.sequence += 1;
        id.floor = id.floor.max(id.sequence.saturating_sub(self.rng.u64(..12)));
        id.expires_at_us = self.clock_us + life_us;
        let id = Some(*id);
        let is_caching = self.has_caches && self.rng.bool();
        let operation: Operation = match self.rng.u8(..16) {
            _ if is_caching => self.caching(),
            0 => {
                let (namespace, prefix) = (self.namespace(), self.key(0..2));
                DeletePrefixRequest { namespace, prefix, whole_namespace: true }.into()
            }
            1..=4 => TxnRequest {
                guards: (0..self.rng.usize(..3)).map(|_| self.guard()).collect(),
                success: (0..self.rng.usize(..10)).map(|_| self.single()).collect(),
                failure: (0..self.rng.usize(..4)).map(|_| self.single()).collect(),
                fence: None,
                ..Default::default()
            }
            .into(),
            5..=11 if self.has_locks => self.coordination(),
            _ => self.single(),
        };
        operation.validate().unwrap();
        self.sent.push(Write { id, operation: Some(operation), unit: None });
        self.sent.last().unwrap().clone()
    }

    pub fn get(&mut self) -> GetRequest {
        let (namespace, key) = (self.namespace(), self.key(0..3));
        GetRequest { namespace, key, omit_value: self.rng.bool(), consistency: 0 }
    }

    pub fn scan(&mut self) -> ScanShardRequest {
        ScanShardRequest {
            namespace: self.namespace(),
            prefix: self.key(0..2),
            start_key: self.key(0..2),
            limit: self.rng.u32(1..5),
            // The largest item fits.
            max_bytes: self.rng.u32(22..60),
            omit_values: self.rng.bool(),
            consistency: 0,
        }
    }

    fn single(&mut self) -> Operation {
        let Guard { namespace, key, condition } = self.guard();
        let condition = condition.filter(|_| self.rng.u8(..3) == 0);
        let ttl_ms = self.pick(&[None, None, Some(1), Some(3), Some(40)]);
        let return_previous = self.rng.bool();
        match self.rng.u8(..9) {
            0 => self.get().into(),
            1 => DeleteRequest { namespace, key, condition, return_previous, fence: None }.into(),
            2 => SetTtlRequest {
                namespace,
                key,
                ttl_ms,
                condition,
                fence: None,
                ..Default::default()
            }
            .into(),
            3 | 4 => {
                let delta = self.pick(&[0, 1, -1, i64::MAX, i64::MIN]);
                IncrementRequest { namespace, key, delta, initial_ttl_ms: ttl_ms, fence: None }
                    .into()
            }
            _ => {
                let keep = self.pick(&[None, Some(false), Some(true)]).map(Expiry::KeepTtl);
                let (value, expiry) = (self.value(), ttl_ms.map(Expiry::TtlMs).or(keep));
                PutRequest {
                    namespace,
                    key,
                    value,
                    expiry,
                    condition,
                    return_previous,
                    ..Default::default()
                }
                .into()
            }
        }
    }

    fn guard(&mut self) -> Guard {
        let recent = self.versions.len().saturating_sub(8)..self.versions.len();
        let test = match self.rng.u8(..4) {
            0 => Test::Present(self.rng.bool()),
            1 => Test::Version(0),
            2 => Test::Version(self.versions[self.rng.usize(recent)]),
            _ => Test::Value(self.value()),
        };
        let condition = Some(Condition { test: Some(test) });
        Guard { namespace: self.namespace(), key: self.key(0..3), condition }
    }

    fn namespace(&mut self) -> String {
        self.pick(&["", "", "default", "defaulta"]).into()
    }

    /// With the bytes that end a namespace and a range.
    fn key(&mut self, len: std::ops::Range<usize>) -> Bytes {
        (0..self.rng.usize(len)).map(|_| self.pick(&[0, b'a', 0xFF])).collect()
    }

    fn value(&mut self) -> Bytes {
        self.pick(&["", "0", "1", "-1", "+1", "01", "-0", "9223372036854775807"]).into()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}
