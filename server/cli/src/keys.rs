//! The commands on keys: `put`, `get`, `del`, `incr`, `ttl` and `scan`.
//!
//! An absent key or a failed condition is an answer, not an error: it has a result, and status 1.

use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use ringkeep_client::{Client, Condition, ErrorCode, Fence, Kind, Record};
use ringkeep_proto::limits::MAX_VALUE_BYTES;
use serde_json::{Value, json};

use crate::args::{self, KeyCommand};
use crate::deletion::review_delete;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, json_line, print, print_value, print_while_read, printable};
use crate::target::Target;
use crate::transfer::line::Line;

pub async fn run(command: KeyCommand, target: &Target, out: Output) -> Result<Exit> {
    match command {
        KeyCommand::Put(args) => put(args, target, out).await,
        KeyCommand::Get(args) => get(args, target, out).await,
        KeyCommand::Del(args) => del(args, target, out).await,
        KeyCommand::Incr(args) => incr(args, target, out).await,
        KeyCommand::Ttl(args) => ttl(args, target, out).await,
        KeyCommand::Scan(args) => scan(args, target, out).await,
    }
}

async fn put(args: args::Put, target: &Target, out: Output) -> Result<Exit> {
    let key = args.key.into_bytes()?;
    let value = args.value.map_or_else(read_value, |value| Ok(value.into_vec()))?;
    let condition = args.condition.into_condition();
    let condition = condition.or(args.if_absent.then_some(Condition::Absent));
    let condition = condition.or(args.if_present.then_some(Condition::Present));

    let client = target.connect().await?;
    let mut put = client.put(key, value);
    if let Some(condition) = condition {
        put = put.when(condition);
    }
    if let Some(ttl) = args.ttl {
        put = put.ttl(ttl);
    }
    if args.keep_ttl {
        put = put.keep_ttl();
    }
    if args.previous {
        put = put.return_previous();
    }
    if let Some(fence) = args.fencing.into_fence(&client) {
        put = put.fence(fence);
    }
    let (json, previous, refusal) = match put.await {
        Ok(done) => (json!({ "applied": true, "version": done.version }), done.previous, None),
        Err(error) if error.is_condition_failed() => {
            (json!({ "applied": false }), error.current().cloned(), Some(error.to_string()))
        }
        Err(error) => return Err(error.into()),
    };
    report_write(json, args.previous.then_some(previous), refusal, out)
}

fn read_value() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    let read = io::stdin().take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut value);
    read.map_err(|error| Failure::other(format!("cannot read standard input: {error}")))?;
    if value.len() > MAX_VALUE_BYTES {
        let message = "the value is past the limit of 8 MiB; split it into parts";
        return Err(Failure::refused("limit_exceeded", message));
    }
    Ok(value)
}

async fn del(args: args::Del, target: &Target, out: Output) -> Result<Exit> {
    let key = args::Key { key: args.key.unwrap_or_default(), key_base64: args.key_base64 };
    let key = key.into_bytes()?;
    if args.prefix && key.is_empty() {
        return Err(Failure::usage("the prefix is empty; to delete every key, use `del --all`"));
    }
    if args.caution.dry_run && !args.all && !args.prefix {
        return Err(Failure::usage("--dry-run is for --prefix and --all; `get` shows one key"));
    }
    let client = target.connect().await?;
    if args.all || args.prefix {
        if let Some(exit) = review_delete(&client, &key, args.caution, out).await? {
            return Ok(exit);
        }
        if args.all { client.clear_namespace().await } else { client.delete_prefix(key).await }?;
        return report_write(json!({ "deleted": true }), None, None, out);
    }
    let mut delete = client.delete(key.clone());
    if let Some(condition) = args.condition.into_condition() {
        delete = delete.when(condition);
    }
    if args.previous {
        delete = delete.return_previous();
    }
    if let Some(fence) = args.fencing.into_fence(&client) {
        delete = delete.fence(fence);
    }
    let (previous, refusal) = match delete.await {
        Ok(done) => (done.previous, (!done.deleted).then(|| not_found(&client, &key))),
        Err(error) if error.is_condition_failed() => {
            (error.current().cloned(), Some(error.to_string()))
        }
        Err(error) => return Err(error.into()),
    };
    let json = json!({ "deleted": refusal.is_none() });
    report_write(json, args.previous.then_some(previous), refusal, out)
}

/// `previous` is `None` unless it was asked for. `refusal` says why nothing changed.
fn report_write(
    mut json: Value,
    previous: Option<Option<Record>>,
    refusal: Option<String>,
    out: Output,
) -> Result<Exit> {
    if let Some(previous) = &previous {
        json["previous"] = json!(previous.as_ref().map(|record| Line::shown(None, record, true)));
    }
    match (previous, &refusal) {
        _ if out.json => print(&json_line(&json))?,
        (Some(Some(record)), _) => print_value(&record.value)?,
        (None, None) => print(b"OK\n")?,
        _ => {}
    }
    refusal.iter().for_each(|refusal| out.note(refusal));
    Ok(Exit::done_if(refusal.is_none()))
}

