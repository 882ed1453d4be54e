//! Commands on all the keys of a database.
//!
//! In `MULTI` or a script, one that lists keys guards its whole range, and so has a transaction's
//! limits. By itself it has none, and pages through keys that may be changing.

use bytes::Bytes;
use futures_util::future::{BoxFuture, try_join_all};
use ringkeep_proto::limits::{MAX_PAGE_BYTES, MAX_PAGE_ITEMS, MAX_REQUEST_BYTES};
use ringkeep_proto::namespace_or_default;
use ringkeep_proto::v1::{self, Level, put_request::Expiry};
use ringkeep_routing::WireClient;
use ringkeep_routing::commit::Shards;

use super::connection::{DATABASES, namespace_of};
use crate::call::{
    Answer, Call, error, parse_integer, past_limit, quote, syntax_error, unknown_option, word,
};
use crate::draft::{Draft, Key};
use crate::engine::every;
use crate::glob::Glob;
use crate::reply::{OK, Reply};
use crate::session::Session;

/// A cursor must be a number, and a scan's place is a key. So the place is stored under a number,
/// in the cluster, where every node finds it.
const CURSOR_NAMESPACE: &str = "_cursors";
const CURSOR_TTL_MS: u64 = 3_600_000;
/// `COUNT` is only a hint, and each page costs a call to every shard.
const MIN_PAGE: usize = 256;

/// The arguments of `SCAN`, `HSCAN` and `SSCAN`.
pub struct Scan {
    pub cursor: u64,
    pattern: Option<Glob>,
    pub count: usize,
    kind: Option<Vec<u8>>,
    pub omits_values: bool,
}

impl Scan {
    pub fn cursor(text: &[u8]) -> Answer<u64> {
        str::from_utf8(text)
            .ok()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| error("invalid cursor"))
    }

    /// The cursor is the argument `at`.
    pub fn parse(call: &Call, at: usize) -> Answer<Self> {
        let cursor = Self::cursor(&call.args[at])?;
        let mut scan =
            Self { cursor, pattern: None, count: MIN_PAGE, kind: None, omits_values: false };
        let mut args = call.args[at + 1..].iter();
        while let Some(option) = args.next() {
            let mut value = || args.next().ok_or_else(syntax_error);
            match &word(option)[..] {
                b"MATCH" => scan.pattern = Some(Glob::new(value()?)?),
                b"COUNT" => {
                    let count = Some(parse_integer(value()?)?)
                        .filter(|&n| n > 0)
                        .ok_or_else(syntax_error)?;
                    scan.count = (count as usize).clamp(MIN_PAGE, MAX_PAGE_ITEMS as usize);
                }
                b"TYPE" if call.is("scan") => {
                    let kind = value()?.to_ascii_lowercase();
                    if !["string", "hash", "set", "list", "zset", "stream"]
                        .map(str::as_bytes)
                        .contains(&&kind[..])
                    {
                        return Err(error(format_args!("unknown type name '{}'", quote(&kind))));
                    }
                    scan.kind = Some(kind);
                }
                b"NOVALUES" if call.is("hscan") => scan.omits_values = true,
                _ => return Err(unknown_option(option)),
            }
        }
        Ok(scan)
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.pattern.as_ref().is_none_or(|pattern| pattern.matches(name))
    }

    fn takes(&self, kind: &str) -> bool {
        self.kind.as_ref().is_none_or(|wanted| wanted == kind.as_bytes())
    }

    fn prefix(&self) -> Bytes {
        self.pattern.as_ref().map(Glob::prefix).unwrap_or_default()
    }

    pub fn reply(next: u64, found: impl IntoIterator<Item = Bytes>) -> Reply {
        Reply::Array(vec![next.to_string().into(), Reply::bulks(found)])
    }
}

fn listing(call: &Call, prefix: Bytes, limit: u32) -> v1::ScanRequest {
    v1::ScanRequest {
        namespace: call.namespace(),
        prefix,
        limit,
        omit_values: true,
        ..Default::default()
    }
}

pub fn scan(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let (scan, client) = (Scan::parse(&call, 1)?, call.client()?);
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
        let v1::ScanResponse { items, next_page_token } = client.forward_scan(request).await?;
        let next = if next_page_token.is_empty() {
            0
        } else {
            store_cursor(&client, next_page_token).await?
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

fn list(
    draft: &mut Draft,
    call: &Call,
    prefix: Bytes,
) -> Answer<impl Iterator<Item = Bytes> + use<>> {
    Ok(draft.list(&Key { namespace: call.origin.namespace.clone(), name: prefix })?.into_iter())
}

/// The first page has them all.
pub fn scan_guarded(draft: &mut Draft, call: &Call) -> Answer {
    let scan = Scan::parse(call, 1)?;
    if scan.cursor != 0 {
        return Err(error("invalid cursor; in MULTI or a script, SCAN starts at 0"));
    }
    let names = list(draft, call, scan.prefix())?;
    let of_kind = |name: Bytes| {
        let key = Key { namespace: call.origin.namespace.clone(), name };
        let is_taken = scan.kind.is_none()
            || draft.head(&key)?.is_some_and(|head| scan.takes(head.type_name()));
        Ok(is_taken.then_some(key.name))
    };
    Ok(Scan::reply(
        0,
        every(names.filter(|name| scan.matches(name)).map(of_kind))?.into_iter().flatten(),
    ))
}

pub fn keys(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let (pattern, client) = (Glob::new(&call.args[1])?, call.client()?);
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

pub fn keys_guarded(draft: &mut Draft, call: &Call) -> Answer {
    let pattern = Glob::new(&call.args[1])?;
    Ok(Reply::bulks(list(draft, call, pattern.prefix())?.filter(|name| pattern.matches(name))))
}

/// Draws from the first keys of a random shard.
pub fn randomkey(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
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

pub fn randomkey_guarded(draft: &mut Draft, call: &Call) -> Answer {
    let names: Vec<_> = list(draft, call, Bytes::new())?.collect();
    Ok(draft.rng().choice(names).into())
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

/// A shard's own count has the keys of a flush until they are swept, so it is then counted anew.
async fn count_keys(client: &WireClient, shard: u32, namespace: &str) -> Answer<u64> {
    let usage: v1::ReadUsageResponse =
        client.call_shard(shard, v1::ReadUsageRequest::default().into()).await?;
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

pub fn dbsize(_: &mut Session, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let client = call.client()?;
        let counts =
            (0..client.count()).map(|shard| count_keys(&client, shard, &call.origin.namespace));
        Ok(try_join_all(counts).await?.into_iter().sum::<u64>().into())
    })
}

pub fn dbsize_guarded(draft: &mut Draft, call: &Call) -> Answer {
    Ok(list(draft, call, Bytes::new())?.count().into())
}

pub fn flush(draft: &mut Draft, call: &Call) -> Answer {
    super::server::check_flush_mode(&call.args[1..])?;
    let others = (0..DATABASES).map(namespace_of).filter(|_| call.is("flushall"));
    let namespaces: Vec<_> = others.chain([call.origin.namespace.clone()]).collect();
    namespaces.iter().try_for_each(|namespace| call.origin.permit(Level::Write, namespace))?;
    namespaces.into_iter().for_each(|namespace| draft.clear(namespace));
    Ok(OK)
}
