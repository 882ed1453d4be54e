//! Writes on a disk that is short of room, and sweeps that give room back.

use std::cell::Cell;
use std::collections::BTreeSet;

use bytes::Bytes;
use ringkeep_proto::v1::*;

use super::{Map, Replica, latest};
use crate::format::layout::{BLOOM_PAGES, COPIES, DEAD_COLLECTIONS, ELEMENTS};
use crate::{Command, Evictor, Fault, Growth, Pairs, Shortage, Table};

fn put(namespace: &str, key: &str, bytes: usize) -> PutRequest {
    let (key, value) = (key.to_owned().into(), vec![7; bytes].into());
    PutRequest { namespace: namespace.into(), key, value, ..Default::default() }
}

fn members(key: &str, numbers: std::ops::Range<u32>, are_added: bool) -> PutElementsRequest {
    let member = |n: u32| Element::new(n.to_string().into(), are_added.then(Bytes::new));
    let (key, elements) = (key.to_owned().into(), numbers.map(member).collect());
    PutElementsRequest { key, kind: CollectionKind::Set.into(), elements, ..Default::default() }
}

fn short(for_stores: Growth, for_caches: Growth) -> Command {
    let (for_stores, for_caches) = (for_stores.into(), for_caches.into());
    Command {
        shortage: Some(Shortage { address: "n2:1".into(), for_stores, for_caches }),
        ..latest()
    }
}

#[test]
fn a_full_disk_refuses_only_what_adds_data_and_never_a_write_that_was_applied() {
    let (mut replica, full) = (Replica::default(), short(Growth::Refused, Growth::Allowed));
    replica.write(&latest(), members("set", 0..3, true));
    let applied = replica.write(&latest(), put("", "a", 9));
    assert_eq!(replica.repeat(&full, put("", "a", 9)), applied);

    let part = Some(TxnRequest { success: vec![put("", "b", 1).into()], ..Default::default() });
    let (items, initial_error_rate) = (vec!["x".into()], 0.1);
    for growing in [
        Operation::from(put("", "a", 10)),
        put("", "b", 0).into(),
        members("set", 3..4, true).into(),
        PrepareRequest { attempt: 1, part, ..Default::default() }.into(),
        AddToBloomRequest { items, initial_capacity: 9, initial_error_rate, ..Default::default() }
            .into(),
    ] {
        let refusal = replica.write(&full, growing.clone()).error().cloned().unwrap();
        assert_eq!(refusal.code(), ErrorCode::NamespaceFull);
        assert!(refusal.message.contains("the disk of n2:1 is full"));
        assert_eq!(replica.repeat(&latest(), growing).error().unwrap().code(), refusal.code());
    }
    for harmless in [
        Operation::from(put("", "a", 9)),
        put("cache", "b", 99).into(),
        members("set", 0..1, false).into(),
        SetTtlRequest { key: "a".into(), ttl_ms: Some(5), ..Default::default() }.into(),
        DeleteRequest { key: "a".into(), ..Default::default() }.into(),
        GrantLeaseRequest { ttl_ms: 100, ..Default::default() }.into(),
    ] {
        assert_eq!(replica.write(&full, harmless).error(), None);
    }

    let delayed = replica.write(&short(Growth::Delayed, Growth::Delayed), put("cache", "c", 1));
    assert_eq!(delayed.error().unwrap().code(), ErrorCode::Busy);
    assert_eq!(replica.repeat(&latest(), put("cache", "c", 1)).error(), None);
}

#[test]
fn caches_without_a_budget_come_down_to_what_the_disk_allows_and_stores_stay() {
    let (mut replica, mut evictor) = (Replica::default(), Evictor::default());
    for (namespace, number) in (0..50).flat_map(|n| [("", n), ("cache", n), ("app.cache", n)]) {
        replica.write(&latest(), put(namespace, &format!("{number:02}"), 8));
    }
    assert!(evictor.choose(&replica.shard, &replica.table, None).unwrap().is_empty());
    for _ in 0..10 {
        let evictions = evictor.choose(&replica.shard, &replica.table, Some(200)).unwrap();
        replica.apply(&Command { evictions, cache_limit_bytes: Some(200), ..latest() });
    }
    let keys =
        ["default", "cache", "app.cache"].map(|name| replica.shard.summary.size_of(name).keys);
    assert_eq!(keys, [50, 20, 20]);
}

