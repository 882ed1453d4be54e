//! Random operations whose history can be checked.
//!
//! Keys come in families that share a hash tag. No operation leaves its family, so each family is
//! checked by itself. Every value is a number that no other put writes, and all can be incremented.

use bytes::Bytes;
use fastrand::Rng;
use ringkeep_proto::v1::{condition::Test, outcome::Kind, put_request::Expiry, *};

pub const FAMILY_KEYS: usize = 3;

/// A key's family, which is also its prefix, and its place in that family.
pub fn split_key(key: &Bytes) -> (Bytes, usize) {
    let last = key.len() - 1;
    (key.slice(..last), usize::from(key[last] - b'a'))
}

pub fn key(family: usize, place: usize) -> Bytes {
    format!("{{f{family}}}{}", char::from(b'a' + place as u8)).into()
}

pub struct Workload {
    rng: Rng,
    namespace: String,
    families: usize,
    prefixes: bool,
    /// The last key whose record was seen, to aim conditions at.
    last_seen: Option<(Bytes, Record)>,
}

impl Workload {
    pub fn new(seed: u64, keys: usize) -> Self {
        let (rng, families) = (Rng::with_seed(seed), keys.div_ceil(FAMILY_KEYS));
        Self { rng, namespace: String::new(), families, prefixes: false, last_seen: None }
    }

    pub fn in_namespace(self, name: impl Into<String>) -> Self {
        Self { namespace: name.into(), ..self }
    }

    /// Adds scans and prefix deletes, which only a router can send.
    pub fn with_prefixes(self) -> Self {
        Self { prefixes: true, ..self }
    }

    pub fn next_operation(&mut self) -> Operation {
        if let Some((key, record)) = self.last_seen.take().filter(|_| self.rng.u8(..4) == 0) {
            let test = if self.rng.bool() {
                Test::Version(record.version)
            } else {
                Test::Value(record.value)
            };
            return self.put(key, Some(Condition { test: Some(test) }));
        }
        let (family, namespace) = (self.rng.usize(..self.families), self.namespace.clone());
        let (prefix, _) = split_key(&key(family, 0));
        match self.rng.u8(..100) {
            0..8 => {
                let guard = Guard {
                    namespace,
                    key: self.any_key(family),
                    condition: Some(self.presence()),
                };
                let success = (0..self.rng.u8(1..4)).map(|_| self.single(family)).collect();
                TxnRequest {
                    guards: vec![guard],
                    success,
                    failure: vec![self.single(family)],
                    fence: None,
                    ..Default::default()
                }
                .into()
            }
            8..13 => {
                let consistency = Consistency::Local.into();
                GetRequest { namespace, key: self.any_key(family), consistency, omit_value: false }
                    .into()
            }
            13..18 if self.prefixes => ScanShardRequest {
                namespace,
                prefix,
                limit: 10,
                max_bytes: 1 << 20,
                ..Default::default()
            }
            .into(),
            18..20 if self.prefixes => {
                DeletePrefixRequest { namespace, prefix, whole_namespace: false }.into()
            }
            _ => self.single(family),
        }
    }

    /// Lets later conditions name a version or value that was really there.
    pub fn observe(&mut self, operation: &Operation, outcome: &Outcome) {
        if let (Some((_, key)), Some(Kind::Get(get))) = (operation.key(), &outcome.kind)
            && operation.read_consistency() == Some(Consistency::Linearizable)
        {
            self.last_seen = get.record.clone().map(|record| (key.clone(), record));
        }
    }

    /// A read of every key, which shows a lost write that nothing else has looked at.
    pub fn final_reads(&self) -> Vec<Operation> {
        let keys =
            (0..self.families).flat_map(|f| (0..FAMILY_KEYS).map(move |place| key(f, place)));
        keys.map(|key| self.get(key)).collect()
    }

    /// A put and a get of one key that is `wanted`, if there is any.
    pub fn write_and_read(&mut self, wanted: impl Fn(&[u8]) -> bool) -> Option<[Operation; 2]> {
        let key = (0..self.families).map(|family| key(family, 0)).find(|key| wanted(key))?;
        Some([self.put(key.clone(), None), self.get(key)])
    }

    fn single(&mut self, family: usize) -> Operation {
        let (namespace, key) = (self.namespace.clone(), self.any_key(family));
        match self.rng.u8(..100) {
            0..25 => {
                let condition = (self.rng.u8(..4) == 0).then(|| self.presence());
                self.put(key, condition)
            }
            25..50 => {
                let (delta, initial_ttl_ms) = (self.rng.i64(1..1_000), self.ttl_ms());
                IncrementRequest { namespace, key, delta, initial_ttl_ms, fence: None }.into()
            }
            50..55 => DeleteRequest {
                namespace,
                key,
                condition: None,
                return_previous: self.rng.bool(),
                fence: None,
            }
            .into(),
            55..60 => SetTtlRequest {
                namespace,
                key,
                ttl_ms: self.ttl_ms(),
                condition: None,
                fence: None,
                ..Default::default()
            }
            .into(),
            _ => self.get(key),
        }
    }

    fn get(&self, key: Bytes) -> Operation {
        GetRequest { namespace: self.namespace.clone(), key, ..Default::default() }.into()
    }

    fn put(&mut self, key: Bytes, condition: Option<Condition>) -> Operation {
        let keep = (self.rng.u8(..5) == 0).then_some(Expiry::KeepTtl(true));
        PutRequest {
            cache_info: None,
            namespace: self.namespace.clone(),
            key,
            value: self.rng.u64(..1 << 60).to_string().into(),
            expiry: self.ttl_ms().map(Expiry::TtlMs).or(keep),
            condition,
            return_previous: self.rng.bool(),
            fence: None,
        }
        .into()
    }

    fn any_key(&mut self, family: usize) -> Bytes {
        key(family, self.rng.usize(..FAMILY_KEYS))
    }

    fn presence(&mut self) -> Condition {
        Condition { test: Some(Test::Present(self.rng.bool())) }
    }

    fn ttl_ms(&mut self) -> Option<u64> {
        let longest_ms = if self.rng.bool() { 300 } else { 4_000 };
        (self.rng.u8(..3) == 0).then(|| self.rng.u64(1..longest_ms))
    }
}
