//! `RK.BATCH`: commands of locks and caching that run side by side, each by itself and in no order.
//!
//! A pipeline keeps its order, and so runs those one after another. A batch lets a library serve all its
//! tasks in one round trip. What its commands may do late is harmless, so it holds up no later command.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use ringkeep_commands::reply::Reply;
use ringkeep_proto::v1::{Error, ErrorCode};
use ringkeep_routing::commit::Shards;
use ringkeep_routing::router::{PATIENCE, Patience};
use tokio::time::{Instant, timeout_at};

use crate::call::{Answer, Call, at_least, error, number, past_limit, quote};
use crate::context::{ClientContext, reply_to};
use crate::table;

const MAX_COMMANDS: usize = 1_000;
const AT_ONCE: usize = 64;
/// Once the replies have this size, no more commands start.
const MAX_VALUE_BYTES: usize = 16 << 20;

fn split(mut args: &[Bytes]) -> Answer<Vec<Vec<Bytes>>> {
    let mut commands = Vec::new();
    while let [count, rest @ ..] = args {
        let miscounted = "each command of a batch follows the number of its words";
        let command;
        (command, args) = rest
            .split_at_checked(at_least(1, count, miscounted)? as usize)
            .ok_or_else(|| error(miscounted))?;
        commands.push(command.to_vec());
        if commands.len() > MAX_COMMANDS {
            return Err(past_limit("a batch has at most 1,000 commands"));
        }
    }
    Ok(commands)
}

fn value_bytes(reply: &Reply) -> usize {
    match reply {
        Reply::Bulk(value) => value.len(),
        Reply::Array(items) => items.iter().map(value_bytes).sum(),
        _ => 0,
    }
}

async fn run(batch: &Call, args: Vec<Bytes>, patience: Patience, deadline: Instant) -> Answer {
    let mut call = table::call(args, batch.origin.clone())?;
    let (row, began) = (call.row, Instant::now());
    let run = row
        .in_batch
        .ok_or_else(|| error(format_args!("'{}' cannot be in a batch", quote(&call.args[0]))))?;
    if began >= deadline {
        return Err(Error::new(
            ErrorCode::Busy,
            "the batch's time was up before the command's turn",
        )
        .into());
    }
    call.patience = Some(patience);
    let late = |_| {
        Error::new(ErrorCode::OutcomeUnknown, "its shard gave no answer in the batch's time").into()
    };
    let reply = timeout_at(deadline, reply_to(row, run(call))).await.unwrap_or_else(late);
    batch.origin.shared.stats.count(&[row], std::slice::from_ref(&reply), began.elapsed());
    Ok(reply)
}

pub fn batch(_: &mut ClientContext, call: Call) -> BoxFuture<'_, Answer> {
    Box::pin(async move {
        let time = Duration::from_millis(number("timeout", &call.args[1])?).min(PATIENCE);
        let (deadline, patience) =
            (Instant::now() + time, Patience::until(call.client()?.now() + time));
        let commands = split(&call.args[2..])?;
        let full = || {
            Reply::from(Error::new(ErrorCode::Busy, "the batch's replies were too large for more"))
        };
        let mut replies = Vec::from_iter(commands.iter().map(|_| None));
        let (mut waiting, mut running, mut bytes) =
            (commands.into_iter().enumerate(), stream::FuturesUnordered::new(), 0);
        loop {
            let room = if bytes < MAX_VALUE_BYTES { AT_ONCE - running.len() } else { 0 };
            for (at, args) in waiting.by_ref().take(room) {
                let ran = run(&call, args, patience.clone(), deadline);
                running.push(async move { (at, ran.await.unwrap_or_else(Reply::from)) });
            }
            let Some((at, reply)) = running.next().await else { break };
            let size = value_bytes(&reply);
            // A hit changes nothing, so it can be refused after it has run.
            let is_hit =
                matches!(&reply, Reply::Array(pair) if pair.first() == Some(&Reply::status("HIT")));
            replies[at] = Some(reply).filter(|_| bytes < MAX_VALUE_BYTES || !is_hit);
            bytes += size;
        }
        Ok(Reply::Array(replies.into_iter().map(|reply| reply.unwrap_or_else(full)).collect()))
    })
}
