//! Makes one page, in byte order, from the shards' sorted parts.
//!
//! A part covers the keys up to its `next_key`. Below the smallest of those, every shard has had
//! its say, so that is how far a page may go. What lies beyond is fetched again for the next page.

use bytes::Bytes;
use futures_util::future::try_join_all;
use ringkeep_proto::limits::{DEFAULT_PAGE_ITEMS, MAX_PAGE_BYTES};
use ringkeep_proto::slot::shards_of_prefix;
use ringkeep_proto::v1::{
    Error, ErrorCode, Item, Operation, ScanRequest, ScanResponse, ScanShardRequest,
    ScanShardResponse,
};

use super::token;

/// Added to a shard's share of items, since chance skews small shares the most.
const EXTRA_ITEMS: u32 = 4;

/// The next page of `request`. `ask` fetches one shard's part.
pub(super) async fn page<Part: Future<Output = Result<ScanShardResponse, Error>>>(
    cluster_id: u64,
    shard_count: u32,
    request: ScanRequest,
    ask: impl Fn(u32, ScanShardRequest) -> Part,
) -> Result<ScanResponse, Error> {
    let whole = ScanShardRequest {
        namespace: request.namespace.clone(),
        prefix: request.prefix.clone(),
        start_key: token::start_key(cluster_id, &request)?,
        limit: if request.limit == 0 { DEFAULT_PAGE_ITEMS } else { request.limit },
        max_bytes: MAX_PAGE_BYTES,
        omit_values: request.omit_values,
        consistency: request.consistency,
    };
    Operation::from(whole.clone()).validate()?;

    let shards = shards_of_prefix(&request.prefix, shard_count);
    let twice_the_share = |all: u32| (2 * all).div_ceil(shards.len().max(1) as u32);
    let share = ScanShardRequest {
        limit: (twice_the_share(whole.limit) + EXTRA_ITEMS).min(whole.limit),
        max_bytes: twice_the_share(MAX_PAGE_BYTES).min(MAX_PAGE_BYTES),
        ..whole.clone()
    };
    let mut parts = try_join_all(shards.clone().map(|shard| ask(shard, share.clone()))).await?;

    if let Some((index, bound)) = bound(&parts)
        && parts.iter().flat_map(|part| &part.items).all(|item| item.key >= bound)
    {
        // The very next item is larger than a share. One is enough: the item after it is probably
        // on another shard.
        let one = ScanShardRequest { start_key: bound, limit: 1, ..whole.clone() };
        parts[index] = ask(shards.start + index as u32, one).await?;
    }

    let (items, next_key) = merge(parts, whole.limit as usize);
    if next_key.as_ref().is_some_and(|next| *next <= whole.start_key) {
        let message = "a shard's scan made no progress; check that the releases agree";
        return Err(Error::new(ErrorCode::Unavailable, message));
    }
    let token = next_key.map(|next_key| token::encode(cluster_id, &request, next_key));
    Ok(ScanResponse { items, next_page_token: token.unwrap_or_default() })
}

/// The smallest `next_key`, and whose it is.
fn bound(parts: &[ScanShardResponse]) -> Option<(usize, Bytes)> {
    let bounds = parts.iter().enumerate().filter_map(|(i, p)| Some((i, p.next_key.as_ref()?)));
    bounds.min_by_key(|&(_, key)| key).map(|(index, key)| (index, key.clone()))
}

/// The page's items, and the first key that the next page must consider.
fn merge(parts: Vec<ScanShardResponse>, limit: usize) -> (Vec<Item>, Option<Bytes>) {
    let bound = bound(&parts).map(|(_, key)| key);
    let mut items: Vec<_> = parts.into_iter().flat_map(|part| part.items).collect();
    items.retain(|item| bound.as_ref().is_none_or(|bound| item.key < *bound));
    items.sort_by(|a, b| a.key.cmp(&b.key));

    let mut bytes = 0;
    let fitting = items.iter().take(limit).take_while(|item| {
        bytes += item.key.len() + item.record.as_ref().map_or(0, |record| record.value.len());
        bytes <= MAX_PAGE_BYTES as usize
    });
    let count = fitting.count();
    let next_key = items.get(count).map(|item| item.key.clone()).or(bound);
    items.truncate(count);
    (items, next_key)
}
