//! Commands on all the keys of a database, outside `MULTI` and scripts. They have none of a
//! transaction's limits, and page through keys that may be changing.
//!
//! On the [cluster](super::cluster) port they find none.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use ringkeep_commands::families::keyspace::{MIN_PAGE, Scan};
use ringkeep_commands::glob::Glob;
use ringkeep_commands::reply::Reply;
use ringkeep_proto::limits::{MAX_PAGE_BYTES, MAX_PAGE_ITEMS, MAX_REQUEST_BYTES};
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::{self, ErrorCode, put_request::Expiry};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::Shards;
use ringkeep_routing::router::PATIENCE;

use crate::call::{Answer, Call, at_least, error, past_limit, syntax_error, word};
use crate::context::ClientContext;

/// A cursor must be a number, and a scan's place is a key. So the place is stored under a number,
/// in the cluster, where every node finds it.
const CURSOR_NAMESPACE: &str = "_cursors";
const CURSOR_TTL_MS: u64 = 3_600_000;
/// A page ends early at a key of a transaction that is still finishing, such as the caller's last.
const MAX_PAGES_PER_SCAN: usize = 8;
const MAX_FINISH_POLL: Duration = Duration::from_millis(50);

fn listing(call: &Call, prefix: Bytes, limit: u32) -> v1::ScanRequest {
    v1::ScanRequest {
        namespace: call.namespace(),
        prefix,
        limit,
        omit_values: true,
        ..Default::default()
    }
}

pub fn scan(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let (scan, client) = (Scan::parse(&call, None)?, call.client()?);
        if context.is_on_cluster_port && scan.cursor == 0 {
            return Ok(Scan::reply(0, []));
        }
        let mut request = listing(&call, scan.prefix(), scan.count as u32);
        if scan.cursor != 0 {
            let get = v1::GetRequest {
                namespace: CURSOR_NAMESPACE.into(),
                key: scan.cursor.to_string().into(),
                ..Default::default()
            };
            let v1::GetResponse { record } = client.forward(get.into()).await.try_into()?;
            request.page_token =
                record.ok_or_else(|| error("invalid cursor; one lasts an hour"))?.value;
        }
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES_PER_SCAN {
            let page = client.forward_scan(request.clone()).await?;
            request.limit = request.limit.saturating_sub(page.items.len() as u32);
            request.page_token = page.next_page_token;
            items.extend(page.items);
            if request.page_token.is_empty() || request.limit == 0 {
                break;
            }
        }
        let next = if request.page_token.is_empty() {
            0
        } else {
            store_cursor(&client, request.page_token).await?
        };
        let is_wanted = |item: &v1::Item| {
            let collection = item.record.as_ref().and_then(|record| record.collection.as_ref());
            scan.matches(&item.key) && scan.takes(collection.map_or("string", |c| c.kind().word()))
        };
        Ok(Scan::reply(next, items.into_iter().filter(is_wanted).map(|item| item.key)))
    })
}

/// The same place gets the same number, so repeated scans store no more. It fits a JavaScript number.
async fn store_cursor(client: &WireClient, token: Bytes) -> Answer<u64> {
    let digest = ring::digest::digest(&ring::digest::SHA256, &token);
    let cursor =
        (digest.as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes) >> 11).max(1);
    let (namespace, expiry) = (CURSOR_NAMESPACE.into(), Some(Expiry::TtlMs(CURSOR_TTL_MS)));
    let put = v1::PutRequest {
        namespace,
        key: cursor.to_string().into(),
        value: token,
        expiry,
        ..Default::default()
    };
    match client.forward(put.into()).await.error() {
        Some(cause) => Err(crate::call::Stop::Refused(format!(
            "TRYAGAIN the cursor cannot be stored: {cause}"
        ))),
        None => Ok(cursor),
    }
}

pub fn keys(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let (pattern, client) = (Glob::new(&call.args[1])?, call.client()?);
        if context.is_on_cluster_port {
            return Ok(Reply::Array(Vec::new()));
        }
        let (mut request, mut found, mut bytes) =
            (listing(&call, pattern.prefix(), MAX_PAGE_ITEMS), Vec::new(), 0);
        loop {
            let page = client.forward_scan(request.clone()).await?;
            for item in page.items.iter().filter(|item| pattern.matches(&item.key)) {
                // Copied, so that a few matches do not keep every page alive.
                found.push(Reply::Bulk(Bytes::copy_from_slice(&item.key)));
                bytes += size_of::<Reply>() + item.key.len();
            }
            if bytes > MAX_REQUEST_BYTES {
                return Err(past_limit("the reply is past the limit of 64 MiB; use SCAN"));
            }
            if page.next_page_token.is_empty() {
                return Ok(Reply::Array(found));
            }
            request.page_token = page.next_page_token;
        }
    })
}