/// Like an engine, it keeps deleted keys, and a range walks over them.
struct Tombstones<'a> {
    map: &'a mut Map,
    deleted: BTreeSet<Bytes>,
    walked: Cell<usize>,
}

impl Table for Tombstones<'_> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        Table::get(self.map, key)
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Result<Pairs<'_>, Fault> {
        let first = Table::range(self.map, from, to)?.next().transpose()?;
        let end = first.as_ref().map_or(to, |(key, _)| key);
        let passed =
            self.deleted.range(Bytes::copy_from_slice(from)..).take_while(|key| *key < end);
        self.walked.set(self.walked.get() + passed.count());
        Table::range(self.map, from, to)
    }

    fn put(&mut self, key: Bytes, value: Bytes) {
        self.map.insert(key, value);
    }

    fn delete(&mut self, key: Bytes) {
        self.map.remove(&key);
        self.deleted.insert(key);
    }
}

#[test]
fn no_sweep_walks_over_what_it_has_deleted() {
    let mut replica = Replica::default();
    let cut = |step: CutStep| CutRequest { cut: 1, step: step.into(), pause_ms: 9 };
    // A small one is packed, and has no elements to sweep.
    let small =
        (0..5_000).map(|n| members(&n.to_string(), 0..if n < 20 { 600 } else { 1 }, true).into());
    let small = small.collect();
    let filter = |number| AddToBloomRequest {
        items: (0..1_000).map(|item| format!("{number} {item}").into()).collect(),
        initial_capacity: 10_000_000,
        initial_error_rate: 0.01,
        ..Default::default()
    };
    for operation in [
        Operation::from(members("large", 0..20_000, true)),
        TxnRequest { success: small, ..Default::default() }.into(),
        filter(1).into(),
        filter(2).into(),
        cut(CutStep::Pause).into(),
        cut(CutStep::Resume).into(),
        members("large", 20_000..30_000, true).into(),
        cut(CutStep::End).into(),
        DeleteBloomRequest::default().into(),
        DeletePrefixRequest { whole_namespace: true, ..Default::default() }.into(),
    ] {
        assert_eq!(replica.write(&latest(), operation).error(), None);
    }

    let (deleted, walked) = Default::default();
    let mut table = Tombstones { map: &mut replica.table, deleted, walked };
    while replica.shard.has_bulk_to_sweep() {
        let sweep = Command { sweep_keys: 500, ..latest() };
        replica.shard.apply(&mut table, &sweep, &mut Vec::new()).unwrap();
    }
    assert_eq!(table.walked.get(), 0);
    assert!(table.deleted.len() > 50_000);
    for kind in [ELEMENTS, DEAD_COLLECTIONS, COPIES, BLOOM_PAGES] {
        assert_eq!(replica.tagged(kind).count(), 0, "keys of kind {kind} are left");
    }
}

#[test]
fn a_set_that_has_shrunk_leaves_its_removed_members_behind() {
    let mut replica = Replica::default();
    let id = |replica: &Replica| replica.records().next().unwrap().1.header.unwrap().id;
    replica.write(&latest(), members("set", 0..20_000, true));
    let first_id = id(&replica);
    // Both removals are one step, so the move must take the first into account.
    let halves = [100..9_000, 9_000..20_000].map(|half| members("set", half, false).into());
    replica.write(&latest(), TxnRequest { success: halves.into(), ..Default::default() });
    assert_ne!(id(&replica), first_id);

    while replica.shard.has_bulk_to_sweep() {
        replica.apply(&Command { sweep_keys: 500, ..latest() });
    }
    let page = GetElementsRequest { key: "set".into(), limit: 1_000, ..Default::default() };
    let page = replica.shard.read(&replica.table, &page.into(), 0).unwrap().outcome;
    let names = GetElementsResponse::try_from(page).unwrap().elements.into_iter().map(|e| e.name);
    let kept = members("set", 0..100, true).elements.into_iter().map(|e| e.name);
    assert_eq!(BTreeSet::from_iter(names), BTreeSet::from_iter(kept));
    assert_eq!(replica.tagged(ELEMENTS).count(), 100);
}
