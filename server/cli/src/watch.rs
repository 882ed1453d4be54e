//! `watch`: a line for each change, as it happens.

use std::io;
use std::os::fd::AsFd;

use base64::prelude::*;
use bytes::Bytes;
use futures_util::FutureExt;
use ringkeep_client::{Change, ChangeKind, Client, ErrorCode, Watch};
use serde_json::json;
use tokio::io::Interest;
use tokio::net::unix::pipe;

use crate::args;
use crate::failure::{Exit, Failure, Result};
use crate::output::{Output, json_line, print_while_read, printable, set_bytes};
use crate::signal::stop_requested;
use crate::target::Target;

/// Changes that have already arrived share a write, up to about this size.
const MAX_WRITE_BYTES: usize = 64 << 10;

pub async fn run(args: args::Watch, target: &Target, out: Output) -> Result<Exit> {
    let key = args::Key { key: args.prefix.clone(), key_base64: args.key_base64 }.into_bytes()?;
    let stop = stop_requested()?;
    tokio::select! {
        () = stop => {}
        () = reader_gone() => {}
        done = async { follow(&target.connect().await?, key, args, out).await } => done?,
    }
    Ok(Exit::Done)
}

/// Completes when standard output is a pipe that no one reads, even if there is nothing to print.
async fn reader_gone() {
    // The checked way would make it non-blocking, for all who share it.
    if let Ok(stdout) = io::stdout().as_fd().try_clone_to_owned()
        && let Ok(stdout) = pipe::Sender::from_owned_fd_unchecked(stdout)
        && stdout.ready(Interest::ERROR).await.is_ok()
    {
        return;
    }
    std::future::pending().await
}

async fn follow(client: &Client, key: Bytes, args: args::Watch, out: Output) -> Result<()> {
    let what = format!("{} \"{}\"", if args.key { "key" } else { "prefix" }, printable(&key));
    let new = if args.key { client.watch(key) } else { client.watch_prefix(key) };
    let opened = match args.cursor {
        Some(cursor) => new.after(cursor).await.map(|watch| (Vec::new(), watch)),
        None if args.list => new.list_first().await,
        None => new.await.map(|watch| (Vec::new(), watch)),
    };
    let (present, mut watch) = opened.map_err(explain)?;
    // No cursor stands for a part of the list, so the one that follows it comes after all of it.
    if !write(present.iter().flat_map(|put| line(put, None, out)).collect()).await? {
        return Ok(());
    }
    let json = json!({ "cursor": cursor(&watch) });
    out.notice(
        "watching",
        &json,
        format_args!("watching {what} in namespace {}", client.namespace()),
    );

    let mut left = args.limit.unwrap_or(u64::MAX);
    while left > 0 {
        let mut lines = line(&watch.next().await.map_err(explain)?, Some(&watch), out);
        left -= 1;
        // An error comes again at the next call.
        while left > 0
            && lines.len() < MAX_WRITE_BYTES
            && let Some(Ok(change)) = watch.next().now_or_never()
        {
            lines.extend(line(&change, Some(&watch), out));
            left -= 1;
        }
        if !write(lines).await? {
            break;
        }
    }
    Ok(())
}

/// On another thread, so that Ctrl-C works while a slow reader holds up the write.
async fn write(lines: Vec<u8>) -> Result<bool> {
    let written = tokio::task::spawn_blocking(move || print_while_read(&lines)).await;
    written.map_err(|error| Failure::other(format!("cannot write to standard output: {error}")))?
}

fn explain(error: ringkeep_client::Error) -> Failure {
    if error.code() != ErrorCode::Resync {
        return error.into();
    }
    let message = "resync: the watch is too far behind, and the changes that come next are no \
                   longer kept; start again with --list";
    Failure { message: message.into(), ..error.into() }
}

fn cursor(watch: &Watch) -> String {
    BASE64_STANDARD.encode(watch.cursor())
}

/// `watch` has just returned `change`. It is `None` for a key of the list.
fn line(change: &Change, watch: Option<&Watch>, out: Output) -> Vec<u8> {
    let kind = match change.kind {
        ChangeKind::Put => "put",
        ChangeKind::Delete => "delete",
        ChangeKind::Expire => "expire",
        ChangeKind::DeletePrefix => "delete_prefix",
        _ => "other",
    };
    if !out.json {
        let detail = match &change.value {
            Some(value) => format!("\t{}", printable(value)),
            None if change.kind == ChangeKind::DeletePrefix => format!("\tshard {}", change.shard),
            None => String::new(),
        };
        return format!("{kind}\t{}{detail}\n", printable(&change.key)).into();
    }
    let mut json = json!({ "kind": kind, "revision": change.revision, "shard": change.shard });
    set_bytes(&mut json, "key", &change.key);
    if let Some(value) = &change.value {
        set_bytes(&mut json, "value", value);
    }
    match watch {
        Some(watch) => json["cursor"] = cursor(watch).into(),
        None => json["listed"] = true.into(),
    }
    json_line(&json)
}
