//! The plan of a command that deletes or replaces keys in bulk.

use std::fmt;

use bytes::Bytes;
use ringkeep_client::Client;
use serde::Serialize;
use serde_json::json;

use crate::args::{Caution, Read};
use crate::confirm::{confirm, dry_run};
use crate::failure::{Exit, Failure, Result};
use crate::keys::Pages;
use crate::output::{Output, counted, printable};

/// Counting stops here, so that a plan takes a moment however large the namespace is.
const MAX_COUNTED_KEYS: u64 = 100_000;

/// Its fields are the JSON of a plan.
#[derive(Serialize)]
struct Count {
    keys: u64,
    /// There are more than `keys`.
    more: bool,
}

impl Count {
    /// By a scan, since a namespace's own count has dead keys in it, and needs wider rights.
    async fn of(client: &Client, prefix: Bytes) -> Result<Self> {
        let mut pages = Pages::new(client, prefix, &Read { local: false }, false);
        let mut keys = 0;
        while keys <= MAX_COUNTED_KEYS
            && let Some(items) = pages.next().await?
        {
            keys += items.len() as u64;
        }
        Ok(Self { keys: keys.min(MAX_COUNTED_KEYS), more: keys > MAX_COUNTED_KEYS })
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.more { "over " } else { "" }, counted(self.keys, "key"))
    }
}

/// Comes before the keys with `prefix` are deleted. Returns an exit if this is a dry run.
pub async fn review_delete(
    client: &Client,
    prefix: &Bytes,
    caution: Caution,
    out: Output,
) -> Result<Option<Exit>> {
    if !caution.needs_plan() {
        return Ok(None);
    }
    let count = Count::of(client, prefix.clone()).await?;
    let which = match prefix.is_empty() {
        true => "every key".into(),
        false => format!("every key that starts with \"{}\"", printable(prefix)),
    };
    let namespace = client.namespace();
    let plan = format!("Plan: delete {which} in namespace {namespace}. That is {count}.");
    if caution.dry_run {
        return dry_run(json!({ "namespace": namespace, "plan": count }), &plan, out).map(Some);
    }
    if count.keys > 0 {
        confirm(caution, &plan, "Delete them?", out)?;
    }
    Ok(None)
}

/// Comes before an import of `what`, which may replace the keys that are there.
pub async fn review_import(
    client: &Client,
    what: &str,
    caution: Caution,
    out: Output,
) -> Result<()> {
    if !caution.asks() {
        return Ok(());
    }
    let count = Count::of(client, Bytes::new()).await?;
    if count.keys == 0 {
        return Ok(());
    }
    let plan = format!(
        "Plan: import {what} into namespace {}, which holds {count}. Any of the same name is replaced.",
        client.namespace()
    );
    confirm(caution, &plan, "Import them?", out)
}

/// Comes before a namespace is made equal to a Redis. Returns whether it has keys. Even a script must
/// say that those may go, since they may be an application's that has already moved.
pub async fn review_mirror(client: &Client, caution: Caution, out: Output) -> Result<bool> {
    let count = Count::of(client, Bytes::new()).await?;
    if count.keys == 0 {
        return Ok(false);
    }
    let plan = format!(
        "Plan: make namespace {}, which holds {count}, equal to Redis. Each of them is replaced, or \
         deleted if Redis lacks it.",
        client.namespace()
    );
    if !caution.yes && !caution.asks() {
        return Err(Failure::refused("not_confirmed", format!("{plan} Give --yes for that")));
    }
    confirm(caution, &plan, "Go on?", out).map(|()| true)
}
