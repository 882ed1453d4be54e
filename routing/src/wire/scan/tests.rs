//! Paging over model shards.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::ready;

use bytes::Bytes;
use futures_util::FutureExt;
use ringkeep_proto::limits::{MAX_PAGE_BYTES, MAX_PAGE_ITEMS, MAX_VALUE_BYTES};
use ringkeep_proto::slot::shard_of;
use ringkeep_proto::v1::*;

use super::merge::page;

const CLUSTER: u64 = 9;

struct Cluster {
    shards: u32,
    /// `None` is an expired key, which a shard examines and does not return.
    keys: BTreeMap<Bytes, Option<Bytes>>,
    max_examined: usize,
    fetched: Cell<usize>,
    asked: Cell<usize>,
}

fn bytes_of(item: &Item) -> usize {
    item.key.len() + item.record.as_ref().unwrap().value.len()
}

fn request(prefix: &'static str, limit: u32) -> ScanRequest {
    ScanRequest { prefix: prefix.into(), limit, ..Default::default() }
}

impl Cluster {
    fn new(shards: u32, keys: impl Iterator<Item = (String, Option<Bytes>)>) -> Self {
        let keys = keys.map(|(key, value)| (key.into(), value)).collect();
        Self { shards, keys, max_examined: usize::MAX, fetched: 0.into(), asked: 0.into() }
    }

    fn numbered(prefix: &str, count: usize) -> Self {
        Self::new(16, (0..count).map(|n| (format!("{prefix}{n}"), Some(Bytes::new()))))
    }

    fn part(&self, shard: u32, part: ScanShardRequest) -> ScanShardResponse {
        Operation::from(part.clone()).validate().unwrap();
        self.asked.set(self.asked.get() + 1);
        let keys = (self.keys.range(part.start_key..)).filter(|(key, _)| {
            key.starts_with(&part.prefix) && shard_of(key, self.shards) == shard
        });
        let (mut items, mut bytes) = (Vec::new(), 0);
        for (examined, (key, value)) in keys.enumerate() {
            let record = value.clone().map(|value| Record { value, ..Default::default() });
            let item = record.is_some().then(|| Item { key: key.clone(), record });
            bytes += item.as_ref().map_or(0, bytes_of);
            if items.len() == part.limit as usize
                || bytes > part.max_bytes as usize
                || examined == self.max_examined
            {
                return ScanShardResponse { items, next_key: Some(key.clone()) };
            }
            self.fetched.set(self.fetched.get() + 1);
            items.extend(item);
        }
        ScanShardResponse { items, next_key: None }
    }

    fn page(&self, cluster_id: u64, request: ScanRequest) -> Result<ScanResponse, Error> {
        let ask = |shard, part| ready(Ok(self.part(shard, part)));
        page(cluster_id, self.shards, request, ask).now_or_never().unwrap()
    }

    /// Checks a whole scan, and returns how many pages it took.
    fn check(&self, mut request: ScanRequest) -> usize {
        let mut found = Vec::new();
        for pages in 1..=self.keys.len() + 1 {
            let page = self.page(CLUSTER, request.clone()).unwrap();
            assert!(page.items.len() <= request.limit as usize);
            assert!(page.items.iter().map(bytes_of).sum::<usize>() <= MAX_PAGE_BYTES as usize);
            found.extend(page.items.into_iter().map(|item| item.key));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                let live = self.keys.iter().filter(|(_, value)| value.is_some());
                let expected = live.map(|(key, _)| key).filter(|k| k.starts_with(&request.prefix));
                assert_eq!(found, expected.cloned().collect::<Vec<_>>());
                return pages;
            }
        }
        panic!("the scan does not end");
    }
}

#[test]
fn every_key_comes_once_and_in_order() {
    let zeros = Bytes::from(vec![0; MAX_VALUE_BYTES]);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (shards, largest) = (rng.u32(1..40), [10, 1 << 20, MAX_VALUE_BYTES][rng.usize(..3)]);
        let keys = (0..rng.usize(..120)).map(|_| {
            let start = ["", "a", "a{x}", "ab", "b"][rng.usize(..5)];
            let end: String = (0..rng.usize(..3)).map(|_| rng.alphanumeric()).collect();
            let value = (rng.u8(..4) > 0).then(|| zeros.slice(..rng.usize(..=largest)));
            (format!("{start}{end}"), value)
        });
        let mut cluster = Cluster::new(shards, keys);
        cluster.max_examined = [1, 3, usize::MAX][rng.usize(..3)];
        let limit = [1, 2, 17, MAX_PAGE_ITEMS][rng.usize(..4)];
        cluster.check(request(["", "a", "a{x}", "c"][rng.usize(..4)], limit));
    }
}

#[test]
fn pages_are_full_and_little_is_fetched_twice() {
    let cluster = Cluster::numbered("key", 10_000);
    assert!(cluster.check(request("key", 1_000)) <= 11);
    assert!(cluster.fetched.get() < 22_000, "{}", cluster.fetched.get());
}

#[test]
fn a_prefix_with_a_hash_tag_asks_one_shard() {
    let cluster = Cluster::numbered("{tag}", 100);
    assert_eq!(cluster.check(request("{tag}", 50)), 2);
    assert_eq!(cluster.asked.get(), 2);
}

#[test]
fn a_token_serves_only_its_own_scan() {
    let cluster = Cluster::numbered("key", 10);
    let page_token = cluster.page(CLUSTER, request("key", 1)).unwrap().next_page_token;
    assert_eq!(page_token, b"\x01\x09\x09\0\0\0\0\0\0\0\x12\x07default\x1a\x03key\x22\x04key1"[..]);
    let next = ScanRequest { page_token: page_token.clone(), ..request("key", 1) };
    let named = ScanRequest { namespace: "default".into(), ..next.clone() };
    assert_eq!(cluster.page(CLUSTER, named).unwrap().items[0].key, "key1");

    let refusal = |id, request| cluster.page(id, request).unwrap_err().message;
    assert!(refusal(CLUSTER + 1, next.clone()).contains("another cluster"));
    let elsewhere = ScanRequest { namespace: "other".into(), ..next.clone() };
    assert!(refusal(CLUSTER, elsewhere).contains("another namespace"));
    assert!(
        refusal(CLUSTER, ScanRequest { prefix: "k".into(), ..next.clone() }).contains("prefix")
    );
    for length in 1..page_token.len() {
        let cut = ScanRequest { page_token: page_token.slice(..length), ..next.clone() };
        assert!(refusal(CLUSTER, cut).contains("damaged"));
    }
}

#[test]
fn bad_requests_and_stuck_shards_are_errors() {
    let error = Cluster::numbered("", 1).page(CLUSTER, request("", u32::MAX)).unwrap_err();
    assert_eq!(error.code(), ErrorCode::LimitExceeded);
    let stuck = Cluster { max_examined: 0, ..Cluster::numbered("key", 5) };
    let page_token = stuck.page(CLUSTER, request("key", 1)).unwrap().next_page_token;
    assert!(stuck.page(CLUSTER, ScanRequest { page_token, ..request("key", 1) }).is_err());
}