async fn get(args: args::Get, target: &Target, out: Output) -> Result<Exit> {
    let key = args.key.into_bytes()?;
    let client = target.connect().await?;
    let get = client.get(key.clone());
    let Some(record) = if args.read.local { get.local() } else { get }.await? else {
        return report_absent(&client, &key, out);
    };
    if out.json {
        let mut json = json!(Line::shown(Some(&key), &record, true));
        json["found"] = true.into();
        print(&json_line(&json))?;
    } else if args.raw {
        print(&record.value)?;
    } else {
        print_value(&record.value)?;
    }
    Ok(Exit::Done)
}

async fn incr(args: args::Incr, target: &Target, out: Output) -> Result<Exit> {
    let key = args.key.into_bytes()?;
    let client = target.connect().await?;
    let mut increment = client.increment(key, args.by);
    if let Some(ttl) = args.ttl {
        increment = increment.initial_ttl(ttl);
    }
    if let Some(fence) = args.fencing.into_fence(&client) {
        increment = increment.fence(fence);
    }
    let done = increment.await?;
    out.result(&json!({ "value": done.value, "version": done.version }), done.value)?;
    Ok(Exit::Done)
}

async fn ttl(args: args::Ttl, target: &Target, out: Output) -> Result<Exit> {
    let key = args.key.into_bytes()?;
    if args.fencing.fence.is_some() && args.duration.is_none() && !args.remove {
        return Err(Failure::usage("--fence is for writes; give a DURATION or --remove"));
    }
    let client = target.connect().await?;
    let write = match args.duration {
        Some(ttl) => Some(client.set_ttl(key.clone(), ttl)),
        None => args.remove.then(|| client.remove_ttl(key.clone())),
    };
    let left = match (write, args.fencing.into_fence(&client)) {
        (Some(write), Some(fence)) => write.fence(fence).await.map(|_| args.duration),
        (Some(write), None) => write.await.map(|_| args.duration),
        (None, _) => client.ttl(key.clone()).await,
    };
    let left: Option<Duration> = match left {
        Err(error) if error.code() == ErrorCode::NotFound => {
            return report_absent(&client, &key, out);
        }
        left => left?,
    };
    let text = left.map_or("none".into(), |left| humantime::format_duration(left).to_string());
    out.result(&json!({ "found": true, "ttl_ms": left.map(|left| left.as_millis()) }), text)?;
    Ok(Exit::Done)
}

async fn scan(args: args::Scan, target: &Target, out: Output) -> Result<Exit> {
    let client = target.connect().await?;
    let mut pages = Pages::new(&client, args.prefix.into_vec().into(), &args.read, args.values);
    let mut left = args.limit.map_or(usize::MAX, |limit| limit.try_into().unwrap_or(usize::MAX));
    while left > 0
        && let Some(items) = pages.next().await?
    {
        let mut lines = Vec::new();
        for item in items.iter().take(left) {
            let (key, record) = (&item.key, &item.record);
            lines.extend(match (out.json, args.values) {
                (true, values) => json_line(&Line::shown(Some(key), record, values)),
                (_, true) if record.kind != Kind::String => {
                    format!("{}\t({})\n", printable(key), record.kind).into()
                }
                (_, true) => format!("{}\t{}\n", printable(key), printable(&record.value)).into(),
                (_, false) => format!("{}\n", printable(key)).into(),
            });
        }
        left = if print_while_read(&lines)? { left.saturating_sub(items.len()) } else { 0 };
    }
    Ok(Exit::Done)
}

/// A scan, a page at a time.
pub struct Pages<'a> {
    client: &'a Client,
    prefix: Bytes,
    local: bool,
    values: bool,
    /// Empty at first, and `None` after the last page.
    token: Option<Bytes>,
}

impl<'a> Pages<'a> {
    pub fn new(client: &'a Client, prefix: Bytes, read: &args::Read, values: bool) -> Self {
        Self { client, prefix, local: read.local, values, token: Some(Bytes::new()) }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<ringkeep_client::Item>>> {
        let Some(token) = self.token.take() else { return Ok(None) };
        let mut scan = self.client.scan(self.prefix.clone()).page_token(token);
        if self.local {
            scan = scan.local();
        }
        if !self.values {
            scan = scan.omit_values();
        }
        let page = scan.await?;
        self.token = page.next_page_token;
        Ok(Some(page.items))
    }
}

fn not_found(client: &Client, key: &[u8]) -> String {
    format!("key \"{}\" not found in namespace {}", printable(key), client.namespace())
}

fn report_absent(client: &Client, key: &[u8], out: Output) -> Result<Exit> {
    out.note(not_found(client, key));
    if out.json {
        print(&json_line(&json!({ "found": false })))?;
    }
    Ok(Exit::No)
}

impl args::Key {
    pub fn into_bytes(self) -> Result<Bytes> {
        let key = self.key.into_vec();
        let key = if self.key_base64 { BASE64_STANDARD.decode(key) } else { Ok(key) };
        key.map(Bytes::from).map_err(|_| {
            Failure::usage("KEY is not base64; use the standard alphabet, with padding")
        })
    }
}

impl args::Fencing {
    fn into_fence(self, client: &Client) -> Option<Fence> {
        self.fence.map(|(name, token)| Fence::new(client.namespace(), name, token))
    }
}

impl args::Condition {
    fn into_condition(self) -> Option<Condition> {
        let value = self.if_value.map(|value| Condition::value(value.into_vec()));
        value.or(self.if_version.map(Condition::Version))
    }
}