/// Draws from the first keys of a random shard.
pub fn randomkey(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let client = call.client()?;
        let mut shards: Vec<_> = (0..client.count()).collect();
        fastrand::shuffle(&mut shards);
        for shard in shards {
            let mut from = Some(Bytes::new());
            while let Some(start_key) = from {
                let page = shard_page(&client, shard, call.namespace(), start_key, MIN_PAGE as u32)
                    .await?;
                if let Some(item) = fastrand::choice(page.items) {
                    return Ok(item.key.into());
                }
                from = page.next_key;
            }
        }
        Ok(Reply::Nil)
    })
}

async fn shard_page(
    client: &WireClient,
    shard: u32,
    namespace: String,
    start_key: Bytes,
    limit: u32,
) -> Answer<v1::ScanShardResponse> {
    let page = v1::ScanShardRequest {
        namespace,
        start_key,
        limit,
        max_bytes: MAX_PAGE_BYTES,
        omit_values: true,
        ..Default::default()
    };
    Ok(client.call_shard(shard, page.into()).await?)
}

/// Waits for the transactions that are prepared on the shard, since they may have been acknowledged.
async fn settled_usage(client: &WireClient, shard: u32) -> Answer<v1::ReadUsageResponse> {
    let (began, mut asked_at_revision) = (client.now(), None);
    loop {
        let usage: v1::ReadUsageResponse =
            client.call_shard(shard, v1::ReadUsageRequest::default().into()).await?;
        if !(1..=*asked_at_revision.get_or_insert(usage.revision))
            .contains(&usage.unfinished_revision)
        {
            return Ok(usage);
        }
        let waited = client.now() - began;
        if waited >= PATIENCE {
            let message = "a transaction's keys cannot be counted while one of its shards has no \
                           leader; see `ringkeep cluster status`";
            return Err(v1::Error::new(ErrorCode::Busy, message).into());
        }
        client.sleep(waited.min(MAX_FINISH_POLL)).await;
    }
}

/// A shard's own count has the keys of a flush until they are swept, so it is then counted anew.
pub async fn count_keys(client: &WireClient, shard: u32, namespace: &str) -> Answer<u64> {
    let usage = settled_usage(client, shard).await?;
    let name = namespace_or_default(namespace);
    let own = usage
        .namespaces
        .into_iter()
        .find_map(|u| Some((u.namespace.filter(|n| n.name == name)?.keys, u.sweeping)));
    let (mut from, mut count) = match own.unwrap_or_default() {
        (keys, false) => (None, keys),
        (_, true) => (Some(Bytes::new()), 0),
    };
    while let Some(start_key) = from {
        let page = shard_page(client, shard, namespace.into(), start_key, MAX_PAGE_ITEMS).await?;
        (from, count) = (page.next_key, count + page.items.len() as u64);
    }
    Ok(count)
}

pub fn dbsize(context: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let client = call.client()?;
        let shards = if context.is_on_cluster_port { 0 } else { client.count() };
        let counts = (0..shards).map(|shard| count_keys(&client, shard, &call.namespace));
        Ok(try_join_all(counts).await?.into_iter().sum::<u64>().into())
    })
}

/// `MEMORY USAGE`: what one copy of a key counts for in a budget. It is exact, so it takes no samples.
pub fn memory(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        match &call.args[3..] {
            [] => {}
            [option, count] if word(option) == b"SAMPLES" => {
                _ = at_least(0, count, "syntax error")?
            }
            _ => return Err(syntax_error()),
        }
        call.origin.shared.needs_level_2("MEMORY USAGE")?;
        let (namespace, key) = (call.namespace(), call.args[2].clone());
        let get = v1::GetRequest { namespace, key, ..Default::default() };
        let size = |record: v1::Record| {
            let elements = record.collection.map_or(0, |own| own.element_bytes);
            (call.args[2].len() + record.value.len()) as u64 + elements
        };
        Ok(call.send::<v1::GetResponse>(get).await?.record.map(size).into())
    })
}
