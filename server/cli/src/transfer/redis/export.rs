//! `export redis://`: copies a namespace into a Redis. It is a scan, not a snapshot.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{Cmd, cmd, pipe};
use ringkeep_client::{Client, Item, Kind};
use ringkeep_proto::v1::CollectionKind;
use serde_json::json;

use super::source::{Server, Source};
use super::{exit_unless_partial, unfinished};
use crate::args::Export;
use crate::confirm::{confirm, dry_run};
use crate::failure::{Exit, Result};
use crate::keys::Pages;
use crate::output::{Output, counted, printable};
use crate::signal::interruptible;
use crate::target::Target;
use crate::transfer::elements::{Elements, Piece};

const KEYS_AT_ONCE: usize = 128;

enum Fate {
    Copied,
    Gone,
    /// It is a Bloom filter, whose bits no other server can read.
    Skipped,
}

pub async fn run(url: &str, args: &Export, target: &Target, out: Output) -> Result<Exit> {
    let redis = Source::new(url, &args.redis)?;
    let mut primaries = redis.connect_all().await?;
    let client = target.connect().await?.with_namespace(redis.namespace(target));
    let (namespace, held) = (client.namespace(), primaries.count_keys().await?);
    let plan = format!(
        "Plan: copy namespace {namespace} into {}, which holds {}. Any of the same name is replaced, \
         and the others stay.",
        redis.url(),
        counted(held, "key")
    );
    if args.caution.dry_run {
        return dry_run(
            json!({ "namespace": namespace, "plan": { "keys_in_redis": held } }),
            &plan,
            out,
        );
    }
    if held > 0 && args.caution.asks() {
        confirm(args.caution, &plan, "Copy it?", out)?;
    }
    let prefix = Bytes::copy_from_slice(args.prefix.as_bytes());
    let (mut pages, bar) =
        (Pages::new(&client, prefix, &args.read, true), out.progress("Exporting", None));
    let (mut exported, mut skipped) = (0u64, BTreeMap::new());
    let copying = async {
        while let Some(items) = pages.next().await? {
            // In Redis they would stay for ever.
            let lasting = items.into_iter().filter(|item| !item.record.ephemeral);
            let copies = lasting.map(|item| copy(&client, primaries.server_of(&item.key), item));
            let mut fates = stream::iter(copies).buffer_unordered(KEYS_AT_ONCE);
            while let Some(fate) = fates.try_next().await? {
                match fate {
                    Fate::Copied => exported += 1,
                    Fate::Gone => {}
                    Fate::Skipped => *skipped.entry("Bloom filter".into()).or_default() += 1,
                }
            }
            bar.set_position(exported);
        }
        Ok(())
    };
    interruptible(copying).await.map_err(unfinished)?;
    drop(bar);
    let text = format!(
        "Exported {} from namespace {namespace} to {}.",
        counted(exported, "key"),
        redis.url()
    );
    out.result(&json!({ "exported": exported, "namespace": namespace, "skipped": skipped }), text)?;
    Ok(exit_unless_partial(&skipped, "is", out))
}

async fn copy(client: &Client, mut server: Server, Item { key, record, .. }: Item) -> Result<Fate> {
    if record.kind == Kind::String {
        let ttl = record.ttl.map(|left| ("PX", (left.as_millis() as u64).max(1)));
        let set = cmd("SET").arg((&key[..], &record.value[..], ttl)).clone();
        return send(&mut server, &key, vec![set]).await.map(|()| Fate::Copied);
    }
    let (mut elements, mut began) = (Elements::new(client, key.clone()), None);
    while let Some(page) = elements.next().await? {
        for piece in page {
            let Some(mut commands) = commands_of(&key, piece, began.is_none()) else {
                return Ok(Fate::Skipped);
            };
            // With each piece, so that a key which expires between two does not come back for good.
            let (at, ttl_ms) = *began.get_or_insert((Instant::now(), elements.ttl_ms));
            let left_ms =
                ttl_ms.map(|ms| ms.saturating_sub(at.elapsed().as_millis() as u64).max(1));
            commands.extend(left_ms.map(|ms| cmd("PEXPIRE").arg((&key[..], ms)).clone()));
            send(&mut server, &key, commands).await?;
            if left_ms == Some(1) {
                return Ok(Fate::Gone);
            }
        }
    }
    Ok(if began.is_some() { Fate::Copied } else { Fate::Gone })
}

fn commands_of(key: &[u8], piece: Piece, is_first: bool) -> Option<Vec<Cmd>> {
    let (kind, items) = match piece {
        Piece::Part(part) => return Some(part.commands(key, is_first, None)),
        Piece::Items(kind, items) => (kind, items),
    };
    let all = items.iter().map(|(name, value)| (&name[..], &value[..]));
    let add = match kind {
        CollectionKind::Hash => cmd("HSET").arg((key, Vec::from_iter(all))).clone(),
        CollectionKind::Set => {
            cmd("SADD").arg((key, Vec::from_iter(all.map(|item| item.0)))).clone()
        }
        CollectionKind::List => {
            cmd("RPUSH").arg((key, Vec::from_iter(all.map(|item| item.1)))).clone()
        }
        _ => return None,
    };
    Some(is_first.then(|| Cmd::del(key)).into_iter().chain([add]).collect())
}

async fn send(server: &mut Server, key: &[u8], commands: Vec<Cmd>) -> Result<()> {
    let mut all = pipe();
    commands.into_iter().for_each(|command| _ = all.add_command(command));
    let replies = server.ask_all(&all).await?;
    let checked = replies.into_iter().try_for_each(|reply| server.parse(reply));
    checked.map_err(|failure| failure.and(format!("That was at the key \"{}\".", printable(key))))
}
