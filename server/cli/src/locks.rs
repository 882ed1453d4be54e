//! `locks`: who holds which lock, and breaking one.

use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use bytes::Bytes;
use ringkeep_client::{Client, Holder, LockInfo};
use serde_json::{Value, json};

use crate::args::{Caution, Locks};
use crate::confirm::{confirm, dry_run};
use crate::failure::{Exit, Result};
use crate::output::{Output, counted, json_line, print, printable, set_bytes, table};
use crate::target::Target;

const HEADER: [&str; 7] = ["NAME", "HOLDER", "HOST", "TOKEN", "AGE", "WAITERS", "MODE"];

pub async fn run(command: Option<Locks>, target: &Target, out: Output) -> Result<Exit> {
    let client = target.connect().await?;
    match command {
        None => list(&client, Vec::new(), out).await,
        Some(Locks::List { prefix }) => list(&client, prefix.into_vec(), out).await,
        Some(Locks::Break { name, token, caution }) => {
            match review_break(&client, &name, token, caution, out).await? {
                Some(exit) => Ok(exit),
                None => break_lock(&client, name, token, out).await,
            }
        }
    }
}

async fn list(client: &Client, prefix: Vec<u8>, out: Output) -> Result<Exit> {
    let locks = client.list_locks(prefix).await?;
    if out.json {
        print(&locks.iter().flat_map(|lock| json_line(&lock_json(lock))).collect::<Vec<_>>())?;
    } else if locks.is_empty() {
        out.note(format_args!("no locks found in namespace {}", client.namespace()));
    } else {
        let rows =
            locks.iter().flat_map(|lock| lock.holders.iter().map(|holder| row(lock, holder)));
        print(format!("{}\n", table(&HEADER, rows)).as_bytes())?;
    }
    for lock in locks.iter().filter(|lock| lock.holder_count as usize > lock.holders.len()) {
        let (name, all, shown) = (printable(&lock.name), lock.holder_count, lock.holders.len());
        out.note(format_args!("lock \"{name}\" has {all} holders; the first {shown} are shown"));
    }
    Ok(Exit::Done)
}

/// A label is `HOST/PROCESS-ID`, unless its client chose another.
fn host_and_pid(holder: &Holder) -> Option<(&str, u32)> {
    let (host, pid) = holder.label.rsplit_once('/')?;
    Some((host, pid.parse().ok()?))
}

fn row(lock: &LockInfo, holder: &Holder) -> Vec<String> {
    let (who, host) = match host_and_pid(holder) {
        Some((host, pid)) => (pid.to_string(), host),
        None => (holder.label.clone(), ""),
    };
    let mode = match lock.size {
        Some(size) => format!("{}/{size}", holder.permits),
        None if holder.shared => "shared".into(),
        None => "exclusive".into(),
    };
    let age = humantime::format_duration(Duration::from_secs(holder.age.as_secs()));
    let cells = [
        printable(&lock.name),
        who,
        host.into(),
        holder.token.to_string(),
        age.to_string().replace(' ', ""),
        lock.waiter_count.to_string(),
        if holder.broken { format!("{mode},broken") } else { mode },
    ];
    cells.map(|cell| if cell.is_empty() { "-".into() } else { cell }).into()
}

fn lock_json(lock: &LockInfo) -> Value {
    let mut json = json!({
        "size": lock.size,
        "holders": lock.holders.iter().map(holder_json).collect::<Value>(),
        "holder_count": lock.holder_count,
        "waiter_count": lock.waiter_count,
    });
    set_bytes(&mut json, "name", &lock.name);
    json
}

fn holder_json(holder: &Holder) -> Value {
    let (host, pid) = host_and_pid(holder).unzip();
    let mut json = json!({
        "token": holder.token,
        "label": holder.label,
        "host": host,
        "pid": pid,
        "age_ms": holder.age.as_millis(),
        "ttl_ms": holder.ttl.as_millis(),
        "shared": holder.shared,
        "permits": holder.permits,
        "hold_count": holder.hold_count,
        "broken": holder.broken,
    });
    for (name, bytes) in [("owner", &holder.owner), ("value", &holder.value)] {
        if !bytes.is_empty() {
            set_bytes(&mut json, name, bytes);
        }
    }
    json
}

/// Comes before a lock is broken. Returns an exit if this is a dry run.
async fn review_break(
    client: &Client,
    name: &Bytes,
    token: Option<u64>,
    caution: Caution,
    out: Output,
) -> Result<Option<Exit>> {
    if !caution.needs_plan() {
        return Ok(None);
    }
    let lock = client.describe_lock(name.clone()).await?;
    let is_meant = |holder: &&Holder| token.is_none_or(|token| token == holder.token);
    let rows = Vec::from_iter(
        lock.iter().flat_map(|lock| lock.holders.iter().filter(is_meant).map(|one| row(lock, one))),
    );
    // Only the first holders are listed, and a token may be that of a later one.
    let holders = match (&lock, token) {
        (None, _) => 0,
        (Some(lock), None) => lock.holder_count,
        (Some(lock), Some(_)) => {
            u32::from(!rows.is_empty() || lock.holder_count as usize > lock.holders.len())
        }
    };
    let mut plan =
        format!("Plan: take lock \"{}\" from {}.", printable(name), counted(holders, "holder"));
    if !rows.is_empty() {
        plan += &format!(" Their fenced writes are refused at once.\n{}", table(&HEADER, rows));
    }
    if caution.dry_run {
        dry_run(json!({ "plan": { "holders": holders } }), &plan, out)?;
        return Ok(Some(Exit::done_if(holders > 0)));
    }
    if holders > 0 {
        confirm(caution, &plan, "Break it?", out)?;
    }
    Ok(None)
}

async fn break_lock(client: &Client, name: Bytes, token: Option<u64>, out: Output) -> Result<Exit> {
    let holders = client.break_lock(name.clone(), token).await?;
    let (json, name) = (json!({ "broken": holders > 0, "holders": holders }), printable(name));
    if holders > 0 {
        let holders = counted(holders, "holder");
        let text = format!("Took lock \"{name}\" from {holders}. It passes on within their TTL.");
        return out.result(&json, text).map(|()| Exit::Done);
    }
    let with = token.map(|token| format!(" with token {token}")).unwrap_or_default();
    out.note(format_args!("lock \"{name}\" is not held{with} in namespace {}", client.namespace()));
    if out.json {
        print(&json_line(&json))?;
    }
    Ok(Exit::No)
}
